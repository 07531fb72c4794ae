"""Translates a sale into the commands that fill and close its receipt."""

import calendar
from collections.abc import Iterator, Mapping
from decimal import Decimal

from domain.parsing import FieldError
from domain.russia import Feature, Measure, PaymentType, ResolvedItem, ResolvedSale, Vat
from edge_agent.register.archive import convert_to_kopecks
from edge_agent.register.shift import Cashier
from edge_agent.register.shtrih import commands
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.settings import RegisterSettings

# In the order of the register's table 6, which is also that of the close command's tax fields.
VAT_BYTES = {
    Vat.RATE_20: 0x01,
    Vat.RATE_10: 0x02,
    Vat.RATE_0: 0x04,
    Vat.NONE: 0x08,
    Vat.RATE_20_120: 0x10,
    Vat.RATE_10_110: 0x20,
    Vat.RATE_5: 0x81,
    Vat.RATE_7: 0x82,
    Vat.RATE_5_105: 0x84,
    Vat.RATE_7_107: 0x88,
    Vat.RATE_22: 0xCB,
    Vat.RATE_22_122: 0xCC,
}
_PAYMENT_FIELD_INDEXES = {
    PaymentType.CASH: 0,
    PaymentType.CARD: 1,
    PaymentType.PREPAYMENT: 13,
    PaymentType.CREDIT: 14,
    PaymentType.COUNTER_PROVISION: 15,
}
_UNIT_TAG, _CASHIER_TAG, _CASHIER_INN_TAG, _CONTACT_TAG = 2108, 1021, 1203, 1008
_BUYER_TAG, _BUYER_NAME_TAG, _BUYER_INN_TAG = 1256, 1227, 1228
_AGENT_TAG, _SUPPLIER_INN_TAG = 1222, 1226
_SUPPLIER_TAG, _SUPPLIER_NAME_TAG, _SUPPLIER_PHONE_TAG = 1224, 1225, 1171
_CORRECTION_TYPE_TAG, _ORIGINAL_SIGN_TAG = 1173, 1192
_BASE_TAG, _BASE_DATE_TAG, _BASE_NUMBER_TAG = 1174, 1178, 1179
_INN_LENGTH = 12
_MARKING_MESSAGE = (
    "Marked goods cannot be sold on a Shtrih register: the state's permission module (TS PIoT) "
    "must own its port. Use an ATOL register."
)
_CORRECTION_MESSAGE = "Under FFD 1.05 this driver cannot sign a correction. Make it on the register."
_TOO_LONG_MESSAGE = "The name is too long for a Shtrih register. Shorten it to 200 characters."

type FieldPath = tuple[str | int, ...]


def iter_unsupported_fields(sale: ResolvedSale, settings: RegisterSettings) -> Iterator[FieldError]:
    features = sale.list_features()
    for feature, path in features:
        if feature is Feature.MARKING:
            yield FieldError(("body", *path), _MARKING_MESSAGE, "unsupported")
        elif feature is Feature.CORRECTION and settings.ffd != "1.2":
            yield FieldError(("body", *path), _CORRECTION_MESSAGE, "unsupported")
    if features:
        for path, command in iter_content_commands(sale, settings):
            if len(command.data) > commands.MAX_TLV_BYTES:
                yield FieldError(("body", *path), _TOO_LONG_MESSAGE, "too_long")


def iter_content_commands(
    sale: ResolvedSale, settings: RegisterSettings
) -> Iterator[tuple[FieldPath, RegisterCommand]]:
    """Yield each command with the path of the request's field that it carries."""
    vat_bytes = VAT_BYTES | settings.vat_bytes
    for index, item in enumerate(sale.items):
        path = ("items", sale.get_request_index(index))
        item_command = commands.build_item(
            operation=sale.type.code,
            quantity=int(item.quantity * 1_000_000),
            price=convert_to_kopecks(item.price),
            total=convert_to_kopecks(item.total),
            vat_byte=vat_bytes[item.vat_rate],
            method=item.payment_method.code,
            payment_object=item.payment_object,
            name=item.printed_name,
        )
        if not settings.unit_before_item:
            yield path, item_command
        for field, command in _iter_item_tags(item, settings):
            yield (*path, field), command
        if settings.unit_before_item:
            yield path, item_command
    for field, tag, value in _iter_receipt_tags(sale, settings):
        if value:
            yield (field,), commands.build_receipt_tag(tag, value)


def build_unit_command(measure: Measure) -> RegisterCommand:
    return commands.build_item_tag(_UNIT_TAG, bytes([measure.code]))


def iter_cashier_commands(cashier: Cashier) -> Iterator[RegisterCommand]:
    yield commands.build_receipt_tag(_CASHIER_TAG, cashier.name)
    if cashier.inn:
        yield commands.build_receipt_tag(_CASHIER_INN_TAG, cashier.inn)


def _iter_item_tags(item: ResolvedItem, settings: RegisterSettings) -> Iterator[tuple[str, RegisterCommand]]:
    if settings.ffd == "1.2":
        yield "measure", build_unit_command(item.measure)
    if item.agent_type:
        yield "agent_type", commands.build_item_tag(_AGENT_TAG, bytes([item.agent_type.code]))
    if supplier := item.supplier:
        yield "supplier", commands.build_item_tag(_SUPPLIER_INN_TAG, supplier.inn.ljust(_INN_LENGTH))
        tags = {_SUPPLIER_PHONE_TAG: supplier.phone, _SUPPLIER_NAME_TAG: supplier.printed_name}
        if details := _encode_nested_tags(tags):
            yield "supplier", commands.build_item_tag(_SUPPLIER_TAG, details)


def _iter_receipt_tags(
    sale: ResolvedSale, settings: RegisterSettings
) -> Iterator[tuple[str, int, bytes | str | None]]:
    yield "cashier", _CASHIER_TAG, sale.printed_cashier
    yield "cashier_inn", _CASHIER_INN_TAG, sale.cashier_inn
    yield "buyer_contact", _CONTACT_TAG, sale.buyer_contact
    buyer_inn = sale.buyer_inn and sale.buyer_inn.ljust(_INN_LENGTH)
    if settings.ffd == "1.2":
        tags = {_BUYER_NAME_TAG: sale.printed_buyer_name, _BUYER_INN_TAG: buyer_inn}
        yield "buyer_name", _BUYER_TAG, _encode_nested_tags(tags)
    else:
        yield "buyer_name", _BUYER_NAME_TAG, sale.printed_buyer_name
        yield "buyer_inn", _BUYER_INN_TAG, buyer_inn
    if correction := sale.correction:
        base_date = calendar.timegm(correction.base_date.timetuple()).to_bytes(4, "little")
        base = _encode_nested_tags({_BASE_DATE_TAG: base_date, _BASE_NUMBER_TAG: correction.base_number})
        yield "correction", _CORRECTION_TYPE_TAG, bytes([correction.type.code])
        yield "correction", _BASE_TAG, base
        yield "correction", _ORIGINAL_SIGN_TAG, correction.original_fiscal_sign


def _encode_nested_tags(values: Mapping[int, bytes | str | None]) -> bytes:
    return b"".join(commands.encode_tlv(tag, value) for tag, value in values.items() if value)


def build_close_command(sale: ResolvedSale, settings: RegisterSettings) -> RegisterCommand:
    payments = [0] * commands.PAYMENT_FIELD_COUNT
    for payment_type, amount in sale.sum_tendered_payments().items():
        payments[_PAYMENT_FIELD_INDEXES[payment_type]] = convert_to_kopecks(amount)
    # The register uses these amounts only if its own VAT calculation is disabled.
    vat, turnover = sale.calculate_vat_by_rate(), sale.sum_turnover_by_rate()
    taxes = [
        convert_to_kopecks((vat if rate.percent else turnover).get(rate, Decimal())) for rate in VAT_BYTES
    ]
    return commands.build_close(
        CommandCode(int(settings.close_command, 16)), payments, taxes, sale.tax_system.code
    )
