"""The register's signing queue. Each update is conditional, because an operator may decide concurrently."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from domain.russia import FiscalDoc
from edge_agent.register import DrivePosition, InDoubt, Intent, Outcome, Postponed, Refused, Signed
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.receipt import BufferedReceipt, OfdState
from edge_agent.storage.unexplained_documents import DriveSearch, record_search

# Incrementing `revision` prevents an upload in progress from marking this change as uploaded.
SCHEDULE_UPLOAD_ASSIGNMENTS = """
    revision = revision + 1,
    due = CASE WHEN upload IN ('pending', 'synced') THEN 0 END,
    upload = CASE upload WHEN 'synced' THEN 'pending' ELSE upload END
"""
SIGNED_ASSIGNMENTS = f"""
    fiscal = 'signed', fiscal_doc = :doc, paper = :paper, ofd = 'waiting', intent = NULL, reason = NULL,
    likely_doc = NULL, {SCHEDULE_UPLOAD_ASSIGNMENTS}
"""
_AWAITING_SIGNATURE_CONDITION = "fiscal IN ('queued', 'in_doubt')"
_UNVERIFIED_CONDITION = (
    f"fiscal != 'signed' AND {_AWAITING_SIGNATURE_CONDITION} AND signer = 'register' AND intent IS NULL "
    "AND likely_doc IS NULL"
)
_ADVANCE_POSITION_SQL = """
    INSERT OR REPLACE INTO register SELECT 1, ?, ?, ?, ?
    WHERE NOT EXISTS (SELECT 1 FROM register WHERE drive_serial = ? AND last_document >= ?)
"""


class SaleHold(Struct, frozen=True):
    sequence: int
    reason: str
    likely_document: FiscalDoc | None = None


class ConcurrentDecisionError(Exception):
    """An operator decided the sale while a register call was in progress."""


def decode_intent(receipt: BufferedReceipt) -> Intent | None:
    return msgspec.json.decode(receipt.intent, type=Intent) if receipt.intent else None


def _bind_inn(inn: str, connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("UPDATE shop SET inn = ? WHERE inn IS NOT ?", (inn, inn)).rowcount)


class SignQueue:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer

    def find_next_sale(self, after_sequence: int = 0) -> BufferedReceipt | None:
        """Return the next sale to sign. A sale with an unresolved intent precedes all others."""
        return self.find_closing_sale() or self._buffer.find_receipt(
            "fiscal != 'signed' AND fiscal = 'queued' AND signer = 'register' AND sequence > ? "
            "ORDER BY sequence",
            after_sequence,
        )

    def find_closing_sale(self) -> BufferedReceipt | None:
        return self._buffer.find_receipt("intent IS NOT NULL AND for_person IS NOT 1")

    def iter_unverified_sales(self, last_sequence: int) -> Iterator[BufferedReceipt]:
        """Yield the waiting sales up to `last_sequence` that only the buffer shows to be unsigned."""
        return self._buffer.iter_receipts(f"{_UNVERIFIED_CONDITION} AND sequence <= {last_sequence:d}")

    def list_decided_documents(self) -> set[tuple[str, int]]:
        """Return the drive serial and number of each document that an operator may have entered.

        Such a decision does not advance the stored position.
        """
        docs = (
            receipt.document for receipt in self._buffer.iter_receipts("paper IN ('unknown', 'reprinted')")
        )
        return {(doc.fn_number, doc.fiscal_doc_number) for doc in docs if doc}

    def is_recovered_document(self, doc: FiscalDoc) -> bool:
        sql = "SELECT 1 FROM recovered_sales WHERE drive_serial = ? AND number = ?"
        return bool(self._buffer.database.read(sql, (doc.fn_number, doc.fiscal_doc_number)))

    def get_position(self) -> DrivePosition | None:
        """Return the stored register position, or None if none has been stored yet."""
        rows = self._buffer.database.read("SELECT * FROM register")
        return DrivePosition(*rows[0][1:]) if rows else None

    async def hold_sales(
        self, holds: list[SaleHold], search: DriveSearch, end_position: DrivePosition
    ) -> None:
        """Store `holds`, `search` and `end_position` in one commit.

        Otherwise a search after a crash could assign one likely document to a second sale.
        """
        updates = [self._build_hold_update(hold, is_matched=False) for hold in holds]
        await self._advance_position(
            end_position, [*updates, partial(record_search, search, self._buffer.timing.now())]
        )

    async def hold_matched_sale(self, hold: SaleHold) -> None:
        """Hold a sale that matches an unexplained document, until the next download or a decision."""
        await self._buffer.database.write(self._build_hold_update(hold, is_matched=True))

    def _build_hold_update(self, hold: SaleHold, *, is_matched: bool) -> Callable[[sqlite3.Connection], bool]:
        return self._buffer.build_update(
            hold.sequence,
            _UNVERIFIED_CONDITION,
            "fiscal = 'in_doubt', for_person = 1, reason = :detail, likely_doc = :doc, is_matched = :matched",
            "receipt_held",
            detail=hold.reason,
            doc=hold.likely_document and encode(hold.likely_document),
            matched=is_matched,
        )

    async def store_intent(self, receipt: BufferedReceipt, intent: Intent) -> None:
        assignments = "fiscal = 'queued', reason = NULL, for_person = NULL, intent = :intent"
        update = self._buffer.build_update(
            receipt.sequence, _AWAITING_SIGNATURE_CONDITION, assignments, intent=encode(intent)
        )
        if not await self._advance_position(intent.position, [update]):
            raise ConcurrentDecisionError

    async def record_outcome(self, receipt: BufferedReceipt, outcome: Outcome) -> None:
        update = self._buffer.update_receipt
        match outcome:
            case Signed(doc, paper):
                values = {"doc": encode(doc), "paper": paper, "detail": f"document {doc.fiscal_doc_number}"}
                signed_update = self._buffer.build_update(
                    receipt.sequence, "fiscal != 'signed'", SIGNED_ASSIGNMENTS, "receipt_signed", **values
                )
                new_position = DrivePosition(
                    doc.fn_number, doc.fiscal_doc_number, doc.shift_number, doc.receipt_number
                )
                await self._advance_position(new_position, [signed_update, partial(_bind_inn, doc.inn)])
            case Refused(message):
                assignments = (
                    f"fiscal = 'refused', reason = :detail, intent = NULL, {SCHEDULE_UPLOAD_ASSIGNMENTS}"
                )
                await update(
                    receipt, _AWAITING_SIGNATURE_CONDITION, assignments, "receipt_refused", detail=message
                )
            case InDoubt(_, message, needs_operator):
                condition = "intent IS NOT NULL AND (reason, for_person) IS NOT (:detail, :person)"
                assignments = "fiscal = 'in_doubt', reason = :detail, for_person = :person"
                await update(
                    receipt, condition, assignments, "receipt_in_doubt", detail=message, person=needs_operator
                )
            case Postponed(_, message):
                condition = (
                    f"{_AWAITING_SIGNATURE_CONDITION} AND (intent IS NOT NULL OR reason IS NOT :detail)"
                )
                await update(
                    receipt, condition, "fiscal = 'queued', reason = :detail, intent = NULL", detail=message
                )

    async def mark_pending_printed(self) -> None:
        for receipt in self._buffer.select_receipts("paper = 'pending'"):
            await self._buffer.update_receipt(receipt, "1", "paper = 'printed'")

    async def mark_reprinted(self, receipt: BufferedReceipt) -> None:
        await self._buffer.update_receipt(receipt, "1", "paper = 'reprinted'", "receipt_reprinted")

    def list_unacknowledged(self) -> list[BufferedReceipt]:
        return self._buffer.select_receipts("ofd = 'waiting' ORDER BY sequence", limit=100)

    async def record_ofd_state(self, receipt: BufferedReceipt, ofd: OfdState) -> None:
        # The cloud already holds the sale and its sign, so this upload is due without being `pending`.
        assignments = (
            "ofd = :ofd, revision = revision + 1, due = CASE upload WHEN 'synced' THEN 0 ELSE due END"
        )
        await self._buffer.update_receipt(receipt, "1", assignments, ofd=ofd)

    async def _advance_position(
        self, position: DrivePosition, updates: Iterable[Callable[[sqlite3.Connection], bool]]
    ) -> int:
        """Commit `position` with the `updates` that account for it, and return how many were applied."""

        def write_updates(connection: sqlite3.Connection) -> int:
            connection.execute(
                _ADVANCE_POSITION_SQL, (*astuple(position), position.drive_serial, position.last_document)
            )
            return sum(update(connection) for update in updates)

        return await self._buffer.database.write(write_updates)
