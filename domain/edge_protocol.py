"""Wire messages between an edge agent and the cloud.

An upload contains the shop's complete state of a receipt, so it is idempotent. The agent repeats it
whenever that state changes, and to fetch the signature of a sale that the cloud registers.
"""

from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from msgspec import Meta, Raw, Struct, field

from domain.device_history import HistoryAppend, HistoryCursor
from domain.environment import Environment
from domain.russia.fiscal_doc import FiscalDoc
from domain.zatca.unit_protocol import ChainHead, ReportingStatus

UPLOAD_PATH = "/api/v1/edge/receipts"
HEARTBEAT_PATH = "/api/v1/edge/heartbeat"
OWNER_PATH = "/api/v1/edge/owner"
WRONG_OWNER_STATUS = 412
MAX_BATCH_SIZE = 500
MAX_HEARTBEAT_ALERTS = 10
MAX_BATCH_BYTES = 10 * 1024 * 1024

SignerKind = Literal["register", "cloud", "till"]
Count = Annotated[int, Meta(ge=0, le=2**53)]
BoundedText = Annotated[str, Meta(max_length=1000)]


class BufferOwner(Struct, frozen=True):
    """The owner of a buffer. Uploaded under another owner's key, its sales would be fiscalised twice."""

    tenant: str
    """The tenant's ID."""
    environment: Environment
    """The key's environment."""
    device: str
    """The key's device name."""

    def __str__(self) -> str:
        return f"the device {self.device} of {self.tenant} in {self.environment}"


def describe_wrong_owner(buffer_owner: BufferOwner, key_owner: BufferOwner) -> str:
    return (
        f"This buffer belongs to {buffer_owner}, and the key is for {key_owner}. "
        "Give the agent a key for the buffer's owner, or start it with an empty --data directory."
    )


class Upload(Struct, frozen=True, kw_only=True, omit_defaults=True):
    receipt_id: UUID
    sequence: Annotated[int, Meta(ge=1, le=2**53)]
    """Numbers an installation's receipts from 1, without gaps."""
    sold_at: Annotated[datetime, Meta(tz=True)]
    """In the shop's own time zone."""
    hlc: BoundedText
    signer: SignerKind
    """Fixed when the sale is accepted."""
    sale: Raw
    """A ResolvedSale, or the EdgeInvoice of a Saudi edge unit."""
    fiscal_doc: FiscalDoc | None = None
    ofd_acknowledged: bool = False
    drive_removed: bool = False
    """The fiscal drive was removed before the OFD acknowledged, so no acknowledgement will be seen."""
    rejection_reason: BoundedText | None = field(name="refusal", default=None)
    """Why the register permanently rejected the sale, or why the cloud rejected it."""
    dismissed: bool = False
    """An operator in the shop dismissed a sale that the cloud register rejected. It must not be retried."""
    retried: bool = False
    """The cloud register rejected the sale once, and the cloud has retried it since."""
    reported: bool = False
    """The shop has received confirmation that ZATCA has the invoice, or the cloud register signed it."""
    provisional_id: UUID | None = None
    """The ID that the POS got before a new buffer reached the cloud. It stays valid there."""


class UploadBatch(Struct, frozen=True):
    installation: UUID
    """Identifies one buffer. A shop that loses its disk gets a new ID."""
    receipts: Annotated[list[Raw], Meta(max_length=MAX_BATCH_SIZE)]
    """Encoded Uploads. Each is decoded separately, so one invalid receipt does not fail the batch."""
    owner: BufferOwner | None = None
    history: HistoryAppend | None = None
    sent_at: Annotated[datetime, Meta(tz=True)] | None = None
    """On the clock that gave each `sold_at`, so that the cloud can correct them if that clock is wrong."""


class ReportedSignature(Struct, frozen=True):
    """The fields of an invoice's view that identify the signed copy which the cloud reports."""

    uuid: str | None
    icv: int | None
    hash: str | None
    qr: str | None


class UploadResult(Struct, frozen=True, omit_defaults=True):
    result: Literal["stored", "refused", "unavailable"]
    """`refused` concerns this receipt and counts as an attempt. `unavailable` is an outage."""
    detail: str | None = None
    """The reason for `refused`; or, with `stored`, why the cloud register has not signed the sale."""
    fiscal_doc: FiscalDoc | None = None
    """The cloud register's signature, once there is one."""
    rejected: bool = False
    """The cloud register has definitely not signed the sale, and will not unless an operator acts."""
    invoice: ReportingStatus | None = None
    """The reporting status of an edge unit's invoice that the cloud had already stored."""
    other_signature: ReportedSignature | None = None
    """Set if another copy of the edge unit signed the invoice first, so that `invoice` is not this one's."""
    signed_by_decision: bool = False
    """An operator decided that the cloud register signed the sale. The signature was never received."""
    dismissed: bool = False
    """The rejection is permanent."""


class UploadBatchResult(Struct, frozen=True, omit_defaults=True):
    server_time: datetime
    results: list[UploadResult]
    """In the order of the batch."""
    history_cursor: HistoryCursor | None = None
    """After the batch's page, if the agent has every earlier one."""


class Heartbeat(Struct, frozen=True, kw_only=True):
    installation: UUID
    """The ID of the agent's buffer."""
    sent_at: Annotated[datetime, Meta(tz=True)]
    """The agent's time."""
    last_sequence: Count
    """The sequence number of the last receipt."""
    synced_through: Count
    """The shop considers every receipt up to this sequence number uploaded or dead-lettered."""
    backlog: Count
    """Receipts that wait for upload."""
    dead_letters: Count
    """Receipts in the dead-letter queue."""
    oldest_unsent_at: Annotated[datetime, Meta(tz=True)] | None = None
    """The time of the oldest sale that waits for upload."""
    oldest_dead_at: Annotated[datetime, Meta(tz=True)] | None = None
    """The time of the oldest dead letter's sale."""
    health: Literal["healthy", "degraded", "unhealthy"]
    """The agent's health."""
    register: BoundedText
    """A human-readable description of the register's state."""
    shop_name: BoundedText | None = None
    """The same for the agents of all registers in one shop."""
    interval_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 30
    """The time between heartbeats."""
    unsigned: Count | None = None
    """Sales that wait for the register. None from an agent of release 0.1.0."""
    alerts: Annotated[tuple[BoundedText, ...], Meta(max_length=MAX_HEARTBEAT_ALERTS)] = ()
    """The messages of the active alerts."""
    head: ChainHead | None = None
    """The end of a Saudi edge unit's chain."""
    owner: BufferOwner | None = None
    """Whom the buffer belongs to."""


class HeartbeatResult(Struct, frozen=True):
    server_time: datetime
    missing: list[tuple[int, int]]
    """Inclusive ranges up to `synced_through` that the cloud lacks. The agent uploads them again."""
    forked: bool = False
    """The cloud has an ICV above `head`, which only another copy of the edge unit can have signed."""
