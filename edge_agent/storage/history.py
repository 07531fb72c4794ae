"""Converts between the buffer and the entries of its device's history."""

import sqlite3
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.device_history import (
    CashEntry,
    ChainLink,
    HistoryCursor,
    HistoryDownload,
    HistoryEntry,
    InvoiceEntry,
    SaleEntry,
)
from domain.edge_protocol import BufferOwner
from edge_agent.register import CashMove
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.outbox import record_reporting_status, truncate_text
from edge_agent.storage.receipt import BufferedReceipt, UploadState
from edge_agent.storage.receipt_ids import store_id_key
from edge_agent.storage.recovered_sales import UNRESOLVED_CONDITION, apply_recovered_sale
from edge_agent.storage.recovery_state import (
    DocumentReference,
    SkippedPages,
    advance_chain_head,
    compute_request_hash,
    read_recovery_state,
    record_loss,
)
from edge_agent.storage.unexplained_documents import remove_document, requeue_matched_sales

_MAX_CASH_ENTRIES = 100
_MAX_BACKFILL_ENTRIES = 100
_RECOVERABLE_SALES_SQL = f"""
    SELECT sequence, key, digest FROM receipts WHERE {UNRESOLVED_CONDITION}
    UNION SELECT sequence, key, digest FROM receipts WHERE upload != 'synced' AND signer != 'till'
"""


class AppendProgress(Struct, frozen=True):
    """What the buffer records once the cloud has stored a page."""

    move_numbers: tuple[int, ...] = ()
    backfill_through: int | None = None


class HistoryStore:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self._database = buffer, buffer.database

    def build_receipt_entries(self, receipts: list[BufferedReceipt]) -> list[HistoryEntry]:
        """Return an entry for each of `receipts` whose upload is not merely a poll."""
        return [self._build_entry(receipt) for receipt in receipts if receipt.upload == UploadState.PENDING]

    def build_cash_entries(self) -> dict[int, CashEntry]:
        """Return the entries of the finished cash moves that the history lacks, by move number."""
        rows = self._database.read(
            "SELECT number, request_hash, move, state, shift, cash_in_drawer, reason FROM cash_moves "
            f"WHERE NOT is_uploaded AND state != 'buffered' LIMIT {_MAX_CASH_ENTRIES}"
        )
        entries = {}
        for number, request_hash, encoded_move, state, shift, cash_in_drawer, reason in rows:
            move = msgspec.json.decode(encoded_move, type=CashMove)
            request = request_hash, move.direction, str(move.amount)
            entries[number] = CashEntry(*request, state, shift, cash_in_drawer, truncate_text(reason))
        return entries

    def build_backfill_entries(self, last_sequence: int) -> dict[int, HistoryEntry]:
        """Return entries, by sequence number, for the last unpruned receipts up to `last_sequence`."""
        receipts = self._buffer.select_receipts(
            "sequence IN (SELECT sequence FROM sales WHERE sequence <= ? ORDER BY sequence DESC LIMIT ?)",
            last_sequence,
            _MAX_BACKFILL_ENTRIES,
        )
        return {receipt.sequence: self._build_entry(receipt) for receipt in receipts}

    def record_append(
        self, cursor: HistoryCursor | None, progress: AppendProgress, connection: sqlite3.Connection
    ) -> None:
        sql = "UPDATE cash_moves SET is_uploaded = 1 WHERE number = ?"
        connection.executemany(sql, zip(progress.move_numbers))
        if progress.backfill_through is not None:
            connection.execute("UPDATE recovery SET backfill_through = ?", (progress.backfill_through,))
        if cursor:
            connection.execute("UPDATE recovery SET cursor = ?", (encode(cursor),))

    async def adopt_id_key(self, id_key: UUID) -> None:
        """Make `id_key` the buffer's ID key, unless one is stored."""

        def write_id_key(connection: sqlite3.Connection) -> None:
            if id_key == self._buffer.id_key == self._buffer.installation:
                connection.execute("UPDATE recovery SET id_key = ?", (str(id_key),))
            else:
                store_id_key(connection, id_key)
                self._buffer.id_key = id_key

        if not read_recovery_state(self._database).id_key:
            await self._database.write(write_id_key)

    async def import_entries(self, download: HistoryDownload, owner: BufferOwner) -> None:
        """Store the entries that the buffer lacks, and the cursor, in one commit."""
        now, state = self._buffer.timing.now(), read_recovery_state(self._database)
        predecessor, is_first_download = state.predecessor, not state.encoded_cursor
        # The other buffer may have sold offline. A buffer that has uploaded under format 1 is not new.
        replaces_buffer = (
            is_first_download
            and not state.backfill_through
            and any(installation != self._buffer.installation for installation in download.installations)
        )

        def write_entries(connection: sqlite3.Connection) -> None:
            if (download.entries or replaces_buffer) and not state.cursor.index and not predecessor.id_key:
                # The device has sold before the buffer that recorded `first_document`.
                connection.execute("UPDATE recovery SET first_document = NULL")
            if is_first_download and predecessor.is_drained and predecessor.owner != owner:
                # The directory was emptied to change its owner.
                connection.execute("UPDATE recovery SET loss_detected_at = NULL, first_document = NULL")
            new_count = sum(self._import_entry(connection, entry, owner.device) for entry in download.entries)
            if new_count or replaces_buffer:
                record_loss(connection, now.timestamp())
                self._apply_recovered_sales(connection)
            if download.skipped_through:
                # The cloud starts from its first page if it lacks the buffer's cursor, as it will again.
                cursor = state.skipped_pages.cursor if state.skipped_pages else state.cursor
                skipped_pages = SkippedPages(cursor, download.skipped_through)
                connection.execute("UPDATE recovery SET skipped_pages = ?", (encode(skipped_pages),))
            if download.chain_head:
                advance_chain_head(connection, download.chain_head)
            connection.execute("UPDATE recovery SET cursor = ?", (encode(download.cursor),))
            if download.is_complete:
                connection.execute("UPDATE recovery SET needs_download = 0")
                requeue_matched_sales(connection)

        await self._database.write(write_entries)

    async def import_skipped_entries(self, download: HistoryDownload, last_index: int) -> None:
        """Store the sales and cash moves of pages up to `last_index`, which precede the imported ones."""
        is_finished = download.is_complete or download.cursor.index >= last_index
        remaining_pages = None if is_finished else encode(SkippedPages(download.cursor, last_index))

        def write_entries(connection: sqlite3.Connection) -> None:
            for entry in download.entries:
                if isinstance(entry, SaleEntry):
                    self._import_sale(connection, entry, is_in_order=False)
                elif isinstance(entry, CashEntry):
                    _import_cash_move(connection, entry)
            self._apply_recovered_sales(connection)
            connection.execute("UPDATE recovery SET skipped_pages = ?", (remaining_pages,))

        await self._database.write(write_entries)

    def _apply_recovered_sales(self, connection: sqlite3.Connection) -> None:
        timestamp = self._buffer.timing.now().isoformat()
        for sequence, key, digest in connection.execute(_RECOVERABLE_SALES_SQL).fetchall():
            apply_recovered_sale(connection, sequence, key, digest, timestamp)

    def _build_entry(self, receipt: BufferedReceipt) -> HistoryEntry:
        if receipt.signer == "till":
            return self._build_invoice_entry(receipt)
        return SaleEntry(
            compute_request_hash(receipt.key, receipt.digest),
            UUID(receipt.id),
            receipt.signer,
            receipt.document,
            receipt.paper,
            truncate_text(receipt.reason) if receipt.is_refused_or_dismissed else None,
        )

    def _build_invoice_entry(self, receipt: BufferedReceipt) -> InvoiceEntry:
        rows = self._database.read(
            "SELECT signed.id, signed.unit, signed.icv, signed.hash, report_by, earlier.events "
            "FROM invoices AS signed JOIN receipts USING (sequence) "
            "JOIN invoices AS earlier ON earlier.id = signed.id AND earlier.revision <= signed.revision "
            "WHERE signed.sequence = ? ORDER BY earlier.revision",
            (receipt.sequence,),
        )
        id, unit_id, icv, hash, report_by, _ = rows[0]
        revisions = [row[-1].decode() for row in rows]
        return InvoiceEntry(UUID(id), ChainLink(unit_id, icv or 0, hash), report_by, revisions)

    def _import_entry(self, connection: sqlite3.Connection, entry: HistoryEntry, device_name: str) -> bool:
        """Return whether the buffer lacked `entry`. It has its own entries after a lost response."""
        match entry:
            case SaleEntry():
                return self._import_sale(connection, entry, is_in_order=not entry.is_rebuilt)
            case CashEntry():
                return _import_cash_move(connection, entry)
            case InvoiceEntry():
                return self._import_invoice(connection, entry, device_name)

    def _import_sale(self, connection: sqlite3.Connection, entry: SaleEntry, *, is_in_order: bool) -> bool:
        doc = entry.fiscal_doc
        has_result = bool(doc or entry.rejection_reason)
        sql = (
            f"SELECT signer = 'register' AND ({UNRESOLVED_CONDITION} OR fiscal_doc != ?) "
            "FROM receipts WHERE id = ?"
        )
        row = connection.execute(sql, (doc and encode(doc), str(entry.receipt_id))).fetchone()
        if row and not (row[0] and has_result):
            return False
        if entry.is_rebuilt:
            # Its document keeps holding sales: a resend has its ID only if the ID key was restored too.
            doc = None
        row_count = connection.execute(
            "INSERT INTO recovered_sales VALUES (?, ?, ?, ?, ?) ON CONFLICT (request_hash) DO UPDATE "
            "SET (entry, drive_serial, number) = (excluded.entry, excluded.drive_serial, excluded.number) "
            "WHERE number IS NULL AND ?",
            (
                entry.request_hash,
                encode(entry),
                doc and doc.fn_number,
                doc and doc.fiscal_doc_number,
                _encode_last_document(connection) if is_in_order and not has_result else None,
                has_result,
            ),
        ).rowcount
        if doc:
            remove_document(connection, doc)
        self._buffer.has_recovered_sales = True
        return bool(row_count)

    def _import_invoice(self, connection: sqlite3.Connection, entry: InvoiceEntry, device_name: str) -> bool:
        id, link, invoice = str(entry.invoice_id), entry.link, entry.invoice
        revisions = [events.encode() for events in entry.revisions]
        sql = "SELECT events FROM invoices WHERE id = ? ORDER BY revision"
        stored_revisions = [events for (events,) in connection.execute(sql, (id,))]
        if stored_revisions[: len(revisions)] == revisions:
            return False
        advance_chain_head(connection, link)
        # If both copies have signed this number, the cloud reports the conflict when this one is uploaded.
        if not invoice or revisions[: len(stored_revisions)] != stored_revisions:
            return True
        receipt = self._buffer.insert_invoice(connection, id, len(revisions), encode(invoice), device_name)
        connection.execute(
            "UPDATE receipts SET fiscal = 'sealed', report_by = ? WHERE sequence = ?",
            (entry.report_by, receipt.sequence),
        )
        connection.execute(
            "UPDATE receipts SET fiscal = 'dismissed' "
            "WHERE sequence IN (SELECT sequence FROM invoices WHERE id = ?)",
            (id,),
        )
        connection.executemany(
            "INSERT INTO invoices (id, revision, events) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
            [(id, revision, events) for revision, events in enumerate(revisions, 1)],
        )
        connection.execute(
            "UPDATE invoices SET sequence = ?, unit = ?, hash = ? WHERE id = ? AND revision = ?",
            (receipt.sequence, link.unit, link.hash, id, len(revisions)),
        )
        # After a fork, another invoice has this ICV.
        sql = "UPDATE OR IGNORE invoices SET icv = ? WHERE sequence = ?"
        connection.execute(sql, (invoice.icv, receipt.sequence))
        if entry.status:
            # A revision that a later entry corrects looks like a fork until that entry is imported.
            record_reporting_status(connection, receipt, replace(entry.status, forked=False))
        return True


def _import_cash_move(connection: sqlite3.Connection, entry: CashEntry) -> bool:
    sql = "SELECT 1 FROM cash_moves WHERE request_hash = ? AND state != 'buffered'"
    if connection.execute(sql, (entry.request_hash,)).fetchone():
        return False
    sql = "INSERT OR IGNORE INTO recovered_moves VALUES (?, ?, ?)"
    return bool(connection.execute(sql, (entry.request_hash, entry.shift, encode(entry))).rowcount)


def _encode_last_document(connection: sqlite3.Connection) -> bytes | None:
    row = connection.execute(
        "SELECT drive_serial, number FROM recovered_sales WHERE number IS NOT NULL "
        "ORDER BY rowid DESC LIMIT 1"
    ).fetchone()
    return encode(DocumentReference(*row)) if row else None
