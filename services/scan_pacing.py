"""Paces long reads, such as reports. A SQLite read never suspends, so they would block the event loop."""

import asyncio

from handlers.fair_limiter import FairLimiter

LOOP_ITERATIONS_PER_PAGE = 32
"""Enough for a waiting request to start. On an idle loop they take about 0.1 ms."""
REQUEST_PAUSE_SECONDS = 0.01
"""Without this pause, a request would wait for one more page after each of its commits and calls."""


class ScanPacer:
    def __init__(self) -> None:
        self._page_limiter = FairLimiter(1)
        self._request_count = 0

    def count_request(self) -> None:
        self._request_count += 1

    async def wait_for_next_page(self, tenant: str) -> None:
        """Let other tasks run. Concurrent scans alternate, so that their number does not add to the delay."""
        await self._page_limiter.acquire((tenant,))
        try:
            initial_request_count = self._request_count
            for _ in range(LOOP_ITERATIONS_PER_PAGE):
                await asyncio.sleep(0)
            if self._request_count != initial_request_count:
                await asyncio.sleep(REQUEST_PAUSE_SECONDS)
        finally:
            self._page_limiter.release((tenant,))


_pacer = ScanPacer()
count_request, wait_for_next_page = _pacer.count_request, _pacer.wait_for_next_page
