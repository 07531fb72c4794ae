"""Fuzz tests: any response from an authority parses to a result that can be stored and read back."""

import asyncio
import base64
import json
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from adapters.authority_urls import AuthorityUrls
from adapters.russia.atol import AtolClient
from adapters.russia.atol_route import AtolRoute
from adapters.russia.ofd import OfdClient
from adapters.russia.register_route import RegisterRoute
from adapters.transport import HttpResponse
from adapters.zatca.responses import interpret_response
from domain.russia import ShopSettings
from domain.workflow.decisions import decide_submit_events
from domain.workflow.document import fold_commits
from domain.workflow.events import InputReceived, decode_commit, encode_commit
from domain.workflow.policy import Policy
from domain.workflow.results import FinalResult
from domain.zatca import qr
from fiscalflow.runtime.wiring import KINDS
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT
from projections.summary import build_summary
from services.accounts import ApiKey, AtolAccount, OfdAccount
from services.receipts import build_online_receipt
from tests.support.samples import make_sale
from tests.web.api.test_edge_intake import make_fiscal_doc

fuzz_settings = settings(derandomize=True, max_examples=200, deadline=None, database=None)

NOW = datetime(2027, 1, 4, tzinfo=UTC)

ZATCA_BODY = {
    "clearanceStatus": "CLEARED",
    "reportingStatus": "REPORTED",
    "clearedInvoice": base64.b64encode(b"<Invoice/>").decode(),
    "validationResults": {
        "errorMessages": [{"code": "BR-KSA-44", "message": "No"}],
        "warningMessages": [{"code": "BR-KSA-08", "message": "Hm"}],
    },
}
ATOL_REGISTRATION_BODY = {
    "uuid": "job",
    "status": "wait",
    "error": {"code": 33, "type": "system", "text": "Есть"},
}
ATOL_REPORT_BODY = {
    "status": "done",
    "error": {"code": 1, "type": "timeout", "text": "Нет"},
    "payload": {
        "receipt_datetime": "04.01.2027 03:00:00",
        "total": 240.0,
        "fn_number": "9999078900000001",
        "ecr_registration_number": "0000000001012345",
        "fiscal_document_number": 401,
        "fiscal_document_attribute": 2840555001,
        "shift_number": 1,
        "fiscal_receipt_number": 1,
    },
}
OFD_DOCUMENT = {
    "fiscalDocumentNumber": 401,
    "fiscalSign": "2840555001",
    "fnsFlcStatus": "OK",
    "ticket": {"operationType": 1, "totalSum": 240.0},
}

EDGE_VALUES = st.sampled_from(
    [10**30, -1, 1e308, "NaN", "sNaN", "1e999999", "\ud800", "", "fail", 30, 32, 56]
)
ARBITRARY_JSON = st.recursive(
    EDGE_VALUES | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)
HTTP_STATUSES = st.sampled_from([200, 200, 200, 202, 208, 400, 400, 401, 409, 429, 500]) | st.integers(
    100, 599
)


def generate_mutations(value):
    """Return a strategy that generates `value` with one part replaced or removed."""
    if isinstance(value, list):
        return generate_mutations(value[0]).map(lambda part: [part]) | ARBITRARY_JSON
    if not isinstance(value, dict):
        return ARBITRARY_JSON
    mutated = [
        generate_mutations(part).map(lambda new, name=name: value | {name: new})
        for name, part in value.items()
    ]
    without_key = st.sampled_from([{key: value[key] for key in value if key != name} for name in value])
    return st.one_of(*mutated, without_key, ARBITRARY_JSON)


def generate_responses(valid_body):
    bodies = generate_mutations(valid_body).map(lambda body: json.dumps(body).encode())
    headers = st.fixed_dictionaries({}, optional={"Retry-After": st.text("0123456789²-.e", max_size=12)})
    return st.builds(
        HttpResponse,
        HTTP_STATUSES,
        headers,
        bodies | bodies.map(lambda body: body[:-9]) | st.binary(max_size=9),
    )


class FakeAuthority:
    """A fake transport and account repository that returns a token, an account and one fixed response."""

    def __init__(self, response):
        self._response = response

    async def send_request(self, method, url, *rest):
        return HttpResponse(200, {}, b'{"token": "t"}') if url.endswith(("Token", "auth")) else self._response

    async def get_account(self, kind, *scope):
        return ATOL_ACCOUNT if kind is AtolAccount else OfdAccount("key")

    def build_client(self, kind):
        return kind(self, AuthorityUrls("http://authorities.invalid"), 60, lambda: NOW)


def build_receipt_document():
    id, request, _ = build_online_receipt(
        ApiKey("", "shop", "SANDBOX"), "1", json.dumps(make_sale()), ShopSettings(), NOW
    )
    return fold_commits(
        id, [[request, InputReceived(at=NOW, metadata={"fiscal_doc": make_fiscal_doc(qr_code_data="t=")})]]
    )


def assert_storable(result):
    document = build_receipt_document()
    commit = decide_submit_events(document, 1, None, result, NOW, Policy(), SimpleNamespace(uniform=max))
    stored = decode_commit(encode_commit(commit))
    assert len(stored) == len(commit)
    assert build_summary(KINDS, fold_commits(document.id, [[document.origin], stored]), 2).status


def get_outcome(result):
    return result.outcome if isinstance(result, FinalResult) else None


def call_atol(response, *job):
    async def call_route():
        authority, document = FakeAuthority(response), build_receipt_document()
        route = AtolRoute(authority, authority.build_client(AtolClient), store=None)
        document.current.submission = await route.prepare_submission(document, NOW, None)
        return await (route.poll_job(document, *job) if job else route.submit_document(document))

    return asyncio.run(call_route())


def poll_ofd(response):
    authority = FakeAuthority(response)
    return asyncio.run(
        RegisterRoute(authority, authority.build_client(OfdClient), store=AsyncMock()).poll_job(
            build_receipt_document(), "job"
        )
    )


def build_ok_response(body):
    return HttpResponse(200, {}, json.dumps(body).encode())


def test_unmutated_responses_are_valid():
    results = (
        interpret_response(build_ok_response(ZATCA_BODY), clearance=True),
        call_atol(build_ok_response(ATOL_REPORT_BODY), "job"),
        poll_ofd(build_ok_response({"documents": [OFD_DOCUMENT]})),
    )
    assert [get_outcome(result) for result in results] == ["accepted"] * 3
    assert call_atol(replace(build_ok_response(ATOL_REGISTRATION_BODY), status=400)).job == "job"


@fuzz_settings
@given(generate_responses(ZATCA_BODY), st.booleans())
def test_any_response_from_zatca(response, clearance):
    result = interpret_response(response, clearance=clearance)
    assert_storable(result)
    allowed = {"accepted": (200, 202, 208 if clearance else 409), "rejected": (400,), "in_doubt": (400,)}
    assert response.status in allowed.get(get_outcome(result), [response.status])


@fuzz_settings
@given(generate_responses(ATOL_REGISTRATION_BODY))
def test_any_response_to_a_registration_with_atol(response):
    result = call_atol(response)
    assert_storable(result)
    assert get_outcome(result) != "accepted"
    assert get_outcome(result) != "rejected" or response.status == 400


@fuzz_settings
@given(generate_responses(ATOL_REPORT_BODY))
@example(build_ok_response(ATOL_REPORT_BODY | {"payload": None}))
def test_any_report_from_atol(response):
    result = call_atol(response, "job")
    assert_storable(result)
    if b'"status": "done"' in response.body:
        assert get_outcome(result) != "rejected", "a signed receipt must never be registered again"


@fuzz_settings
@given(generate_responses({"documents": [OFD_DOCUMENT]}))
def test_any_listing_from_the_ofd(response):
    result = poll_ofd(response)
    assert_storable(result)
    assert get_outcome(result) != "accepted" or (response.status == 200 and b"2840555001" in response.body)


def test_malformed_ofd_entry_hides_no_other_receipt():
    assert (
        get_outcome(poll_ofd(build_ok_response({"documents": [{"ticket": {"totalSum": 1}}, OFD_DOCUMENT]})))
        == "accepted"
    )


@pytest.mark.parametrize(
    "call_route",
    [lambda response: interpret_response(response, clearance=True), call_atol],
    ids=["zatca", "atol"],
)
def test_response_of_any_depth_leaves_its_stream_readable(call_route):
    def assert_at_stack_depth(frame_count, result):
        return assert_at_stack_depth(frame_count - 1, result) if frame_count else assert_storable(result)

    for depth in [*range(0, 2000, 20), 100_000]:
        assert_at_stack_depth(
            100, call_route(HttpResponse(503, {}, b'{"a":' + b"[" * depth + b"1" + b"]" * depth + b"}"))
        )


@fuzz_settings
@given(st.dictionaries(st.integers(0, 255), st.binary(max_size=400), max_size=9))
def test_qr_fields_round_trip(fields):
    assert qr.decode(qr.encode(fields)) == fields


@fuzz_settings
@given(st.text() | st.lists(st.integers(0, 3)).map(lambda raw: base64.b64encode(bytes(raw)).decode()))
def test_any_text_decodes_as_a_complete_qr_or_raises(text):
    with suppress(ValueError):
        assert base64.b64decode(qr.encode(qr.decode(text))) == base64.b64decode(text)
