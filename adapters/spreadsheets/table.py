"""The cells of one sheet, independent of the file format."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from typing import Literal, NamedTuple

from xlsxwriter.utility import xl_col_to_name  # type: ignore[import-untyped]

MAX_FILE_BYTES = 100 * 1024 * 1024
MAX_ROWS = 500_000
MAX_CELLS = 10_000_000

UNCALCULATED_FORMULA = "#UNCALCULATED!"
"""The value of a formula cell whose result is not stored in the file."""

type FileFormat = Literal["csv", "xlsx"]


class SpreadsheetError(Exception):
    """The file as a whole cannot be read. The message states the cause and the remedy."""


class CellValueError(Exception):
    """A cell's value is invalid or ambiguous. The message is a predicate whose subject is the value."""


class FormattedNumber(NamedTuple):
    """A number whose format changes its meaning, such as 0.1 shown as 10%, or 7 shown as INV-0007."""

    value: float
    number_format: str
    text: str


type Cell = str | float | bool | date | time | timedelta | FormattedNumber
type Row = Sequence[Cell]


class MergedRange(NamedTuple):
    row_indexes: range
    column_index: int


@dataclass(frozen=True)
class Table:
    rows: list[list[Cell]]
    """The first row and column are those of cell A1. An empty cell is an empty string."""
    sheet_name: str = ""
    delimiter: str | None = None
    """None unless the file is CSV."""
    merged_ranges: Sequence[MergedRange] = ()


def check_table_size(row_count: int, column_count: int, sheet_name: str = "") -> None:
    if row_count > MAX_ROWS or row_count * column_count > MAX_CELLS:
        subject = f"Sheet {sheet_name!r}" if sheet_name else "The file"
        extent = f"row {row_count:,}" + ("" if row_count > MAX_ROWS else f" and column {column_count:,}")
        raise SpreadsheetError(
            f"{subject} has cells as far as {extent}. The limits are {MAX_ROWS:,} rows and "
            f"{MAX_CELLS:,} cells. Split the file, or delete stray cells."
        )


def format_column_letters(column_index: int) -> str:
    return str(xl_col_to_name(column_index))


def format_cell(cell: Cell) -> str:
    """Return `cell` as text. Like Excel, use 15 significant digits, which hides binary rounding errors."""
    match cell:
        case str():
            return cell
        case FormattedNumber():
            return cell.text
        case float():
            return f"{cell:.15g}"
        case _:
            return str(cell)


def is_blank(cell: Cell) -> bool:
    return isinstance(cell, str) and not cell.strip()
