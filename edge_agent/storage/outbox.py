"""The upload queue: selects the receipts that are due, and records the result of each upload."""

import sqlite3
from collections.abc import Callable, Sequence
from datetime import datetime
from uuid import UUID

from msgspec import Raw, Struct

from domain.edge_protocol import Upload, UploadResult
from domain.zatca.unit_protocol import ReportingStatus
from edge_agent.policy import EdgePolicy
from edge_agent.storage.buffer import PAGE_SIZE, Buffer, encode
from edge_agent.storage.receipt import BufferedReceipt, FiscalState, OfdState, UploadState

# Small enough to upload within the timeout on a slow connection. A larger receipt is sent alone.
BATCH_BYTES = 256 * 1024
_MAX_POLL_DELAY_SECONDS = 600
_MAX_TEXT_LENGTH = 1000
_SIGNED_AFTER_DISMISSAL_MESSAGE = (
    "The cloud signed it although it was dismissed. If it was sold again, refund one."
)
_FISCAL_STATE_BY_STATUS = {"CLEARED": FiscalState.SIGNED, "REJECTED": FiscalState.REFUSED}


class UploadFailure(Struct, frozen=True):
    message: str
    counts_as_attempt: bool


class Outbox:
    def __init__(self, buffer: Buffer, policy: EdgePolicy) -> None:
        self._buffer, self._policy, self._timing = buffer, policy, buffer.timing

    def build_due_batch(
        self, max_count: int, max_bytes: int = BATCH_BYTES
    ) -> list[tuple[BufferedReceipt, Raw]]:
        """Return the due receipts with their encoded uploads: those without a failure first, oldest first."""
        select, now = self._buffer.select_receipts, self._timing.get_unix_time()
        # No delay is longer than this, so a later due time means that the clock was set back.
        max_due_time = now + max(_MAX_POLL_DELAY_SECONDS, self._policy.backoff_max_seconds)
        receipts = select("due <= ? ORDER BY due, sequence", now, limit=max_count) or select(
            "due > ? ORDER BY due, sequence", max_due_time, limit=max_count
        )
        batch: list[tuple[BufferedReceipt, Raw]] = []
        batch_bytes = 0
        for receipt in receipts:
            upload = self._encode_upload(receipt)
            if (batch_bytes := batch_bytes + len(upload)) > max_bytes and batch:
                break
            batch.append((receipt, upload))
        return batch

    def find_oldest_pending(self) -> BufferedReceipt | None:
        return self._buffer.find_receipt("upload != 'synced' AND upload = 'pending' ORDER BY sequence")

    def has_sales_for_cloud_register(self) -> bool:
        """Return whether a sale is waiting for the cloud register's signature."""
        condition = "fiscal != 'signed' AND fiscal = 'queued' AND signer = 'cloud'"
        return self._buffer.find_receipt(condition) is not None

    async def record_outcomes(
        self,
        outcomes: Sequence[tuple[BufferedReceipt, UploadResult | UploadFailure]],
        server_time: datetime | None = None,
        update_history: Callable[[sqlite3.Connection], None] | None = None,
    ) -> None:
        now = self._timing.now()
        timestamp, unix_time = now.isoformat(), now.timestamp()
        server_timestamp = server_time.isoformat() if server_time else None

        def write_outcomes(connection: sqlite3.Connection) -> None:
            if update_history:
                update_history(connection)
            events = []
            for receipt, outcome in outcomes:
                if isinstance(outcome, UploadFailure):
                    receipt_events = self._record_failure(connection, receipt, outcome, unix_time)
                else:
                    receipt_events = self._record_success(
                        connection, receipt, outcome, unix_time, server_timestamp
                    )
                events += [(receipt.sequence, type, timestamp, detail) for type, detail in receipt_events]
            connection.executemany("INSERT INTO events VALUES (?, ?, ?, ?)", events)

        await self._buffer.database.write(write_outcomes)

    async def requeue_range(self, first_sequence: int, last_sequence: int) -> bool:
        """Queue the range for upload again. Return False if part of it has been pruned."""
        database, is_complete = self._buffer.database, True
        synced_condition = "sequence BETWEEN ? AND ? AND upload = 'synced'"
        unpruned_condition = "EXISTS (SELECT 1 FROM sales WHERE sales.sequence = receipts.sequence)"
        for start in range(
            max(first_sequence, 1), min(last_sequence, self._buffer.get_last_sequence()) + 1, PAGE_SIZE
        ):
            page = start, min(last_sequence, start + PAGE_SIZE - 1)
            assignments = "upload = 'pending', due = 0, revision = revision + 1"
            await database.execute(
                f"UPDATE receipts SET {assignments} WHERE {synced_condition} AND {unpruned_condition}", page
            )
            is_complete = is_complete and not self._buffer.find_receipt(
                f"{synced_condition} AND NOT {unpruned_condition}", *page
            )
        return is_complete

    def _encode_upload(self, receipt: BufferedReceipt) -> Raw:
        upload = Upload(
            receipt_id=UUID(receipt.id),
            sequence=receipt.sequence,
            sold_at=datetime.fromisoformat(receipt.sold_at),
            hlc=receipt.hlc,
            signer=receipt.signer,
            sale=Raw(self._buffer.load_sale(receipt)),
            fiscal_doc=receipt.document,
            ofd_acknowledged=receipt.ofd == OfdState.ACKNOWLEDGED,
            drive_removed=receipt.ofd == OfdState.UNKNOWN,
            rejection_reason=(truncate_text(receipt.reason) or "Refused.")
            if receipt.is_refused_or_dismissed
            else None,
            dismissed=receipt.signer == "cloud" and receipt.fiscal == FiscalState.DISMISSED,
            retried=self._was_retried(receipt),
            reported=receipt.signer != "register" and receipt.fiscal == FiscalState.SIGNED,
            provisional_id=UUID(receipt.provisional_id) if receipt.provisional_id else None,
        )
        return Raw(encode(upload))

    def _was_retried(self, receipt: BufferedReceipt) -> bool:
        awaits_cloud_signature = receipt.signer == "cloud" and receipt.awaits_signature
        return awaits_cloud_signature and any(
            event.type == "receipt_refused" for event in self._buffer.list_events(receipt)
        )

    def _record_success(
        self,
        connection: sqlite3.Connection,
        receipt: BufferedReceipt,
        result: UploadResult,
        now: float,
        server_timestamp: str | None,
    ) -> list[tuple[str, str | None]]:
        events: list[tuple[str, str | None]] = []
        if receipt.upload == UploadState.PENDING:
            events.append(("receipt_synced", receipt.fiscal))
        due_time, backoff_count, needs_polling = None, 0, False
        if receipt.signer == "cloud" and receipt.fiscal != FiscalState.SIGNED:
            events += _record_cloud_registration(connection, receipt, result)
            # Until the cloud has recorded a dismissal, a retry there may still sign the sale.
            is_dismissal_recorded = result.dismissed and receipt.fiscal == FiscalState.DISMISSED
            needs_polling = not (result.fiscal_doc or result.signed_by_decision or is_dismissal_recorded)
        elif receipt.signer == "till":
            if result.other_signature:
                sql = "UPDATE invoices SET other_signature = ? WHERE sequence = ?"
                connection.execute(sql, (encode(result.other_signature), receipt.sequence))
            needs_polling = not (
                result.invoice and record_reporting_status(connection, receipt, result.invoice)
            )
        if needs_polling and (receipt.signer == "cloud" or receipt.fiscal != FiscalState.DISMISSED):
            due_time = now + self._policy.calculate_backoff_seconds(
                receipt.backoff_count, self._timing.rng, _MAX_POLL_DELAY_SECONDS
            )
            backoff_count = receipt.backoff_count + 1
        connection.execute(
            "UPDATE receipts SET upload = 'synced', due = ?, waits = ?, attempts = 0, failed_at = NULL, "
            "last_error = NULL, synced_at = ?, server_time = ? WHERE sequence = ? AND revision = ?",
            (due_time, backoff_count, now, server_timestamp, receipt.sequence, receipt.revision),
        )
        return events

    def _record_failure(
        self, connection: sqlite3.Connection, receipt: BufferedReceipt, failure: UploadFailure, now: float
    ) -> list[tuple[str, str | None]]:
        attempt_count, message = receipt.attempts + failure.counts_as_attempt, truncate_text(failure.message)
        is_dead_letter = attempt_count >= self._policy.max_attempts
        due_time = (
            None
            if is_dead_letter
            else now + self._policy.calculate_backoff_seconds(receipt.backoff_count, self._timing.rng)
        )
        connection.execute(
            "UPDATE receipts SET upload = coalesce(?, upload), due = ?, waits = waits + 1, attempts = ?, "
            "failed_at = ?, last_error = ? WHERE sequence = ?",
            (
                UploadState.DEAD_LETTER if is_dead_letter else None,
                due_time,
                attempt_count,
                now,
                message,
                receipt.sequence,
            ),
        )
        return [("receipt_failed", f"reason=max_retries: {message}")] if is_dead_letter else []


def _record_cloud_registration(
    connection: sqlite3.Connection, receipt: BufferedReceipt, result: UploadResult
) -> list[tuple[str, str | None]]:
    """Store the cloud register's `result`. A rejected sale may still be retried in the cloud."""
    if (doc := result.fiscal_doc) or result.signed_by_decision:
        connection.execute(
            "UPDATE receipts SET fiscal = 'signed', fiscal_doc = ?, "
            "reason = CASE fiscal WHEN 'dismissed' THEN ? END WHERE sequence = ?",
            (encode(doc) if doc else None, _SIGNED_AFTER_DISMISSAL_MESSAGE, receipt.sequence),
        )
        return [("receipt_signed", f"document {doc.fiscal_doc_number}" if doc else "by a decision")]
    fiscal, reason = (
        FiscalState.REFUSED if result.rejected else FiscalState.QUEUED,
        truncate_text(result.detail),
    )
    connection.execute(
        "UPDATE receipts SET fiscal = ?, reason = ? WHERE sequence = ? AND fiscal != 'dismissed'",
        (fiscal, reason, receipt.sequence),
    )
    return [("receipt_refused", reason)] if result.rejected and not receipt.is_refused_or_dismissed else []


def record_reporting_status(
    connection: sqlite3.Connection, receipt: BufferedReceipt, reporting_status: ReportingStatus
) -> bool:
    """Store the `reporting_status` of an edge unit's invoice. Return True if it is final."""
    fiscal = (
        FiscalState.DISMISSED
        if reporting_status.dismissed
        else _FISCAL_STATE_BY_STATUS.get(reporting_status.view.status, FiscalState.AWAITING_REPORT)
    )
    if receipt.fiscal == FiscalState.SIGNED:
        # This is a repeat upload after data loss in the cloud, which processes a correction only after the
        # previous revision has a final result.
        return fiscal in (FiscalState.SIGNED, FiscalState.DISMISSED)
    # A correction may have replaced this revision during the upload.
    row_count = connection.execute(
        "UPDATE receipts SET fiscal = ?, reason = ? WHERE sequence = ? AND fiscal != 'dismissed'",
        (fiscal, truncate_text(reporting_status.view.error_message), receipt.sequence),
    ).rowcount
    if row_count:
        connection.execute(
            "UPDATE invoices SET heard = ?, forked = max(forked, ?) WHERE sequence = ?",
            (encode(reporting_status.view), reporting_status.forked, receipt.sequence),
        )
    return not row_count or fiscal in (FiscalState.SIGNED, FiscalState.DISMISSED)


def truncate_text(text: str | None) -> str | None:
    return text and text[:_MAX_TEXT_LENGTH]
