"""Combines the buffer, the signer and the background workers into the edge agent.

Alerts:
- `buffer_unwritable`: A sale could not be saved, so sales are refused.
- `dead_letters`: The cloud did not accept some receipts. See `fiscalflow edge dlq list`.
- `disk_low`: Under 200 MB is free.
- `no_register`: Sales that were accepted for a register still wait, but `signer` is now `cloud`.
- `sale_in_doubt`: The register cannot tell whether it signed a sale. Look it up at the OFD, then run
  `fiscalflow edge sales signed` or `unsigned`.
- `sale_refused`: A sale was refused, or an invoice rejected. See `fiscalflow edge sales list`.
- `sales_held`: After a restore, some sales may have been signed already, and wait for a decision.
- `signed_after_dismissal`: The cloud signed a sale that the shop had dismissed. If it was sold again, refund
  one. Then run `fiscalflow edge sales acknowledge`.
- `unsent`: A receipt has waited over an hour for upload.
- `worker_failed`: Background work failed, and will be retried.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Literal

from domain.diagnostics import Diagnostic
from domain.edge_protocol import MAX_HEARTBEAT_ALERTS, Heartbeat
from domain.errors import ServiceUnavailableError
from domain.russia import (
    Sale,
    ShopSettings,
)
from domain.workflow.circuit_breaker import BreakerState
from edge_agent.alerts import AlertRegistry
from edge_agent.cloud_client import CloudClient
from edge_agent.intake import SaleIntake
from edge_agent.messages import Language, translate_message
from edge_agent.policy import EdgePolicy
from edge_agent.register import RegisterDriver
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.operator_actions import (
    find_held_sale,
    find_sale_signed_after_dismissal,
    find_undecided_sale,
    iter_dead_letters,
)
from edge_agent.storage.outbox import Outbox
from edge_agent.storage.receipt import BufferedReceipt, FiscalState, UploadState
from edge_agent.storage.recovery_state import read_recovery_state
from edge_agent.storage.sign_queue import SignQueue
from edge_agent.timing import Cooldown
from edge_agent.workers.register_monitor import RegisterMonitor
from edge_agent.workers.signing import SigningWorker
from edge_agent.workers.sync import SyncWorker

if TYPE_CHECKING:
    from edge_agent.zatca_unit.health import EdgeUnitHealth


log = logging.getLogger(__name__)

_PRUNE_INTERVAL_SECONDS = 3600
_WORKER_RETRY_DELAY_SECONDS = 5
_STARTUP_WAIT_SECONDS = 3
_UNSENT_ALERT_AGE_SECONDS = 3600
_LOW_DISK_BYTES = 200 * 1024 * 1024
_SALES_HELD_MESSAGE = (
    "Sales are held, as the register may have signed them: see `fiscalflow edge sales "
    "list`. If the buffer was never restored or copied, release them with `sales unsigned --all`. If it was, "
    "`sales signed --all` takes their likely documents; look the rest up at the OFD."
)


class Agent:
    """Accepts sales and runs the workers.

    If `register` is None, the cloud registers each new sale. If `cloud` is None, sales stay in the buffer.
    """

    def __init__(
        self,
        buffer: Buffer,
        shop_settings: ShopSettings,
        policy: EdgePolicy,
        register: RegisterDriver | None,
        cloud: CloudClient | None,
        unit_health: EdgeUnitHealth | None = None,
        *,
        shop_name: str | None = None,
        language: Language = "en",
    ) -> None:
        self.unit_health, self._shop_name = unit_health, shop_name
        self.language: Language = language
        self.buffer, self.policy, self.register, self.timing = buffer, policy, register, buffer.timing
        self.alerts, self._startup_cooldown = AlertRegistry(), Cooldown(self.timing)
        self._intake = SaleIntake(buffer, shop_settings, register, self.alerts)
        self._sign_queue, self._outbox = SignQueue(buffer), Outbox(buffer, policy)
        self.signing_worker = SigningWorker(buffer, register, policy, self.alerts) if register else None
        self.register_monitor = (
            RegisterMonitor(self._sign_queue, register, self.alerts, policy.watch_seconds)
            if register
            else None
        )
        self.sync_worker = (
            SyncWorker(buffer, cloud, policy, self.alerts, self._build_heartbeat) if cloud else None
        )
        if self.sync_worker and unit_health:
            self.sync_worker.on_fork = unit_health.record_fork
            self.sync_worker.history.get_chain_head = lambda: unit_health.head
        if self.sync_worker and self.signing_worker:
            self.signing_worker.history_event = self.sync_worker.history.first_attempt_event
            self.sync_worker.history.on_download = self.signing_worker.wake_event.set

    async def submit_sale(self, key: str, sale: Sale | str, *, wait: bool) -> BufferedReceipt:
        """Store `sale`, which may be JSON. With `wait`, return its receipt once it is signed or blocked."""
        started_at = self.timing.get_unix_time() if wait else 0
        receipt = await self._intake.store_sale(key, sale)
        worker = self.signing_worker if receipt.signer == "register" else self.sync_worker
        if not worker or not receipt.awaits_signature:
            return receipt
        worker.wake_event.set()
        return await self._wait_for_signature(receipt, worker, started_at) if wait else receipt

    async def wait_for_pending_signatures(self) -> None:
        """Wait up to `wait_seconds` for the stored sales to be signed, so that a report includes them."""
        last_receipt = self.buffer.find_by_sequence(self.buffer.get_last_sequence())
        if last_receipt and last_receipt.signer == "register" and self.signing_worker:
            self.signing_worker.wake_event.set()
            await self._wait_for_signature(last_receipt, self.signing_worker, self.timing.get_unix_time())

    async def wait_for_history(self) -> None:
        """Give the first download a short time, so that an edge unit that is online signs no ICV twice."""
        event = self.sync_worker and self.sync_worker.history.first_attempt_event
        if not event or event.is_set():
            return
        if read_recovery_state(self.buffer.database).needs_download:
            await self.timing.wait_for_event(event, self.policy.wait_seconds)
        elif not self._startup_cooldown.is_expired:
            await self.timing.wait_for_event(event, _STARTUP_WAIT_SECONDS)

    def translate_message(self, text: str) -> str:
        return translate_message(text, self.language)

    def get_unsigned_reason(self, receipt: BufferedReceipt) -> str | None:
        if receipt.signer == "cloud":
            return (
                receipt.reason
                or receipt.last_error
                or (self.sync_worker.last_error if self.sync_worker else None)
            )
        return receipt.reason or (self.signing_worker.error_message if self.signing_worker else None)

    @property
    def breaker_state(self) -> BreakerState:
        return self.sync_worker.breaker_state if self.sync_worker else BreakerState.CLOSED

    @property
    def network_status(self) -> Literal["online", "degraded", "offline"]:
        if not self.sync_worker or self.breaker_state is BreakerState.OPEN:
            return "offline"
        return (
            "degraded"
            if self.sync_worker.last_error or self.breaker_state is BreakerState.HALF_OPEN
            else "online"
        )

    @property
    def register_state(self) -> str:
        if self.unit_health:
            return "None: this edge unit signs Saudi invoices."
        if not self.register_monitor:
            return "None: the cloud registers the sales."
        diagnostics = self.alerts.get_alerts("signer") + self.alerts.get_alerts("register")
        return (
            diagnostics[0].message
            if diagnostics
            else "Ready."
            if self.register_monitor.is_responding
            else "Not asked yet."
        )

    def check_health(self) -> Literal["healthy", "degraded", "unhealthy"]:
        """Refresh the buffer's alerts and return the health: "unhealthy" if no sale can be accepted."""
        self.alerts.set_alerts("buffer", *self._iter_diagnostics())
        if self.alerts.get_alerts("disk") or (self.unit_health and not self.unit_health.can_sign):
            return "unhealthy"
        return "degraded" if self.alerts.active else "healthy"

    def get_oldest_unsent_age_seconds(self) -> float:
        if not (oldest_pending := self._outbox.find_oldest_pending()):
            return 0
        return max(
            0, self.timing.get_unix_time() - datetime.fromisoformat(oldest_pending.sold_at).timestamp()
        )

    async def prune_buffer(self) -> float:
        cloud_time = self.sync_worker.server_time if self.sync_worker else None
        if self.sync_worker and not cloud_time:
            return self.policy.heartbeat_seconds
        await self.buffer.prune(timedelta(days=self.policy.keep_days), cloud_time)
        return _PRUNE_INTERVAL_SECONDS

    @asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        """Run the workers until the context exits. Cancelling them is as safe as a crash."""
        loops = [
            self._run_worker_loop("prune", self.prune_buffer),
            self._run_worker_loop("check", self._refresh_alerts),
        ]
        if self.signing_worker and self.register_monitor:
            loops += [
                self._run_worker_loop("sign", self.signing_worker.run_cycle, self.signing_worker.wake_event)
            ]
            loops += [self._run_worker_loop("watch", self.register_monitor.run_cycle)]
        if self.sync_worker:
            self.sync_worker.history.first_attempt_event.clear()
            self._startup_cooldown.start(_STARTUP_WAIT_SECONDS)
            loops += [self._run_worker_loop("sync", self.sync_worker.run_cycle, self.sync_worker.wake_event)]
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_for_signature(
        self, receipt: BufferedReceipt, worker: SigningWorker | SyncWorker, started_at: float
    ) -> BufferedReceipt:
        if not (receipt := self.buffer.reload_receipt(receipt)).awaits_signature:
            return receipt
        completion_event = worker.waiters.get_event(receipt.sequence)
        await self.timing.wait_for_event(
            completion_event, self.policy.wait_seconds - max(0, self.timing.get_unix_time() - started_at)
        )
        receipt = self.buffer.reload_receipt(receipt)
        if receipt.awaits_signature and not completion_event.is_set() and isinstance(worker, SigningWorker):
            worker.report_timeout()
        return receipt

    async def _run_worker_loop(
        self, name: str, run_cycle: Callable[[], Awaitable[float]], wake_event: asyncio.Event | None = None
    ) -> None:
        wake_event = wake_event or asyncio.Event()
        while True:
            wake_event.clear()
            try:
                delay_seconds = await run_cycle()
                self.alerts.set_alerts(f"{name} worker")
            except Exception as error:
                delay_seconds = _WORKER_RETRY_DELAY_SECONDS
                if not isinstance(error, ServiceUnavailableError):
                    log.exception("The %s worker failed and will be retried", name)
                cause = str(error) if isinstance(error, ServiceUnavailableError) else "See the log"
                self.alerts.set_alerts(
                    f"{name} worker", Diagnostic("worker_failed", f"The {name} worker failed. {cause}.")
                )
            await self.timing.wait_for_event(wake_event, delay_seconds)

    async def _refresh_alerts(self) -> float:
        """Evaluate the alerts periodically, so that they are logged even without health requests."""
        self.check_health()
        return self.policy.watch_seconds

    def _iter_diagnostics(self) -> Iterator[Diagnostic]:
        totals = self.buffer.get_total_counts()
        if self.unit_health:
            yield from self.unit_health.iter_diagnostics()
        if count := totals[UploadState.DEAD_LETTER]:
            yield Diagnostic(
                "dead_letters", f"Receipts in the dead-letter queue: {count}. See `fiscalflow edge dlq list`."
            )
        if count := totals[FiscalState.REFUSED]:
            correction_hint = ", and correct each at /api/v1/invoices/ID/retry" if self.unit_health else ""
            yield Diagnostic(
                "sale_refused", f"Sales refused: {count}. See `fiscalflow edge sales list`{correction_hint}."
            )
        if in_doubt_receipt := find_undecided_sale(self.buffer):
            yield Diagnostic(
                "sale_in_doubt", f"{in_doubt_receipt.reason} Then settle it with `fiscalflow edge sales`."
            )
        if find_held_sale(self.buffer):
            yield Diagnostic("sales_held", _SALES_HELD_MESSAGE)
        if dismissed_receipt := find_sale_signed_after_dismissal(self.buffer):
            advice = "Then run `fiscalflow edge sales acknowledge`."
            yield Diagnostic(
                "signed_after_dismissal",
                f"Receipt {dismissed_receipt.id}: {dismissed_receipt.reason} {advice}",
            )
        if not self.register and self._sign_queue.find_next_sale():
            yield Diagnostic("no_register", "Queued sales need a register, but none is set.")
        if (
            self.sync_worker
            and (age_seconds := self.get_oldest_unsent_age_seconds()) > _UNSENT_ALERT_AGE_SECONDS
        ):
            yield Diagnostic(
                "unsent", f"A receipt has not reached the cloud for {age_seconds / 3600:.1f} hours."
            )
        if (free_bytes := self.buffer.get_free_bytes()) < _LOW_DISK_BYTES:
            yield Diagnostic("disk_low", f"The buffer's disk has {free_bytes // 2**20} MB left.")

    def _build_heartbeat(self) -> Heartbeat:
        totals, last_sequence = self.buffer.get_total_counts(), self.buffer.get_last_sequence()
        oldest_pending = self._outbox.find_oldest_pending()
        oldest_dead_letter = next(iter_dead_letters(self.buffer), None)
        return Heartbeat(
            installation=self.buffer.installation,
            sent_at=self.timing.now(),
            last_sequence=last_sequence,
            synced_through=oldest_pending.sequence - 1 if oldest_pending else last_sequence,
            backlog=totals[UploadState.PENDING],
            dead_letters=totals[UploadState.DEAD_LETTER],
            oldest_unsent_at=datetime.fromisoformat(oldest_pending.sold_at) if oldest_pending else None,
            oldest_dead_at=datetime.fromisoformat(oldest_dead_letter.sold_at) if oldest_dead_letter else None,
            health=self.check_health(),
            interval_seconds=min(self.policy.heartbeat_seconds, 86_400),
            unsigned=totals[FiscalState.QUEUED] + totals[FiscalState.IN_DOUBT],
            alerts=tuple(alert.message[:300] for alert in self.alerts.active[:MAX_HEARTBEAT_ALERTS]),
            register=self.register_state[:1000],
            shop_name=self._shop_name,
            head=self.unit_health.head if self.unit_health else None,
        )
