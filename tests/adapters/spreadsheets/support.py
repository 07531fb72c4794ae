"""Builds spreadsheet files, and reads them back."""

import csv
import io
import json

import openpyxl

from adapters.spreadsheets.reader import InvoiceSpreadsheet
from adapters.spreadsheets.sheet import ReadOptions

HEADER = "invoice_number,invoice_date,item_name,quantity,unit_price,tax_rate"
_DEFAULT_CELLS = dict(zip(HEADER.split(","), ["A-1", "2027-01-03", "Chair", 2, 350, 15], strict=True))


def make_rows(*overrides):
    """Return a header, and a valid row with each of `overrides` applied."""
    titles = list({title: None for cells in (_DEFAULT_CELLS, *overrides) for title in cells})
    return [titles, *([(_DEFAULT_CELLS | cells).get(title) for title in titles] for cells in overrides)]


def make_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def make_xlsx(rows, edit_sheet=None, **number_formats):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for reference, number_format in number_formats.items():
        workbook.active[reference].number_format = number_format
    if edit_sheet:
        edit_sheet(workbook.active)
    workbook.save(output := io.BytesIO())
    return output.getvalue()


def read_results(content, **options):
    """Return for each invoice its request, or else its error messages as one string."""
    spreadsheet = InvoiceSpreadsheet(
        content.encode() if isinstance(content, str) else content, ReadOptions(**options)
    )
    return [
        " ".join(error.message for error in spreadsheet.format_errors(invoice.errors))
        or json.loads(invoice.request_text)
        for invoice in spreadsheet
    ]


def read_value(content, name, **options):
    """Return the field `name` of the first invoice or its first line, or else the error messages."""
    result = read_results(content, **options)[0]
    return result if isinstance(result, str) else (result | result["line_items"][0]).get(name)
