"""Runs the workflow on one host: SQLite, an in-memory queue, and discovery on a timer."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    closing,
    nullcontext,
    suppress,
)
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from adapters.local_queue import MAX_CONCURRENT_HANDLERS, LocalQueue
from adapters.sqlite.database import Database
from adapters.sqlite.intake import SqliteIntakeStore
from adapters.sqlite.maintenance import monitor_integrity
from adapters.sqlite.store import create_sqlite_store
from adapters.sqlite.write_lock import ReleaseSignal
from adapters.transport import HttpTransport, Transport
from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.runtime import data_directory
from fiscalflow.runtime.descriptors import calculate_max_calls
from fiscalflow.runtime.host_checkpoint import track_checkpoint
from fiscalflow.runtime.host_lock import lock_host_directory
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.shared_state import SharedState
from fiscalflow.runtime.simulated_time import open_simulator_clock
from fiscalflow.runtime.wiring import KINDS, build_services, utc_now
from fiscalflow.sandbox.tenants import is_sandbox, prepare_sandbox
from handlers.background_tasks import BackgroundTasks
from handlers.context import MAX_CONCURRENT_CALLS, MAX_LARGE_DOCUMENTS
from handlers.discovery import Discovery
from handlers.fair_limiter import FairLimiter
from handlers.ports import Clock, KeyValueStore
from handlers.workflow import handle_notification
from services.accounts import list_tenants
from services.container import Services
from services.cpu_pool import divide_process_pool
from services.maintenance.restore import is_backup
from services.projection_upgrade import upgrade_store
from simulators.authorities import Authorities
from simulators.server import serve_simulator

log = logging.getLogger(__name__)

type Job = Coroutine[Any, Any, None]


@dataclass(frozen=True)
class WorkerSlot:
    """The position of this process among a host's several workers, and what they share."""

    index: int
    shared_state: SharedState
    release_pipe: tuple[int, int]

    def calculate_share(self, host_limit: int) -> int:
        return host_limit // self.shared_state.worker_count

    def count_closed_connection(self) -> None:
        self.shared_state.closed_connection_counts[self.index] += 1


@dataclass(frozen=True)
class Worker:
    settings: Settings
    database: Database
    queue: LocalQueue
    services: Services


@asynccontextmanager
async def run_host(settings: Settings, *, sandbox: bool) -> AsyncIterator[Services]:
    """Run the workflow in this process alone."""
    with lock_host_directory(settings):
        async with open_host(settings, None, sandbox=sandbox) as worker, run_main_workflow(worker):
            yield worker.services


@asynccontextmanager
async def open_host(settings: Settings, slot: WorkerSlot | None, *, sandbox: bool) -> AsyncIterator[Worker]:
    """Prove that the store in the locked directory is current, and yield the main process's worker."""
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(
            data_directory.open_host_database(settings.data, create=True)
        )
        records = create_sqlite_store(database, KINDS).records
        await _reject_backup(records, settings.data)
        has_tenants = bool(await list_tenants(records))
        await _check_sandbox_mode(records, settings, sandbox=sandbox, has_tenants=has_tenants)
        await stack.enter_async_context(track_checkpoint(settings, database, sandbox=sandbox))
        key = data_directory.load_master_key(settings, create=not has_tenants)

        transport = await stack.enter_async_context(aclosing(HttpTransport()))
        clock = await stack.enter_async_context(open_clock(settings, transport))
        if sandbox and not settings.simulator:
            authorities = stack.enter_context(closing(Authorities(settings.data / "simulator")))
            url = await stack.enter_async_context(serve_simulator(authorities))
            settings, clock = settings.model_copy(update={"simulator": url}), authorities.clock
        if settings.simulator:
            log.warning(
                "The authorities are simulated at %s. Nothing is really fiscalised.", settings.simulator
            )

        worker = create_worker(settings, database, transport, key, clock, slot)
        await worker.services.accounts.check_master_key()
        if sandbox:
            await prepare_sandbox(worker.services, settings, transport, settings.data / "sandbox.json")
        await clear_leases(database)
        yield worker


def open_clock(settings: Settings, transport: Transport) -> AbstractAsyncContextManager[Clock]:
    return open_simulator_clock(settings.simulator, transport) if settings.simulator else nullcontext(utc_now)


def create_worker(
    settings: Settings,
    database: Database,
    transport: Transport,
    master_key: bytes,
    clock: Clock,
    slot: WorkerSlot | None,
) -> Worker:
    """Build the services of the only worker or, with `slot`, of one with its part of the host's limits."""
    worker_count = slot.shared_state.worker_count if slot else 1
    store, queue = create_sqlite_store(database, KINDS), LocalQueue(MAX_CONCURRENT_HANDLERS // worker_count)
    services = build_services(
        settings,
        store,
        queue,
        transport,
        master_key,
        is_single_worker=slot is None,
        shared_state=slot.shared_state if slot else None,
        clock=clock,
    )
    context = services.documents.context
    context.call_limiter = FairLimiter(calculate_max_calls(MAX_CONCURRENT_CALLS // worker_count))
    if slot:
        context.large_document_limiter = FairLimiter(slot.calculate_share(MAX_LARGE_DOCUMENTS))
        database.set_release_signal(ReleaseSignal(*slot.release_pipe))
        divide_process_pool(worker_count)
        slot.shared_state.register_worker(slot.index, context.worker)
    return Worker(settings, database, queue, services)


async def clear_leases(database: Database) -> None:
    with suppress(ServiceUnavailableError):  # On a full disk, reads still work and the leases expire.
        await SqliteIntakeStore(database).clear_leases()


async def _reject_backup(records: KeyValueStore, data: Path) -> None:
    if await is_backup(records):
        raise CommandError(
            f"{data} holds a backup, which lacks the documents fiscalised after it was taken."
            f" Run `fiscalflow restored --data {data}` first, and follow its instructions."
        )


async def _check_sandbox_mode(
    records: KeyValueStore, settings: Settings, *, sandbox: bool, has_tenants: bool
) -> None:
    is_sandbox_store = await is_sandbox(records)
    if is_sandbox_store and not sandbox:
        raise CommandError(f"{settings.data} holds a sandbox. Add --sandbox, or give another --data.")
    if sandbox and has_tenants and not is_sandbox_store:
        raise CommandError(f"{settings.data} holds real tenants. Give the sandbox another --data.")


def run_main_workflow(worker: Worker, *jobs: Job) -> AbstractAsyncContextManager[None]:
    """Like `run_workflow`, and also run the jobs that a host needs only once."""
    store = worker.services.documents.context.store
    return run_workflow(worker, monitor_integrity(worker.database), upgrade_store(store), *jobs)


@asynccontextmanager
async def run_workflow(worker: Worker, *jobs: Job) -> AsyncIterator[None]:
    """Run notifications, discovery and `jobs`. On exit, cancel them and drain the steps in progress."""
    services, queue = worker.services, worker.queue
    context = services.documents.context
    discovery, step_tasks = Discovery(context, queue.has_capacity), BackgroundTasks()
    loops = [
        asyncio.create_task(
            queue.dispatch_notifications(
                partial(handle_notification, context, run_all_due_steps=True), step_tasks
            )
        ),
        *map(asyncio.create_task, jobs),
        asyncio.create_task(_run_discovery_loop(discovery, context.policy.discovery_period_seconds)),
    ]
    try:
        yield
    finally:
        for loop in loops:
            loop.cancel()
        await asyncio.gather(*loops, return_exceptions=True)
        # A cancelled send has an unknown outcome, so in-flight sends get time to finish.
        task_groups = (step_tasks, discovery.background, services.documents.background_tasks)
        await asyncio.gather(*(tasks.drain(context.policy.lease_seconds) for tasks in task_groups))


async def _run_discovery_loop(discovery: Discovery, period_seconds: float) -> None:
    while True:
        claimed_count = 0
        try:
            claimed_count = await discovery.sweep()
        except ServiceUnavailableError as error:
            log.error("Discovery: %s", error)
        except Exception:
            log.exception("Discovery failed, and will try again")
        await asyncio.sleep(period_seconds / 10 if claimed_count else period_seconds)
