"""Clears the damage that one worker has found in the store, once it is repaired."""

import asyncio
from contextlib import suppress

from adapters.sqlite.database import Database
from adapters.sqlite.maintenance import POLL_INTERVAL_SECONDS, monitor_integrity
from domain.errors import CorruptStreamError, ServiceUnavailableError
from handlers.ports import EventStore


async def watch_streams(database: Database, streams: EventStore) -> None:
    """Reload the damaged streams. After a repair, a client may read them only through another worker."""
    while True:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        with suppress(CorruptStreamError, ServiceUnavailableError):
            for id in list(database.corrupt_ids):
                await streams.load_commits(id)


async def watch_page_error(database: Database) -> None:
    """Check the file only while this worker knows of a damaged page. The main process checks it daily."""
    while True:
        while not database.page_error:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        async with asyncio.TaskGroup() as tasks:
            check_task = tasks.create_task(monitor_integrity(database))
            while database.page_error:
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            check_task.cancel()
