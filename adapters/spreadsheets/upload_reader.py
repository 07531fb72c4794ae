"""The console's SpreadsheetReader."""

__lazy_modules__ = [
    "adapters.spreadsheets.reader",
    "adapters.spreadsheets.sheet",
    "adapters.spreadsheets.table",
    "adapters.spreadsheets.template",
]

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import override

from msgspec.structs import replace

from adapters.spreadsheets.reader import InvoiceSpreadsheet
from adapters.spreadsheets.sheet import ReadOptions
from adapters.spreadsheets.table import SpreadsheetError
from adapters.spreadsheets.template import render_template
from domain.diagnostics import Diagnostic
from services.spreadsheets import (
    ErrorReport,
    SpreadsheetContent,
    SpreadsheetFile,
    SpreadsheetInvoice,
    SpreadsheetReader,
    UnreadableSpreadsheetError,
)

# The reader's messages name the command line's flags, for which the console has options.
_CONSOLE_PHRASES = {
    "give --date-order dmy or mdy": "set the date order under Options",
    "give --date-order": "set the date order under Options",
    "give --decimal-separator": "set the decimal separator under Options",
    "with --ignore-column": "under Options",
    "with --sheet": "under Options",
    "`fiscalflow template` writes an example": "The template has examples",
}
_COMMAND_LINE_PHRASE = re.compile("|".join(map(re.escape, _CONSOLE_PHRASES)))


class UploadReader(SpreadsheetReader):
    @override
    def read_invoices(self, file: SpreadsheetFile, max_invoice_count: int) -> SpreadsheetContent:
        spreadsheet = _open_spreadsheet(file)
        if not spreadsheet:
            raise UnreadableSpreadsheetError("The file has no invoice below its header.")
        if len(spreadsheet) > max_invoice_count:
            raise UnreadableSpreadsheetError(
                f"The file has {len(spreadsheet):,} invoices, and the limit is {max_invoice_count:,}."
                " Split it, or use `fiscalflow submit`."
            )
        invoices = [
            SpreadsheetInvoice(invoice.invoice_number, invoice.row_indexes[0] + 1, invoice.request_text)
            for invoice in spreadsheet
        ]
        return SpreadsheetContent(invoices, spreadsheet.list_notices())

    @override
    def build_error_report(
        self, file: SpreadsheetFile, errors_by_invoice: Mapping[int, Sequence[Diagnostic]]
    ) -> ErrorReport:
        spreadsheet, row_errors = _open_spreadsheet(file), {}
        for index, diagnostics in errors_by_invoice.items():
            if not 0 <= index < len(spreadsheet):
                raise UnreadableSpreadsheetError(f"The file has no invoice at index {index}.")
            invoice = spreadsheet.build_invoice(index)
            row_errors[index] = [
                replace(error, message=_replace_flags(error.message))
                for error in invoice.errors or map(invoice.locate_diagnostic, diagnostics)
            ]
        messages = {
            index: [
                f"{error.message} ({error.field})" if error.field else error.message
                for error in spreadsheet.format_errors(errors)
            ]
            for index, errors in row_errors.items()
        }
        file_format = spreadsheet.file_format
        return ErrorReport(messages, spreadsheet.render_error_report(row_errors, file_format), file_format)

    @override
    def render_template(self, issue_date: str) -> bytes:
        return render_template("xlsx", date.fromisoformat(issue_date))


def _open_spreadsheet(file: SpreadsheetFile) -> InvoiceSpreadsheet:
    options = ReadOptions(file.sheet_name, file.date_order, file.decimal_separator, file.ignored_columns)
    try:
        return InvoiceSpreadsheet(file.content, options)
    except SpreadsheetError as error:
        raise UnreadableSpreadsheetError(_replace_flags(str(error))) from None


def _replace_flags(message: str) -> str:
    return _COMMAND_LINE_PHRASE.sub(lambda match: _CONSOLE_PHRASES[match[0]], message)
