"""Receipt validation for the peers. Unlike fiscalflow: no key, tenant, digest, listing or audit trail."""

import os
from decimal import Decimal

from pydantic import BaseModel

STUB_URL = f"http://127.0.0.1:{os.environ['STUB_PORT']}/atol/group"


class Item(BaseModel):
    name: str
    price: Decimal
    quantity: Decimal
    total: Decimal
    vat_rate: int


class Payment(BaseModel):
    type: str
    amount: Decimal


class Sale(BaseModel):
    pos_id: str
    type: str
    items: list[Item]
    payments: list[Payment]


def prepare_receipt(sale: dict) -> str:
    validated_sale = Sale.model_validate(sale)
    if sum(item.total for item in validated_sale.items) != sum(
        payment.amount for payment in validated_sale.payments
    ):
        raise ValueError("the payments do not match the lines")
    return validated_sale.model_dump_json()
