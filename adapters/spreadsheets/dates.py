"""Parses dates and times as people type them. The order of day and month is never guessed.

- Date cells, `2027-01-31`, `31/01/2027`, `1/31/2027` and `31 Jan 2027` are accepted, with or without a time.
  A date without a time means 00:00:00 in Riyadh.
- `03/04/2027` and `31/01/27` need `--date-order`.
- Hijri dates and serial numbers such as `46390` are refused.
"""

import re
from datetime import MAXYEAR, date, datetime, time, timedelta
from typing import Literal

from adapters.spreadsheets.numbers import convert_to_ascii
from adapters.spreadsheets.table import Cell, CellValueError, format_cell

type DateOrder = Literal["dmy", "mdy"]

_ENGLISH_MONTHS = "january february march april may june july august september october november december"
_ARABIC_MONTHS = "يناير فبراير مارس أبريل مايو يونيو يوليو أغسطس سبتمبر أكتوبر نوفمبر ديسمبر"
# `calendar.month_name` depends on the locale.
_MONTH_NUMBERS = {"sept": 9} | {
    name: number
    for number, (english, arabic) in enumerate(
        zip(_ENGLISH_MONTHS.split(), _ARABIC_MONTHS.split(), strict=True), 1
    )
    for name in (english, english[:3], arabic, arabic.replace("أ", "ا"))
}
_HIJRI_YEARS = range(1300, 1600)
_MAX_DATE_LENGTH = 60

_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r" ?(?P<period>[ap]\.?m\.?|ص|م)? ?(?P<offset>z|[+-]\d\d(?::?\d\d)?)?"
)
_TIME_PATTERN = re.compile(_TIME)
_TIME_SUFFIX = re.compile(rf"(?:t|,? +){_TIME}$")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(20\d\d)(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)")
_MONTH_NAME_PATTERNS = (
    re.compile(r"(?P<day>\d\d?)(?:st|nd|rd|th)?[-/. ]+(?P<month>[^\W\d]+)[-/., ]+(?P<year>\d{4}|\d\d)"),
    re.compile(r"(?P<month>[^\W\d]+)[-/. ]+(?P<day>\d\d?)(?:st|nd|rd|th)?[-/, ]+(?P<year>\d{4})"),
)
_SERIAL_NUMBER = re.compile(r"\d{5}([.,]\d+)?")


def parse_datetime(cell: Cell, date_order: DateOrder | None) -> str:
    """Return `cell` in ISO 8601, with a time only if it has one other than midnight without an offset."""
    if isinstance(cell, datetime):
        # A cell stores a fraction of a day, so 10:00:00 can be read as 09:59:59.999.
        rounded = cell + timedelta(milliseconds=500) if cell.year < MAXYEAR else cell
        return rounded.isoformat(timespec="seconds").removesuffix("T00:00:00")
    text = convert_to_ascii(format_cell(cell)[:_MAX_DATE_LENGTH]).lower()
    if match := _TIME_SUFFIX.search(text):
        day = _parse_date(text[: match.start()], date_order)
        return f"{day}T{_format_time(match)}".removesuffix("T00:00:00")
    return str(_parse_date(text, date_order))


def parse_time(cell: Cell) -> str:
    if isinstance(cell, time):
        return (datetime.combine(date.min, cell) + timedelta(milliseconds=500)).strftime("%H:%M:%S")
    if match := _TIME_PATTERN.fullmatch(convert_to_ascii(format_cell(cell)).lower()):
        return _format_time(match)
    raise CellValueError("is not a time, such as 14:30")


def _format_time(match: re.Match[str]) -> str:
    hour, minute, second = int(match["hour"]), int(match["minute"]), int(match["second"] or 0)
    period = match["period"]
    if hour > (12 if period else 23) or minute > 59 or second > 59:
        raise CellValueError("has an invalid time")
    if period:
        hour = hour % 12 + (12 if period[0] in "pم" else 0)
    return f"{hour:02}:{minute:02}:{second:02}{(match['offset'] or '').upper()}"


def _parse_date(text: str, date_order: DateOrder | None) -> date:
    if match := _YEAR_FIRST.fullmatch(text):
        return _build_date(*(int(part) for part in match.groups() if part))
    if match := _YEAR_LAST.fullmatch(text):
        return _resolve_date_order(int(match[1]), int(match[2]), int(match[3]), date_order)
    for pattern in _MONTH_NAME_PATTERNS:
        if (match := pattern.fullmatch(text)) and match["month"] in _MONTH_NUMBERS:
            return _build_date(int(match["year"]), _MONTH_NUMBERS[match["month"]], int(match["day"]))
    if _SERIAL_NUMBER.fullmatch(text):
        # Its date depends on the workbook's epoch, which is 1900 or 1904.
        raise CellValueError("is a serial number. Format the cell as a date")
    raise CellValueError("is not a date, such as 2027-01-31")


def _resolve_date_order(first: int, second: int, year: int, date_order: DateOrder | None) -> date:
    if date_order is None and year not in _HIJRI_YEARS:
        if year < 100:
            raise CellValueError("has a two-digit year. Write it as YYYY-MM-DD, or give --date-order")
        if first != second and 1 <= min(first, second) <= max(first, second) <= 12:
            raise CellValueError(
                f"can be {_build_date(year, second, first)} or {_build_date(year, first, second)}. "
                "Write it as YYYY-MM-DD, or give --date-order dmy or mdy"
            )
    is_day_first = date_order == "dmy" if date_order else first > 12
    return _build_date(year, second, first) if is_day_first else _build_date(year, first, second)


def _build_date(year: int, month: int, day: int) -> date:
    if year in _HIJRI_YEARS:
        raise CellValueError("is a Hijri date. Give the Gregorian date")
    try:
        return date(year + 2000 if year < 100 else year, month, day)
    except ValueError:
        raise CellValueError(f"is not a date: there is no day {day} of month {month}") from None
