"""Opens the host's SQLite file, and has its chain and key-value stores."""

import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import msgspec

from adapters.compression.codec import compress_value, decompress_value
from adapters.sqlite.database import Database
from adapters.sqlite.intake import SqliteIntakeStore
from adapters.sqlite.maintenance import SqliteMaintenance
from adapters.sqlite.migration import upgrade_schema
from adapters.sqlite.projections import SqliteProjectionStore
from adapters.sqlite.streams import SqliteEventStore
from adapters.sqlite.transactions import SqliteTransactions
from domain.errors import ConcurrencyError
from handlers.ports import ChainEntry, RecordVersion, SignCallback, Store
from projections.document_kind import DocumentKinds

FORMAT_VERSION = 2
PAGE_BYTES = 2048
"""Against 4,096, a third fewer bytes are written, and a chain entry does not leave half its page empty."""
SCHEMA = files("adapters.sqlite").joinpath("schema.sql").read_text()

_entry_decoder = msgspec.json.Decoder(ChainEntry)


def open_database(path: Path) -> Database:
    _create_file(path)
    upgrade_schema(path, SCHEMA)
    return Database(path, SCHEMA, FORMAT_VERSION)


def _create_file(path: Path) -> None:
    """Create a missing file, as its first write fixes the page size."""
    if not path.exists():
        path.touch(mode=0o600)
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.executescript(f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL")


def create_sqlite_store(database: Database, kinds: DocumentKinds) -> Store:
    streams, projections = SqliteEventStore(database), SqliteProjectionStore(database)
    return Store(
        SqliteIntakeStore(database),
        streams,
        SqliteChainStore(database),
        projections,
        SqliteKeyValueStore(database),
        SqliteMaintenance(database, SCHEMA),
        kinds,
        SqliteTransactions(database, streams, projections),
    )


class SqliteChainStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get_floor(self, chain: str) -> int:
        return self._database.read("SELECT max(counter) FROM links WHERE chain = ?", (chain,))[0][0] or 0

    async def get_or_append(
        self, chain: str, floor: int, document: str, revision: int, sign: SignCallback
    ) -> ChainEntry:
        def append_entry(connection: sqlite3.Connection) -> ChainEntry:
            sql = "SELECT CAST(link AS BLOB) FROM links WHERE document = ? AND revision = ?"
            if existing_row := connection.execute(sql, (document, revision)).fetchone():
                return _decode_entry(existing_row[0])
            sql = "SELECT counter, hash FROM links WHERE chain = ? ORDER BY counter DESC LIMIT 1"
            counter, previous_hash = connection.execute(sql, (chain,)).fetchone() or (0, None)
            entry = sign(counter + 1, previous_hash)
            link = compress_value(msgspec.json.encode(entry))
            row = (chain, entry.counter, document, revision, entry.hash, link)
            connection.execute("INSERT INTO links VALUES (?, ?, ?, ?, ?, ?)", row)
            return entry

        return await self._database.write(append_entry)

    async def list_entries(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        sql = "SELECT CAST(link AS BLOB) FROM links WHERE chain = ? AND counter > ? ORDER BY counter LIMIT ?"
        return [_decode_entry(entry) for (entry,) in self._database.read(sql, (chain, after, limit))]


def _decode_entry(link: bytes) -> ChainEntry:
    return _entry_decoder.decode(decompress_value(link))


class SqliteKeyValueStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get_record(self, kind: str, key: str) -> bytes | None:
        rows = self._database.read("SELECT value FROM records WHERE kind = ? AND key = ?", (kind, key))
        return bytes(rows[0][0]) if rows else None

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        await self._database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (kind, key, value))

    async def get_versioned(self, kind: str, key: str) -> tuple[bytes | None, RecordVersion | None]:
        # The value serves as its own version, so the table needs no version column.
        value = await self.get_record(kind, key)
        return value, value

    async def compare_and_swap(
        self, kind: str, key: str, expected_version: RecordVersion | None, value: bytes
    ) -> None:
        if expected_version is None:
            sql = "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
            row_count = await self._database.execute(sql, (kind, key, value))
        else:
            sql = "UPDATE records SET value = ? WHERE kind = ? AND key = ? AND value = ?"
            row_count = await self._database.execute(sql, (value, kind, key, expected_version))
        if not row_count:
            raise ConcurrencyError(f"The {kind} record {key} does not have the expected version.")

    async def claim_record(self, kind: str, key: str, value: bytes) -> bytes:
        def insert_if_absent(connection: sqlite3.Connection) -> bytes:
            connection.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?)", (kind, key, value))
            rows = connection.execute("SELECT value FROM records WHERE kind = ? AND key = ?", (kind, key))
            return bytes(rows.fetchone()[0])

        return await self._database.write(insert_if_absent)

    async def scan_records(self, kind: str, prefix: str = "") -> list[bytes]:
        sql = "SELECT value FROM records WHERE kind = ? AND key >= ? AND key < ? ORDER BY key"
        return [value for (value,) in self._database.read(sql, (kind, prefix, prefix + "~"))]

    async def list_record_keys(self, kind: str) -> list[str]:
        sql = "SELECT key FROM records WHERE kind = ? ORDER BY key"
        return [key for (key,) in self._database.read(sql, (kind,))]

    async def delete_record(self, kind: str, key: str) -> None:
        await self._database.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
