"""A semaphore that divides its slots between keys by a `Quota`, and serves waiting keys round-robin."""

import asyncio
from collections import deque

from domain.quota import Quota, QuotaKeys


class FairLimiter:
    def __init__(self, capacity: int) -> None:
        self._quota = Quota(capacity)
        self._waiters: dict[QuotaKeys, deque[asyncio.Future[None]]] = {}

    def count_waiters(self, keys: QuotaKeys) -> int:
        return len(self._waiters.get(keys, ()))

    async def acquire(self, keys: QuotaKeys, timeout_seconds: float | None = None) -> bool:
        """Wait for a slot. Return False if `keys` gets none within `timeout_seconds`."""
        if keys not in self._waiters and self._quota.try_acquire(keys):
            return True
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(keys, deque()).append(granted)
        try:
            await asyncio.wait([granted], timeout=timeout_seconds)
        except asyncio.CancelledError:
            if granted.done():
                self.release(keys)
            raise
        finally:
            if not granted.done():
                self._waiters[keys].remove(granted)
                if not self._waiters[keys]:
                    del self._waiters[keys]
        return granted.done()

    def release(self, keys: QuotaKeys) -> None:
        self._quota.release(keys)
        while next_keys := next(filter(self._quota.try_acquire, self._waiters), None):
            waiters = self._waiters.pop(next_keys)
            waiters.popleft().set_result(None)
            if waiters:
                self._waiters[next_keys] = waiters
