"""The port through which the console reads a spreadsheet of invoices."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from domain.diagnostics import Diagnostic


class UnreadableSpreadsheetError(Exception):
    """The file as a whole cannot be read. The message states the cause and the remedy."""


class SpreadsheetFile(Struct, frozen=True):
    content: bytes
    sheet_name: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    decimal_separator: Literal[".", ","] | None = None
    ignored_columns: tuple[str, ...] = ()


class SpreadsheetInvoice(Struct, frozen=True):
    number: str | None
    row_number: int
    request: str
    """JSON, or empty if a cell is invalid."""


class SpreadsheetContent(Struct, frozen=True):
    invoices: list[SpreadsheetInvoice]
    """In the order in which to send them."""
    notices: list[str]


class ErrorReport(Struct, frozen=True):
    messages: dict[int, list[str]]
    """By invoice index. Each names its cell."""
    content: bytes
    """The rows of the refused invoices, with an error column."""
    file_format: str


class SpreadsheetReader(Protocol):
    """Its methods run in the CPU pool, so an implementation must be picklable."""

    def read_invoices(self, file: SpreadsheetFile, max_invoice_count: int) -> SpreadsheetContent:
        """Raise UnreadableSpreadsheetError, also if `file` has over `max_invoice_count` invoices."""

    def build_error_report(
        self, file: SpreadsheetFile, errors_by_invoice: Mapping[int, Sequence[Diagnostic]]
    ) -> ErrorReport:
        """Report the invoices at the keys of `errors_by_invoice`. Invalid cells override their errors."""

    def render_template(self, issue_date: str) -> bytes:
        """Return an xlsx file with every column, and example rows of `issue_date`, an ISO date."""
