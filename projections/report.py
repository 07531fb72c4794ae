"""The accounting report: sales by shop or unit, local day and VAT rate. Every numeric column is additive."""

from collections.abc import Iterable
from decimal import Decimal, localcontext
from operator import attrgetter

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple, replace

from domain.money import EXACT_CONTEXT, ZERO_AMOUNT
from projections.csv_text import CSV_ENCODING, Verbatim, format_csv
from projections.summary import Summary
from projections.turnover import RATE_NOT_STATED

_COLUMN_BY_STATE = {
    "accepted": "accepted",
    "rejected": "rejected",
    "dismissed": "rejected",
    "in_doubt": "in_doubt",
}

UNKNOWN_AMOUNT_TEXT = "unknown"


class ReportRow(Struct):
    """A document with several rates is counted under the rate of its largest part; its amounts are split."""

    tenant: str
    """The tenant's ID."""
    environment: str
    """The environment."""
    kind: str
    """The kind of sale."""
    day: str
    """The day of issue: in Riyadh for an invoice, in the shop's zone, or in Moscow for an online sale."""
    location: str = field(name="place")
    """The shop or the signing unit."""
    currency: str
    """The currency of the amounts."""
    rate: str
    """The VAT rate."""
    received: int = 0
    """The number of documents: the sum of the next four columns."""
    accepted: int = 0
    """Documents that are fiscalised."""
    rejected: int = 0
    """Documents that are rejected."""
    pending: int = 0
    """Documents that are pending, retrying or failed."""
    in_doubt: int = 0
    """Documents that are in doubt."""
    received_total: Decimal = ZERO_AMOUNT
    """The sum of the next four columns. Credit notes and refunds are negative."""
    accepted_total: Decimal = ZERO_AMOUNT
    """The accepted documents' amount with VAT."""
    rejected_total: Decimal = ZERO_AMOUNT
    """The rejected documents' amount with VAT."""
    pending_total: Decimal = ZERO_AMOUNT
    """The pending documents' amount with VAT."""
    in_doubt_total: Decimal = ZERO_AMOUNT
    """The amount with VAT of the documents in doubt."""
    accepted_net: Decimal | None = ZERO_AMOUNT
    """`accepted_total` without VAT."""
    accepted_vat: Decimal | None = ZERO_AMOUNT
    """Its VAT. None, like the columns beside it, if the rate of a settled prepayment is unknown."""
    accepted_vat_in_tax_currency: Decimal | None = ZERO_AMOUNT
    """The VAT in riyals for invoices and in roubles for receipts, whatever `currency` is."""
    counted_earlier: Decimal = ZERO_AMOUNT
    """Stated on accepted documents, but excluded from their totals because an earlier document counted it."""


COLUMNS = list(ReportRow.__struct_encode_fields__)
_KEY_COLUMN_COUNT = COLUMNS.index("received")
_NUMERIC_FIELDS = ReportRow.__struct_fields__[_KEY_COLUMN_COUNT:]

get_row_key = attrgetter(*ReportRow.__struct_fields__[:_KEY_COLUMN_COUNT])


class ReportBuilder:
    """Accumulates summaries into report rows."""

    def __init__(self, *, marks_unknown_vat: bool = False) -> None:
        """Without `marks_unknown_vat`, an unknown VAT counts as 0, as in a version 1 export."""
        self._marks_unknown_vat = marks_unknown_vat
        self._rows: dict[tuple[str, ...], ReportRow] = {}

    def add_summary(self, summary: Summary) -> None:
        turnover = summary.turnover
        if turnover is None:
            return
        column = _COLUMN_BY_STATE.get(summary.processing_state.state, "pending")
        key_prefix = (
            summary.tenant,
            summary.environment,
            summary.kind,
            summary.position[:10],
            turnover.location,
        )
        largest_part = max(turnover.parts, key=lambda part: abs(part.total + part.counted_earlier))
        with localcontext(EXACT_CONTEXT):
            for part in turnover.parts:
                key = (*key_prefix, turnover.currency, part.rate)
                row = self._rows.get(key) or self._rows.setdefault(key, ReportRow(*key))
                if part is largest_part:
                    row.received += 1
                    setattr(row, column, getattr(row, column) + 1)
                row.received_total += part.total
                setattr(row, f"{column}_total", getattr(row, f"{column}_total") + part.total)
                if column == "accepted":
                    if self._marks_unknown_vat and part.rate == RATE_NOT_STATED:
                        row.accepted_net = row.accepted_vat = row.accepted_vat_in_tax_currency = None
                    row.accepted_net = _add_if_known(row.accepted_net, part.total - part.vat)
                    row.accepted_vat = _add_if_known(row.accepted_vat, part.vat)
                    row.accepted_vat_in_tax_currency = _add_if_known(
                        row.accepted_vat_in_tax_currency,
                        part.vat if part.vat_in_tax_currency is None else part.vat_in_tax_currency,
                    )
                    row.counted_earlier += part.counted_earlier

    def get_rows(self) -> list[ReportRow]:
        return sorted(self._rows.values(), key=get_row_key)


def calculate_total_rows(rows: Iterable[ReportRow]) -> list[ReportRow]:
    """Return one total row per tenant, environment, kind and currency."""
    sums: dict[tuple[str, ...], ReportRow] = {}
    with localcontext(EXACT_CONTEXT):
        for row in rows:
            total = replace(row, day="", location="", rate="")
            if (running_total := sums.setdefault(get_row_key(total), total)) is not total:
                for name in _NUMERIC_FIELDS:
                    setattr(
                        running_total, name, _add_if_known(getattr(running_total, name), getattr(row, name))
                    )
    return sorted(sums.values(), key=get_row_key)


def _add_if_known(first: Decimal | None, second: Decimal | None) -> Decimal | None:
    return None if first is None or second is None else first + second


def render_csv(rows: Iterable[ReportRow], *, decimal_comma: bool = False) -> bytes:
    def list_cells(row: ReportRow) -> list[object]:
        rate = Verbatim(row.rate.replace(".", ",") if decimal_comma else row.rate)
        values = astuple(replace(row, day=Verbatim(row.day), rate=rate))
        return [UNKNOWN_AMOUNT_TEXT if value is None else value for value in values]

    return format_csv([COLUMNS, *map(list_cells, rows)], decimal_comma=decimal_comma).encode(CSV_ENCODING)


def render_report(packed_rows: bytes, as_csv: bool, decimal_comma: bool) -> bytes:
    """Return the API's CSV or JSON for `packed_rows`, a MessagePack list from another process."""
    rows = msgspec.msgpack.decode(packed_rows, type=list[ReportRow])
    if as_csv:
        return render_csv(rows, decimal_comma=decimal_comma)
    return msgspec.json.encode({"rows": rows, "totals": calculate_total_rows(rows)})
