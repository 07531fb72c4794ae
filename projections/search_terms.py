"""Splits documents' values and search queries into terms. A document matches if it has every query term.

A term consists of letters, digits and at most one decimal point, so it is never query syntax in a store.

Searchable values:
- `buyer_name`: The start of any word, with or without the article `ال`: `raj` finds `Al-Rajhi`.
- `buyer_tax_number`, `buyer_inn`, `uuid`, `fiscal_doc_number`, `fiscal_sign`: The whole value.
- `invoice_number`: Any word, or its numeric or alphabetic part: `42` and `inv` find `INV-2027/00042A`.
- `receipt_id`: The whole value, or its first or last group.
- `total_amount`, `total`: The amount with VAT: `1350.5`, `1,350.50` and `1350,50` are the same.
"""

import re
import unicodedata
from collections.abc import Iterable

MAX_QUERY_LENGTH = 200
MAX_TERM_LENGTH = 32

_PREFIX_MARKER = "*"
_ARABIC_ARTICLE = "ال"
_TERM = re.compile(
    r"(?P<uuid>\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b)"
    r"|(?<![.,])\b(?P<integer>[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:[.,](?P<fraction>[0-9]{1,2}))?\b(?![.,][0-9])"
    r"|[^\W_]+"
)
_WORD_OR_PART_PATTERNS = (re.compile(r"[^\W_]+"), re.compile(r"[0-9]+|[^\W\d_]+"))
# Arabic separators, the tatweel, and letters that writers interchange.
_ARABIC_REPLACEMENTS = str.maketrans("٫٬ةىٱ", ".,هيا", "ـ")


def parse_query(query: str | None) -> tuple[str, ...] | None:
    """Return the value for `Listing.search_terms`. A blank `query` is no filter."""
    return tuple(dict.fromkeys(split_terms(query))) if query and query.strip() else None


def split_terms(text: str | None) -> list[str]:
    """Return the words, amounts and UUIDs of `text`, each of which matches only as a whole."""
    return [_format_term(match) for match in _TERM.finditer(_normalize_text(text or ""))]


def split_number_terms(number: str) -> list[str]:
    """Return the words of a document number, and the alphabetic and numeric parts of each word."""
    text = _normalize_text(number)
    parts = (part for pattern in _WORD_OR_PART_PATTERNS for part in pattern.findall(text))
    return [*split_terms(text), *map(_format_word, parts)]


def split_name_terms(name: str | None) -> list[str]:
    """Return terms that match by the start of each word of `name`, with or without its Arabic article."""
    terms = split_terms(name)
    stems = (term.removeprefix(_ARABIC_ARTICLE) for term in terms if term.startswith(_ARABIC_ARTICLE))
    return [term + _PREFIX_MARKER for term in (*terms, *stems) if term]


def encode_terms(terms: Iterable[str]) -> str:
    return " ".join(dict.fromkeys(terms))


def expand_terms(encoded_terms: str) -> list[str]:
    """Return every query term that matches `encoded_terms`. An index stores these, so it needs no scan."""
    expanded: list[str] = []
    for term in encoded_terms.split():
        if term.endswith(_PREFIX_MARKER):
            expanded += (term[:length] for length in range(1, len(term)))
        else:
            expanded.append(term)
    return list(dict.fromkeys(expanded))


def _normalize_text(text: str) -> str:
    """Remove letter case, diacritics and invisible characters, and convert digits to ASCII."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold().translate(_ARABIC_REPLACEMENTS)
    return "".join(
        str(int(character)) if character.isdecimal() else character
        for character in decomposed
        if unicodedata.category(character) not in ("Mn", "Cf")
    )


def _format_term(match: re.Match[str]) -> str:
    if match["uuid"]:
        return match["uuid"].replace("-", "")
    if match["integer"] is None:
        return _format_word(match[0])
    integer, fraction = _format_word(match["integer"].replace(",", "")), (match["fraction"] or "").rstrip("0")
    return f"{integer}.{fraction}" if fraction else integer


def _format_word(word: str) -> str:
    return ((word.lstrip("0") or "0") if word.isdigit() else word)[:MAX_TERM_LENGTH]
