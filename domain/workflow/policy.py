"""The workflow's timeouts, retry delays, attempt limit and request rate."""

from datetime import timedelta
from random import Random
from typing import Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator


class RetryPolicy(BaseModel):
    """Exponential backoff with jitter. The workflow and the edge agent each set their own defaults."""

    backoff_first_seconds: PositiveFloat
    """The first retry delay. It doubles with each failure, and jitter takes off up to half."""
    backoff_max_seconds: PositiveFloat
    """The longest retry delay."""

    def calculate_backoff_seconds(
        self, failure_count: int, random: Random, max_seconds: float | None = None
    ) -> float:
        """Return a delay that doubles with `failure_count`. `max_seconds` overrides `backoff_max_seconds`."""
        delay_seconds = self.backoff_first_seconds * 2 ** min(failure_count, 30)
        return _apply_jitter(min(delay_seconds, max_seconds or self.backoff_max_seconds), random)


class Policy(RetryPolicy):
    backoff_first_seconds: PositiveFloat = 2
    backoff_max_seconds: PositiveFloat = 300
    max_attempts: PositiveInt = 8
    """Failed attempts of one document before it waits for an operator. An outage spends none."""
    call_timeout_seconds: PositiveFloat = 60
    """The timeout of one send. ZATCA can take over 30 s to respond."""
    lease_seconds: PositiveFloat = 90
    """How long a send or an intake row is left to its worker. It must exceed `call_timeout_seconds`."""
    breaker_failures: PositiveInt = 5
    """Consecutive documents that meet an outage before an account's circuit breaker opens."""
    breaker_open_seconds: PositiveFloat = 10
    """An open circuit breaker allows two calls in each such period."""
    discovery_period_seconds: PositiveFloat = 0.5
    """How often a host looks for due documents."""
    discovery_budget_seconds: PositiveFloat = 20
    """The longest that one discovery run lasts."""
    verdict_wait_seconds: PositiveFloat = 10
    """How long an HTTP request waits for a final result before it responds with 202."""
    requests_per_minute: PositiveInt = 120_000
    """The rate limit of each API key."""

    @model_validator(mode="after")
    def _validate_lease(self) -> Self:
        if self.lease_seconds <= self.call_timeout_seconds:
            raise ValueError(
                f"lease_seconds ({self.lease_seconds:g}) must be greater than "
                f"call_timeout_seconds ({self.call_timeout_seconds:g}), or two sends could overlap"
            )
        return self

    @property
    def lease(self) -> timedelta:
        return timedelta(seconds=self.lease_seconds)

    def calculate_backoff(self, failure_count: int, random: Random) -> timedelta:
        return timedelta(seconds=self.calculate_backoff_seconds(failure_count, random))

    def calculate_poll_delay(self, elapsed: timedelta, random: Random) -> timedelta:
        """Return a jittered delay of half `elapsed`, for polls and other retries that record no event."""
        delay_seconds = max(self.backoff_first_seconds, elapsed.total_seconds() / 2)
        return timedelta(seconds=_apply_jitter(min(delay_seconds, self.backoff_max_seconds), random))


def _apply_jitter(delay_seconds: float, random: Random) -> float:
    return delay_seconds * random.uniform(0.5, 1)
