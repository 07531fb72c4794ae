"""The Saudi sales register: a row for each invoice of a VAT return."""

from datetime import date
from decimal import Decimal, localcontext

from msgspec import Struct

from domain.money import EXACT_CONTEXT, ZERO_AMOUNT
from projections.kinds.invoice_view import InvoiceView
from projections.kinds.vat_return import get_box_number, get_tax_date
from projections.summary import Summary


class RegisterRow(Struct, frozen=True):
    """Amounts exclude settled prepayments, which count on their own invoices. A credit note is negative."""

    issue_date: date
    """The day of issue in Riyadh."""
    tax_date: date
    """The earlier of the supply and issue dates, or a note's issue date. It selects the period."""
    invoice_number: str
    """The invoice's number."""
    invoice_type: str
    """`388`, `381`, `383` or `386`."""
    subtype: str
    """`standard` or `simplified`."""
    buyer_name: str | None
    """The buyer's name."""
    buyer_tax_number: str | None
    """The buyer's VAT number."""
    currency: str
    """The currency of `net`, `vat` and `total`."""
    net: Decimal
    """The amount without VAT."""
    vat: Decimal
    """The VAT."""
    total: Decimal
    """The amount with VAT."""
    exchange_rate: Decimal
    """Riyals for one unit of `currency`."""
    net_in_sar: Decimal
    """`net` in riyals. The box columns and `out_of_scope` divide it."""
    vat_in_sar: Decimal
    """`vat` in riyals. The column sums to the VAT of box 6."""
    total_in_sar: Decimal
    """`total` in riyals."""
    box_1: Decimal
    """Standard-rated. Each box column sums to the box's `amount` less its `adjustment`."""
    box_2: Decimal
    """Citizens' private healthcare and education."""
    box_3: Decimal
    """Zero-rated domestic."""
    box_4: Decimal
    """Exports."""
    box_5: Decimal
    """Exempt."""
    out_of_scope: Decimal
    """Category `O`, which is in no box."""
    original_invoice_number: str | None
    """The invoice that a note corrects."""
    unit: str | None
    """The signing unit's name."""
    uuid: str | None
    """The invoice's UUID."""
    id: str
    """The invoice's ID."""


REGISTER_COLUMNS = RegisterRow.__struct_fields__


def build_register_row(summary: Summary) -> RegisterRow:
    view, turnover = summary.read_view(InvoiceView), summary.turnover
    if turnover is None:
        raise ValueError(f"Document {summary.id} is not a sale.")
    with localcontext(EXACT_CONTEXT):
        total = vat = vat_in_sar = ZERO_AMOUNT
        for part in turnover.parts:
            total, vat = total + part.total, vat + part.vat
        net_by_box: dict[int | None, Decimal] = dict.fromkeys((1, 2, 3, 4, 5, None), ZERO_AMOUNT)
        for tax_part in turnover.tax_parts:
            net_by_box[get_box_number(tax_part)] += tax_part.net
            vat_in_sar += tax_part.vat
        net_in_sar = sum(net_by_box.values(), ZERO_AMOUNT)
        return RegisterRow(
            issue_date=date.fromisoformat(summary.position[:10]),
            tax_date=get_tax_date(summary),
            invoice_number=view.invoice_number,
            invoice_type=view.invoice_type,
            subtype=view.subtype,
            buyer_name=view.buyer_name or None,
            buyer_tax_number=view.buyer_tax_number or None,
            currency=turnover.currency,
            net=total - vat,
            vat=vat,
            total=total,
            exchange_rate=Decimal(view.exchange_rate or 1),
            net_in_sar=net_in_sar,
            vat_in_sar=vat_in_sar,
            total_in_sar=net_in_sar + vat_in_sar,
            box_1=net_by_box[1],
            box_2=net_by_box[2],
            box_3=net_by_box[3],
            box_4=net_by_box[4],
            box_5=net_by_box[5],
            out_of_scope=net_by_box[None],
            original_invoice_number=view.original_invoice_number or None,
            unit=view.unit,
            uuid=view.uuid,
            id=summary.id,
        )
