"""Tests the parsing, schema validation and digest of an invoice request."""

import json
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from domain.parsing import MalformedRequestError, parse_request
from domain.zatca.fields import RIYADH
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest, Line
from tests.domain.zatca.invoices import (
    ADDRESS,
    BUYER,
    CITIZEN_BUYER,
    SELLER_FIELDS,
    build_body,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    validate_request,
)


def list_invalid_fields(text):
    with pytest.raises(MalformedRequestError) as raised:
        parse_request(InvoiceRequest, text)
    return [".".join(map(str, field_error.loc[1:])) for field_error in raised.value.field_errors]


def build_json_with_price(literal):
    return json.dumps(build_body(build_line("PRICE"))).replace('"PRICE"', literal)


@pytest.mark.parametrize(
    "literal",
    [
        *("NaN", "Infinity", "-Infinity", '"NaN"', '"sNaN"', '"inf"', "true", "null", "[1]", "{}", '""'),
        *("1e12", "1e999999", '"1e999999999999999999999"', "1e-30", "1e-999999", "0." + "1" * 31, "9" * 4000),
        *('"1,250.50"', '"1_000"', '"12 SAR"', r'"1\u0000"', r'"\ud800"'),
    ],
    ids=lambda literal: literal[:20],
)
def test_an_invalid_number_is_rejected_with_its_field_path(literal):
    assert list_invalid_fields(build_json_with_price(literal)) == ["line_items.0.unit_price"]


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("1.005", "1.005"),
        ('" 2.50 "', "2.5"),
        ("3.5e2", "350"),
        ("-0.0", "0"),
        ("0e999999", "0"),
        ("0.30000000000000004", "0.30000000000000004"),
        ("8.695652173913043478260869565", "8.695652173913043478260869565"),
        ('"١٢.٥"', "12.5"),
        ("1." + "0" * 500, "1"),
    ],
    ids=lambda text: text[:20],
)
def test_a_number_is_parsed_exactly(literal, expected):
    assert (
        str(parse_request(InvoiceRequest, build_json_with_price(literal)).line_items[0].unit_price)
        == expected
    )


@pytest.mark.parametrize("character", "\x00\x08\x0b\x1b\x7f\x85\ud800\udfff\ufffe\uffff", ids=ascii)
def test_characters_that_are_invalid_in_xml_are_rejected(character):
    text = f"a{character}b"
    payload = build_body(build_line(name=text), invoice_number=text, buyer_address={"city": text})
    assert set(list_invalid_fields(json.dumps(payload))) == {
        "invoice_number",
        "buyer_address.city",
        "line_items.0.name",
    }


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"discont": 5}, "discont"),
        ({"discont": None}, "discont"),
        ({"invoice_number": " "}, "invoice_number"),
        ({"invoice_number": "A\nB"}, "invoice_number"),
        ({"invoice_number": "9" * 128}, "invoice_number"),
        ({"invoice_number": 7}, "invoice_number"),
        ({"invoice_date": 1798761600}, "invoice_date"),
        ({"invoice_date": "1798761600"}, "invoice_date"),
        ({"invoice_date": "2026-03-01"}, "invoice_date"),
        ({"invoice_date": "2026-02-30T10:00:00"}, "invoice_date"),
        ({"invoice_date": "1448-07-23T10:00:00"}, "invoice_date"),
        ({"invoice_date": "0001-01-01T00:00:00+23:00"}, "invoice_date"),
        ({"invoice_date": "9999-12-31T23:59:59-23:00"}, "invoice_date"),
        ({"supply_date": 0}, "supply_date"),
        ({"supply_date": "2026-02-28T21:00:00Z"}, "supply_date"),
        ({"supply_date": "2026-02-30T00:00:00"}, "supply_date"),
        ({"buyer_id": {"scheme": "CRN", "value": ""}}, "buyer_id.value"),
        ({"buyer_address": {"stret": ""}}, "buyer_address.stret"),
        ({"supply_date": "01/02/2026"}, "supply_date"),
        ({"invoice_type": 380}, "invoice_type"),
        ({"invoice_type": True}, "invoice_type"),
        ({"prices_include_tax": "no"}, "prices_include_tax"),
        ({"export": 1}, "export"),
        ({"note": "x" * 1001}, "note"),
        ({"line_items": []}, "line_items"),
        ({"line_items": [build_line()] * 10_001}, "line_items"),
        ({"line_items": [build_line(quantity=False)] * 10_000}, "line_items.0.quantity"),
        ({"line_items": [build_line(discont=5)]}, "line_items.0.discont"),
        (CITIZEN_BUYER, "subtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_error_names_its_field(fields, name):
    assert list_invalid_fields(json.dumps(build_body(**fields))) == [name]


def test_a_field_name_with_a_lone_surrogate_is_rejected():
    assert list_invalid_fields(json.dumps(build_body(**{"a\ud800": 1})))


@pytest.mark.parametrize(
    "invoice_date", ["2026-03-01T09:00:00Z", "2026-03-01 12:00", "2026-03-01T14:30:00.9999999+05:30"]
)
def test_a_time_becomes_whole_seconds_in_riyadh(invoice_date):
    assert build_request(invoice_date=invoice_date).invoice_date.isoformat() == "2026-03-01T12:00:00+03:00"


def test_the_buyer_decides_the_subtype_unless_it_is_given():
    assert build_request().is_simplified
    assert build_request(buyer_name="Walk-in", buyer_tax_number="").is_simplified
    assert not build_request(**BUYER).is_simplified
    assert not build_request(**BUYER | CITIZEN_BUYER).is_simplified
    assert build_request(**BUYER, subtype="simplified").is_simplified
    assert not build_request(**CITIZEN_BUYER, subtype="standard").is_simplified


DATED_FIELDS = {"invoice_date": "2026-03-01T12:00:00+03:00", **BUYER}


@pytest.mark.parametrize(
    "equivalent_body",
    [
        dict(reversed(build_body(**DATED_FIELDS).items())),
        build_body(build_line(100.0, "1.00", tax_rate="1.5e1"), **DATED_FIELDS),
        build_body(
            build_line(tax_category="S", discount="0.00", unit_code="PCE", exemption_code=None),
            **DATED_FIELDS,
        ),
        build_body(**DATED_FIELDS | {"invoice_date": "2026-03-01T09:00:00.5Z", "invoice_number": " INV-1 "}),
        build_body(
            **DATED_FIELDS, invoice_type=388, mode="PHASE_2", subtype="standard", supply_date="2026-03-01"
        ),
        build_body(
            **DATED_FIELDS, export=False, currency="sar", charges=[], discount=None, note="", nominal=None
        ),
        build_body(**DATED_FIELDS, environment="PRODUCTION"),
        build_body(**DATED_FIELDS, supply_date="2026-03-01T00:00:00"),
        build_body(**DATED_FIELDS, supply_date="2026-03-01T00:00:00.000Z"),
        build_body(build_line(charge={}), **DATED_FIELDS, buyer_id={"scheme": "", "value": None}),
        build_body(**DATED_FIELDS | {"buyer_tax_number": "SA 3999-9999 9800 003"}),
        build_body(**DATED_FIELDS | {"buyer_tax_number": "\u200f٣٩٩٩٩٩٩٩٩٨٠٠٠٠٣"}),
        build_body(
            **DATED_FIELDS | {"buyer_address": ADDRESS | {"postal_code": "١٢٢٢٢", "building_number": "۲۳۲۲"}}
        ),
    ],
)
def test_equivalent_requests_have_the_same_digest(equivalent_body):
    assert (
        parse_request(InvoiceRequest, json.dumps(equivalent_body)).compute_digest()
        == build_request(**DATED_FIELDS).compute_digest()
    )


def test_any_change_of_meaning_changes_the_digest():
    changes = [
        {},
        {"invoice_number": "inv-1"},
        {"invoice_date": "2026-03-01T12:00:01"},
        {"mode": "PHASE_1"},
        {"unit": "till-2"},
        {"subtype": "simplified"},
        {"supply_date": "2026-02-28"},
        {"export": True},
        {"discount": "0.01"},
        {"buyer_address": ADDRESS | {"city": "Jeddah"}},
        {"line_items": [build_line("100.000000000000000000000000001")]},
        {"line_items": [build_line(), build_line(50)]},
        {"line_items": [build_line(50), build_line()]},
    ]
    assert len({build_request(**DATED_FIELDS | change).compute_digest() for change in changes}) == len(
        changes
    )


def test_digests_never_change_because_they_are_stored():
    assert (
        build_request(**DATED_FIELDS).compute_digest()
        == "31ca7c4e0c23713f22b2dd7e05f4097614d5662d4cc00c26e87a6c9fd95cbccc"
    )


def test_a_new_optional_field_changes_no_digest():
    class LaterRequest(InvoiceRequest):
        payment_terms: str | None = None

    assert (
        LaterRequest.model_validate(build_body(**DATED_FIELDS)).compute_digest()
        == build_request(**DATED_FIELDS).compute_digest()
    )


def test_a_request_round_trips_through_json():
    original = build_request(
        build_line("1e-7", charge=build_charge()),
        build_line(**build_exemption("Z", "VATEX-SA-32")),
        prepayments=[build_prepayment()],
        supply_date="2026-01-01",
        **BUYER,
    )
    assert parse_request(InvoiceRequest, original.model_dump_json()) == original


def test_the_schema_offers_amounts_as_numbers_or_strings():
    price = InvoiceRequest.model_json_schema()["$defs"]["Line"]["properties"]["unit_price"]
    assert {option["type"] for option in price["anyOf"]} == {"number", "string"}


ARBITRARY_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.decimals()
    | st.text(st.characters(exclude_categories=()))
    | st.datetimes().map(datetime.isoformat)
    | st.sampled_from([-100, 0, Decimal("-999999999999.99"), Decimal("1e-29"), "Z", "381"]),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=2)
    ),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(list(InvoiceRequest.model_fields)), ARBITRARY_VALUES, max_size=1),
    st.dictionaries(st.sampled_from(list(Line.model_fields)), ARBITRARY_VALUES, max_size=1),
    st.booleans(),
)
def test_arbitrary_values_raise_only_validation_errors(fields, line_fields, inclusive):
    try:
        invoice = InvoiceRequest.model_validate(
            build_body(build_line() | line_fields, prices_include_tax=inclusive) | fields
        )
    except ValidationError:
        return
    assert invoice.invoice_date.tzinfo == RIYADH
    assert len(invoice.compute_digest()) == 64
    totals = validate_request(invoice).totals
    assert totals.payable.is_finite()


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"vat_number": "399999999900004"}, "vat_number"),
        ({"vat_number": "3٩9999999900003"}, "vat_number"),
        ({"identifier": {"scheme": "NAT", "value": "1083920475"}}, "identifier"),
        ({"identifier": {"scheme": "CRN", "value": "101052837"}}, "identifier"),
        ({"identifier": {"scheme": "OTH", "value": "A-1"}}, "identifier"),
        ({"address": ADDRESS | {"building_number": "12"}}, "address"),
        ({"address": ADDRESS | {"postal_code": "1222"}}, "address"),
        ({"address": ADDRESS | {"district": ""}}, "address"),
        ({"address": ADDRESS | {"country": "AE"}}, "address"),
    ],
)
def test_a_seller_is_checked_when_registered(change, field):
    with pytest.raises(ValidationError) as raised:
        Seller.model_validate(SELLER_FIELDS | change)
    assert [error["loc"][0] for error in raised.value.errors()] == [field]
