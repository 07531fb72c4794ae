"""Validates the text that an operator passes in flags."""

__lazy_modules__ = ["getpass"]

import getpass

from domain.errors import CommandError
from fiscalflow.escaping import escape_control_characters

MAX_LINE_LENGTH = 1000


def validate_name(label: str, name: str, max_length: int) -> str:
    name = name.strip()
    if not 0 < len(name) <= max_length or escape_control_characters(name) != name:
        raise CommandError(f"{label} has 1 to {max_length} characters, and no control character.")
    return name


def validate_line(flag: str, text: str) -> str:
    if len(text) > MAX_LINE_LENGTH or any(char < " " or "\ud800" <= char <= "\udfff" for char in text):
        raise CommandError(f"{flag} must be one line of UTF-8 text, of at most {MAX_LINE_LENGTH} characters.")
    return text


def resolve_actor(by: str | None) -> str:
    try:
        name = (by or "").strip() or getpass.getuser()
    except KeyError, OSError:
        raise CommandError("This account has no login name. Specify the operator with --by.") from None
    return f"{validate_line('--by', name)} (command line)"
