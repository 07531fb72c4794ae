"""Checks an invoice and makes it ready to sign. The cloud and the edge unit both call `prepare_invoice`."""

from dataclasses import dataclass
from datetime import datetime

import msgspec

from domain.diagnostics import Diagnostic
from domain.workflow.document import Revision
from domain.workflow.events import Metadata, SubmissionPrepared
from domain.workflow.results import FinalResult
from domain.zatca import rules
from domain.zatca.amount_metadata import build_amount_metadata
from domain.zatca.invoice_document import restore_original_fields
from domain.zatca.metadata import AmountMetadata, Phase1Metadata, SignatureMetadata
from domain.zatca.qr import build_phase1_qr
from domain.zatca.request import InvoiceRequest
from domain.zatca.signing import SignedInvoice, UnsignedInvoice, get_signer
from domain.zatca.unit import Unit
from domain.zatca.unit_checks import build_expiry_warnings, check_certificate


@dataclass(frozen=True, slots=True)
class PreparedInvoice:
    """An invoice that is checked and rendered, and lacks only its position in the unit's chain."""

    unit: Unit
    unsigned: UnsignedInvoice
    is_simplified: bool
    amount_metadata: AmountMetadata
    warnings: tuple[Diagnostic, ...]
    prepared_at: datetime

    def sign_entry(self, uuid: str, icv: int, previous_hash: str) -> tuple[SignedInvoice, Metadata]:
        """Return the signed invoice, and the metadata of its chain entry."""
        if self.unit.credentials is None:
            raise ValueError(f"Unit {self.unit.id} has no credentials to sign with.")
        signed = self.unsigned.sign(
            get_signer(self.unit.credentials),
            uuid=uuid,
            icv=icv,
            previous_hash=previous_hash,
            now=self.prepared_at,
        )
        # A standard invoice has no valid QR until ZATCA has stamped it.
        qr = signed.qr if self.is_simplified else None
        return signed, msgspec.to_builtins(SignatureMetadata(uuid, icv, signed.hash, qr))

    def build_event(self, payload: str, entry_metadata: Metadata) -> SubmissionPrepared:
        return SubmissionPrepared(
            at=self.prepared_at,
            payload=payload,
            account=self.unit.id,
            metadata=msgspec.to_builtins(self.amount_metadata) | entry_metadata,
            warnings=self.warnings,
        )


def prepare_invoice(
    revision: Revision, request: InvoiceRequest, unit: Unit, now: datetime
) -> PreparedInvoice | FinalResult:
    """Check the certificate and the tax rules, and render `request`, the parsed content of `revision`.

    A revision that is pinned to a chain has passed the checks and may have its entry, so is never rejected.
    """
    request, correction_warnings = restore_original_fields(request, revision.content)
    if not revision.pin and (certificate_error := check_certificate(unit, request, now)):
        return FinalResult("rejected", (certificate_error,))
    validation = rules.validate_invoice(request, unit.seller, now)
    if not revision.pin and validation.errors:
        return FinalResult("rejected", tuple(validation.errors), tuple(validation.warnings))
    return PreparedInvoice(
        unit=unit,
        unsigned=UnsignedInvoice(request, unit.seller, validation.totals),
        is_simplified=request.is_simplified,
        amount_metadata=build_amount_metadata(unit.name, request, validation.totals),
        warnings=(*correction_warnings, *build_expiry_warnings(unit, now), *validation.warnings),
        prepared_at=now,
    )


def prepare_phase1_invoice(
    revision: Revision, request: InvoiceRequest, unit: Unit, now: datetime
) -> SubmissionPrepared | FinalResult:
    """Check the tax rules and build the QR. A Phase 1 invoice has no XML, signature or chain entry."""
    request, correction_warnings = restore_original_fields(request, revision.content)
    validation = rules.validate_invoice(request, unit.seller, now)
    if validation.errors:
        return FinalResult("rejected", tuple(validation.errors), tuple(validation.warnings))
    amounts = build_amount_metadata(unit.name, request, validation.totals)
    qr = build_phase1_qr(request, unit.seller, validation.totals)
    phase1_metadata = Phase1Metadata(qr, unit.seller.model_dump(mode="json"))
    metadata = msgspec.to_builtins(amounts) | msgspec.to_builtins(phase1_metadata)
    warnings = (*correction_warnings, *validation.warnings)
    return SubmissionPrepared(at=now, payload="", account=None, metadata=metadata, warnings=warnings)
