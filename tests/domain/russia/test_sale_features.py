"""Corrections, marked goods, business buyers, paperless receipts and agents' lines in the sale model."""

from datetime import date, datetime

import msgspec
import pytest

from domain.parsing import MalformedRequestError, parse_request
from domain.russia import (
    ALL_FEATURES,
    Feature,
    Sale,
    ShopSettings,
    compute_sale_digest,
    convert_late_sale,
    resolve_sale,
    validate_correction_date,
)
from tests.domain.russia.sales import (
    AGENT_ITEM,
    CORRECTION,
    MILK_CODE,
    MILK_ITEM,
    PERMISSION,
    SHOP_SETTINGS,
    SUPPLIER,
    TEA_ITEM,
    TOBACCO_CODE,
    build_payments,
    build_resolved_sale,
    build_sale_request,
    collect_field_errors,
)

RECEIPT_ID = "0b9e1a52-7c55-4c0e-9d53-0a3c6f1f7e11"
FEATURE_FIELDS = {
    Feature.CORRECTION: {"type": "sale_correction", "correction": CORRECTION},
    Feature.MARKING: {"items": [MILK_ITEM]},
    Feature.BUSINESS_BUYER: {"buyer_name": "ООО Ромашка", "buyer_inn": "1234567894"},
    Feature.PAPERLESS: {"print": False, "buyer_contact": "a@example.com"},
    Feature.AGENT: {"items": [AGENT_ITEM]},
}


def build_marked_fields(item_fields=None, **marking):
    return {"items": [MILK_ITEM | (item_fields or {}) | {"marking": {"code": MILK_CODE} | marking}]}


def build_correction_fields(**correction):
    return {"type": "sale_correction", "correction": CORRECTION | correction}


@pytest.mark.parametrize("feature", Feature)
def test_a_feature_is_rejected_unless_the_signer_supports_it(feature):
    request = build_sale_request(**FEATURE_FIELDS[feature])
    with pytest.raises(MalformedRequestError, match="This register cannot"):
        resolve_sale(request, SHOP_SETTINGS, ALL_FEATURES - {feature})
    sale = resolve_sale(request, SHOP_SETTINGS, {feature})
    assert [use.feature for use in sale.list_features()] == [feature]
    stored_request = parse_request(Sale, msgspec.json.encode(sale).decode())
    assert resolve_sale(stored_request, ShopSettings(), ALL_FEATURES) == sale
    assert compute_sale_digest(stored_request) == compute_sale_digest(sale)


def test_an_ordinary_sale_is_stored_as_in_version_1():
    assert msgspec.json.encode(build_resolved_sale(discount=0, print=True)).decode() == (
        '{"pos_id":"POS-001","type":"sale","tax_system":"osn","items":[{"name":"Чай","price":"120.00",'
        '"quantity":"2","total":"240.00","vat_rate":"22","measure":"piece","payment_method":"full_payment",'
        '"payment_object":1}],"payments":[{"type":"card","amount":"240.00"}]}'
    )


def test_every_optional_field_changes_the_digest():
    variants = [{}, *FEATURE_FIELDS.values(), {"buyer_contact": "a@example.com"}, {"buyer_inn": "1234567894"}]
    variants += [{"discount": 1}, {"discount": 2}, {"prepayment_receipts": [RECEIPT_ID]}]
    variants += [{"items": [TEA_ITEM | change]} for change in ({"discount": 0.01}, {"discountable": False})]
    variants += [
        {"items": [AGENT_ITEM | {"supplier": SUPPLIER | change}]}
        for change in ({"inn": "123654789507"}, {"name": "Ферма"}, {"phone": None})
    ]
    variants += [{"items": [AGENT_ITEM | {"agent_type": "attorney"}]}]
    variants += [
        build_marked_fields(**change) for change in ({}, {"fraction": "1/2"}, {"code": TOBACCO_CODE})
    ]
    variants += [
        build_marked_fields(permission=PERMISSION | change)
        for change in ({"timestamp": 1}, {"request_id": "a"}, {"instance": "a", "version": "b"})
    ]
    variants += [
        build_correction_fields(**change)
        for change in (
            {"base_date": "2026-01-03"},
            {"base_number": "1"},
            {"base_number": "1", "type": "instruction"},
            {"original_fiscal_sign": "1"},
        )
    ]
    requests = [build_sale_request(payments=build_payments(cash=240), **fields) for fields in variants]
    assert len(set(map(compute_sale_digest, requests))) == len(variants)


@pytest.mark.parametrize(
    ("fields", "field_path", "expected_message"),
    [
        ({"type": "sale_correction"}, "correction", "base_date"),
        ({"correction": CORRECTION}, "type", "sale_correction"),
        (build_correction_fields(type="instruction"), "correction.base_number", "order"),
        (build_correction_fields(base_date="02.01.2026"), "correction.base_date", "2027-01-02"),
        (build_correction_fields(base_date=0), "correction.base_date", "2027-01-02"),
        (build_correction_fields(base_date="2026-02-30"), "correction.base_date", "valid date"),
        (build_correction_fields(base_number="1" * 33), "correction.base_number", "32"),
        (build_correction_fields(original_fiscal_sign=2**32), "correction.original_fiscal_sign", "integer"),
        ({"buyer_name": "ООО Ромашка"}, "buyer_inn", "INN"),
        ({"buyer_inn": "1234567891"}, "buyer_inn", "check digits"),
        ({"print": False}, "buyer_contact", "paperless"),
        ({"print": "no"}, "print", "boolean"),
        ({"items": [TEA_ITEM | {"agent_type": "attorney"}]}, "items.0.supplier", "both"),
        ({"items": [TEA_ITEM | {"supplier": SUPPLIER}]}, "items.0.agent_type", "both"),
        ({"items": [AGENT_ITEM | {"agent_type": 3}]}, "items.0.agent_type", "commission_agent"),
        (
            {"items": [AGENT_ITEM | {"supplier": SUPPLIER | {"phone": "a@b.ru"}}]},
            "items.0.supplier.phone",
            "+7",
        ),
        (build_marked_fields(code=MILK_CODE.replace("\x1d", "")), "items.0.marking.code", "1Dh"),
        (build_marked_fields(code=MILK_CODE.replace("a", "ф")), "items.0.marking.code", "keyboard layout"),
        (build_marked_fields(code="4600000000008"), "items.0.marking.code", "not the barcode"),
        (build_marked_fields(code=MILK_CODE * 5), "items.0.marking.code", "150"),
        (build_marked_fields(fraction="2/2"), "items.0.marking.fraction", "below 1"),
        (build_marked_fields({"measure": "kg"}, fraction="1/2"), "items.0.measure", "pieces"),
        (build_marked_fields({"price": 120, "quantity": 2}), "items.0.quantity", "own line"),
        (build_marked_fields({"payment_object": 4}), "items.0.payment_object", "33"),
        (
            build_marked_fields(permission=PERMISSION | {"request_id": "a&b"}),
            "items.0.marking.permission.request_id",
            "pattern",
        ),
        (
            build_marked_fields(permission=PERMISSION | {"instance": "a"}),
            "items.0.marking.permission.version",
            "both",
        ),
        ({"items": [MILK_ITEM, TEA_ITEM, MILK_ITEM]}, "items.2.marking.code", "Scan each item once"),
        ({"items": [MILK_ITEM | {"measure": "l"}] * 129}, "items", "split the sale"),
        ({"prepayment_receipts": ["17"]}, "prepayment_receipts.0", "receipt_id"),
        ({"prepayment_receipts": [RECEIPT_ID]}, "payments", "as a prepayment"),
    ],
)
def test_invalid_content_is_rejected_with_its_field_path(fields, field_path, expected_message):
    field_errors = collect_field_errors(**fields)
    assert list(field_errors) == [field_path]
    assert expected_message in field_errors[field_path]


@pytest.mark.parametrize("template", ["{}", "{}\r\n", "]d2{}", "\x1d{}\t", "\xe8{}"])
def test_a_scanner_prefix_and_suffix_are_removed(template):
    sale = build_resolved_sale(**build_marked_fields(code=template.format(MILK_CODE)))
    assert sale.items[0].marking.code == MILK_CODE


@pytest.mark.parametrize(
    ("fields", "sale_type", "expected_status", "expected_payment_object"),
    [
        (build_marked_fields(), "sale", 1, 33),
        (build_marked_fields(fraction="1/2"), "sale", 2, 33),
        (build_marked_fields({"payment_object": 2}, code=TOBACCO_CODE), "refund", 3, 31),
        (build_marked_fields({"measure": "l"}), "refund", 4, 33),
    ],
)
def test_a_marked_line_gets_its_status_and_payment_object(
    fields, sale_type, expected_status, expected_payment_object
):
    sale = build_resolved_sale(type=sale_type, **fields)
    assert sale.items[0].get_marking_status(sale.type).code == expected_status
    assert sale.items[0].payment_object == expected_payment_object


@pytest.mark.parametrize(
    ("sold_at", "now", "is_converted"),
    [
        ("2027-01-02T09:00+10:00", "2027-01-02T13:59Z", False),
        ("2027-01-02T09:00+10:00", "2027-01-02T14:00Z", True),
        ("2027-01-02T23:50+03:00", "2027-01-03T00:50+03:00", False),
        ("2027-01-02T23:50+03:00", "2027-01-03T00:51+03:00", True),
        ("2027-01-02T09:00+03:00", "2027-01-01T09:00+03:00", False),
    ],
)
def test_a_sale_becomes_a_correction_on_a_later_day_and_over_an_hour_late(sold_at, now, is_converted):
    refund = build_resolved_sale(type="refund")
    correction = build_resolved_sale(
        type="refund_correction", correction=CORRECTION | {"base_date": "2027-01-02"}
    )
    converted = convert_late_sale(refund, datetime.fromisoformat(sold_at), datetime.fromisoformat(now))
    assert converted == (correction if is_converted else refund)


def test_a_correction_keeps_its_base_date_which_cannot_be_in_the_future():
    sale = build_resolved_sale(**build_correction_fields())
    sold_at, now = map(datetime.fromisoformat, ("2027-01-02T09:00Z", "2027-01-05T09:00Z"))
    assert convert_late_sale(sale, sold_at, now) is sale
    validate_correction_date(sale, date(2026, 1, 2))
    with pytest.raises(MalformedRequestError, match=r"correction\.base_date.*future"):
        validate_correction_date(sale, date(2026, 1, 1))
