"""Checks the buffer against the fiscal drive's archive at startup.

The buffer may be a restored copy, and the original may have signed its queued sales and others. The register
shows that: it has receipts after the buffer's stored position. Its archive gives only their amounts, which
other receipts may share, so a sale that could match one is held, unless the device's history identifies it.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial

from msgspec.structs import replace

from domain.russia import FiscalDoc
from domain.russia.stored_sale import decode_sale
from edge_agent.register import ArchiveScan, DrivePosition, RegisterDriver, RegisterError, RegisterStatus
from edge_agent.register.errors import UNSUPPORTED_CAUSES, Cause
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.receipt import BufferedReceipt, FiscalState
from edge_agent.storage.recovery_state import DocumentReference
from edge_agent.storage.sign_queue import SaleHold, SignQueue, decode_intent
from edge_agent.storage.unexplained_documents import (
    MAX_RESEND_DOCUMENTS,
    DriveSearch,
    UnexplainedDocument,
    end_search,
    find_unsearched_range,
    record_search,
)
from edge_agent.workers.resend_check import describe_likely_document

# These sales were first in the queue, so only reports and other programs' receipts precede theirs.
_MAX_OTHER_DOCUMENTS = 500
_CLOCK_TOLERANCE = timedelta(minutes=5)
_HOLD_REASON = "If this buffer was restored or copied, the sale may have been signed."


async def reconcile_with_drive(
    buffer: Buffer, register: RegisterDriver, last_sequence: int, history_event: asyncio.Event | None
) -> None:
    """Hold the sales up to `last_sequence` that may be signed, and store the unexplained documents.

    If the drive may have receipts that the buffer lacks, first wait for `history_event`.
    """
    queue = SignQueue(buffer)
    # This raises for another company's register, whose archive would hold every sale.
    status, position = await register.status(), queue.get_position()
    is_same_drive = position is not None and position.drive_serial == status.drive_serial
    if position and is_same_drive and position.last_document == status.last_document:
        return
    oldest_sale = next(queue.iter_unverified_sales(last_sequence), None)
    try:
        archive, documents = await _scan_drive(buffer, register, status, oldest_sale)
    except RegisterError as error:
        if oldest_sale or error.cause not in UNSUPPORTED_CAUSES:
            raise
        return  # Firmware that cannot search its archive must still sell.
    explained_numbers = _list_explained_numbers(buffer, archive, documents, position)
    has_unexplained = any(item.doc.fiscal_doc_number not in explained_numbers for item in documents)
    if history_event and (has_unexplained or (position and not is_same_drive)):
        await history_event.wait()

    candidate_documents: dict[tuple[int, Decimal], deque[FiscalDoc]] = defaultdict(deque)
    for type, doc in archive.receipts:
        if doc.fiscal_doc_number not in explained_numbers and not queue.is_recovered_document(doc):
            candidate_documents[type.code, doc.total].append(doc)
    sales = (
        queue.iter_unverified_sales(last_sequence)
        if candidate_documents or archive.incomplete_reason
        else iter(())
    )
    drift = timedelta(seconds=status.clock_drift_s)
    holds = list(_iter_holds(buffer, sales, candidate_documents, archive, drift))
    # A likely document stays unexplained: it may belong to a later sale, which the POS may yet resend.
    documents = [item for item in documents if item.doc.fiscal_doc_number not in explained_numbers]
    first_document = None if position else DocumentReference(status.drive_serial, status.last_document)
    limit = (
        DocumentReference(status.drive_serial, position.last_document if is_same_drive else 1)
        if position
        else None
    )
    search = DriveSearch(documents, _find_search_start(status, position), first_document, limit)
    await queue.hold_sales(holds, search, archive.end)


async def extend_search(buffer: Buffer, register: RegisterDriver) -> int:
    """Store the unexplained receipts among the next older documents. Return how many documents were read."""
    if not (unsearched := find_unsearched_range(buffer)):
        return 0
    drive_serial, numbers = unsearched[0], unsearched[1][-MAX_RESEND_DOCUMENTS:]
    try:
        scan = await register.archive_after(DrivePosition(drive_serial, numbers[0] - 1, 0, 0), len(numbers))
    except RegisterError as error:
        if error.cause in (Cause.LINK, Cause.BUSY):
            raise
        return 0  # An unreadable old document must not block sales. The next cycle reads it again.
    if scan.end.drive_serial != drive_serial:
        await end_search(buffer)
        return 0
    decided_documents = SignQueue(buffer).list_decided_documents()
    documents = [
        UnexplainedDocument(type, doc, is_after_position=False, has_shift_numbers=False)
        for type, doc in scan.receipts
        if (drive_serial, doc.fiscal_doc_number) not in decided_documents
    ]
    # An operator may have ended the search meanwhile.
    if find_unsearched_range(buffer):
        search = DriveSearch(documents, DocumentReference(drive_serial, numbers[0] - 1))
        await buffer.database.write(partial(record_search, search, buffer.timing.now()))
    return len(numbers)


def _find_search_start(status: RegisterStatus, position: DrivePosition | None) -> DocumentReference | None:
    """Return the last document that is older than the first search reads, unless `position` covers it."""
    number = max(0, status.last_document - MAX_RESEND_DOCUMENTS)
    if position and position.drive_serial == status.drive_serial:
        return DocumentReference(status.drive_serial, number) if number > position.last_document else None
    # A drive's first document is its registration. Here it stands for the drive that was removed.
    return DocumentReference(status.drive_serial, max(number, 1) if position else number)


async def _scan_drive(
    buffer: Buffer, register: RegisterDriver, status: RegisterStatus, oldest_sale: BufferedReceipt | None
) -> tuple[ArchiveScan, list[UnexplainedDocument]]:
    """Return the scan for the waiting sales, and the receipts among the drive's last unknown documents."""
    position, archive = SignQueue(buffer).get_position(), None
    known_number = position.last_document if position and position.drive_serial == status.drive_serial else 0
    start_number = max(known_number, status.last_document - MAX_RESEND_DOCUMENTS)
    if position and (oldest_sale or start_number == known_number):
        max_documents = buffer.get_total_counts()[FiscalState.QUEUED] + _MAX_OTHER_DOCUMENTS
        archive = await register.archive_after(position, max_documents)
        if not archive.incomplete_reason:
            return archive, [
                UnexplainedDocument(type, doc, is_after_position=True)
                for type, doc in archive.receipts
                if doc.fiscal_doc_number > start_number
            ]
    elif oldest_sale:
        age = buffer.timing.now() - datetime.fromisoformat(oldest_sale.sold_at)
        archive = await register.archive_within(max(age, timedelta()))

    tail = await register.archive_after(
        DrivePosition(status.drive_serial, start_number, 0, 0), MAX_RESEND_DOCUMENTS
    )
    documents = []
    for type, doc in tail.receipts:
        numbered_doc = _derive_shift_numbers(doc, tail)
        documents.append(
            UnexplainedDocument(
                type,
                numbered_doc or doc,
                is_after_position=bool(known_number),
                has_shift_numbers=numbered_doc is not None,
            )
        )
    return archive or ArchiveScan(tail.end), documents


def _derive_shift_numbers(doc: FiscalDoc, tail: ArchiveScan) -> FiscalDoc | None:
    """Convert the numbers that `tail` counted from zero, by counting back from the drive's position."""
    last_doc, end = tail.receipts[-1][1], tail.end
    shift_offset = last_doc.shift_number - doc.shift_number
    if tail.incomplete_reason or not end.last_receipt or (shift_offset and not doc.shift_number):
        return None
    receipt_offset = 0 if shift_offset else end.last_receipt - last_doc.receipt_number
    return replace(
        doc, shift_number=end.shift_number - shift_offset, receipt_number=doc.receipt_number + receipt_offset
    )


def _list_explained_numbers(
    buffer: Buffer, archive: ArchiveScan, documents: list[UnexplainedDocument], position: DrivePosition | None
) -> set[int]:
    """Return the numbers of the documents after `position` that the buffer's own sales account for."""
    queue = SignQueue(buffer)
    decided_documents = queue.list_decided_documents() if archive.receipts or documents else set()
    numbers = {number for serial, number in decided_documents if serial == archive.end.drive_serial}
    # After a crash without a restore, the buffer lacks only the receipt of the sale being closed.
    closing_sale = queue.find_closing_sale()
    if closing_sale and (intent := decode_intent(closing_sale)) and intent.position == position:
        amount = _get_type_and_total(buffer, closing_sale)
        for type, doc in archive.receipts:
            if (type.code, doc.total) == amount and doc.fiscal_doc_number not in numbers:
                return numbers | {doc.fiscal_doc_number}
    return numbers


def _iter_holds(
    buffer: Buffer,
    sales: Iterator[BufferedReceipt],
    candidate_documents: dict[tuple[int, Decimal], deque[FiscalDoc]],
    archive: ArchiveScan,
    drift: timedelta,
) -> Iterator[SaleHold]:
    now = buffer.timing.now()
    register_now = now.replace(tzinfo=None) + drift
    for receipt in sales:
        docs = candidate_documents.get(_get_type_and_total(buffer, receipt))
        # A sale made after the restore must not match the document of a sale that the backup lacks.
        sold_at = register_now - (now - datetime.fromisoformat(receipt.sold_at))
        while docs and docs[0].fiscal_datetime < sold_at - _CLOCK_TOLERANCE:
            docs.popleft()
        if docs:
            doc = docs.popleft()
            yield SaleHold(receipt.sequence, f"{_HOLD_REASON} {describe_likely_document(doc)}", doc)
        elif archive.incomplete_reason:
            yield SaleHold(receipt.sequence, f"{_HOLD_REASON} {archive.incomplete_reason}")
        elif docs is not None:
            # An earlier sale may have been refused or dismissed, and then its likely document is this one's.
            yield SaleHold(
                receipt.sequence, f"{_HOLD_REASON} Every receipt of its amount seems an earlier sale's."
            )


def _get_type_and_total(buffer: Buffer, receipt: BufferedReceipt) -> tuple[int, Decimal]:
    sale = decode_sale(buffer.load_sale(receipt))
    return sale.type.code, sale.total
