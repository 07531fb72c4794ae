"""Tests of booking, duplicate detection and faults in the ZATCA simulator."""

import pytest

from simulators.wire import Dropped
from tests.simulators.saudi_unit import FIRST_PIH, VAT_NUMBER, build_body, build_unsigned_xml, get_codes

DAY_SECONDS = 86_400


def list_call_results(authorities):
    return [(call["status"], call["booked"]) for call in authorities.zatca.calls()]


def test_the_ledger_and_the_calls_identify_each_document(authorities, unit):
    xml = unit.build_standard()
    assert unit.clear_invoice(xml).json()["clearanceStatus"] == "CLEARED"
    identity = {
        "invoice_number": "INV-1",
        "invoice_type": "388",
        "uuid": build_body(xml)["uuid"],
        "icv": 7,
        "pih": FIRST_PIH,
        "hash": build_body(xml)["invoiceHash"],
        "flow": "clearance",
        "vat_number": VAT_NUMBER,
        "certificate": unit.certificate.serial,
        "total": "230.00",
        "tax": "30.00",
    }
    now = "2026-03-01T09:00:00+00:00"
    assert authorities.zatca.ledger() == [identity | {"booked_at": now}]
    assert authorities.zatca.calls() == [identity | {"status": 200, "booked": True, "fault": None, "at": now}]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"accept_version": None}, 406),
        ({"accept_version": "V1"}, 406),
        ({"content_type": "text/xml"}, 415),
        ({"authorization": None}, 401),
        ({"clearance_status": None}, 400),
        ({"clearance_status": "0"}, 400),
    ],
)
def test_headers_are_enforced(authorities, unit, headers, status):
    unit.clear_invoice(unit.build_standard(), **headers)
    assert list_call_results(authorities) == [(status, False)]


def test_each_subtype_has_one_flow(unit):
    assert get_codes(unit.clear_invoice(unit.build_simplified())) == ["XML-INVOICE-ERROR"]
    assert get_codes(unit.report_invoice(unit.build_standard())) == ["XML-INVOICE-ERROR"]


def test_a_duplicate_is_detected_for_24_hours_and_then_booked_again(authorities, unit):
    standard, simplified = unit.build_standard(), unit.build_simplified("INV-2")
    first_response = unit.clear_invoice(standard)
    unit.report_invoice(simplified)
    authorities.clock.advance(DAY_SECONDS - 1)
    duplicate_response = unit.clear_invoice(standard)
    assert (duplicate_response.status, duplicate_response.json()["clearedInvoice"]) == (
        208,
        first_response.json()["clearedInvoice"],
    )
    duplicate_response = unit.report_invoice(simplified)
    assert (duplicate_response.status, duplicate_response.json()["reportingStatus"]) == (409, "NOT_REPORTED")
    assert len(authorities.zatca.ledger()) == 2

    authorities.clock.advance(2)
    assert unit.clear_invoice(standard).status == 200
    assert get_codes(unit.report_invoice(simplified), "warning") == ["BR-KSA-98"]
    assert [booking["invoice_number"] for booking in authorities.zatca.ledger()] == ["INV-1", "INV-2"] * 2


def test_a_rebuilt_invoice_is_booked_twice(authorities, unit):
    unit.clear_invoice(unit.build_standard())
    unit.clear_invoice(unit.build_standard(line_count=3))
    assert list_call_results(authorities) == [(200, True), (200, True)]


@pytest.mark.parametrize(
    ("kind", "options", "status", "booked", "expected_text"),
    [
        ("reject", {"code": "BR-KSA-63"}, 400, False, b"BR-KSA-63"),
        ("warn", {}, 202, True, b"WARNING"),
        ("throttle", {}, 429, False, b"Too Many"),
        ("down", {}, 503, False, b"nginx"),
        ("drop", {}, None, False, None),
        ("lose_answer", {}, None, True, None),
        ("lose_answer", {"status": 504}, 504, True, b"Gateway Time-out"),
        ("status", {"status": 401}, 401, False, b"Unauthorized"),
        ("status", {"status": 406}, 406, False, b"Version"),
        ("status", {"status": 413}, 413, False, b"Too Large"),
        ("status", {"status": 500}, 500, False, b"Internal Server Error"),
        ("status", {"status": 200, "body": "<html>Log in"}, 200, False, b"<html>Log in"),
        ("status", {"status": 400, "body": {"a": 1}}, 400, False, b'{"a":1}'),
    ],
)
def test_a_fault_applies_once_and_only_a_booking_causes_a_duplicate(
    authorities, unit, kind, options, status, booked, expected_text
):
    authorities.zatca.inject(kind, **options)
    response = unit.clear_invoice(unit.build_standard())
    assert expected_text in response.body if expected_text else response == Dropped()
    unit.clear_invoice(unit.build_standard())
    assert list_call_results(authorities) == [(status, booked), (208, False) if booked else (200, True)]


def test_a_delay_fault_books_immediately(authorities, unit):
    authorities.zatca.inject("delay", seconds=70)
    outcome = unit.clear_invoice(unit.build_standard())
    assert (outcome.seconds, outcome.then.status, len(authorities.zatca.ledger())) == (70, 200, 1)


def test_faults_queue_in_order_and_may_name_their_invoice(authorities, unit):
    authorities.zatca.inject("down", times=None, invoice_number="INV-9")
    authorities.zatca.inject("throttle", times=2, retry_after=30)
    authorities.zatca.inject("warn")
    responses = [unit.clear_invoice(unit.build_standard(f"INV-{number}")) for number in (1, 9, 1, 1, 2, 9)]
    assert [response.status for response in responses] == [429, 503, 429, 202, 200, 503]
    assert responses[0].headers["retry-after"] == "30"
    authorities.zatca.clear_faults()
    assert unit.clear_invoice(unit.build_standard("INV-9")).status == 200


def test_terse_duplicate_applies_only_to_a_duplicate(authorities, unit):
    authorities.zatca.inject("terse_duplicate")
    authorities.zatca.inject("lose_answer")
    assert unit.report_invoice(unit.build_simplified()) == Dropped()
    response = unit.report_invoice(unit.build_simplified())
    assert (response.status, response.json()["reportingStatus"]) == (409, "REPORTED_SUCCESSFULLY_EARLIER")


def test_standard_invoices_are_reported_while_clearance_is_off(authorities, unit):
    authorities.zatca.inject("clearance_off", times=None)
    assert unit.clear_invoice(unit.build_standard()).status == 303
    assert unit.report_invoice(unit.build_standard("INV-2")).status == 200
    authorities.zatca.clear_faults()
    assert unit.report_invoice(unit.build_standard()).status == 400
    assert unit.report_invoice(unit.build_standard("INV-2")).status == 409


def test_a_single_303_allows_reporting_of_that_invoice_only(authorities, unit):
    authorities.zatca.inject("clearance_off")
    assert unit.clear_invoice(unit.build_standard()).status == 303
    assert unit.report_invoice(unit.build_standard("INV-2")).status == 400
    assert unit.report_invoice(unit.build_standard()).status == 200


def test_ten_thousand_lines_are_cleared(authorities, unit):
    assert unit.clear_invoice(build_unsigned_xml(line_count=10_000)).status == 200
    assert authorities.zatca.ledger()[0]["total"] == "1150000.00"
