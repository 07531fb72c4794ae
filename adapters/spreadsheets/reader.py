"""The entry point for reading: a spreadsheet file's invoices, and the report of those that were refused.

- A `.csv` or `.tsv` file is UTF-8 or UTF-16, delimited by commas, semicolons, tabs or `|`.
- In an `.xlsx` file, the visible sheet that has the required columns is read. If several have them, choose
  one with `--sheet`. Hidden and filtered rows are read too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from adapters.spreadsheets.columns import ERROR_COLUMN_NAME
from adapters.spreadsheets.csv_format import render_csv
from adapters.spreadsheets.grouping import RowGrouper
from adapters.spreadsheets.invoices import InvoiceBuilder, SheetInvoice
from adapters.spreadsheets.ordering import sort_groups
from adapters.spreadsheets.row_errors import RowError
from adapters.spreadsheets.sheet import ReadOptions, open_invoice_sheet
from adapters.spreadsheets.table import Cell, FileFormat
from adapters.spreadsheets.xlsx_writer import SheetContent, render_xlsx
from domain.diagnostics import Diagnostic

_ERROR_COLUMN_WIDTH = 70
_MAX_LISTED_ROWS = 10


class InvoiceSpreadsheet:
    """The invoices of a CSV or xlsx file, indexed in the order in which to send them."""

    def __init__(self, content: bytes, options: ReadOptions | None = None) -> None:
        """Raise `SpreadsheetError` if the file as a whole is unreadable or its header is ambiguous."""
        self._sheet = open_invoice_sheet(content, options or ReadOptions())
        grouper = RowGrouper(self._sheet)
        self._groups = sort_groups(self._sheet, grouper.group_rows())
        self._total_row_indexes = grouper.total_row_indexes
        self._builder = InvoiceBuilder(self._sheet)

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[SheetInvoice]:
        """Build each request on demand, so that sending starts before the last one is built."""
        return map(self._builder.build_invoice, self._groups)

    @property
    def file_format(self) -> FileFormat:
        return "csv" if self._sheet.table.delimiter else "xlsx"

    def list_notices(self) -> list[str]:
        """Return a sentence for each kind of content that is not part of any invoice."""
        notices = []
        if titles := self._sheet.header.ignored_titles:
            notices.append(f"Ignored columns: {', '.join(titles)}.")
        if names := self._sheet.ignored_sheet_names:
            notices.append(f"Ignored sheets, which lack a required column: {', '.join(names)}.")
        if indexes := self._total_row_indexes:
            row_numbers = ", ".join(str(index + 1) for index in indexes[:_MAX_LISTED_ROWS])
            notices.append(
                f"Ignored rows of totals: {row_numbers}{', …' * (len(indexes) > _MAX_LISTED_ROWS)}."
            )
        return notices

    def build_invoice(self, invoice_index: int) -> SheetInvoice:
        return self._builder.build_invoice(self._groups[invoice_index])

    def format_errors(self, errors: Iterable[RowError]) -> tuple[Diagnostic, ...]:
        return tuple(error.to_diagnostic(self._sheet.header) for error in errors)

    def render_error_report(
        self, errors_by_invoice: Mapping[int, Sequence[RowError]], file_format: FileFormat
    ) -> bytes:
        """Return every row of the refused invoices, with an error column. The result can be submitted."""
        messages: defaultdict[int, list[str]] = defaultdict(list)
        for invoice_index, errors in errors_by_invoice.items():
            for error in errors:
                prefix = f"{error.column.name}: " if error.column else ""
                messages[error.row_index].append(f"{prefix}{error.message} ({error.code})")
            for row_index in self._groups[invoice_index].row_indexes:
                messages.setdefault(row_index, ["Another row of this invoice has an error."])

        sheet = self._sheet
        titles = sheet.header.titles[: sheet.header.titled_width]
        # A report that is submitted again has the previous run's error column.
        kept_indexes = [index for index, title in enumerate(titles) if title.casefold() != ERROR_COLUMN_NAME]

        def build_row(row_index: int) -> list[Cell]:
            row = sheet.rows[row_index]
            # An overlong row stays overlong, so that it is refused until it is corrected.
            surplus_cells = row[len(titles) :] if row_index in sheet.overlong_row_indexes else []
            return [*(row[index] for index in kept_indexes), " ".join(messages[row_index]), *surplus_cells]

        header = [*(titles[index] for index in kept_indexes), ERROR_COLUMN_NAME]
        rows = map(build_row, sorted(messages))
        if file_format == "csv":
            return render_csv([header, *rows], self._sheet.table.delimiter or ",")
        return render_xlsx(SheetContent("Errors", header, rows, {len(header) - 1: _ERROR_COLUMN_WIDTH}))
