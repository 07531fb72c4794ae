"""The retry loop for optimistic writes and stale reads."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from domain.errors import ConcurrencyError, ServiceUnavailableError

CONFLICT_DELAYS_SECONDS = (0, 0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
"""They increase, so that a lagging replica has time to catch up."""


class PersistentConflictError(ServiceUnavailableError):
    """Every attempt raised ConcurrencyError."""


async def retry_on_conflict[T](
    operation: Callable[[], Awaitable[T]],
    *,
    before_retry: Callable[[], Awaitable[None]] | None = None,
    delays_seconds: Sequence[float] = CONFLICT_DELAYS_SECONDS,
) -> T:
    """Call `operation` until it raises no ConcurrencyError, at most once for each of `delays_seconds`.

    `before_retry` reloads the state that `operation` uses. It may raise ConcurrencyError too.
    """
    for attempt_index, delay_seconds in enumerate(delays_seconds):
        try:
            if attempt_index and before_retry:
                await before_retry()
            return await operation()
        except ConcurrencyError as error:
            last_error = error
            await asyncio.sleep(delay_seconds)
    raise PersistentConflictError(f"Conflict persisted after {len(delays_seconds)} attempts: {last_error}")
