"""The circuit breaker of one destination, which documents that always fail cannot hold open."""

from datetime import datetime, timedelta

from domain.timestamp_table import TimestampTable
from domain.workflow.circuit_breaker import BreakerState, CircuitBreaker
from domain.workflow.results import AttemptFailure, FailureKind, PollResult, PollSkipped

MAX_FAILED_DOCUMENTS = 10_000


class DocumentBreaker:
    """A document counts once, until it succeeds. While open, documents that have failed probe separately.

    They therefore never use the probe of another document, and still find the end of an outage if there is
    no other.
    """

    def __init__(
        self,
        failure_threshold: int,
        open_duration: timedelta,
        outage_times: TimestampTable | None = None,
        key: str = "",
    ) -> None:
        """`outage_times[key]` is nonzero from when any worker's breaker opens until any worker's success."""
        self._outage_times: TimestampTable = {} if outage_times is None else outage_times
        self._key, self._is_open = key, False
        self._breaker = CircuitBreaker(failure_threshold, open_duration)
        self._retry_breaker = CircuitBreaker(failure_threshold, open_duration)
        self._counted_failures: dict[str, FailureKind] = {}

    def get_state(self, now: datetime) -> BreakerState:
        self._close_if_recovered()
        return self._breaker.get_state(now)

    def allow_call(self, document_id: str, now: datetime) -> bool:
        self._close_if_recovered()
        return (self._retry_breaker if document_id in self._counted_failures else self._breaker).allow_call(
            now
        )

    def record_result(self, document_id: str, result: PollResult, now: datetime) -> None:
        if isinstance(result, AttemptFailure):
            if result.kind in (FailureKind.OUTAGE, FailureKind.ACCOUNT):
                self._record_failure(document_id, result.kind, now)
        elif not isinstance(result, PollSkipped):
            self._counted_failures.pop(document_id, None)
            self._outage_times[self._key] = 0
            self._close_breakers()

    def _close_if_recovered(self) -> None:
        """Follow another worker's success, as this one may make no call until long after the outage."""
        if self._is_open and not self._outage_times.get(self._key, 0):
            self._close_breakers()

    def _close_breakers(self) -> None:
        self._is_open = False
        self._breaker.record_success()
        self._retry_breaker.record_success()

    def _record_failure(self, document_id: str, kind: FailureKind, now: datetime) -> None:
        was_closed = self.get_state(now) is BreakerState.CLOSED
        if self._counted_failures.get(document_id) in (kind, FailureKind.ACCOUNT):
            if not was_closed:
                self._retry_breaker.trip(now)
            return
        self._counted_failures[document_id] = kind
        if len(self._counted_failures) > MAX_FAILED_DOCUMENTS:
            del self._counted_failures[next(iter(self._counted_failures))]
        if kind is FailureKind.ACCOUNT:
            self._breaker.trip(now)
        else:
            self._breaker.record_failure(now)
        if was_closed and self._breaker.get_state(now) is not BreakerState.CLOSED:
            self._is_open, self._outage_times[self._key] = True, now.timestamp()
            self._retry_breaker.trip(now)
