"""Reads one column of identifiers from a CSV or xlsx file."""

import re

from adapters.spreadsheets.csv_format import read_csv
from adapters.spreadsheets.header import MAX_HEADER_ROW
from adapters.spreadsheets.table import MAX_FILE_BYTES, SpreadsheetError, format_cell
from adapters.spreadsheets.xlsx_reader import is_workbook, iter_worksheets

_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")


def read_identifiers(content: bytes, title: str) -> list[str]:
    """Return the values below the cell `title` in every sheet that has it. Blank cells are skipped."""
    if len(content) > MAX_FILE_BYTES:
        raise SpreadsheetError(f"The file is larger than {MAX_FILE_BYTES >> 20} MiB.")
    values: list[str] = []
    has_column = False
    for table in iter_worksheets(content) if is_workbook(content) else [read_csv(content)]:
        for header_index, header in enumerate(table.rows[:MAX_HEADER_ROW]):
            titles = [_normalize_title(format_cell(cell)) for cell in header]
            if _normalize_title(title) in titles:
                has_column, index = True, titles.index(_normalize_title(title))
                rows = table.rows[header_index + 1 :]
                values += (format_cell(row[index]).strip() for row in rows if index < len(row))
                break
    if not has_column:
        raise SpreadsheetError(f"No column has the title {title!r}. Name the column with --column.")
    if rounded := next(filter(_ROUNDED_NUMBER.fullmatch, values), None):
        raise SpreadsheetError(f"A spreadsheet program has rounded {rounded}. Export the column as text.")
    return list(filter(None, values))


def _normalize_title(title: str) -> str:
    return " ".join(title.replace("_", " ").casefold().split())
