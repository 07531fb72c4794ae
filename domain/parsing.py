"""Parses a request body into a validated model, or raises an error that names the field."""

import json
import re
from decimal import Decimal, InvalidOperation

import msgspec
from msgspec import Struct
from pydantic import BaseModel, ValidationError

MAX_FIELDS = 100
MAX_VALUES = 300_000
MAX_CONTAINERS = 50_000
MAX_FIELD_ERRORS = 50
LARGE_REQUEST_LENGTH = 32 * 1024
"""A request of this many characters, about 300 invoice lines, takes about 10 ms to process."""

_JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_MESSAGE_OVERRIDES = {
    "model_type": "Input should be a JSON object",
    "extra_forbidden": "Unknown field. Check its spelling",
}


class FieldError(Struct, frozen=True):
    loc: tuple[str | int, ...]
    msg: str
    type: str


class MalformedRequestError(Exception):
    def __init__(self, *field_errors: FieldError) -> None:
        super().__init__("; ".join(f"{'.'.join(map(str, p.loc))}: {p.msg}" for p in field_errors))
        self.field_errors = field_errors

    @property
    def is_json_error(self) -> bool:
        return any(field_error.type == "json_invalid" for field_error in self.field_errors)


def decode_body(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _build_json_error(f"The body is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


def decode_struct[T](body: str | msgspec.Raw, body_type: type[T]) -> T:
    if isinstance(body, str):  # A Raw is part of a body that has been checked.
        _check_value_counts(body)
    try:
        return msgspec.json.decode(body, type=body_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MalformedRequestError(FieldError(("body",), str(error), "json_invalid")) from None


def parse_request[Model: BaseModel](model: type[Model], text: str) -> Model:
    _check_value_counts(text)
    return validate_request(model, read_json(text))


def _check_value_counts(text: str) -> None:
    """Count values and containers before decoding, as they use far more memory than their text."""
    if len(text) > MAX_CONTAINERS and _find_exceeded_limit(text):
        # Strings may contain the counted characters. Valid JSON within the limits has fewer than this.
        structure = _JSON_STRING.sub("", text, count=2 * (MAX_VALUES + MAX_CONTAINERS))
        if limit := _find_exceeded_limit(structure):
            raise _build_json_error(f"The JSON has more than {limit}.")


def _find_exceeded_limit(text: str) -> str | None:
    if text.count(",") > MAX_VALUES:
        return f"{MAX_VALUES:,} values"
    if text.count("[") + text.count("{") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS:,} arrays and objects"
    return None


def read_json(text: str) -> object:
    """Decode `text`, with fractional numbers as Decimal, so that 1.005 is never rounded as a float."""
    try:
        return _decoder.decode(text)
    except json.JSONDecodeError as error:
        raise _build_json_error(f"Invalid JSON: {error}") from None
    except RecursionError:
        raise _build_json_error("The JSON is nested too deeply.") from None
    except ValueError, InvalidOperation:
        raise _build_json_error("A number has too many digits or too large an exponent.") from None


def validate_request[Model: BaseModel](model: type[Model], value: object) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False, include_context=False)
        field_errors = [
            FieldError(
                ("body", *map(_truncate, detail["loc"])),
                _MESSAGE_OVERRIDES.get(detail["type"], detail["msg"]),
                detail["type"],
            )
            for detail in details[:MAX_FIELD_ERRORS]
        ]
        raise MalformedRequestError(*field_errors) from None


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(pairs) > MAX_FIELDS:
        raise _build_json_error(f"An object has more than {MAX_FIELDS} fields.")
    fields = dict(pairs)
    if len(fields) < len(pairs):
        # Keeping the last duplicate could change an amount silently.
        names = [name for name, _ in pairs]
        duplicate_name = next(name for name in names if names.count(name) > 1)
        raise _build_json_error(f"The field {_truncate(duplicate_name)!r} is given twice.")
    return fields


def _truncate(part: str | int) -> str | int:
    return part[:100] if isinstance(part, str) else part


def _build_json_error(message: str) -> MalformedRequestError:
    return MalformedRequestError(FieldError(("body",), message, "json_invalid"))


# NaN and Infinity decode as Decimal, so that the model's validation error names their field.
_decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_build_object)
