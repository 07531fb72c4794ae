"""The originals and claims in an edge unit's own chain.

A note's claims are in the metadata of its SubmissionPrepared event, so they are stored in its chain entry's
commit. The caller serialises checks, so they need no concurrency control.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from domain.workflow.document import Status
from domain.workflow.events import Metadata
from domain.zatca.claims import Claim
from domain.zatca.invoice_document import derive_id_from_number, is_format_1
from domain.zatca.references import Original, read_original, read_referring_invoice
from domain.zatca.unit import Unit
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.invoice_chain import InvoiceChain, LocalInvoice

_METADATA_KEY = "claims"

# Notes follow their original, so a return costs a scan of the sales since, not of the whole chain.
# Format 1 has no claims and no supply_date, so its candidates are selected by type or prepaid amount.
_CANDIDATES_SQL = """
    SELECT DISTINCT id FROM (
        SELECT id, CAST(events AS TEXT) AS text FROM invoices
        WHERE sequence > (SELECT min(sequence) FROM invoices WHERE id = ?1)
    )
    WHERE instr(text, ?1) OR (
        NOT instr(text, '"supply_date"')
        AND (text GLOB '*"invoice_type":"38[13]"*' OR text GLOB '*"prepaid_taxable":"[1-9]*')
    )
"""


@dataclass
class LocalOriginalRepository:
    """The `OriginalRepository` for one revision. It collects that revision's claims for `build_metadata`."""

    buffer: Buffer
    unit: Unit
    _new_claims: list[tuple[str, Claim]] = field(default_factory=list)

    def build_metadata(self) -> Metadata:
        return {_METADATA_KEY: msgspec.to_builtins(self._new_claims)} if self._new_claims else {}

    def derive_id(self, invoice_type: str, number: str) -> str:
        return derive_id_from_number(
            self.unit.tenant, self.unit.environment, invoice_type, number, self.unit.name
        )

    async def find_original(self, id: str) -> Original | None:
        invoice = InvoiceChain(self.buffer).find_invoice(id)
        return read_original(invoice.document, invoice.view.status) if invoice else None

    async def list_ids_in_other_series(self, invoice_types: Sequence[str], number: str) -> list[str]:
        return []

    async def list_claims(self, original_id: str) -> list[Claim]:
        chain = InvoiceChain(self.buffer)
        invoices = (
            chain.find_invoice(id) for (id,) in self.buffer.database.read(_CANDIDATES_SQL, (original_id,))
        )
        return [
            claim
            for invoice in filter(None, invoices)
            for claimed_id, claim in self._read_claims(invoice)
            if claimed_id == original_id
        ]

    async def add_claim(self, original_id: str, claim: Claim) -> None:
        self._new_claims.append((original_id, claim))

    async def get_claim_status(self, claim: Claim) -> Status:
        invoice = InvoiceChain(self.buffer).find_invoice(claim.document)
        if not invoice or invoice.view.status is Status.REJECTED:
            return Status.REJECTED
        # The buyer has it. Waiting for its report would block a return on a debit note while offline.
        return Status.CLEARED

    def _read_claims(self, invoice: LocalInvoice) -> list[tuple[str, Claim]]:
        id, revision = invoice.document.id, invoice.document.current
        if not revision.submission:
            return []
        if not is_format_1(revision.content):
            return msgspec.convert(
                revision.submission.metadata.get(_METADATA_KEY, []), list[tuple[str, Claim]]
            )
        if not (request := InvoiceChain(self.buffer).list_requests(invoice)[-1]):
            return []  # It has been pruned. The cloud still counts it.
        referring = read_referring_invoice(id, revision.number, replace(revision.content, request=request))
        return [
            (
                self.derive_id("386" if reference.is_prepayment else "388", reference.number),
                Claim(
                    id,
                    revision.number,
                    reference.kind,
                    referring.number,
                    referring.currency,
                    reference.amounts,
                ),
            )
            for reference in referring.references
        ]
