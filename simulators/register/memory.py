"""The simulator's fiscal memory: an append-only journal, so each receipt costs one write."""

from collections import Counter
from datetime import datetime
from enum import IntEnum
from pathlib import Path

import msgspec
from msgspec import Struct

VERSION = 1


class DriveDocumentType(IntEnum):
    REGISTRATION = 1
    SHIFT_OPEN = 2
    RECEIPT = 3
    SHIFT_CLOSE = 5
    CORRECTION = 31


class ReceiptLine(Struct):
    """Money is in kopecks, and the quantity in millionths."""

    name: str
    price: int
    quantity: int
    total: int
    vat_rate: str
    vat: int
    method: int
    payment_object: int
    measure: int = 0
    on_paper: bool = True
    tags: dict[int, str] = {}


class DriveDocument(Struct, frozen=True, tag="Document", kw_only=True, omit_defaults=True):
    kind: DriveDocumentType
    drive_serial: str
    registration_number: str
    inn: str
    number: int
    sign: int
    # By the register's clock, to the minute.
    signed_at: datetime
    # Offset of that clock from the drive's timer.
    skew_s: float = 0
    shift: int = 0
    receipt_number: int = 0
    operation: int = 0
    tax_system: int = 0
    total: int = 0
    lines: tuple[ReceiptLine, ...] = ()
    # Net of change.
    payments: dict[str, int] = {}
    tags: dict[int, str] = {}


class CashMovement(Struct, frozen=True, tag=True):
    amount: int
    """In kopecks: positive for a deposit, negative for a withdrawal."""


class Acknowledged(Struct, tag=True):
    count: int


class ClockMoved(Struct, tag=True):
    ahead_s: float
    skew_s: float


class _Header(Struct):
    version: int


JournalEntry = DriveDocument | CashMovement | Acknowledged | ClockMoved


class FiscalMemory:
    def __init__(self, directory: Path | None) -> None:
        self.documents: list[DriveDocument] = []
        self.acknowledged_count = 0
        self.clock_offsets = ClockMoved(0, 0)
        self.shift_opening: DriveDocument | None = None
        self.cash_balance = 0
        self.cash_movements: list[int] = []
        # The shift's totals, by "cash_in", "cash_out" or (operation, payment type).
        self.shift_totals: Counter[str | tuple[int, str]] = Counter()
        self._journal_path = directory / "fiscal-memory.jsonl" if directory else None
        if self._journal_path:
            self._load_journal(self._journal_path)

    def record_entry(self, entry: JournalEntry) -> None:
        if self._journal_path:
            _append_entry(self._journal_path, entry)
        self._apply_entry(entry)

    def _apply_entry(self, entry: JournalEntry) -> None:
        match entry:
            case Acknowledged():
                self.acknowledged_count = entry.count
            case ClockMoved():
                self.clock_offsets = entry
            case CashMovement(amount):
                self.cash_movements.append(amount)
                self.cash_balance += amount
                self.shift_totals["cash_in" if amount > 0 else "cash_out"] += abs(amount)
            case DriveDocument():
                self.documents.append(entry)
                self.cash_balance += entry.payments.get("cash", 0) * (1 if entry.operation in (1, 4) else -1)
                for payment_type, amount in entry.payments.items():
                    self.shift_totals[entry.operation, payment_type] += amount
                if not entry.operation:
                    self.shift_totals.clear()
                    self.shift_opening = entry if entry.kind is DriveDocumentType.SHIFT_OPEN else None

    def _load_journal(self, journal_path: Path) -> None:
        journal_path.parent.mkdir(parents=True, exist_ok=True)
        with journal_path.open("a+b") as file:
            file.seek(0)
            # A kill can tear the last line. That entry was never acknowledged, so discard it.
            complete_lines = file.read().rpartition(b"\n")[0]
            file.truncate(len(complete_lines) + 1 if complete_lines else 0)
        if not complete_lines:
            _append_entry(journal_path, _Header(VERSION))
            return
        header, _, entries = complete_lines.partition(b"\n")
        if (version := msgspec.json.decode(header, type=_Header).version) != VERSION:
            raise ValueError(
                f"{journal_path} has version {version}, and this program reads version {VERSION}."
            )
        for entry in msgspec.json.Decoder(JournalEntry).decode_lines(entries):
            self._apply_entry(entry)


def _append_entry(journal_path: Path, entry: Struct) -> None:
    with journal_path.open("ab") as file:
        file.write(msgspec.json.encode(entry) + b"\n")
