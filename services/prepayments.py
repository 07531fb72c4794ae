"""Looks up the prepayment receipts that a sale settles, so that its own stream records their rates.

Receipt warnings:
- `PREPAYMENT_NOT_FOUND`: A receipt in `prepayment_receipts` is not stored, is rejected, or has no prepayment
  line.
- `PREPAYMENT_RATE_UNKNOWN`: The VAT rate of a settled prepayment is unknown, so the period's report has no
  VAT total.
"""

from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.russia import ResolvedItem, ResolvedSale
from domain.russia.metadata import build_prepayment_metadata
from domain.russia.prepayments import allocate_prepayment, list_prepayment_items, match_prepayments
from domain.russia.stored_sale import read_sale
from domain.workflow.document import Status, derive_document_id
from domain.workflow.events import Metadata, RequestDiscovered
from handlers.ports import Store
from services.document_reader import load_document
from services.receipt_aliases import find_aliased_id


class SettledPrepayments(Struct, frozen=True):
    metadata: Metadata = {}
    warnings: tuple[Diagnostic, ...] = ()
    needs_missing_receipt: bool = False
    """The sale's VAT is unknown, and a receipt that it names may yet be uploaded."""


_NO_PREPAYMENTS = SettledPrepayments()


async def find_settled_prepayments(
    store: Store, origin: RequestDiscovered, sale: ResolvedSale
) -> SettledPrepayments:
    if not sale.has_prepayment:
        return _NO_PREPAYMENTS
    items: list[ResolvedItem] = []
    warnings: list[Diagnostic] = []
    has_missing_receipt = False
    for receipt_id in sale.prepayment_receipts:
        id = derive_document_id(origin.tenant, origin.environment, "receipt", receipt_id)
        stored = await load_document(store, origin.tenant, id)
        if not stored and (aliased_id := await find_aliased_id(store.records, id)):
            stored = await load_document(store, origin.tenant, aliased_id)
        is_counted = stored and stored.document.status is not Status.REJECTED
        if stored and is_counted and (receipt_items := list_prepayment_items(read_sale(stored.document))):
            items += receipt_items
            continue
        has_missing_receipt |= stored is None
        cause = "has no prepayment line" if is_counted else "is rejected" if stored else "is not stored"
        warnings.append(
            Diagnostic("PREPAYMENT_NOT_FOUND", f"Receipt {receipt_id} {cause}.", "prepayment_receipts")
        )
    matched = match_prepayments(sale, items) if items else {}
    _, unallocated_amount = allocate_prepayment(sale, matched)
    if unallocated_amount:
        message = (
            f"The VAT rate of a prepayment of {unallocated_amount} is unknown, "
            "so the report has no VAT total. Name the prepayment's receipt."
        )
        warnings.append(Diagnostic("PREPAYMENT_RATE_UNKNOWN", message, "prepayment_receipts"))
    return SettledPrepayments(
        build_prepayment_metadata(matched), tuple(warnings), has_missing_receipt and bool(unallocated_amount)
    )
