"""Serves the simulated authorities on a loopback port."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from simulators.authorities import Authorities
from simulators.wire import Delayed, Dropped, Outcome, Request, build_gateway_page

HOST = "127.0.0.1"
MAX_BODY_BYTES = 64 * 1024 * 1024


@asynccontextmanager
async def serve_simulator(authorities: Authorities, port: int = 0) -> AsyncIterator[str]:
    """Yield the base URL and serve until the context exits. A `port` of 0 selects a free port."""

    async def handle_request(request: web.BaseRequest) -> web.Response:
        outcome = await _compute_outcome(authorities, request)
        if isinstance(outcome, Delayed):
            await asyncio.sleep(outcome.seconds)
            outcome = outcome.then
        if isinstance(outcome, Dropped):
            if request.transport:
                request.transport.abort()
            return web.Response()
        return web.Response(status=outcome.status, body=outcome.body, headers=outcome.headers)

    server = web.Server(handle_request, handler_cancellation=True, access_log=None)
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, port, backlog=1024).start()
        yield f"http://{HOST}:{runner.addresses[0][1]}"
    finally:
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()


async def _compute_outcome(authorities: Authorities, request: web.BaseRequest) -> Outcome:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return build_gateway_page(413)
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    with suppress(web.HTTPRequestEntityTooLarge):
        body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
        # The parser decodes invalid UTF-8 as surrogates, which SQLite and JSON cannot encode.
        headers = {name.lower(): _replace_surrogates(value) for name, value in request.headers.items()}
        return authorities.handle(
            Request(request.method, _replace_surrogates(request.path), headers, body, request.query)
        )
    return build_gateway_page(413)


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


serving = serve_simulator
"""The name in release 0.1.0."""
