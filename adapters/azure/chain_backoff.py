"""Spaces one process's writes to a chain, so that competing instances send fewer and larger segments."""

import asyncio
from collections import deque
from random import Random

WINDOW_SECONDS_PER_WRITER = 0.025
"""Over two call latencies: the time that one instance needs to read the tail and write a segment."""

WRITER_HISTORY_SEGMENTS = 128


class ChainBackoff:
    """A random delay after a write, within a window that is proportional to the number of recent writers.

    Every instance computes the same window. Exponential backoff would let the last winner starve the others.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._recent_writers: deque[str | None] = deque(maxlen=WRITER_HISTORY_SEGMENTS)
        self._next_write_time = 0.0
        self.is_contended = False
        """True if the last write had a conflict, or followed another instance's segment."""

    def record_writer(self, writer_id: str | None) -> None:
        self._recent_writers.append(writer_id)

    def schedule_next_write(self) -> None:
        window_seconds = WINDOW_SECONDS_PER_WRITER * max(len(set(self._recent_writers)), 1)
        self._next_write_time = asyncio.get_running_loop().time() + self._random.uniform(0, window_seconds)

    async def wait_for_next_write(self) -> None:
        if (delay_seconds := self._next_write_time - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(delay_seconds)
