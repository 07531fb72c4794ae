"""Tests of a sale's validation, defaults, digest and printed text."""

import json
from datetime import datetime
from decimal import Decimal

import msgspec
import pytest

from domain.parsing import MalformedRequestError, parse_request
from domain.russia import (
    Measure,
    PaymentType,
    ResolvedSale,
    Sale,
    SaleType,
    ShopSettings,
    TaxSystem,
    Vat,
    build_qr_text,
    compute_sale_digest,
    resolve_sale,
)
from domain.russia.text import make_printable
from tests.domain.russia.sales import (
    SHOP_SETTINGS,
    TEA_ITEM,
    build_payments,
    build_resolved_sale,
    build_sale_item,
    build_sale_json,
    build_sale_request,
    collect_field_errors,
)


@pytest.mark.parametrize(
    "field", ["price", "quantity", "total", "vat_rate", "payment_object", "payment_method", "measure"]
)
@pytest.mark.parametrize(
    "value",
    [
        *["NaN", "Infinity", "-Infinity", "1e999999999", "1e-999999999", "9" * 400, "-1", "true", "false"],
        *["[]", "{}", '""', '"NaN"', '"sNaN"', '"1e2"', '"1_0"', '"١٢"', '"120,00"', "0.1234567"],
    ],
)
def test_an_invalid_value_is_rejected_with_its_field_path(field, value):
    text = json.dumps(build_sale_json(items=[TEA_ITEM | {field: "@"}])).replace('"@"', value)
    assert list(collect_field_errors(text)) == [f"items.0.{field}"]


@pytest.mark.parametrize(
    ("fields", "field_path", "expected_message"),
    [
        ({"type": "correction"}, "type", "sale_correction or refund_correction"),
        ({"items": [TEA_ITEM | {"mark_code": "0104600000000001"}]}, "items.0.mark_code", "marking.code"),
        ({"items": [TEA_ITEM | {"payment_object": 33}]}, "items.0.payment_object", "Marked goods"),
        ({"items": [TEA_ITEM | {"gtin": "1"}]}, "items.0.gtin", "Unknown field"),
        ({"items": [TEA_ITEM | {"vat_rate": 18}]}, "items.0.vat_rate", "one of"),
        ({"items": [TEA_ITEM | {"quantity": 0}]}, "items.0.quantity", "above zero"),
        ({"items": [TEA_ITEM | {"price": 120.005}]}, "items.0.price", "2 decimal places"),
        ({"items": [TEA_ITEM | {"name": "☕ 茶"}]}, "items.0.name", "print none"),
        ({"items": [TEA_ITEM | {"name": "a\ud800"}]}, "items.0.name", "string"),
        (
            {"items": [build_sale_item("99999999.99", quantity=99999999)]},
            "items.0.total",
            "Price times quantity",
        ),
        ({"items": [build_sale_item(0)]}, "items", "total of zero"),
        ({"items": [build_sale_item("99999999.99")] * 2}, "items", "more than"),
        ({"items": [TEA_ITEM] * 401}, "items", "at most 400"),
        ({"items": [TEA_ITEM | {"name": "я" * 128}] * 144}, "items", "split the sale"),
        ({"items": [TEA_ITEM, TEA_ITEM | {"payment_method": "credit_payment"}]}, "items", "only line"),
        ({"payments": build_payments(cash="239.99")}, "payments", "239.99"),
        ({"payments": build_payments(card="240.01")}, "payments", "Only cash gives change"),
        ({"payments": build_payments(card=1, cash="99999999.99")}, "payments", "more than"),
        ({"pos_id": "a\nb"}, "pos_id", "one line"),
        ({"cashier": "Кассир", "cashier_inn": "123654789508"}, "cashier_inn", "12 digits"),
        ({"cashier_inn": "123654789507"}, "cashier_inn", "name"),
        ({"buyer_contact": "call me"}, "buyer_contact", "phone"),
        ({"buyer_contact": "a" * 60 + "@example.com"}, "buyer_contact", "64"),
    ],
)
def test_content_that_a_register_would_reject_fails_validation(fields, field_path, expected_message):
    assert expected_message in collect_field_errors(**fields)[field_path]


def test_the_total_of_weighed_goods_must_match_price_times_quantity():
    weighed_item = TEA_ITEM | {"price": "17.49", "quantity": 36.4, "total": "636.00"}
    assert "636.64" in collect_field_errors(items=[weighed_item])["items.0.total"]
    assert (
        "5.03"
        in collect_field_errors(items=[build_sale_item("5.00", price="10.05", quantity=0.5)])["items.0.total"]
    )
    split_items = [
        build_sale_item("160.82", price="17.48", quantity=9.2),
        build_sale_item("475.18", price="17.47", quantity=27.2),
    ]
    assert build_resolved_sale(items=split_items, payments=build_payments(card=636)).total == 636


def test_a_negative_line_is_rejected_with_a_suggested_fix():
    field_errors = collect_field_errors(
        items=[build_sale_item(300, price=100, quantity=3), build_sale_item(-10)],
        payments=build_payments(cash=290),
    )
    assert list(field_errors) == ["items.1.price", "items.1.total"]
    assert "positive discount" in field_errors["items.1.price"]


def test_change_is_subtracted_from_cash():
    sale = build_resolved_sale(
        items=[TEA_ITEM, build_sale_item(0)],
        payments=build_payments(card=100, cash=100) + build_payments(cash=50),
    )
    assert sale.change == 10
    assert sale.sum_tendered_payments() == {"card": 100, "cash": 150}
    assert sale.sum_net_payments() == {"card": 100, "cash": 140}


def test_vat_is_inside_the_price_and_rounded_half_up_once_for_each_rate():
    items = [
        build_sale_item(122),
        build_sale_item(105, vat_rate="5/105"),
        build_sale_item(1, vat_rate=0),
        build_sale_item(1, vat_rate="none"),
    ]
    items += [build_sale_item("0.03", vat_rate=20)] * 5
    sale = build_resolved_sale(items=items, payments=build_payments(cash=500))
    assert sale.calculate_vat_by_rate() == {"22": 22, "5/105": 5, "0": 0, "none": 0, "20": Decimal("0.03")}
    assert sale.items[-1].vat == Decimal("0.01")


def test_missing_values_without_defaults_are_rejected():
    incomplete_request = build_sale_request(
        items=[TEA_ITEM, build_sale_item(0, vat_rate=None)], payments=build_payments(other=240)
    )
    with pytest.raises(MalformedRequestError) as caught:
        resolve_sale(incomplete_request, ShopSettings())
    assert [field_error.loc[1:] for field_error in caught.value.field_errors] == [
        ("tax_system",),
        ("items", 1, "vat_rate"),
        ("payments", 0, "type"),
    ]


def test_settings_fill_only_what_is_missing():
    shop_settings = ShopSettings(
        tax_system=TaxSystem.PATENT, default_vat_rate=Vat.NONE, other_payment=PaymentType.PREPAYMENT
    )
    items = [
        TEA_ITEM | {"vat_rate": 0},
        build_sale_item(0, vat_rate=None, quantity=0.5),
        build_sale_item(0, measure="kg"),
    ]
    resolved = resolve_sale(
        build_sale_request(items=items, payments=build_payments(other=240)), shop_settings
    )
    assert [item.vat_rate for item in resolved.items] == [Vat.RATE_0, Vat.NONE, Vat.RATE_22]
    assert [item.measure for item in resolved.items] == [Measure.PIECE, Measure.OTHER, Measure.KILOGRAM]
    assert (resolved.tax_system, resolved.sum_net_payments()) == ("patent", {"prepayment": 240})
    assert resolve_sale(build_sale_request(tax_system="osn"), shop_settings).tax_system == "osn"
    with pytest.raises(ValueError, match="other_payment"):
        ShopSettings(other_payment=PaymentType.CASH)


def test_a_resolved_sale_round_trips_through_json_and_is_a_valid_request():
    items = [build_sale_item(240, price="2.40", quantity=100), build_sale_item(0, quantity="0.000001")]
    resolved = build_resolved_sale(
        items=items, cashier="Кассир", cashier_inn="123654789507", buyer_contact="a@example.com"
    )
    stored = msgspec.json.encode(resolved)
    assert msgspec.json.decode(stored, type=ResolvedSale) == resolved
    reparsed = parse_request(Sale, stored.decode())
    assert resolve_sale(reparsed, ShopSettings()) == resolved
    assert compute_sale_digest(reparsed) == compute_sale_digest(resolved)
    assert parse_request(Sale, reparsed.model_dump_json()) == reparsed


@pytest.mark.parametrize("input_text", ["8 (900) 123-45-67", "+7 900 123 45 67", "79001234567"])
def test_a_formatted_phone_number_is_normalized(input_text):
    assert build_sale_request(buyer_contact=input_text, cashier=" ").buyer_contact == "+79001234567"


def test_digests_are_equal_only_for_equivalent_sales():
    equivalent_item = TEA_ITEM | {"name": "Чаи\u0306", "price": 120, "quantity": "2.0", "vat_rate": "22"}
    equivalent_item |= {"measure": "piece", "payment_object": 1}
    equivalent_request = build_sale_request(
        items=[equivalent_item],
        payments=build_payments(cash=0, card=40) + build_payments(card=200.0),
        cashier="",
    )
    assert compute_sale_digest(equivalent_request) == compute_sale_digest(build_sale_request())
    changes = [{"vat_rate": 0}, {"vat_rate": "none"}, {"vat_rate": None}, {"name": "Кофе"}, {"measure": "kg"}]
    changes += [{"payment_object": 4}, {"payment_method": "advance"}, {"price": 240, "quantity": 1}, {}]
    variants = [build_sale_request(items=[TEA_ITEM | change]) for change in changes]
    variants += [
        build_sale_request(type="refund"),
        build_sale_request(pos_id="2"),
        build_sale_request(payments=build_payments(cash=240)),
    ]
    variants += [
        build_sale_request(cashier="Кассир"),
        build_sale_request(buyer_contact="a@example.com"),
        resolve_sale(build_sale_request(), SHOP_SETTINGS),
    ]
    assert len({compute_sale_digest(variant) for variant in variants}) == len(variants)


def test_stored_digests_stay_valid():
    assert (
        compute_sale_digest(build_sale_request())
        == "6d6338f7e33fe06584843ad15dba9d92617a5cadfde82187b2355f586123b1e8"
    )


@pytest.mark.parametrize(
    ("input_text", "expected_text"),
    [
        ("Ёлкина А.\n", "Ёлкина А."),
        ("Сыр «Горный» — 45% ☕", 'Сыр "Горный" - 45%'),
        ("//скидка", "/ /скидка"),
        ("☕ ///x", "/ //x"),
        ("Café №5\t1½ м² 10₽…", "Cafe №5 1 1/2 м2 10руб...."),
        ("Чаи\u0306\x1b\x00 茶", "Чай ?"),
        ("я" * 200, "я" * 128),
    ],
)
def test_item_names_are_made_printable(input_text, expected_text):
    item = build_resolved_sale(items=[TEA_ITEM | {"name": input_text}]).items[0]
    assert (item.name, item.printed_name) == (input_text, expected_text)


def test_printable_text_is_encodable_in_cp1251_and_cp866():
    text = make_printable("".join(map(chr, range(0x20000))), 10**6)
    assert text.encode("cp1251").decode("cp1251") == text.encode("cp866").decode("cp866")
    assert text.isprintable()


def test_qr_text():
    text = build_qr_text(
        signed_at=datetime.fromisoformat("2027-01-02T09:05:59"),
        total=Decimal(240),
        fn_number="9999078900000001",
        number=7,
        sign=3036691945,
        sale_type=SaleType.REFUND,
    )
    assert text == "t=20270102T0905&s=240.00&fn=9999078900000001&i=7&fp=3036691945&n=2"


def test_the_schema_describes_the_request():
    item = Sale.model_json_schema()["$defs"]["Item"]
    assert item["required"] == ["name", "price", "quantity", "total"]
    assert {22, "none"} < set(item["properties"]["vat_rate"]["anyOf"][0]["enum"])
