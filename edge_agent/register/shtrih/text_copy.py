"""Formats a copy of a receipt as plain lines, because the register can repeat only its last one."""

from collections.abc import Iterator
from textwrap import wrap

from domain.russia import FiscalDoc, PaymentType, ResolvedSale, Vat

# The narrowest tape, 57 mm.
_LINE_LENGTH = 32
_PAYMENT_NAMES = {
    PaymentType.CASH: "НАЛИЧНЫМИ",
    PaymentType.CARD: "БЕЗНАЛИЧНЫМИ",
    PaymentType.PREPAYMENT: "АВАНС",
    PaymentType.CREDIT: "КРЕДИТ",
    PaymentType.COUNTER_PROVISION: "ИНАЯ ФОРМА ОПЛАТЫ",
}


def format_copy_lines(sale: ResolvedSale, doc: FiscalDoc) -> list[str]:
    return [line for text in _iter_paragraphs(sale, doc) for line in wrap(text, _LINE_LENGTH)]


def _iter_paragraphs(sale: ResolvedSale, doc: FiscalDoc) -> Iterator[str]:
    yield "КОПИЯ ЧЕКА КОРРЕКЦИИ" if doc.is_correction else "КОПИЯ ЧЕКА"
    yield "ВОЗВРАТ ПРИХОДА" if sale.type.is_refund else "ПРИХОД"
    for index, item in enumerate(sale.items, 1):
        yield f"{index}. {item.printed_name}"
        yield f"{item.quantity} x {item.price} = {item.total}"
    yield f"ИТОГ {sale.total}"
    for rate, amount in sale.calculate_vat_by_rate().items():
        if rate is not Vat.NONE:
            yield f"НДС {rate}: {amount}"
    for payment_type, amount in sale.sum_net_payments().items():
        yield f"{_PAYMENT_NAMES[payment_type]} {amount}"
    yield f"{doc.fiscal_datetime:%d.%m.%y %H:%M} СМЕНА {doc.shift_number} ЧЕК {doc.receipt_number}"
    yield f"ИНН {doc.inn}"
    yield f"РН ККТ {doc.rn_kkt}"
    yield f"ФН {doc.fn_number}"
    yield f"ФД {doc.fiscal_doc_number} ФП {doc.fiscal_sign}"
