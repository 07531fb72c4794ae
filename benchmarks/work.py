"""Generates distinct sales and invoices, seeded by document number."""

from datetime import UTC, datetime
from decimal import Decimal
from random import Random
from typing import Any

_RUSSIAN_ITEM_NAMES = (
    "Чай чёрный листовой",
    "Сыр «Горный» 45%",
    "Хлеб ржаной",
    "Кофе в зёрнах",
    "Мёд цветочный",
)
_SAUDI_ITEM_NAMES = ("قهوة عربية", "Office chair", "تمر سكري فاخر", "Cable & plug <2 m>", "ورق طباعة A4")

BUYER = {
    "buyer_name": "Sample Stores",
    "buyer_tax_number": "399999999800003",
    "buyer_address": {
        "street": "King Fahd Road",
        "building_number": "2322",
        "district": "Olaya",
        "city": "Riyadh",
        "postal_code": "12222",
    },
}


def _generate_lines(number: int, line_count: int, names: tuple[str, ...]) -> list[tuple[str, int, Decimal]]:
    rng = Random(number)
    return [
        (
            f"{rng.choice(names)} {rng.randrange(10**5)}",
            rng.randint(1, 9),
            Decimal(rng.randint(100, 99_999)) / 100,
        )
        for _ in range(line_count)
    ]


def build_sale(number: int, line_count: int = 5) -> dict[str, Any]:
    sale_lines = _generate_lines(number, line_count, _RUSSIAN_ITEM_NAMES)
    items = [
        {
            "name": name,
            "price": str(price),
            "quantity": quantity,
            "total": str(price * quantity),
            "vat_rate": 22,
        }
        for name, quantity, price in sale_lines
    ]
    payment = {"type": "card", "amount": str(sum(price * quantity for _, quantity, price in sale_lines))}
    return {"pos_id": "POS-001", "type": "sale", "tax_system": "osn", "items": items, "payments": [payment]}


def build_invoice(number: int, line_count: int = 5) -> dict[str, Any]:
    """Return a simplified invoice request. Merging `BUYER` into it makes it standard."""
    items = [
        {"name": name, "quantity": quantity, "unit_price": str(price), "tax_rate": 15}
        for name, quantity, price in _generate_lines(number, line_count, _SAUDI_ITEM_NAMES)
    ]
    issued_at = datetime.now(UTC).isoformat(timespec="seconds")
    return {"invoice_number": f"INV-{number}", "invoice_date": issued_at, "line_items": items}
