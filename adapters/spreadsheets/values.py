"""Converts a cell to the JSON value of its column's field.

- An identifier is text, or a whole number as its format shows it: 7 formatted as `"INV-"0000` is `INV-0007`.
  One that Excel has converted, such as `3.99999E+14` or a date, is refused.
- A flag is `true`, `yes`, `1`, `نعم` or an opposite of those.
- A code may be in any letter case, and `credit note` means `381`.
- A formula gives its stored result. An error such as `#N/A`, or a formula that was never calculated, is
  refused.
"""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial

from adapters.spreadsheets.columns import Column
from adapters.spreadsheets.dates import DateOrder, parse_datetime, parse_time
from adapters.spreadsheets.numbers import NumberParser, convert_to_ascii
from adapters.spreadsheets.table import UNCALCULATED_FORMULA, Cell, CellValueError, format_cell
from domain.zatca.fields import normalize_invoice_number

_CACHE_SIZE = 4096
_MAX_QUOTED_LENGTH = 60
_ERROR_VALUE = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!|NAME\?|#{2,})")
_LOST_TEXT = re.compile(r"\?{3}[? ]*")
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")
_ZERO_FRACTION = re.compile(r"(\d+)\.0")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,. ])\d{3}(\1\d{3})*")

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "1", "نعم"), True) | dict.fromkeys(
    ("false", "no", "n", "0", "لا"), False
)
_INVOICE_TYPE_NAMES = {
    "388": ("invoice", "tax invoice", "فاتورة", "فاتورة ضريبية"),
    "381": ("credit note", "إشعار دائن", "اشعار دائن"),
    "383": ("debit note", "إشعار مدين", "اشعار مدين"),
    "386": ("prepayment", "prepayment invoice", "دفعة مقدمة"),
}
_FREE_TEXT_FIELDS = ("name", "note", "reason", "street", "district", "city")
_DIGIT_FIELDS = (
    "tax_number",
    "building_number",
    "additional_number",
    "postal_code",
    "value",
    "payment_means",
)


@dataclass(frozen=True)
class InvalidValue:
    message: str


type Value = str | bool | None
type CellParser = Callable[[Cell], Value | InvalidValue]


def build_cell_parser(column: Column, numbers: NumberParser, date_order: DateOrder | None) -> CellParser:
    """Return a function that converts a cell of `column`. It returns None for a blank cell."""
    parse_value = _select_parser(column, numbers, date_order)

    # Most columns repeat few values. `typed` distinguishes TRUE from 1.
    @lru_cache(maxsize=_CACHE_SIZE, typed=True)
    def parse_cell(cell: Cell) -> Value | InvalidValue:
        try:
            if isinstance(cell, str):
                if not (cell := cell.strip()):
                    return None
                if cell[0] in "#?":
                    _reject_placeholder(cell)
            return parse_value(cell)
        except CellValueError as error:
            return InvalidValue(f"{format_quoted_cell(cell)} {error}.")

    return parse_cell


def format_quoted_cell(cell: Cell) -> str:
    text = format_cell(cell)
    return f"'{text[:_MAX_QUOTED_LENGTH]}{'…' * (len(text) > _MAX_QUOTED_LENGTH)}'"


def _select_parser(
    column: Column, numbers: NumberParser, date_order: DateOrder | None
) -> Callable[[Cell], Value]:
    if column.value_type is Decimal:
        return numbers.parse_tax_rate if column.is_tax_rate else numbers.parse_number
    if column.value_type in (date, datetime):
        return partial(parse_datetime, date_order=date_order)
    if column.value_type is time:
        return parse_time
    if column.value_type is bool:
        return _parse_boolean
    if column.choices:
        return _build_choice_parser(column)
    if column.name == "invoice_number":
        return lambda cell: str(normalize_invoice_number(_parse_identifier(cell))) or None
    if column.path[-1].endswith(_FREE_TEXT_FIELDS):
        return _parse_text
    return _parse_digits if column.path[-1].endswith(_DIGIT_FIELDS) else _parse_identifier


def _reject_placeholder(text: str) -> None:
    if text == UNCALCULATED_FORMULA:
        raise CellValueError("stands for a formula with no stored result. Open the file in Excel and save it")
    if _ERROR_VALUE.fullmatch(text):
        raise CellValueError("is a spreadsheet error")
    if _LOST_TEXT.fullmatch(text):
        raise CellValueError("is text that was lost in saving. Save the original as 'CSV UTF-8' or as xlsx")


def _parse_text(cell: Cell) -> str:
    """Return the same text whichever program saved the file, so that sending it again is no conflict."""
    return unicodedata.normalize("NFC", format_cell(cell)).replace("\r\n", "\n").replace("\xa0", " ")


def _parse_identifier(cell: Cell) -> str:
    if isinstance(cell, date | time | timedelta):
        raise CellValueError("was converted to a date. Format the column as text, and enter it again")
    text = _parse_text(cell)
    if _SCIENTIFIC_NOTATION.fullmatch(text) or (isinstance(cell, float) and not cell.is_integer()):
        raise CellValueError(
            "is a number that may have lost digits. Format the column as text, and enter it again"
        )
    return match[1] if (match := _ZERO_FRACTION.fullmatch(text)) else text


def _parse_digits(cell: Cell) -> str:
    text = convert_to_ascii(_parse_identifier(cell))
    return text.replace(match[1], "") if (match := _GROUPED_DIGITS.fullmatch(text)) else text


def _parse_boolean(cell: Cell) -> bool:
    value = _BOOLEANS.get(_normalize_choice(cell))
    if value is None:
        raise CellValueError("is not true or false")
    return value


def _build_choice_parser(column: Column) -> Callable[[Cell], str]:
    choices = {
        _normalize_choice(name): choice
        for choice in column.choices
        for name in (choice, *_INVOICE_TYPE_NAMES.get(choice, ()))
    }

    def parse_choice(cell: Cell) -> str:
        if choice := choices.get(_normalize_choice(cell)):
            return choice
        raise CellValueError(f"is not one of {', '.join(column.choices)}")

    return parse_choice


def _normalize_choice(cell: Cell) -> str:
    return re.sub(r"[\s_]|\.0$", "", convert_to_ascii(format_cell(cell))).casefold()
