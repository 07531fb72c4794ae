"""The buffer's record of whether it has gone back in time, and of how far it has caught up."""

import sqlite3
from hashlib import blake2b
from uuid import UUID

import msgspec
from msgspec import Struct

from adapters.sqlite.database import Database
from domain.device_history import ChainLink, HistoryCursor
from domain.edge_protocol import BufferOwner


class DocumentReference(Struct, frozen=True, array_like=True):
    drive_serial: str
    number: int


class SkippedPages(Struct, frozen=True):
    """The pages of the device's history after `cursor`, up to `last_index`."""

    cursor: HistoryCursor
    last_index: int


class BufferSummary(Struct, frozen=True):
    """What a checkpoint passes on to the buffer that replaces a lost one."""

    owner: BufferOwner | None = None
    id_key: UUID | None = None
    is_drained: bool = False
    """Every sale was signed and uploaded."""
    first_document: DocumentReference | None = None
    uploaded_through: DocumentReference | None = None
    """The cloud has each of the buffer's receipts up to this document."""


class RecoveryState(Struct, frozen=True):
    """The row of the `recovery` table. format_2.sql describes its columns."""

    encoded_cursor: bytes | None
    is_backup: int
    loss_detected_at: float | None
    needs_download: int
    id_key: str | None
    encoded_predecessor: bytes | None
    encoded_first_document: bytes | None
    encoded_search_start: bytes | None
    encoded_search_limit: bytes | None
    encoded_skipped_pages: bytes | None
    backfill_through: int

    @property
    def cursor(self) -> HistoryCursor:
        encoded = self.encoded_cursor
        return msgspec.json.decode(encoded, type=HistoryCursor) if encoded else HistoryCursor()

    @property
    def predecessor(self) -> BufferSummary:
        return msgspec.json.decode(self.encoded_predecessor or b"{}", type=BufferSummary)

    @property
    def first_document(self) -> DocumentReference | None:
        return decode_reference(self.encoded_first_document)

    @property
    def search_start(self) -> DocumentReference | None:
        return decode_reference(self.encoded_search_start)

    @property
    def search_limit(self) -> DocumentReference | None:
        return decode_reference(self.encoded_search_limit)

    @property
    def skipped_pages(self) -> SkippedPages | None:
        encoded = self.encoded_skipped_pages
        return msgspec.json.decode(encoded, type=SkippedPages) if encoded else None


def decode_reference(encoded: bytes | None) -> DocumentReference | None:
    return msgspec.json.decode(encoded, type=DocumentReference) if encoded else None


def read_recovery_state(database: Database) -> RecoveryState:
    (row,) = database.read(
        "SELECT cursor, is_backup, loss_detected_at, needs_download, id_key, predecessor, first_document, "
        "search_start, search_limit, skipped_pages, backfill_through FROM recovery"
    )
    return RecoveryState(*row)


def record_loss(connection: sqlite3.Connection, now: float) -> None:
    connection.execute("UPDATE recovery SET is_backup = 0, loss_detected_at = ?, needs_download = 1", (now,))


def advance_chain_head(connection: sqlite3.Connection, link: ChainLink) -> None:
    connection.execute(
        "INSERT INTO chain_heads VALUES (?, ?, ?) ON CONFLICT (unit) DO UPDATE "
        "SET icv = excluded.icv, hash = excluded.hash WHERE excluded.icv > icv",
        (link.unit, link.icv, link.hash),
    )


def compute_request_hash(key: str, content: bytes) -> str:
    """Identify a request in every buffer. With other `content`, a key of a lost buffer is a new request."""
    return blake2b(b"%d:%b%b" % (len(content), content, key.encode()), digest_size=16).hexdigest()
