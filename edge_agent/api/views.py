"""Builds the API's response bodies for a receipt, the buffer and the agent's health."""

from datetime import datetime
from importlib.metadata import version
from typing import Literal

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import asdict

from domain.edge_protocol import SignerKind
from domain.russia import FiscalDoc
from domain.russia.stored_sale import decode_sale
from edge_agent.agent import Agent
from edge_agent.register import PrintState, RegisterStatus
from edge_agent.storage.receipt import BufferedReceipt, FiscalState, ReceiptEvent, UploadState
from edge_agent.unit_status import UnitStatus

_VERSION = version("fiscalflow")
_ESTIMATED_RECEIPT_BYTES = 2048
_UNKNOWN_RESULT_MESSAGE = (
    "It is unknown whether the cloud register signed it. Look it up there before you sell again."
)
_SIGNED_MESSAGES: dict[str | None, str] = {
    PrintState.PRINTED: "Signed and printed.",
    PrintState.PENDING: "Signed. The register will finish the printout when it has paper. Do not sell again.",
    PrintState.UNKNOWN: "Signed. Check that the register printed it. Do not sell again.",
    PrintState.SKIPPED: "Signed. The buyer gets the receipt electronically.",
    PrintState.REPRINTED: "Signed. A copy has been printed.",
    None: "Signed by the cloud register. Nothing is printed here.",
}


class SaleResponse(Struct, frozen=True):
    status: str
    """`printed`: it is signed. `buffered`: it will be signed once, so do not sell it again. `refused`:
    correct the cause, and sell it under a new key. `unknown`: look it up in the cloud first.
    """
    receipt_id: str
    """The receipt's ID in the agent's routes. The cloud lists it as the receipt's number."""
    fiscal_doc: FiscalDoc | None
    """The fiscal document, once it is signed. None if an operator in the cloud decided that it was."""
    message: str
    """The text to show the cashier."""
    fiscal_state: str
    """`queued`, `in_doubt`, `signed`, `refused`, `dismissed` or `unknown`."""
    paper: str | None
    """`printed`, `pending` (no paper yet), `unknown` (offer a reprint), `reprinted` or `skipped`."""
    change: str | None
    """The cash to give back."""


class ReceiptDetails(SaleResponse, frozen=True):
    sequence: int
    """Its position in the buffer."""
    hlc: str
    """Its hybrid logical clock."""
    sold_at: str
    """The time of the sale."""
    signer: SignerKind
    """Who signs it. A sale keeps the signer that it was accepted with."""
    ofd: str | None
    """The OFD's acknowledgement: `waiting`, `acknowledged` or `unknown`."""
    sync_status: str
    """The upload's state: `pending`, `synced`, `dead_letter` or `resolved`."""
    retry_count: int
    """The upload attempts that it has spent."""
    last_error: str | None
    """The cause of the last failed upload."""
    server_time: str | None
    """The cloud's time of its upload."""
    sale: Raw
    """The sale with its final lines, or null once it is pruned."""
    events: list[ReceiptEvent]
    """Its history."""


class BufferStatus(Struct, frozen=True):
    total_capacity: int
    """The receipts that the buffer could hold, estimated from the free disk."""
    current_queued: int
    """The same as `pending`."""
    percent_full: float
    """`pending` as a percentage of `total_capacity`."""
    network_status: Literal["online", "degraded", "offline"]
    """`degraded` after a failed upload, and `offline` with an open circuit breaker or no cloud."""
    total_receipts: int
    """Every receipt in the buffer."""
    pending: int
    """Receipts that wait for upload."""
    synced: int
    """Receipts that the cloud has."""
    failed: int
    """Dead letters, including resolved ones."""
    dlq_size: int
    """Dead letters that are not resolved."""
    unsigned: int
    """Sales that wait for a signature, or are in doubt."""
    refused: int
    """Refused sales that nobody has dismissed."""
    oldest_unsent_age_seconds: int
    """The age of the oldest receipt that waits for upload."""


class AlertView(Struct, frozen=True):
    priority: str
    """Always `P2`."""
    code: str
    """The alert's name."""
    message: str
    """The cause, and what to do."""


class BreakerView(Struct, frozen=True):
    state: str
    """`CLOSED`, `OPEN` or `HALF_OPEN`."""


class CloudView(Struct, frozen=True):
    last_error: str | None
    """The cause of the last failed call."""
    server_time: datetime | None
    """The cloud's time in its last response."""


class RegisterView(Struct, frozen=True):
    state: str
    """The register's state, for a person."""
    last_status: RegisterStatus | None
    """The last status that it gave."""


class HealthComponents(Struct, frozen=True):
    buffer: BufferStatus
    """The counts of receipts."""
    circuit_breaker: BreakerView
    """The circuit breaker of calls to the cloud."""
    cloud: CloudView | None
    """None if no cloud is set."""
    register: RegisterView | None
    """None if there is no register."""
    unit: UnitStatus | UnsetType = UNSET
    """Only on a Saudi edge unit."""


class HealthReport(Struct, frozen=True):
    status: Literal["healthy", "degraded", "unhealthy"]
    """`degraded` while an alert lasts, and `unhealthy` if a sale cannot be accepted."""
    version: str
    """The version of fiscalflow."""
    sandbox: bool
    """Whether it is a sandbox."""
    alerts: list[AlertView]
    """The active alerts."""
    components: HealthComponents
    """The details."""


def build_sale_response(agent: Agent, receipt: BufferedReceipt) -> SaleResponse:
    document = receipt.document
    if receipt.fiscal == FiscalState.SIGNED:
        status, message = "printed", _SIGNED_MESSAGES[receipt.paper]
        if document and document.is_correction:
            message += " It is a correction receipt."
    elif receipt.fiscal == FiscalState.UNKNOWN:
        status, message = "unknown", f"{_UNKNOWN_RESULT_MESSAGE} {receipt.reason or ''}"
    elif receipt.is_refused_or_dismissed:
        status, message = "refused", f"Not signed, and no fiscal receipt exists. {receipt.reason or ''}"
    else:
        status = "buffered"
        message = (
            f"Saved, and will be signed once. Do not sell again. {agent.get_unsigned_reason(receipt) or ''}"
        )
    return SaleResponse(
        status=status,
        receipt_id=receipt.id,
        fiscal_doc=document,
        message=agent.translate_message(message.rstrip()),
        fiscal_state=receipt.fiscal,
        paper=receipt.paper,
        change=receipt.change or _calculate_change(agent, receipt),
    )


def _calculate_change(agent: Agent, receipt: BufferedReceipt) -> str | None:
    """Return the change of a sale that format 1 stored without it, or None if the sale has been pruned."""
    encoded_sale = agent.buffer.load_sale(receipt) if receipt.signer != "till" else b""
    return str(decode_sale(encoded_sale).change) if encoded_sale else None


def build_receipt_details(agent: Agent, receipt: BufferedReceipt) -> ReceiptDetails:
    return ReceiptDetails(
        **asdict(build_sale_response(agent, receipt)),
        sequence=receipt.sequence,
        hlc=receipt.hlc,
        sold_at=receipt.sold_at,
        signer=receipt.signer,
        ofd=receipt.ofd,
        sync_status=receipt.upload,
        retry_count=receipt.attempts,
        last_error=receipt.last_error,
        server_time=receipt.server_time,
        sale=Raw(agent.buffer.load_sale(receipt) or b"null"),
        events=agent.buffer.list_events(receipt),
    )


def build_buffer_status(agent: Agent) -> BufferStatus:
    totals = agent.buffer.get_total_counts()
    pending_count = totals[UploadState.PENDING]
    capacity = pending_count + agent.buffer.get_free_bytes() // _ESTIMATED_RECEIPT_BYTES
    return BufferStatus(
        total_capacity=capacity,
        current_queued=pending_count,
        percent_full=round(100 * pending_count / capacity, 2) if capacity else 100.0,
        network_status=agent.network_status,
        total_receipts=totals["total"],
        pending=pending_count,
        synced=totals[UploadState.SYNCED],
        failed=totals[UploadState.DEAD_LETTER] + totals[UploadState.RESOLVED],
        dlq_size=totals[UploadState.DEAD_LETTER],
        unsigned=totals[FiscalState.QUEUED] + totals[FiscalState.IN_DOUBT],
        refused=totals[FiscalState.REFUSED],
        oldest_unsent_age_seconds=round(agent.get_oldest_unsent_age_seconds()),
    )


def build_health_report(agent: Agent) -> HealthReport:
    sync_worker, register_monitor = agent.sync_worker, agent.register_monitor
    return HealthReport(
        status=agent.check_health(),
        version=_VERSION,
        sandbox=agent.buffer.sandbox,
        alerts=[
            AlertView("P2", alert.code, agent.translate_message(alert.message))
            for alert in agent.alerts.active
        ],
        components=HealthComponents(
            buffer=build_buffer_status(agent),
            circuit_breaker=BreakerView(agent.breaker_state.name),
            cloud=CloudView(sync_worker.last_error, sync_worker.server_time) if sync_worker else None,
            register=RegisterView(agent.translate_message(agent.register_state), register_monitor.status)
            if register_monitor
            else None,
            unit=agent.unit_health.build_status() if agent.unit_health else UNSET,
        ),
    )
