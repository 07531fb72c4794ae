"""What an invoice adds to the seller's turnover."""

from datetime import date
from decimal import Decimal, localcontext

from msgspec import UNSET
from msgspec.structs import replace

from domain.money import EXACT_CONTEXT, ZERO_AMOUNT, round_amount
from domain.parsing import MalformedRequestError, parse_request
from domain.workflow.document import Document, Status
from domain.zatca.amount_metadata import build_amount_metadata
from domain.zatca.amounts import calculate_totals
from domain.zatca.metadata import RateTotal
from domain.zatca.request import InvoiceRequest
from projections.kinds.invoice_tax_parts import build_tax_parts
from projections.kinds.invoice_view import InvoiceView
from projections.turnover import Turnover, TurnoverPart


def calculate_invoice_turnover(document: Document, view: InvoiceView) -> Turnover:
    if view.tax_breakdown is None:
        view = _add_calculated_amounts(document, view)
    sign, breakdown, parts = -1 if view.invoice_type == "381" else 1, view.tax_breakdown or [], []
    if view.duplicate_of and view.status is Status.CLEARED and not document.current.submission:
        sign = 0  # An operator decided that it duplicates a sale that another invoice counts.
    with localcontext(EXACT_CONTEXT):
        for part in breakdown:
            tax, prepaid_tax = Decimal(part.tax), Decimal(part.prepaid_tax)
            prepaid = Decimal(part.prepaid_taxable) + prepaid_tax
            total = Decimal(part.taxable) + tax - prepaid
            parts.append(TurnoverPart(part.rate, sign * total, sign * (tax - prepaid_tax), sign * prepaid))
        if view.tax_in_sar is not UNSET and view.exchange_rate is not UNSET:
            taxes = _convert_vat_to_sar(breakdown, Decimal(view.exchange_rate), Decimal(view.tax_in_sar))
            parts = [
                replace(part, vat_in_tax_currency=sign * vat) for part, vat in zip(parts, taxes, strict=True)
            ]
        request_text = document.current.content.request
        tax_parts = tuple(build_tax_parts(parts, request_text, sign, Decimal(view.exchange_rate or 1)))
    return Turnover(
        view.unit or "", view.currency or "SAR", tuple(parts), tax_parts, _get_early_tax_date(view)
    )


def _get_early_tax_date(view: InvoiceView) -> date | None:
    """Return the supply date if it precedes the issue date. A note always counts at its issue date."""
    if (
        view.invoice_type in ("381", "383")
        or not view.supply_date
        or view.supply_date >= view.invoice_date[:10]
    ):
        return None
    return date.fromisoformat(view.supply_date)


def _convert_vat_to_sar(
    breakdown: list[RateTotal], exchange_rate: Decimal, signed_sum: Decimal
) -> list[Decimal]:
    """Return VAT in SAR by rate, less prepayments. The largest part is adjusted to match `signed_sum`."""
    taxes = [round_amount(Decimal(part.tax) * exchange_rate) for part in breakdown]
    taxes[taxes.index(max(taxes))] += signed_sum - sum(taxes)
    prepaid = [round_amount(Decimal(part.prepaid_tax) * exchange_rate) for part in breakdown]
    return list(map(EXACT_CONTEXT.subtract, taxes, prepaid, strict=True))


def _add_calculated_amounts(document: Document, view: InvoiceView) -> InvoiceView:
    """Calculate the tax breakdown of an invoice that no route has prepared yet, so that it is reported."""
    try:
        request = parse_request(InvoiceRequest, document.current.content.request)
    except MalformedRequestError:
        zero = str(ZERO_AMOUNT)
        part = RateTotal(
            "unknown", view.total_tax_exclusive or zero, view.total_tax_amount or zero, zero, zero
        )
        return replace(view, tax_breakdown=[part])
    amounts = build_amount_metadata(view.unit or request.unit or "", request, calculate_totals(request))
    return replace(
        view,
        unit=amounts.unit,
        currency=amounts.currency,
        exchange_rate=amounts.exchange_rate or UNSET,
        tax_in_sar=amounts.tax_in_sar or UNSET,
        tax_breakdown=amounts.tax_breakdown,
    )
