"""Builds an invoice request from each group of rows, and locates the server's errors in those rows.

- An invoice-level value may be in one row, in every row, or in a merged cell.
- A charge or a prepayment may share a line's row, or have its own. One that is repeated beside several lines
  counts once.
- A `discount` in several rows of an invoice might be meant for each line. It counts once if the sheet has a
  `line_discount` column or the invoice has a `total_amount`, and is an error otherwise.

Spreadsheet errors:
- `cell_ambiguous`: A repeated `discount` may be for the invoice or for each line.
- `cell_conflict`: Two cells give different values for one field of an invoice.
- `cell_invalid`: The cell cannot be read as its column's type.
- `missing`: A required cell is empty.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any

import msgspec

from adapters.spreadsheets.columns import COLUMNS, LINE_ITEMS, Column, find_column
from adapters.spreadsheets.grouping import RowGroup
from adapters.spreadsheets.numbers import RIYAL_SYMBOL
from adapters.spreadsheets.row_errors import RowError
from adapters.spreadsheets.sheet import InvoiceSheet
from adapters.spreadsheets.values import InvalidValue, format_quoted_cell
from domain.diagnostics import Diagnostic

MAX_INVOICE_ERRORS = 50

_DATE, _TIME, _DISCOUNT = COLUMNS["invoice_date"], COLUMNS["invoice_time"], COLUMNS["discount"]
_ITEM_NAME = COLUMNS["item_name"]
_MIDNIGHT = "00:00:00"

type Values = dict[Column, Any]


@dataclass(slots=True)
class SheetInvoice:
    invoice_number: str | None
    row_indexes: list[int]
    errors: list[RowError]
    request_text: str = ""
    """The request as JSON. It is empty if there are `errors`."""
    item_row_indexes: dict[str, list[int]] = field(default_factory=dict)
    """For each list in the request, the row of each item."""
    value_row_indexes: dict[Column | None, int] = field(default_factory=dict)
    """The row of each invoice-level value that the first row does not have."""

    def locate_diagnostic(self, diagnostic: Diagnostic) -> RowError:
        """Return `diagnostic` at the cell of its field, such as `line_items.2.tax_rate`."""
        path = tuple((diagnostic.field or "").split("."))
        item_rows = self.item_row_indexes.get(path[0], [])
        if len(path) > 1 and path[1].isdecimal() and int(path[1]) < len(item_rows):
            column, row_index = find_column(path[0], path[2:]), item_rows[int(path[1])]
        else:
            column = find_column(None, path)
            row_index = self.value_row_indexes.get(column, self.row_indexes[0])
        return RowError(diagnostic.code, diagnostic.message, row_index, column)


class InvoiceBuilder:
    def __init__(self, sheet: InvoiceSheet) -> None:
        self._sheet = sheet
        self._columns: dict[str | None, list[tuple[Column, int, Any]]] = {}
        for column, index in sheet.header.indexes.items():
            self._columns.setdefault(column.list_field, []).append((column, index, sheet.parsers[column]))
        self._get_invoice_cells = itemgetter(*(index for _, index, _ in self._columns[None]))
        self._required_columns = {
            list_field: [
                column
                for column in COLUMNS.values()
                if column.list_field == list_field and column.is_required and len(column.path) == 1
            ]
            for list_field in self._columns
        }

    def build_invoice(self, group: RowGroup) -> SheetInvoice:
        invoice = SheetInvoice(group.invoice_number, group.row_indexes, list(group.errors))
        if group.invoice_number is None:
            return invoice
        values = self._merge_invoice_values(invoice)
        self._check_repeated_discount(invoice, values)
        self._check_currency_symbols(invoice, values)
        self._merge_time(invoice, values)
        request = _build_object(values)
        for list_field in filter(None, self._columns):
            if items := list(self._iter_items(invoice, list_field)):
                request[list_field] = items
        if LINE_ITEMS not in request:
            self._check_required_cells(invoice, invoice.row_indexes[0], LINE_ITEMS, {})
        del invoice.errors[MAX_INVOICE_ERRORS:]
        if not invoice.errors:
            invoice.request_text = msgspec.json.encode(_normalize_request(request)).decode()
        return invoice

    def _parse_cells(self, invoice: SheetInvoice, row_index: int, list_field: str | None) -> Values:
        row, values = self._sheet.rows[row_index], {}
        for column, column_index, parse_cell in self._columns[list_field]:
            if (cell := row[column_index]) != "" and (value := parse_cell(cell)) is not None:
                values[column] = value
                if type(value) is InvalidValue:
                    invoice.errors.append(RowError("cell_invalid", value.message, row_index, column))
        return values

    def _check_required_cells(
        self, invoice: SheetInvoice, row_index: int, list_field: str | None, values: Values
    ) -> None:
        for column in self._required_columns[list_field]:
            if column not in values:
                invoice.errors.append(RowError("missing", "A value is required.", row_index, column))

    def _merge_invoice_values(self, invoice: SheetInvoice) -> Values:
        """Return the invoice-level values. Each may be in any of the rows, or be repeated."""
        first_index, *other_indexes = invoice.row_indexes
        values = self._parse_cells(invoice, first_index, None)
        first_cells = self._get_invoice_cells(self._sheet.rows[first_index])
        for row_index in other_indexes:
            if self._get_invoice_cells(self._sheet.rows[row_index]) == first_cells:
                continue
            for column, value in self._parse_cells(invoice, row_index, None).items():
                if column not in values:
                    values[column], invoice.value_row_indexes[column] = value, row_index
                elif value != values[column] and InvalidValue not in (type(value), type(values[column])):
                    earlier_index = invoice.value_row_indexes.get(column, first_index)
                    message = (
                        f"{format_quoted_cell(self._sheet.get_cell(row_index, column))} differs from "
                        f"{format_quoted_cell(self._sheet.get_cell(earlier_index, column))} "
                        "in an earlier row. An invoice has one value in this column."
                    )
                    invoice.errors.append(RowError("cell_conflict", message, row_index, column))
        self._check_required_cells(invoice, first_index, None, values)
        return values

    def _check_repeated_discount(self, invoice: SheetInvoice, values: Values) -> None:
        """Reject a discount in several rows, which could be one per line, unless the sheet settles it."""
        if (
            values.get(_DISCOUNT, "0") == "0"
            or COLUMNS["line_discount"] in self._sheet.header.indexes
            or COLUMNS["total_amount"] in values
        ):
            return
        row_indexes = [
            index for index in invoice.row_indexes if self._sheet.parse_cell(index, _DISCOUNT) is not None
        ]
        if len(row_indexes) > 1:
            message = (
                "The discount is in several rows. Give the invoice's discount in one row, "
                "or each line's in the column line_discount."
            )
            invoice.errors.append(RowError("cell_ambiguous", message, row_indexes[1], _DISCOUNT))

    def _check_currency_symbols(self, invoice: SheetInvoice, values: Values) -> None:
        if (currency := str(values.get(COLUMNS["currency"], "SAR")).upper()) == "SAR":
            return
        for column in self._sheet.header.indexes:
            if column.value_type is Decimal and column.name != "exchange_rate":
                for row_index in invoice.row_indexes:
                    cell = self._sheet.get_cell(row_index, column)
                    if isinstance(cell, str) and RIYAL_SYMBOL.search(cell):
                        message = f"{format_quoted_cell(cell)} is in riyals, but the currency is {currency}."
                        invoice.errors.append(RowError("cell_conflict", message, row_index, column))

    def _merge_time(self, invoice: SheetInvoice, values: Values) -> None:
        issue_time, issued_at = values.pop(_TIME, None), values.get(_DATE)
        if isinstance(issue_time, str) and isinstance(issued_at, str):
            day, _, included_time = issued_at.partition("T")
            values[_DATE] = f"{day}T{issue_time}"
            if included_time not in ("", issue_time):
                message = f"{issue_time} differs from {included_time} in invoice_date."
                row_index = invoice.value_row_indexes.get(_TIME, invoice.row_indexes[0])
                invoice.errors.append(RowError("cell_conflict", message, row_index, _TIME))

    def _iter_items(self, invoice: SheetInvoice, list_field: str) -> Iterator[dict[str, Any]]:
        item_rows = invoice.item_row_indexes[list_field] = []
        seen_items = set()
        for row_index in invoice.row_indexes:
            values = self._parse_cells(invoice, row_index, list_field)
            if _is_placeholder(values.items()):
                continue
            if list_field != LINE_ITEMS and self._sheet.parse_cell(row_index, _ITEM_NAME) is not None:
                # Exports repeat an invoice's charge or prepayment beside each of its lines.
                if (key := tuple(values.items())) in seen_items:
                    continue
                seen_items.add(key)
            self._check_required_cells(invoice, row_index, list_field, values)
            item_rows.append(row_index)
            item = _build_object(values)
            if item.get("charge") == {"amount": "0"}:
                del item["charge"]
            yield item


def _is_placeholder(values: Iterable[tuple[Column, object]]) -> bool:
    """Return whether `values` has only the zeros and rates that exports write for an absent item."""
    return all(
        column.is_tax_rate or (value == "0" and column.value_type is Decimal) for column, value in values
    )


def _build_object(values: Values) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for column, value in values.items():
        if column.value_type is datetime and isinstance(value, str) and "T" not in value:
            # The current time would make each run a different invoice.
            value = f"{value}T{_MIDNIGHT}"
        target = result
        for name in column.path[:-1]:
            target = target.setdefault(name, {})
        target[column.path[-1]] = value
    return result


def _normalize_request(request: dict[str, Any]) -> dict[str, Any]:
    if request.get("discount", {}).keys() == {"amount"}:
        request["discount"] = request["discount"]["amount"]
    # Multi-currency exports give riyals a rate of 1, which the request does not allow.
    if request.get("exchange_rate") == "1" and request.get("currency", "SAR").upper() == "SAR":
        del request["exchange_rate"]
    return request
