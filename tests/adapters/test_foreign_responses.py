"""Tests that a proxy's or gateway's response is never a final result, nor proof of non-delivery."""

import json
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from adapters.russia.atol import AtolClient
from adapters.russia.atol_route import AtolRoute
from adapters.russia.ofd import OfdClient
from adapters.russia.register_route import RegisterRoute
from adapters.transport import HttpResponse, TransportError
from adapters.zatca import onboarding
from adapters.zatca.responses import interpret_response
from domain.errors import CommandError
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, PendingJob
from domain.zatca.onboarding import CertificateGrant, OnboardingError
from fiscalflow.cli.common.invoice_client import InvoiceClient
from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import add_sandbox_unit
from services.maintenance.verify import verify_store
from simulators.wire import build_gateway_page
from tests.simulation.test_parsers import NOW, FakeAuthority, build_receipt_document
from tests.support.foreign_responses import generate_foreign_responses
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

UNAUTHORIZED = {"timestamp": 1654514661409, "status": 401, "error": "Unauthorized", "message": ""}
ALREADY_REPORTED = {"code": None, "message": "Invoice was already Reported successfully earlier."}
HASH_SUBMITTED = {"message": "Invoice Hash Previously Submitted"}


def build_response(status, body):
    return HttpResponse(status, {}, (body if isinstance(body, str) else json.dumps(body)).encode())


def build_atol_error(status, code):
    return build_response(status, {"error": {"code": code, "text": "token-value", "type": "system"}})


def is_unknown_outcome(result):
    return (
        isinstance(result, AttemptFailure)
        and result.may_have_arrived
        and result.kind != FailureKind.PERMANENT
    )


class ScriptedTransport(FakeAuthority):
    """Returns or raises `responses` in order, and repeats the last one."""

    def __init__(self, *responses):
        self._responses = list(responses)

    async def send_request(self, *_):
        response = self._responses.pop(0) if len(self._responses) > 1 else self._responses[0]
        if isinstance(response, TransportError):
            raise response
        return response


@pytest.fixture
async def sale_document():
    transport, document = FakeAuthority(None), build_receipt_document()
    document.current.submission = await build_atol_route(transport).prepare_submission(document, NOW, None)
    return document


def build_atol_route(transport):
    return AtolRoute(transport, transport.build_client(AtolClient), store=None)


@pytest.mark.parametrize("clearance", [True, False])
def test_zatca_outcome_is_unknown_for_every_foreign_response(clearance):
    for response in generate_foreign_responses():
        result = interpret_response(response, clearance=clearance)
        assert isinstance(result, AttemptFailure), response
        assert is_unknown_outcome(result) != ((response.status, response.body) == (401, b"")), response


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (208, {"clearanceStatus": "CLEARED", "clearedInvoice": None}),
        (208, HASH_SUBMITTED),
        (409, HASH_SUBMITTED | {"reportingStatus": "REPORTED_SUCCESSFULLY_EARLIER"}),
        (
            409,
            {"validationResults": {"errorMessages": [ALREADY_REPORTED]}, "reportingStatus": "NOT_REPORTED"},
        ),
    ],
)
def test_zatca_duplicate_bodies_are_accepted(status, body):
    assert interpret_response(build_response(status, body), clearance=status == 208).outcome == "accepted"


@pytest.mark.parametrize(
    ("status", "body"),
    [(401, UNAUTHORIZED), (406, "This Version is not supported or not provided in the header.")],
)
def test_zatca_error_bodies_prove_that_nothing_was_booked(status, body):
    result = interpret_response(build_response(status, body), clearance=True)
    assert (result.kind, result.may_have_arrived) == (FailureKind.ACCOUNT, False)


@sqlite_only
@pytest.mark.parametrize(
    ("status", "build_invoice"),
    [(208, make_standard_invoice), (409, make_simplified_invoice), (303, make_standard_invoice)],
)
async def test_invoice_is_resent_after_an_html_response(harness, status, build_invoice):
    harness.zatca.inject("status", status=status, body=build_gateway_page(status).body)
    invoice = await harness.post_invoice(build_invoice())
    assert (invoice["status"], len(harness.zatca.calls())) == ("FAILED", 1)

    await harness.run_due_work(seconds=11)
    await harness.assert_finished_once(invoice["id"])


@sqlite_only
@pytest.mark.parametrize("status", [401, 403, 406, 413, 428, 429])
async def test_booked_invoice_is_not_booked_again_after_an_html_response(harness, status):
    harness.zatca.inject("lose_answer", status=status)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.retry_invoice(id, make_standard_invoice(note="Corrected"))
    await harness.run_due_work(hours=25)

    assert (harness.count_bookings(), (await harness.get_invoice(id))["in_doubt"]) == ({"INV-1": 1}, True)


@sqlite_only
async def test_large_invoice_can_be_corrected_after_an_nginx_413(harness):
    harness.zatca.inject("status", status=413, body=build_gateway_page(413).body)
    invoice = await harness.post_invoice(make_standard_invoice(line_items=[make_line_item()] * 200))

    assert (await harness.retry_invoice(invoice["id"], make_standard_invoice()))["revision"] == 2
    await harness.assert_finished_once(invoice["id"])


async def post_invoice_and_renew_unit(harness):
    harness.zatca.inject("throttle")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    accounts, client = harness.services.accounts, create_zatca_client(harness.settings, harness.transport)
    await add_sandbox_unit(accounts, client, TENANT, harness.clock())
    return id


@sqlite_only
@pytest.mark.parametrize("second_fault", ["throttle", "reject"])
async def test_html_401_stays_unconfirmed_after_a_resend_with_renewed_credentials(harness, second_fault):
    id = await post_invoice_and_renew_unit(harness)
    harness.zatca.inject("lose_answer", status=401)
    harness.zatca.inject(second_fault)
    assert (await harness.retry_invoice(id))["status"] == "FAILED"
    await harness.run_due_work(hours=25)

    assert (harness.count_bookings(), (await harness.get_invoice(id))["in_doubt"]) == ({"INV-1": 1}, True)


@sqlite_only
async def test_invoice_clears_after_a_day_of_empty_401_responses(harness):
    harness.zatca.inject("status", times=None, status=401, body="")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work(hours=25)
    harness.zatca.clear_faults()
    await harness.run_due_work(minutes=6)

    assert (await harness.get_invoice(id))["status"] == "CLEARED"


@sqlite_only
async def test_content_rejection_is_reported_after_an_empty_401_and_a_renewal(harness):
    id = await post_invoice_and_renew_unit(harness)
    harness.zatca.inject("status", status=401, body="")
    harness.zatca.inject("reject", code="BR-KSA-44")

    assert (await harness.retry_invoice(id))["status"] == "REJECTED"


@sqlite_only
async def test_an_earlier_decision_does_not_confirm_a_later_send(harness):
    id = await post_invoice_and_renew_unit(harness)
    harness.zatca.inject("status", status=503)
    await harness.retry_invoice(id)
    await harness.run_due_work(hours=25)
    harness.zatca.inject("lose_answer", status=401)
    harness.zatca.inject("reject", code="certificate-permissions")
    decision = {"booked": False, "by": "on call", "reason": "not in the portal"}
    await harness.send_request("POST", f"/api/v1/invoices/{id}/decision", decision)
    await harness.retry_invoice(id)

    assert harness.count_bookings() == {"INV-1": 1}


@sqlite_only
async def test_verify_notes_an_acceptance_that_was_recorded_from_a_proxy_page(harness, monkeypatch):
    harness.zatca.inject("lose_answer")
    await harness.retry_invoice((await harness.post_invoice(make_standard_invoice("BOOKED")))["id"])
    monkeypatch.setattr("adapters.zatca.responses.is_duplicate_body", lambda *_: True)  # As in release 0.1.0.
    harness.zatca.inject("status", status=208, body=build_gateway_page(208).body)
    invoice = await harness.post_invoice(make_standard_invoice())
    assert (invoice["status"], harness.count_bookings()) == ("CLEARED", {"BOOKED": 1})

    (note,) = (await verify_store(harness.store, harness.clock())).notes
    assert invoice["id"] in note.subject
    assert "Ask ZATCA" in note.message


@pytest.mark.parametrize(
    ("status", "fields", "expected_type"),
    [
        (200, {"uuid": "job", "error": None}, PendingJob),
        (400, {"uuid": "job", "error": {"code": 33, "text": "exists"}}, PendingJob),
        (400, {"uuid": None, "error": {"code": 32, "text": "invalid"}}, FinalResult),
    ],
)
async def test_atol_response_may_omit_its_optional_fields(sale_document, status, fields, expected_type):
    response = build_response(status, {"timestamp": "08.01.2027 12:00:00"} | fields)
    result = await build_atol_route(FakeAuthority(response)).submit_document(sale_document)

    assert isinstance(result, expected_type)


@sqlite_only
async def test_onboarding_attributes_no_foreign_response_to_zatca(harness):
    (unit,) = await harness.services.accounts.list_units(TENANT, "SANDBOX")
    grant = CertificateGrant(unit.credentials, "1", for_production=False)
    for response in generate_foreign_responses((200, 202, 303, 400, 401, 406, 428, 503)):
        client = create_zatca_client(harness.settings, ScriptedTransport(response))
        with pytest.raises(OnboardingError, match="compliance check 1 of 6 has no ZATCA body"):
            await onboarding.obtain_production_credentials(client, unit, grant, harness.clock())
        for current_credentials in (None, unit.credentials):
            with pytest.raises(OnboardingError, match="has no ZATCA body"):
                await onboarding.submit_csr(client, unit, "123345", current_credentials)


async def test_atol_registration_outcome_is_unknown_for_every_foreign_response(sale_document):
    for response in generate_foreign_responses():
        result = await build_atol_route(FakeAuthority(response)).submit_document(sale_document)
        assert is_unknown_outcome(result), response
        assert result.kind != FailureKind.RETRYABLE, response


async def test_atol_report_has_no_final_result_for_any_foreign_response(sale_document):
    for response in generate_foreign_responses():
        assert isinstance(
            await build_atol_route(FakeAuthority(response)).poll_job(sale_document, "job"), AttemptFailure
        ), response


async def test_foreign_token_response_is_an_account_failure_only_for_an_auth_status(sale_document):
    for response in generate_foreign_responses():
        result = await build_atol_route(ScriptedTransport(response)).submit_document(sale_document)
        expected = FailureKind.ACCOUNT if response.status in (400, 401, 403) else FailureKind.OUTAGE
        assert (result.kind, result.may_have_arrived) == (expected, False), response


@pytest.mark.parametrize(
    "next_responses",
    [
        [TransportError("could not connect", may_have_arrived=False)],
        [build_response(200, {"token": "second"}), build_atol_error(400, 40)],
    ],
)
async def test_foreign_401_from_atol_is_not_overridden_by_the_next_request(sale_document, next_responses):
    transport = ScriptedTransport(
        build_response(200, {"token": "first"}), build_response(401, ""), *next_responses
    )
    assert is_unknown_outcome(await build_atol_route(transport).submit_document(sale_document))


@pytest.mark.parametrize(("status", "code"), [(401, 20), (403, 14), (400, 56)])
async def test_atol_error_bodies_prove_that_nothing_was_registered(sale_document, status, code):
    result = await build_atol_route(FakeAuthority(build_atol_error(status, code))).submit_document(
        sale_document
    )
    assert (result.kind, result.may_have_arrived) == (FailureKind.ACCOUNT, False)
    assert status != 401 or "token-value" not in repr(result)


async def test_ofd_listing_has_no_final_result_for_any_foreign_response(sale_document):
    for response in generate_foreign_responses():
        transport = FakeAuthority(response)
        result = await RegisterRoute(
            transport, transport.build_client(OfdClient), store=AsyncMock()
        ).poll_job(sale_document, "job")
        assert isinstance(result, AttemptFailure), response


@pytest.fixture
def build_invoice_client(monkeypatch):
    async def skip_sleep(seconds):
        pass

    monkeypatch.setattr("fiscalflow.cli.common.invoice_client.asyncio", SimpleNamespace(sleep=skip_sleep))
    return lambda *responses: InvoiceClient(ScriptedTransport(*responses), "http://127.0.0.1", "key")


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("submit_batch", [[b"{}"]]), ("get_invoices", [["id"]]), ("retry_invoice", ["id", b"{}"])],
)
async def test_submit_client_raises_for_every_foreign_response(build_invoice_client, method, arguments):
    for response in generate_foreign_responses():
        with pytest.raises(CommandError, match=f"HTTP {response.status}: That is not fiscalflow's answer"):
            await getattr(build_invoice_client(response), method)(*arguments)


@pytest.mark.parametrize(
    ("outcome", "status", "expected"),
    [("known", "CLEARED", True), ("known", "REJECTED", False), ("conflict", "CLEARED", False)],
)
async def test_submit_client_detects_a_correction_that_was_stored_before_a_502(
    build_invoice_client, outcome, status, expected
):
    result = {"outcome": outcome, "id": "id", "invoice_number": "1", "status": status, "errors": []}
    client = build_invoice_client(
        build_response(502, "<html>"),
        build_response(400, {"detail": "Cannot retry invoice 1"}),
        build_response(200, {"results": [result]}),
    )
    assert await client.retry_invoice("id", b"{}") is expected
