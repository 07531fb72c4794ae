"""Groups a sheet's rows into invoices.

A row is one line of an invoice. Rows with the same `invoice_number` and `invoice_type` form one invoice,
wherever they are. A row with only line cells continues the invoice above it. Empty rows, repeated headers and
rows labelled `Total` are skipped.

An invoice that is cleared without one of its lines cannot be withdrawn. So a row whose invoice is uncertain
also blocks each invoice to which it might belong.

Spreadsheet errors:
- `row_invalid`: A CSV row has more cells than the header. Quote each value that contains the delimiter.
- `row_uncertain`: A faulty row may belong to this invoice, so it is not sent.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal

from adapters.spreadsheets.columns import COLUMNS
from adapters.spreadsheets.row_errors import RowError
from adapters.spreadsheets.sheet import InvoiceSheet
from adapters.spreadsheets.table import is_blank
from adapters.spreadsheets.values import InvalidValue, Value

_NUMBER, _TYPE, _DATE = COLUMNS["invoice_number"], COLUMNS["invoice_type"], COLUMNS["invoice_date"]
_ITEM_NAME, _TAX_RATE = COLUMNS["item_name"], COLUMNS["tax_rate"]
_TOTAL_LABEL = re.compile(r"\s*((grand |sub-? ?)?totals?|sum|(ال)?[إا]جمالي( العام)?|(ال)?مجموع)[\s:]*", re.I)


@dataclass(eq=False, slots=True)
class RowGroup:
    """The rows of one invoice, in file order."""

    invoice_number: str | None
    invoice_type: str | None = None
    row_indexes: list[int] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)


class RowGrouper:
    def __init__(self, sheet: InvoiceSheet) -> None:
        self._sheet, self._parse_cell = sheet, sheet.parse_cell
        self._groups_by_number: defaultdict[str, dict[str | None, RowGroup]] = defaultdict(dict)
        self._groups_by_row: dict[int, RowGroup] = {}
        self.total_row_indexes: list[int] = []

    def group_rows(self) -> list[RowGroup]:
        """Return the groups in the order of their first rows."""
        sheet, group = self._sheet, None
        header_row = sheet.rows[sheet.header.row_index]
        for row_index in sheet.data_row_indexes:
            number = self._parse_cell(row_index, _NUMBER)
            if sheet.rows[row_index] == header_row or (number is None and self._is_empty(row_index)):
                continue
            if self._is_total(row_index, number):
                self.total_row_indexes.append(row_index)
                continue
            if isinstance(number, str) and row_index not in sheet.overlong_row_indexes:
                group = self._select_group(row_index, number, group)
            elif group is None or not self._is_continuation(row_index):
                group = RowGroup(None, errors=[self._describe_unassigned_row(row_index, number)])
            group.row_indexes.append(row_index)
            self._groups_by_row[row_index] = group
        self._block_neighbors_of_unassigned_rows()
        self._block_uncertain_types()
        return list(dict.fromkeys(self._groups_by_row.values()))

    def _is_empty(self, row_index: int) -> bool:
        """Return whether the row has only what is filled down below the data: zeros, rates and codes."""
        return not any(self._sheet.rows[row_index]) or all(
            (value := self._parse_cell(row_index, column)) is None
            or (column.value_type is Decimal and value == "0")
            or column.is_tax_rate
            or column.choices
            or (column.default is not None and column.value_type is not Decimal)
            for column in self._sheet.header.indexes
        )

    def _is_total(self, row_index: int, number: Value | InvalidValue) -> bool:
        if number is not None and not (isinstance(number, str) and _TOTAL_LABEL.fullmatch(number)):
            return False
        if isinstance(self._parse_cell(row_index, _DATE), str) or self._is_line_named_total(row_index):
            return False
        item_name = self._parse_cell(row_index, _ITEM_NAME)
        if item_name is not None and not (isinstance(item_name, str) and _TOTAL_LABEL.fullmatch(item_name)):
            return False
        return any(
            isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) for cell in self._sheet.rows[row_index]
        )

    def _is_line_named_total(self, row_index: int) -> bool:
        """Return whether the row could be either a total or the sale of an item that is named Total."""
        item_name = self._parse_cell(row_index, _ITEM_NAME)
        return (
            isinstance(item_name, str)
            and _TOTAL_LABEL.fullmatch(item_name) is not None
            and self._parse_cell(row_index, _TAX_RATE) in ("0", "5", "15")
        )

    def _is_continuation(self, row_index: int) -> bool:
        """Return whether the row has only line cells, as when an export gives the others once per invoice."""
        if row_index in self._sheet.overlong_row_indexes or self._is_line_named_total(row_index):
            return False
        return all(
            column.list_field or is_blank(self._sheet.rows[row_index][column_index])
            for column, column_index in self._sheet.header.indexes.items()
        )

    def _select_group(self, row_index: int, number: str, previous_group: RowGroup | None) -> RowGroup:
        groups = self._groups_by_number[number]
        invoice_type = self._parse_cell(row_index, _TYPE)
        if invoice_type is None and groups and self._parse_cell(row_index, _DATE) is None:
            if previous_group and previous_group.invoice_number == number:
                return previous_group
            if len(groups) == 1:
                return next(iter(groups.values()))
        key = None if isinstance(invoice_type, InvalidValue) else str(invoice_type or _TYPE.default)
        if key not in groups:
            groups[key] = RowGroup(number, key)
        return groups[key]

    def _describe_unassigned_row(self, row_index: int, number: Value | InvalidValue) -> RowError:
        if row_index in self._sheet.overlong_row_indexes:
            message = (
                "The row has more cells than the header. "
                f"Put quotation marks around each value that contains {self._sheet.table.delimiter!r}."
            )
            return RowError("row_invalid", message, row_index)
        if isinstance(number, InvalidValue):
            return RowError("cell_invalid", number.message, row_index, _NUMBER)
        return RowError("missing", "The cell is empty. Fill it, or delete the row.", row_index, _NUMBER)

    def _block_neighbors_of_unassigned_rows(self) -> None:
        rows = list(self._groups_by_row.items())
        for ordered_rows in (rows, reversed(rows)):
            neighbor = None
            for row_index, group in ordered_rows:
                if group.invoice_number is not None:
                    neighbor = group
                elif neighbor and not neighbor.errors and self._may_belong_to(row_index, neighbor):
                    self._block_group(neighbor, row_index)
        for row_index in self._sheet.overlong_row_indexes & self._groups_by_row.keys():
            for group in self._groups_by_number.get(str(self._parse_cell(row_index, _NUMBER)), {}).values():
                self._block_group(group, row_index)

    def _may_belong_to(self, row_index: int, group: RowGroup) -> bool:
        issued_at = self._parse_cell(row_index, _DATE)
        return not isinstance(issued_at, str) or issued_at == self._parse_cell(group.row_indexes[0], _DATE)

    def _block_group(self, group: RowGroup, row_index: int) -> None:
        if not group.errors:
            message = (
                f"Row {row_index + 1} of the submitted file has an error, and may belong to this invoice."
            )
            group.errors.append(RowError("row_uncertain", message, group.row_indexes[0]))

    def _block_uncertain_types(self) -> None:
        """Block invoices that share their number with a row whose type is invalid, or blank by mistake."""
        for groups in self._groups_by_number.values():
            if len(groups) == 1:
                continue
            for row_index in [index for group in groups.values() for index in group.row_indexes]:
                invoice_type, own_group = self._parse_cell(row_index, _TYPE), self._groups_by_row[row_index]
                if isinstance(invoice_type, InvalidValue):
                    other_groups = [group for group in groups.values() if group is not own_group]
                elif invoice_type is None and self._parse_cell(row_index, _DATE) is not None:
                    other_groups = [
                        group
                        for group in groups.values()
                        if group is not own_group and self._may_belong_to(row_index, group)
                    ]
                    if other_groups:
                        message = "The cell is empty, and a row with the same number and date has a type."
                        own_group.errors.append(RowError("missing", message, row_index, _TYPE))
                else:
                    continue
                for group in other_groups:
                    self._block_group(group, row_index)
