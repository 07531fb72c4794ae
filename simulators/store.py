"""SQLite storage for the authorities: key-value pairs and append-only lists."""

import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

VERSION = 1
FILE_NAME = "authorities.sqlite3"

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS facts (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS entries (list TEXT, position INTEGER, value BLOB, UNIQUE (list, position));
PRAGMA user_version = {VERSION};
COMMIT;
"""


class StoreError(OSError):
    """The data directory cannot be used."""


class SimulatorStore:
    def __init__(self, directory: Path | None, seed: int | None = None) -> None:
        self._lock = threading.RLock()
        try:
            self._db = _open_database(directory)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the simulator's database in {directory}: {error}") from error
        if self.get("entropy", "seed") is None:
            self.put("entropy", "seed", secrets.token_hex(32) if seed is None else str(seed))

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block atomically, under the store lock. Transactions can be nested."""
        with self._lock:
            self._db.execute("SAVEPOINT step")
            try:
                yield
            except BaseException:
                self._db.execute("ROLLBACK TO step")
                raise
            finally:
                self._db.execute("RELEASE step")

    def get(self, kind: str, key: str) -> Any:
        values = self._fetch_values("SELECT value FROM facts WHERE kind = ? AND key = ?", kind, key)
        return values[0] if values else None

    def query_range(self, kind: str, first_key: str, last_key: str) -> list[Any]:
        query = "SELECT value FROM facts WHERE kind = ? AND key BETWEEN ? AND ? ORDER BY key"
        return self._fetch_values(query, kind, first_key, last_key)

    def put(self, kind: str, key: str, value: object) -> None:
        with self._lock:
            self._db.execute("REPLACE INTO facts VALUES (?, ?, ?)", (kind, key, msgspec.json.encode(value)))

    def append(self, list_name: str, value: object) -> None:
        query = "INSERT INTO entries SELECT ?, coalesce(max(position), 0) + 1, ? FROM entries WHERE list = ?"
        with self._lock:
            self._db.execute(query, (list_name, msgspec.json.encode(value), list_name))

    def list_entries(self, list_name: str, skip: int = 0) -> list[Any]:
        query = "SELECT value FROM entries WHERE list = ? AND position > ? ORDER BY position"
        return self._fetch_values(query, list_name, skip)

    def generate_bytes(self) -> bytes:
        """Return 32 pseudorandom bytes, determined by the seed and unique across restarts."""
        with self._lock:
            state = hashlib.sha256(self.get("entropy", "seed").encode()).hexdigest()
            self.put("entropy", "seed", state)
        return hashlib.sha256(b"output" + state.encode()).digest()

    def _fetch_values(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            return [msgspec.json.decode(value) for (value,) in self._db.execute(query, parameters)]


def read_value(directory: Path, kind: str, key: str) -> Any:
    """Return a stored value, or None. Takes no write lock, so the simulator may be running."""
    with closing(sqlite3.connect(directory / FILE_NAME)) as db:
        row = db.execute("SELECT value FROM facts WHERE kind = ? AND key = ?", (kind, key)).fetchone()
    return msgspec.json.decode(row[0]) if row else None


def _open_database(directory: Path | None) -> sqlite3.Connection:
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    # An empty name opens a temporary database that spills to disk, which bounds memory without `directory`.
    db = sqlite3.connect(
        directory / FILE_NAME if directory else "", isolation_level=None, check_same_thread=False
    )
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        db.close()
        raise StoreError(
            f"{directory} has simulator data of version {version}; the maximum supported version is {VERSION}"
        )
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;" + _SCHEMA)
    return db
