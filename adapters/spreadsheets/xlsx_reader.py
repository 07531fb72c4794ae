"""Reads the visible worksheets of an xlsx file."""

import io
import zlib
from collections.abc import Iterator
from zipfile import BadZipFile, ZipFile

from lxml import etree
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from adapters.spreadsheets.table import (
    MAX_CELLS,
    UNCALCULATED_FORMULA,
    Cell,
    MergedRange,
    SpreadsheetError,
    Table,
    check_table_size,
)
from adapters.spreadsheets.xlsx_markup import SheetMarkup, WorkbookMarkup, apply_number_format

MAX_UNCOMPRESSED_BYTES = 256 * 1024 * 1024
MAX_SHEETS = 100

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ZIP_SIGNATURE = b"PK\x03\x04"
_FORMAT_ERRORS = (
    BadZipFile,
    CalamineError,
    EOFError,
    LookupError,
    OverflowError,
    RuntimeError,
    ValueError,
    etree.XMLSyntaxError,
    zlib.error,
)


def is_workbook(content: bytes) -> bool:
    return content.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE))


def iter_worksheets(content: bytes, sheet_name: str | None = None) -> Iterator[Table]:
    """Yield the sheet `sheet_name`, or by default every visible one."""
    if content.startswith(_OLE_SIGNATURE):
        raise SpreadsheetError("The file has a password or the old xls format. Save it as xlsx, unencrypted.")
    try:
        with ZipFile(io.BytesIO(content)) as archive:
            _check_uncompressed_size(archive)
            markup = WorkbookMarkup(archive)
            with CalamineWorkbook.from_filelike(io.BytesIO(content)) as workbook:
                for name in _select_sheet_names(workbook, sheet_name):
                    yield _read_worksheet(workbook, name, markup.scan_sheet(name))
    except _FORMAT_ERRORS as error:
        raise SpreadsheetError(f"The file is damaged or is not xlsx ({error}). Save it as xlsx.") from None


def _check_uncompressed_size(archive: ZipFile) -> None:
    if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
        raise SpreadsheetError(
            f"The workbook expands to more than {MAX_UNCOMPRESSED_BYTES >> 20} MiB. Split the file."
        )
    # A member that is longer than its declared size fails its checksum here, before calamine expands it.
    if name := archive.testzip():
        raise BadZipFile(f"wrong checksum of {name}")


def _select_sheet_names(workbook: CalamineWorkbook, sheet_name: str | None) -> list[str]:
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if len(sheets) > MAX_SHEETS:
        raise SpreadsheetError(f"The workbook has more than {MAX_SHEETS} sheets. Split the file.")
    if sheet_name is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if names := [sheet.name for sheet in sheets if sheet.name.casefold() == sheet_name.casefold()]:
        return names
    raise SpreadsheetError(
        f"No sheet is named {sheet_name!r}. The sheets are: {', '.join(sheet.name for sheet in sheets)}."
    )


def _read_worksheet(workbook: CalamineWorkbook, name: str, markup: SheetMarkup) -> Table:
    # calamine allocates the whole rectangle, so one distant cell could take gigabytes.
    check_table_size(markup.min_row_count, markup.min_column_count, name)
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    last_row_index, last_column_index = sheet.end or (0, 0)
    check_table_size(last_row_index + 1, last_column_index + 1, name)
    rows: list[list[Cell]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)  # type: ignore[assignment]
    for row in rows:
        if CellError in map(type, row):
            row[:] = [cell.value if isinstance(cell, CellError) else cell for cell in row]
    for row_index, column_index, number_format in markup.formatted_cells:
        if type(value := rows[row_index][column_index]) is float:
            rows[row_index][column_index] = apply_number_format(value, number_format)
    for row_index, column_index in markup.uncalculated_cells:
        check_table_size(row_index + 1, column_index + 1, name)
        rows += ([] for _ in range(row_index + 1 - len(rows)))
        rows[row_index] += [""] * (column_index + 1 - len(rows[row_index]))
        rows[row_index][column_index] = UNCALCULATED_FORMULA
    merged_ranges = [
        MergedRange(range(first_row, min(last_row + 1, len(rows))), first_column)
        for (first_row, first_column), (last_row, _) in sheet.merged_cell_ranges
    ]
    if sum(len(merged.row_indexes) for merged in merged_ranges) > MAX_CELLS:
        raise SpreadsheetError(f"Sheet {name!r} has more than {MAX_CELLS:,} merged cells.")
    return Table(rows, name, merged_ranges=merged_ranges)
