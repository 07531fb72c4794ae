"""The buffered record of one sale, with separate states for signing, printing, the OFD and the upload."""

from enum import StrEnum

import msgspec
from msgspec import Struct

from domain.edge_protocol import SignerKind
from domain.russia import FiscalDoc


class FiscalState(StrEnum):
    QUEUED = "queued"
    IN_DOUBT = "in_doubt"
    # An edge unit's invoice that is not yet reported to ZATCA. It becomes SIGNED once it is reported.
    AWAITING_REPORT = "sealed"
    SIGNED = "signed"
    REFUSED = "refused"
    # An operator has withdrawn the sale from processing.
    DISMISSED = "dismissed"
    # The upload was abandoned, but the cloud may have stored the sale and had it signed.
    UNKNOWN = "unknown"


class UploadState(StrEnum):
    PENDING = "pending"
    SYNCED = "synced"
    DEAD_LETTER = "dead_letter"
    RESOLVED = "resolved"


class OfdState(StrEnum):
    WAITING = "waiting"
    ACKNOWLEDGED = "acknowledged"
    # The drive that signed it is no longer in the register.
    UNKNOWN = "unknown"


class BufferedReceipt(Struct, frozen=True):
    """A row of the `receipts` table. The encoded field names are the column names."""

    sequence: int
    id: str
    digest: bytes
    pos_label: str = msgspec.field(name="till")
    """The `pos_id` label under which metrics count this receipt."""
    sold_at: str
    hlc: str
    signer: SignerKind
    fiscal: str = FiscalState.QUEUED
    intent: bytes | None = None
    likely_doc: bytes | None = None
    fiscal_doc: bytes | None = None
    reason: str | None = None
    """Why the sale is not signed, or why an operator must review a sale that the cloud signed."""
    paper: str | None = None
    ofd: str | None = None
    upload: str = UploadState.PENDING
    revision: int = 0
    """Incremented on each change that must be uploaded."""
    backoff_count: int = msgspec.field(name="waits", default=0)
    """Consecutive uploads without a final result. Determines the backoff delay."""
    attempts: int = 0
    """How many of those uploads failed because of this receipt."""
    failed_at: float | None = None
    last_error: str | None = None
    server_time: str | None = None
    change: str | None = None
    key: str = ""
    provisional_id: str | None = None

    @property
    def document(self) -> FiscalDoc | None:
        return _decode_doc(self.fiscal_doc) if self.fiscal_doc else None

    @property
    def likely_document(self) -> FiscalDoc | None:
        return _decode_doc(self.likely_doc) if self.likely_doc else None

    @property
    def awaits_signature(self) -> bool:
        return self.fiscal in (FiscalState.QUEUED, FiscalState.IN_DOUBT)

    @property
    def is_refused_or_dismissed(self) -> bool:
        return self.fiscal in (FiscalState.REFUSED, FiscalState.DISMISSED)


class ReceiptEvent(Struct, frozen=True):
    type: str
    """What happened, such as `receipt_added`."""
    at: str
    """Its time."""
    detail: str | None
    """Its cause, or the operator's note."""


SIGNED_AFTER_DISMISSAL_CONDITION = "fiscal = 'signed' AND signer = 'cloud' AND reason IS NOT NULL"
"""Matches a sale that the cloud signed after its dismissal, until an operator acknowledges it."""

HELD_CONDITION = "fiscal != 'signed' AND fiscal = 'in_doubt' AND signer = 'register' AND intent IS NULL"
"""Matches a sale that is held because another copy of the buffer may have had it signed."""


def build_document_condition(column: str) -> str:
    """Return an SQL condition that `column` holds a document. It binds the drive serial and the number."""
    format_field = f"json_extract(CAST({column} AS TEXT), '$.{{}}')".format
    return f"({format_field('fn_number')}, {format_field('fiscal_doc_number')}) = (?, ?)"


RECEIPT_COLUMNS = ", ".join(BufferedReceipt.__struct_encode_fields__)

_decode_doc = msgspec.json.Decoder(FiscalDoc).decode
