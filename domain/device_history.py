"""A device's history: the cloud's append-only copy of what an edge agent needs to recognise a resend.

Each upload batch appends one page. A buffer that was restored or lost downloads the pages after its cursor.
"""

from typing import Annotated, Literal
from uuid import UUID

from msgspec import Meta, Struct

from domain.russia.fiscal_doc import FiscalDoc
from domain.zatca.unit_protocol import EdgeInvoice, ReportingStatus

HISTORY_PATH = "/api/v1/edge/history"
MAX_HISTORY_DAYS = 36_500
MAX_PAGE_INDEX = 10**12 - 1

_Identifier = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+/=:-]{1,100}\Z")]
_Text = Annotated[str, Meta(max_length=1000)]


class HistoryCursor(Struct, frozen=True):
    """The last page that a buffer has. Pages are numbered from 1."""

    index: Annotated[int, Meta(ge=0, le=MAX_PAGE_INDEX)] = 0
    fingerprint: _Text = ""
    """Of the page's content, because a restored cloud reuses indexes."""


class ChainLink(Struct, frozen=True):
    unit: _Identifier
    icv: Annotated[int, Meta(ge=0, le=2**53)]
    hash: _Identifier


class SaleEntry(Struct, frozen=True, tag="sale", omit_defaults=True):
    request_hash: _Identifier
    """Of the idempotency key and the sale. The cloud lacks the key, so a rebuilt entry has `receipt_id`."""
    receipt_id: UUID
    signer: Literal["register", "cloud"]
    fiscal_doc: FiscalDoc | None = None
    paper: _Text | None = None
    rejection_reason: _Text | None = None

    @property
    def is_rebuilt(self) -> bool:
        return self.request_hash == str(self.receipt_id)


class CashEntry(Struct, frozen=True, tag="cash"):
    request_hash: _Identifier
    """Of the idempotency key and the cash move."""
    direction: Literal["cash_in", "cash_out"]
    amount: _Text
    state: _Text
    shift: _Text | None
    cash_in_drawer: _Text | None
    reason: _Text | None


class InvoiceEntry(Struct, frozen=True, tag="invoice", omit_defaults=True):
    invoice_id: UUID
    link: ChainLink
    report_by: float
    """The reporting deadline, in Unix seconds."""
    revisions: list[str]
    """The edge unit's encoded events for each revision, up to the one that `link` signs."""
    invoice: EdgeInvoice | None = None
    """With `status`, added from the invoice's document for a download. None if the cloud never stored it."""
    status: ReportingStatus | None = None


HistoryEntry = SaleEntry | CashEntry | InvoiceEntry


class HistoryAppend(Struct, frozen=True):
    cursor: HistoryCursor
    entries: Annotated[list[HistoryEntry], Meta(max_length=1000)]
    id_key: UUID | None = None
    """The key from which the buffer derives its receipts' IDs."""


class HistoryDownload(Struct, frozen=True):
    cursor: HistoryCursor
    entries: list[HistoryEntry]
    is_complete: bool
    chain_head: ChainLink | None = None
    """The last link that the cloud has verified, if it is after the edge unit's own."""
    id_key: UUID | None = None
    """The ID key of the device's earlier buffers. Only in a download from the first page."""
    installations: list[UUID] = []
    """The device's buffers that have sent a heartbeat. Only in a download from the first page."""
    skipped_through: int = 0
    """The index of the last page that was skipped for its age, or 0."""
