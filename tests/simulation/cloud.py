"""The cloud's workers: a host's processes on SQLite or instances on Azure, each restarted after a crash."""

import asyncio
from contextlib import suppress
from dataclasses import fields
from datetime import timedelta
from functools import cache, partial
from random import Random
from zlib import crc32

from adapters.local_queue import LocalQueue
from domain.errors import ConcurrencyError, ServiceUnavailableError
from domain.workflow.events import RequestCompleted, encode_commit, get_event_type
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.shared_state import SharedState
from fiscalflow.runtime.wiring import build_services
from handlers.background_tasks import BackgroundTasks
from handlers.discovery import Discovery
from handlers.fair_limiter import FairLimiter
from handlers.ports import (
    ChainStore,
    DocumentTransactions,
    EventStore,
    IntakeStore,
    KeyValueStore,
    ProjectionStore,
    RowStatus,
    Store,
)
from handlers.workflow import handle_notification
from tests.simulation.chaos import SkewedClock, crash_current_process
from tests.simulation.disk import SqliteBackend
from tests.simulation.loop import CURRENT_PROCESS, SimulatedProcess, start_detached_task
from tests.simulation.network import AUTHORITIES_URL, serve_in_process
from tests.simulation.onboarded import MASTER_KEY
from web.app import create_api

MAX_CLOCK_SKEW = timedelta(minutes=20)
SWEEP_INTERVAL_SECONDS = 20
REDELIVERY_DELAYS_SECONDS = (10, 30, 60)
CHILD_EXIT_TRACE = "the main process takes over from a child"
SMALL_HANDLER_COUNT, SMALL_CALL_COUNT = 8, 4

# Attributes instead of strings, so that a renamed method fails on import instead of being treated as a read.
_WRITE_METHOD_NAMES = {
    method.__name__
    for method in (
        DocumentTransactions.create_document,
        DocumentTransactions.update_document,
        IntakeStore.add_row,
        IntakeStore.replace_row,
        EventStore.append_commit,
        ChainStore.get_or_append,
        ProjectionStore.put_summary,
        ProjectionStore.delete_summary,
        ProjectionStore.delete_by_key,
        KeyValueStore.put_record,
        KeyValueStore.claim_record,
        KeyValueStore.compare_and_swap,
    )
}


@cache
def _get_settings(max_attempts, breaker_failures):
    return Settings(simulator=AUTHORITIES_URL, max_attempts=max_attempts, breaker_failures=breaker_failures)


@cache
def _get_api():
    async def get_services():
        return CURRENT_PROCESS.get().services

    return create_api(get_services)


async def supervise_program(scheduler, name, run_program):
    """Call `run_program` in a new process, and again each time that process exits."""

    async def run_process(process):
        with suppress(ServiceUnavailableError):  # Startup failed.
            await run_program(process)
        process.kill()

    while True:
        process = SimulatedProcess(name)
        try:
            process.start_task(run_process(process))
            await process.exited.wait()
        finally:
            process.kill()
        await asyncio.sleep(scheduler.rng.uniform(0.1, 10))


class InlineCpuPool:
    """Runs each job in this process, as a real worker's timing would differ between replays."""

    async def run_job(self, tenant, function, arguments):
        await asyncio.sleep(1)
        return function(*arguments)


class SimulatedCloud:
    def __init__(self, harness):
        self._harness, self._scheduler = harness, harness.scheduler
        rng = self._scheduler.rng
        self._settings = _get_settings(rng.choice(self._scheduler.scenario.max_attempts), rng.choice((2, 5)))
        self._is_host = isinstance(harness.storage, SqliteBackend)
        self._workers = dict.fromkeys(range(rng.choice((1, 1, 2, 3) if self._is_host else (2, 3))))
        self.drops_notifications = self._scheduler.draw_bool(0.1)
        """If True, every notification is dropped, even after the faults have stopped."""
        self.entry_hashes = set()
        self.max_clock_skew, self._clocks = MAX_CLOCK_SKEW, []

    def start(self):
        self._has_small_quotas = self._harness.network.partitioned_tenant is not None
        # A host's main process starts the other workers, which share its clock.
        for index in [0] if self._is_host else self._workers:
            self._clocks.append(SkewedClock(self._scheduler, self.max_clock_skew))
            run_program = partial(self._run_worker, index, self._clocks[-1])
            start_detached_task(supervise_program(self._scheduler, f"worker-{index}", run_program))

    def stop_workers(self):
        """Kill every worker. Each restarts within ten seconds, with a corrected clock."""
        for process in filter(None, self._workers.values()):
            process.kill()
        for clock in self._clocks:
            clock.skew = timedelta()

    async def serve_request(self, *request):
        return await serve_in_process(self.pick_live_worker(), _get_api(), *request)

    def pick_live_worker(self):
        live_workers = [process for process in self._workers.values() if process and process.is_alive]
        return self._scheduler.rng.choice(live_workers) if live_workers else None

    async def _run_worker(self, index, clock, process):
        """Run an instance on Azure, or a host's main process."""
        store, shared_state = await self._harness.storage.open_store(process), None
        if self._is_host:
            await store.intake.clear_leases()
        if self._is_host and len(self._workers) > 1:
            shared_state = SharedState(len(self._workers))
            for child_index in range(1, len(self._workers)):
                run_child = partial(self._run_child, child_index, clock, shared_state, process, store.intake)
                process.start_task(supervise_program(self._scheduler, f"worker-{child_index}", run_child))
        await self._run_workflow(index, clock, store, shared_state, process)

    async def _run_child(self, index, clock, shared_state, main_process, main_intake, process):
        async def clear_leases():
            with suppress(ServiceUnavailableError):
                await main_intake.clear_leases()
                self._scheduler.record_trace(CHILD_EXIT_TRACE, index)

        def handle_exit():
            if shared_state.unregister_worker(index) and main_process.is_alive:
                main_process.start_task(clear_leases())

        process.exit_callbacks.append(handle_exit)
        store = await self._harness.storage.open_store(process)
        await self._run_workflow(index, clock, store, shared_state, process)

    async def _run_workflow(self, index, clock, store, shared_state, process):
        harness, scheduler = self._harness, self._scheduler
        store = Store(
            *(
                _FaultyStoreProxy(harness, clock, getattr(store, port.name))
                for port in fields(store)
                if port.name not in ("kinds", "transactions")
            ),
            kinds=store.kinds,
            transactions=store.transactions and _FaultyStoreProxy(harness, clock, store.transactions),
        )
        # With a partitioned tenant, the quotas are small enough for its documents to exceed them.
        queue = LocalQueue(SMALL_HANDLER_COUNT) if self._has_small_quotas else LocalQueue()
        publisher = _FaultyPublisher(
            scheduler,
            queue.publish_notification if self._is_host else self._publish_to_event_grid,
            self.drops_notifications,
        )
        dependencies = (self._settings, store, publisher, harness.network, MASTER_KEY)
        process.services = build_services(
            *dependencies,
            is_single_worker=self._is_host and not shared_state,
            shared_state=shared_state,
            clock=clock,
            random=Random(scheduler.rng.random()),
        )
        self._workers[index] = process
        context = process.services.documents.context
        if shared_state:
            shared_state.register_worker(index, context.worker)
        if self._has_small_quotas:
            context.call_limiter = FairLimiter(SMALL_CALL_COUNT)
        if self._is_host:
            process.start_task(
                queue.dispatch_notifications(
                    partial(handle_notification, context, run_all_due_steps=True), BackgroundTasks()
                )
            )
        discovery = Discovery(context, queue.has_capacity)
        while True:
            with suppress(ServiceUnavailableError):
                await discovery.sweep()
            await scheduler.sleep_at_least(
                SWEEP_INTERVAL_SECONDS * len(self._workers) * scheduler.rng.uniform(0.2, 1.8)
            )

    async def _publish_to_event_grid(self, notification):
        if notification.type != get_event_type(RequestCompleted):
            start_detached_task(self._deliver_with_retries(notification))

    async def _deliver_with_retries(self, notification):
        for delay_seconds in REDELIVERY_DELAYS_SECONDS:
            if process := self.pick_live_worker():
                step = process.start_task(
                    handle_notification(
                        process.services.documents.context, notification, run_all_due_steps=False
                    )
                )
                await asyncio.wait([step])
                with suppress(ServiceUnavailableError):
                    if not step.cancelled():
                        return step.result()
            self._scheduler.branch_counts["a notification is delivered again after its step failed"] += 1
            await asyncio.sleep(delay_seconds)
        return None


class _FaultyPublisher:
    def __init__(self, scheduler, deliver, drops_notifications):
        self._scheduler, self._deliver, self._drops_notifications = scheduler, deliver, drops_notifications

    async def publish_notification(self, notification):
        process = CURRENT_PROCESS.get()
        process.raise_if_killed()
        if self._drops_notifications:
            self._scheduler.record_fault("notification lost")
            return
        fault = self._scheduler.draw_fault("notification")
        if fault == "publish fails":
            raise ServiceUnavailableError("The topic did not respond")
        if fault in ("notification duplicated", "notification late"):
            process.start_task(self._deliver_later(notification))
        if fault in ("notification duplicated", None):
            await self._deliver(notification)

    async def _deliver_later(self, notification):
        await asyncio.sleep(self._scheduler.draw_delay_seconds())
        await self._deliver(notification)


class _FaultyStoreProxy:
    """Proxy for one of a worker's stores. Every call can stall, fail or crash the worker."""

    def __init__(self, harness, clock, port):
        self._harness, self._scheduler, self._clock, self._port = harness, harness.scheduler, clock, port

    def __getattr__(self, name):
        call = partial(
            self._call_write if name in _WRITE_METHOD_NAMES else self._call_read, getattr(self._port, name)
        )
        setattr(self, name, call)
        return call

    async def _call_read(self, method, *arguments):
        await self._inject_fault("before a read")
        return await method(*arguments)

    async def _call_write(self, method, *arguments):
        name = method.__name__
        self._clock.inject_jump()
        if name == EventStore.append_commit.__name__ and self._scheduler.draw_fault("append"):
            start_detached_task(self._harness.operator.run_random_action(arguments[0]))
        if name == DocumentTransactions.update_document.__name__ and self._scheduler.draw_fault("append"):
            start_detached_task(self._harness.operator.run_random_action(arguments[0].id))
        await self._inject_fault("before a write")
        try:
            result = await method(*arguments)
        except ConcurrencyError:
            self._scheduler.branch_counts[f"a write loses a race: {name}"] += 1
            raise
        self._record_write(name, arguments, result)
        await self._inject_fault("after a write")
        return result

    async def _inject_fault(self, injection_point):
        CURRENT_PROCESS.get().raise_if_killed()
        fault = self._scheduler.draw_fault(injection_point)
        if fault == "worker stalls":
            await asyncio.sleep(self._scheduler.draw_delay_seconds())
        elif fault and fault.startswith("crash"):
            crash_current_process()
        elif fault:
            raise ServiceUnavailableError("The store did not respond")

    def _record_write(self, name, arguments, result):
        record_trace, branch_counts = self._scheduler.record_trace, self._scheduler.branch_counts
        if name == EventStore.append_commit.__name__:
            id, version, commit = arguments
            record_trace(
                name, id, version, [type(event).__name__ for event in commit], crc32(encode_commit(commit))
            )
        elif name == DocumentTransactions.create_document.__name__:
            row, commit = arguments
            self._record_write(EventStore.append_commit.__name__, (row.id, 1, commit), None)
        elif name == DocumentTransactions.update_document.__name__:
            old_row, new_row, commit, *_ = arguments
            self._record_write(EventStore.append_commit.__name__, (new_row.id, new_row.version, commit), None)
            self._record_write(IntakeStore.replace_row.__name__, (old_row, new_row), result)
        elif name == ChainStore.get_or_append.__name__:
            record_trace(name, result.document, result.revision, result.counter)
            branch_counts["a link is found again, not taken twice"] += (
                result.hash in self._harness.cloud.entry_hashes
            )
            self._harness.cloud.entry_hashes.add(result.hash)
        elif name == IntakeStore.replace_row.__name__:
            old_row, new_row = arguments
            record_trace(
                "row",
                new_row.id,
                new_row.status.value,
                new_row.version,
                bool(new_row.command),
                str(new_row.lease_until),
            )
            is_lease_claim = (old_row.version, old_row.command) == (new_row.version, new_row.command)
            is_expired = not old_row.lease_until or old_row.lease_until <= self._clock()
            is_takeover = (
                is_lease_claim and is_expired and old_row.status is new_row.status is RowStatus.IN_PROGRESS
            )
            branch_counts["discovery takes over an expired lease"] += is_takeover
            branch_counts["a closed row is reopened"] += not old_row.is_open and new_row.is_open
