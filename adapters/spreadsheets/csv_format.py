"""Reads and writes CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable
from itertools import islice

from adapters.spreadsheets.header import MAX_HEADER_ROW, count_known_columns
from adapters.spreadsheets.table import Cell, Row, SpreadsheetError, Table, check_table_size, format_cell
from projections.csv_text import escape_formulas, unescape_formulas

_DELIMITERS = ",;\t|"
_MAX_SAMPLE_CHARACTERS = 100_000
_NEGATIVE_NUMBER = re.compile("-[0-9.,]+")
# Exports write ="007" to keep leading zeros.
_TEXT_FORMULA = re.compile('="([^"]*)"')


def read_csv(content: bytes) -> Table:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise SpreadsheetError("The file is not UTF-8. Save it as 'CSV UTF-8' or as xlsx.") from None
    delimiter = _detect_delimiter(text)
    has_escapes = "'" in text or '="' in text
    # Without `strict`, an unclosed quote would silently absorb the rows below it.
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows: list[list[Cell]] = []
    column_count = 0
    try:
        for row in reader:
            column_count = max(column_count, len(row))
            check_table_size(len(rows) + 1, column_count)
            rows.append(list(map(_unescape_cell, row) if has_escapes else row))
    except csv.Error as error:
        raise SpreadsheetError(
            f"Row {len(rows) + 1} is not valid CSV: {error}. Check its quotation marks."
        ) from None
    return Table(rows, delimiter=delimiter)


def render_csv(rows: Iterable[Row], delimiter: str = ",") -> bytes:
    """Return UTF-8 with a byte order mark, without which Excel misreads Arabic. No cell is a formula."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that splits one of the first lines into the most column names."""
    lines = list(islice(io.StringIO(text[:_MAX_SAMPLE_CHARACTERS], newline=""), MAX_HEADER_ROW))
    return max(
        _DELIMITERS,
        key=lambda delimiter: max((count_known_columns(line.split(delimiter)) for line in lines), default=0),
    )


def _escape_cell(cell: Cell) -> str:
    text = format_cell(cell)
    return text if _NEGATIVE_NUMBER.fullmatch(text) else escape_formulas(text)


def _unescape_cell(text: str) -> str:
    if text.startswith("=") and (match := _TEXT_FORMULA.fullmatch(text)):
        return match[1]
    return unescape_formulas(text)
