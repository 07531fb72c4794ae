"""Converts any text that an invoice accepts to text that the bundled fonts can print."""

import re
import unicodedata

MAX_WORD_LENGTH = 24
"""A longer word gets break opportunities, as typst would let it overflow its column."""

_ARABIC = (
    "\u0600-\u061b\u061e-\u06ff\u0750-\u077f\u08a0-\u08b4\u08b6-\u08be\u08d3-\u08ff"
    "\ufb50-\ufbc1\ufbd3-\ufd3f\ufd50-\ufd8f\ufd92-\ufdc7\ufdf0-\ufdfd\ufe70-\ufe74\ufe76-\ufefc"
)
_EUROPEAN = (
    " -~\xa0-\u0377\u037a-\u037f\u0384-\u038a\u038c\u038e-\u03a1\u03a3-\u03e1\u03f0-\u052f\u1e00-\u1eff"
)
_SYMBOLS = (
    "\u2000-\u200f\u2010-\u2027\u202f-\u2060\u2070\u2074-\u208e\u20a0-\u20bf\u2100-\u215f\u2190-\u23ff"
    "\u2500-\u262f\u2638-\u268b\u2690-\u269c\u26a0\u26a1\u2701-\u2704\u2706-\u2709\u270c-\u2727"
    "\u2729-\u274b\u274f-\u2752\u2761-\u2775\u2794\u2798-\u27af\ufffd"
)
_UNCOVERED_CHARACTER = re.compile(f"[^\n{_EUROPEAN}{_ARABIC}{_SYMBOLS}]")
# A base character and its marks must come from one font.
_ARABIC_MARKS = (
    "\u0610-\u061a\u064b-\u065f\u0670\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8\u06ea-\u06ed\u08d3-\u08ff"
)
_EUROPEAN_MARKS = "\u0300-\u036f\u0483-\u0489"
_MISPLACED_MARKS = re.compile(
    f"(?<![{_ARABIC}])[{_ARABIC_MARKS}][{_ARABIC_MARKS}{_EUROPEAN_MARKS}]*"
    f"|(?<![{_EUROPEAN}])[{_EUROPEAN_MARKS}][{_ARABIC_MARKS}{_EUROPEAN_MARKS}]*"
)
# Directional overrides could reverse an amount, and the others have no glyph.
_FORMAT_CHARACTER = re.compile("[\u061c\u202a-\u202e\u2061-\u206f\ufe00-\ufe0f\ufeff]")
_RIYAL_SIGN = "\u20c1"
_PRINTED_CODE_POINT = re.compile(r"\[(U\+[0-9A-F]{4,6})\]")
_LONG_WORD = re.compile(f"[^ \n]{{{MAX_WORD_LENGTH + 1},}}")
_WORD_SEGMENT = re.compile(f".{{8}}[{_ARABIC_MARKS}{_EUROPEAN_MARKS}]*(?=.)")
_ARABIC_CHARACTER = re.compile(f"[{_ARABIC}]")
_HYPHENATED_CODE = re.compile("[A-Za-z0-9\u200b]+(?:-[A-Za-z0-9\u200b]+)*")


def prepare_text(text: str) -> str:
    """Return `text` with only printable characters, no blank lines, and a direction for each line."""
    if not text.isascii():
        text = _replace_unprintable(text)
    lines = (line.strip() for line in text.replace("\t", " ").splitlines())
    return "\n".join(_isolate_direction(_LONG_WORD.sub(_insert_breaks, line)) for line in lines if line)


def find_unprintable_code_point(text: str) -> str | None:
    """Return the first code point, such as "U+4E2D", that `prepare_text` would print instead of a glyph."""
    match = _PRINTED_CODE_POINT.search(_replace_unprintable(text))
    return match[1] if match else None


def has_arabic(text: str) -> bool:
    return bool(_ARABIC_CHARACTER.search(text))


def _replace_unprintable(text: str) -> str:
    text = unicodedata.normalize("NFC", _FORMAT_CHARACTER.sub("", text)).replace(_RIYAL_SIGN, "ر.س")
    text = "\n".join(text.replace("\t", " ").splitlines())
    text = _UNCOVERED_CHARACTER.sub(_substitute_character, text)
    return _MISPLACED_MARKS.sub(lambda match: _format_code_points(match[0]), text)


def _substitute_character(match: re.Match[str]) -> str:
    """Return a printable equivalent, such as "A" for a full-width "Ａ", or else the code point."""
    equivalent = unicodedata.normalize("NFKC", match[0])
    return _format_code_points(match[0]) if _UNCOVERED_CHARACTER.search(equivalent) else equivalent


def _format_code_points(characters: str) -> str:
    return "".join(f"[U+{ord(character):04X}]" for character in characters)


def _insert_breaks(match: re.Match[str]) -> str:
    return _WORD_SEGMENT.sub("\\g<0>\u200b", match[0])


def _isolate_direction(line: str) -> str:
    """Give `line` the direction of its first letter. Unisolated, 2026-12-31 in Arabic shows as 31-12-2026."""
    if not has_arabic(line):
        return line
    line = _HYPHENATED_CODE.sub(
        lambda match: f"\u2066{match[0]}\u2069" if "-" in match[0] else match[0], line
    )
    return f"\u2068{line}\u2069"
