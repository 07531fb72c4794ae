"""The quota, the rate limiter and the breaker of a destination."""

from datetime import UTC, datetime, timedelta

import pytest

from domain.errors import QuotaExceededError
from domain.quota import Quota
from domain.rate_limiter import RateLimiter
from domain.workflow.circuit_breaker import BreakerState
from domain.workflow.document_breaker import DocumentBreaker
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, PollSkipped

NOW, OPEN_DURATION = datetime(2027, 1, 4, tzinfo=UTC), timedelta(seconds=10)
OUTAGE = AttemptFailure(FailureKind.OUTAGE, "HTTP 500", True)
FORBIDDEN = AttemptFailure(FailureKind.ACCOUNT, "HTTP 403", False)


def acquire_all(quota, *keys):
    return sum(quota.try_acquire(keys) for _ in range(quota.capacity))


def test_each_key_gets_half_of_what_is_free():
    quota = Quota(16)
    assert [acquire_all(quota, tenant) for tenant in "abcdef"] == [8, 4, 2, 1, 1, 0]
    quota.release(("a",), 8)
    assert acquire_all(quota, "f") == 4


def test_a_tenants_destinations_get_two_thirds_together():
    quota = Quota(600)
    counts = [acquire_all(quota, "tenant", destination) for destination in range(50)]
    assert (counts[:2], sum(counts)) == ([300, 75], 400)


def test_the_rate_limit_allows_a_minutes_burst_and_refills_without_counting_refusals():
    limiter = RateLimiter()
    for _ in range(7):
        limiter.count_request("key", 7, 1000)
    for now_seconds, expected_seconds in [(1000, 9), (1008, 1)]:
        with pytest.raises(QuotaExceededError) as raised:
            limiter.count_request("key", 7, now_seconds)
        assert raised.value.retry_after_seconds == expected_seconds
    limiter.count_request("key", 7, 1009)


def test_a_document_counts_once_until_it_succeeds():
    breaker = DocumentBreaker(2, OPEN_DURATION)
    for _ in range(5):
        breaker.record_result("a", OUTAGE, NOW)
    assert breaker.get_state(NOW) is BreakerState.CLOSED
    for id, result in [("a", FinalResult("accepted")), ("a", OUTAGE), ("b", OUTAGE)]:
        breaker.record_result(id, result, NOW)
    assert breaker.get_state(NOW) is BreakerState.OPEN


def test_a_skipped_poll_is_not_a_success():
    breaker = DocumentBreaker(2, OPEN_DURATION)
    for id, result in [("a", OUTAGE), ("b", PollSkipped()), ("c", OUTAGE), ("b", PollSkipped())]:
        breaker.record_result(id, result, NOW)
    assert breaker.get_state(NOW) is BreakerState.OPEN


@pytest.mark.parametrize("failure", [OUTAGE, FORBIDDEN])
def test_a_failed_document_does_not_use_the_probe_of_another(failure):
    breaker, later = DocumentBreaker(1, OPEN_DURATION), NOW + OPEN_DURATION
    breaker.record_result("bad", failure, NOW)
    assert [breaker.allow_call(id, NOW) for id in ("bad", "new")] == [False, False]
    assert breaker.allow_call("bad", later)
    breaker.record_result("bad", failure, later)
    assert [breaker.allow_call(id, later) for id in ("bad", "new", "newer")] == [False, True, False]

    breaker.record_result("new", FinalResult("accepted"), later)
    breaker.record_result("bad", failure, later)
    assert breaker.get_state(later) is BreakerState.CLOSED
