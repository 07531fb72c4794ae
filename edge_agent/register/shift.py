"""A shift's cashier, its opening and closing documents, and its totals."""

from datetime import datetime
from decimal import Decimal
from typing import Self

from msgspec import Struct

from domain.russia import PaymentType, ResolvedSale
from edge_agent.register.outcomes import PrintState


class Cashier(Struct, frozen=True):
    name: str
    """Only characters that the drive supports."""
    inn: str | None = None

    @classmethod
    def from_sale(cls, sale: ResolvedSale) -> Self | None:
        return cls(name, sale.cashier_inn) if (name := sale.printed_cashier) else None


class OpenedShift(Struct, frozen=True):
    """The fiscal document that opened a shift."""

    shift_number: int
    """The shift's number."""
    fn_number: str
    """The fiscal drive's number."""
    fiscal_doc_number: int
    """The document's number."""
    fiscal_sign: str
    """Its fiscal sign."""
    fiscal_datetime: datetime
    """Its time."""
    paper: PrintState
    """`pending` means that the register will finish the printout when it has paper."""


class ClosedShift(Struct, frozen=True):
    """The fiscal document that closed a shift."""

    shift_number: int
    """The shift's number."""
    receipts: int
    """The number of receipts in the shift."""
    fn_number: str
    """The fiscal drive's number."""
    fiscal_doc_number: int
    """The document's number."""
    fiscal_sign: str
    """Its fiscal sign."""
    fiscal_datetime: datetime
    """Its time."""
    paper: PrintState
    """`pending` means that the register will finish the printout when it has paper."""


class ShiftTotals(Struct, frozen=True, kw_only=True):
    """The register's money counters. Closing the shift resets all but `cash_in_drawer`."""

    is_open: bool
    """Whether the shift is open."""
    shift_number: int
    """The shift's number."""
    cash_in_drawer: Decimal
    """The cash in the drawer."""
    cash_in: Decimal
    """The shift's deposits."""
    cash_out: Decimal
    """The shift's withdrawals."""
    sales: dict[PaymentType, Decimal]
    """Sales by payment type, net of change. ATOL and the simulated registers include corrections."""
    refunds: dict[PaymentType, Decimal]
    """Refunds by payment type."""
