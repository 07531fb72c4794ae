"""The route of an invoice that an edge unit signed. It verifies and reports the XML, and never signs.

Invoice errors:
- `NUMBER_REUSED`: A Saudi edge unit used the number of another invoice, which `twin_of` names, so this one is
  in doubt. Decide that it is booked if both are one sale, or not booked to have it reported.
- `REJECTED_EARLIER`: A Saudi edge unit knows that it was rejected, and a restored cloud had lost that.
- `TILL_NOT_SIMPLIFIED`: A Saudi edge unit uploaded a standard invoice.
- `TILL_WRONG_CERTIFICATE`: The uploaded XML is signed with another certificate than the edge unit's.
- `TILL_XML_DAMAGED`: The uploaded XML is unreadable, or does not match its hash, signature or QR code.
- `TILL_XML_DISAGREES`: The uploaded XML differs from its request or its seller.

Invoice warnings:
- `CHAIN_FORKED`: Two invoices of a Saudi edge unit have one ICV, or a previous invoice hash (PIH) does not
  match. Both are reported. Shut down any copy of the edge unit, and onboard it again.
- `REPORTED_EARLIER`: A Saudi edge unit knows that it was reported, so a restored cloud did not resend it.
"""

import asyncio
from base64 import b64decode
from dataclasses import dataclass
from datetime import datetime

import msgspec

from adapters.zatca.routes import Phase2Route
from domain.diagnostics import Diagnostic
from domain.workflow.document import Document
from domain.workflow.events import Content, DoubtResolved, Metadata, SubmissionPrepared
from domain.workflow.results import FinalResult, RouteResult
from domain.zatca import rules
from domain.zatca.amount_metadata import build_amount_metadata
from domain.zatca.amounts import Totals
from domain.zatca.edge_invoice import CHAIN_FORKED_CODE, get_received_invoice
from domain.zatca.invoice_document import restore_original_fields
from domain.zatca.metadata import ResultMetadata, SignatureMetadata, read_invoice_metadata
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from domain.zatca.signing import FIRST_PIH
from domain.zatca.unit import Unit
from domain.zatca.unit_checks import build_expiry_warnings
from domain.zatca.unit_protocol import EdgeInvoice
from domain.zatca.verification import (
    ChainPosition,
    extract_certificate,
    extract_chain_position,
    extract_qr,
    verify_invoice,
)
from domain.zatca.xml_comparison import find_mismatched_fields
from handlers.ports import AppendEntry, KeyValueStore
from services.cpu_pool import run_by_size

_REPORTED_EARLIER = Diagnostic(
    "REPORTED_EARLIER", "The edge unit recorded this invoice as reported to ZATCA, so it was not sent again."
)


class _CheckedUpload(msgspec.Struct, frozen=True):
    previous_hash: str
    metadata: Metadata
    warnings: tuple[Diagnostic, ...]


@dataclass(frozen=True)
class EdgeUnitRoute:
    phase2_route: Phase2Route
    records: KeyValueStore
    resend_window = Phase2Route.resend_window

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult:
        origin, received = document.origin, get_received_invoice(document, document.current)
        invoice = received.invoice
        unit = await self.phase2_route.accounts.get_unit(origin.tenant, origin.environment, invoice.unit)
        content = document.current.content
        checked = await run_by_size(
            origin.tenant, len(content.request), _check_upload, invoice, content, unit, now
        )
        if isinstance(checked, FinalResult):
            return checked

        self.phase2_route.expiry_logger.log_warning(unit, now)
        warnings = (*await self._detect_fork(invoice, checked.previous_hash), *checked.warnings)
        if not received.reported and (reuse_error := _check_reused_number(document)):
            return FinalResult("in_doubt", (reuse_error,), warnings)
        return SubmissionPrepared(
            at=now, payload=invoice.xml, account=unit.id, metadata=checked.metadata, warnings=warnings
        )

    async def submit_document(self, document: Document) -> RouteResult:
        # A restored cloud receives old invoices again, and ZATCA detects duplicates for only 24 hours.
        received = get_received_invoice(document, document.current)
        if received.reported:
            metadata = msgspec.to_builtins(ResultMetadata("REPORTED"))
            return FinalResult("accepted", (), (_REPORTED_EARLIER,), metadata)
        if received.rejection_reason:
            return FinalResult("rejected", (Diagnostic("REJECTED_EARLIER", received.rejection_reason),))
        return await self.phase2_route.submit_document(document)

    async def _detect_fork(self, invoice: EdgeInvoice, previous_hash: str) -> tuple[Diagnostic, ...]:
        """Return a warning if `invoice` conflicts with another entry of its chain.

        An entry declares two hashes: its own and its predecessor's. The first hash claimed for an ICV is
        stored, so two conflicting entries contend for the same record in either order of arrival.
        """

        async def claim_hash(icv: int, hash: str) -> bool:
            if icv == 0:
                return hash == FIRST_PIH
            return (
                await self.records.claim_record("icv", f"{invoice.unit}:{icv}", hash.encode())
                == hash.encode()
            )

        is_hash_consistent, is_pih_consistent = await asyncio.gather(
            claim_hash(invoice.icv, invoice.hash), claim_hash(invoice.icv - 1, previous_hash)
        )
        if is_hash_consistent and is_pih_consistent:
            return ()
        conflict = (
            "has a PIH that is not the previous ICV's hash"
            if is_hash_consistent
            else "is also another invoice's"
        )
        cause = "The edge unit was restored from a backup, or copied. Onboard it again, to begin a new chain."
        return (Diagnostic(CHAIN_FORKED_CODE, f"ICV {invoice.icv} {conflict}. {cause}", "unit"),)


def has_reported_result(document: Document) -> bool:
    """Return whether the edge unit knows ZATCA's result, in which case the route sends nothing."""
    received = get_received_invoice(document, document.current)
    return bool(received.reported or received.rejection_reason)


def _check_upload(
    invoice: EdgeInvoice, content: Content, unit: Unit, now: datetime
) -> _CheckedUpload | FinalResult:
    xml = invoice.xml.encode()
    request, correction_warnings = restore_original_fields(parse_invoice_request(content.request), content)
    # Validation errors are left to ZATCA: the buyer has this invoice, even if newer rules reject it.
    validation, position = rules.validate_invoice(request, unit.seller, now), extract_chain_position(xml)
    if errors := _verify_edge_invoice(invoice, position, unit, request, validation.totals):
        return FinalResult("rejected", errors)
    signature = SignatureMetadata(invoice.uuid, invoice.icv, invoice.hash, extract_qr(xml))
    amounts = build_amount_metadata(unit.name, request, validation.totals)
    return _CheckedUpload(
        position.previous_hash,
        msgspec.to_builtins(signature) | msgspec.to_builtins(amounts),
        (*correction_warnings, *build_expiry_warnings(unit, now), *validation.warnings),
    )


def _verify_edge_invoice(
    invoice: EdgeInvoice, position: ChainPosition, unit: Unit, request: InvoiceRequest, totals: Totals
) -> tuple[Diagnostic, ...]:
    xml = invoice.xml.encode()
    if messages := verify_invoice(xml):
        return tuple(Diagnostic("TILL_XML_DAMAGED", message) for message in messages)
    errors = []
    certificate = "".join(b64decode(unit.credentials.token).decode().split()) if unit.credentials else ""
    if extract_certificate(xml) != certificate:
        message = f"The XML is not signed with the certificate of the unit {unit.name!r}."
        errors.append(Diagnostic("TILL_WRONG_CERTIFICATE", message))
    if not request.is_simplified:
        errors.append(
            Diagnostic("TILL_NOT_SIMPLIFIED", "An edge unit may sign only simplified invoices.", "subtype")
        )
    mismatched_fields = find_mismatched_fields(invoice, request, unit.seller, totals)
    if (position.icv, position.hash) != (str(invoice.icv), invoice.hash):
        mismatched_fields.append("ICV or hash")
    if mismatched_fields:
        message = f"The XML and the request that came with it differ in: {', '.join(mismatched_fields)}."
        errors.append(Diagnostic("TILL_XML_DISAGREES", message))
    return tuple(errors)


def _check_reused_number(document: Document) -> Diagnostic | None:
    """Return an error if another invoice has this number and no operator has decided on it.

    Only an operator can distinguish a second sale from the first one, re-entered after a restore.
    """
    other_id = read_invoice_metadata(document.origin.content).duplicate_of
    is_decided = isinstance(document.last_event, DoubtResolved)
    if not other_id or is_decided or any(revision.submission for revision in document.revisions):
        return None
    return Diagnostic(
        "NUMBER_REUSED",
        f"The edge unit gave this number to the invoice {other_id} too. Record a decision on the invoice "
        f"{document.id}: booked if both are one sale, or not booked to have it reported as another.",
        "invoice_number",
    )
