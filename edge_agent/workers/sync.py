"""Uploads the buffer to the cloud through a circuit breaker.

A failure counts as an attempt only if it is specific to the receipt: the cloud refused that receipt, or
failed on it alone while storing others. Any other failure, including a proxy's response, only delays it.

Alerts:
- `cloud_lost_receipts`: The cloud lacks receipts that have been pruned here.
- `cloud_offline`: The cloud is unreachable, or refuses the key. Sales are kept in the buffer.
- `host_clock`: This computer's clock is over 5 minutes from the cloud's.
"""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Callable
from datetime import datetime, timedelta

from msgspec import Raw
from msgspec.structs import replace
from prometheus_client import Histogram

from domain.device_history import HistoryAppend
from domain.diagnostics import Diagnostic
from domain.edge_protocol import (
    MAX_BATCH_SIZE,
    BufferOwner,
    Heartbeat,
    UploadBatchResult,
    UploadResult,
    describe_wrong_owner,
)
from domain.workflow.circuit_breaker import BreakerState, CircuitBreaker
from edge_agent.alerts import AlertRegistry
from edge_agent.cloud_client import CloudClient, CloudError, CloudUnreachableError
from edge_agent.policy import EdgePolicy
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.history import AppendProgress
from edge_agent.storage.outbox import BATCH_BYTES, Outbox, UploadFailure
from edge_agent.storage.receipt import BufferedReceipt, UploadState
from edge_agent.timing import Cooldown, ReceiptWaiters
from edge_agent.workers.history import HistorySync

_MAX_CLOCK_DRIFT_SECONDS = 300


class SyncWorker:
    def __init__(
        self,
        buffer: Buffer,
        cloud: CloudClient,
        policy: EdgePolicy,
        alerts: AlertRegistry,
        build_heartbeat: Callable[[], Heartbeat],
    ) -> None:
        self.wake_event = asyncio.Event()
        self.waiters = ReceiptWaiters()
        self.duration_histogram = Histogram(
            "kkt_sync_duration_seconds",
            "Per-POS duration of uploads",
            ["pos_id"],
            registry=None,
        )
        self.last_error: str | None = None
        self.server_time: datetime | None = None
        self.clock_drift_seconds: float | None = None
        """Positive when this host's clock is ahead of the cloud's."""
        self.on_fork: Callable[[], None] = lambda: None
        self.history = HistorySync(buffer, cloud, policy.keep_days)
        self._buffer, self._outbox = buffer, Outbox(buffer, policy)
        self._cloud, self._policy, self._alerts, self._timing = cloud, policy, alerts, buffer.timing
        self._build_heartbeat = build_heartbeat
        self._breaker = CircuitBreaker(
            policy.breaker_failures, timedelta(seconds=policy.breaker_open_seconds), 2
        )
        self._backoff_cooldown, self._heartbeat_cooldown = Cooldown(self._timing), Cooldown(self._timing)
        self._request_lock = asyncio.Lock()
        self._outage_count = 0
        self._batch_size = MAX_BATCH_SIZE
        self._is_connection_fast = False
        self._last_stored_at = 0.0
        self._is_bisecting = False
        self._may_be_reachable = True
        self._failed_sequences: set[int] = set()

    @property
    def breaker_state(self) -> BreakerState:
        return self._breaker.get_state(self._timing.now())

    async def run_cycle(self) -> float:
        """Upload all due receipts, and return the delay in seconds before the next cycle."""
        while self._backoff_cooldown.is_expired:
            batch_counts = await self._send_batch()
            if self._backoff_cooldown.is_expired and self._heartbeat_cooldown.is_expired:
                await self._send_heartbeat()
            if batch_counts is None:
                break
        if self.last_error:
            self.waiters.release_all()
        if self._heartbeat_cooldown.is_expired:
            await self._send_heartbeat()
        await self._download_skipped_history()
        return self._policy.sync_seconds

    async def sync_now(self) -> Counter[str]:
        """Upload on request for up to `wait_seconds`, ignoring the backoff but not the circuit breaker."""
        result_counts: Counter[str] = Counter()
        time_limit = Cooldown(self._timing)
        time_limit.start(self._policy.wait_seconds)
        while not time_limit.is_expired and (batch_counts := await self._send_batch()) is not None:
            result_counts += batch_counts
        return result_counts

    async def _send_batch(self) -> Counter[str] | None:
        """Upload one batch and return its `synced` and `failed` counts, or None if nothing was uploaded."""
        async with self._request_lock:
            # The halves of a bisected batch belong to the same circuit breaker probe.
            is_bisecting, self._is_bisecting = self._is_bisecting, False
            if self.breaker_state is BreakerState.OPEN and not is_bisecting:
                return None  # Avoids building an unused batch every second while offline.
            if not await self._download_history():
                return None
            await self._buffer.clock_monitor.apply_step()
            # An edge unit keeps to small batches, as its signing libraries leave it little memory.
            is_large_batch = self._is_connection_fast and not self._buffer.has_invoices()
            batch = self._outbox.build_due_batch(self._batch_size, BATCH_BYTES * (4 if is_large_batch else 1))
            receipts = [receipt for receipt, _ in batch]
            page, progress = self.history.build_append(receipts)
            if not (batch or page) or not (is_bisecting or self._breaker.allow_call(self._timing.now())):
                return None
            try:
                response = await self._upload_and_measure(receipts, [upload for _, upload in batch], page)
            except CloudError as failure:
                if batch and failure.may_be_caused_by_batch and await self._probe_with_empty_batch():
                    return await self._bisect_batch(receipts, failure)
                self._record_outage(failure)
                return None
            self._batch_size = min(MAX_BATCH_SIZE, self._batch_size * 2)
            is_page_stored = not any(result.result == "unavailable" for result in response.results)
            update_history = (
                self.history.build_append_update(
                    response.history_cursor, progress if is_page_stored else AppendProgress()
                )
                if page
                else None
            )
            return await self._record_batch_result(receipts, response, update_history)

    async def _download_history(self) -> bool:
        """Download the pages that the buffer lacks, if it may lack any. Return False after an outage."""
        if self.history.is_current:
            return True
        try:
            if not self._breaker.allow_call(self._timing.now()):
                return False
            await self.history.download_missing(await self._resolve_owner(is_upload=False))
            self._breaker.record_success()
        except CloudError as failure:
            self._record_outage(failure)
        finally:
            self.history.first_attempt_event.set()
        return self.history.is_current

    async def _download_skipped_history(self) -> None:
        """Make one request per cycle, so that a long history delays no upload."""
        if self.last_error or not self.history.has_skipped_pages:
            return
        async with self._request_lock:
            try:
                await self.history.download_skipped()
            except CloudError as failure:
                self._record_outage(failure)

    async def _resolve_owner(self, *, is_upload: bool = True) -> BufferOwner:
        """Return the buffer's owner, which is stored before the first receipt is uploaded.

        Until it is stored, a wrong key can be replaced.
        """
        bound_owner = self._buffer.owner
        try:
            owner = bound_owner if bound_owner and is_upload else await self._cloud.get_owner()
        except CloudError as failure:
            raise type(failure)(str(failure)) from None  # Not attributable to the batch.
        if bound_owner and owner != bound_owner:
            # The cloud checks an upload's owner, but would return the history of any key.
            raise CloudError(describe_wrong_owner(bound_owner, owner))
        if self._buffer.sandbox and owner.environment == "PRODUCTION":
            raise CloudError(
                "This agent is a sandbox, and the key is for PRODUCTION. Give it a SANDBOX key, "
                "or start it without --sandbox and with an empty --data directory."
            )
        if (
            not self._buffer.sandbox
            and owner.environment != "PRODUCTION"
            and self._outbox.has_sales_for_cloud_register()
        ):
            raise CloudError(
                f"The key is for {owner.environment}, whose cloud register only signs test receipts. "
                "Give the agent a PRODUCTION key, or rehearse with --sandbox and an empty --data directory."
            )
        if not bound_owner and self._buffer.get_last_sequence():
            await self._buffer.bind_owner(owner)
        return owner

    async def _upload_batch(self, uploads: list[Raw], page: HistoryAppend | None = None) -> UploadBatchResult:
        owner = await self._resolve_owner()
        await self.history.fix_id_key()
        return await self._cloud.upload_batch(
            self._buffer.installation, owner, uploads, page, self._timing.now()
        )

    async def _upload_and_measure(
        self, receipts: list[BufferedReceipt], uploads: list[Raw], page: HistoryAppend | None
    ) -> UploadBatchResult:
        started_at, self._is_connection_fast = self._timing.get_unix_time(), False
        try:
            response = await self._upload_batch(uploads, page)
            # Require over half a batch within 1 s, because a small upload is fast on any connection.
            is_fast = 0 <= self._timing.get_unix_time() - started_at < 1
            self._is_connection_fast = is_fast and sum(map(len, uploads)) > BATCH_BYTES / 2
            return response
        finally:
            for pos_label in {receipt.pos_label for receipt in receipts}:
                self.duration_histogram.labels(pos_label).observe(
                    max(0, self._timing.get_unix_time() - started_at)
                )

    async def _probe_with_empty_batch(self) -> bool:
        try:
            await self._upload_batch([])
        except CloudError:
            return False
        return True

    async def _bisect_batch(
        self, receipts: list[BufferedReceipt], failure: CloudError
    ) -> Counter[str] | None:
        """Halve the batch size to isolate a receipt that the cloud fails on. This also suits a slow link."""
        self._batch_size = max(1, len(receipts) // 2)
        if len(receipts) > 1:
            self._is_bisecting = True
            return Counter()
        (failed_receipt,) = receipts
        others_succeeded = (
            failed_receipt.failed_at is not None and self._last_stored_at > failed_receipt.failed_at
        )
        message, counts_as_attempt = str(failure), others_succeeded and failure.may_count_as_attempt
        await self._outbox.record_outcomes([(failed_receipt, UploadFailure(message, counts_as_attempt))])
        self.waiters.release(failed_receipt.sequence)
        is_receipt_specific = others_succeeded or failed_receipt.attempts > 0
        return (
            None
            if self._detect_outage([] if is_receipt_specific else receipts, message)
            else Counter(failed=1)
        )

    def _detect_outage(self, failed_receipts: list[BufferedReceipt], message: str) -> bool:
        """Record an outage and return True if `breaker_failures` distinct receipts have failed in a row.

        One receipt that fails repeatedly must not open the breaker for the others.
        """
        failure_threshold = self._policy.breaker_failures
        if len(self._failed_sequences) < failure_threshold:
            self._failed_sequences.update(receipt.sequence for receipt in failed_receipts)
        if failed_receipts and len(self._failed_sequences) >= failure_threshold:
            self._record_outage(message)
            return True
        self._breaker.record_success()
        self.last_error = message
        return False

    async def _record_batch_result(
        self,
        receipts: list[BufferedReceipt],
        response: UploadBatchResult,
        update_history: Callable[[sqlite3.Connection], None] | None,
    ) -> Counter[str] | None:
        outcomes = list(zip(receipts, map(_classify_result, response.results), strict=True))
        await self._outbox.record_outcomes(outcomes, response.server_time, update_history)
        result_counts: Counter[str] = Counter()
        for receipt, outcome in outcomes:
            if isinstance(outcome, UploadFailure):
                result_counts["failed"] += 1
            elif receipt.upload == UploadState.PENDING:
                result_counts["synced"] += 1
                self._last_stored_at = self._timing.get_unix_time()
                self._failed_sequences.clear()
            if isinstance(outcome, UploadFailure) or outcome.fiscal_doc or outcome.rejected:
                self.waiters.release(receipt.sequence)
        if not receipts or any(result.result != "unavailable" for result in response.results):
            self._record_success(response.server_time)
        elif self._detect_outage(receipts, "The cloud cannot store receipts at present."):
            return None
        return result_counts

    async def _send_heartbeat(self) -> None:
        async with self._request_lock:
            # During a backoff it only reports the backlog: its result is no evidence about uploads.
            is_probe = self._backoff_cooldown.is_expired and self._breaker.allow_call(self._timing.now())
            if not (is_probe or self._may_be_reachable):
                return
            self._heartbeat_cooldown.start(self._policy.heartbeat_seconds)
            try:
                response = await self._cloud.send_heartbeat(
                    replace(self._build_heartbeat(), owner=await self._resolve_owner())
                )
            except CloudError as failure:
                if is_probe:
                    self._record_outage(failure)
                return
            if is_probe:
                self._record_success(response.server_time)
            self._record_clock_drift(response.server_time)
            if response.forked:
                # Before the download, a unit that is behind has only been restored.
                if self.history.is_current:
                    self.on_fork()
                self.history.is_current = False
            pruned_gaps = [gap for gap in response.missing if not await self._outbox.requeue_range(*gap)]
            message = "The cloud has lost receipts that were pruned here. Restore the cloud's backup."
            self._alerts.set_alerts(
                "gaps", Diagnostic("cloud_lost_receipts", message) if pruned_gaps else None
            )

    def _record_success(self, server_time: datetime) -> None:
        self._breaker.record_success()
        self._outage_count, self.last_error, self.server_time = 0, None, server_time
        self._backoff_cooldown.start(0)
        self._alerts.set_alerts("cloud")
        if self.breaker_state is not BreakerState.CLOSED:
            # With nothing left to upload, a heartbeat is the second success that closes the breaker.
            self._heartbeat_cooldown.start(0)

    def _record_outage(self, cause: CloudError | str) -> None:
        message, self._may_be_reachable = str(cause), not isinstance(cause, CloudUnreachableError)
        self._breaker.record_failure(self._timing.now())
        self.last_error = message
        if self.breaker_state is BreakerState.CLOSED:
            self._backoff_cooldown.start(
                self._policy.calculate_backoff_seconds(self._outage_count, self._timing.rng)
            )
        else:
            self._alerts.set_alerts(
                "cloud", Diagnostic("cloud_offline", f"{message} Sales are kept in the buffer.")
            )
        self._outage_count += 1

    def _record_clock_drift(self, server_time: datetime) -> None:
        drift_seconds = self.clock_drift_seconds = self._timing.get_unix_time() - server_time.timestamp()
        diagnostic = Diagnostic(
            "host_clock", f"This computer's clock is {abs(drift_seconds) / 60:.0f} minutes off. Set it."
        )
        self._alerts.set_alerts(
            "clock", diagnostic if abs(drift_seconds) > _MAX_CLOCK_DRIFT_SECONDS else None
        )


def _classify_result(result: UploadResult) -> UploadResult | UploadFailure:
    if result.result == "stored":
        return result
    message = result.detail or f"The cloud's result was '{result.result}'."
    return UploadFailure(message, counts_as_attempt=result.result == "refused")
