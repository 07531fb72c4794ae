"""The outcomes of signing a sale, and the intent stored beforehand. msgspec can serialize all of them."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from enum import StrEnum
from typing import Self

from msgspec import Struct

from domain.russia import FiscalDoc
from edge_agent.register.errors import Cause, RegisterError


class DrivePosition(Struct, frozen=True):
    """The counters of a fiscal drive at one point in time."""

    drive_serial: str
    last_document: int
    shift_number: int
    last_receipt: int


class Intent(Struct, frozen=True, omit_defaults=True):
    """The register's counters just before signing. If it signed, the receipt is `last_document + 1`."""

    drive_serial: str
    last_document: int
    shift_number: int
    receipt_number: int
    register_time: datetime
    is_correction: bool = False
    task_id: str | None = None
    """The `uuid` of the ATOL Web Requests task."""

    @property
    def position(self) -> DrivePosition:
        return DrivePosition(
            self.drive_serial, self.last_document, self.shift_number, self.receipt_number - 1
        )


StoreIntent = Callable[[Intent], Awaitable[None]]


class PrintState(StrEnum):
    PRINTED = "printed"
    # The register is still printing, or will finish when it has paper.
    PENDING = "pending"
    UNKNOWN = "unknown"
    # The sale asked for no paper.
    SKIPPED = "skipped"
    REPRINTED = "reprinted"


class Signed(Struct, frozen=True, tag=True):
    doc: FiscalDoc
    paper: PrintState


class Refused(Struct, frozen=True, tag=True):
    """Not signed, and a retry on this register would fail again."""

    message: str
    code: int | None = None

    @classmethod
    def from_field(cls, path: Iterable[str | int], message: str, code: int | None = None) -> Self:
        return cls(f"{'.'.join(map(str, path))}: {message}", code)


class Postponed(Struct, frozen=True, tag=True):
    """Definitely not signed. Retry later."""

    cause: Cause
    message: str
    code: int | None = None


class InDoubt(Struct, frozen=True, tag=True):
    """Possibly signed. Keep the intent, and send this register no other sale until it is resolved.

    A retry resolves it once the register is reachable. If `needs_person` is set, only an operator
    can resolve it, and other sales may proceed.
    """

    cause: Cause
    message: str
    needs_person: bool = False


Outcome = Signed | Refused | Postponed | InDoubt


def build_failure_outcome(error: RegisterError, *, has_intent: bool) -> Postponed | InDoubt:
    """Return the outcome of an attempt that `error` ended. With an unresolved intent, it may have signed."""
    if has_intent:
        return InDoubt(error.cause, f"The sale may have been signed. {error.message}")
    return Postponed(error.cause, error.message, error.code)
