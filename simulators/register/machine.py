"""The simulated register's state: fiscal drive, clock, printer and OFD connection."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from simulators.register.memory import (
    Acknowledged,
    CashMovement,
    ClockMoved,
    DriveDocument,
    DriveDocumentType,
    FiscalMemory,
)
from simulators.register.receipts import BAD_VALUE, NO_CASH, FirmwareError, OpenReceipt

Deliver = Callable[[DriveDocument], bool]

_IDLE, _NO_PAPER, _PRINT_INTERRUPTED, _PAPER_RELOADED, _PRINTING = 0, 1, 2, 3, 5
_NO_PAPER_FILE = "no-paper"
_RECEIPT_MODES = {1: 0x08, 2: 0x28, 3: 0x18, 4: 0x38}


@dataclass(frozen=True, kw_only=True)
class Model:
    """The simulated register's identity and configuration."""

    drive_serial: str = "9999078900000001"
    serial: str = "0000000000017798"
    registration_number: str = "0000000001012345"
    inn: str = "1234567894"
    ofd_name: str = "Тестовый ОФД"
    tax_systems: int = 0x37
    first_document: int = 1
    drive_life_days: int = 1095
    ffd: Literal["1.05", "1.2"] = "1.2"
    # How the firmware handles 5%, 7% and 22%.
    new_vat_rates: Literal["accepted", "refused", "signed_as_no_vat"] = "accepted"
    replaces_vat_20: bool = False
    # Codes of tag 2108 that the firmware refuses.
    refused_units: tuple[int, ...] = ()
    # Kopecks that the register adds to a signed document's total when it reports it.
    reported_total_offset: int = 0
    # The type that FF0Ah gives for a correction. The maker's Java driver expects 14h.
    correction_type_code: int = DriveDocumentType.CORRECTION
    opening_cash: int = 100_000_00
    printing_s: float = 0


class Machine:
    def __init__(
        self, model: Model, now: Callable[[], datetime], directory: Path | None, deliver: Deliver | None
    ) -> None:
        self.model = model
        self.memory = FiscalMemory(directory)
        self.receipt: OpenReceipt | None = None
        self.ofd_online = True
        self.x_report_count = 0
        self.cancelled_receipt_count = 0
        self.drawer_open_count = 0
        # The tags of a shift report that has been begun.
        self.report_tags: dict[int, str] | None = None
        # Table 17, field 7: 1 keeps the next document off the paper, and 2 every document.
        self.skip_printing = 0
        # Numbers of the documents that were kept off the paper, and of those that were copied.
        self.unprinted_numbers: list[int] = []
        self.copied_numbers: list[int] = []
        self.printed_lines: list[str] = []
        self._now = now
        self._deliver = deliver
        self._has_paper = True
        # Lets a sandbox's user, who has no reference to this object, simulate a paper-out.
        self._no_paper_path = directory / _NO_PAPER_FILE if directory else None
        self._is_print_interrupted = False
        self._printing_until = 0.0
        self._printing_mode: int | None = None
        if not self.memory.documents:
            self._record_document(DriveDocumentType.REGISTRATION, model.first_document)

    # Test controls.

    def advance(self, seconds: float) -> None:
        """Advance both the clock and the drive's timer by `seconds`."""
        self.memory.record_entry(
            ClockMoved(self.memory.clock_offsets.ahead_s + seconds, self.memory.clock_offsets.skew_s)
        )

    def skew_clock(self, seconds: float) -> None:
        """Shift the clock by `seconds` relative to the drive's timer."""
        self.memory.record_entry(
            ClockMoved(self.memory.clock_offsets.ahead_s, self.memory.clock_offsets.skew_s + seconds)
        )

    def run_out_of_paper(self, *, while_printing: bool = False) -> None:
        self._has_paper = False
        self._is_print_interrupted |= while_printing

    def load_paper(self) -> None:
        self._has_paper = True

    # Observable state.

    def read_timer_s(self) -> float:
        return self._now().timestamp() + self.memory.clock_offsets.ahead_s

    def read_clock(self) -> datetime:
        offsets = self.memory.clock_offsets
        return self._now().replace(tzinfo=None) + timedelta(seconds=offsets.ahead_s + offsets.skew_s)

    @property
    def last_document(self) -> DriveDocument:
        return self.memory.documents[-1]

    @property
    def cash_in_drawer(self) -> int:
        return self.model.opening_cash + self.memory.cash_balance

    @property
    def has_paper(self) -> bool:
        return self._has_paper and not (self._no_paper_path and self._no_paper_path.exists())

    @property
    def expiry_date(self) -> date:
        return self.memory.documents[0].signed_at.date() + timedelta(days=self.model.drive_life_days)

    @property
    def oldest_unsent(self) -> DriveDocument | None:
        unsent = self.memory.documents[self.memory.acknowledged_count : self.memory.acknowledged_count + 1]
        return unsent[0] if unsent else None

    def has_unsent_older_than(self, days: int) -> bool:
        oldest = self.oldest_unsent
        return oldest is not None and self.read_clock() - oldest.signed_at > timedelta(days=days)

    @property
    def is_shift_expired(self) -> bool:
        opening = self.memory.shift_opening
        return opening is not None and self.read_clock() - opening.signed_at >= timedelta(hours=24)

    @property
    def submode(self) -> int:
        if self._is_print_interrupted:
            return _PAPER_RELOADED if self.has_paper else _PRINT_INTERRUPTED
        if not self.has_paper:
            return _NO_PAPER
        return _PRINTING if self.read_timer_s() < self._printing_until else _IDLE

    @property
    def mode(self) -> int:
        if self.receipt:
            return _RECEIPT_MODES[self.receipt.operation]
        # A signed receipt is reported as open until printing ends.
        if self._printing_mode and self.submode not in (_IDLE, _NO_PAPER):
            return self._printing_mode
        if not self.memory.shift_opening:
            return 4
        return 3 if self.is_shift_expired else 2

    # Operations for the command handlers.

    def require_printer(self) -> None:
        error = {_NO_PAPER: 0x6B, _PRINT_INTERRUPTED: 0x72, _PAPER_RELOADED: 0x58, _PRINTING: 0x50}.get(
            self.submode
        )
        if error:
            raise FirmwareError(error)

    def start_printing(self, operation: int = 0) -> None:
        self._printing_until = self.read_timer_s() + self.model.printing_s
        self._printing_mode = _RECEIPT_MODES.get(operation)

    def continue_printing(self) -> None:
        if not self.has_paper:
            raise FirmwareError(0x6B)
        self._is_print_interrupted = False
        self._printing_until = self.read_timer_s() + self.model.printing_s

    def open_shift(self, tags: dict[int, str]) -> DriveDocument:
        return self.sign_document(DriveDocumentType.SHIFT_OPEN, shift=self.last_document.shift + 1, tags=tags)

    def close_shift(self, tags: dict[int, str]) -> DriveDocument:
        last = self.last_document
        return self.sign_document(
            DriveDocumentType.SHIFT_CLOSE, shift=last.shift, receipt_number=last.receipt_number, tags=tags
        )

    def sign_receipt(self, receipt: OpenReceipt, payments: dict[str, int], tax_system: int) -> DriveDocument:
        if tax_system.bit_count() != 1 or not tax_system & self.model.tax_systems:
            raise FirmwareError(BAD_VALUE)
        if receipt.is_correction != ({1173, 1178} <= receipt.tags.keys()):
            raise FirmwareError(BAD_VALUE)
        if receipt.tags.get(1178, "") > self.read_clock().date().isoformat():
            raise FirmwareError(BAD_VALUE)
        if any(1222 in line.tags and 1226 not in line.tags for line in receipt.lines):
            raise FirmwareError(BAD_VALUE)
        if receipt.operation in (2, 3) and payments.get("cash", 0) > self.cash_in_drawer:
            raise FirmwareError(NO_CASH)
        return self.sign_document(
            DriveDocumentType.CORRECTION if receipt.is_correction else DriveDocumentType.RECEIPT,
            shift=self.last_document.shift,
            receipt_number=self.last_document.receipt_number + 1,
            operation=receipt.operation,
            tax_system=tax_system,
            total=receipt.total,
            lines=tuple(receipt.lines),
            payments=payments,
            tags=receipt.tags,
        )

    def move_cash(self, amount: int) -> None:
        if self.is_shift_expired:
            raise FirmwareError(0x4E)
        if not amount:
            raise FirmwareError(BAD_VALUE)
        if -amount > self.cash_in_drawer:
            raise FirmwareError(NO_CASH)
        self.memory.record_entry(CashMovement(amount))
        self.start_printing()

    def sign_document(self, kind: DriveDocumentType, **fields: Any) -> DriveDocument:
        if self.read_clock() < self.last_document.signed_at:
            raise FirmwareError(0x07)
        if kind is not DriveDocumentType.SHIFT_CLOSE:
            if self.read_clock().date() > self.expiry_date:
                raise FirmwareError(0x12)
            if self.has_unsent_older_than(days=30):
                raise FirmwareError(0x14)
        if kind in (DriveDocumentType.RECEIPT, DriveDocumentType.CORRECTION):
            if self.is_shift_expired:
                raise FirmwareError(0x16)
            if abs(self.memory.clock_offsets.skew_s - self.last_document.skew_s) > 300:
                raise FirmwareError(0x17)
        document = self._record_document(kind, self.last_document.number + 1, **fields)
        self.report_tags = None
        if self.skip_printing:
            self.unprinted_numbers.append(document.number)
            self.skip_printing = 0 if self.skip_printing == 1 else self.skip_printing
        else:
            self.start_printing(document.operation)
        return document

    def send_to_ofd(self) -> None:
        """Deliver unsent documents in order, until the OFD fails to acknowledge one."""
        memory = self.memory
        acknowledged_count = memory.acknowledged_count
        while self.ofd_online and acknowledged_count < len(memory.documents):
            if self._deliver and not self._deliver(memory.documents[acknowledged_count]):
                break
            acknowledged_count += 1
        if acknowledged_count > memory.acknowledged_count:
            memory.record_entry(Acknowledged(acknowledged_count))

    def _record_document(self, kind: DriveDocumentType, number: int, **fields: Any) -> DriveDocument:
        signed_at = self.read_clock().replace(second=0, microsecond=0)
        digest = hashlib.sha256(f"{self.model.drive_serial} {number} {signed_at}".encode()).digest()
        document = DriveDocument(
            kind=kind,
            drive_serial=self.model.drive_serial,
            registration_number=self.model.registration_number,
            inn=self.model.inn,
            number=number,
            sign=int.from_bytes(digest[:4], "big"),
            signed_at=signed_at,
            skew_s=self.memory.clock_offsets.skew_s,
            **fields,
        )
        self.memory.record_entry(document)
        return document
