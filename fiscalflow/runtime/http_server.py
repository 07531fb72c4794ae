"""Serves an ASGI app inside a running event loop."""

import asyncio
import gc
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, cast, override

import uvicorn
from fastapi import FastAPI

from domain.errors import CommandError
from fiscalflow.runtime.descriptors import calculate_max_connections
from fiscalflow.runtime.http_connection import KEEP_ALIVE_SECONDS, LimitedConnection

DEFAULT_MAX_CONNECTIONS = 512
"""Keeps an edge agent's descriptors below 1,024, the highest that pyserial can pass to select()."""

GRACEFUL_SHUTDOWN_SECONDS = 15
LISTEN_BACKLOG = 2048

_TICKS_PER_SECOND = 10


class _Server(uvicorn.Server):
    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers: uvicorn would re-raise the signal on exit, before the workflow drains."""
        yield

    @override
    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            LimitedConnection.advance_all_timeouts(
                cast(set[LimitedConnection], self.server_state.connections)
            )
        return await super().on_tick(counter)


@asynccontextmanager
async def serve_app(
    app: FastAPI, host: str, port: int, max_connections: int = DEFAULT_MAX_CONNECTIONS
) -> AsyncIterator[str]:
    """Serve `app` and yield its URL. On exit, wait for in-flight requests to finish."""
    listener = create_listener(host, port)
    async with _run_server(_create_server(app, max_connections), [listener]):
        yield format_url(host, listener)


@asynccontextmanager
async def serve_connections(
    app: FastAPI, max_connections: int, count_closed: Callable[[], None]
) -> AsyncIterator[Callable[[socket.socket], None]]:
    """Like `serve_app`, but yield a function that serves an accepted connection."""
    loop, server = asyncio.get_running_loop(), _create_server(app, max_connections)
    setup_tasks: set[asyncio.Task[None]] = set()

    def create_protocol() -> LimitedConnection:
        create_connection = cast(Callable[..., LimitedConnection], server.config.http)
        return create_connection(server.config, server.server_state, {}, on_closed=count_closed)

    async def set_up_connection(connection: socket.socket) -> None:
        try:
            await loop.connect_accepted_socket(create_protocol, connection)
        except OSError:
            connection.close()
            count_closed()

    def serve_connection(connection: socket.socket) -> None:
        setup_tasks.add(task := asyncio.create_task(set_up_connection(connection)))
        task.add_done_callback(setup_tasks.discard)

    async with _run_server(server, []):
        yield serve_connection


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise CommandError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Give another --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(host: str, listener: socket.socket) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _create_server(app: FastAPI, max_connections: int) -> _Server:
    create_connection = partial(
        LimitedConnection, max_connections=min(max_connections, calculate_max_connections())
    )
    config = uvicorn.Config(
        app,
        http=cast(Any, create_connection),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_SECONDS,
    )
    return _Server(config)


@asynccontextmanager
async def _run_server(server: _Server, listeners: list[socket.socket]) -> AsyncIterator[None]:
    server_task = asyncio.create_task(server.serve(listeners))
    try:
        yield
    finally:
        server.should_exit = True
        await server_task


async def wait_for_stop_signal() -> None:
    """Wait for SIGINT or SIGTERM."""
    gc.freeze()  # Startup objects are permanent, and scanning them would block all requests for 50 ms.
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(stopped.set))
    await stopped.wait()
