"""An edge unit's invoice as a document in the cloud.

Each uploaded signed copy is stored as an input, named by its upload hash. A revision selects one of them.
"""

import hashlib
from datetime import datetime

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.edge_protocol import Upload
from domain.workflow.document import Document, Revision, Status, derive_document_id
from domain.workflow.events import Commit, Content, InputReceived, RequestRevised
from domain.zatca.fields import RIYADH
from domain.zatca.invoice_document import build_invoice_content
from domain.zatca.metadata import read_invoice_metadata
from domain.zatca.request import InvoiceRequest
from domain.zatca.unit_protocol import EdgeInvoice

CHAIN_FORKED_CODE = "CHAIN_FORKED"

_INPUT_PREFIX = "seal "


class ReceivedInvoice(Struct, frozen=True):
    invoice: EdgeInvoice = msgspec.field(name="sealed")
    digest: str
    """The digest of the invoice's request."""
    reported: bool = False
    rejection_reason: str | None = msgspec.field(name="refusal", default=None)
    """With `reported`, the result that the edge unit already has. A cloud restored from a backup needs it."""


def compute_upload_hash(upload: Upload) -> str:
    return hashlib.sha256(upload.sale).hexdigest()[:16]


def derive_duplicate_id(invoice_id: str, invoice: EdgeInvoice) -> str:
    """Return the document ID of `invoice` if a different invoice with its number already has `invoice_id`."""
    return derive_document_id(invoice_id, invoice.first_hash)


def build_uploaded_content(
    request: InvoiceRequest, invoice: EdgeInvoice, unit_name: str, upload_hash: str
) -> Content:
    content = build_invoice_content(request, invoice.request, invoice.issued_at.astimezone(RIYADH))
    metadata = replace(
        read_invoice_metadata(content),
        mode="PHASE_2",
        # An edge unit of release 0.1.0 signs an export as simplified, and that invoice must be reported.
        subtype=request.subtype_ignoring_export,
        unit=unit_name,
        edge_unit=unit_name,
        uuid=invoice.uuid,
        icv=invoice.icv,
        hash=invoice.hash,
        upload_hash=upload_hash,
    )
    return replace(content, metadata=msgspec.to_builtins(metadata))


def mark_as_duplicate(content: Content, other_id: str) -> Content:
    """Return `content` with `other_id`, the ID of a different invoice that has the same number."""
    metadata = replace(read_invoice_metadata(content), duplicate_of=other_id)
    return replace(content, metadata=msgspec.to_builtins(metadata))


def build_input_event(upload_hash: str, received: ReceivedInvoice, now: datetime) -> InputReceived:
    return InputReceived(at=now, metadata={_INPUT_PREFIX + upload_hash: msgspec.to_builtins(received)})


def decide_upload_events(
    document: Document, content: Content, received: ReceivedInvoice, now: datetime
) -> Commit:
    """Return the events that add an upload to an existing `document`. A repeated upload may yield none."""
    metadata = read_invoice_metadata(content)
    upload_hash = metadata.upload_hash
    events: Commit = []
    if not has_upload(document, upload_hash):
        events.append(build_input_event(upload_hash, received, now))
    is_unused = all(
        read_invoice_metadata(revision.content).upload_hash != upload_hash for revision in document.revisions
    )
    # Only a definite rejection allows a revision. Until then the upload is stored only as an input.
    is_rejected = document.status is Status.REJECTED and not document.current.dismissed
    if is_unused and is_rejected and not received.rejection_reason:
        events.append(RequestRevised(at=now, by=f"the till {metadata.edge_unit}", content=content))
    return events


def has_upload(document: Document, upload_hash: str) -> bool:
    return _INPUT_PREFIX + upload_hash in document.inputs


def get_received_invoices(document: Document) -> dict[str, ReceivedInvoice]:
    """Return every signed copy, by upload hash."""
    return {
        name.removeprefix(_INPUT_PREFIX): msgspec.convert(value, ReceivedInvoice)
        for name, value in document.inputs.items()
        if name.startswith(_INPUT_PREFIX)
    }


def get_received_invoice(document: Document, revision: Revision) -> ReceivedInvoice:
    input_name = _INPUT_PREFIX + read_invoice_metadata(revision.content).upload_hash
    return msgspec.convert(document.inputs[input_name], ReceivedInvoice)
