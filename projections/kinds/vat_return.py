"""The sales boxes of the Saudi VAT return. Every amount is in riyals."""

from datetime import date
from decimal import Decimal, localcontext
from typing import Annotated

from msgspec import Meta, Struct

from domain.money import EXACT_CONTEXT, ZERO_AMOUNT
from domain.zatca.codes import CITIZEN_EXEMPTIONS, EXPORT_EXEMPTIONS
from projections.summary import Summary
from projections.turnover import TaxPart

BOX_NAMES = {
    1: "Standard-rated sales",
    2: "Citizens' private healthcare and education",
    3: "Zero-rated domestic sales",
    4: "Exports",
    5: "Exempt sales",
    6: "Total sales",
}
TOTAL_BOX = 6

_BOX_BY_CATEGORY = {"S": 1, "Z": 3, "E": 5}
_BOX_BY_CODE = dict.fromkeys(CITIZEN_EXEMPTIONS, 2) | dict.fromkeys(EXPORT_EXEMPTIONS, 4)


class Amounts(Struct, kw_only=True):
    amount: Decimal = ZERO_AMOUNT
    """The net of invoices, prepayment invoices and debit notes, less the prepayments that they settle."""
    adjustment: Annotated[Decimal, Meta(description="The credit notes' net, as a positive amount")] = (
        ZERO_AMOUNT
    )
    vat: Annotated[Decimal, Meta(description="After the adjustment")] = ZERO_AMOUNT

    def add_part(self, part: TaxPart, is_credit_note: bool) -> None:
        if is_credit_note:
            self.adjustment -= part.net
        else:
            self.amount += part.net
        self.vat += part.vat


class CodeAmounts(Amounts):
    code: str
    """The exemption code."""


class Box(Amounts):
    box: int
    """1 standard-rated, 2 citizens' healthcare and education, 3 zero-rated, 4 exports, 5 exempt, 6 total."""
    name: str
    """The box's title."""
    codes: Annotated[list[CodeAmounts], Meta(description="The box's amounts by exemption code")] = []


class InvoiceGroup(Amounts):
    invoices: int = 0
    """The number of invoices."""


class MonthGroup(InvoiceGroup, kw_only=True):
    month: str
    """The month of supply."""


class VatReturn(Struct, kw_only=True):
    date_from: date | None
    """The period's first day."""
    date_to: date | None
    """The period's last day."""
    currency: str = "SAR"
    """Always SAR."""
    boxes: list[Box]
    """The sales boxes of the return."""
    invoices: Annotated[int, Meta(description="The accepted invoices and notes of the period")] = 0
    out_of_scope: Annotated[Amounts, Meta(description="Category O, which is in no box")]
    pending: Annotated[InvoiceGroup, Meta(description="Not in the boxes: pending, retrying or failed")]
    in_doubt: Annotated[InvoiceGroup, Meta(description="Not in the boxes")]
    rejected: Annotated[InvoiceGroup, Meta(description="Not in the boxes: rejected, and not dismissed")]
    issued_after_period: Annotated[InvoiceGroup, Meta(description="In the boxes: supplied in the period")]
    issued_for_earlier_periods: Annotated[
        list[MonthGroup],
        Meta(description="Not in the boxes: issued in the period, by month of supply"),
    ]


def get_box_number(part: TaxPart) -> int | None:
    """Return the box of `part`, or None if it is out of scope."""
    if part.category == "Z" and part.code in _BOX_BY_CODE:
        return _BOX_BY_CODE[part.code]
    return _BOX_BY_CATEGORY.get(part.category)


def get_tax_date(summary: Summary) -> date:
    """Return the day that selects the return in which `summary` counts."""
    return (summary.turnover and summary.turnover.tax_date) or date.fromisoformat(summary.position[:10])


class VatReturnBuilder:
    """Accumulates the invoices that were issued in a period, or whose tax date is in it."""

    def __init__(self, date_from: date | None, date_to: date | None) -> None:
        self._groups_by_month: dict[str, MonthGroup] = {}
        self._amounts_by_code: dict[tuple[int, str], CodeAmounts] = {}
        self._return = VatReturn(
            date_from=date_from,
            date_to=date_to,
            boxes=[Box(number, name) for number, name in BOX_NAMES.items()],
            out_of_scope=Amounts(),
            pending=InvoiceGroup(),
            in_doubt=InvoiceGroup(),
            rejected=InvoiceGroup(),
            issued_after_period=InvoiceGroup(),
            issued_for_earlier_periods=[],
        )

    def add_summary(self, summary: Summary) -> None:
        parts = summary.turnover.tax_parts if summary.turnover else ()
        is_credit_note = summary.view["invoice_type"] == "381"
        with localcontext(EXACT_CONTEXT):
            if group := self._select_group(summary):
                group.invoices += 1
                for part in parts:
                    group.add_part(part, is_credit_note)
            if is_in_return(summary, self._return.date_from):
                self._return.invoices += 1
                for part in parts:
                    for amounts in self._select_amounts(part):
                        amounts.add_part(part, is_credit_note)

    def build_return(self) -> VatReturn:
        for box in self._return.boxes:
            box.codes = [
                amounts for key, amounts in sorted(self._amounts_by_code.items()) if key[0] == box.box
            ]
        self._return.issued_for_earlier_periods = [
            group for _, group in sorted(self._groups_by_month.items())
        ]
        return self._return

    def _select_group(self, summary: Summary) -> InvoiceGroup | None:
        result, tax_date = self._return, get_tax_date(summary)
        match summary.processing_state.state:
            case "dismissed":
                return None
            case "rejected":
                return result.rejected
            case "in_doubt":
                return result.in_doubt
            case "accepted" if tax_date < (result.date_from or date.min):
                month = f"{tax_date:%Y-%m}"
                return self._groups_by_month.setdefault(month, MonthGroup(month=month))
            case "accepted":
                is_late = summary.position[:10] > str(result.date_to or date.max)
                return result.issued_after_period if is_late else None
            case _:
                return result.pending

    def _select_amounts(self, part: TaxPart) -> list[Amounts]:
        if (number := get_box_number(part)) is None:
            return [self._return.out_of_scope]
        box, total_box = self._return.boxes[number - 1], self._return.boxes[TOTAL_BOX - 1]
        if part.category == "S":
            return [box, total_box]
        code = part.code or "unknown"
        return [box, total_box, self._amounts_by_code.setdefault((number, code), CodeAmounts(code))]


def is_in_return(summary: Summary, date_from: date | None) -> bool:
    """Return whether an invoice of a period's query counts in its return and its sales register."""
    return summary.processing_state.state == "accepted" and get_tax_date(summary) >= (date_from or date.min)


RETURN_COLUMNS = ("box", "name", "code", "invoices", "amount", "adjustment", "vat")


def list_return_rows(vat_return: VatReturn) -> list[tuple[object, ...]]:
    """Return rows of `RETURN_COLUMNS`: the six boxes, then the details, which have no box number."""

    def build_row(box: int | None, name: str, code: str | None, amounts: Amounts) -> tuple[object, ...]:
        invoice_count = amounts.invoices if isinstance(amounts, InvoiceGroup) else None
        return box, name, code, invoice_count, amounts.amount, amounts.adjustment, amounts.vat

    details = {
        "Included above: issued after the period": vat_return.issued_after_period,
        "Not included: out of scope": vat_return.out_of_scope,
        "Not included: pending": vat_return.pending,
        "Not included: in doubt": vat_return.in_doubt,
        "Not included: rejected": vat_return.rejected,
    } | {
        f"Not included: issued late for {group.month}": group
        for group in vat_return.issued_for_earlier_periods
    }
    return [
        *(build_row(box.box, box.name, None, box) for box in vat_return.boxes),
        *(
            build_row(None, f"Included in box {box.box}", amounts.code, amounts)
            for box in vat_return.boxes
            for amounts in box.codes
        ),
        *(
            build_row(None, name, None, amounts)
            for name, amounts in details.items()
            if amounts not in (Amounts(), InvoiceGroup())
        ),
    ]
