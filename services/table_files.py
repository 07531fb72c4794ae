"""Writes tables as CSV or xlsx files, in constant memory."""

__lazy_modules__ = ["xlsxwriter"]

import pickle
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import xlsxwriter  # type: ignore[import-untyped]
from msgspec import Struct

from projections.csv_text import CSV_ENCODING, format_csv

MAX_ROWS_PER_SHEET = 1_048_575
"""Excel's limit, less the header. Later rows continue on another sheet."""

FileFormat = Literal["csv", "xlsx"]
MEDIA_TYPES = {
    "csv": "text/csv; charset=utf-8",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}

Row = Sequence[object]

_DEFAULT_COLUMN_WIDTH = 16
_COLUMN_WIDTHS = {"box": 5, "name": 44, "code": 24, "buyer_name": 36, "uuid": 38, "id": 38}


class SpooledTable(Struct, frozen=True):
    """Rows in a file of a private temporary directory, so that a worker process can convert them."""

    path: Path
    title: str
    columns: Sequence[str]

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def clear_rows(self) -> None:
        self.path.write_bytes(b"")

    def append_rows(self, rows: Sequence[Row]) -> None:
        with self.path.open("ab") as file:
            pickle.dump(rows, file)

    def iter_batches(self) -> Iterator[Sequence[Row]]:
        with self.path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def write_table(table: SpooledTable, output: Path, file_format: FileFormat, decimal_comma: bool) -> None:
    if file_format == "xlsx":
        _write_workbook(table, output)
        return
    with output.open("w", encoding=CSV_ENCODING, newline="") as file:
        for rows in chain([[table.columns]], table.iter_batches()):
            file.write(format_csv(rows, decimal_comma=decimal_comma))


def _write_workbook(table: SpooledTable, output: Path) -> None:
    rows = chain.from_iterable(table.iter_batches())
    options = {"constant_memory": True, "tmpdir": table.path.parent, "use_zip64": True}
    with xlsxwriter.Workbook(output, options) as workbook:
        next_rows = list(islice(rows, 1))
        while next_rows or not workbook.worksheets():
            _write_sheet(workbook, table, islice(chain(next_rows, rows), MAX_ROWS_PER_SHEET))
            next_rows = list(islice(rows, 1))


def _write_sheet(workbook: xlsxwriter.Workbook, table: SpooledTable, rows: Iterator[Row]) -> None:
    sheet_number = len(workbook.worksheets()) + 1
    sheet = workbook.add_worksheet(table.title if sheet_number == 1 else f"{table.title} {sheet_number}")
    amount_format = workbook.add_format({"num_format": "#,##0.00######"})
    date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
    for index, column in enumerate(table.columns):
        sheet.set_column(
            index, index, _COLUMN_WIDTHS.get(column, max(_DEFAULT_COLUMN_WIDTH, len(column) + 3))
        )
    sheet.write_row(0, 0, table.columns, workbook.add_format({"bold": True, "bottom": 1}))
    sheet.freeze_panes(1, 0)
    row_index = 0
    for row_index, row in enumerate(rows, 1):
        for index, value in enumerate(row):
            # Never `sheet.write`, which would turn users' text into formulas and links.
            if isinstance(value, Decimal):
                sheet.write_number(row_index, index, value, amount_format)
            elif isinstance(value, str):
                sheet.write_string(row_index, index, value)
            elif isinstance(value, date):
                sheet.write_datetime(row_index, index, value, date_format)
            elif value is not None:
                sheet.write_number(row_index, index, value)
    sheet.autofilter(0, 0, row_index, len(table.columns) - 1)
