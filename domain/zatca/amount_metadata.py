"""The amounts that are stored with a prepared invoice, for its API view and for turnover reports."""

from collections import defaultdict
from decimal import Decimal

from domain.money import EXACT_CONTEXT, ZERO_AMOUNT
from domain.zatca.amounts import Totals
from domain.zatca.metadata import AmountMetadata, RateTotal
from domain.zatca.request import InvoiceRequest

_RATE_LABEL_BY_CATEGORY = {"E": "exempt", "O": "out of scope"}


def build_amount_metadata(unit_name: str, request: InvoiceRequest, totals: Totals) -> AmountMetadata:
    exchange_rate = request.exchange_rate if request.currency != "SAR" else None
    return AmountMetadata(
        unit=unit_name,
        total_tax_exclusive=str(totals.tax_exclusive),
        total_tax_amount=str(totals.tax),
        total_amount=str(totals.tax_inclusive),
        payable_amount=str(totals.payable),
        currency=request.currency,
        exchange_rate=f"{exchange_rate:f}" if exchange_rate else None,
        tax_in_sar=str(totals.tax_in_sar) if exchange_rate else None,
        tax_breakdown=[
            RateTotal(rate, *map(str, sums)) for rate, sums in _sum_amounts_by_rate(request, totals).items()
        ],
    )


def format_rate_label(category: str, percent: Decimal) -> str:
    return _RATE_LABEL_BY_CATEGORY.get(category) or f"{percent.normalize():f}%"


def _sum_amounts_by_rate(request: InvoiceRequest, totals: Totals) -> dict[str, list[Decimal]]:
    """Return the four amounts of a RateTotal for each rate label."""
    sums: dict[str, list[Decimal]] = defaultdict(lambda: [ZERO_AMOUNT] * 4)

    def add_amounts(category: str, percent: Decimal, *amounts: Decimal) -> None:
        rate = format_rate_label(category, percent)
        sums[rate] = list(map(EXACT_CONTEXT.add, sums[rate], amounts, strict=True))

    for part in totals.breakdown:
        add_amounts(part.category, part.rate, part.taxable, part.tax, ZERO_AMOUNT, ZERO_AMOUNT)
    for prepayment, prepaid in zip(request.prepayments, totals.prepayments, strict=True):
        add_amounts(
            prepayment.tax_category,
            prepayment.tax_rate,
            ZERO_AMOUNT,
            ZERO_AMOUNT,
            prepaid.taxable,
            prepaid.tax,
        )
    return sums
