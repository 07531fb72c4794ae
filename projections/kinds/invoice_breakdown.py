"""An invoice's lines and totals, from the calculation that its XML uses."""

from collections.abc import Iterator
from decimal import Decimal

from domain.parsing import MalformedRequestError
from domain.zatca.amounts import Totals, calculate_totals
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from projections.breakdown import Breakdown, BreakdownLine, BreakdownTotal

_CATEGORY_LABELS = {"Z": "Zero-rated", "E": "Exempt", "O": "Out of scope"}


def build_invoice_breakdown(request_text: str) -> Breakdown | None:
    try:
        request = parse_invoice_request(request_text)
    except MalformedRequestError:
        return None
    totals = calculate_totals(request)
    lines = [
        BreakdownLine(
            line.name,
            line.quantity,
            amounts.price,
            _format_rate(line.tax_category, line.tax_rate),
            amounts.charge - amounts.discount,
            amounts.net,
        )
        for line, amounts in zip(request.line_items, totals.lines, strict=True)
    ]
    return Breakdown(
        request.currency, totals.tax_inclusive, False, lines, list(_iter_totals(request, totals))
    )


def _iter_totals(request: InvoiceRequest, totals: Totals) -> Iterator[BreakdownTotal]:
    if totals.discount_total or totals.charges:
        yield BreakdownTotal("Subtotal", totals.line_total)
    if totals.discount_total:
        yield BreakdownTotal("Discount", -totals.discount_total)
    for charge, amount in zip(request.charges, totals.charges, strict=True):
        yield BreakdownTotal(f"Charge: {charge.reason}", amount)
    yield BreakdownTotal("Total before VAT", totals.tax_exclusive)
    for subtotal in totals.breakdown:
        if subtotal.tax:
            yield BreakdownTotal(f"VAT {_format_rate(subtotal.category, subtotal.rate)}", subtotal.tax)
    yield BreakdownTotal("Total", totals.tax_inclusive, is_emphasized=True)
    for prepayment, amounts in zip(request.prepayments, totals.prepayments, strict=True):
        yield BreakdownTotal(f"Prepaid: {prepayment.invoice_number}", -amounts.taxable - amounts.tax)
    if totals.rounding:
        yield BreakdownTotal("Rounding", totals.rounding)
    payable_label = "Amount credited" if request.invoice_type == "381" else "Amount due"
    yield BreakdownTotal(payable_label, totals.payable, is_emphasized=True)


def _format_rate(category: str, rate: Decimal) -> str:
    return _CATEGORY_LABELS.get(category) or f"{rate:f}%"
