"""Formats rows as CSV that a spreadsheet reads without running or converting users' text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

CSV_ENCODING = "utf-8-sig"
"""Without a byte order mark, Excel misreads Arabic and Russian."""

# Also after a separator: a spreadsheet that expects another one would start a cell there.
_CELL_START = r"(^|[,;\t\r\n])"
_FORMULA_START = r"""(?=[\s"]*[=+\-@＝＋－＠])"""
_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(f"{_CELL_START}'{_FORMULA_START}")
# Text that a spreadsheet would convert to a number or a date, such as 007, 1-2 or 1E5.
_AUTO_CONVERTED = re.compile(r"(?![1-9][0-9]{0,10}$)[0-9][0-9 .,:/eE+-]*")


class Verbatim(str):
    """Text that fiscalflow generated, and that needs no escaping."""


def format_csv(rows: Iterable[Sequence[object]], *, decimal_comma: bool = False) -> str:
    """`decimal_comma` also selects semicolons as delimiters, as spreadsheets in such locales expect."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=";" if decimal_comma else ",")
    writer.writerows([_format_cell(value, decimal_comma) for value in row] for row in rows)
    return text.getvalue()


def escape_formulas(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could start a formula."""
    return _FORMULA.sub(r"\1'", text)


def unescape_formulas(text: str) -> str:
    return _ESCAPED_FORMULA.sub(r"\1", text) if "'" in text else text


def _format_cell(value: object, decimal_comma: bool) -> object:
    if isinstance(value, Decimal):
        return f"{value:f}".replace(".", ",") if decimal_comma else f"{value:f}"
    if isinstance(value, str) and not isinstance(value, Verbatim):
        return "'" + value if _AUTO_CONVERTED.fullmatch(value) else escape_formulas(value)
    return value
