"""The interface of a register driver."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Protocol

from domain.parsing import FieldError
from domain.russia import FiscalDoc, ResolvedSale
from edge_agent.register.cash import CashIntent, CashMove, CashOutcome, StoreCashIntent
from edge_agent.register.outcomes import DrivePosition, Intent, Outcome, StoreIntent
from edge_agent.register.shift import Cashier, ClosedShift, OpenedShift, ShiftTotals
from edge_agent.register.status import ArchiveScan, RegisterStatus


def get_local_time() -> datetime:
    return datetime.now().astimezone()


class RegisterDriver(Protocol):
    """Runs one call at a time. `sign` and `move_cash` return an outcome; the others raise RegisterError."""

    required_inn: str | None
    """If set, a register that is registered to another INN is refused."""

    def iter_unsupported_fields(self, sale: ResolvedSale) -> Iterator[FieldError]:
        """Yield an error for each field of `sale` that this driver can never sign. Performs no I/O."""

    async def sign(self, sale: ResolvedSale, remember: StoreIntent, earlier: Intent | None = None) -> Outcome:
        """Sign `sale`, unless the attempt that stored `earlier` already did.

        `remember` must store the intent durably, replacing any previous one. If it raises, nothing has
        been signed. While a sale has a stored intent, pass it as `earlier`, and sign no other sale
        unless the outcome has `needs_person`. Delete the intent when storing an outcome other than InDoubt.
        Cancelling this call is equivalent to a crash: recovery uses the stored intent.
        """

    async def move_cash(
        self, move: CashMove, store_intent: StoreCashIntent, stored_intent: CashIntent | None = None
    ) -> CashOutcome:
        """Record `move` once, with the same intent rules as `sign`.

        While it has a stored intent, do not close the shift: that resets the counter which resolves it.
        """

    async def status(self) -> RegisterStatus:
        """Return the register's status, and resume a printout that was waiting for paper."""

    async def acknowledged(self, fn_number: str, fiscal_doc_number: int) -> bool | None:
        """Return whether the OFD has acknowledged a document, or None if it is not on this drive."""

    async def archive_after(self, start: DrivePosition, most: int) -> ArchiveScan:
        """Return the receipts among the first `most` documents after `start`."""

    async def archive_within(self, age: timedelta) -> ArchiveScan:
        """Return a scan without receipts. `incomplete_reason` is set if one was signed within `age`."""

    async def open_shift(self, cashier: Cashier | None = None) -> OpenedShift:
        """Open a shift unless one is open, closing an expired one first. Return its opening document."""

    async def read_totals(self) -> ShiftTotals:
        """Return the register's own counters for the current shift."""

    async def x_report(self) -> None:
        """Print the shift's totals. The drive does not record this, so a lost response is an error."""

    async def z_report(self, cashier: Cashier | None = None) -> ClosedShift | None:
        """Close the shift if it is open. Return the closing document if it is the drive's last."""

    async def print_copy(self, sale: ResolvedSale, doc: FiscalDoc) -> None:
        """Print a copy of the signed `sale`. Nothing is signed."""

    async def open_drawer(self) -> None:
        """Release the cash drawer."""
