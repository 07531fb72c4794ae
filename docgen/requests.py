"""Renders the fields of an invoice, of a sale and of a spreadsheet, with their error and warning codes."""

from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal

from adapters.spreadsheets.columns import COLUMNS, REQUIRED_COLUMN_NAMES, Column
from adapters.spreadsheets.header import _ALIASES
from docgen.markdown import format_code, format_table
from docgen.models import format_default, render_models
from docgen.source import read_module_details, render_section
from domain.russia import Sale
from domain.zatca.codes import EXEMPTIONS
from domain.zatca.currency_rules import _FLOATING_RANGES, _PEGGED_RATES
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest

_COLUMN_TYPE_NAMES = {
    str: "text",
    Decimal: "number",
    bool: "flag",
    date: "date",
    time: "time",
    datetime: "date and time",
}


def render_invoice_fields() -> Iterator[str]:
    yield read_module_details("domain/zatca/fields.py")
    yield "## Request"
    yield from render_models(InvoiceRequest)
    yield "## Seller file"
    yield from render_models(Seller)
    yield "## Exemption codes"
    yield format_table(
        ("`exemption_code`", "`tax_category`", "Default `exemption_reason`"),
        [
            (format_code(code), format_code(category), reason)
            for code, (category, reason) in EXEMPTIONS.items()
        ],
    )
    yield "## Exchange rates"
    yield read_module_details("domain/zatca/currency_rules.py")
    yield format_table(
        ("Currency", "Expected SAR for one unit"),
        [(currency, f"{rate}, pegged") for currency, rate in _PEGGED_RATES.items()]
        + [(currency, f"{low} to {high}") for currency, (low, high) in _FLOATING_RANGES.items()],
    )
    yield from _render_codes("Invoice", read_module_details("domain/zatca/rules.py"))


def render_sale_fields() -> Iterator[str]:
    yield read_module_details("domain/russia/fields.py")
    yield "## Request"
    yield from render_models(Sale)
    yield "## Printed text"
    yield read_module_details("domain/russia/text.py")
    yield from _render_codes("Receipt")


def _render_codes(kind: str, introduction: str = "") -> Iterator[str]:
    yield "## Error codes"
    yield introduction
    yield "See also the [codes of every kind of document](http-api.md#error-and-warning-codes)."
    yield render_section(f"{kind} errors")
    yield "## Warning codes"
    yield render_section(f"{kind} warnings")


def render_spreadsheet_columns() -> Iterator[str]:
    yield "## Columns"
    yield read_module_details("adapters/spreadsheets/columns.py")
    yield format_table(
        ("Column", "Type", "Default", "[Request field](invoice-fields.md)", "Other accepted titles"),
        map(_build_column_row, COLUMNS.values()),
    )
    for title, module_name in (
        ("Titles", "header"),
        ("Rows", "grouping"),
        ("Repeated values", "invoices"),
        ("Order of submission", "ordering"),
        ("Files", "reader"),
        ("Numbers", "numbers"),
        ("Dates", "dates"),
        ("Other values", "values"),
    ):
        yield f"## {title}"
        yield read_module_details(f"adapters/spreadsheets/{module_name}.py")
    yield "## Error codes"
    yield render_section("Spreadsheet errors")


def _build_column_row(column: Column) -> tuple[str, ...]:
    default = str(column.default) if isinstance(column.default, Decimal) else column.default
    path = ".".join([f"{column.list_field}[]", *column.path] if column.list_field else column.path)
    is_request_field = column.list_field or column.path[0] in InvoiceRequest.model_fields
    return (
        format_code(column.name),
        _COLUMN_TYPE_NAMES[column.value_type],
        format_default(
            default if isinstance(default, str | bool) else None,
            is_required=column.name in REQUIRED_COLUMN_NAMES,
        ),
        format_code(path) if is_request_field else "",
        format_code(*_ALIASES.get(column.name, ())),
    )
