"""A child worker: it serves the connections that it is given, and runs the workflow."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack, aclosing
from functools import partial

import typer
from prometheus_client import Metric

from adapters.transport import HttpTransport
from domain.errors import CommandError
from fiscalflow.runtime import data_directory
from fiscalflow.runtime.host import WorkerSlot, create_worker, open_clock, run_workflow
from fiscalflow.runtime.host_api import HostStatus, create_worker_api, serve_worker_api
from fiscalflow.runtime.http_server import wait_for_stop_signal
from fiscalflow.runtime.metrics_route import collect_process_metrics
from fiscalflow.runtime.runner import run_command
from fiscalflow.runtime.shared_state import SharedState
from fiscalflow.runtime.workers.channel import Channel
from fiscalflow.runtime.workers.connections import receive_connections
from fiscalflow.runtime.workers.damage import watch_page_error, watch_streams
from fiscalflow.runtime.workers.process import WorkerConfig


def run_child(index: int, channel_descriptor: int, handoff_descriptor: int) -> int:
    """Serve until SIGTERM or SIGINT, and return the exit code."""
    sockets = (socket.socket(fileno=descriptor) for descriptor in (channel_descriptor, handoff_descriptor))
    try:
        run_command(_connect_to_main_process(index, *sockets))
    except typer.Exit as error:
        return error.exit_code
    return 0


async def _connect_to_main_process(index: int, channel_socket: socket.socket, handoff: socket.socket) -> None:
    async def collect_metrics() -> list[Metric]:
        return collect_process_metrics()

    channel = Channel(*await asyncio.open_unix_connection(sock=channel_socket))
    channel.procedures["collect_metrics"] = collect_metrics
    channel_task = asyncio.create_task(channel.serve_calls())
    try:
        await _serve_worker(index, await channel.call_procedure("get_config"), channel, handoff)
    finally:
        channel_task.cancel()


async def _serve_worker(index: int, config: WorkerConfig, channel: Channel, handoff: socket.socket) -> None:
    settings, shared = config.settings, config.descriptors
    slot = WorkerSlot(index, SharedState(config.worker_count, shared.memory), shared.release_pipe)
    # The main process has proved that its file is current, which says nothing about another file.
    if not os.path.samestat(config.database_stat, (settings.data / data_directory.DATABASE_FILE).stat()):
        raise CommandError(f"The database in {settings.data} was replaced. Restart the server.")

    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(data_directory.open_host_database(settings.data))
        transport = await stack.enter_async_context(aclosing(HttpTransport()))
        clock = await stack.enter_async_context(open_clock(settings, transport))
        key = data_directory.load_master_key(settings, create=False)
        worker = create_worker(settings, database, transport, key, clock, slot)
        await worker.services.accounts.check_master_key()

        store = worker.services.documents.context.store
        channel.procedures["get_known_damage"] = store.maintenance.get_known_damage
        jobs = (watch_page_error(database), watch_streams(database, store.streams))
        await stack.enter_async_context(run_workflow(worker, *jobs))

        status = HostStatus(*(partial(channel.call_procedure, name) for name in HostStatus._fields))
        app = create_worker_api(worker.services, settings, status, slot, sandbox=config.is_sandbox)
        serve_connection = await stack.enter_async_context(serve_worker_api(app, slot))
        stack.enter_context(receive_connections(handoff, serve_connection, slot.count_closed_connection))
        await asyncio.gather(wait_for_stop_signal(), channel.call_procedure("mark_ready"))
