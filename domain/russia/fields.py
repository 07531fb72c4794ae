"""Field types of a sale request. Each validates and normalizes one value.

A sale has the same fields at the edge agent and in the cloud. An unknown field, content that a register would
refuse, and a field that the shop's driver cannot send each get a 422 that names the field.

A number is a JSON number, or a string with a decimal point. Money is in roubles, with at most 2 decimals, up
to 99,999,999.99. A *tag* is a field of the tax service's receipt format (FFD), and an *INN* is a taxpayer
number.
"""

import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)
from pydantic_core import PydanticCustomError
from stdnum.ru import inn

from domain.russia.codes import AgentType, SaleType, Vat
from domain.russia.marking import find_code_error, normalize_code
from domain.russia.text import has_printable_prefix, make_printable

KOPECK = Decimal("0.01")
MAX_MONEY = Decimal("99999999.99")
MAX_QUANTITY = Decimal("99999999")
MAX_TEXT_LENGTH = 1000
MAX_CONTACT_LENGTH = 64
MAX_ORDER_NUMBER_LENGTH = 32

_ZERO = Decimal(0)
_QUANTITY_STEP = Decimal("0.000001")
_NUMBER_PATTERN = re.compile(r"\s*+-?[0-9]{1,30}(?:\.[0-9]{1,30})?\s*+")
_CANONICAL_MONEY_PATTERN = re.compile(r"[0-9]{1,8}\.[0-9]{2}")
_EMAIL_PATTERN = re.compile(r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w-]+(\.[\w-]+)+", re.ASCII)
_PHONE_PATTERN = re.compile(r"\+[0-9]{7,18}")
_RUSSIAN_PHONE_PATTERN = re.compile(r"[78][0-9]{10}")
_PHONE_PUNCTUATION = re.compile(r"[\s()‑–-]")
_VAT_RATES: dict[object, Vat] = {vat.value: vat for vat in Vat} | {int(v): v for v in Vat if v.isdigit()}
_AGENT_TYPES: dict[object, AgentType] = {
    key: agent for agent in AgentType for key in (agent.value, agent.code)
}
_PAYMENT_OBJECTS = frozenset((*range(1, 28), *range(30, 34)))
_DATE_PATTERN = re.compile(r"20[0-9]{2}-[0-9]{2}-[0-9]{2}")
_FRACTION_PATTERN = re.compile(r"([1-9][0-9]{0,5})/([1-9][0-9]{0,5})")
_DIGITS_PATTERN = re.compile(r"[0-9]{1,18}")
_MAX_FISCAL_SIGN = 2**32 - 1


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


def build_validation_error(error_type: str, message: str) -> PydanticCustomError:
    return PydanticCustomError(error_type, message)


def build_nested_error(error_type: str, message: str, *path: str | int) -> ValidationError:
    """Return an error for the field at `path`, relative to the value that the caller validates."""
    error = build_validation_error(error_type, message)
    return ValidationError.from_exception_data("Sale", [{"type": error, "loc": path, "input": None}])


def _parse_number(step: Decimal, max_value: Decimal, value: Any) -> Decimal:
    if not (_NUMBER_PATTERN.fullmatch(value) if type(value) is str else type(value) in (Decimal, int)):
        raise build_validation_error(
            "decimal_parsing", "Give a number such as 1250.50, with a point and no spaces."
        )
    number = Decimal(value)
    if not number.is_finite():
        raise build_validation_error("finite_number", "Give a finite number.")
    if number < _ZERO:
        raise build_validation_error(
            "negative",
            "A receipt cannot hold a negative number. "
            "Give a reduction as a positive discount, and send returned goods as a refund.",
        )
    if number > max_value:
        raise build_validation_error(
            "less_than_equal", f"The value exceeds the register's maximum of {max_value}."
        )
    quantized = number.quantize(step)
    if quantized != number:
        raise build_validation_error("decimal_max_places", f"Give at most {-step.adjusted()} decimal places.")
    return quantized.copy_abs()


def _parse_money(value: object) -> Decimal:
    # This shortcut and that for a whole quantity save about a quarter of the time to validate a line.
    if type(value) is str and _CANONICAL_MONEY_PATTERN.fullmatch(value):
        return Decimal(value)
    return _parse_number(KOPECK, MAX_MONEY, value)


def _parse_quantity(value: object) -> Decimal:
    if type(value) is int and 0 < value <= MAX_QUANTITY:
        return Decimal(value)
    quantity = _parse_number(_QUANTITY_STEP, MAX_QUANTITY, value)
    if not quantity:
        raise build_validation_error("greater_than", "A quantity must be above zero.")
    return quantity.normalize() + _ZERO  # 2.50 is 2.5, and 1E+1 is 10.


def _parse_vat_rate(value: object) -> Vat:
    if type(value) in (str, int, Decimal) and (rate := _VAT_RATES.get(value)):
        return rate
    raise build_validation_error(
        "vat_rate", f"The VAT rate must be one of {', '.join(Vat)}. 'none' is no VAT, 0 is 0%."
    )


def _reject_bare_correction(value: object) -> object:
    if value == "correction":
        raise build_validation_error(
            "enum", "Give sale_correction or refund_correction, with the basis in the field correction."
        )
    return value


def _reject_mark_code(value: object) -> None:
    if value is not None:
        raise build_validation_error("unsupported", "Give the code of marked goods in marking.code.")


def _validate_payment_object(code: int) -> int:
    if code not in _PAYMENT_OBJECTS:
        raise build_validation_error(
            "payment_object", "Give a code of tag 1212: 1 to 27, or 30 to 33. Goods are 1."
        )
    return code


def _validate_name(text: str) -> str:
    if not has_printable_prefix(text):
        raise build_validation_error(
            "unprintable", "The register can print none of these characters. Use Russian or Latin letters."
        )
    return text


def _validate_identifier(text: str) -> str:
    if not text.isprintable() or text.isspace():
        raise build_validation_error("unprintable", "Use visible characters on one line.")
    return text


def _parse_personal_inn(text: str) -> str:
    number = inn.compact(text)
    if len(number) != 12 or not inn.is_valid(number):
        raise build_validation_error(
            "inn", "A person's INN has 12 digits, of which the last two must be valid check digits."
        )
    return number


def parse_inn(text: str) -> str:
    number = inn.compact(text)
    if not inn.is_valid(number):
        raise build_validation_error("inn", "An INN has 10 or 12 digits, and must end in valid check digits.")
    return number


def _parse_agent_type(value: object) -> AgentType:
    if isinstance(value, str | int) and value is not True and (agent_type := _AGENT_TYPES.get(value)):
        return agent_type
    raise build_validation_error("enum", f"Give one of {', '.join(AgentType)}, or its value of tag 1222.")


def _validate_date_format(value: object) -> object:
    # Pydantic would also read a number as Unix time.
    if type(value) is date or (isinstance(value, str) and _DATE_PATTERN.fullmatch(value)):
        return value
    raise build_validation_error("date_parsing", "Give a date such as 2027-01-02.")


def _parse_order_number(value: object) -> str:
    text = str(value).strip() if type(value) in (str, int) else ""
    if not text or make_printable(text, MAX_ORDER_NUMBER_LENGTH) != text:
        raise build_validation_error(
            "base_number", f"Give up to {MAX_ORDER_NUMBER_LENGTH} Russian or ASCII characters on one line."
        )
    return text


def _parse_integer(value: object) -> int | None:
    text = str(value).strip() if type(value) in (str, int) else ""
    return int(text) if _DIGITS_PATTERN.fullmatch(text) else None


def _parse_fiscal_sign(value: object) -> str:
    sign = _parse_integer(value)
    if sign is None or sign > _MAX_FISCAL_SIGN:
        raise build_validation_error("fiscal_sign", f"A fiscal sign is an integer up to {_MAX_FISCAL_SIGN}.")
    return str(sign)


def _parse_permission_timestamp(value: object) -> int:
    if timestamp := _parse_integer(value):
        return timestamp
    raise build_validation_error("int_parsing", "Give reqTimestamp unchanged, such as 1798880400000.")


def _parse_marking_code(text: str) -> str:
    code = normalize_code(text)
    if message := find_code_error(code):
        raise build_validation_error("marking_code", message)
    return code


def _validate_fraction(text: str) -> str:
    match = _FRACTION_PATTERN.fullmatch(text)
    if not match or int(match[1]) >= int(match[2]):
        raise build_validation_error(
            "fraction", "Give a fraction below 1, such as 1/2. Omit it for a whole pack."
        )
    return text


def _parse_receipt_id(text: str) -> str:
    try:
        return str(UUID(text))
    except ValueError:
        raise build_validation_error("uuid_parsing", "Give the receipt_id of the receipt, a UUID.") from None


def _parse_phone(text: str) -> str:
    phone = normalize_contact(text)
    if not _PHONE_PATTERN.fullmatch(phone):
        raise build_validation_error("phone", "Give a phone number such as +79001234567.")
    return phone


def normalize_contact(text: str) -> str:
    """Normalize an email or phone number.

    Stored digests include the result, so it must never change for a contact that was accepted.
    """
    if "@" in text:
        return text.strip()
    phone = _PHONE_PUNCTUATION.sub("", text)
    return "+7" + phone[1:] if _RUSSIAN_PHONE_PATTERN.fullmatch(phone) else phone


def _parse_contact(text: str) -> str:
    contact = normalize_contact(text)
    if (len(contact) <= MAX_CONTACT_LENGTH and _EMAIL_PATTERN.fullmatch(contact)) or _PHONE_PATTERN.fullmatch(
        contact
    ):
        return contact
    raise build_validation_error(
        "contact",
        "Give a phone number such as +79001234567, "
        f"or an email of up to {MAX_CONTACT_LENGTH} Latin characters.",
    )


def _convert_blank_to_none(value: object) -> object:
    return None if isinstance(value, str) and not value.strip() else value


_STRING_SERIALIZER = PlainSerializer(str, when_used="json")
_NUMERIC_SCHEMA = WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string"}]})
_Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]

Money = Annotated[Decimal, PlainValidator(_parse_money), _STRING_SERIALIZER, _NUMERIC_SCHEMA]
Quantity = Annotated[Decimal, PlainValidator(_parse_quantity), _STRING_SERIALIZER, _NUMERIC_SCHEMA]
VatRate = Annotated[
    Vat, PlainValidator(_parse_vat_rate), _STRING_SERIALIZER, WithJsonSchema({"enum": list(_VAT_RATES)})
]
SupportedType = Annotated[SaleType, BeforeValidator(_reject_bare_correction)]
NoMarkCode = Annotated[None, BeforeValidator(_reject_mark_code)]
PaymentObject = Annotated[int, Field(strict=True), AfterValidator(_validate_payment_object)]
PosId = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_validate_identifier)]
Name = Annotated[_Text, AfterValidator(_validate_name)]
PersonalInn = Annotated[_Text, AfterValidator(_parse_personal_inn)]
Contact = Annotated[_Text, AfterValidator(_parse_contact)]
Inn = Annotated[_Text, AfterValidator(parse_inn)]
Phone = Annotated[_Text, AfterValidator(_parse_phone)]
ReceiptId = Annotated[_Text, AfterValidator(_parse_receipt_id)]
AgentRole = Annotated[
    AgentType,
    PlainValidator(_parse_agent_type),
    _STRING_SERIALIZER,
    WithJsonSchema({"enum": list(_AGENT_TYPES)}),
]
IsoDate = Annotated[date, BeforeValidator(_validate_date_format)]
OrderNumber = Annotated[str, BeforeValidator(_parse_order_number)]
FiscalSign = Annotated[str, BeforeValidator(_parse_fiscal_sign)]
MarkingCode = Annotated[_Text, AfterValidator(_parse_marking_code)]
PackFraction = Annotated[_Text, AfterValidator(_validate_fraction)]
# The pattern excludes & and =, which delimit the values in tag 1265.
PermissionToken = Annotated[str, Field(pattern=r"^[0-9A-Za-z._-]{1,64}$")]
PermissionTimestamp = Annotated[int, BeforeValidator(_parse_permission_timestamp)]
BlankAsNone = BeforeValidator(_convert_blank_to_none)
