"""Serves a host's API from the main process and its child workers."""

# The children start first, so all processes import these at the same time.
__lazy_modules__ = [
    "fiscalflow.runtime.host",
    "fiscalflow.runtime.host_api",
    "fiscalflow.runtime.http_server",
    "fiscalflow.runtime.workers.damage",
    "fiscalflow.runtime.workers.supervisor",
]

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from tempfile import TemporaryFile

from fiscalflow.runtime.host import WorkerSlot, clear_leases, open_host, run_main_workflow
from fiscalflow.runtime.host_api import create_host_status, create_worker_api, serve_api, serve_worker_api
from fiscalflow.runtime.host_lock import lock_host_directory
from fiscalflow.runtime.http_server import create_listener, format_url
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.shared_state import SharedState, calculate_shared_bytes
from fiscalflow.runtime.workers.connections import accept_connections
from fiscalflow.runtime.workers.count import resolve_worker_count
from fiscalflow.runtime.workers.damage import watch_streams
from fiscalflow.runtime.workers.process import SharedDescriptors, WorkerConfig, WorkerProcess
from fiscalflow.runtime.workers.supervisor import Supervisor


@asynccontextmanager
async def serve_with_workers(settings: Settings, *, sandbox: bool) -> AsyncIterator[str]:
    """Yield the URL once every worker serves. On exit, all workers drain at the same time."""
    worker_count = resolve_worker_count(settings.workers)
    async with AsyncExitStack() as stack:
        if worker_count == 1:
            yield await stack.enter_async_context(serve_api(settings, sandbox=sandbox))
            return
        lock_descriptor = stack.enter_context(lock_host_directory(settings))
        shared = SharedDescriptors(lock_descriptor, _create_memory_file(worker_count), os.pipe())
        for descriptor in (shared.memory, *shared.release_pipe):
            stack.callback(os.close, descriptor)
        children = [
            stack.enter_context(closing(WorkerProcess(index, shared))) for index in range(1, worker_count)
        ]

        slot = WorkerSlot(0, SharedState(worker_count, shared.memory), shared.release_pipe)
        worker = await stack.enter_async_context(open_host(settings, slot, sandbox=sandbox))
        services, database = worker.services, worker.database
        config = WorkerConfig(worker.settings, sandbox, worker_count, database.path.stat(), shared)
        supervisor = Supervisor(config, slot.shared_state, partial(clear_leases, database))
        status = create_host_status(services, settings, supervisor)
        app = create_worker_api(services, settings, status, slot, sandbox=sandbox)

        await stack.enter_async_context(supervisor.run_children(children, status._asdict()))
        streams = services.documents.context.store.streams
        await stack.enter_async_context(run_main_workflow(worker, watch_streams(database, streams)))
        serve_locally = await stack.enter_async_context(serve_worker_api(app, slot))
        stack.callback(supervisor.stop_children)
        listener = create_listener(settings.host, settings.port)
        stack.enter_context(
            accept_connections(listener, partial(supervisor.assign_connection, serve_locally))
        )
        yield format_url(settings.host, listener)


def _create_memory_file(worker_count: int) -> int:
    """Return the descriptor of an anonymous file. On Linux it needs no disk, which may be full."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("fiscalflow")
    else:
        with TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, calculate_shared_bytes(worker_count))
    return descriptor
