"""The template: every column, and example rows."""

from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal

from adapters.spreadsheets.columns import COLUMNS, REQUIRED_COLUMN_NAMES, Column
from adapters.spreadsheets.csv_format import render_csv
from adapters.spreadsheets.table import Cell, FileFormat
from adapters.spreadsheets.xlsx_writer import (
    DATE_FORMAT,
    DATETIME_FORMAT,
    TEXT_FORMAT,
    SheetContent,
    render_xlsx,
)

_LEADING_COLUMN_NAMES = (
    *REQUIRED_COLUMN_NAMES,
    *("line_discount", "tax_category", "exemption_code", "prices_include_tax", "environment"),
    *("invoice_type", "original_invoice_number", "reason", "buyer_name", "buyer_tax_number"),
    *(name for name, column in COLUMNS.items() if column.path[0] == "buyer_address"),
)
_NUMBER_FORMATS = {str: TEXT_FORMAT, date: DATE_FORMAT, datetime: DATETIME_FORMAT, time: "hh:mm:ss"}
_VALUE_DESCRIPTIONS = {
    str: "Text",
    Decimal: "A number",
    date: "A date",
    datetime: "A date, with or without a time",
    time: "A time, if invoice_date has none",
    bool: "true or false",
}
_SCOPES = {None: "Invoice", "line_items": "Line", "charges": "Invoice charge", "prepayments": "Prepayment"}
# Excel limits the source of a drop-down list to 255 characters.
_MAX_CHOICES_LENGTH = 255

_BUYER: dict[str, Cell] = {
    "buyer_name": "Sample Stores",
    "buyer_tax_number": "399999999800003",
    "buyer_street": "King Fahd Road",
    "buyer_building_number": "2322",
    "buyer_district": "Olaya",
    "buyer_city": "Riyadh",
    "buyer_postal_code": "12222",
    "buyer_country": "SA",
}
_CREDIT_NOTE: dict[str, Cell] = {
    "invoice_type": "381",
    "original_invoice_number": "EXAMPLE-1",
    "reason": "One chair was returned",
}
_MEDICINE: dict[str, Cell] = {"tax_category": "Z", "exemption_code": "VATEX-SA-35"}
_EXAMPLES: list[tuple[str, str, float, float, float, dict[str, Cell]]] = [
    ("EXAMPLE-1", "Office chair", 2, 350, 15, _BUYER),
    ("EXAMPLE-1", "Standing desk", 1, 1200, 15, _BUYER | {"line_discount": 100}),
    ("EXAMPLE-2", "قهوة عربية", 2, 18, 15, {"prices_include_tax": True}),
    ("EXAMPLE-3", "Paracetamol 500 mg", 3, 12.5, 0, _MEDICINE),
    ("EXAMPLE-4", "Office chair", 1, 350, 15, _BUYER | _CREDIT_NOTE),
]


def render_template(file_format: FileFormat, issue_date: date) -> bytes:
    columns = [COLUMNS[name] for name in dict.fromkeys((*_LEADING_COLUMN_NAMES, *COLUMNS))]
    header = [column.name for column in columns]
    rows = [[example.get(name, "") for name in header] for example in _iter_examples(issue_date)]
    if file_format == "csv":
        return render_csv([header, *rows])
    # In a text column, Excel keeps leading zeros and long numbers as they are typed.
    number_formats = {
        index: _NUMBER_FORMATS.get(column.value_type, "General") for index, column in enumerate(columns)
    }
    choices = {
        index: column.choices
        for index, column in enumerate(columns)
        if 0 < len(",".join(column.choices)) <= _MAX_CHOICES_LENGTH
    }
    return render_xlsx(
        SheetContent("Invoices", header, rows, number_formats=number_formats, choices=choices),
        SheetContent(
            "Columns",
            ["Column", "Belongs to", "If empty", "Value"],
            map(_describe_column, columns),
            widths={0: 32, 3: 80},
        ),
    )


def _iter_examples(issue_date: date) -> Iterator[dict[str, Cell]]:
    for number, item_name, quantity, unit_price, tax_rate, other_cells in _EXAMPLES:
        required_cells: list[Cell] = [number, issue_date, item_name, quantity, unit_price, tax_rate]
        cells = dict(zip(REQUIRED_COLUMN_NAMES, required_cells, strict=True))
        # A production key refuses these rows, so an example that is left in the file is never fiscalised.
        yield cells | other_cells | {"environment": "SANDBOX"}


def _describe_column(column: Column) -> list[Cell]:
    default = "" if column.default is None else str(column.default)
    return [
        column.name,
        _SCOPES.get(column.list_field, str(column.list_field)),
        "An error" if column.name in REQUIRED_COLUMN_NAMES else default,
        ", ".join(column.choices) or _VALUE_DESCRIPTIONS[column.value_type],
    ]
