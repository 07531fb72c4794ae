"""A document's lines and totals, as the console shows them."""

from decimal import Decimal
from typing import NamedTuple


class BreakdownLine(NamedTuple):
    name: str
    quantity: Decimal
    price: Decimal
    vat_rate: str
    adjustment: Decimal
    """The line's charge less its discount."""
    amount: Decimal


class BreakdownTotal(NamedTuple):
    label: str
    amount: Decimal
    is_emphasized: bool = False


class Breakdown(NamedTuple):
    currency: str
    total: Decimal
    """Includes VAT. It is positive on a credit note or a refund too, as on the legal document."""
    prices_include_vat: bool
    lines: list[BreakdownLine]
    totals: list[BreakdownTotal]
    """The rows below the lines, in the order in which they add up."""
