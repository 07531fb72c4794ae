"""The drive's last receipts that no known sale accounts for. A sale that matches one may be a resend."""

import sqlite3
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from domain.russia import FiscalDoc, ResolvedSale, SaleType
from edge_agent.storage.buffer import Buffer, encode
from edge_agent.storage.receipt import HELD_CONDITION, BufferedReceipt, build_document_condition
from edge_agent.storage.recovery_state import (
    DocumentReference,
    compute_request_hash,
    decode_reference,
    read_recovery_state,
)

MAX_RESEND_DOCUMENTS = 50
"""How many of the drive's last documents are searched first, and hold sales after `RESEND_PERIOD` too."""
RESEND_PERIOD = timedelta(hours=24)
"""How long after the detection of a loss a new request may be a resend of a lost one."""
_RECOVERED_SALE_SQL = "SELECT signed_after FROM recovered_sales WHERE request_hash = ?"


class UnexplainedDocument(Struct, frozen=True):
    type: SaleType
    doc: FiscalDoc
    is_after_position: bool
    """False if it precedes the buffer's first contact with the drive, which is normal for a new device."""
    has_shift_numbers: bool = True
    """False if the shift number and receipt number of `doc` could not be derived."""


class DriveSearch(Struct, frozen=True):
    documents: list[UnexplainedDocument]
    start: DocumentReference | None = None
    """The document after which the search began, if the buffer does not account for all before it."""
    first_document: DocumentReference | None = None
    """The drive's last document, if this is the buffer's first contact with any drive."""
    limit: DocumentReference | None = None
    """The last document before `start` that the buffer knows."""


def record_search(search: DriveSearch, now: datetime, connection: sqlite3.Connection) -> bool:
    documents = search.documents
    if search.start:
        connection.execute(
            "UPDATE recovery SET search_start = ?, search_limit = coalesce(?, search_limit)",
            (encode(search.start), search.limit and encode(search.limit)),
        )
    if search.first_document:
        sql = "UPDATE recovery SET first_document = ? WHERE loss_detected_at IS NULL"
        connection.execute(sql, (encode(search.first_document),))
    for document in documents:
        doc, expires_at = document.doc, (now + RESEND_PERIOD).timestamp()
        # A download may have explained it since the scan.
        connection.execute(
            "INSERT OR IGNORE INTO unexplained_documents SELECT ?1, ?2, ?3, ?4, ?5 "
            "WHERE NOT EXISTS (SELECT 1 FROM recovered_sales WHERE drive_serial = ?1 AND number = ?2)",
            (doc.fn_number, doc.fiscal_doc_number, f"{doc.total:.2f}", expires_at, encode(document)),
        )
    if any(document.is_after_position for document in documents):
        connection.execute("UPDATE recovery SET loss_detected_at = ?", (now.timestamp(),))
    return bool(documents)


def find_unsearched_range(buffer: Buffer) -> tuple[str, range] | None:
    """Return the drive and the document numbers between the last known document and the search's start."""
    state = read_recovery_state(buffer.database)
    if state.loss_detected_at is None or not (start := state.search_start):
        return None
    known_numbers = [
        reference.number
        for reference in (state.search_limit, state.predecessor.uploaded_through)
        if reference and reference.drive_serial == start.drive_serial
    ][:1]
    sql = "SELECT max(number) FROM recovered_sales WHERE drive_serial = ?"
    # An unfinished download has only the older documents, so it can shorten a search but not start one.
    if known_numbers or not state.needs_download:
        known_numbers += filter(None, buffer.database.read(sql, (start.drive_serial,))[0])
    numbers = range(max(known_numbers, default=start.number) + 1, start.number + 1)
    return (start.drive_serial, numbers) if numbers else None


async def end_search(buffer: Buffer) -> None:
    await buffer.database.execute("UPDATE recovery SET search_limit = search_start")


def remove_document(connection: sqlite3.Connection, doc: FiscalDoc) -> None:
    """Record that `doc` belongs to a known sale, so that it holds no other and is no other's likely one."""
    identifier = doc.fn_number, doc.fiscal_doc_number
    connection.execute("DELETE FROM unexplained_documents WHERE (drive_serial, number) = (?, ?)", identifier)
    connection.execute(
        f"UPDATE receipts SET likely_doc = NULL WHERE {HELD_CONDITION} "
        f"AND {build_document_condition('likely_doc')}",
        identifier,
    )


def requeue_matched_sales(connection: sqlite3.Connection) -> None:
    """Queue the sales that an unexplained document holds, so that the signing worker checks them again."""
    connection.execute(
        "UPDATE receipts SET fiscal = 'queued', for_person = NULL, likely_doc = NULL, reason = NULL, "
        f"is_matched = 0 WHERE {HELD_CONDITION} AND is_matched"
    )


def list_matching_documents(
    buffer: Buffer, receipt: BufferedReceipt, sale: ResolvedSale
) -> list[UnexplainedDocument]:
    """Return the documents that a lost buffer may have had signed for `sale`, oldest first."""
    sold_at = datetime.fromisoformat(receipt.sold_at).timestamp()
    rows = buffer.database.read(
        "SELECT document FROM unexplained_documents LEFT JOIN register USING (drive_serial) "
        # The document count keeps it in force if the clock is corrected after a restore.
        f"WHERE total = ? AND (expires_at > ? OR number > last_document - {MAX_RESEND_DOCUMENTS} "
        f"OR EXISTS ({_RECOVERED_SALE_SQL})) ORDER BY number",
        (f"{sale.total:.2f}", sold_at, compute_request_hash(receipt.key, receipt.digest)),
    )
    if not rows:
        return []
    state, documents = read_recovery_state(buffer.database), []
    first = state.first_document
    for (encoded,) in rows:
        document = msgspec.json.decode(encoded, type=UnexplainedDocument)
        doc = document.doc
        if state.loss_detected_at is not None:
            is_suspect = not (
                first and doc.fn_number == first.drive_serial and doc.fiscal_doc_number <= first.number
            )
        else:
            # Without a cursor, the cloud has not yet confirmed that this device is new.
            is_suspect = not state.encoded_cursor
        if is_suspect and document.type.code == sale.type.code:
            documents.append(document)
    return documents


def is_device_unconfirmed(buffer: Buffer, unix_time: float) -> bool:
    """Return whether the drive was used before this buffer, and no cloud has told by which device."""
    sql = "SELECT 1 FROM unexplained_documents, recovery WHERE cursor IS NULL AND expires_at > ? LIMIT 1"
    return bool(buffer.database.read(sql, (unix_time,)))


def may_precede_search(buffer: Buffer, receipt: BufferedReceipt) -> bool:
    """Return whether a lost buffer had `receipt`, and may have had it signed where no search has looked."""
    if not buffer.has_recovered_sales:
        return False
    rows = buffer.database.read(_RECOVERED_SALE_SQL, (compute_request_hash(receipt.key, receipt.digest),))
    if not rows or not (start := read_recovery_state(buffer.database).search_start):
        return False
    signed_after = decode_reference(rows[0][0]) or DocumentReference(start.drive_serial, 0)
    return signed_after.drive_serial != start.drive_serial or signed_after.number < start.number
