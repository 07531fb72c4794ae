"""A circuit breaker: after repeated failures, it allows one call per `open_duration`."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum


class BreakerState(IntEnum):
    CLOSED = 0
    OPEN = 1
    HALF_OPEN = 2


@dataclass(slots=True)
class CircuitBreaker:
    failure_threshold: int
    open_duration: timedelta
    success_threshold: int = 1
    _failure_count: int = 0
    _success_count: int = 0
    _opened_at: datetime | None = None
    _is_probing: bool = False

    def get_state(self, now: datetime) -> BreakerState:
        if self._opened_at is None:
            return BreakerState.CLOSED
        return (
            BreakerState.OPEN if self._is_blocking(now) and not self._is_probing else BreakerState.HALF_OPEN
        )

    def allow_call(self, now: datetime) -> bool:
        """Return whether a call may start. After `open_duration`, only the first caller may, as a probe."""
        if self._is_blocking(now):
            return False
        if self._opened_at is not None and not self._success_count:
            self._opened_at, self._is_probing = now, True
        return True

    def record_success(self) -> None:
        self._failure_count = 0
        self._success_count += 1
        if self._opened_at is None or self._success_count >= self.success_threshold:
            self._opened_at, self._success_count = None, 0

    def record_failure(self, now: datetime) -> None:
        self._failure_count += 1
        if self._opened_at is not None or self._failure_count >= self.failure_threshold:
            self.trip(now)

    def trip(self, now: datetime) -> None:
        self._opened_at, self._is_probing, self._success_count = now, False, 0

    def _is_blocking(self, now: datetime) -> bool:
        # The lower bound stops blocking if the clock is set back.
        opened_at = self._opened_at
        return (
            opened_at is not None
            and not self._success_count
            and opened_at <= now < opened_at + self.open_duration
        )
