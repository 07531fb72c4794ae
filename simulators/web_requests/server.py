"""Serves the simulator of ATOL Web Requests on a loopback port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from simulators.register.ports import run_ofd_sender
from simulators.web_requests.queue import WebRequestsSimulator
from simulators.wire import Dropped, Request

_HOST = "127.0.0.1"


@asynccontextmanager
async def serve_web_requests(simulator: WebRequestsSimulator, port: int = 0) -> AsyncIterator[str]:
    """Yield the value for `register_url`."""

    async def handle_request(request: web.BaseRequest) -> web.Response:
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = await request.read()
        outcome = simulator.handle(Request(request.method, request.path, headers, body, request.query))
        if isinstance(outcome, Dropped):
            if request.transport:
                request.transport.abort()
            return web.Response()
        return web.Response(status=outcome.status, body=outcome.body, headers=outcome.headers)

    runner = web.ServerRunner(web.Server(handle_request, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, _HOST, port).start()
        async with run_ofd_sender(simulator.machine):
            yield f"http://{_HOST}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
