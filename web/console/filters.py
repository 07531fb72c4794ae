"""Jinja filters and URL helpers for the console.

Text from a client or an authority must pass through `isolate_text` or `truncate_text`.
"""

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any
from urllib.parse import urlencode

import msgspec
from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from domain.diagnostics import Diagnostic
from domain.parsing import FieldError, MalformedRequestError
from projections.document_kind import Presentation
from projections.progress import DocumentView
from projections.request_form import RequestForm
from projections.summary import Summary
from web.common.bodies import encode_json

_TIME_UNITS = (("d", 86400, 2), ("h", 3600, 1), ("min", 60, 1), ("s", 1, 0))
_FIELD_LABELS = {
    "by": "Your name",
    "q": "Search",
    "verb": "Action",
    "place": "Shop or unit",
    "date_from": "Start date",
    "date_to": "End date",
}
# Pydantic's own messages for these types quote a regular expression, or a parser's internals.
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "Enter a value",
    "string_too_short": "Enter a value",
    "string_pattern_mismatch": "The value is blank, or has a character or a format that is not allowed",
    "date_from_datetime_parsing": "Enter a date, such as 2027-01-31",
}


def truncate_text(value: object, max_length: int) -> str:
    full_text = str(value)
    return full_text if len(full_text) <= max_length else full_text[:max_length] + "…"


def isolate_text(value: object, max_length: int = 200) -> Markup:
    """Truncate `value` and wrap it in <bdi>, so that its direction cannot reorder adjacent text."""
    return Markup("<bdi>{}</bdi>").format(truncate_text(value, max_length))


def format_number(value: int) -> str:
    return f"{value:,}"


def format_count(value: int, noun: str) -> str:
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def format_label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def format_money(amount: Decimal | str | None) -> str:
    """Format `amount` with at least two decimals, and without rounding. None is an unknown amount."""
    if amount is None:
        return "Unknown"
    value = Decimal(amount)
    decimal_count = max(2, -int(value.normalize().as_tuple().exponent))
    return f"{value:z,.{decimal_count}f}"


def format_quantity(quantity: Decimal) -> str:
    return f"{quantity.normalize():,f}"


def format_amount(summary: Summary, presentation: Presentation) -> str:
    """Return the total with its currency. It is negative for a credit note or a refund."""
    if not summary.turnover:
        return ""
    signed_total = sum((part.total + part.counted_earlier for part in summary.turnover.parts), Decimal())
    # An invoice has no stated amount until it is prepared.
    total = Decimal(presentation.amount).copy_sign(signed_total) if presentation.amount else signed_total
    return f"{format_money(total)} {summary.turnover.currency}"


def format_zone(zone: tzinfo) -> str:
    offset_hours = (zone.utcoffset(None) or timedelta()) // timedelta(hours=1)
    return f"UTC{offset_hours:+d}" if offset_hours else "UTC"


@pass_context
def format_time(context: Context, timestamp: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    """Format `timestamp` in the tenant's time zone."""
    return timestamp.astimezone(context["session"].zone).strftime(pattern)


def join_list(value: object) -> object:
    return ", ".join(map(str, value)) if isinstance(value, list) else value


@pass_context
def format_relative_time(context: Context, timestamp: datetime | str) -> Markup:
    timestamp = datetime.fromisoformat(timestamp) if isinstance(timestamp, str) else timestamp
    seconds = (timestamp - context["now"]).total_seconds()
    unit, unit_seconds = next(
        (unit, unit_seconds)
        for unit, unit_seconds, min_count in _TIME_UNITS
        if abs(seconds) >= unit_seconds * min_count
    )
    duration = f"{abs(seconds) // unit_seconds:,.0f} {unit}"
    label = "just now" if abs(seconds) < 1 else f"in {duration}" if seconds > 0 else f"{duration} ago"
    exact_time = f"{format_time(context, timestamp)} {format_zone(context['session'].zone)}"
    return Markup('<time title="{}">{}</time>').format(exact_time, label)


def format_json(value: object) -> str:
    """Return `value` as indented JSON, or unchanged if it is a string, such as a non-JSON body."""
    return value if isinstance(value, str) else msgspec.json.format(encode_json(value)).decode()


def format_form_values(fields: dict[str, str]) -> str:
    """Return the values of a submitted correction form as text, one on each line."""
    lines = (f"{name}: {value}" for name, value in fields.items())
    return "\n".join(line.removeprefix("field.") for line in lines if line.startswith("field."))


def build_url(path: str, *parameter_dicts: dict[str, Any], **extra_parameters: Any) -> str:
    query = {
        name: value
        for parameters in (*parameter_dicts, extra_parameters)
        for name, value in parameters.items()
    }
    return f"/console{path}?{urlencode({name: value for name, value in query.items() if value})}".rstrip("?")


def _format_field_message(field_error: FieldError) -> str:
    return _MESSAGES_BY_ERROR_TYPE.get(field_error.type, field_error.msg)


def list_diagnostics(error: MalformedRequestError) -> list[Diagnostic]:
    """Return the errors of a document's request, each with the path of its field."""
    return [
        Diagnostic(detail.type, _format_field_message(detail), ".".join(map(str, detail.loc[1:])) or None)
        for detail in error.field_errors
    ]


def format_errors(view: DocumentView, form: RequestForm) -> str:
    """Return why a document failed or was rejected, with the labels of its fields and without error codes."""
    messages = (
        f"{form.get_label(error.field)}: {error.message}" if error.field else error.message
        for error in view.errors
    )
    return " ".join(messages) or view.error_message or ""


def format_field_errors(error: MalformedRequestError) -> list[str]:
    """Return a sentence for each error of a console form or query, which names its field in words."""
    sentences = []
    for field_error in error.field_errors:
        name, message = " ".join(map(str, field_error.loc[1:])), _format_field_message(field_error)
        label = _FIELD_LABELS.get(name) or format_label(name)
        sentences.append(f"{label}: {message.removesuffix('.')}." if label else message)
    return sentences


FILTERS: dict[str, Callable[..., Any]] = {
    "truncate_text": truncate_text,
    "isolate_text": isolate_text,
    "format_number": format_number,
    "format_count": format_count,
    "format_label": format_label,
    "format_amount": format_amount,
    "format_money": format_money,
    "format_quantity": format_quantity,
    "format_time": format_time,
    "format_zone": format_zone,
    "join_list": join_list,
    "format_relative_time": format_relative_time,
    "format_errors": format_errors,
    "format_json": format_json,
    "format_form_values": format_form_values,
}
