"""Invoice requests and sales for tests."""

from datetime import UTC, datetime, timedelta

ISSUED_AT = (datetime.now(UTC) - timedelta(minutes=5)).isoformat(timespec="seconds")

BUYER = {
    "buyer_name": "Sample Stores",
    "buyer_tax_number": "399999999800003",
    "buyer_address": {
        "street": "King Fahd Road",
        "building_number": "2322",
        "district": "Olaya",
        "city": "Riyadh",
        "postal_code": "12222",
        "country": "SA",
    },
}


def make_line_item(**changes):
    return {"name": "Office chair", "quantity": 2, "unit_price": "350.00", "tax_rate": 15} | changes


def make_simplified_invoice(number="INV-1", **changes):
    return {"invoice_number": number, "invoice_date": ISSUED_AT, "line_items": [make_line_item()]} | changes


def make_standard_invoice(number="INV-1", **changes):
    return make_simplified_invoice(number) | BUYER | changes


def make_sale(**changes):
    item = {"name": "Чай", "price": "120.00", "quantity": 2, "total": "240.00", "vat_rate": 22}
    payment = {"type": "card", "amount": "240.00"}
    return {
        "pos_id": "POS-001",
        "type": "sale",
        "tax_system": "osn",
        "items": [item],
        "payments": [payment],
    } | changes
