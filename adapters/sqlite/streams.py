"""Event streams in SQLite."""

from contextlib import suppress
from zlib import crc32

from adapters.compression.commits import compress_commit, decompress_commit, find_base_commit, has_legal_copy
from adapters.sqlite.database import Database
from domain.errors import ConcurrencyError, CorruptStreamError
from domain.workflow.events import Commit, decode_commit, encode_commit

INSERT_COMMIT_SQL = "INSERT INTO commits VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_STREAM_QUERY = (
    "SELECT version, checksum, CAST(events AS BLOB) FROM commits WHERE document = ? ORDER BY version"
)


class SqliteEventStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def load_commits(self, id: str) -> list[Commit]:
        return [decode_commit(events) for events in self._read_stream(id)]

    async def append_commit(self, id: str, version: int, commit: Commit) -> None:
        if not await self._database.execute(INSERT_COMMIT_SQL, self.build_row(id, version, commit)):
            raise ConcurrencyError(f"Version {version} of document {id} already exists.")

    def build_row(self, id: str, version: int, commit: Commit) -> tuple[object, ...]:
        """Return the parameters of INSERT_COMMIT_SQL. It compresses, so call it outside the write lock."""
        base = None
        if has_legal_copy(commit):
            # The authority's response must be stored even if an earlier commit has just been damaged.
            with suppress(ValueError):
                base = find_base_commit(self._read_stream(id)[: version - 1])
        stored = compress_commit(encode_commit(commit), base)
        return id, version, crc32(stored), stored

    async def list_ids(self, after: str, limit: int) -> list[str]:
        sql = "SELECT DISTINCT document FROM commits WHERE document > ? ORDER BY document LIMIT ?"
        return [id for (id,) in self._database.read(sql, (after, limit))]

    async def find_corrupt_versions(self, id: str) -> list[int]:
        intact_by_version = {
            version: checksum == crc32(stored)
            for version, checksum, stored in self._database.read(_STREAM_QUERY, (id,))
        }
        return [
            version
            for version in range(1, max(intact_by_version, default=0) + 1)
            if not intact_by_version.get(version)
        ]

    def _read_stream(self, id: str) -> list[bytes]:
        """Return the JSON of each commit."""
        stream: list[bytes] = []
        for version, checksum, stored in self._database.read(_STREAM_QUERY, (id,)):
            if version != len(stream) + 1 or checksum != crc32(stored):
                self._database.corrupt_ids.add(id)
                raise CorruptStreamError(id, len(stream) + 1)
            stream.append(decompress_commit(stored, stream))
        self._database.corrupt_ids.discard(id)
        return stream
