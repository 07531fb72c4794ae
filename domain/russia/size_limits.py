"""The limits that a fiscal drive sets on the lines of one receipt."""

from collections.abc import Sequence
from typing import Protocol

from domain.russia.text import MAX_ITEM_NAME_LENGTH, MAX_PARTY_NAME_LENGTH, make_printable

MAX_ITEMS = 400

# A fiscal drive allows 30 KB per receipt. The remainder is reserved for the seller, buyer and totals.
_MAX_ITEMS_BYTES = 28_500
_ITEM_OVERHEAD_BYTES = 70
# Tags 1163, 1291, 2102 and 2106, and tag 1260 with the UUIDs of an offline permission.
# The byte limit therefore keeps a receipt under the drive's limit of 128 codes.
_MARKING_BYTES = 280
_SUPPLIER_OVERHEAD_BYTES = 52
_MAX_ITEM_BYTES = (
    _ITEM_OVERHEAD_BYTES
    + MAX_ITEM_NAME_LENGTH
    + _MARKING_BYTES
    + _SUPPLIER_OVERHEAD_BYTES
    + MAX_PARTY_NAME_LENGTH
)


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


class _Line(Protocol):
    """A line of a request or of a resolved sale."""

    @property
    def name(self) -> str: ...
    @property
    def marking(self) -> object: ...
    @property
    def supplier(self) -> _Named | None: ...


def find_size_error(items: Sequence[_Line]) -> str | None:
    """Return why `items` do not fit one receipt, or None."""
    if len(items) * _MAX_ITEM_BYTES <= _MAX_ITEMS_BYTES:
        return None
    size_bytes = _ITEM_OVERHEAD_BYTES * len(items)
    for item in items:
        size_bytes += len(make_printable(item.name, MAX_ITEM_NAME_LENGTH))
        if item.marking:
            size_bytes += _MARKING_BYTES
        if item.supplier:
            supplier_name = make_printable(item.supplier.name or "", MAX_PARTY_NAME_LENGTH)
            size_bytes += _SUPPLIER_OVERHEAD_BYTES + len(supplier_name)
    if len(items) > MAX_ITEMS:
        return f"A receipt has at most {MAX_ITEMS} lines. Split the sale."
    if size_bytes > _MAX_ITEMS_BYTES:
        return (
            f"The items take {size_bytes} bytes, over the fiscal drive's limit of {_MAX_ITEMS_BYTES}. "
            f"Shorten the names or split the sale."
        )
    return None
