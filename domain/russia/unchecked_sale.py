"""Computes the digest of a sale without validating it, to recognise a repeat that today's rules refuse.

The structs accept every body that any release has accepted. Fields may be added, and never removed.
"""

from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from stdnum.ru import inn

from domain.parsing import MalformedRequestError
from domain.refused_json import read_rejected_json
from domain.russia.codes import AgentType
from domain.russia.fields import KOPECK, normalize_contact
from domain.russia.marking import normalize_code
from domain.russia.sale import Item, Payment, Sale
from domain.russia.sale_digest import compute_sale_digest

_QUANTITY_STEP = Decimal("0.000001")
_AGENT_TYPES_BY_CODE: dict[object, str] = {agent_type.code: agent_type for agent_type in AgentType}


class UncheckedCorrection(Struct, forbid_unknown_fields=True):
    type: str
    base_date: str
    base_number: str | int | None = None
    original_fiscal_sign: str | int | None = None

    def __post_init__(self) -> None:
        self.base_number = _strip_text(self.base_number)
        sign = _strip_text(self.original_fiscal_sign)
        self.original_fiscal_sign = sign and str(int(sign))


class UncheckedPermission(Struct, forbid_unknown_fields=True):
    request_id: str
    timestamp: str | int
    instance: str | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        self.timestamp = int(self.timestamp)


class UncheckedMarking(Struct, forbid_unknown_fields=True):
    code: str
    permission: UncheckedPermission | None = None
    fraction: str | None = None

    def __post_init__(self) -> None:
        self.code = normalize_code(self.code)


class UncheckedSupplier(Struct, forbid_unknown_fields=True):
    inn: str
    name: str | None = None
    phone: str | None = None

    def __post_init__(self) -> None:
        self.inn, self.name = inn.compact(self.inn), _strip_text(self.name) and self.name
        self.phone = _read_contact(self.phone)


class UncheckedItem(Struct, forbid_unknown_fields=True):
    name: str
    price: Decimal
    quantity: Decimal
    total: Decimal
    vat_rate: object = None
    measure: str | None = None
    payment_method: str = "full_payment"
    payment_object: int = 1
    mark_code: None = None
    discount: Decimal | None = None
    discountable: bool | None = None
    marking: UncheckedMarking | None = None
    agent_type: str | int | None = None
    supplier: UncheckedSupplier | None = None
    is_continuation: bool = False

    def __post_init__(self) -> None:
        self.price, self.total = _quantize_exactly(self.price, KOPECK), _quantize_exactly(self.total, KOPECK)
        self.quantity = _quantize_exactly(self.quantity, _QUANTITY_STEP)
        self.discount = self.discount and _quantize_exactly(self.discount, KOPECK)
        self.agent_type = _AGENT_TYPES_BY_CODE.get(self.agent_type, self.agent_type)
        if not isinstance(self.vat_rate, str | None):
            self.vat_rate = str(_quantize_exactly(msgspec.convert(self.vat_rate, Decimal), Decimal(1)))


class UncheckedPayment(Struct, forbid_unknown_fields=True):
    type: str
    amount: Decimal

    def __post_init__(self) -> None:
        self.amount = _quantize_exactly(self.amount, KOPECK)


class UncheckedSale(Struct, forbid_unknown_fields=True):
    pos_id: str
    type: str
    items: list[UncheckedItem]
    payments: list[UncheckedPayment]
    tax_system: str | None = None
    cashier: str | None = None
    cashier_inn: str | None = None
    buyer_contact: str | None = None
    discount: Decimal | None = None
    correction: UncheckedCorrection | None = None
    buyer_name: str | None = None
    buyer_inn: str | None = None
    print: bool = True
    prepayment_receipts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.cashier = _strip_text(self.cashier) and self.cashier
        self.buyer_name = _strip_text(self.buyer_name) and self.buyer_name
        self.cashier_inn, self.buyer_inn = _read_inn(self.cashier_inn), _read_inn(self.buyer_inn)
        self.buyer_contact = _read_contact(self.buyer_contact)
        self.discount = self.discount and _quantize_exactly(self.discount, KOPECK)
        self.prepayment_receipts = tuple(sorted({str(UUID(text)) for text in self.prepayment_receipts}))


def compute_unchecked_digest(text: str, error: MalformedRequestError) -> str | None:
    """Return the digest of `text`, or None if no release can have accepted it."""
    try:
        sale = msgspec.convert(read_rejected_json(text, error), UncheckedSale)
        items = [Item.model_construct(**asdict(item)) for item in sale.items]
        payments = [Payment.model_construct(**asdict(payment)) for payment in sale.payments]
        fields: dict[str, Any] = asdict(sale) | {"items": items, "payments": payments}
        return compute_sale_digest(Sale.model_construct(**fields))
    except ValueError, ArithmeticError:
        return None


def _strip_text(value: str | int | None) -> str | None:
    return None if value is None else str(value).strip() or None


def _read_inn(value: str | None) -> str | None:
    text = _strip_text(value)
    return text and inn.compact(text)


def _read_contact(value: str | None) -> str | None:
    text = _strip_text(value)
    return text and normalize_contact(text)


def _quantize_exactly(number: Decimal, step: Decimal) -> Decimal:
    """Quantize `number` without rounding. The digest truncates, so 120.001 would match 120.00."""
    if (quantized := number.quantize(step)) != number:
        raise ValueError(f"number {number} is not a multiple of step {step}.")
    return quantized
