"""Checks a sale or a cash move, just before it is sent, against what a lost buffer may have sent."""

from decimal import Decimal

from domain.russia import FiscalDoc, ResolvedSale
from edge_agent.register import RegisterDriver, RegisterError
from edge_agent.register.errors import UNSUPPORTED_CAUSES
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.cash_queue import BufferedCashMove, CashQueue, format_shift
from edge_agent.storage.receipt import HELD_CONDITION, BufferedReceipt, build_document_condition
from edge_agent.storage.recovery_state import read_recovery_state
from edge_agent.storage.sign_queue import SaleHold
from edge_agent.storage.unexplained_documents import (
    RESEND_PERIOD,
    is_device_unconfirmed,
    list_matching_documents,
    may_precede_search,
)

_RESEND_REASON = "The register has a receipt of this amount that the buffer lacks, so this may be a resend."
_UNSEARCHED_REASON = "A lost buffer had this sale, and may have had it signed. Look it up at the OFD."


def describe_likely_document(doc: FiscalDoc) -> str:
    signed_at = f"{doc.fiscal_datetime:%Y-%m-%d %H:%M}"
    return f"It is likely to be document {doc.fiscal_doc_number} of {signed_at}, with sign {doc.fiscal_sign}."


def find_sale_hold(buffer: Buffer, receipt: BufferedReceipt, sale: ResolvedSale) -> SaleHold | None:
    if receipt.intent:
        return None
    documents, is_unsearched = (
        list_matching_documents(buffer, receipt, sale),
        may_precede_search(buffer, receipt),
    )
    if not (documents or is_unsearched) or any(
        event.type == "decided_unsigned" for event in buffer.list_events(receipt)
    ):
        return None
    if is_unsearched:
        # A document of its amount among the drive's last is more likely to be a later sale's.
        return SaleHold(receipt.sequence, _UNSEARCHED_REASON)
    condition = f"{HELD_CONDITION} AND {build_document_condition('likely_doc')}"
    for document in documents:
        doc = document.doc
        if not buffer.find_receipt(condition, doc.fn_number, doc.fiscal_doc_number):
            reason = f"{_RESEND_REASON} {describe_likely_document(doc)}"
            return SaleHold(receipt.sequence, reason, doc if document.has_shift_numbers else None)
    return SaleHold(
        receipt.sequence, f"{_RESEND_REASON} Every receipt of its amount seems an earlier sale's."
    )


async def is_possibly_recorded(
    buffer: Buffer, register: RegisterDriver, buffered: BufferedCashMove, *, was_waiting_at_start: bool
) -> bool:
    """Return whether a lost buffer may have recorded `buffered`, which has no intent and no history entry."""
    queue, move = CashQueue(buffer), buffered.move
    detected_at = read_recovery_state(buffer.database).loss_detected_at
    if detected_at is not None and was_waiting_at_start and buffered.requested_unix_time <= detected_at:
        return True  # Its shift may have been closed since, which resets the counters.
    is_recent_loss = (
        detected_at is not None and buffered.requested_unix_time < detected_at + RESEND_PERIOD.total_seconds()
    )
    if not (
        was_waiting_at_start or is_recent_loss or is_device_unconfirmed(buffer, buffered.requested_unix_time)
    ):
        return False
    try:
        totals, status = await register.read_totals(), await register.status()
    except RegisterError as error:
        if error.cause in UNSUPPORTED_CAUSES:
            return False
        raise
    moved_total: Decimal = getattr(totals, move.direction)
    known_total = queue.sum_recorded_moves(
        format_shift(status.drive_serial, totals.shift_number), move.direction
    )
    # A cashier who has checked the drawer enters an unknown move again, under a new key. So each unknown
    # move accounts for one that the register has, and a lost buffer may have sent several equal ones.
    return moved_total - known_total >= move.amount * (1 + queue.count_preceding_unknown_moves(buffered))
