"""An invoice as a workflow document: its ID, its first event, and the content of each revision.

Invoice warnings:
- `ISSUE_TIME_KEPT`: A correction gave another `invoice_date`, but a signed invoice keeps its first one.
"""

from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.parsing import FieldError, MalformedRequestError
from domain.workflow.document import Document, derive_document_id
from domain.workflow.events import Content, RequestDiscovered
from domain.zatca.metadata import InvoiceMetadata, read_invoice_metadata
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from domain.zatca.unchecked_invoice import UncheckedInvoice

ROUTES = {"PHASE_1": "zatca.phase1", "PHASE_2": "zatca.phase2"}
EDGE_UNIT_ROUTE = "zatca.till"

REPORTING_LIMIT = timedelta(hours=24)
"""The time after its issue within which ZATCA must have a simplified invoice."""

_ISSUE_TIME_KEPT = Diagnostic(
    "ISSUE_TIME_KEPT", "A correction keeps the time at which it was first issued.", "invoice_date"
)


def derive_invoice_id(
    tenant: str,
    environment: Environment,
    invoice: InvoiceRequest | UncheckedInvoice,
    edge_unit_name: str | None = None,
) -> str:
    return derive_id_from_number(
        tenant, environment, invoice.invoice_type, invoice.invoice_number, edge_unit_name
    )


def derive_id_from_number(
    tenant: str, environment: Environment, invoice_type: str, number: str, edge_unit_name: str | None
) -> str:
    """Return the document ID of an invoice. Each edge unit has its own series of invoice numbers.

    The unit's name is used, not its ID, so that the result is stable across certificate renewals.
    """
    series = () if edge_unit_name is None else (edge_unit_name,)
    return derive_document_id(tenant, environment, "invoice", invoice_type, number, *series)


def build_discovered_event(
    tenant: str, environment: Environment, route: str, content: Content, now: datetime
) -> RequestDiscovered:
    return RequestDiscovered(
        at=now, tenant=tenant, environment=environment, kind="invoice", route=route, content=content
    )


def build_invoice_content(request: InvoiceRequest, text: str, issued_at: datetime) -> Content:
    metadata = InvoiceMetadata(request.mode, request.invoice_type, request.effective_subtype)
    encoded_metadata = msgspec.to_builtins(_add_request_fields(metadata, request, issued_at))
    return Content(text, request.compute_digest(), request.invoice_number, issued_at, encoded_metadata)


def is_format_1(content: Content) -> bool:
    return "supply_date" not in content.metadata


def read_complete_metadata(content: Content) -> InvoiceMetadata:
    """Return the metadata of `content`. The fields that format 1 lacks are read from its request."""
    metadata = read_invoice_metadata(content)
    if is_format_1(content):
        with suppress(MalformedRequestError):
            return _add_request_fields(metadata, parse_invoice_request(content.request), content.issued_at)
    return metadata


def _add_request_fields(
    metadata: InvoiceMetadata, request: InvoiceRequest, issued_at: datetime
) -> InvoiceMetadata:
    return replace(
        metadata,
        supply_date=str(request.supply_date or issued_at.date()),
        buyer_name=request.buyer_name,
        buyer_tax_number=request.buyer_tax_number,
        buyer_id=f"{request.buyer_id.scheme} {request.buyer_id.value}" if request.buyer_id else None,
        original_invoice_number=request.original_invoice_number,
        prepayment_count=len(request.prepayments),
    )


def build_corrected_content(document: Document, text: str) -> Content:
    """Build a correction's content. It keeps the number, type and mode, and the issue time if signed."""
    current = document.current.content
    metadata = read_invoice_metadata(current)
    request = parse_invoice_request(text).model_copy(update={"mode": metadata.mode})
    require_field_value("invoice_number", request.invoice_number, current.number, "this invoice's")
    require_field_value("invoice_type", request.invoice_type, metadata.invoice_type, "this invoice's")
    is_signed = any(revision.submission for revision in document.revisions)
    return build_invoice_content(request, text, current.issued_at if is_signed else request.invoice_date)


def restore_original_fields(
    request: InvoiceRequest, content: Content
) -> tuple[InvoiceRequest, tuple[Diagnostic, ...]]:
    """Return `request` with the time, mode and subtype of `content`, and a warning if its time differs.

    `request` is parsed from `content.request`. They differ in a correction, which keeps the time and mode,
    and in an export that release 0.1.0 stored as simplified.
    """
    metadata, has_same_time = read_invoice_metadata(content), request.invoice_date == content.issued_at
    if has_same_time and (request.mode, request.effective_subtype) == (metadata.mode, metadata.subtype):
        return request, ()
    restored = request.model_copy(
        update={"invoice_date": content.issued_at, "mode": metadata.mode, "subtype": metadata.subtype}
    )
    return restored, () if has_same_time else (_ISSUE_TIME_KEPT,)


def is_readable(content: Content) -> bool:
    try:
        parse_invoice_request(content.request)
    except MalformedRequestError:
        return False
    return True


def require_field_value(field: str, actual: str | None, expected: str, owner: str) -> None:
    """Raise MalformedRequestError unless `actual` is None or `expected`, the value that `owner` has."""
    if actual not in (None, expected):
        raise build_field_error(f"Must be {owner}, {expected}", field)


def build_field_error(message: str, *field_path: str) -> MalformedRequestError:
    return MalformedRequestError(FieldError(("body", *field_path), message, "value_error"))
