"""Connects a spreadsheet file to the batch submitter, and writes its refused rows to a file."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from adapters.spreadsheets.reader import InvoiceSpreadsheet
from adapters.spreadsheets.row_errors import RowError
from adapters.spreadsheets.sheet import ReadOptions
from adapters.spreadsheets.table import MAX_FILE_BYTES, FileFormat, SpreadsheetError
from domain.diagnostics import Diagnostic
from domain.errors import CommandError
from fiscalflow.cli.common.batch_submitter import ERROR_STATUSES, EntryResult
from fiscalflow.cli.common.json_files import JsonEntry
from fiscalflow.escaping import escape_control_characters
from projections.progress import format_diagnostics

_FORMATS_BY_SUFFIX: dict[str, FileFormat] = {".csv": "csv", ".xlsx": "xlsx"}


def get_output_format(path: Path) -> FileFormat:
    if file_format := _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        return file_format
    raise CommandError(f"{path} must end in .xlsx or .csv.")


class SpreadsheetSubmission:
    def __init__(self, path: Path, options: ReadOptions, report_path: Path | None) -> None:
        if report_path:
            get_output_format(report_path)
            if report_path.exists() and report_path.samefile(path):
                raise CommandError("--errors must not be the submitted file.")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        try:
            self.spreadsheet = InvoiceSpreadsheet(content, options)
        except SpreadsheetError as error:
            raise CommandError(escape_control_characters(f"{path}: {error}")) from None
        self._path, self._report_path = path, report_path
        self._errors_by_invoice: dict[int, list[RowError]] = {}
        self._has_rejections = False

    def iter_entries(self) -> Iterator[JsonEntry]:
        for index, invoice in enumerate(self.spreadsheet):
            error = invoice.errors[0].message if invoice.errors else None
            yield JsonEntry(index, invoice.row_indexes[0] + 1, invoice.request_text, error)

    def annotate_result(self, result: EntryResult) -> None:
        """Replace the field paths in `result` with cells, and record its errors for the report."""
        is_refused = result.status in ERROR_STATUSES
        if not is_refused and not result.warnings:
            return
        invoice = self.spreadsheet.build_invoice(result.index)
        result.invoice_number = result.invoice_number or invoice.invoice_number
        result.warnings = self.spreadsheet.format_errors(map(invoice.locate_diagnostic, result.warnings))
        if is_refused:
            diagnostics = result.errors or [Diagnostic(result.status, result.error_message or "Refused.")]
            errors = invoice.errors or list(map(invoice.locate_diagnostic, diagnostics))
            self._errors_by_invoice[result.index] = errors
            self._has_rejections |= result.status == "REJECTED" or result.needs_retry_flag
            result.errors = self.spreadsheet.format_errors(errors)
            result.error_message = format_diagnostics(result.errors)

    def write_error_report(self) -> str | None:
        """Write the refused rows, and return a message for the user if there are any."""
        if not self._errors_by_invoice and not self._report_path:
            return None
        file_format = (
            get_output_format(self._report_path) if self._report_path else self.spreadsheet.file_format
        )
        content = self.spreadsheet.render_error_report(self._errors_by_invoice, file_format)
        try:
            path = self._report_path or self._find_report_path(file_format, content)
            path.write_bytes(content)
        except OSError as error:
            return f"The refused rows could not be written: {error}. Give another path with --errors."
        if not self._errors_by_invoice:
            return None
        flag = " with --retry-rejected" if self._has_rejections else ""
        return f"The refused rows are in {path}. Correct that file, and submit it{flag}."

    def _find_report_path(self, file_format: FileFormat, content: bytes) -> Path:
        """Return a path beside the input. An earlier report may hold corrections, so it is not replaced."""
        stem = re.sub(r"\.errors(-\d+)?$", "", self._path.stem)
        paths = (
            self._path.with_name(f"{stem}.errors{f'-{number}' if number > 1 else ''}.{file_format}")
            for number in count(1)
        )
        return next(path for path in paths if not path.exists() or path.read_bytes() == content)
