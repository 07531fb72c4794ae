"""The authorities' clock, which can be advanced to test their 24-hour limits."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from simulators.store import FILE_NAME, SimulatorStore, read_value

_MAX_OFFSET_SECONDS = 100 * 365 * 86_400


def get_system_time() -> datetime:
    return datetime.now(UTC)


def read_clock_offset(directory: Path) -> timedelta | None:
    """Return the clock offset stored in `directory`, or None if it holds no simulator database."""
    if not (directory / FILE_NAME).exists():
        return None
    return timedelta(seconds=read_value(directory, "clock", "offset_seconds") or 0)


class Clock:
    def __init__(self, source: Callable[[], datetime], store: SimulatorStore) -> None:
        self._source = source
        self._store = store
        self.offset_seconds: float = store.get("clock", "offset_seconds") or 0

    def __call__(self) -> datetime:
        return self._source().astimezone(UTC) + timedelta(seconds=self.offset_seconds)

    def advance(self, seconds: float) -> None:
        with self._store.transaction():
            if not 0 <= seconds <= _MAX_OFFSET_SECONDS - self.offset_seconds:
                raise ValueError("advance_seconds: the clock only moves forward, by at most 100 years in all")
            self.offset_seconds += seconds
            self._store.put("clock", "offset_seconds", self.offset_seconds)
