"""Validates and signs invoices offline, with the same `prepare_invoice` as the cloud."""

import asyncio
import dataclasses
from uuid import UUID

from msgspec.structs import replace

from adapters.zatca.expiry_log import ExpiryLogger
from domain.errors import CommandError
from domain.parsing import MalformedRequestError, parse_request
from domain.workflow import decisions
from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Document, Status, apply_event, create_document
from domain.workflow.events import Commit, Metadata, RequestCompleted, RequestDiscovered, RequestRevised
from domain.workflow.results import FinalResult
from domain.zatca.invoice_document import (
    EDGE_UNIT_ROUTE,
    build_corrected_content,
    build_discovered_event,
    build_field_error,
    build_invoice_content,
    derive_invoice_id,
    require_field_value,
)
from domain.zatca.metadata import read_signature_metadata
from domain.zatca.preparation import PreparedInvoice, prepare_invoice
from domain.zatca.reference_check import ReferenceCheck
from domain.zatca.references import may_have_references, read_referring_invoice
from domain.zatca.request import InvoiceRequest
from domain.zatca.signing import get_signer
from domain.zatca.unit_protocol import EdgeInvoice
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.invoice_chain import InvoiceChain, LocalInvoice
from edge_agent.storage.invoice_claims import LocalOriginalRepository
from edge_agent.zatca_unit.identity import EdgeUnitIdentity
from edge_agent.zatca_unit.repeats import find_repeated_invoice

MAX_LINES = 1000
"""Together with MAX_BODY_BYTES, this keeps every invoice's XML small enough to upload."""

CHAIN_BEHIND_MESSAGE = (
    "This edge unit's buffer was restored or lost, so its ICVs would repeat. "
    "It signs again once it has downloaded its chain: connect it to the cloud."
)
_SEND_TO_CLOUD_ADVICE = "Send it to the cloud's /api/v1/invoices."


class InvoiceContentConflictError(Exception):
    pass


class ChainBehindError(Exception):
    pass


class InvoiceSigningService:
    def __init__(self, buffer: Buffer, identity: EdgeUnitIdentity) -> None:
        if identity.credentials is None:
            raise CommandError(
                "This edge unit has no certificate. Run `fiscalflow edge onboard` with a new OTP."
            )
        get_signer(identity.credentials)  # An unreadable key must fail the start, not the first sale.
        self.unit, self.chain = identity.build_unit(), InvoiceChain(buffer)
        self._timing, self._expiry_logger = buffer.timing, ExpiryLogger()
        self._buffer, self._claim_lock = buffer, asyncio.Lock()

    async def submit_invoice(self, text: str) -> LocalInvoice:
        """Store the invoice in `text` durably and return it. Repeating any revision returns it again."""
        unit = self.unit
        try:
            request = self._parse_request(text)
        except MalformedRequestError as validation_error:
            if stored_invoice := find_repeated_invoice(self.chain, unit, text, validation_error):
                return stored_invoice
            raise
        id = derive_invoice_id(unit.tenant, unit.environment, request, unit.name)
        content = build_invoice_content(request, text, request.invoice_date)
        while not (invoice := self.chain.find_invoice(id)):
            discovered = build_discovered_event(
                unit.tenant, unit.environment, EDGE_UNIT_ROUTE, content, self._timing.now()
            )
            await self._store_revision(create_document(id, discovered), discovered, request)
        if not invoice.has_revision(content.digest):
            hint = f"If it was rejected, correct it at /api/v1/invoices/{id}/retry."
            raise InvoiceContentConflictError(f"Invoice {content.number} exists with other content. {hint}")
        return invoice

    async def correct_invoice(self, invoice: LocalInvoice, text: str | None) -> LocalInvoice:
        """Append a new revision of a rejected `invoice`, from `text` or, if None, the stored request."""
        document, view = invoice.document, invoice.view
        if view.status != Status.REJECTED:
            raise InvalidStateError(view.status, view.in_doubt)
        if invoice.is_dismissed:
            raise decisions.DocumentDismissedError(Status.REJECTED)
        if text is None:
            edge_invoice = self.chain.load_edge_invoice(invoice.sequence) if invoice.sequence else None
            if not (text := edge_invoice.request if edge_invoice else document.current.content.request):
                raise build_field_error("The request has been pruned, so send it as the body.")
        request = self._parse_request(text)
        revised = RequestRevised(
            at=self._timing.now(), by="the till", content=build_corrected_content(document, text)
        )
        apply_event(document, revised)
        is_stored = await self._store_revision(document, revised, request)
        if not is_stored or not (corrected := self.chain.find_invoice(document.id)):
            raise InvalidStateError(Status.PROCESSING)
        return corrected

    def _parse_request(self, text: str) -> InvoiceRequest:
        """Parse `text`. Raises MalformedRequestError for an invoice that only the cloud can issue, too."""
        request = parse_request(InvoiceRequest, text)
        if not request.is_simplified:
            cause = (
                "ZATCA must clear a standard invoice before it is issued, so an edge unit cannot sign one."
            )
            raise build_field_error(f"{cause} {_SEND_TO_CLOUD_ADVICE}", "subtype")
        if request.mode != "PHASE_2":
            raise build_field_error(
                f"An edge unit signs Phase 2 invoices only. {_SEND_TO_CLOUD_ADVICE}", "mode"
            )
        if len(request.line_items) > MAX_LINES:
            cause = f"An edge unit signs at most {MAX_LINES:,} lines."
            raise build_field_error(f"{cause} {_SEND_TO_CLOUD_ADVICE}", "line_items")
        require_field_value("unit", request.unit, self.unit.name, "this edge unit's")
        require_field_value("environment", request.environment, self.unit.environment, "this edge unit's")
        return request

    async def _store_revision(
        self, document: Document, request_event: RequestDiscovered | RequestRevised, request: InvoiceRequest
    ) -> bool:
        """Store the current revision, signed or rejected. Return False if another request stored it first."""
        if self.chain.needs_download():
            raise ChainBehindError(CHAIN_BEHIND_MESSAGE)
        revision = document.current
        invoice = prepare_invoice(revision, request, self.unit, request_event.at)
        if isinstance(invoice, FinalResult) or not may_have_references(revision.content):
            return await self._store_result(document, request_event, invoice, {})
        # The lock is held until the commit, so that the next note's check reads this one's claims.
        async with self._claim_lock:
            repository = LocalOriginalRepository(self._buffer, self.unit)
            referring_invoice = read_referring_invoice(document.id, revision.number, revision.content)
            check = ReferenceCheck(repository, referring_invoice, can_wait=False)
            await check.check_and_claim()
            warnings = (*invoice.warnings, *check.warnings)
            result = (
                FinalResult("rejected", tuple(check.errors), warnings)
                if check.errors
                else dataclasses.replace(invoice, warnings=warnings)
            )
            return await self._store_result(document, request_event, result, repository.build_metadata())

    async def _store_result(
        self,
        document: Document,
        request_event: RequestDiscovered | RequestRevised,
        invoice: PreparedInvoice | FinalResult,
        claim_metadata: Metadata,
    ) -> bool:
        unit, revision, now = self.unit, document.current, request_event.at
        if isinstance(invoice, FinalResult):
            terminal_event = decisions.build_terminal_event(revision.number, invoice, now)
            events: Commit = [request_event, terminal_event, RequestCompleted(at=now, outcome="rejected")]
            return await self.chain.store_rejection(document.id, revision.number, events)

        self._expiry_logger.log_warning(unit, now)
        uuid = str(UUID(int=self._timing.rng.getrandbits(128), version=4))
        first_submission = next(filter(None, (earlier.submission for earlier in document.revisions)), None)

        def sign_entry(icv: int, previous_hash: str) -> tuple[EdgeInvoice, Commit]:
            signed, metadata = invoice.sign_entry(uuid, icv, previous_hash)
            edge_invoice = EdgeInvoice(
                unit=unit.id,
                icv=icv,
                uuid=uuid,
                hash=signed.hash,
                first_hash=read_signature_metadata(first_submission).hash
                if first_submission
                else signed.hash,
                issued_at=revision.content.issued_at,
                request=revision.content.request,
                xml=signed.xml,
            )
            # These events are never deleted, so the request and XML go only in the prunable upload.
            return edge_invoice, [
                replace(request_event, content=replace(revision.content, request="")),
                invoice.build_event("", metadata | claim_metadata | {"till": unit.name}),
            ]

        return await self.chain.append_entry(document.id, revision.number, unit.id, unit.name, sign_entry)
