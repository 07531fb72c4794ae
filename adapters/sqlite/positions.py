"""The identity of a host's database and the positions of its append-only tables, for its checkpoint."""

import time

from adapters.checkpoint_file import Position
from adapters.sqlite.database import Database

_FINGERPRINT_BY_TABLE = {"intake": "Id", "commits": "document || ':' || checksum", "links": "hash"}
"""Rows are only appended to these tables, so the last rowid is a counter that costs a write nothing."""

_STARTS = "starts"
_ACCEPTED_AT = "accepted-at"
_RECORD_SQL = "SELECT CAST(value AS TEXT) FROM records WHERE kind = 'store' AND key = ?"


class DatabasePositions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_store_id(self) -> str:
        """Return the random ID. A database of format 1 has none, and gets the same ID in each upgrade."""
        return self._read_record("id") or "format-1"

    def is_sandbox(self) -> bool:
        return self._read_record("sandbox") is not None

    def get_table_positions(self) -> dict[str, Position]:
        return {
            table: Position(*row)
            for table, fingerprint in _FINGERPRINT_BY_TABLE.items()
            for row in self._database.read(
                f"SELECT rowid, quote({fingerprint}) FROM {table} ORDER BY rowid DESC LIMIT 1"
            )
        }

    def get_running_positions(self) -> dict[str, Position]:
        """Add the number of starts, which detects a copy even if the server dies before the next write."""
        return self.get_table_positions() | {_STARTS: Position(self._get_start_count())}

    def get_fingerprint(self, name: str, counter: int) -> str | None:
        if name == _STARTS:
            return "" if self._get_start_count() >= counter else None
        sql = f"SELECT quote({_FINGERPRINT_BY_TABLE[name]}) FROM {name} WHERE rowid = ?"
        return next((fingerprint for (fingerprint,) in self._database.read(sql, (counter,))), None)

    async def record_start(self) -> None:
        await self._write_record(_STARTS, self._get_start_count() + 1)

    async def record_acceptance(self) -> None:
        """Store the time at which `restored` finished, on the clock that gives files their times."""
        await self._write_record(_ACCEPTED_AT, time.time())

    def is_accepted_after(self, timestamp: float) -> bool:
        return timestamp < float(self._read_record(_ACCEPTED_AT) or "-inf") <= time.time()

    async def _write_record(self, key: str, value: float) -> None:
        sql = "INSERT OR REPLACE INTO records VALUES ('store', ?, ?)"
        await self._database.execute(sql, (key, str(value).encode()))

    def _get_start_count(self) -> int:
        return int(self._read_record(_STARTS) or 0)

    def _read_record(self, key: str) -> str | None:
        return next((value for (value,) in self._database.read(_RECORD_SQL, (key,))), None)
