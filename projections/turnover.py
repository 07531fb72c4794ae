"""What a document adds to the seller's turnover, by VAT rate."""

from datetime import date
from decimal import Decimal

from msgspec import Struct, field

RATE_NOT_STATED = "not stated"
"""The rate label of a prepayment that is offset on a document with several rates."""


class TurnoverPart(Struct, frozen=True, array_like=True):
    """The amounts at one VAT rate. They are negative on a credit note or a refund."""

    rate: str
    total: Decimal
    """Includes VAT, and excludes `counted_earlier`."""
    vat: Decimal
    counted_earlier: Decimal
    """An amount on this document that an earlier one counted: a prepayment, or a sale on credit."""
    vat_in_tax_currency: Decimal | None = None
    """Only on a document in another currency than its kind's `tax_currency`."""


class TaxPart(Struct, frozen=True, array_like=True):
    """The amounts of one tax treatment in the kind's `tax_currency`, signed like those of a TurnoverPart."""

    category: str
    code: str
    """The reason for an exemption, or empty."""
    net: Decimal
    vat: Decimal


class Turnover(Struct, frozen=True, omit_defaults=True):
    location: str = field(name="place")
    currency: str
    parts: tuple[TurnoverPart, ...]
    tax_parts: tuple[TaxPart, ...] = ()
    """Only for a kind that has a tax return."""
    tax_date: date | None = None
    """The day on which the VAT fell due, only if it is before the day of issue."""
