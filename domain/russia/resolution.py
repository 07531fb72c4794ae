"""Resolves a sale request: applies the shop's defaults and the discounts."""

from collections.abc import Iterator, Set
from decimal import Decimal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.parsing import MAX_FIELD_ERRORS, FieldError, MalformedRequestError
from domain.russia.codes import ALL_FEATURES, MARKED_PAYMENT_OBJECTS, Feature, PaymentType, TaxSystem, Vat
from domain.russia.discounts import calculate_prices, distribute_discount
from domain.russia.marking import ResolvedMarking
from domain.russia.resolved import (
    ResolvedCorrection,
    ResolvedItem,
    ResolvedPayment,
    ResolvedSale,
    ResolvedSupplier,
)
from domain.russia.sale import Item, Sale
from domain.russia.size_limits import find_size_error

_UNSUPPORTED_MESSAGES = {
    Feature.CORRECTION: "This register cannot sign a correction.",
    Feature.MARKING: "This register cannot sell marked goods.",
    Feature.BUSINESS_BUYER: "This register cannot record a buyer's name and INN.",
    Feature.PAPERLESS: "This register cannot omit the paper receipt.",
    Feature.AGENT: "This register cannot sign an agent's line.",
}


class ShopSettings(Struct, frozen=True, kw_only=True):
    """Defaults for optional sale fields. A sale that needs an unset default is rejected."""

    tax_system: TaxSystem | None = None
    default_vat_rate: Vat | None = None
    other_payment: PaymentType | None = None

    def __post_init__(self) -> None:
        if self.other_payment in (PaymentType.CASH, PaymentType.OTHER):
            raise ValueError("other_payment must be card, prepayment, credit or counter_provision.")


def resolve_sale(
    sale: Sale, shop_settings: ShopSettings, features: Set[Feature] = frozenset()
) -> ResolvedSale:
    """Fill the omitted fields of `sale` from `shop_settings`, and turn its discounts into prices.

    Raises a validation error that names each field which neither of them supplies, or which needs a
    feature that is not among the signer's `features`.
    """
    field_errors: list[FieldError] = []

    def report_missing(message: str, *path: str | int) -> None:
        field_errors.append(FieldError(("body", *path), message, "missing"))

    tax_system = sale.tax_system or shop_settings.tax_system
    if not tax_system:
        report_missing("Give the tax system, or set the shop's.", "tax_system")
    items, has_discount = [], bool(sale.discount)
    for index, item in enumerate(sale.items):
        if rate := item.vat_rate or shop_settings.default_vat_rate:
            items.append(_resolve_item(item, rate))
        else:
            report_missing("Give the VAT rate, or set the shop's default rate.", "items", index, "vat_rate")
        if item.discount:
            has_discount = True
    payments = []
    for index, payment in enumerate(sale.payments):
        if payment_type := shop_settings.other_payment if payment.type is PaymentType.OTHER else payment.type:
            payments.append(ResolvedPayment(payment_type, payment.amount))
        else:
            report_missing(
                "Name the payment's type, or set what 'other' means here.", "payments", index, "type"
            )
    if sale.prepayment_receipts and not any(p.type is PaymentType.PREPAYMENT and p.amount for p in payments):
        report_missing("With prepayment_receipts, give the settled amount as a prepayment.", "payments")
    if field_errors or not tax_system:
        raise MalformedRequestError(*field_errors[:MAX_FIELD_ERRORS])
    resolved_sale = ResolvedSale(
        sale.pos_id,
        sale.type,
        tax_system,
        _apply_discounts(sale, items) if has_discount else tuple(items),
        tuple(payments),
        sale.cashier,
        sale.cashier_inn,
        sale.buyer_contact,
        _convert_model(sale.correction, ResolvedCorrection) if sale.correction else None,
        sale.buyer_name,
        sale.buyer_inn,
        sale.print,
        sale.prepayment_receipts,
    )
    if features != ALL_FEATURES:
        _require_features(resolved_sale, features)
    return resolved_sale


def _convert_model[T](model: object, struct_type: type[T]) -> T:
    return msgspec.convert(model, struct_type, from_attributes=True)


def _resolve_item(item: Item, vat_rate: Vat) -> ResolvedItem:
    marking, supplier = item.marking, item.supplier
    return ResolvedItem(
        item.name,
        item.price,
        item.quantity,
        item.total,
        vat_rate,
        item.unit,
        item.payment_method,
        MARKED_PAYMENT_OBJECTS[item.payment_object] if marking else item.payment_object,
        _convert_model(marking, ResolvedMarking) if marking else None,
        item.agent_type,
        _convert_model(supplier, ResolvedSupplier) if supplier else None,
        item.is_continuation,
    )


def _apply_discounts(sale: Sale, items: list[ResolvedItem]) -> tuple[ResolvedItem, ...]:
    shares = distribute_discount(
        sale.discount or Decimal(),
        [item.discountable_total for item in sale.items],
        [item.vat_rate for item in items],
    )
    lines: list[ResolvedItem] = []
    for request_item, item, share in zip(sale.items, items, shares, strict=True):
        lines += _reprice_item(item, item.total - share) if share or request_item.discount else [item]
    if message := find_size_error(lines):
        message = f"The discounts split {len(items)} lines into {len(lines)}. {message}"
        raise MalformedRequestError(FieldError(("body", "items"), message, "too_long"))
    return tuple(lines)


def _reprice_item(item: ResolvedItem, total: Decimal) -> Iterator[ResolvedItem]:
    for index, part in enumerate(calculate_prices(item.quantity, total)):
        yield replace(item, **part._asdict(), is_continuation=item.is_continuation or index > 0)


def _require_features(sale: ResolvedSale, features: Set[Feature]) -> None:
    field_errors = [
        FieldError(("body", *use.path), _UNSUPPORTED_MESSAGES[use.feature], "unsupported")
        for use in sale.list_features()
        if use.feature not in features
    ]
    if field_errors:
        raise MalformedRequestError(*field_errors[:MAX_FIELD_ERRORS])
