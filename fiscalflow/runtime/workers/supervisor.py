"""Starts a host's child workers, divides connections between all workers, and replaces those that exit."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

from prometheus_client import Metric

from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.runtime.http_server import GRACEFUL_SHUTDOWN_SECONDS
from fiscalflow.runtime.metrics_route import build_exit_counter, sum_metrics
from fiscalflow.runtime.shared_state import SharedState
from fiscalflow.runtime.workers.channel import ChannelClosedError, Procedures
from fiscalflow.runtime.workers.connections import ConnectionHandler, try_send_connection
from fiscalflow.runtime.workers.process import EXIT_TIMEOUT_SECONDS, WorkerConfig, WorkerProcess

log = logging.getLogger(__name__)

FIRST_RESTART_SECONDS, MAX_RESTART_SECONDS = 0.1, 60
STABLE_UPTIME_SECONDS = 60
"""The restart delay doubles with each exit, until a worker has run for this long."""
REPLY_TIMEOUT_SECONDS = 5


class Supervisor:
    def __init__(
        self, config: WorkerConfig, shared_state: SharedState, clear_leases: Callable[[], Awaitable[None]]
    ) -> None:
        self._config, self._shared_state, self._clear_leases = config, shared_state, clear_leases
        self._children: dict[int, WorkerProcess] = {}
        self._assigned_counts = [0] * config.worker_count
        self._stopping = asyncio.Event()
        self._exit_count = 0
        self._exited_metrics: list[Metric] = []
        """The counters of exited workers, without which a sum would fall and look like a reset."""

    @asynccontextmanager
    async def run_children(
        self, children: list[WorkerProcess], procedures: Procedures
    ) -> AsyncIterator[None]:
        """Enter once every child serves. On exit, wait until they have drained."""
        self._children = {child.index: child for child in children}
        ready_events = {index: asyncio.Event() for index in self._children}
        tasks = [
            asyncio.create_task(self._keep_child_running(index, procedures, ready))
            for index, ready in ready_events.items()
        ]
        try:
            for ready in ready_events.values():
                await ready.wait()
            if self._stopping.is_set():
                raise CommandError(
                    "A worker process could not start. See its error above, or use --workers 1."
                )
            yield
        finally:
            self.stop_children()
            drain_seconds = GRACEFUL_SHUTDOWN_SECONDS + self._config.settings.lease_seconds
            await asyncio.wait(tasks, timeout=drain_seconds + EXIT_TIMEOUT_SECONDS)
            for child in self._children.values():
                child.kill()
            await asyncio.gather(*tasks)

    def stop_children(self) -> None:
        """Make the children drain and exit, without waiting for them."""
        if not self._stopping.is_set():
            self._stopping.set()
            for child in self._children.values():
                child.request_stop()

    def assign_connection(self, serve_locally: ConnectionHandler, connection: socket.socket) -> None:
        """Give `connection` to the serving worker that has the fewest open connections."""
        for index in sorted(range(self._config.worker_count), key=self._count_connections):
            child = self._children.get(index)
            if index == 0:
                serve_locally(connection)
            elif not (child and child.channel and try_send_connection(child.handoff, connection)):
                continue
            self._assigned_counts[index] += 1
            return

    async def get_child_error(self) -> str:
        """Return the damage that a child has found in the store, or that a child does not respond."""
        for child, reply in (await self._call_children("get_known_damage")).items():
            if reply is None:
                return f"Worker {child.index}, process {child.pid}, does not respond."
            if reply:
                return str(reply)
        return ""

    async def collect_child_metrics(self) -> list[Metric]:
        for child, reply in (await self._call_children("collect_metrics")).items():
            child.latest_metrics = reply or child.latest_metrics
        return [
            *(family for child in self._children.values() for family in child.latest_metrics),
            *self._exited_metrics,
            build_exit_counter(self._exit_count),
        ]

    def _count_connections(self, index: int) -> int:
        return self._assigned_counts[index] - self._shared_state.closed_connection_counts[index]

    async def _call_children(self, name: str) -> dict[WorkerProcess, Any]:
        """Return the reply of each serving child, which is None if it failed or timed out."""
        replies: dict[WorkerProcess, Any] = {}

        async def call_child(child: WorkerProcess) -> None:
            try:
                if child.channel:
                    async with asyncio.timeout(REPLY_TIMEOUT_SECONDS):
                        replies[child] = await child.channel.call_procedure(name)
            except ChannelClosedError:
                pass  # It is being replaced, and the other workers serve meanwhile.
            except TimeoutError, ServiceUnavailableError:
                replies[child] = None

        await asyncio.gather(*map(call_child, self._children.values()))
        return replies

    async def _keep_child_running(self, index: int, procedures: Procedures, ready: asyncio.Event) -> None:
        delay_seconds = FIRST_RESTART_SECONDS
        while not self._stopping.is_set():
            started_at = monotonic()
            try:
                outcome = f"exited with code {await self._run_child(index, procedures, ready)}"
            except OSError as error:
                outcome = f"could not start: {error}"
            if self._stopping.is_set():
                break
            if not ready.is_set():
                log.error("Worker %d %s", index, outcome)
                self.stop_children()
                break
            if monotonic() - started_at >= STABLE_UPTIME_SECONDS:
                delay_seconds = FIRST_RESTART_SECONDS
            log.error("Worker %d %s, and is replaced in %g seconds", index, outcome, delay_seconds)
            self._exit_count += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_RESTART_SECONDS)
        ready.set()

    async def _run_child(self, index: int, procedures: Procedures, ready: asyncio.Event) -> int:
        self._assigned_counts[index] = self._shared_state.closed_connection_counts[index]
        if index not in self._children:
            self._children[index] = WorkerProcess(index, self._config.descriptors)
        child = self._children[index]
        try:
            exit_code = await child.serve_until_exit(self._config, procedures, ready)
        finally:
            del self._children[index]
        counters = [family for family in child.latest_metrics if family.type != "gauge"]
        self._exited_metrics = sum_metrics([*self._exited_metrics, *counters])
        # A row does not name its worker, so all leases are cleared. A live worker's send keeps its own
        # lease, which is in the stream.
        if self._shared_state.unregister_worker(index) and not self._stopping.is_set():
            await self._clear_leases()
        return exit_code
