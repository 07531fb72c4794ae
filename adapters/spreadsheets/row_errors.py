"""Errors that are located in a sheet."""

from msgspec import Struct

from adapters.spreadsheets.columns import Column
from adapters.spreadsheets.header import Header
from adapters.spreadsheets.table import format_column_letters
from domain.diagnostics import Diagnostic


class RowError(Struct, frozen=True):
    code: str
    message: str
    row_index: int
    column: Column | None = None

    def to_diagnostic(self, header: Header) -> Diagnostic:
        """Return a diagnostic whose field is the column's name, and whose message starts with the cell."""
        location = f"Row {self.row_index + 1}"
        if self.column in header.indexes:
            location = f"Cell {format_column_letters(header.indexes[self.column])}{self.row_index + 1}"
        return Diagnostic(self.code, f"{location}: {self.message}", self.column.name if self.column else None)
