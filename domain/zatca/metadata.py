"""The metadata in an invoice's events. The encoded field names are a storage format."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from domain.workflow.events import Content, SubmissionPrepared

InvoiceMode = Literal["PHASE_1", "PHASE_2"]
InvoiceSubtype = Literal["standard", "simplified"]


class InvoiceMetadata(Struct, frozen=True, omit_defaults=True):
    """The metadata of an invoice's content. Only an edge unit's upload has the fields from `unit` on."""

    mode: InvoiceMode
    invoice_type: str
    subtype: InvoiceSubtype
    supply_date: str | None = None
    """None only in format 1, which also lacks the next five fields. See `read_complete_metadata`."""
    buyer_name: str | None = None
    buyer_tax_number: str | None = None
    buyer_id: str | None = None
    """The scheme and the value, separated by a space."""
    original_invoice_number: str | None = None
    prepayment_count: int = 0
    unit: str | None = None
    edge_unit: str | None = msgspec.field(name="till", default=None)
    uuid: str | None = None
    icv: int | None = None
    hash: str | None = None
    upload_hash: str = msgspec.field(name="seal", default="")
    duplicate_of: str | None = msgspec.field(name="twin_of", default=None)
    """The ID of another invoice to which the edge unit gave the same number."""


class SignatureMetadata(Struct, frozen=True):
    """The metadata of a chain entry, which a signed submission includes."""

    uuid: str
    icv: int
    hash: str
    qr: str | None


class Phase1Metadata(Struct, frozen=True):
    """The metadata that a Phase 1 submission includes instead of a signature."""

    qr: str
    seller: dict[str, Any]
    """The seller at the time of issue, as there is no XML to record it. Format 1 lacks it."""


class RateTotal(Struct, frozen=True):
    rate: Annotated[str, Meta(description="Such as `15%`, `0%`, `exempt` or `out of scope`")]
    taxable: str
    """The amount without VAT."""
    tax: str
    """The VAT."""
    prepaid_taxable: str
    """The part of `taxable` that prepayments have covered."""
    prepaid_tax: str
    """The part of `tax` that prepayments have covered."""


class AmountMetadata(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The amounts that every submission includes."""

    unit: str
    total_tax_exclusive: str
    total_tax_amount: str
    total_amount: str
    payable_amount: str
    currency: str
    exchange_rate: str | None = None
    tax_in_sar: str | None = None
    tax_breakdown: list[RateTotal]


class ResultMetadata(Struct, frozen=True):
    """The metadata of an accepted result. If `qr` is unset, the submission's QR stays valid."""

    authority_status: str
    qr: str | msgspec.UnsetType | None = msgspec.UNSET


def read_invoice_metadata(content: Content) -> InvoiceMetadata:
    return msgspec.convert(content.metadata, InvoiceMetadata)


def read_signature_metadata(submission: SubmissionPrepared) -> SignatureMetadata:
    return msgspec.convert(submission.metadata, SignatureMetadata)
