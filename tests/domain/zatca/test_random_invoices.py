"""Tests seeded random invoices against ZATCA's rules and against exact rational arithmetic.

The environment variable RANDOM_INVOICES sets the invoice count.
"""

import math
import os
import random
from collections import defaultdict
from fractions import Fraction

import pytest
from lxml import etree

from domain.zatca.codes import EXEMPTIONS
from domain.zatca.ubl import NAMESPACES
from domain.zatca.verification import verify_invoice
from tests.domain.zatca.invoices import (
    BUYER,
    CITIZEN_BUYER,
    FOREIGN_BUYER,
    NOTE_FIELDS,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    run_checker,
    sign_invoice,
    validate_request,
)

INVOICE_COUNT = int(os.environ.get("RANDOM_INVOICES", "300"))
BATCH_SIZE = 100
CENT = Fraction(1, 100)


def generate_number(rng, digits, decimals):
    integer_part = rng.randrange(10 ** rng.choice(digits))
    return f"{integer_part}.{''.join(rng.choices('0123456789', k=rng.choice(decimals)))}0"


def generate_amount(rng):
    return generate_number(rng, [0, 0, 0, 1, 2], [0, 1, 2, 2])


def generate_tax_fields(rng):
    if rng.random() < 0.75:
        return {"tax_rate": rng.choices([15, 5, 14], [80, 19.5, 0.5])[0]}
    code = rng.choice(list(EXEMPTIONS))
    return build_exemption(EXEMPTIONS[code].category, code)


def generate_line(rng):
    price = generate_number(rng, [0, 1, 2, 2, 3, 6], [0, 2, 2, 2, 3, 6, 22])
    quantity = rng.choice(["1", "1", "2", "46", generate_number(rng, [0, 1, 2, 5], [0, 0, 3, 9])])
    fields = generate_tax_fields(rng)
    if rng.random() < 0.2:
        goods_amount = round_half_up(Fraction(price) * Fraction(quantity))
        cents = rng.choice([int(goods_amount * 100), rng.randint(0, int(goods_amount * 100))])
        fields["discount"] = f"{cents // 100}.{cents % 100:02}"
    if rng.random() < 0.15:
        fields["charge"] = build_charge(generate_amount(rng))
    return build_line(price, quantity, **fields)


def generate_invoice_fields(rng):
    fields = {
        "line_items": [generate_line(rng) for _ in range(rng.choice([1, 1, 2, 3, 5, 12]))],
        "subtype": rng.choice(["standard", "simplified"]),
        "prices_include_tax": rng.random() < 0.5,
        **rng.choice([BUYER, BUYER | CITIZEN_BUYER, BUYER | CITIZEN_BUYER, FOREIGN_BUYER]),
        **rng.choice(
            [{}, {}, {"invoice_type": 386}, *({"invoice_type": t, **NOTE_FIELDS} for t in (381, 383))]
        ),
    }
    for probability, extra in [
        (0.4, {"discount": generate_amount(rng)}),
        (
            0.3,
            {
                "charges": [
                    build_charge(generate_amount(rng), **generate_tax_fields(rng))
                    for _ in range(rng.randint(1, 3))
                ]
            },
        ),
        (
            0.2,
            {
                "prepayments": [
                    build_prepayment(generate_amount(rng), **generate_tax_fields(rng))
                    for _ in range(rng.randint(1, 2))
                ]
            },
        ),
        (0.2, {"currency": "MYR", "exchange_rate": generate_number(rng, [1], [2, 6])}),
        (0.2, {"payable_rounding": f"{rng.choice('+-')}0.{rng.randrange(100):02}"}),
        (0.1, {"summary": True, "supply_date": "2026-01-01", "supply_end_date": "2026-01-31"}),
        *((0.1, {flag: True}) for flag in ("third_party", "nominal", "export", "self_billed")),
    ]:
        if rng.random() < probability:
            fields |= extra
    return fields


def round_half_up(amount):
    return math.floor(amount * 100 + Fraction(1, 2)) * CENT


def get_tax_key(item):
    return item.get("tax_category", "S"), Fraction(item["tax_rate"])


def calculate_line_amount(item):
    goods_amount = round_half_up(Fraction(item["quantity"]) * Fraction(item["unit_price"]))
    return (
        goods_amount
        - Fraction(item.get("discount", 0))
        + Fraction(item.get("charge", {"amount": 0})["amount"])
    )


def calculate_expected_breakdown(fields):
    amounts = defaultdict(Fraction)
    for item in fields["line_items"]:
        amounts[get_tax_key(item)] += calculate_line_amount(item)

    if discount := Fraction(fields.get("discount", 0)):
        exact = {rate: discount * amount / sum(amounts.values()) for rate, amount in amounts.items()}
        shares = {rate: round_half_up(share) for rate, share in exact.items()}
        while remainder := discount - sum(shares.values()):
            sign = 1 if remainder > 0 else -1
            shares[max(shares, key=lambda rate: sign * (exact[rate] - shares[rate]))] += sign * CENT
        for rate, share in shares.items():
            amounts[rate] -= share
    for item in fields.get("charges", []):
        amounts[get_tax_key(item)] += Fraction(item["amount"])
    for item in fields.get("prepayments", []):
        if get_tax_key(item)[0] not in {category for category, _ in amounts}:
            amounts[get_tax_key(item)] = Fraction(0)

    breakdown = {}
    for (category, rate), amount in amounts.items():
        if fields["prices_include_tax"]:
            taxable = round_half_up(amount * 100 / (100 + rate))
            breakdown[category, rate] = taxable, amount - taxable
        else:
            breakdown[category, rate] = amount, round_half_up(amount * rate / 100)
    return breakdown


def evaluate_xpath(element, path):
    return element.xpath(path, namespaces=NAMESPACES)


def sum_amounts(element, path):
    return sum(Fraction(amount.text) for amount in evaluate_xpath(element, path))


def calculate_net_adjustment(element):
    amounts = "cac:AllowanceCharge[cbc:ChargeIndicator='{}']/cbc:Amount"
    return sum_amounts(element, amounts.format("true")) - sum_amounts(element, amounts.format("false"))


def assert_totals(fields, root):
    breakdown = calculate_expected_breakdown(fields)
    assert breakdown == {
        (
            evaluate_xpath(subtotal, "string(cac:TaxCategory/cbc:ID)"),
            sum_amounts(subtotal, ".//cbc:Percent"),
        ): (
            sum_amounts(subtotal, "cbc:TaxableAmount"),
            sum_amounts(subtotal, "cbc:TaxAmount"),
        )
        for subtotal in evaluate_xpath(root, "cac:TaxTotal/cac:TaxSubtotal")
    }
    net, tax = (sum(column) for column in zip(*breakdown.values(), strict=True))
    prepaid = sum(
        round_half_up(Fraction(item["taxable_amount"]) * (100 + item["tax_rate"]) / 100)
        for item in fields.get("prepayments", [])
    )
    payable = net + tax - prepaid + Fraction(fields.get("payable_rounding", 0))
    assert sum_amounts(root, "//cbc:TaxExclusiveAmount") == net
    assert (
        sum_amounts(root, "cac:InvoiceLine/cbc:LineExtensionAmount") + calculate_net_adjustment(root) == net
    )
    assert sum_amounts(root, "//cbc:TaxInclusiveAmount") == net + tax
    assert sum_amounts(root, "//cbc:PayableAmount") == payable
    tax_in_sar = sum_amounts(root, "cac:TaxTotal[not(cac:TaxSubtotal)]/cbc:TaxAmount")
    assert tax_in_sar == round_half_up(tax * Fraction(fields.get("exchange_rate", 1)))


def assert_lines(fields, root):
    elements = evaluate_xpath(root, "cac:InvoiceLine[not(cac:DocumentReference)]")
    for item, element in zip(fields["line_items"], elements, strict=True):
        net, amount, rate = (
            sum_amounts(element, "cbc:LineExtensionAmount"),
            calculate_line_amount(item),
            item["tax_rate"],
        )
        goods_amount = sum_amounts(element, "cbc:InvoicedQuantity") * sum_amounts(
            element, ".//cbc:PriceAmount"
        )
        assert round_half_up(goods_amount) + calculate_net_adjustment(element) == net
        if fields["prices_include_tax"]:
            assert sum_amounts(element, ".//cbc:RoundingAmount") == amount
            assert abs(net - amount * 100 / (100 + rate)) < CENT
        else:
            assert (net, sum_amounts(element, ".//cbc:TaxAmount")) == (
                amount,
                round_half_up(amount * rate / 100),
            )


@pytest.mark.parametrize("first_seed", range(0, INVOICE_COUNT, BATCH_SIZE))
def test_valid_invoices_pass_zatcas_rules_and_have_exact_amounts(first_seed):
    accepted_count = 0
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        fields = generate_invoice_fields(random.Random(seed))
        invoice = build_request(**fields)
        result = validate_request(invoice)
        if result.errors:
            continue
        accepted_count += 1
        signed = sign_invoice(invoice)
        try:
            errors, warnings = run_checker(signed)
            assert errors == []
            assert set(warnings) <= {warning.code for warning in result.warnings}
            assert verify_invoice(signed.xml.encode()) == []
            root = etree.fromstring(signed.xml.encode())
            assert_totals(fields, root)
            assert_lines(fields, root)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {fields}")
            raise
    assert accepted_count > BATCH_SIZE / 2
