"""The limits of the HTTP server, which the host and the edge agent share."""

import asyncio
import re
import socket
from contextlib import ExitStack, suppress

import pytest
from fastapi import Request, Response

from fiscalflow.runtime import http_connection, http_server
from fiscalflow.runtime.http_connection import MAX_HEADER_BYTES, MAX_PIPELINED_REQUESTS
from tests.isolation.sockets import connect, encode_post_headers, read_response
from web.common.bodies import read_body_text
from web.common.errors import register_error_handlers
from web.common.routing import BaseApp

MAX_CONNECTIONS = 8
GET_START = b"GET /size/2 HTTP/1.1\r\nHost: 127.0.0.1\r\n"
LARGE_GET_START = b"GET /size/30000000 HTTP/1.1\r\nHost: 127.0.0.1\r\n"
CHUNKED_START = b"POST /length HTTP/1.1\r\nHost: 127.0.0.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
async def app(monkeypatch):
    """Yield a served app, whose timeouts are 3 ticks of 0.1 s."""
    monkeypatch.setattr(http_server, "_TICKS_PER_SECOND", 1)
    monkeypatch.setattr(http_connection, "READ_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(http_connection, "WRITE_TIMEOUT_SECONDS", 3)
    app = BaseApp()
    app.started, app.release = asyncio.Semaphore(0), asyncio.Event()
    register_error_handlers(app)

    @app.get("/size/{byte_count}")
    async def get_digits(byte_count: int):
        return Response(b"1" * byte_count)

    @app.post("/length")
    async def get_length(request: Request):
        return len(await read_body_text(request))

    @app.post("/blocked")
    async def get_length_after_release(request: Request):
        app.started.release()
        await app.release.wait()
        return len(await read_body_text(request))

    async with http_server.serve_app(app, "127.0.0.1", 0, MAX_CONNECTIONS) as app.url:
        yield app
        app.release.set()


async def send_bytes(app, data):
    with await asyncio.to_thread(connect, app.url, data) as connection:
        return await asyncio.to_thread(read_response, connection)


def count_bytes_until_closed(connection):
    byte_count = 0
    with suppress(ConnectionResetError):
        while chunk := connection.recv(1 << 20):
            byte_count += len(chunk)
    return byte_count


async def test_headers_are_accepted_up_to_their_limit_on_each_request(app):
    request = (GET_START + b"X: ").ljust(MAX_HEADER_BYTES - 4, b"x") + b"\r\n\r\n"
    with connect(app.url) as connection:
        for message, expected_status in [(request, 200), (request, 200), (b"GET /x" + request[5:], 431)]:
            await asyncio.to_thread(connection.sendall, message)
            assert (await asyncio.to_thread(read_response, connection))[0] == expected_status


@pytest.mark.parametrize(
    "data",
    [
        b"GET /" + b"x" * 500_000,
        GET_START + b"a: b\r\n" * 100_000,
        CHUNKED_START + b"0\r\nX: " + b"x" * 500_000,
    ],
    ids=["URL", "many headers", "trailer"],
)
async def test_an_endless_header_is_refused_before_it_ends(app, data):
    assert await send_bytes(app, data) == (
        431,
        {"detail": "The URL and headers are larger than the limit of 65,536 bytes."},
    )


async def test_a_request_that_stops_gets_408(app):
    partial_requests = [b"", GET_START, encode_post_headers("/length", 100) + b"{"]
    for status, body in await asyncio.gather(*(send_bytes(app, data) for data in partial_requests)):
        assert (status, "limit of 3 seconds" in body["detail"]) == (408, True)


@pytest.mark.parametrize(("chunk_bytes", "expected_status"), [(1, 408), (2000, 200)])
async def test_a_slow_body_needs_the_minimum_rate(app, chunk_bytes, expected_status):
    with connect(app.url, encode_post_headers("/length", 8 * chunk_bytes)) as connection:
        response = asyncio.create_task(asyncio.to_thread(read_response, connection))
        for _ in range(8):
            if not (await asyncio.wait([response], timeout=0.1))[0]:
                connection.sendall(b"x" * chunk_bytes)
        assert (await response)[0] == expected_status


async def test_time_that_the_server_takes_does_not_count(app):
    requests = [encode_post_headers("/blocked", size) + b"x" * size for size in (1, 3_000_000)]
    responses = asyncio.gather(*(send_bytes(app, request) for request in requests))
    assert (await send_bytes(app, GET_START))[0] == 408
    app.release.set()
    assert await responses == [(200, 1), (200, 3_000_000)]


async def test_a_client_that_reads_no_response_is_disconnected(app):
    with connect(app.url, LARGE_GET_START + b"\r\n") as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        for _ in range(2):  # Each takes one timeout.
            await send_bytes(app, GET_START)
        assert await asyncio.to_thread(count_bytes_until_closed, connection) < 30_000_000


async def test_unread_responses_are_limited_in_total(app, monkeypatch):
    monkeypatch.setattr(http_connection, "WRITE_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(http_connection, "MAX_UNSENT_BYTES", 1)
    request = LARGE_GET_START + b"Connection: close\r\n\r\n"
    with connect(app.url, request) as first, connect(app.url, request) as second:
        for _ in range(2):  # Each takes one timeout.
            await send_bytes(app, GET_START)
        byte_counts = [await asyncio.to_thread(count_bytes_until_closed, each) for each in (first, second)]
    assert min(byte_counts) < 30_000_000 < max(byte_counts)


@pytest.mark.parametrize("excess_count", [0, 1, 2000])
async def test_pipelined_requests_are_served_up_to_their_limit_and_the_next_gets_429(app, excess_count):
    served_count = MAX_PIPELINED_REQUESTS + 1  # The first request is not queued.
    requests = encode_post_headers("/length", 0) * (served_count + excess_count - 1)
    requests += encode_post_headers("/length", 0, {"Connection": "close"})
    with connect(app.url) as connection, connection.makefile("rb") as reader:
        connection.sendall(requests[:60_000])  # The server parses these in one read.
        await asyncio.to_thread(connection.sendall, requests[60_000:])
        responses = await asyncio.to_thread(reader.read)
    expected_statuses = [b"200"] * served_count + [b"429"] * bool(excess_count)
    assert re.findall(rb"HTTP/1.1 (\d+)", responses) == expected_statuses
    assert (b"limit of 128 pipelined requests" in responses) == bool(excess_count)


async def test_a_refusal_is_sent_after_an_earlier_request_was_refused_before_its_body(app):
    with connect(app.url, encode_post_headers("/missing", 2)) as connection:
        assert (await asyncio.to_thread(read_response, connection))[0] == 404
        await asyncio.to_thread(connection.sendall, b"{}GET /" + b"x" * 3 * MAX_HEADER_BYTES)
        assert (await asyncio.to_thread(read_response, connection))[0] == 431


@pytest.fixture
def long_timeouts(app, monkeypatch):
    monkeypatch.setattr(http_connection, "READ_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(http_connection, "WRITE_TIMEOUT_SECONDS", 600)


async def wait_for_ticks():
    """Let the server, which shares this event loop, advance its timeouts at least twice."""
    for _ in range(3):
        await asyncio.sleep(0.11)


async def test_at_the_connection_limit_a_download_outlives_idle_connections(app, long_timeouts):
    with ExitStack() as stack:
        download = stack.enter_context(connect(app.url, LARGE_GET_START + b"Connection: close\r\n\r\n"))
        reader = stack.enter_context(download.makefile("rb"))
        assert await asyncio.to_thread(reader.readline) == b"HTTP/1.1 200 OK\r\n"
        for _ in range(MAX_CONNECTIONS - 1):
            stack.enter_context(connect(app.url))
        await wait_for_ticks()
        content = await asyncio.to_thread(reader.read, 10_000_000)
        await wait_for_ticks()

        assert await send_bytes(app, GET_START + b"\r\n") == (200, 11)
        content += await asyncio.to_thread(reader.read)
    assert len(content) > 30_000_000


async def test_clients_that_pipeline_and_read_nothing_cannot_take_every_connection(app, long_timeouts):
    request = b"GET /size/8000000 HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            connection = stack.enter_context(connect(app.url, request * 3))
            await asyncio.to_thread(connection.recv, 1)
        await wait_for_ticks()
        assert await send_bytes(app, GET_START + b"\r\n") == (200, 11)


async def test_at_the_connection_limit_a_request_in_progress_is_never_evicted(app):
    with ExitStack() as stack:
        busy_connections = []
        for _ in range(MAX_CONNECTIONS):
            busy_connections.append(stack.enter_context(connect(app.url, encode_post_headers("/blocked", 0))))
            await app.started.acquire()
        assert await send_bytes(app, b"") == (
            503,
            {"detail": "The server is at its limit of 8 connections. Try again."},
        )
        app.release.set()
        for connection in busy_connections:
            assert await asyncio.to_thread(read_response, connection) == (200, 0)

        assert await send_bytes(app, GET_START + b"\r\n") == (200, 11)
        assert await asyncio.to_thread(count_bytes_until_closed, busy_connections[0]) == 0


async def test_a_chunked_body_counts_against_the_quota_until_its_response(app):
    chunked_request = CHUNKED_START + b"%x\r\n%b\r\n0\r\n\r\n" % (9_000_000, b"x" * 9_000_000)
    for _ in range(3):
        assert await send_bytes(app, chunked_request) == (200, 9_000_000)
    assert app.state.body_quota.try_acquire((None,), 14_000_000)
    assert (await send_bytes(app, chunked_request))[0] == 429
