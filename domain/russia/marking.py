"""Marking codes of the Chestny Znak system, and the permission to sell a marked item."""

import re
from base64 import b64encode
from datetime import date

from msgspec import Struct

# ATOL Online accepts 200 characters of base64. The longest code in use has 129 characters.
MAX_CODE_LENGTH = 150

# Tags 1262 to 1264 of a permission: the trade ministry, and the decree that requires the permission.
PERMISSION_AUTHORITY = "030"
PERMISSION_DECREE_DATE = date(2023, 11, 21)
PERMISSION_DECREE_NUMBER = "1944"

GROUP_SEPARATOR = "\x1d"

# A scanner may prepend its symbology identifier and FNC1 (as 1Dh or E8h), and append a line break or a tab.
_SCANNER_AFFIX_PATTERN = re.compile(r"\A *(?:\][dCQ][0-9])?[\x1d\xe8]?|[\r\n\t \x1d]+\Z")
_GS1_PATTERN = re.compile(r"01[0-9]{14}21[!-~]+(?:\x1d[0-9]{2}[ -~]+)+")
_GS1_PREFIX_PATTERN = re.compile(r"01[0-9]{14}21")
_TOBACCO_PACK_PATTERN = re.compile(r"[0-9]{14}[!-~]{15}")
_FUR_PATTERN = re.compile(r"[A-Z]{2}-[0-9]{6}-[A-Z0-9]{10}")
_TOBACCO_PRICE_GROUP = GROUP_SEPARATOR + "8005"


class ResolvedPermission(Struct, frozen=True, omit_defaults=True):
    request_id: str
    timestamp: int
    instance: str | None = None
    version: str | None = None

    @property
    def tag_value(self) -> str:
        """The value of tag 1265."""
        offline_suffix = f"&Inst={self.instance}&Ver={self.version}" if self.instance else ""
        return f"UUID={self.request_id}&Time={self.timestamp}{offline_suffix}"


class ResolvedMarking(Struct, frozen=True, omit_defaults=True):
    code: str
    permission: ResolvedPermission | None = None
    fraction: str | None = None

    @property
    def base64_code(self) -> str:
        return b64encode(self.code.encode()).decode()

    @property
    def fraction_parts(self) -> tuple[int, int] | None:
        """The numerator and denominator (tags 1293 and 1294)."""
        if not self.fraction:
            return None
        numerator, denominator = self.fraction.split("/")
        return int(numerator), int(denominator)


def normalize_code(text: str) -> str:
    """Remove a scanner's prefix and suffix. Stored digests include the result, so it must never change."""
    return _SCANNER_AFFIX_PATTERN.sub("", text)


def is_fur_code(code: str) -> bool:
    return bool(_FUR_PATTERN.fullmatch(code))


def is_tobacco_pack_code(code: str) -> bool:
    return bool(_TOBACCO_PACK_PATTERN.fullmatch(code)) and not _GS1_PREFIX_PATTERN.match(code)


def has_fixed_price(code: str) -> bool:
    """Return whether `code` is that of a tobacco pack or carton, which encodes its only legal price."""
    return is_tobacco_pack_code(code) or _TOBACCO_PRICE_GROUP in code


def find_code_error(code: str) -> str | None:
    """Return why a register would reject the normalized `code`, or None."""
    if not code.isascii():
        return "The code has non-Latin characters. Check the scanner's keyboard layout."
    if len(code) > MAX_CODE_LENGTH:
        return f"A marking code has at most {MAX_CODE_LENGTH} characters. Was it scanned twice?"
    if _GS1_PATTERN.fullmatch(code) or is_tobacco_pack_code(code) or is_fur_code(code):
        return None
    if _GS1_PREFIX_PATTERN.match(code) and GROUP_SEPARATOR not in code:
        return (
            "The code lacks its group separator, byte 1Dh. "
            "Configure the scanner to send it, and write it as \\u001d in JSON."
        )
    return "This is not a marking code. Give the scanned text of the DataMatrix, not the barcode or base64."
