"""Reads originals from their streams, and keeps the claims on each in one record."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from domain.workflow.document import Document, Status
from domain.zatca.claims import Claim
from domain.zatca.invoice_document import derive_id_from_number
from domain.zatca.metadata import read_invoice_metadata
from domain.zatca.references import Original, read_original
from handlers.ports import RecordVersion, Store
from projections.kinds.invoice_view import InvoiceView
from projections.summary import Listing
from services.document_reader import load_document

RECORD_KIND = "claims"
MAX_INVOICES_PER_NUMBER = 50
"""Above this, such as when every edge unit starts at number 1, the number identifies no original."""

_decode_claims = msgspec.json.Decoder(list[Claim]).decode


@dataclass
class StoredOriginalRepository:
    """The `OriginalRepository` for `document`. Use each instance for one check."""

    store: Store
    document: Document
    is_read_only: bool = False
    _records_by_id: dict[str, tuple[list[Claim], RecordVersion | None]] = field(default_factory=dict)

    @property
    def _edge_unit(self) -> str | None:
        return read_invoice_metadata(self.document.current.content).edge_unit

    def derive_id(self, invoice_type: str, number: str) -> str:
        origin = self.document.origin
        return derive_id_from_number(origin.tenant, origin.environment, invoice_type, number, self._edge_unit)

    async def find_original(self, id: str) -> Original | None:
        stored = await load_document(self.store, self.document.origin.tenant, id)
        return read_original(stored.document, _get_status(stored.document)) if stored else None

    async def list_ids_in_other_series(self, invoice_types: Sequence[str], number: str) -> list[str]:
        origin, edge_unit = self.document.origin, self._edge_unit
        listing = Listing(
            origin.tenant, origin.environment, "invoice", MAX_INVOICES_PER_NUMBER + 1, number=number
        )
        views = [
            summary.read_view(InvoiceView) for summary in await self.store.projections.list_page(listing)
        ]
        if len(views) > MAX_INVOICES_PER_NUMBER:
            return []
        return [
            view.id
            for view in views
            if view.invoice_type in invoice_types and (view.edge_unit or None) != edge_unit
        ]

    async def list_claims(self, original_id: str) -> list[Claim]:
        value, version = await self.store.records.get_versioned(RECORD_KIND, original_id)
        claims = _decode_claims(value) if value else []
        self._records_by_id[original_id] = claims, version
        return claims

    async def add_claim(self, original_id: str, claim: Claim) -> None:
        if self.is_read_only:
            return
        claims, version = self._records_by_id[original_id]
        kept = [
            other for other in claims if other.document != claim.document or other.revision >= claim.revision
        ]
        await self.store.records.compare_and_swap(
            RECORD_KIND, original_id, version, msgspec.json.encode([*kept, claim])
        )

    async def get_claim_status(self, claim: Claim) -> Status:
        stored = await load_document(self.store, self.document.origin.tenant, claim.document)
        if stored is None or stored.document.current.number > claim.revision:
            return Status.REJECTED
        # A stale read may show an earlier revision, whose rejection says nothing about this one.
        return (
            _get_status(stored.document)
            if stored.document.current.number == claim.revision
            else Status.PROCESSING
        )


def _get_status(document: Document) -> Status:
    """Return the status, which is REJECTED as soon as the result is recorded, before completion."""
    terminal_event = document.current.terminal_event
    return Status.REJECTED if terminal_event and terminal_event.outcome == "rejected" else document.status
