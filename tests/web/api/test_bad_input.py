"""Malformed and oversized request bodies are rejected, and nothing is stored."""

import json

from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_standard_invoice
from web.common.bodies import MAX_BODY_BYTES


def make_body_with_price(literal):
    return json.dumps(make_standard_invoice()).replace('"350.00"', literal).encode()


CASES = [
    (b"", "Invalid JSON"),
    (b'{"invoice_number": "INV-1",}', "Invalid JSON"),
    (b"[]", "a JSON object"),
    (json.dumps(make_standard_invoice()).encode("utf-16"), "UTF-8"),
    (b"[" * 1_000_000, "50,000 arrays and objects"),
    (b'{"a":' * 200_000, "50,000 arrays and objects"),
    (make_body_with_price("[" * 500 + "]" * 500), "unit_price"),
    *(
        (make_body_with_price(number), "unit_price")
        for number in ("NaN", "-Infinity", '"NaN"', "1e999999999", '"1e-999999999"', "true")
    ),
    (make_body_with_price("0." + "1" * 1_000_000), "unit_price"),
    (make_body_with_price("1e99999999999999999999"), "exponent"),
    (make_body_with_price("9" * 1_000_000), "digits"),
    (make_body_with_price('1, "unit_price": 2'), "given twice"),
    (make_body_with_price('1, "\\ud800": 2'), "line_items"),
    *(
        (make_standard_invoice(line_items=[make_line_item(name=f"Chair{character}x")]), "name")
        for character in ("\x00", "\x1b", "\ud800", "\uffff")
    ),
    (make_standard_invoice("INV\n1"), "invoice_number"),
    (make_standard_invoice(discont=5), "discont"),
    (make_standard_invoice(invoice_date="0001-01-01T00:00:00+14:00"), "invoice_date"),
    (make_standard_invoice(line_items=[]), "line_items"),
    (make_standard_invoice(line_items=[make_line_item()] * 10_001), "line_items"),
    (make_standard_invoice(line_items=[{}] * 40_000), "line_items"),
    (make_standard_invoice(line_items=[1.0] * 1_000_000), "300,000 values"),
    ({str(number): 0 for number in range(100_000)}, "fields"),
]


async def test_bad_input_is_refused_with_its_cause_and_nothing_is_stored(harness):
    for body, cause in CASES:
        response = await harness.post_invoice(body)
        assert (response.status, cause in json.dumps(response["detail"])) == (422, True), (
            cause,
            response.body[:300],
        )
        assert len(response.body) < 10_000

    assert await harness.store.intake.list_due(TENANT, harness.clock().replace(year=2999), 1) == []
    assert ((await harness.list_invoices())["invoices"], await harness.get_chain_entries()) == ([], [])


async def test_a_body_over_the_limit_is_refused_whether_or_not_it_states_its_length(harness):
    async def iter_chunks():
        for _ in range(11):
            yield b" " * 2**20

    declared_length_response = await harness.post_invoice(b" " * (MAX_BODY_BYTES + 1))
    async with harness.session.post(
        f"{harness.url}/api/v1/invoices", data=iter_chunks(), headers={"X-API-Key": harness.api_key}
    ) as chunked_response:
        assert (declared_length_response.status, chunked_response.status) == (413, 413)
    assert "10,485,760 bytes" in declared_length_response["detail"]
