"""Discounts become prices that a register accepts, with the exact total."""

from decimal import ROUND_HALF_UP, Decimal
from random import Random

import msgspec
import pytest

from domain.parsing import parse_request
from domain.russia import Sale, ShopSettings, resolve_sale
from tests.domain.russia.sales import (
    MILK_ITEM,
    TEA_ITEM,
    TOBACCO_CODE,
    build_payments,
    build_resolved_sale,
    build_sale_item,
    collect_field_errors,
)

KOPECK = Decimal("0.01")
BUNS_ITEM = build_sale_item("100.00", price="15.00", quantity=7, discount="5.00")
TOBACCO_ITEM = build_sale_item(200, marking={"code": TOBACCO_CODE}, payment_object=2)


def list_lines(sale):
    return [(str(item.quantity), str(item.price), str(item.total)) for item in sale.items]


def test_a_line_is_split_where_no_single_price_fits():
    sale = build_resolved_sale(items=[BUNS_ITEM], payments=build_payments(cash=200))
    assert list_lines(sale) == [("4", "14.29", "57.16"), ("3", "14.28", "42.84")]
    assert str(sale.change) == "100.00"


def test_kopecks_are_taken_off_weighed_goods():
    apples = build_sale_item("95.35", price="129.90", quantity="0.734", measure="kg")
    sale = build_resolved_sale(items=[apples], discount="0.35", payments=build_payments(cash=95))
    assert list_lines(sale) == [("0.734", "129.43", "95.00")]


def test_a_line_keeps_its_request_index_after_a_split():
    sale = build_resolved_sale(items=[BUNS_ITEM, BUNS_ITEM, MILK_ITEM], payments=build_payments(cash=440))
    assert [sale.get_request_index(index) for index in range(5)] == [0, 0, 1, 1, 2]
    assert [use.path for use in sale.list_features()] == [("items", 2, "marking")]


def test_the_sale_discount_skips_tobacco_and_excluded_lines():
    carton = build_sale_item(2000, marking={"code": "010460000000001521abcdefg\x1d8005200000\x1d93abcd"})
    items = [TOBACCO_ITEM, carton, build_sale_item(50, discountable=False), TEA_ITEM]
    sale = build_resolved_sale(items=items, discount=40, payments=build_payments(card=2450))
    assert [item.total for item in sale.items] == [200, 2000, 50, 200]


@pytest.mark.parametrize(
    ("fields", "field_path", "expected_message"),
    [
        ({"discount": 240}, "discount", "total of zero"),
        ({"discount": -1}, "discount", "negative"),
        ({"discount": 1}, "payments", "239.00"),
        ({"discount": 1, "items": [TOBACCO_ITEM]}, "discount", "tobacco"),
        ({"items": [TEA_ITEM | {"discount": 10}]}, "items.0.total", "250.00"),
        ({"items": [TEA_ITEM | {"discount": "x"}]}, "items.0.discount", "number"),
        ({"items": [BUNS_ITEM | {"payment_method": "credit_payment"}]}, "items", "no discount"),
        ({"items": [TEA_ITEM | {"payment_method": "credit_payment"}], "discount": 1}, "discount", "credit"),
        ({"items": [BUNS_ITEM] * 200, "payments": build_payments(card=20000)}, "items", "200 lines into 400"),
    ],
)
def test_an_impossible_discount_is_rejected(fields, field_path, expected_message):
    field_errors = collect_field_errors(**fields)
    assert list(field_errors) == [field_path]
    assert expected_message in field_errors[field_path]


def generate_item(random):
    quantity = Decimal(random.randint(1, 10 ** random.randint(1, 4))).scaleb(-random.choice([0, 0, 1, 3, 6]))
    price = random.randint(0, 10 ** random.randint(1, 5)) * KOPECK
    gross_total = (price * quantity).quantize(KOPECK, ROUND_HALF_UP)
    discount = random.choice([0, 0, gross_total, random.randint(0, int(gross_total * 100)) * KOPECK])
    numbers = {"price": price, "quantity": quantity, "discount": discount, "total": gross_total - discount}
    texts = {name: f"{number:f}" for name, number in numbers.items()}
    return {"name": "Товар", "vat_rate": random.choice([0, 10, 22]), **texts}


def test_any_discount_gives_valid_lines_with_the_exact_total():
    random, split_count = Random(19), 0
    for _ in range(1500):
        items = [generate_item(random) for _ in range(random.randint(1, 6))]
        subtotal = sum(Decimal(item["total"]) for item in items)
        if not subtotal:
            continue
        max_kopecks = int(subtotal * 100) - 1
        discount = random.choice([max_kopecks, min(1, max_kopecks), random.randint(0, max_kopecks)]) * KOPECK
        total = subtotal - discount
        sale = build_resolved_sale(
            items=items, discount=str(discount), payments=build_payments(card=str(total))
        )

        assert sale.total == total
        quantities = [0] * len(items)
        for index, line in enumerate(sale.items):
            request_index = sale.get_request_index(index)
            quantities[request_index] += line.quantity
            assert (line.price * line.quantity).quantize(KOPECK, ROUND_HALF_UP) == line.total
            assert 0 <= line.price <= Decimal(items[request_index]["price"])
        assert quantities == [Decimal(item["quantity"]) for item in items]
        for rate, turnover in sale.sum_turnover_by_rate().items():
            rate_subtotal = sum(Decimal(item["total"]) for item in items if item["vat_rate"] == rate.percent)
            assert abs(turnover - rate_subtotal * total / subtotal) < KOPECK
        assert resolve_sale(parse_request(Sale, msgspec.json.encode(sale).decode()), ShopSettings()) == sale
        split_count += len(sale.items) > len(items)
    assert split_count > 500
