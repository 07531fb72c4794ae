"""A token bucket for each key, which holds one minute's requests and refills continuously."""

import math

from domain.errors import QuotaExceededError
from domain.timestamp_table import TimestampTable


class RateLimiter:
    def __init__(self, full_at: TimestampTable | None = None) -> None:
        self._full_at: TimestampTable = {} if full_at is None else full_at
        """For each key, the time at which its bucket is full again."""

    def count_request(self, key: str, requests_per_minute: int, now_seconds: float) -> None:
        """Take one token, or raise QuotaExceededError. `now_seconds` is from a monotonic clock."""
        full_at = max(self._full_at.get(key, now_seconds), now_seconds) + 60 / requests_per_minute
        # The tolerance absorbs rounding, which would otherwise refuse the last request of a burst.
        if (excess_seconds := full_at - now_seconds - 60) > 1e-6:
            raise QuotaExceededError(
                f"This key is over its limit of {requests_per_minute:,} requests a minute.",
                math.ceil(excess_seconds),
            )
        self._full_at[key] = full_at
