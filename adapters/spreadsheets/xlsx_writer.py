"""Writes rows of cells as xlsx."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time
from functools import cache
from typing import Any

from xlsxwriter import Workbook  # type: ignore[import-untyped]

from adapters.spreadsheets.table import Cell, FormattedNumber, Row, format_cell

TEXT_FORMAT = "@"
DATE_FORMAT = "yyyy-mm-dd"
DATETIME_FORMAT = "yyyy-mm-dd hh:mm:ss"

_DATE_FORMATS = {date: DATE_FORMAT, datetime: DATETIME_FORMAT, time: "hh:mm:ss"}
_HEADER_STYLE = {"bold": True, "bg_color": "#DDE8F0", "bottom": 1}
_MIN_COLUMN_WIDTH = 20
# A fixed creation date makes equal rows give equal bytes.
_CREATED_AT = datetime(2000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class SheetContent:
    name: str
    header: Sequence[str]
    rows: Iterable[Row]
    widths: Mapping[int, int] = field(default_factory=dict)
    """By column index, like the mappings below."""
    number_formats: Mapping[int, str] = field(default_factory=dict)
    choices: Mapping[int, Sequence[str]] = field(default_factory=dict)


def render_xlsx(*sheets: SheetContent) -> bytes:
    """Return a workbook of `sheets`. A string is always written as text, never as a formula or a link."""
    output = io.BytesIO()
    with Workbook(output, {"in_memory": True}) as workbook:
        workbook.set_properties({"created": _CREATED_AT})
        for content in sheets:
            _write_sheet(workbook, content)
    return output.getvalue()


def _write_sheet(workbook: Any, content: SheetContent) -> None:
    sheet = workbook.add_worksheet(content.name)
    get_style = cache(lambda number_format: workbook.add_format({"num_format": number_format}))
    header_style = workbook.add_format(_HEADER_STYLE)
    sheet.freeze_panes(1, 1)
    for index, title in enumerate(content.header):
        width = content.widths.get(index, max(_MIN_COLUMN_WIDTH, len(title) + 2))
        sheet.set_column(index, index, width, get_style(content.number_formats.get(index, "General")))
        sheet.write_string(0, index, title, header_style)
    for index, choices in content.choices.items():
        validation = {"validate": "list", "source": list(choices), "error_type": "warning"}
        sheet.data_validation(1, index, sheet.xls_rowmax - 1, index, validation)

    def write_cell(row_index: int, column_index: int, cell: Cell) -> None:
        match cell:
            case bool():
                sheet.write_boolean(row_index, column_index, cell)
            case float() | int() if abs(cell) < float("inf"):
                sheet.write_number(row_index, column_index, cell)
            case FormattedNumber():
                sheet.write_number(row_index, column_index, cell.value, get_style(cell.number_format))
            case date() | time():
                sheet.write_datetime(row_index, column_index, cell, get_style(_DATE_FORMATS[type(cell)]))
            case _:
                sheet.write_string(row_index, column_index, format_cell(cell), get_style(TEXT_FORMAT))

    for row_index, row in enumerate(content.rows, 1):
        for column_index, cell in enumerate(row):
            if cell != "":
                write_cell(row_index, column_index, cell)
