"""Checks and repairs the structure of a host's database, and reports damage to GET /health."""

import asyncio
import logging
import sqlite3
from contextlib import closing
from time import monotonic

from adapters.sqlite import integrity
from adapters.sqlite.database import Database
from domain.errors import CommandError

log = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 24 * 3600
MAX_STARTUP_CHECK_BYTES = 256 * 1024 * 1024
LARGE_FILE_DELAY_SECONDS = 3600
"""A larger file takes seconds to check, which would compete with the backlog after a restart."""
POLL_INTERVAL_SECONDS = 1


class SqliteMaintenance:
    def __init__(self, database: Database, schema: str) -> None:
        self._database, self._schema = database, schema

    async def list_damage(self) -> list[str]:
        return await asyncio.to_thread(integrity.check_file, self._database.path)

    async def get_known_damage(self) -> str:
        if error := self._database.page_error:
            return f"The database is damaged: {error}. Run `fiscalflow verify`."
        if corrupt_count := len(self._database.corrupt_ids):
            return f"Documents with a damaged stream: {corrupt_count}. Run `fiscalflow verify`."
        return ""

    async def repair_damage(self) -> int:
        if not (errors := await self.list_damage()):
            return 0
        try:
            await self._database.run_exclusively(
                lambda: integrity.repair_file(self._database.path, self._schema)
            )
        except sqlite3.DatabaseError as error:
            raise CommandError(
                f"{self._database.path} cannot be repaired: {error}."
                " Restore a backup: see docs/how-to/restore-a-host.md."
            ) from None
        return len(errors)

    async def export_records(self, *, overwrite: bool = False) -> None:
        """Do nothing: the records are in the same file as the streams, and in each backup of it."""


async def monitor_integrity(database: Database) -> None:
    """Keep `database.page_error` current: check the file daily, and after a repair by another process."""
    is_large = database.path.stat().st_size > MAX_STARTUP_CHECK_BYTES
    due_at, checked_version = monotonic() + is_large * LARGE_FILE_DELAY_SECONDS, None
    while True:
        try:
            with closing(integrity.open_connection(database.path)) as connection:
                (schema_version,) = connection.execute("PRAGMA schema_version").fetchone()
                if monotonic() >= due_at or (database.page_error and schema_version != checked_version):
                    due_at, checked_version = monotonic() + CHECK_INTERVAL_SECONDS, schema_version
                    database.page_error = next(iter(await _run_quick_check(connection)), "")
        except sqlite3.Error as error:
            due_at = monotonic() + LARGE_FILE_DELAY_SECONDS
            log.error("The integrity of %s could not be checked: %s", database.path, error)
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        while monotonic() < due_at and not database.page_error:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _run_quick_check(connection: sqlite3.Connection) -> list[str]:
    check = asyncio.create_task(asyncio.to_thread(integrity.list_integrity_errors, connection, "quick_check"))
    try:
        return await asyncio.shield(check)
    finally:
        while not check.done():  # The server is stopping, and the thread must end before `connection` closes.
            connection.interrupt()
            await asyncio.wait([check], timeout=0.01)
        check.exception()
