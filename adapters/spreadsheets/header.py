"""Finds a table's header row, and matches its titles to columns.

The header is within the first 100 rows. Titles match in any letter case, spacing and punctuation. Other
columns are ignored and listed. But if such a title resembles a column (`discont`), or mentions tax, a
discount, a charge, a currency or a type, nothing is sent until you rename it or give `--ignore-column`.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from adapters.spreadsheets.columns import COLUMNS, ERROR_COLUMN_NAME, REQUIRED_COLUMN_NAMES, Column
from adapters.spreadsheets.table import (
    Cell,
    SpreadsheetError,
    Table,
    format_cell,
    format_column_letters,
    is_blank,
)

MAX_HEADER_ROW = 100
MAX_COLUMNS = 1_000

_MIN_KNOWN_COLUMNS = 3
_MAX_TITLE_LENGTH = 100
_ALIASES = {
    "invoice_number": ("invoice no", "invoice #", "رقم الفاتورة"),
    "invoice_date": ("issue date", "date", "تاريخ الفاتورة", "تاريخ الإصدار", "التاريخ"),
    "invoice_time": ("issue time", "time", "وقت الإصدار", "الوقت"),
    "invoice_type": ("نوع الفاتورة",),
    "buyer_name": ("customer name", "customer", "buyer", "اسم العميل", "اسم المشتري", "العميل"),
    "buyer_tax_number": (
        "buyer vat number",
        "customer vat number",
        "customer tax number",
        "الرقم الضريبي للعميل",
        "الرقم الضريبي للمشتري",
    ),
    "buyer_id_value": ("buyer id",),
    "item_name": ("item", "product", "product name", "description", "اسم الصنف", "الصنف", "الوصف", "البيان"),
    "quantity": ("qty", "الكمية"),
    "unit_price": ("price", "سعر الوحدة", "السعر"),
    "tax_rate": ("tax rate %", "tax %", "vat rate", "vat rate %", "vat %", "نسبة الضريبة", "نسبة الضريبة %"),
    "currency": ("العملة",),
    "due_date": ("تاريخ الاستحقاق",),
    "supply_date": ("تاريخ التوريد",),
}
# Ignoring a column with such a word in its title could change the tax, and an invoice cannot be withdrawn.
_TAX_RELATED = re.compile(
    r"\b(vat|tax|trn\b|disc|rebate|curr|exchange|exempt|type\b|credit|refund|charge|shipping|freight|fee"
    r"|prepa|advance|incl)|ضريب|خصم|عملة|نوع|رسوم|شحن|[اإ]عفاء"
)


@dataclass(frozen=True)
class Header:
    row_index: int
    titles: list[str]
    indexes: dict[Column, int]
    ignored_titles: list[str]

    @cached_property
    def titled_width(self) -> int:
        """The number of columns up to the last one that has a title."""
        return max(index for index, title in enumerate(self.titles) if title) + 1


def _normalize_title(title: str) -> str:
    """Drop letter case, punctuation and diacritics. A percent sign stays, as it changes the meaning."""
    decomposed = unicodedata.normalize("NFKD", title[:_MAX_TITLE_LENGTH].replace("٪", "%"))
    return re.sub(r"[^\w%#]|_", "", decomposed).casefold()


_COLUMNS_BY_TITLE = {_normalize_title(name): column for name, column in COLUMNS.items()}
_COLUMNS_BY_ALIAS = {
    _normalize_title(alias): COLUMNS[name] for name, aliases in _ALIASES.items() for alias in aliases
}
_KNOWN_TITLES = _COLUMNS_BY_TITLE.keys() | _COLUMNS_BY_ALIAS.keys()


def count_known_columns(cells: Iterable[Cell]) -> int:
    return len({_normalize_title(cell) for cell in set(cells) if isinstance(cell, str)} & _KNOWN_TITLES)


def find_header_row(table: Table) -> int | None:
    """Return the index of the first row with every required column, else of the closest row, else None."""
    best_index, best_count = None, _MIN_KNOWN_COLUMNS - 1
    for index, row in enumerate(table.rows[:MAX_HEADER_ROW]):
        if (count := count_known_columns(row[:MAX_COLUMNS])) > best_count:
            best_index, best_count = index, count
            if has_required_columns(row):
                break
    return best_index


def has_required_columns(row: list[Cell]) -> bool:
    titles = {_normalize_title(format_cell(cell)) for cell in row[:MAX_COLUMNS]}
    columns = {_COLUMNS_BY_TITLE.get(title) or _COLUMNS_BY_ALIAS.get(title) for title in titles}
    return all(COLUMNS[name] in columns for name in REQUIRED_COLUMN_NAMES)


def parse_header(table: Table, row_index: int, ignored_columns: Collection[str]) -> Header:
    titles = [format_cell(cell).strip() for cell in table.rows[row_index]]
    if any(titles[MAX_COLUMNS:]):
        raise SpreadsheetError(f"The header in row {row_index + 1} has more than {MAX_COLUMNS:,} columns.")
    skipped_keys = {"", ERROR_COLUMN_NAME, *map(_normalize_title, ignored_columns)}
    keys = {index: key for index, key in enumerate(map(_normalize_title, titles)) if key not in skipped_keys}
    named_columns = {_COLUMNS_BY_TITLE.get(key) for key in keys.values()}

    def describe_title(index: int) -> str:
        return f"{titles[index][:_MAX_TITLE_LENGTH]!r} in cell {format_column_letters(index)}{row_index + 1}"

    indexes: dict[Column, int] = {}
    unknown_indexes, errors = [], []
    for index, key in keys.items():
        column = _COLUMNS_BY_TITLE.get(key) or _COLUMNS_BY_ALIAS.get(key)
        if column is None or (key in _COLUMNS_BY_ALIAS and column in named_columns):
            unknown_indexes.append(index)
        elif (first_index := indexes.setdefault(column, index)) != index:
            errors.append(
                f"{describe_title(first_index)} and {describe_title(index)} both give {column.name}."
            )

    absent_titles = [title for title, column in _COLUMNS_BY_TITLE.items() if column not in indexes]
    for index in unknown_indexes:
        if matches := get_close_matches(keys[index], absent_titles, n=1, cutoff=0.8):
            name = _COLUMNS_BY_TITLE[matches[0]].name
            errors.append(f"{describe_title(index)} is not a column, but resembles {name}.")
        elif _TAX_RELATED.search(_split_words(titles[index])):
            errors.append(f"{describe_title(index)} is not a column, and may affect the tax.")
    if errors:
        errors.append("Rename such a column, or exclude it with --ignore-column.")
    if missing_names := [name for name in REQUIRED_COLUMN_NAMES if COLUMNS[name] not in indexes]:
        errors.append(f"The header in row {row_index + 1} lacks these columns: {', '.join(missing_names)}.")
    if errors:
        raise SpreadsheetError(" ".join(errors))
    ignored_titles = [titles[index] for index in unknown_indexes] + [
        f"{format_column_letters(index)} (no title)"
        for index, title in enumerate(titles)
        if not title and any(index < len(row) and not is_blank(row[index]) for row in table.rows[row_index:])
    ]
    return Header(row_index, titles, indexes, ignored_titles)


def _split_words(title: str) -> str:
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", title).casefold()
