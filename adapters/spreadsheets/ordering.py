"""Orders invoices so that the server has each one before the documents that refer to it.

Invoices are sent in the file's order. If one refers to a later one, the order is by type instead: prepayment
invoices, invoices, debit notes, credit notes.
"""

from collections.abc import Iterator

from adapters.spreadsheets.columns import COLUMNS
from adapters.spreadsheets.grouping import RowGroup
from adapters.spreadsheets.sheet import InvoiceSheet
from domain.zatca.fields import normalize_invoice_number
from domain.zatca.references import split_numbers

# An invoice settles prepayment invoices, a debit note adds to an invoice, and a credit note reduces either.
_RANKS = {"386": 0, "388": 1, "383": 2, "381": 3}
_REFERENCE_COLUMNS = (COLUMNS["original_invoice_number"], COLUMNS["prepayment_invoice_number"])


def sort_groups(sheet: InvoiceSheet, groups: list[RowGroup]) -> list[RowGroup]:
    """Keep the file's order, unless an invoice refers to a later one, as in an export with the newest first.

    The server compares a note with its original only if it already has the original.
    """
    last_indexes = {group.invoice_number: index for index, group in enumerate(groups)}
    has_forward_reference = any(
        last_indexes.get(number, index) > index
        for index, group in enumerate(groups)
        for number in _iter_references(sheet, group)
    )
    if not has_forward_reference:
        return groups
    return sorted(groups, key=lambda group: _RANKS.get(group.invoice_type or "", 0))


def _iter_references(sheet: InvoiceSheet, group: RowGroup) -> Iterator[str]:
    for column in filter(sheet.parsers.__contains__, _REFERENCE_COLUMNS):
        for row_index in group.row_indexes:
            if isinstance(text := sheet.parse_cell(row_index, column), str):
                for number in (text, *split_numbers(text)):
                    yield str(normalize_invoice_number(number))
