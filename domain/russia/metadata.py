"""The metadata in a receipt's events. The encoded field names are a storage format."""

from datetime import date
from decimal import Decimal
from typing import Literal

import msgspec
from msgspec import Struct

from domain.russia.codes import SaleType
from domain.russia.fiscal_doc import FiscalDoc
from domain.workflow.document import Document
from domain.workflow.events import Content, Metadata

ConfirmationSource = Literal["atol", "ofd", "register"]


class ReceiptMetadata(Struct, frozen=True, omit_defaults=True):
    """The metadata of a receipt's content."""

    signer: str
    device: str | None
    """None for an online sale."""
    pos_id: str
    type: SaleType
    total: str
    idempotency_key_sha256: str | None = None
    installation: str | None = None
    sequence: int | None = None
    hlc: str | None = None
    change: str | None = None
    buyer_name: str | None = None
    buyer_inn: str | None = None


class ReceiptInputs(Struct, frozen=True, omit_defaults=True):
    """What a shop reports about a receipt that its register signs."""

    fiscal_doc: FiscalDoc | None = None
    ofd_acknowledged: bool = False
    drive_removed: bool = False
    rejection_reason: str | None = msgspec.field(name="refusal", default=None)


class AtolMetadata(Struct, frozen=True, omit_defaults=True):
    """The metadata of a submission that is prepared for ATOL."""

    external_id: str
    atol_group: str
    inn: str
    late_base_date: date | None = None
    """The base_date of the correction that is sent in place of the payload, if its first send is late."""


class _PrepaymentMetadata(Struct, frozen=True, omit_defaults=True):
    prepaid_by_rate: dict[str, Decimal] = {}


class _ConfirmationMetadata(Struct, frozen=True, kw_only=True, omit_defaults=True):
    fiscal_doc: FiscalDoc | None = None
    confirmed_by: ConfirmationSource


def read_receipt_metadata(content: Content) -> ReceiptMetadata:
    return msgspec.convert(content.metadata, ReceiptMetadata)


def read_receipt_inputs(document: Document) -> ReceiptInputs:
    return msgspec.convert(document.inputs, ReceiptInputs)


def build_prepayment_metadata(prepaid_by_rate: dict[str, Decimal]) -> Metadata:
    """Return the metadata of a submission whose sale settles these amounts of the receipts that it names."""
    metadata: Metadata = msgspec.to_builtins(_PrepaymentMetadata(prepaid_by_rate))
    return metadata


def read_prepaid_by_rate(document: Document) -> dict[str, Decimal]:
    submission = document.current.submission
    return msgspec.convert(submission.metadata, _PrepaymentMetadata).prepaid_by_rate if submission else {}


def build_confirmation_metadata(source: ConfirmationSource, fiscal_doc: FiscalDoc | None = None) -> Metadata:
    """Return the metadata of an accepted result."""
    metadata: Metadata = msgspec.to_builtins(
        _ConfirmationMetadata(fiscal_doc=fiscal_doc, confirmed_by=source)
    )
    return metadata
