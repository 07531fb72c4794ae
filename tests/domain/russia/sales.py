"""Builders of test sales, in the format that a POS sends."""

import json

import pytest

from domain.parsing import MalformedRequestError, parse_request
from domain.russia import ALL_FEATURES, Sale, ShopSettings, TaxSystem, resolve_sale

SHOP_SETTINGS = ShopSettings(tax_system=TaxSystem.GENERAL)
TEA_ITEM = {"name": "Чай", "price": "120.00", "quantity": 2, "total": "240.00", "vat_rate": 22}
MILK_CODE = "0104600000000008215aB'c<\x1d93dGVz"
TOBACCO_CODE = "04600000000015a3=EfODAB=UpGbL"
PERMISSION = {"request_id": "2ce10bdb-6510-4d37-be04-dd473b98c728", "timestamp": 1798880400000}
MILK_ITEM = {"name": "Молоко", "price": "240.00", "quantity": 1, "total": "240.00", "vat_rate": 10}
MILK_ITEM |= {"marking": {"code": MILK_CODE, "permission": PERMISSION}}
SUPPLIER = {"inn": "1234567894", "name": "ООО «Ферма»", "phone": "8 900 123-45-67"}
AGENT_ITEM = TEA_ITEM | {"agent_type": "commission_agent", "supplier": SUPPLIER}
CORRECTION = {"type": "self", "base_date": "2026-01-02"}


def build_sale_item(total, **fields):
    return TEA_ITEM | {"price": total, "quantity": 1, "total": total} | fields


def build_payments(**amounts):
    return [{"type": payment_type, "amount": amount} for payment_type, amount in amounts.items()]


def build_sale_json(**fields):
    return {
        "pos_id": "POS-001",
        "type": "sale",
        "items": [TEA_ITEM],
        "payments": build_payments(card="240.00"),
    } | fields


def build_sale_request(**fields):
    return parse_request(Sale, json.dumps(build_sale_json(**fields)))


def build_resolved_sale(**fields):
    return resolve_sale(build_sale_request(**fields), SHOP_SETTINGS, ALL_FEATURES)


def collect_field_errors(text=None, **fields):
    with pytest.raises(MalformedRequestError) as caught:
        resolve_sale(
            parse_request(Sale, text or json.dumps(build_sale_json(**fields))), SHOP_SETTINGS, ALL_FEATURES
        )
    return {".".join(map(str, error.loc[1:])): error.msg for error in caught.value.field_errors}
