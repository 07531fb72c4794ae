"""Operator decisions on receipts. Each is recorded as an event, and is safe while the agent is running."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime
from functools import partial
from itertools import batched

from msgspec import UNSET, Struct

from domain.errors import CommandError
from domain.russia import FiscalDoc, build_qr_text
from domain.russia.corrections import is_late
from domain.russia.stored_sale import decode_sale
from edge_agent.register import PrintState
from edge_agent.storage.buffer import PAGE_SIZE, Buffer, encode
from edge_agent.storage.receipt import (
    HELD_CONDITION,
    SIGNED_AFTER_DISMISSAL_CONDITION,
    BufferedReceipt,
    FiscalState,
    build_document_condition,
)
from edge_agent.storage.sign_queue import (
    SCHEDULE_UPLOAD_ASSIGNMENTS,
    SIGNED_ASSIGNMENTS,
    SignQueue,
    decode_intent,
)
from edge_agent.storage.unexplained_documents import end_search, remove_document

_DEAD_LETTER_CONDITION = "upload != 'synced' AND upload = 'dead_letter'"
_DOCUMENT_REASSIGNED_MESSAGE = "Its likely document proved to be another sale's. Look this one up at the OFD."


class ManualFiscalDocument(Struct, frozen=True):
    """A fiscal document's fields, as an operator reads them from the printout or at the OFD."""

    number: int
    sign: int
    time: datetime
    receipt_number: int | None = None
    rn_kkt: str | None = None
    inn: str | None = None
    fn_number: str | None = None
    shift_number: int | None = None


def iter_dead_letters(buffer: Buffer) -> Iterator[BufferedReceipt]:
    return buffer.iter_receipts(_DEAD_LETTER_CONDITION)


def find_undecided_sale(buffer: Buffer) -> BufferedReceipt | None:
    """Return a sale in doubt that the register cannot resolve, so that an operator must."""
    return buffer.find_receipt("intent IS NOT NULL AND for_person")


def find_held_sale(buffer: Buffer) -> BufferedReceipt | None:
    return buffer.find_receipt(HELD_CONDITION)


def find_sale_signed_after_dismissal(buffer: Buffer) -> BufferedReceipt | None:
    return buffer.find_receipt(SIGNED_AFTER_DISMISSAL_CONDITION)


def iter_unsigned_sales(buffer: Buffer) -> Iterator[BufferedReceipt]:
    yield from buffer.iter_receipts(SIGNED_AFTER_DISMISSAL_CONDITION)
    for state in (FiscalState.IN_DOUBT, FiscalState.REFUSED, FiscalState.QUEUED):
        for signer in ("register", "cloud", "till"):
            yield from buffer.iter_receipts(
                f"fiscal != 'signed' AND fiscal = '{state}' AND signer = '{signer}'"
            )


async def retry_dead_letter(buffer: Buffer, id: str) -> None:
    if not await _requeue_upload(buffer, _load_receipt(buffer, id)):
        raise CommandError(f"Receipt {id} is not in the dead-letter queue.")


async def retry_all_dead_letters(buffer: Buffer) -> int:
    return await _apply_to_receipts(
        buffer.iter_receipts(_DEAD_LETTER_CONDITION), partial(_requeue_upload, buffer)
    )


async def resolve_dead_letter(buffer: Buffer, id: str, note: str) -> None:
    """Abandon the upload of dead letter `id`.

    An unreported invoice of an edge unit becomes dismissed. An unsigned sale for the cloud register becomes
    unknown, because it may have been signed and the response lost.
    """
    unsigned_condition = "signer != 'register' AND fiscal NOT IN ('signed', 'dismissed')"
    fiscal_state_sql = "CASE signer WHEN 'cloud' THEN 'unknown' ELSE 'dismissed' END"
    assignments = f"""
        upload = 'resolved',
        reason = CASE WHEN {unsigned_condition} THEN :detail ELSE reason END,
        fiscal = CASE WHEN {unsigned_condition} THEN {fiscal_state_sql} ELSE fiscal END
    """
    if not await buffer.update_receipt(
        _load_receipt(buffer, id), _DEAD_LETTER_CONDITION, assignments, "receipt_resolved", detail=note
    ):
        raise CommandError(f"Receipt {id} is not in the dead-letter queue.")


async def mark_signed(
    buffer: Buffer, id: str, manual_document: ManualFiscalDocument | None, note: str
) -> None:
    """Record sale `id` as signed with `manual_document` or, if that is None, with its likely document."""
    receipt = _load_receipt(buffer, id)
    # An operator may sign a refused sale on the register itself, such as a correction under FFD 1.05.
    is_refused_by_register = (receipt.fiscal, receipt.signer) == (FiscalState.REFUSED, "register")
    if receipt.fiscal != FiscalState.IN_DOUBT and not is_refused_by_register:
        raise _build_not_in_doubt_error(receipt)
    if not (
        doc := _build_fiscal_document(buffer, receipt, manual_document)
        if manual_document
        else receipt.likely_document
    ):
        raise CommandError(f"Receipt {id} has no likely document. Give --number, --sign and --time.")
    await _claim_document(buffer, receipt, doc)
    if not await _record_signature(buffer, receipt, doc, note):
        raise _build_not_in_doubt_error(buffer.reload_receipt(receipt))


async def mark_held_signed(buffer: Buffer, note: str) -> int:
    """Record each held sale that has a likely document as signed with it, and return their count."""

    async def apply_decision(held_receipt: BufferedReceipt) -> bool:
        return (doc := held_receipt.likely_document) is not None and await _record_signature(
            buffer, held_receipt, doc, note
        )

    return await _apply_to_receipts(buffer.iter_receipts(HELD_CONDITION), apply_decision)


async def mark_unsigned(buffer: Buffer, id: str, note: str) -> None:
    """Queue the in-doubt sale `id` for signing again.

    A wrong decision signs the sale twice, so this is refused while the register can still be queried.
    """
    if await _requeue_sale(buffer, receipt := _load_receipt(buffer, id), note):
        return
    if (receipt := buffer.reload_receipt(receipt)).fiscal == FiscalState.IN_DOUBT:
        raise CommandError("The register can still report the result. Connect it or its replacement first.")
    raise _build_not_in_doubt_error(receipt)


async def mark_held_unsigned(buffer: Buffer, note: str) -> int:
    """Queue every held sale, and return their count. No later sale is held as a possible resend."""
    await end_search(buffer)
    await buffer.database.execute("DELETE FROM unexplained_documents")
    return await _apply_to_receipts(
        buffer.iter_receipts(HELD_CONDITION), partial(_requeue_sale, buffer, note=note)
    )


async def dismiss_sale(buffer: Buffer, id: str, note: str) -> None:
    """Dismiss sale `id`, which must be certainly unsigned."""
    receipt = _load_receipt(buffer, id)
    unsigned_condition = (
        "(fiscal = 'refused' OR fiscal = 'queued' AND signer = 'register' AND intent IS NULL)"
    )
    assignments = "fiscal = 'dismissed', reason = coalesce(reason || ' ', '') || 'Dismissed: ' || :detail"
    if receipt.fiscal == FiscalState.QUEUED or receipt.signer == "cloud":
        assignments += f", {SCHEDULE_UPLOAD_ASSIGNMENTS}"
    if not await buffer.update_receipt(
        receipt, unsigned_condition, assignments, "receipt_dismissed", detail=note
    ):
        is_dismissed = receipt.fiscal == FiscalState.DISMISSED
        raise CommandError(
            f"Receipt {id} {'is dismissed already' if is_dismissed else 'is or may be signed'}."
        )


async def acknowledge_signed_sale(buffer: Buffer, id: str, note: str) -> None:
    if not await buffer.update_receipt(
        _load_receipt(buffer, id),
        SIGNED_AFTER_DISMISSAL_CONDITION,
        "reason = NULL",
        "receipt_acknowledged",
        detail=note,
    ):
        raise CommandError(f"Receipt {id} was not signed after its dismissal, or is acknowledged already.")


async def _requeue_upload(buffer: Buffer, receipt: BufferedReceipt) -> bool:
    assignments = "upload = 'pending', due = 0, waits = 0, attempts = 0"
    return await buffer.update_receipt(receipt, _DEAD_LETTER_CONDITION, assignments, "receipt_retried")


async def _claim_document(buffer: Buffer, receipt: BufferedReceipt, doc: FiscalDoc) -> None:
    """Check that no other sale has `doc`, and remove it as the likely document of other held sales.

    A document assigned to two sales would leave one of them without a fiscal receipt.
    """
    parameters = receipt.sequence, doc.fn_number, doc.fiscal_doc_number
    if other_receipt := buffer.find_receipt(
        f"sequence != ? AND {build_document_condition('fiscal_doc')}", *parameters
    ):
        raise CommandError(
            f"Document {doc.fiscal_doc_number} belongs to receipt {other_receipt.id}. Check the number."
        )
    if SignQueue(buffer).is_recovered_document(doc):
        raise CommandError(
            f"Document {doc.fiscal_doc_number} belongs to a sale that the cloud has. Check the number."
        )
    for held_receipt in buffer.select_receipts(
        f"{HELD_CONDITION} AND sequence != ? AND {build_document_condition('likely_doc')}", *parameters
    ):
        assignments = "likely_doc = NULL, reason = :detail"
        await buffer.update_receipt(
            held_receipt, HELD_CONDITION, assignments, "receipt_held", detail=_DOCUMENT_REASSIGNED_MESSAGE
        )


async def _record_signature(buffer: Buffer, receipt: BufferedReceipt, doc: FiscalDoc, note: str) -> bool:
    values = {
        "doc": encode(doc),
        "paper": PrintState.UNKNOWN,
        "detail": f"document {doc.fiscal_doc_number}: {note}",
    }
    update_receipt = buffer.build_update(
        receipt.sequence, "fiscal IN ('in_doubt', 'refused')", SIGNED_ASSIGNMENTS, "decided_signed", **values
    )

    def write_decision(connection: sqlite3.Connection) -> bool:
        if is_updated := update_receipt(connection):
            remove_document(connection, doc)
        return is_updated

    return await buffer.database.write(write_decision)


async def _requeue_sale(buffer: Buffer, receipt: BufferedReceipt, note: str) -> bool:
    condition = "fiscal = 'in_doubt' AND for_person"
    assignments = "fiscal = 'queued', intent = NULL, likely_doc = NULL, reason = NULL"
    return await buffer.update_receipt(receipt, condition, assignments, "decided_unsigned", detail=note)


async def _apply_to_receipts(
    receipts: Iterator[BufferedReceipt], apply_decision: Callable[[BufferedReceipt], Awaitable[bool]]
) -> int:
    """Apply `apply_decision` to `receipts`, one commit per page, and return the number updated."""
    updated_count = 0
    for page in batched(receipts, PAGE_SIZE, strict=False):
        updated_count += sum(await asyncio.gather(*map(apply_decision, page)))
    return updated_count


def _build_fiscal_document(
    buffer: Buffer, receipt: BufferedReceipt, manual_document: ManualFiscalDocument
) -> FiscalDoc:
    likely_document = receipt.likely_document
    if likely_document and (likely_document.fiscal_doc_number, likely_document.fiscal_sign) == (
        manual_document.number,
        str(manual_document.sign),
    ):
        return likely_document
    if intent := decode_intent(receipt):
        if manual_document.number <= intent.last_document:
            raise CommandError(
                f"Document {manual_document.number} was signed before this sale began. Check the number."
            )
        drive_serial, shift_number = (
            manual_document.fn_number or intent.drive_serial,
            manual_document.shift_number or intent.shift_number,
        )
        receipt_number = manual_document.receipt_number or intent.receipt_number
    elif manual_document.fn_number and manual_document.shift_number and manual_document.receipt_number:
        drive_serial, shift_number, receipt_number = (
            manual_document.fn_number,
            manual_document.shift_number,
            manual_document.receipt_number,
        )
    else:
        raise CommandError(
            "For a held or refused sale, give --fn-number, --shift-number and --receipt-number too."
        )
    same_drive_condition = "json_extract(CAST(fiscal_doc AS TEXT), '$.fn_number') = ?"
    other_receipt = buffer.find_receipt(f"{same_drive_condition} ORDER BY sequence DESC", drive_serial)
    reference_document = other_receipt.document if other_receipt else None
    rn_kkt, inn = (
        manual_document.rn_kkt or (reference_document and reference_document.rn_kkt),
        manual_document.inn or (reference_document and reference_document.inn),
    )
    if not rn_kkt or not inn:
        raise CommandError("No other receipt shows this register's numbers. Give --rn-kkt and --inn too.")
    sale = decode_sale(buffer.load_sale(receipt))
    sold_at = datetime.fromisoformat(receipt.sold_at)
    # A held sale's times prove nothing: it may be a resend, or the host's clock may have been wrong.
    is_late_sale = receipt.fiscal == FiscalState.REFUSED and is_late(
        sold_at, manual_document.time.replace(tzinfo=sold_at.tzinfo)
    )
    is_correction = intent.is_correction if intent else sale.type.is_correction or is_late_sale
    return FiscalDoc(
        fiscal_doc_number=manual_document.number,
        fiscal_sign=str(manual_document.sign),
        fiscal_datetime=manual_document.time,
        fn_number=drive_serial,
        kkt_number=reference_document.kkt_number if reference_document else None,
        rn_kkt=rn_kkt,
        inn=inn,
        ofd_name=reference_document.ofd_name if reference_document else None,
        shift_number=shift_number,
        receipt_number=receipt_number,
        total=sale.total,
        qr_code_data=build_qr_text(
            signed_at=manual_document.time,
            total=sale.total,
            fn_number=drive_serial,
            number=manual_document.number,
            sign=manual_document.sign,
            sale_type=sale.type,
        ),
        is_correction=is_correction or UNSET,
    )


def _build_not_in_doubt_error(receipt: BufferedReceipt) -> CommandError:
    return CommandError(f"Receipt {receipt.id} is not in doubt: it is {receipt.fiscal}.")


def _load_receipt(buffer: Buffer, id: str) -> BufferedReceipt:
    if not (receipt := buffer.find_by_id(id)):
        raise CommandError(f"No receipt has the ID {id}.")
    return receipt
