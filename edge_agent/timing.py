"""The agent's clock, sleep and random generator, which a simulation can replace, and timers built on them."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from random import Random, SystemRandom
from weakref import WeakValueDictionary


def get_system_uptime() -> float:
    """Return monotonic seconds that include any time for which the computer was suspended."""
    if sys.platform == "win32":
        return time.monotonic()
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def read_boot_id() -> str | None:
    """Return the ID of the current boot, or None on a system other than Linux."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


@dataclass(frozen=True)
class Timing:
    now: Callable[[], datetime]
    """Returns the current time in the shop's time zone."""
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    rng: Random = field(default_factory=SystemRandom)
    get_uptime: Callable[[], float] | None = None
    """Returns seconds on a clock that is never set. Without it, steps of `now` are not detected."""
    boot_id: str | None = None
    """Identifies the origin of `get_uptime`. Without it, a step between two runs is not detected."""

    def get_unix_time(self) -> float:
        return self.now().timestamp()

    async def wait_for_event(self, event: asyncio.Event, timeout_seconds: float) -> None:
        tasks = [asyncio.ensure_future(task) for task in (event.wait(), self.sleep(timeout_seconds))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()


class Cooldown:
    """A period during which an action is not repeated. It expires if the clock is set before its start."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._started_at = self._expires_at = 0.0

    def start(self, duration_seconds: float) -> None:
        self._started_at = self._timing.get_unix_time()
        self._expires_at = self._started_at + duration_seconds

    @property
    def is_expired(self) -> bool:
        return not self._started_at <= self._timing.get_unix_time() < self._expires_at


class ReceiptWaiters:
    """Events on which POS requests wait for a receipt's result, by sequence number."""

    def __init__(self) -> None:
        self._events: WeakValueDictionary[int, asyncio.Event] = WeakValueDictionary()

    def get_event(self, sequence: int) -> asyncio.Event:
        return self._events.setdefault(sequence, asyncio.Event())

    def release(self, sequence: int) -> None:
        if event := self._events.pop(sequence, None):
            event.set()

    def release_all(self) -> None:
        for sequence in list(self._events):
            self.release(sequence)


class HybridClock:
    """Generates timestamps that sort as text and always increase, even if the host's clock goes back."""

    def __init__(self, last_timestamp: str = "0-0") -> None:
        self._milliseconds, self._counter = map(int, last_timestamp.split("-"))

    def generate_timestamp(self, now: datetime) -> str:
        milliseconds = int(now.timestamp() * 1000)
        self._milliseconds, self._counter = max((milliseconds, 0), (self._milliseconds, self._counter + 1))
        return f"{self._milliseconds:013d}-{self._counter:09d}"
