"""Parses numbers as people type them, in either decimal convention.

- `1,350.00`, `1.350,00`, `1 350,00`, `١٬٣٥٠٫٠٠`, `SAR 1,350.00` and `(0.05)` are accepted.
- `1,350` is refused, unless the file's other numbers or `--decimal-separator` show whether it has decimals.
  In a comma-delimited file, `1.350` has decimals unless another number has a decimal comma.
- A tax rate may be `15`, `15%` or `0.15`. An amount may not be a percentage.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cached_property
from typing import Literal

from adapters.spreadsheets.table import Cell, CellValueError, FormattedNumber, format_cell

type DecimalSeparator = Literal[".", ","]

RIYAL_SYMBOL = re.compile(r"SAR|SR|ر\.? ?س\.?|ريال(?: سعودي)?|[\ufdfc\u20c1]", re.IGNORECASE)

_MAX_NUMBER_LENGTH = 100
_ASCII_EQUIVALENTS: dict[int, str | None] = {
    **{zero + digit: str(digit) for zero in (0x660, 0x6F0) for digit in range(10)},
    **dict.fromkeys([0x61C, 0x200B, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A), 0xFEFF]),
    **{ord(source): target for source, target in ("٪%", "،,", "−-", "–-", "’'", "٬'")},
}
_ARABIC_DECIMAL_SEPARATOR = "٫"
_PLAIN_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]{1,2})?")
_SIGNED_NUMBER = re.compile(r"\((?P<parenthesized>.*)\)|(?P<suffixed>.*)-|(?P<sign>[+-]?) ?(?P<prefixed>.*)")


def _compile_number_pattern(decimal_separator: str, group_separators: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{group_separators}])\d{{3}}(?:(?P=group)\d{{3}})*"
    fraction = rf"(?:[{decimal_separator}{_ARABIC_DECIMAL_SEPARATOR}](?P<fraction>\d*))?"
    return re.compile(
        rf"(?=\D?\d)(?P<integer>{grouped}|\d*){fraction}(?P<exponent>[eE][+-]?\d\d?)?", re.ASCII
    )


_PATTERNS = {".": _compile_number_pattern(".", ", '"), ",": _compile_number_pattern(",", ". '")}


def convert_to_ascii(text: str) -> str:
    """Convert Arabic and full-width digits and signs to ASCII, and drop direction marks."""
    if not text.isascii():
        # NFKC on the whole text would also turn 10² into 102.
        text = "".join(
            unicodedata.normalize("NFKC", character)
            if character.isspace() or "！" <= character <= "～"
            else character
            for character in text
        ).translate(_ASCII_EQUIVALENTS)
    return text.strip()


class NumberParser:
    """Parses the numbers of one file. The file's other numbers decide whether 1,350 has decimals."""

    def __init__(
        self,
        decimal_separator: DecimalSeparator | None,
        list_number_cells: Callable[[], Iterable[Cell]],
        is_comma_delimited: bool,
    ) -> None:
        self._decimal_separator = decimal_separator
        self._list_number_cells = list_number_cells
        self._is_comma_delimited = is_comma_delimited

    def parse_number(self, cell: Cell) -> str | None:
        """Return the number in canonical decimal notation, or None for the dash of an accounting format."""
        if isinstance(cell, FormattedNumber) and not cell.text.endswith("%"):
            cell = cell.value
        if type(cell) in (float, int):
            return _format_decimal(format_cell(cell))
        text = format_cell(cell)
        if self._decimal_separator != "," and _PLAIN_NUMBER.fullmatch(text):
            return _format_decimal(text)
        if (text := _strip_currency(text)) == "-":
            return None
        if "%" in text:
            raise CellValueError("is a percentage. Give an amount")
        readings = _list_readings(text)
        if not readings:
            raise CellValueError("is not a number")
        if self._decimal_separator:
            if self._decimal_separator not in readings:
                raise CellValueError(f"does not have the decimal separator {self._decimal_separator!r}")
            return readings[self._decimal_separator]
        if len(values := set(readings.values())) == 1:
            return values.pop()
        return readings[self._detect_separator(text, readings)]

    def parse_tax_rate(self, cell: Cell) -> str | None:
        text = convert_to_ascii(format_cell(cell))
        if "%" in text:
            return self.parse_number(text.replace("%", "", 1))
        # A percentage cell that lost its format. No tax rate is below 1%.
        rate = self.parse_number(cell)
        return {"0.15": "15", "0.05": "5"}.get(rate or "", rate)

    def _detect_separator(self, text: str, readings: dict[str, str]) -> str:
        separators = self._separators_in_use
        if self._is_comma_delimited and "." in text:
            # Programs that delimit with commas write decimal points.
            separators = separators | {"."}
        if len(separators) != 1:
            raise CellValueError(
                f"can be {readings['.']} or {readings[',']}. Write it without a thousands separator and with "
                "another number of decimals, or give --decimal-separator"
            )
        return next(iter(separators))

    @cached_property
    def _separators_in_use(self) -> set[str]:
        """The decimal separators of the numbers that have only one reading."""
        texts = {cell for cell in self._list_number_cells() if isinstance(cell, str)}
        all_readings = (_list_readings(_strip_currency(text).strip("% ")) for text in texts)
        return {separator for readings in all_readings if len(readings) == 1 for separator in readings}


def _strip_currency(text: str) -> str:
    text = convert_to_ascii(text)
    match = RIYAL_SYMBOL.search(text)
    if match is None:
        return text
    before, after = text[: match.start()].strip(), text[match.end() :].strip()
    return text if before[-1:].isdigit() and after[:1].isdigit() else before + after


def _list_readings(text: str) -> dict[str, str]:
    """Return the value of `text` under each decimal separator that makes it valid."""
    signed = _SIGNED_NUMBER.fullmatch(text) if len(text) <= _MAX_NUMBER_LENGTH else None
    if signed is None:
        return {}
    sign = "-" if signed["sign"] is None else signed["sign"]
    digits = (signed["parenthesized"] or signed["suffixed"] or signed["prefixed"] or "").strip()
    return {
        separator: _format_decimal(
            f"{sign}0{re.sub(r'\D', '', match['integer'])}.{match['fraction'] or 0}{match['exponent'] or ''}"
        )
        for separator, pattern in _PATTERNS.items()
        if (match := pattern.fullmatch(digits))
    }


def _format_decimal(text: str) -> str:
    """Drop the exponent and insignificant zeros, so that equal numbers have equal text."""
    text = f"{Decimal(text):f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
