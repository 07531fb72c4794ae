"""Builds the body that registers a receipt or a correction with ATOL Online v5."""

from datetime import date, datetime, timedelta
from typing import Any

from adapters.russia.session import decode_json, encode_json
from domain.russia import (
    PERMISSION_AUTHORITY,
    PERMISSION_DECREE_DATE,
    PERMISSION_DECREE_NUMBER,
    AgentType,
    CorrectionType,
    PaymentType,
    ResolvedCorrection,
    ResolvedItem,
    ResolvedMarking,
    ResolvedSale,
    SaleType,
    Vat,
)
from domain.russia.marking import is_fur_code, is_tobacco_pack_code
from services.accounts import AtolAccount

OPERATIONS = {
    SaleType.SALE: "sell",
    SaleType.REFUND: "sell_refund",
    SaleType.SALE_CORRECTION: "sell_correction",
    SaleType.REFUND_CORRECTION: "sell_refund_correction",
}

_DATE_FORMAT = "%d.%m.%Y"
_PAYMENT_TYPE_CODES = {
    PaymentType.CASH: 0,
    PaymentType.CARD: 1,
    PaymentType.PREPAYMENT: 2,
    PaymentType.CREDIT: 3,
    PaymentType.COUNTER_PROVISION: 4,
}
# "22" is vat22, and "22/122" is vat122.
_VAT_TYPES = {rate: "none" if rate is Vat.NONE else f"vat{rate.rpartition('/')[2]}" for rate in Vat}
# Tag 1011 numbers Russia's zones from Kaliningrad, at UTC+2.
_TIME_ZONE_CODES: dict[timedelta | None, int] = {timedelta(hours=code + 1): code for code in range(1, 12)}


def is_internet_payment(sale: ResolvedSale, *, is_online: bool) -> bool:
    """Return the value of tag 1125. Cash is paid in person, even for an online order."""
    return is_online and PaymentType.CASH not in sale.sum_net_payments()


def build_receipt_body(
    sale: ResolvedSale, account: AtolAccount, external_id: str, sold_at: datetime, *, is_online: bool
) -> str:
    contact = sale.buyer_contact or "none"
    markings = [item.marking for item in sale.items if item.marking]
    receipt = {
        "client": {"email" if "@" in contact else "phone": contact}
        | _omit_empty(name=sale.printed_buyer_name, inn=sale.buyer_inn),
        "company": {
            "email": account.email,
            "sno": sale.tax_system,
            "inn": account.inn,
            "payment_address": account.payment_address,
        },
        "items": [_build_item(item, sale.type) for item in sale.items],
        "payments": [
            {"type": _PAYMENT_TYPE_CODES[payment_type], "sum": amount}
            for payment_type, amount in sale.sum_net_payments().items()
        ],
        "total": sale.total,
    } | _omit_empty(
        cashier=sale.printed_cashier,
        cashier_inn=sale.cashier_inn,
        internet=is_internet_payment(sale, is_online=is_online),
        timezone=markings and _TIME_ZONE_CODES.get(sold_at.utcoffset()),
    )
    body = {
        "timestamp": f"{sold_at:{_DATE_FORMAT} %H:%M:%S}",
        "external_id": external_id,
        "receipt": receipt,
    } | _omit_empty(
        use_tspiot=bool(markings),
        # ATOL then obtains the permission that the POS did not, and fills tag 1260.
        permissive_mode=not sale.type.is_refund and any(not marking.permission for marking in markings),
    )
    if sale.correction:
        _add_correction(body, sale.correction)
    return encode_json(body).decode()


def convert_to_correction_body(receipt_body: str, base_date: date) -> str:
    """Return the body of a correction for the missed receipt `receipt_body`, with the same external_id."""
    body = decode_json(receipt_body)
    _add_correction(body, ResolvedCorrection(CorrectionType.SELF, base_date))
    return encode_json(body).decode()


def _add_correction(body: dict[str, Any], correction: ResolvedCorrection) -> None:
    basis = {"type": correction.type, "base_date": f"{correction.base_date:{_DATE_FORMAT}}"}
    body["correction"] = body.pop("receipt") | _omit_empty(
        correction_info=basis | _omit_empty(base_number=correction.base_number),
        additional_check_props=correction.original_fiscal_sign,
    )
    # The goods have been handed over, so a refused permission could only leave the sale unrecorded.
    body.pop("permissive_mode", None)


def _build_item(item: ResolvedItem, sale_type: SaleType) -> dict[str, object]:
    fields: dict[str, object] = {
        "name": item.printed_name,
        "price": item.price,
        "quantity": item.quantity,
        "measure": item.measure.code,
        "sum": item.total,
        "payment_method": item.payment_method,
        "payment_object": item.payment_object,
        "vat": {"type": _VAT_TYPES[item.vat_rate]},
    }
    if item.marking:
        fields |= _build_marking_fields(item.marking)
        fields["planned_status"] = item.get_marking_status(sale_type).code
    if supplier := item.supplier:
        fields["agent_info"] = {"type": "another" if item.agent_type is AgentType.OTHER else item.agent_type}
        fields["supplier_info"] = _omit_empty(
            inn=supplier.inn, name=supplier.printed_name, phones=supplier.phone and [supplier.phone]
        )
    return fields


def _build_marking_fields(marking: ResolvedMarking) -> dict[str, object]:
    if is_fur_code(marking.code):
        mark_code = {"fur": marking.code}
    elif is_tobacco_pack_code(marking.code):
        mark_code = {"short": marking.code}
    else:
        mark_code = {"gs1m": marking.base64_code}
    fields: dict[str, object] = {"mark_code": mark_code, "mark_processing_mode": "0"}
    if parts := marking.fraction_parts:
        fields["mark_quantity"] = {"numerator": parts[0], "denominator": parts[1]}
    if marking.permission:
        fields["sectoral_item_props"] = [
            {
                "federal_id": PERMISSION_AUTHORITY,
                "date": f"{PERMISSION_DECREE_DATE:{_DATE_FORMAT}}",
                "number": PERMISSION_DECREE_NUMBER,
                "value": marking.permission.tag_value,
            }
        ]
    return fields


def _omit_empty(**fields: object) -> dict[str, object]:
    """Return the `fields` that have a value, as ATOL's schema rejects null."""
    return {name: value for name, value in fields.items() if value}
