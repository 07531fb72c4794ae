"""Spaces out the writes of very large documents, as all other documents wait for SQLite's one writer."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from domain.timestamp_table import TimestampTable
from handlers.fair_limiter import FairLimiter

MIN_PACED_LENGTH = 128 * 1024
"""A request of this many characters has about 1 MB of XML, which is written three times."""
PAUSE_FACTOR = 3
MAX_PAUSE_SECONDS = 1
RECENT_WRITE_SECONDS = 2

_UNPACED = nullcontext()
_SMALL_WRITE_KEY = "small"


class WritePacer:
    """While small documents are written too, large writes take at most a quarter of the time."""

    def __init__(self, write_times: TimestampTable | None = None, worker_count: int = 1) -> None:
        """The host's `worker_count` workers share `write_times`, and divide that quarter between them."""
        self._limiter = FairLimiter(1)
        self._write_times: TimestampTable = {} if write_times is None else write_times
        self._pause_factor = (PAUSE_FACTOR + 1) * worker_count - 1

    def pace_write(self, tenant: str, request_length: int) -> AbstractAsyncContextManager[None]:
        if request_length >= MIN_PACED_LENGTH:
            return self._pace_large_write(tenant)
        self._write_times[_SMALL_WRITE_KEY] = asyncio.get_running_loop().time()
        return _UNPACED

    @asynccontextmanager
    async def _pace_large_write(self, tenant: str) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        await self._limiter.acquire((tenant,))
        started_at = loop.time()
        try:
            yield
        finally:
            now = loop.time()
            is_contended = now - self._write_times.get(_SMALL_WRITE_KEY, -math.inf) < RECENT_WRITE_SECONDS
            pause_seconds = min(self._pause_factor * (now - started_at), MAX_PAUSE_SECONDS)
            loop.call_later(pause_seconds if is_contended else 0, self._limiter.release, (tenant,))
