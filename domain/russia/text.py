"""Converts text to the character set of a fiscal drive.

A name is sent to the register in CP1251 and stored in CP866, so only characters in both are supported.

The stored sale keeps the name as it was sent. On the receipt:

- `Сыр «Горный» — 45% ☕` becomes `Сыр "Горный" - 45%`, and `Café 10₽` becomes `Cafe 10руб.`.
- `//скидка`, which a register would leave off the paper, becomes `/ /скидка`.
- A line break or a tab becomes a space.
- A letter of another script becomes `?`. A name with nothing else is refused.
"""

import re
import unicodedata
from functools import lru_cache

MAX_ITEM_NAME_LENGTH = 128
MAX_CASHIER_NAME_LENGTH = 64
MAX_PARTY_NAME_LENGTH = 256

_NON_ASCII_BYTES = bytes(range(0x80, 0x100))
_SUPPORTED_CHARACTERS = frozenset(map(chr, range(0x20, 0x7F))) | (
    set(_NON_ASCII_BYTES.decode("cp866")) & set(_NON_ASCII_BYTES.decode("cp1251", "ignore"))
)
_UNSUPPORTED_PATTERN = re.compile(f"[^{re.escape(''.join(sorted(_SUPPORTED_CHARACTERS)))}]")
_SUBSTITUTIONS = {
    **dict.fromkeys("«»“”„″", '"'),
    **dict.fromkeys("‘’‚ʼ′", "'"),
    **dict.fromkeys("‐‑‒–—―−", "-"),
    **dict.fromkeys("⁄∕", "/"),
    "₽": "руб.",
    "€": "EUR",
    "×": "x",
    "±": "+-",
    "•": "·",
    "і": "i",
    "І": "I",
    "ß": "ss",
    "ø": "o",
    "Ø": "O",
    "™": "",
}


def make_printable(text: str, max_length: int) -> str:
    """Convert `text` to supported characters, and truncate it to `max_length`.

    Similar characters are substituted, accents and symbols are removed, and any other becomes `?`.
    """
    return _sanitize_text(text)[:max_length].rstrip()


def has_printable_prefix(text: str) -> bool:
    """Return whether the start of `text` prints as more than question marks and spaces."""
    return bool(make_printable(text, MAX_CASHIER_NAME_LENGTH).strip("? "))


# A name is converted three times. The cache saves about 30 µs for a sale of 5 lines, and 450 µs for 100.
@lru_cache(maxsize=1024)
def _sanitize_text(text: str) -> str:
    if _UNSUPPORTED_PATTERN.search(text):
        text = _UNSUPPORTED_PATTERN.sub(
            lambda match: _substitute_character(match[0]), unicodedata.normalize("NFC", text)
        )
    text = " ".join(text.split())
    if text.startswith("//"):
        # The register does not print a line that starts with "//".
        text = "/ " + text[1:]
    return text


# The cache saves about 380 µs for a sale of 100 lines in Kazakh.
@lru_cache(maxsize=4096)
def _substitute_character(character: str) -> str:
    if character in _SUPPORTED_CHARACTERS:
        return character
    if character in _SUBSTITUTIONS:
        return _SUBSTITUTIONS[character]
    if character.isspace():
        return " "
    decomposed = unicodedata.normalize("NFKD", character)
    if decomposed != character:
        # 1½ must not read as 11/2.
        separator = " " if "⁄" in decomposed else ""
        return separator + "".join(map(_substitute_character, decomposed))
    return "" if unicodedata.category(character) in ("Cc", "Cf", "Mn", "Me", "So", "Sk") else "?"
