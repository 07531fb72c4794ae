"""Tests the cloud's comparison of an edge unit's XML. A false mismatch would block a valid sale."""

from random import Random

import pytest

from domain.zatca.amounts import calculate_totals
from domain.zatca.unit_protocol import EdgeInvoice
from domain.zatca.xml_comparison import find_mismatched_fields
from tests.domain.zatca.invoices import (
    NOTE_FIELDS,
    NOW,
    SELLER,
    UUID,
    build_line,
    build_request,
    sign_invoice,
    validate_request,
)
from tests.domain.zatca.test_random_invoices import generate_invoice_fields


def compare_requests(signed_request, declared_request):
    chain_fields = {"unit": "u", "icv": 1, "uuid": UUID, "hash": "h", "first_hash": "h"}
    edge_invoice = EdgeInvoice(
        **chain_fields, issued_at=NOW, request="", xml=sign_invoice(signed_request).xml
    )
    return find_mismatched_fields(edge_invoice, declared_request, SELLER, calculate_totals(declared_request))


def test_invoices_of_every_kind_match_their_own_requests():
    invoices = [build_request(**generate_invoice_fields(Random(seed))) for seed in range(200)]
    invoices.append(
        build_request(build_line(name=" a\r\n<b> & ]]>\tقهوة ", quantity="0.0000001"), buyer_name="A\r\nB")
    )
    accepted = [invoice for invoice in invoices if not validate_request(invoice).errors]
    assert len(accepted) > 100
    assert accepted[-1] is invoices[-1]
    assert [mismatches for invoice in accepted if (mismatches := compare_requests(invoice, invoice))] == []


@pytest.mark.parametrize(
    ("declared_request", "expected_field"),
    [
        (build_request(invoice_number="another"), "invoice_number"),
        (build_request(invoice_date="2026-01-01T00:00:00"), "issue date"),
        (build_request(invoice_type="381", **NOTE_FIELDS), "invoice_type"),
        (build_request(buyer_name="Someone"), "buyer_name"),
        (build_request(build_line(name="Something else")), "line_items' names"),
        (build_request(build_line("50", 2)), "line_items' quantities"),
        (build_request(payable_rounding="0.05"), "payable_amount"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatched_field_is_reported(declared_request, expected_field):
    assert expected_field in compare_requests(build_request(), declared_request)
