"""Finds in a workbook's XML what calamine does not report: number formats, missing results, and the extent.

A sheet is scanned with regular expressions, because an XML parser's callbacks would cost several times as
much as calamine takes to read it.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from zipfile import ZipFile

from lxml import etree
from xlsxwriter.utility import xl_cell_to_rowcol  # type: ignore[import-untyped]

from adapters.spreadsheets.table import (
    MAX_CELLS,
    MAX_ROWS,
    Cell,
    FormattedNumber,
    SpreadsheetError,
    format_cell,
    format_column_letters,
)

MAX_METADATA_BYTES = 16 * 1024 * 1024

_BUILTIN_FORMATS = {"9": "0%", "10": "0.00%"}
_LITERAL = re.compile(r'"([^"]*)"|\\(.)')
# Digit placeholders and literals only, such as 0000, "INV-"000 or 00\-000.
_IDENTIFIER_FORMAT = re.compile(r'(?:"[^"]*"|\\.|[0#\- ])+')
_FORMAT_TOKEN = re.compile(r'"([^"]*)"|\\(.)|([0#])|(.)')

_NAMESPACE_PREFIX = re.compile(rb"<(/?)\w+:")
_CELL_WITHOUT_REFERENCE = re.compile(rb'<c(?! r="[A-Z]+\d+")[\s/>]')
_ROW_OR_CELL_TAG = re.compile(rb"<(row|c)(?=[\s/>])([^<>]*)>")
_REFERENCE_ATTRIBUTE = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]*)(\d+)["']""")
# A self-closing cell has a style and no value.
_TAG_END = rb"[^<>]*+(?<!/)>"
_DISTANT_COLUMN = re.compile(rb'<c r="([A-Z]{2,}+)' + _TAG_END + rb"(?!</c>)")
_DISTANT_ROW = rb'<c r="[A-Z]++(\d{%d,}+)' + _TAG_END + rb"(?!</c>)"
_FORMULA_CELL = rb'<c r="(\w+)"([^<>]*+)>\s*+<f\b[^<>]*+>[^<]*+(?:</f>\s*+)?+'
_EMPTY_RESULT = re.compile(_FORMULA_CELL + rb"(</c>|<v\s*/>|<v></v>|<v>0</v>)")


@dataclass(frozen=True)
class SheetMarkup:
    min_row_count: int
    min_column_count: int
    """Lower bounds, which are exact for a sheet that is far beyond the limits."""
    formatted_cells: Iterator[tuple[int, int, str]]
    """The row index, column index and format of each cell that `apply_number_format` must convert."""
    uncalculated_cells: Iterator[tuple[int, int]]


class WorkbookMarkup:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        workbook = self._parse_part("xl/workbook.xml")
        part_names = {
            relationship.get("Id"): posixpath.join("/xl", relationship.get("Target", "")).lstrip("/")
            for relationship in self._parse_part("xl/_rels/workbook.xml.rels")
        }
        self._part_names_by_sheet = {
            sheet.get("name"): part_names.get(value, "")
            for sheet in workbook.iterfind("{*}sheets/{*}sheet")
            for attribute, value in sheet.items()
            if str(attribute).endswith("}id")
        }
        # Libraries that do not calculate store 0 as each result, and set this flag. Excel clears it.
        self._has_placeholder_results = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        self._formats_by_style = self._read_significant_formats()

    def scan_sheet(self, sheet_name: str) -> SheetMarkup:
        xml = _normalize_sheet(self._archive.read(self._part_names_by_sheet[sheet_name]))
        # Matching only distant cells is four times as fast as matching all.
        column_count = max(map(_parse_column_letters, set(_DISTANT_COLUMN.findall(xml))), default=0) + 1
        digit_count = len(str(min(MAX_ROWS, MAX_CELLS // column_count)))
        return SheetMarkup(
            min_row_count=max(map(int, set(re.findall(_DISTANT_ROW % digit_count, xml))), default=0),
            min_column_count=column_count,
            formatted_cells=self._iter_formatted_cells(xml),
            uncalculated_cells=self._iter_uncalculated_cells(xml),
        )

    def _parse_part(self, name: str) -> etree._Element:
        if self._archive.getinfo(name).file_size > MAX_METADATA_BYTES:
            raise SpreadsheetError(f"The workbook's {name} is larger than {MAX_METADATA_BYTES >> 20} MiB.")
        return etree.fromstring(self._archive.read(name), etree.XMLParser(resolve_entities=False))

    def _read_significant_formats(self) -> dict[bytes, str]:
        if "xl/styles.xml" not in self._archive.namelist():
            return {}
        styles = self._parse_part("xl/styles.xml")
        formats_by_id = _BUILTIN_FORMATS | {
            element.get("numFmtId", ""): element.get("formatCode", "").partition(";")[0]
            for element in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        return {
            b"%d" % index: number_format
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
            if _is_percent_format(number_format := formats_by_id.get(style.get("numFmtId", ""), ""))
            or (len(number_format) > 1 and _IDENTIFIER_FORMAT.fullmatch(number_format))
        }

    def _iter_formatted_cells(self, xml: bytes) -> Iterator[tuple[int, int, str]]:
        if not self._formats_by_style:
            return
        pattern = rb'<c r="([A-Z]+)(\d+)"[^<>]*? s="(%b)"%b\s*(?:<f\b[^<]*(?:</f>\s*)?)?<v>[^<]'
        for match in re.finditer(pattern % (b"|".join(self._formats_by_style), _TAG_END), xml):
            yield int(match[2]) - 1, _parse_column_letters(match[1]), self._formats_by_style[match[3]]

    def _iter_uncalculated_cells(self, xml: bytes) -> Iterator[tuple[int, int]]:
        if b"<f" not in xml:
            return
        for match in _EMPTY_RESULT.finditer(xml):
            reference, attributes, result = match.groups()
            is_missing = self._has_placeholder_results if b"0" in result else b't="str"' not in attributes
            if is_missing:
                yield xl_cell_to_rowcol(reference.decode())


@lru_cache(maxsize=1024)
def apply_number_format(value: float, number_format: str) -> Cell:
    if _is_percent_format(number_format):
        return FormattedNumber(value, number_format, f"{format_cell(value * 100)}%")
    if value < 0 or not value.is_integer():
        return value
    tokens = _FORMAT_TOKEN.findall(number_format)
    digits, parts = str(int(value)), list[str]()
    placeholder_count = sum(1 for token in tokens if token[2])
    for quoted, escaped, placeholder, other in reversed(tokens):
        if placeholder:
            placeholder_count -= 1
            # The leftmost placeholder takes all the remaining digits.
            digits, part = (digits[:-1], digits[-1:]) if placeholder_count else ("", digits)
            parts.append(part or placeholder.strip("#"))
        else:
            parts.append(quoted or escaped or other)
    return FormattedNumber(value, number_format, "".join(reversed(parts)))


def _is_percent_format(number_format: str) -> bool:
    return "%" in _LITERAL.sub("", number_format)


def _normalize_sheet(xml: bytes) -> bytes:
    """Return `xml` as Excel writes it: without namespace prefixes, and each cell's reference first."""
    if b":c " in xml or b":c>" in xml:
        xml = _NAMESPACE_PREFIX.sub(rb"<\1", xml)
    if xml.count(b"</c>") > MAX_CELLS:
        raise SpreadsheetError(f"A sheet has more than {MAX_CELLS:,} cells. Split the file.")
    if not _CELL_WITHOUT_REFERENCE.search(xml):
        return xml
    row_number, column_index = 0, -1

    def add_reference(tag: re.Match[bytes]) -> bytes:
        nonlocal row_number, column_index
        reference = _REFERENCE_ATTRIBUTE.search(tag[2])
        if tag[1] == b"row":
            row_number, column_index = int(reference[2]) if reference else row_number + 1, -1
            return tag[0]
        column_index = _parse_column_letters(reference[1].upper()) if reference else column_index + 1
        letters = format_column_letters(column_index).encode()
        return b'<c r="%b%d"%b>' % (letters, int(reference[2]) if reference else row_number, tag[2])

    return _ROW_OR_CELL_TAG.sub(add_reference, xml)


@lru_cache(maxsize=1024)
def _parse_column_letters(letters: bytes) -> int:
    if not 1 <= len(letters) <= 3:
        raise ValueError("a cell reference is invalid")
    return int(xl_cell_to_rowcol(f"{letters.decode()}1")[1])
