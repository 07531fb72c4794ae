"""Generates a seeded month of invoices, and calculates its VAT return without the product's code."""

import math
from collections import defaultdict
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction
from random import Random

from tests.support.samples import BUYER

FIRST_DAY, LAST_DAY = date(2026, 3, 1), date(2026, 3, 31)
PERIOD_QUERY = f"date_from={FIRST_DAY}&date_to={LAST_DAY}"

BOX_BY_CODE = {
    None: 1,
    "VATEX-SA-HEA": 2,
    "VATEX-SA-EDU": 2,
    "VATEX-SA-35": 3,
    "VATEX-SA-36": 3,
    "VATEX-SA-32": 4,
    "VATEX-SA-33": 4,
    "VATEX-SA-29": 5,
    "VATEX-SA-30": 5,
    "VATEX-SA-OOS": None,
}
_CATEGORY_BY_BOX = {1: "S", 2: "Z", 3: "Z", 4: "Z", 5: "E", None: "O"}
_CITIZEN = {
    "subtype": "simplified",
    "buyer_name": "سارة",
    "buyer_id": {"scheme": "NAT", "value": "1089999999"},
}
_FOREIGN_BUYER = {
    "subtype": "standard",
    "buyer_name": "Müller GmbH",
    "buyer_id": {"scheme": "OTH", "value": "DE123456789"},
    "buyer_address": {"street": "Hauptstraße 1", "city": "Berlin", "country": "DE"},
}
_DOMESTIC_CODES = [None, None, "VATEX-SA-35", "VATEX-SA-36", "VATEX-SA-29", "VATEX-SA-30", "VATEX-SA-OOS"]
_BUYERS_AND_CODES = [
    ({}, [None, "VATEX-SA-35"]),
    ({"mode": "PHASE_1"}, [None]),
    (BUYER, _DOMESTIC_CODES),
    (BUYER, _DOMESTIC_CODES),
    (_CITIZEN, [None, "VATEX-SA-HEA", "VATEX-SA-EDU", "VATEX-SA-35"]),
    (_FOREIGN_BUYER, ["VATEX-SA-32", "VATEX-SA-33"]),
]


def make_tax_fields(code):
    fields = {"tax_rate": 0 if code else 15, "tax_category": _CATEGORY_BY_BOX[BOX_BY_CODE[code]]}
    return fields | ({"exemption_code": code, "exemption_reason": "Reason"} if code else {})


def make_line(code, unit_price, quantity=1):
    return {"name": "Item", "quantity": quantity, "unit_price": unit_price} | make_tax_fields(code)


def generate_month(seed, sale_count):
    """Return requests of every type, issued from two weeks before the month until two weeks after it."""
    rng, requests = Random(seed), []
    for index in range(sale_count):
        buyer, codes = _BUYERS_AND_CODES[index % len(_BUYERS_AND_CODES)]
        day = FIRST_DAY + timedelta(days=rng.randint(-14, 44))
        lines = [
            make_line(rng.choice(codes), str(Decimal(rng.randint(2000, 20000)) / 100), rng.randint(1, 3))
            for _ in range(rng.randint(1, 4))
        ]
        common = buyer | {"invoice_date": f"{day}T10:00:00+03:00"}
        if buyer is _FOREIGN_BUYER or (buyer is BUYER and rng.random() < 0.4):
            common |= {"currency": "EUR", "exchange_rate": str(Decimal(rng.randint(40000, 44000)) / 10000)}
        sale = common | {"invoice_number": f"INV-{index}", "line_items": lines}
        if rng.random() < 0.5:
            sale["supply_date"] = str(day + timedelta(days=rng.randint(-30, 5)))
        first_code = lines[0].get("exemption_code")
        if index % 5 == 0:
            sale["charges"] = [{"amount": "12.50", "reason": "Delivery"} | make_tax_fields(first_code)]
        if index % 7 == 0:
            sale["discount"] = {"amount": "3.30"} | make_tax_fields(first_code)
        if index % 5 == 2:
            advance_number, tax = f"ADV-{index}", "0.00" if first_code else "1.50"
            advance = {
                "invoice_number": advance_number,
                "invoice_date": f"{day - timedelta(days=9)}T10:00:00+03:00",
            }
            requests.append(
                common | advance | {"invoice_type": "386", "line_items": [make_line(first_code, "10")]}
            )
            sale["prepayments"] = [
                advance | {"taxable_amount": "10", "tax_amount": tax} | make_tax_fields(first_code)
            ]
        requests.append(sale)
        for invoice_type, probability in (("381", 0.5), ("383", 0.2)):
            if rng.random() < probability:
                note = {
                    "invoice_number": f"{invoice_type}-{index}",
                    "invoice_type": invoice_type,
                    "invoice_date": f"{day + timedelta(days=rng.randint(0, 12))}T11:00:00+03:00",
                    "supply_date": str(day),
                    "original_invoice_number": sale["invoice_number"],
                    "reason": "Price changed",
                    "line_items": [make_line(first_code, "4.99")],
                }
                requests.append(common | note)
    return requests


def get_expected_tax_date(request):
    issue_date = request["invoice_date"][:10]
    is_note = request.get("invoice_type") in ("381", "383")
    return date.fromisoformat(
        issue_date if is_note else min(issue_date, request.get("supply_date", issue_date))
    )


def round_half_up(amount):
    return Fraction(math.floor(amount * 100 + Fraction(1, 2)), 100)


def calculate_expected_amounts(request):
    """Return the net by box and the VAT, in riyals, less prepayments."""
    rate = Fraction(request.get("exchange_rate", 1))
    items = [(line, Fraction(line["unit_price"]) * line["quantity"]) for line in request["line_items"]]
    items += [(charge, Fraction(charge["amount"])) for charge in request.get("charges", [])]
    items += (
        [(request["discount"], -Fraction(request["discount"]["amount"]))] if "discount" in request else []
    )
    vat = round_half_up(
        round_half_up(sum(net for item, net in items if item["tax_rate"]) * Fraction(15, 100)) * rate
    )
    for prepayment in request.get("prepayments", []):
        items.append((prepayment, -Fraction(prepayment["taxable_amount"])))
        vat -= round_half_up(Fraction(prepayment["tax_amount"]) * rate)
    net_by_box = defaultdict(Fraction)
    for item, net in items:
        net_by_box[BOX_BY_CODE[item.get("exemption_code")]] += net
    return {box: round_half_up(net * rate) for box, net in net_by_box.items()}, vat


def calculate_expected_boxes(requests):
    """Return [amount, adjustment, vat] by box. The key None has the out-of-scope amounts."""
    boxes = {box: [Fraction(0)] * 3 for box in (1, 2, 3, 4, 5, None)}
    for request in requests:
        net_by_box, vat = calculate_expected_amounts(request)
        is_credit_note = request.get("invoice_type") == "381"
        for box, net in net_by_box.items():
            boxes[box][is_credit_note] += net
        boxes[1][2] += -vat if is_credit_note else vat
    return boxes | {6: [sum(boxes[box][column] for box in range(1, 6)) for column in range(3)]}
