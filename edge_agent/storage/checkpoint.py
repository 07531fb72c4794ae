"""Compares a buffer with its checkpoint, to detect that it was lost or replaced by an older copy."""

import logging
import sqlite3
from uuid import UUID

import msgspec

from adapters.checkpoint_file import Position, Positions
from domain.device_history import ChainLink
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.receipt import FiscalState, UploadState
from edge_agent.storage.recovery_state import (
    BufferSummary,
    DocumentReference,
    advance_chain_head,
    read_recovery_state,
    record_loss,
)
from edge_agent.storage.sign_queue import SignQueue

log = logging.getLogger(__name__)

_CHAIN_PREFIX = "chain "
# Each query returns a counter and a fingerprint.
_SEQUENCE_QUERIES = {
    "receipts": "SELECT sequence AS counter, hlc FROM receipts WHERE 1",
    "cash_moves": "SELECT number AS counter, requested_at FROM cash_moves WHERE state != 'buffered'",
    # Otherwise the same copy, put back a second time, would erase the record of the first loss.
    "loss": "SELECT one AS counter, CAST(loss_detected_at AS TEXT) FROM recovery WHERE loss_detected_at",
}


def get_positions(buffer: Buffer, chain_head: ChainLink | None, *, is_final: bool = False) -> Positions:
    """Return the checkpoint of `buffer`. With `is_final`, the buffer takes no further request."""
    positions = {}
    for name, sql in _SEQUENCE_QUERIES.items():
        for row in buffer.database.read(f"{sql} ORDER BY counter DESC LIMIT 1"):
            positions[name] = Position(*row)
    if chain_head:
        positions[_CHAIN_PREFIX + chain_head.unit] = Position(chain_head.icv, chain_head.hash)
    if is_final and not positions:
        return {}  # Deleting a buffer that was never used loses nothing.
    return positions | {
        "installation": Position(0, str(buffer.installation)),
        "summary": Position(0, encode(_build_summary(buffer)).decode()),
    }


async def detect_loss(buffer: Buffer, checkpoint: Positions) -> None:
    """Record a loss if `buffer` is a backup or is behind `checkpoint`, which may then be overwritten."""
    is_behind = any(not _has_position(buffer, name, position) for name, position in checkpoint.items())
    if not (is_behind or read_recovery_state(buffer.database).is_backup):
        return
    log.warning("The buffer is a backup, or was lost. The agent will download what it lacks from the cloud.")

    def write_loss(connection: sqlite3.Connection) -> None:
        record_loss(connection, buffer.timing.get_unix_time())
        if summary := checkpoint.get("summary"):
            predecessor = msgspec.json.decode(summary.fingerprint, type=BufferSummary)
            connection.execute(
                "UPDATE recovery SET predecessor = ?, first_document = ?",
                (encode(predecessor), predecessor.first_document and encode(predecessor.first_document)),
            )
        for name, position in checkpoint.items():
            if name.startswith(_CHAIN_PREFIX):
                link = ChainLink(name.removeprefix(_CHAIN_PREFIX), position.counter, position.fingerprint)
                advance_chain_head(connection, link)

    await buffer.database.write(write_loss)


def _build_summary(buffer: Buffer) -> BufferSummary:
    state, totals = read_recovery_state(buffer.database), buffer.get_total_counts()
    is_drained = not (
        totals[UploadState.PENDING] or totals[FiscalState.QUEUED] or totals[FiscalState.IN_DOUBT]
    )
    earlier = state.predecessor
    documents = state.first_document, _find_uploaded_through(buffer) or earlier.uploaded_through
    if state.id_key:
        return BufferSummary(buffer.owner, UUID(state.id_key), is_drained, *documents)
    return BufferSummary(earlier.owner, earlier.id_key, is_drained and earlier.is_drained, *documents)


def _find_uploaded_through(buffer: Buffer) -> DocumentReference | None:
    """Return the document before the first one that the cloud lacks, or else the drive's last."""
    if not (position := SignQueue(buffer).get_position()):
        return None
    number = position.last_document
    condition = "upload != 'synced' AND upload = ? AND signer = 'register' AND fiscal_doc IS NOT NULL"
    for upload_state in (UploadState.PENDING, UploadState.DEAD_LETTER):
        receipt = buffer.find_receipt(f"{condition} ORDER BY sequence", upload_state)
        if doc := receipt.document if receipt else None:
            number = min(number, doc.fiscal_doc_number - 1 if doc.fn_number == position.drive_serial else 0)
    return DocumentReference(position.drive_serial, number)


def _has_position(buffer: Buffer, name: str, position: Position) -> bool:
    if sql := _SEQUENCE_QUERIES.get(name):
        rows = buffer.database.read(f"{sql} AND counter = ?", (position.counter,))
        return rows == [(position.counter, position.fingerprint)]
    # Each link of a chain is also a receipt.
    return name != "installation" or position.fingerprint == str(buffer.installation)
