"""The API view of an invoice, in the cloud and on an edge unit.

Invoice warnings:
- `SEALED_TWICE`: Two copies of a Saudi edge unit signed the same request. Only one signature is reported.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType, field, to_builtins
from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document
from domain.zatca.edge_invoice import get_received_invoices
from domain.zatca.invoice_document import is_format_1, read_complete_metadata
from domain.zatca.metadata import InvoiceMode, InvoiceSubtype, RateTotal, read_invoice_metadata
from projections.progress import DocumentView, Timestamp, assemble_view

_RequestValue = Annotated[str | UnsetType, Meta(description="Only if the request has it")]
_ForeignCurrencyValue = Annotated[str | UnsetType, Meta(description="Only in another currency than SAR")]


class InvoiceView(DocumentView, frozen=True, kw_only=True):
    invoice_number: str
    """The request's number."""
    invoice_date: Timestamp
    """The time of issue, in Riyadh."""
    invoice_type: str
    """`388`, `381`, `383` or `386`."""
    subtype: InvoiceSubtype
    """The request's subtype, or its default."""
    mode: InvoiceMode
    """The request's mode."""
    supply_date: str | UnsetType = UNSET
    """The date of the supply."""
    buyer_name: _RequestValue = UNSET
    buyer_tax_number: _RequestValue = UNSET
    original_invoice_number: _RequestValue = UNSET
    unit: str | None = None
    """The signing unit's name."""
    authority_status: Literal["CLEARED", "REPORTED"] | None = None
    """ZATCA's status. None in Phase 1."""
    uuid: str | None = None
    """The UUID of the signed revision."""
    icv: int | None = None
    """The invoice counter value: its position in the signing unit's chain."""
    hash: str | None = None
    """The invoice hash, in base64."""
    qr: Annotated[str | None, Meta(description="Base64 of the QR's tags")] = None
    """A simplified invoice has it once it is signed, even while FAILED. A standard one gets ZATCA's."""
    total_tax_exclusive: str | None = None
    """The total without VAT."""
    total_tax_amount: str | None = None
    """The VAT."""
    total_amount: str | None = None
    """The total with VAT."""
    payable_amount: str | None = None
    """The amount due, after prepayments and rounding."""
    currency: str | None = None
    """The currency of the amounts."""
    exchange_rate: _ForeignCurrencyValue = UNSET
    """Riyals for one unit."""
    tax_in_sar: _ForeignCurrencyValue = UNSET
    """The VAT in riyals."""
    tax_breakdown: list[RateTotal] | None = None
    """The totals of each VAT rate."""
    edge_unit: Annotated[
        str | UnsetType, Meta(description="Only if a Saudi edge unit signed it: its name")
    ] = field(name="till", default=UNSET)
    upload_hash: Annotated[
        str | UnsetType, Meta(description="Only if a Saudi edge unit signed it: which upload counts")
    ] = field(name="seal", default=UNSET)
    duplicate_of: Annotated[
        str | UnsetType, Meta(description="The ID of another invoice of its edge unit with this number")
    ] = field(name="twin_of", default=UNSET)


def build_invoice_view(document: Document) -> InvoiceView:
    content = document.current.content
    fields = {"invoice_number": content.number, "invoice_date": content.issued_at.isoformat()}
    if is_format_1(content):
        fields |= to_builtins(read_complete_metadata(content))
    view = assemble_view(InvoiceView, document, fields)
    if len(document.inputs) <= len(document.revisions):
        return view
    return replace(view, warnings=view.warnings + _build_duplicate_warnings(document))


def _build_duplicate_warnings(document: Document) -> list[Diagnostic]:
    """Return a warning for each signed copy that is stored but not reported, because another copy is."""
    used_hashes = {read_invoice_metadata(revision.content).hash for revision in document.revisions}
    return [
        Diagnostic(
            "SEALED_TWICE",
            f"The edge unit also sealed this invoice as ICV {received.invoice.icv}, with the hash "
            f"{received.invoice.hash}. That seal is kept and not reported, so that the sale is booked once.",
        )
        for received in get_received_invoices(document).values()
        if received.invoice.hash not in used_hashes and not received.rejection_reason
    ]
