"""What any driver reports about its register: the status and a scan of the drive's archive.

Alerts:
- `clock_drift`: The register's clock is over 5 minutes from this computer's.
- `drive_closed`: The fiscal drive is not in fiscal mode.
- `drive_expiry`: The fiscal drive expires within 30 days.
- `drive_full`: The fiscal drive is nearly full.
- `no_paper`: The register has no paper.
- `ofd_overdue`: The register has not reached its OFD for 2 days. After 30 it cannot sell.
"""

from collections.abc import Iterator
from datetime import date, datetime
from enum import StrEnum

from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.russia import FiscalDoc, SaleType
from edge_agent.register.errors import NO_PAPER_MESSAGE, NOT_FISCAL_MESSAGE
from edge_agent.register.outcomes import DrivePosition

_SECONDS_PER_DAY = 86_400
_OFD_WARNING_DAYS, _OFD_LIMIT_DAYS = 2, 30
_EXPIRY_WARNING_DAYS = 30
_MAX_DRIFT_S = 300

DRIVE_CLOSED_WARNING = Diagnostic("drive_closed", NOT_FISCAL_MESSAGE)
DRIVE_FULL_WARNING = Diagnostic("drive_full", "The fiscal drive is nearly full. Order a new one.")


class ShiftState(StrEnum):
    OPEN = "open"
    EXPIRED = "expired"
    CLOSED = "closed"


class RegisterStatus(Struct, frozen=True, kw_only=True):
    drive_serial: str
    """The fiscal drive's number."""
    drive_expires: date
    """The fiscal drive's last day."""
    drive_days_left: int
    """The days until then."""
    last_document: int
    """The number of the last fiscal document."""
    shift: ShiftState
    """A shift is `expired` after 24 hours."""
    has_paper: bool
    """Whether paper is loaded."""
    clock: datetime
    """The register's time."""
    clock_drift_s: int
    """In seconds, positive when the register is ahead of the host."""
    unsent_count: int
    """Documents that the OFD has not acknowledged."""
    oldest_unsent_age_s: int
    """The age of the oldest of those, in seconds."""
    warnings: tuple[Diagnostic, ...] = ()
    """The alerts that this status raises."""


class ArchiveScan(Struct, frozen=True):
    end: DrivePosition
    receipts: list[tuple[SaleType, FiscalDoc]] = []
    """Oldest first."""
    incomplete_reason: str | None = None
    """Why `receipts` may be incomplete, or None if it is complete."""


def iter_status_warnings(status: RegisterStatus) -> Iterator[Diagnostic]:
    """Yield the warnings that apply to every model. A driver adds those that its firmware reports."""
    if not status.has_paper:
        yield Diagnostic("no_paper", f"{NO_PAPER_MESSAGE}.")
    if (days := status.oldest_unsent_age_s // _SECONDS_PER_DAY) >= _OFD_WARNING_DAYS:
        yield Diagnostic(
            "ofd_overdue",
            f"The register has not reached its OFD for {days} days, and cannot sell after {_OFD_LIMIT_DAYS}. "
            f"Check its own connection and the OFD contract.",
        )
    if status.drive_days_left <= _EXPIRY_WARNING_DAYS:
        yield Diagnostic(
            "drive_expiry", f"The fiscal drive's last day is {status.drive_expires}. Replace it."
        )
    if abs(status.clock_drift_s) > _MAX_DRIFT_S:
        direction = "ahead of" if status.clock_drift_s > 0 else "behind"
        minutes = round(abs(status.clock_drift_s) / 60)
        yield Diagnostic(
            "clock_drift", f"The register's clock is {minutes} minutes {direction} this computer's."
        )
