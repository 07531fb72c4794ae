"""The digest of an unvalidated sale equals the digest of the validated one."""

import json

import pytest

from domain.parsing import FieldError, MalformedRequestError
from domain.russia import Sale, compute_sale_digest
from domain.russia.sale import Item, Payment
from domain.russia.sale_details import Correction, Marking, Permission, Supplier
from domain.russia.unchecked_sale import (
    UncheckedCorrection,
    UncheckedItem,
    UncheckedMarking,
    UncheckedPayment,
    UncheckedPermission,
    UncheckedSale,
    UncheckedSupplier,
    compute_unchecked_digest,
)
from tests.domain.russia.sales import (
    AGENT_ITEM,
    CORRECTION,
    MILK_CODE,
    MILK_ITEM,
    TEA_ITEM,
    build_payments,
    build_sale_json,
    build_sale_request,
)

SCANNED_MARKING = {
    "code": f"]d2{MILK_CODE}\r\n",
    "fraction": "1/2",
    "permission": {"request_id": "a", "timestamp": "12", "instance": "b", "version": "c"},
}
VALIDATION_ERROR = MalformedRequestError(FieldError(("body",), "A later release refuses this", "value_error"))


@pytest.mark.parametrize(
    ("model", "struct"),
    [
        (Sale, UncheckedSale),
        (Item, UncheckedItem),
        (Payment, UncheckedPayment),
        (Correction, UncheckedCorrection),
        (Marking, UncheckedMarking),
        (Permission, UncheckedPermission),
        (Supplier, UncheckedSupplier),
    ],
)
def test_every_field_of_the_model_is_readable(model, struct):
    assert set(model.model_fields) <= set(struct.__struct_fields__)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"items": [TEA_ITEM | {"price": " 120 ", "total": 240.0, "vat_rate": 22.0, "mark_code": None}]},
        {"items": [TEA_ITEM | {"price": 480, "quantity": 0.5, "vat_rate": "22/122", "payment_object": 4}]},
        {"items": [TEA_ITEM | {"vat_rate": 0, "measure": "kg", "payment_method": "advance"}]},
        {"items": [TEA_ITEM | {"vat_rate": None}], "payments": build_payments(other=40, cash="500", card=0)},
        {"cashier": " Иванова ", "cashier_inn": "5001 0073 2259", "buyer_contact": "8 (900) 123-45-67"},
        {"cashier": " ", "cashier_inn": "", "buyer_contact": " a-b@example.com ", "tax_system": "patent"},
        {"items": [TEA_ITEM | {"price": 125, "discount": 10.0, "discountable": True}], "discount": 0},
        {
            "discount": " 40 ",
            "payments": build_payments(prepayment=200),
            "prepayment_receipts": ["F" * 32, "0" * 32],
        },
        {"items": [MILK_ITEM], "print": False, "buyer_contact": "a@example.com"},
        {"items": [MILK_ITEM | {"marking": SCANNED_MARKING}]},
        {"items": [AGENT_ITEM], "buyer_name": "ООО Чаи\u0306", "buyer_inn": " 12345 67894"},
        {
            "items": [
                AGENT_ITEM | {"agent_type": 64, "supplier": {"inn": "1234567894", "name": " ", "phone": ""}}
            ]
        },
        {
            "type": "sale_correction",
            "correction": CORRECTION | {"base_number": "", "original_fiscal_sign": "007"},
        },
        {
            "type": "refund_correction",
            "correction": CORRECTION | {"base_number": 12, "original_fiscal_sign": 0},
        },
    ],
)
def test_the_digest_equals_that_of_the_validated_sale(fields):
    assert compute_unchecked_digest(
        json.dumps(build_sale_json(**fields)), VALIDATION_ERROR
    ) == compute_sale_digest(build_sale_request(**fields))


@pytest.mark.parametrize(
    "changes",
    [
        {"price": "120.001"},
        {"price": "1e999999"},
        {"price": "NaN"},
        {"price": "sNaN"},
        {"quantity": True},
        {"vat_rate": [22]},
        {"vat_rate": 22.5},
        {"mark_code": "0104"},
        {"discount": "0.001"},
        {"gtin": 1},
        {"\ud800": 1},
    ],
)
def test_an_item_that_no_release_accepted_has_no_digest(changes):
    assert (
        compute_unchecked_digest(json.dumps(build_sale_json(items=[TEA_ITEM | changes])), VALIDATION_ERROR)
        is None
    )
