"""Opens a spreadsheet file, and selects the table that holds the invoices."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from adapters.spreadsheets.columns import REQUIRED_COLUMN_NAMES, Column
from adapters.spreadsheets.csv_format import read_csv
from adapters.spreadsheets.dates import DateOrder
from adapters.spreadsheets.header import (
    MAX_HEADER_ROW,
    Header,
    find_header_row,
    has_required_columns,
    parse_header,
)
from adapters.spreadsheets.numbers import DecimalSeparator, NumberParser
from adapters.spreadsheets.table import MAX_FILE_BYTES, Cell, SpreadsheetError, Table, is_blank
from adapters.spreadsheets.values import InvalidValue, Value, build_cell_parser
from adapters.spreadsheets.xlsx_reader import is_workbook, iter_worksheets


@dataclass(frozen=True)
class ReadOptions:
    sheet_name: str | None = None
    date_order: DateOrder | None = None
    decimal_separator: DecimalSeparator | None = None
    ignored_columns: tuple[str, ...] = ()


class InvoiceSheet:
    """A table with a valid header. Each row below the header has at least one cell for each title."""

    def __init__(
        self, table: Table, header: Header, options: ReadOptions, ignored_sheet_names: list[str]
    ) -> None:
        self.ignored_sheet_names = ignored_sheet_names
        self.table, self.header, self.rows = table, header, table.rows
        self.data_row_indexes = range(header.row_index + 1, len(table.rows))
        self.overlong_row_indexes = self._find_overlong_rows() if table.delimiter else set()
        """CSV rows in which an unquoted delimiter has probably shifted the cells."""
        for row in self.rows:
            row += [""] * (len(header.titles) - len(row))
        self._fill_merged_cells()
        numbers = NumberParser(options.decimal_separator, self._iter_number_cells, table.delimiter == ",")
        self.parsers = {
            column: build_cell_parser(column, numbers, options.date_order) for column in header.indexes
        }

    def get_cell(self, row_index: int, column: Column) -> Cell:
        column_index = self.header.indexes.get(column)
        return "" if column_index is None else self.rows[row_index][column_index]

    def parse_cell(self, row_index: int, column: Column) -> Value | InvalidValue:
        column_index = self.header.indexes.get(column)
        return None if column_index is None else self.parsers[column](self.rows[row_index][column_index])

    def _find_overlong_rows(self) -> set[int]:
        title_count, titled_width = len(self.header.titles), self.header.titled_width
        return {
            index
            for index in self.data_row_indexes
            if len(row := self.rows[index]) > titled_width
            and not all(map(is_blank, row if len(row) > title_count else row[titled_width:]))
        }

    def _fill_merged_cells(self) -> None:
        # Repeating a merged quantity or discount would multiply it.
        column_indexes = {
            index
            for column, index in self.header.indexes.items()
            if column.value_type is not Decimal or column.is_tax_rate or column.name == "exchange_rate"
        }
        for row_indexes, column_index in self.table.merged_ranges:
            if column_index in column_indexes and row_indexes.start in self.data_row_indexes:
                for row_index in row_indexes:
                    self.rows[row_index][column_index] = self.rows[row_indexes.start][column_index]

    def _iter_number_cells(self) -> Iterator[Cell]:
        for column, column_index in self.header.indexes.items():
            if column.value_type is Decimal:
                yield from (self.rows[row_index][column_index] for row_index in self.data_row_indexes)


def open_invoice_sheet(content: bytes, options: ReadOptions) -> InvoiceSheet:
    """Read `content` as xlsx or CSV, whichever it is. Exactly one table must have a complete header."""
    if len(content) > MAX_FILE_BYTES:
        raise SpreadsheetError(f"The file is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if not content.strip():
        raise SpreadsheetError("The file is empty.")
    tables = iter_worksheets(content, options.sheet_name) if is_workbook(content) else [read_csv(content)]
    selected: tuple[Table, int] | None = None
    incomplete_names = []
    has_complete_header = False
    for table in tables:
        if (row_index := find_header_row(table)) is None:
            continue
        if not has_required_columns(table.rows[row_index]):
            incomplete_names.append(table.sheet_name)
            # Its header gives the error message, unless another sheet has a complete one.
            selected = selected or (table, row_index)
        elif selected and has_complete_header:
            raise SpreadsheetError(
                f"The sheets {selected[0].sheet_name!r} and {table.sheet_name!r} both have invoice "
                "columns. Select one with --sheet."
            )
        else:
            selected, has_complete_header = (table, row_index), True
    if selected is None:
        raise SpreadsheetError(
            f"No header is in the first {MAX_HEADER_ROW} rows. It needs the columns "
            f"{', '.join(REQUIRED_COLUMN_NAMES)}. `fiscalflow template` writes an example."
        )
    table, row_index = selected
    return InvoiceSheet(
        table, parse_header(table, row_index, options.ignored_columns), options, incomplete_names
    )
