"""Stores the claims of invoices that were signed without them, as by release 0.1.0.

It scans each tenant's environment once, newest first, and stores its cursor, so any process can resume it.
"""

import logging
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count

from domain.environment import Environment
from domain.errors import ConcurrencyError
from domain.parsing import MalformedRequestError
from domain.workflow.document import Document, Status
from domain.zatca.reference_check import ReferenceCheck
from domain.zatca.references import ReferringInvoice, may_have_references, read_referring_invoice
from domain.zatca.request import NOTE_TYPES
from handlers.ports import KeyValueStore, RowStatus, Store
from projections.kinds.invoice_view import InvoiceView
from projections.summary import Listing
from services.cpu_pool import run_by_size
from services.document_reader import DECODE_ERRORS, TruncatedStreamError, load_document
from services.records import retry_record_update
from services.references.repository import StoredOriginalRepository
from services.scan import PAGE_SIZE
from services.scan_pacing import wait_for_next_page

log = logging.getLogger(__name__)

_RECORD_KIND = "claims-backfill"
_FINISHED = b"finished"
_MAX_DATETIME = datetime.max.replace(tzinfo=UTC)
_NO_LIMIT = 2**62


async def backfill_claims(
    store: Store, tenant: str, environment: Environment, max_pages: int | None = None
) -> bool:
    """Scan up to `max_pages` more pages of invoices. Return whether the backfill is finished."""
    key = f"{tenant}:{environment}"
    for page_count in count():
        cursor, version = await store.records.get_versioned(_RECORD_KIND, key)
        if cursor == _FINISHED or page_count == max_pages:
            break
        if not cursor:
            await _backfill_open_documents(store, tenant)
        listing = Listing(
            tenant, environment, "invoice", PAGE_SIZE, before=cursor.decode() if cursor else None
        )
        summaries = await store.projections.list_page(listing)
        for summary in summaries:
            if _has_references(summary.read_view(InvoiceView)):
                await _backfill_document(store, tenant, summary.id)
        next_cursor = summaries[-1].position.encode() if len(summaries) == PAGE_SIZE else _FINISHED
        with suppress(ConcurrencyError):  # Another process has scanned this page.
            await store.records.compare_and_swap(_RECORD_KIND, key, version, next_cursor)
        await wait_for_next_page(tenant)
    return cursor == _FINISHED


async def restart_backfill(records: KeyValueStore) -> None:
    """Make the next note scan its environment again. Call it when projections or records were incomplete."""
    for key in await records.list_record_keys(_RECORD_KIND):
        await records.put_record(_RECORD_KIND, key, b"")


async def load_referring_invoice(document: Document) -> ReferringInvoice:
    revision = document.current
    arguments = (document.id, revision.number, revision.content)
    return await run_by_size(
        document.origin.tenant, len(revision.content.request), read_referring_invoice, *arguments
    )


def _has_references(view: InvoiceView) -> bool:
    return view.invoice_type in NOTE_TYPES or any(
        Decimal(part.prepaid_taxable) for part in view.tax_breakdown or ()
    )


async def _backfill_open_documents(store: Store, tenant: str) -> None:
    """Backfill the invoices that were being signed at a crash, which may have no projection yet."""
    for row in await store.intake.list_due(tenant, _MAX_DATETIME, _NO_LIMIT):
        if row.status is RowStatus.IN_PROGRESS:
            await _backfill_document(store, tenant, row.id)


async def _backfill_document(store: Store, tenant: str, id: str) -> None:
    try:
        stored = await load_document(store, tenant, id)
        if not stored or stored.document.origin.kind != "invoice":
            return
        document = stored.document
        # An invoice that is not signed yet gets the full check when it is prepared.
        is_signed = document.current.pin or document.current.submission
        if (
            not is_signed
            or document.status is Status.REJECTED
            or not may_have_references(document.current.content)
        ):
            return
        invoice = await load_referring_invoice(document)
        await retry_record_update(
            lambda: ReferenceCheck(
                StoredOriginalRepository(store, document), invoice, is_signed=True
            ).check_and_claim()
        )
    except (*DECODE_ERRORS, MalformedRequestError, TruncatedStreamError):
        log.exception("Document %s is corrupt, so it counts in no balance. Run `fiscalflow verify`.", id)
