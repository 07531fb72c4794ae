"""Read-modify-write of records, with optimistic concurrency control."""

from collections.abc import Awaitable, Callable

from handlers import conflicts
from handlers.ports import KeyValueStore

MAX_ATTEMPTS = 100
"""Each conflict means that another writer succeeded, so this many concurrent writers all succeed."""


async def update_record(
    records: KeyValueStore, kind: str, key: str, update: Callable[[bytes | None], bytes | None]
) -> None:
    """Store `update(current value)`. The argument is None for no record; a result of None writes nothing.

    `update` must be idempotent: if the response to a write is lost, it is called again with its own result.
    """

    async def try_update() -> None:
        current, version = await records.get_versioned(kind, key)
        if (value := update(current)) is not None and value != current:
            await records.compare_and_swap(kind, key, version, value)

    await retry_record_update(try_update)


async def retry_record_update[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Retry a record's update without delay. `operation` must read from the store, never from a cache."""
    return await conflicts.retry_on_conflict(operation, delays_seconds=[0] * MAX_ATTEMPTS)
