"""Serves the API of a host, with its write probe and metrics."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple, Protocol

from fastapi import FastAPI
from prometheus_client import Metric

from domain.quota import Quota
from fiscalflow.runtime.descriptors import MAX_CONNECTIONS, calculate_max_connections
from fiscalflow.runtime.host import WorkerSlot, run_host
from fiscalflow.runtime.http_server import serve_app, serve_connections
from fiscalflow.runtime.metrics_route import add_metrics_route, render_metrics
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.write_probe import WriteProbe
from services.container import Services
from web.app import BODY_QUOTA_BYTES, create_api

MIN_WORKER_BODY_QUOTA_BYTES = 64 * 1024 * 1024
"""A tenant gets half of it, which must hold the largest body that a route accepts."""


class HostStatus(NamedTuple):
    """The sources of /health and /metrics, which describe the whole host."""

    get_storage_error: Callable[[], Awaitable[str]]
    render_metrics: Callable[[], Awaitable[bytes]]


class ChildWorkers(Protocol):
    async def get_child_error(self) -> str: ...

    async def collect_child_metrics(self) -> list[Metric]: ...


def create_host_status(
    services: Services, settings: Settings, children: ChildWorkers | None = None
) -> HostStatus:
    store = services.documents.context.store
    write_probe = WriteProbe(store.records)

    async def get_storage_error() -> str:
        return (
            await store.maintenance.get_known_damage()
            or (await children.get_child_error() if children else "")
            or await write_probe.get_write_error()
        )

    async def render_host_metrics() -> bytes:
        collect_child_metrics = children.collect_child_metrics if children else None
        return await render_metrics(services, settings.data, collect_child_metrics)

    return HostStatus(get_storage_error, render_host_metrics)


def create_host_api(
    services: Services, settings: Settings, status: HostStatus | None = None, *, sandbox: bool
) -> FastAPI:
    async def get_services() -> Services:
        return services

    status = status or create_host_status(services, settings)
    app = create_api(get_services, status.get_storage_error)
    app.state.request_quota = Quota(calculate_max_connections())
    add_metrics_route(app, status.render_metrics, settings, sandbox=sandbox)
    return app


def create_worker_api(
    services: Services, settings: Settings, status: HostStatus, slot: WorkerSlot, *, sandbox: bool
) -> FastAPI:
    """Return the app of one of several workers, which has its part of the host's quotas."""
    app = create_host_api(services, settings, status, sandbox=sandbox)
    app.state.request_quota = Quota(min(slot.calculate_share(MAX_CONNECTIONS), calculate_max_connections()))
    app.state.body_quota = Quota(max(slot.calculate_share(BODY_QUOTA_BYTES), MIN_WORKER_BODY_QUOTA_BYTES))
    return app


def serve_worker_api(
    app: FastAPI, slot: WorkerSlot
) -> AbstractAsyncContextManager[Callable[[socket.socket], None]]:
    return serve_connections(app, slot.calculate_share(MAX_CONNECTIONS), slot.count_closed_connection)


@asynccontextmanager
async def serve_api(settings: Settings, *, sandbox: bool) -> AsyncIterator[str]:
    """Serve from this process alone."""
    async with (
        run_host(settings, sandbox=sandbox) as services,
        serve_app(
            create_host_api(services, settings, sandbox=sandbox),
            settings.host,
            settings.port,
            MAX_CONNECTIONS,
        ) as url,
    ):
        yield url
