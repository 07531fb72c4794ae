"""The field types of an invoice request. Each rejects values that cannot be rendered or calculated.

A request can fail in two ways. One that does not match the schema, as with an unknown field or a value past a
limit, gets a 422 with the field's path, and nothing is stored. One that breaks a tax rule is stored as
REJECTED with its error codes, and uses no invoice counter value (ICV).

- A number is a JSON number or a string, and `1.005` means exactly that. It has at most 12 digits before the
  point, 29 after it and 30 in all. Discounts, charges, prepayments and rounding have at most 2 decimals.
- An identifier, such as `invoice_number` or `postal_code`, is a string, since a JSON number loses its leading
  zeros. In a buyer's identifiers, Arabic digits count as 0 to 9 and invisible marks are dropped.
- Text loses its outer whitespace. A request's 1,000-character fields keep tabs and line breaks, and all other
  text is one line. Other control characters, lone surrogates, U+FFFE and U+FFFF are refused.
- A date is `YYYY-MM-DD`, in the years 2000 to 2999. A time after it is dropped, or refused if it falls on
  another day in Riyadh.
- For an optional field, `null`, `""` and an object with only such values mean the default.
"""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Context, Decimal, DecimalException, Inexact, InvalidOperation, Overflow
from typing import Annotated, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StringConstraints,
)
from pydantic_core import PydanticCustomError, PydanticUseDefault

RIYADH = timezone(timedelta(hours=3))
ZERO = Decimal(0)
VALID_YEARS = range(2000, 3000)

# Below 10**12, with at most 30 digits and 29 decimals: enough for any float or .NET decimal price.
_NUMBER_CONTEXT = Context(prec=30, Emax=11, Emin=0, traps=[Inexact, InvalidOperation, Overflow])
_FORBIDDEN_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
_LINE_BREAK = re.compile("[\t\n\r\u2028\u2029]")
_INVISIBLE_CHARACTER = re.compile("[\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_ARABIC_DIGITS = {zero + digit: str(digit) for zero in (0x660, 0x6F0) for digit in range(10)}
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_DATETIME_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d(:?\d\d)?)?", re.ASCII
)


class StrictModel(BaseModel):
    # A misspelt field must not change the tax silently.
    model_config = ConfigDict(extra="forbid", frozen=True)


def format_riyadh_time(timestamp: datetime) -> str:
    """Format `timestamp` as Riyadh time without an offset, the only format that ZATCA reads consistently."""
    return timestamp.astimezone(RIYADH).isoformat()[:19]


def is_dated_before(timestamp: datetime, other: datetime) -> bool:
    """Compare two issue times. Midnight may stand for a date without a time, so it matches its whole day."""
    timestamp, other = timestamp.astimezone(RIYADH), other.astimezone(RIYADH)
    return timestamp.date() < other.date() if timestamp.time() == time.min else timestamp < other


def parse_number(value: object) -> Decimal:
    if isinstance(value, (str, float)):
        value = str(value).strip()
    elif isinstance(value, bool) or not isinstance(value, (int, Decimal)):
        raise _build_number_error()
    try:
        number = _NUMBER_CONTEXT.create_decimal(value)
    except Inexact:
        raise PydanticCustomError(
            "decimal_max_digits", "A number may have 12 digits before the point and 30 in all"
        ) from None
    except DecimalException, ValueError:
        raise _build_number_error() from None
    if not number.is_finite():
        raise _build_number_error()
    # Canonical form: 2.00 becomes 2, 3.5E+2 becomes 350 and -0 becomes 0.
    return _NUMBER_CONTEXT.add(_NUMBER_CONTEXT.normalize(number), ZERO)


def _build_number_error() -> PydanticCustomError:
    return PydanticCustomError("decimal_parsing", "Input should be a finite number, such as 1250.50")


def normalize_invoice_number(value: object) -> object:
    """Normalise a string so that visually identical invoice numbers are equal.

    Spreadsheets add invisible direction marks to Arabic cells.
    """
    return (
        unicodedata.normalize("NFC", _INVISIBLE_CHARACTER.sub("", value)).strip()
        if isinstance(value, str)
        else value
    )


def _normalize_digits(value: object) -> object:
    """Convert the Arabic-Indic digits of an Arabic keyboard to 0-9, the only digits that ZATCA accepts."""
    if isinstance(value, str) and not value.isascii():
        return _INVISIBLE_CHARACTER.sub("", value).translate(_ARABIC_DIGITS)
    return value


def _normalize_iban(iban: str) -> str:
    """Convert the printed form, which has groups of four characters, to the electronic form."""
    return re.sub(r"[\s-]", "", iban).upper() or iban


def _validate_xml_text(text: str) -> str:
    return _reject_characters(_FORBIDDEN_CHARACTER, text)


def _validate_single_line(text: str) -> str:
    return _reject_characters(_LINE_BREAK, _validate_xml_text(text))


def _reject_characters(pattern: re.Pattern[str], text: str) -> str:
    if match := pattern.search(text):
        raise PydanticCustomError(
            "string_character",
            "Text must not contain the character U+{code}",
            {"code": f"{ord(match[0]):04X}"},
        )
    return text


def _parse_datetime(value: object) -> datetime:
    if isinstance(value, str) and _DATETIME_PATTERN.fullmatch(text := value.strip().upper()):
        with suppress(ValueError):
            value = datetime.fromisoformat(text)
    if not isinstance(value, datetime):
        raise PydanticCustomError(
            "datetime_parsing", "Input should be a date and time, such as 2027-01-31T14:30:00+03:00"
        )
    _check_year(value)
    timestamp = value.astimezone(RIYADH) if value.tzinfo else value.replace(tzinfo=RIYADH)
    _check_year(timestamp)
    return timestamp.replace(microsecond=0)


def _parse_date(value: object) -> date:
    if isinstance(value, str) and _DATE_PATTERN.fullmatch(text := value.strip()):
        with suppress(ValueError):
            value = date.fromisoformat(text)
    # Many systems have no date type, and send a datetime at midnight.
    elif isinstance(value, str) and _DATETIME_PATTERN.fullmatch(text := value.strip().upper()):
        value = _parse_datetime(text).date()
        if not text.startswith(str(value)):
            raise PydanticCustomError(
                "date_parsing", "This time is on another day in Riyadh: give the date without a time"
            )
    if isinstance(value, datetime) or not isinstance(value, date):
        raise PydanticCustomError("date_parsing", "Input should be a date, such as 2027-01-31")
    _check_year(value)
    return value


def _check_year(value: date) -> None:
    if value.year not in VALID_YEARS:
        raise PydanticCustomError("date_range", "The year should be Gregorian, from 2000 to 2999")


def _use_default_if_blank(value: object) -> object:
    if _is_blank(value):
        raise PydanticUseDefault
    return value


def build_blank_object_validator(model: type[StrictModel]) -> BeforeValidator:
    """Return a validator that uses the default for a blank value, or an object with only blank fields.

    Exports write unused objects that way. A field that `model` does not define is still rejected.
    """
    field_names = model.model_fields.keys()

    def use_default_if_all_blank(value: object) -> object:
        if isinstance(value, dict) and value.keys() <= field_names and all(map(_is_blank, value.values())):
            raise PydanticUseDefault
        return _use_default_if_blank(value)

    return BeforeValidator(use_default_if_all_blank)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _convert_code_to_text(value: object) -> object:
    return str(value) if type(value) is int and 0 <= value < 1000 else value


def _build_text_constraints(max_length: int, *, to_upper: bool = False) -> StringConstraints:
    return StringConstraints(
        strict=True, strip_whitespace=True, to_upper=to_upper, min_length=1, max_length=max_length
    )


# Not `type` aliases: each use would become a named OpenAPI schema.
T = TypeVar("T")

# Exports from other systems write null or "" for a field that they do not use.
BlankAsDefault = Annotated[T, BeforeValidator(_use_default_if_blank)]
# Keeps the serialised form readable by a release that does not define the field.
OmittedIfNone = Annotated[BlankAsDefault[T], Field(exclude_if=lambda value: value is None)]
NumericCode = Annotated[T, BeforeValidator(_convert_code_to_text)]

Number = Annotated[Decimal, BeforeValidator(parse_number)]
RiyadhDateTime = Annotated[datetime, BeforeValidator(_parse_datetime)]
RiyadhDate = Annotated[date, BeforeValidator(_parse_date)]
Flag = BlankAsDefault[StrictBool]
Code = Annotated[str, _build_text_constraints(32), AfterValidator(_validate_single_line)]
UpperCode = Annotated[str, _build_text_constraints(32, to_upper=True), AfterValidator(_validate_single_line)]
Label = Annotated[str, _build_text_constraints(127), AfterValidator(_validate_single_line)]
Identifier = Annotated[Label, BeforeValidator(_normalize_digits)]
Iban = Annotated[Identifier, AfterValidator(_normalize_iban)]
InvoiceNumber = Annotated[Label, BeforeValidator(normalize_invoice_number)]
Name = Annotated[str, _build_text_constraints(1000), AfterValidator(_validate_single_line)]
References = Annotated[str, _build_text_constraints(5000), AfterValidator(_validate_single_line)]
Text = Annotated[str, _build_text_constraints(1000), AfterValidator(_validate_xml_text)]
