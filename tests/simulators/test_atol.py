"""Tests of the ATOL Online simulator."""

import json
from contextlib import closing
from decimal import Decimal

import pytest

from simulators.atol.service import LOGIN, PASSWORD
from simulators.authorities import Authorities
from simulators.wire import Dropped, Request
from tests.simulators.saudi_unit import NOW

JSON_HEADERS = {"content-type": "application/json; charset=utf-8"}
DAY_SECONDS = 86_400
COMPANY = {"email": "shop@example.com", "sno": "osn", "inn": "1234567894", "payment_address": "example.com"}
ITEM = {
    "name": "Чай",
    "price": 19.99,
    "quantity": 3,
    "measure": 0,
    "sum": 59.97,
    "payment_method": "full_payment",
    "payment_object": 1,
    "vat": {"type": "vat22"},
}


def build_sale(external_id="r-17", key="receipt", **overrides):
    receipt = {
        "client": {"phone": "none"},
        "company": COMPANY,
        "items": [ITEM],
        "payments": [{"type": 1, "sum": 59.97}],
        "total": 59.97,
    }
    return {"timestamp": "01.03.2026 12:00:00", "external_id": external_id, key: receipt | overrides}


def get_error(response):
    return response.status, response.json()["error"]["code"]


class AtolClient:
    def __init__(self, authorities):
        self.authorities = authorities
        self.token = ""
        self.log_in()

    def post_json(self, path, content, headers=JSON_HEADERS):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        return self.authorities.handle(
            Request("POST", f"/atol/{path}", headers | {"token": self.token}, body)
        )

    def log_in(self):
        self.token = self.post_json("getToken", {"login": LOGIN, "pass": PASSWORD}).json()["token"]
        return self.token

    def register_sale(self, content=None):
        return self.post_json("shop/sell", content or build_sale())

    def get_report(self, registration, group="shop"):
        path = f"/atol/{group}/report/{registration.json()['uuid']}"
        return self.authorities.handle(Request("GET", path, {"token": self.token}))


@pytest.fixture
def client(authorities):
    return AtolClient(authorities)


def test_a_sale_is_signed_before_anyone_polls_and_reaches_the_ofd(authorities, client):
    registration = client.register_sale()
    assert (registration.status, registration.json()["status"], registration.json()["error"]) == (
        200,
        "wait",
        None,
    )
    (booking,) = authorities.atol.ledger()
    assert (booking["external_id"], booking["operation"], booking["total"]) == ("r-17", "sell", "59.97")
    report = json.loads(client.get_report(registration).body, parse_float=Decimal)
    payload = report["payload"]
    assert (report["status"], report["external_id"], payload["total"]) == ("done", "r-17", Decimal("59.97"))
    assert payload["receipt_datetime"] == "01.03.2026 12:00:00"
    (ofd_booking,) = authorities.ofd.ledger()
    for record in (booking, ofd_booking):
        assert record["fiscal_doc_number"] == payload["fiscal_document_number"]
        assert record["fiscal_sign"] == str(payload["fiscal_document_attribute"])


def test_a_lost_response_is_recovered_from_error_33_after_the_token_expires(authorities, client):
    authorities.atol.inject("lose_answer")
    assert client.register_sale() == Dropped()
    first_token = client.token
    authorities.clock.advance(DAY_SECONDS - 1)
    assert client.log_in() == first_token
    authorities.clock.advance(1)
    assert get_error(client.register_sale()) == (401, 11)
    assert client.log_in() != first_token
    duplicate_response = client.register_sale()
    assert (get_error(duplicate_response), duplicate_response.json()["status"]) == ((400, 33), "wait")
    assert client.get_report(duplicate_response).json()["status"] == "done"
    registrations = [call for call in authorities.atol.calls() if call["call"] == "register"]
    assert [(call["status"], call["booked"]) for call in registrations] == [
        (None, True),
        (401, False),
        (400, False),
    ]


def test_a_new_id_or_group_books_the_same_sale_again(authorities, client):
    client.register_sale()
    client.register_sale(build_sale("r-18"))
    client.post_json("other/sell", build_sale())
    authorities.clock.advance(DAY_SECONDS / 2)
    client.register_sale(build_sale("r-19"))
    ledger = authorities.atol.ledger()
    numbers = [
        (booking["fiscal_doc_number"], booking["shift_number"], booking["receipt_number"])
        for booking in ledger
    ]
    assert numbers == [(3, 1, 1), (4, 1, 2), (3, 1, 1), (7, 2, 1)]
    assert ledger[0]["fn_number"] != ledger[2]["fn_number"]


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (build_sale() | {"note": "x"}, "note"),
        (build_sale() | {"timestamp": "2026-03-01 12:00:00"}, "timestamp"),
        (build_sale() | {"service": {"callback_url": ""}}, "callback_url"),
        (build_sale(17), "external_id"),
        (build_sale(key="correction"), "receipt"),
        (build_sale(client={}), "email or a phone"),
        (build_sale(cashier=None), "cashier"),
        (build_sale(items=[]), "items"),
        (build_sale(items=[ITEM | {"tax": "vat22"}]), "items.0.tax"),
        (build_sale(items=[ITEM | {"price": "19.99"}]), "items.0.price"),
        (build_sale(items=[ITEM | {"price": 19.991}]), "items.0.price"),
        (build_sale(items=[ITEM | {"price": 1e300}]), "items.0.price"),
        (build_sale(items=[ITEM | {"price": 20}]), "price times quantity"),
        (build_sale(items=[ITEM | {"name": "я" * 129}]), "name"),
        (build_sale(items=[ITEM | {"measure": 1}]), "measure"),
        (build_sale(items=[ITEM | {"payment_object": "commodity"}]), "payment_object"),
        (build_sale(items=[ITEM | {"payment_object": 28}]), "payment_object"),
        (build_sale(items=[ITEM | {"vat": {"type": "vat18"}}]), "vat.type"),
        (build_sale(items=[ITEM | {"agent_info": {"type": "another"}}]), "supplier_info"),
        (build_sale(total=59.98), "sum of the items"),
        (build_sale(payments=[{"type": 0, "sum": 100}]), "payments"),
    ],
)
def test_an_invalid_body_is_error_32_and_leaves_its_id_free(client, content, expected_text):
    response = client.register_sale(content)
    assert get_error(response) == (400, 32)
    assert expected_text in response.json()["error"]["text"]
    assert client.register_sale().status == 200


def test_a_correction_needs_its_basis(authorities, client):
    assert get_error(client.post_json("shop/sell_correction", build_sale(key="correction"))) == (400, 32)
    basis = {"type": "self", "base_date": "28.02.2026"}
    assert (
        client.post_json(
            "shop/sell_refund_correction", build_sale(key="correction", correction_info=basis)
        ).status
        == 200
    )
    (ofd_booking,) = authorities.ofd.ledger()
    assert (ofd_booking["type"], ofd_booking["operation"]) == ("RECEIPT_CORRECTION", 2)


def test_protocol_errors_have_their_codes(authorities, client):
    assert get_error(client.post_json("getToken", {"login": LOGIN, "pass": "other"})) == (401, 12)
    assert get_error(client.post_json("getToken", {"login": LOGIN})) == (400, 13)
    assert get_error(client.post_json("shop/give", build_sale())) == (400, 31)
    assert get_error(client.register_sale(b"{")) == (400, 40)
    assert get_error(client.post_json("shop/sell", build_sale(), headers={})) == (415, 41)
    registration = client.register_sale()
    assert get_error(client.get_report(registration, group="other")) == (400, 30)
    authorities.clock.advance(32 * DAY_SECONDS)
    client.log_in()
    assert get_error(client.get_report(registration)) == (400, 30)
    client.token = "unknown"
    assert get_error(client.register_sale()) == (401, 10)


def test_a_slow_receipt_returns_error_34_for_the_configured_poll_count(authorities, client):
    authorities.atol.inject("slow", polls=2)
    authorities.atol.inject("down", on="report", external_id="r-17")
    registration = client.register_sale()
    assert client.get_report(registration).status == 503
    assert [get_error(client.get_report(registration)) for _ in range(2)] == [(200, 34)] * 2
    assert client.get_report(registration).json()["status"] == "done"


@pytest.mark.parametrize(
    ("kind", "options", "failure", "booking_count"),
    [
        ("queue_timeout", {}, ("timeout", 1), 0),
        ("agent_fail", {"code": 2007}, ("agent", 2007), 0),
        ("driver_fail", {}, ("driver", 2), 0),
        ("driver_fail", {"booked": True}, ("driver", 2), 1),
    ],
)
def test_a_failed_receipt_keeps_its_id(authorities, client, kind, options, failure, booking_count):
    authorities.atol.inject(kind, **options)
    report = client.get_report(client.register_sale()).json()
    assert (report["status"], report["payload"]) == ("fail", None)
    assert (report["error"]["type"], report["error"]["code"]) == failure
    assert get_error(client.register_sale()) == (400, 33)
    assert len(authorities.atol.ledger()) == booking_count


def test_an_invalid_inn_fails_in_the_report(client):
    registration = client.register_sale(build_sale(company=COMPANY | {"inn": "1234567891"}))
    assert get_error(client.get_report(registration)) == (200, 2003)


def test_any_system_error_can_be_injected(authorities, client):
    authorities.atol.inject("error", code=56)
    authorities.atol.inject("status", status=500)
    assert [get_error(client.register_sale()) for _ in range(2)] == [(400, 56), (500, 50)]
    assert authorities.atol.ledger() == []
    for options, expected_text in [({"code": 99}, "code"), ({"code": 1, "on": "documents"}, "on")]:
        with pytest.raises(ValueError, match=f"^{expected_text}:"):
            authorities.atol.inject("error", **options)


def test_tokens_ids_and_numbers_survive_a_restart(tmp_path):
    with closing(Authorities(tmp_path, lambda: NOW)) as authorities:
        client = AtolClient(authorities)
        registration = client.register_sale()
    with closing(Authorities(tmp_path, lambda: NOW)) as client.authorities:
        assert client.register_sale().json()["uuid"] == registration.json()["uuid"]
        assert (
            client.get_report(client.register_sale(build_sale("r-18"))).json()["payload"][
                "fiscal_document_number"
            ]
            == 4
        )
        assert len(client.authorities.ofd.ledger()) == 2
