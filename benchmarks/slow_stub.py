"""A stub authority and webhook receiver for noisy tenants. It clears standard invoices at once.

Usage: python -m benchmarks.slow_stub PORT
"""

import asyncio
import sys
from typing import Any, override

import uvloop

from benchmarks.stub import StubProtocol

WEBHOOK_PATH = "/webhook"
DELAY_SECONDS_BY_PATH_SUFFIX = {WEBHOOK_PATH.encode(): 9, b"/reporting/single": 3600}


class SlowStubProtocol(StubProtocol):
    @override
    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        self._body: Any = bytearray()  # Appending to bytes is quadratic for a 10 MB invoice.
        delays = DELAY_SECONDS_BY_PATH_SUFFIX.items()
        self._delay_seconds = next((delay for suffix, delay in delays if self._path.endswith(suffix)), 0)


async def serve_stub(port: str) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: SlowStubProtocol(0), "127.0.0.1", int(port), backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_stub(*sys.argv[1:]))
