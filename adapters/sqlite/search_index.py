"""The full-text index of the projections.

Its row ID is a projection's `search_key`: the second of issue, then a sequence number. So matches are read
newest first, and a page costs the same for any number of them. Triggers queue the key of each changed
projection, and the queue is indexed in batches, because FTS5 writes a segment for every transaction.
"""

import asyncio
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from zlib import crc32

import msgspec

from adapters.compression.codec import decompress_value
from adapters.sqlite.database import Database
from domain.errors import ServiceUnavailableError
from projections.search_terms import expand_terms
from projections.summary import Listing

BATCH_SIZE = 128
MAX_RARE_MATCHES = 32
KEYS_PER_SECOND = 2**24

_UNINDEXED_KEYS_QUERY = (
    "SELECT search_key FROM projections WHERE search_key NOT NULL"
    " AND search_key NOT IN (SELECT id FROM search_docsize) AND search_key NOT IN search_queue"
)
_QUEUED_BATCH_QUERY = (
    "SELECT key, scope, CAST(summary AS BLOB), key IN (SELECT id FROM search_docsize)"
    " FROM search_queue LEFT JOIN projections ON search_key = key ORDER BY key LIMIT ?"
)


class _SearchableFields(msgspec.Struct):
    search_terms: str


_decode_fields = msgspec.json.Decoder(_SearchableFields).decode


class SearchIndex:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._write_count = 0

    async def record_write(self) -> None:
        """Index the queue after every `BATCH_SIZE` calls. If that fails, the keys stay queued."""
        self._write_count += 1
        if self._write_count % BATCH_SIZE == 0:
            with suppress(ServiceUnavailableError):
                await self._drain_queue()

    async def find_keys(
        self, scope: str, listing: Listing, where: str, values: Sequence[object]
    ) -> list[int]:
        """Return the search keys of a page, by descending position. `where` has the other filters."""
        if not listing.search_terms:
            return []
        await self._drain_queue()
        tokens = _build_tokens(scope, listing.search_terms)
        rare_token = next(filter(self._is_rare, reversed(tokens)), None) if len(tokens) > 1 else None
        # Seeking in a common term's entries takes four times as long at a million documents as checking
        # the few matches of a rare term.
        match = " ".join(f'"{token}"' for token in ([rare_token] if rare_token else tokens))
        sql = (
            f"SELECT search.rowid, position, scope = ? AND position >= ? AND position < ? {where},"
            f" {'CAST(summary AS BLOB)' if rare_token else 'NULL'}"
            " FROM search LEFT JOIN projections ON search_key = search.rowid"
            " WHERE search MATCH ? AND search.rowid >= ? AND search.rowid < ?"
            " ORDER BY search.rowid DESC LIMIT ?"
        )
        start, end = listing.bounds
        min_key, end_key = compute_first_key(start), _compute_end_key(listing)
        terms, matches = set(listing.search_terms), list[tuple[str, int]]()
        row_limit = min(listing.limit + 1, BATCH_SIZE)
        while True:
            rows = self._database.read(sql, (scope, start, end, *values, match, min_key, end_key, row_limit))
            matches += (
                (position, key)
                for key, position, is_match, body in rows
                if is_match and (not rare_token or terms.issubset(_read_terms(body)))
            )
            if len(rows) < row_limit:
                break
            end_key, row_limit = rows[-1][0], BATCH_SIZE
            if len(matches) >= listing.limit:
                # Keys within one second are not in the order of positions, so that second is read in full.
                min_key = compute_first_key(matches[listing.limit - 1][0])
                if end_key < min_key:
                    break
            await asyncio.sleep(0)
        return [key for _, key in sorted(matches, reverse=True)[: listing.limit]]

    async def count_unindexed(self, repair: bool) -> int:
        """Count the projections that are neither indexed nor queued, and index them if `repair`."""
        (unindexed_count,) = self._database.read(f"SELECT count(*) FROM ({_UNINDEXED_KEYS_QUERY})")[0]
        if repair:
            if unindexed_count:
                await self._database.execute(f"INSERT INTO search_queue {_UNINDEXED_KEYS_QUERY}")
            await self._drain_queue()
        return int(unindexed_count)

    def _is_rare(self, token: str) -> bool:
        sql = "SELECT 1 FROM search WHERE search MATCH ? LIMIT 1 OFFSET ?"
        return not self._database.read(sql, (f'"{token}"', MAX_RARE_MATCHES))

    async def _drain_queue(self) -> None:
        while rows := self._database.read(_QUEUED_BATCH_QUERY, (BATCH_SIZE,)):
            # Decompressing and tokenizing need no write lock.
            prepared_text = {(scope, body): _build_text(scope, body) for _, scope, body, _ in rows if body}
            if await self._database.write(partial(_index_batch, prepared_text)) < BATCH_SIZE:
                return


def compute_first_key(position: str) -> int:
    """Return the lowest search key of the second at which `position` starts."""
    issued_at = datetime.fromisoformat(position[:19])
    minutes = (issued_at.toordinal() * 24 + issued_at.hour) * 60 + issued_at.minute
    return (minutes * 60 + issued_at.second) * KEYS_PER_SECOND


def _compute_end_key(listing: Listing) -> int:
    end_key = compute_first_key(f"{listing.date_to or date.max}T23:59:59")
    with suppress(ValueError):  # Without a valid time in `before`, the comparison of positions applies it.
        end_key = min(end_key, compute_first_key(listing.before or ""))
    return end_key + KEYS_PER_SECOND


def _index_batch(prepared_text: Mapping[tuple[str, bytes], str], connection: sqlite3.Connection) -> int:
    """Index up to `BATCH_SIZE` queued keys, and return their number.

    `prepared_text` has results of `_build_text` by its arguments. It lacks rows that have changed since.
    """
    rows = connection.execute(_QUEUED_BATCH_QUERY, (BATCH_SIZE,)).fetchall()
    entries = [
        (key, prepared_text.get((scope, body)) or _build_text(scope, body))
        for key, scope, body, _ in rows
        if body
    ]
    indexed_keys = [(key,) for key, _, _, is_indexed in rows if is_indexed]
    connection.executemany("DELETE FROM search WHERE rowid = ?", indexed_keys)
    connection.executemany("INSERT INTO search (rowid, tokens) VALUES (?, ?)", entries)
    if rows:
        connection.execute("DELETE FROM search_queue WHERE key <= ?", (rows[-1][0],))
    return len(rows)


def _build_text(scope: str, body: bytes) -> str:
    return " ".join(_build_tokens(scope, _read_terms(body)))


def _read_terms(body: bytes) -> list[str]:
    try:
        return expand_terms(_decode_fields(decompress_value(body)).search_terms)
    except ValueError, TypeError:
        return []  # The rebuild of a corrupt projection queues its key again.


def _build_tokens(scope: str, terms: Sequence[str]) -> list[str]:
    """Prefix `terms` with a hash of `scope`, so that a search does not read other tenants' entries."""
    prefix = f"{crc32(scope.encode()):08x}"
    return [prefix + term for term in terms]
