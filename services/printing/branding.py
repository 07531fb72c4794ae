"""Stores the logo and the footer that a tenant prints on its invoices in one environment."""

import unicodedata
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from handlers.ports import KeyValueStore
from services.printing.text import find_unprintable_code_point
from services.records import update_record

MAX_FOOTER_LENGTH, MAX_FOOTER_LINES = 300, 3

_RECORD_KIND = "branding"


class Branding(Struct, frozen=True):
    logo: bytes | None = None
    """A result of `normalize_logo`."""
    footer: str = ""


def validate_footer(footer: str) -> str:
    """Return `footer` with normalised line breaks. Raise ValueError if it does not fit a page's margin."""
    lines = footer.strip().splitlines()
    footer = "\n".join(lines)
    if len(footer) > MAX_FOOTER_LENGTH or len(lines) > MAX_FOOTER_LINES:
        raise ValueError(f"The footer may have {MAX_FOOTER_LENGTH} characters, in {MAX_FOOTER_LINES} lines.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in "".join(lines)):
        raise ValueError("The footer must be UTF-8 text without control characters.")
    if code_point := find_unprintable_code_point(footer):
        raise ValueError(f"The footer has the character {code_point}, which the fonts lack.")
    return footer


async def load_branding(records: KeyValueStore, tenant: str, environment: Environment) -> Branding:
    return _decode_branding(await records.get_record(_RECORD_KIND, f"{tenant}:{environment}"))


async def update_branding(
    records: KeyValueStore, tenant: str, environment: Environment, changes: dict[str, Any]
) -> None:
    """Set the fields of `Branding` that `changes` names, and keep the others."""

    def apply_changes(record: bytes | None) -> bytes:
        return msgspec.json.encode(replace(_decode_branding(record), **changes))

    await update_record(records, _RECORD_KIND, f"{tenant}:{environment}", apply_changes)


def _decode_branding(record: bytes | None) -> Branding:
    return msgspec.json.decode(record, type=Branding) if record else Branding()
