"""Projections in SQLite. Triggers maintain the counter tables, so counting takes constant time."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from itertools import batched, pairwise
from operator import methodcaller

import msgspec
from msgspec.structs import astuple

from adapters.compression.codec import compress_value, decompress_value
from adapters.sqlite.database import Database
from adapters.sqlite.search_index import KEYS_PER_SECOND, SearchIndex, compute_first_key
from handlers.ports import StoredProjection
from projections.processing_state import IndexKeys
from projections.summary import PROJECTION_FORMAT, KeyRange, Listing, Scope, Summary

ROWS_PER_SLICE = 100
"""Reads run on the event loop, so a long one yields to other requests after this many rows."""

_KEY_COLUMNS = IndexKeys.__struct_encode_fields__
_COLUMNS = ("id", "scope", "version", "status", "number", "position", "format", *_KEY_COLUMNS, "summary")
_BODY = "CAST(summary AS BLOB)"
"""A frame that was edited or damaged into TEXT is invalid UTF-8, which would fail the whole query."""
_NEXT_SEARCH_KEY_SQL = (
    "SELECT coalesce((SELECT search_key + 1 FROM projections"
    f" WHERE search_key >= ?1 AND search_key < ?1 + {KEYS_PER_SECOND} ORDER BY search_key DESC LIMIT 1), ?1)"
)
UPSERT_SQL = (
    f"INSERT INTO projections (search_key, {', '.join(_COLUMNS)})"
    f" VALUES (({_NEXT_SEARCH_KEY_SQL}), {', '.join('?' * len(_COLUMNS))})"
    f" ON CONFLICT (id) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _COLUMNS[1:])},"
    f" search_key = iif(search_key / {KEYS_PER_SECOND} = ?1 / {KEYS_PER_SECOND},"
    " search_key, excluded.search_key)"
    " WHERE excluded.version >= version"
)
_DELETE_SQL = "DELETE FROM projections WHERE id = ?"
_ROWID_DIGITS = 16
_RESULT_CATEGORIES = ("accepted", "recovered", "pending", "failed")

# Each query reads one snapshot, and returns the deltas that would correct its counter table.
_DRIFT_QUERIES = {
    "tallies": "SELECT scope, tally, sum(n) FROM (SELECT scope, tally, 1 AS n FROM projections"
    " UNION ALL SELECT scope, tally, -documents FROM tallies) GROUP BY 1, 2 HAVING sum(n)",
    "hours": f"SELECT scope, hour, {', '.join(f'sum({name})' for name in _RESULT_CATEGORIES)}"
    f" FROM (SELECT scope, hour, {', '.join(f'fared = {name!r} AS {name}' for name in _RESULT_CATEGORIES)}"
    " FROM projections UNION ALL SELECT scope, hour, "
    f"{', '.join(f'-{name}' for name in _RESULT_CATEGORIES)} FROM hours)"
    f" GROUP BY 1, 2 HAVING {' OR '.join(f'sum({name})' for name in _RESULT_CATEGORIES)}",
}
# Intake rows are never deleted, so neither term needs a scan. Only an open row may lack a projection.
_UNPROJECTED_COUNT_SQL = (
    "(SELECT coalesce(max(rowid), 0) FROM intake) - (SELECT total(documents) FROM tallies)"
)
_COMPLETENESS_QUERY = (
    f"SELECT {_UNPROJECTED_COUNT_SQL} <= count(*) FROM (SELECT 1 FROM intake"
    " WHERE Status IN ('Unprocessed', 'InProgress') AND Id NOT IN (SELECT id FROM projections)"
    f" LIMIT {_UNPROJECTED_COUNT_SQL})"
)
# EXCEPT merges the two indexes of IDs, so only the rows without a projection are read.
_UNPROJECTED_ROW_QUERY = (
    "SELECT 1 FROM (SELECT Id FROM intake EXCEPT SELECT id FROM projections ORDER BY 1 LIMIT -1)"
    " CROSS JOIN intake USING (Id) WHERE Status IN ('Pass', 'Fail') LIMIT 1"
)
_COUNTER_COLUMNS = {"tallies": ("documents",), "hours": _RESULT_CATEGORIES}

_encode = msgspec.json.encode
_decode_summary = msgspec.json.Decoder(Summary).decode


class SqliteProjectionStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._search_index = SearchIndex(database)
        self._has_seen_corruption = False

    async def get_summary(self, summary: Summary) -> Summary | None:
        rows = self._database.read(f"SELECT {_BODY} FROM projections WHERE id = ?", (summary.id,))
        return _decode_if_valid(rows[0][0]) if rows else None

    async def put_summary(self, summary: Summary, likely_stored: bool = False) -> None:
        await self._database.execute(UPSERT_SQL, self.build_row(summary))
        await self.record_write()

    def build_row(self, summary: Summary) -> tuple[object, ...]:
        """Return the parameters of UPSERT_SQL. It compresses, so call it outside the write lock."""
        first_key = compute_first_key(summary.position) if summary.search_terms else None
        return first_key, *_build_column_values(summary), compress_value(_encode(summary))

    async def record_write(self) -> None:
        """Call it after each committed UPSERT_SQL, so that the search queue stays short."""
        await self._search_index.record_write()

    async def list_page(self, listing: Listing) -> list[Summary]:
        filter_values = {
            "number": listing.number,
            "state": listing.state,
            "place": listing.location,
            "status": listing.status,
        }
        filters = {column: value for column, value in filter_values.items() if value is not None}
        where = "".join(f"AND {column} = ? " for column in filters)
        if listing.state not in (None, "accepted"):
            where += "AND state != 'accepted'"
        if listing.search_terms is not None:
            return await self._search_page(listing, where, list(filters.values()))
        # Without statistics the planner may prefer the index that sorts to the one that selects.
        selective = (column for column, value in filters.items() if (column, value) != ("state", "accepted"))
        index = f"by_{next(selective, 'position')}"
        summaries: list[Summary] = []
        start, end = listing.bounds
        while remaining_count := min(listing.limit - len(summaries), ROWS_PER_SLICE):
            rows = self._database.read(
                f"SELECT {_BODY}, position FROM projections INDEXED BY {index} WHERE scope = ?"
                f" AND position >= ? AND position < ? {where} ORDER BY position DESC LIMIT ?",
                (_format_scope(listing), start, end, *filters.values(), remaining_count),
            )
            summaries += self._decode_rows(rows)
            if len(rows) < remaining_count or len(summaries) == listing.limit:
                break
            end = rows[-1][1]
            await asyncio.sleep(0)
        return summaries

    async def query_range(self, scope: Scope, key_range: KeyRange) -> list[Summary]:
        key = key_range.key
        rows = self._database.read(
            f"SELECT {_BODY} FROM projections INDEXED BY by_{key}"
            f" WHERE scope = ? AND {key} >= ? AND {key} < ? ORDER BY {key} LIMIT ?",
            (_format_scope(scope), key_range.low, key_range.high, key_range.limit),
        )
        summaries = self._decode_rows(rows[:ROWS_PER_SLICE])
        for batch in batched(rows[ROWS_PER_SLICE:], ROWS_PER_SLICE, strict=False):
            await asyncio.sleep(0)
            summaries += self._decode_rows(batch)
        return summaries

    async def list_outdated_ids(self, scope: Scope, limit: int) -> list[str]:
        sql = (
            f"SELECT id FROM projections INDEXED BY outdated WHERE scope = ? AND format < {PROJECTION_FORMAT}"
            " ORDER BY position DESC LIMIT ?"
        )
        return [id for (id,) in self._database.read(sql, (_format_scope(scope), limit))]

    async def count_by_state(self, scope: Scope) -> Counter[str]:
        sql = "SELECT tally, documents FROM tallies WHERE scope = ? AND documents > 0"
        return Counter(dict(self._database.read(sql, (_format_scope(scope),))))

    async def count_arrivals(self, scope: Scope, hours: Sequence[str]) -> list[Counter[str]]:
        sums = ", ".join(f"coalesce(sum({name}), 0)" for name in _RESULT_CATEGORIES)
        sql = f"SELECT {sums} FROM hours WHERE scope = ? AND hour >= ? AND hour < ?"
        spans = (self._database.read(sql, (_format_scope(scope), *span))[0] for span in pairwise(hours))
        return [+Counter(dict(zip(_RESULT_CATEGORIES, counts, strict=True))) for counts in spans]

    async def scan_projections(self, after: str, limit: int) -> list[StoredProjection]:
        """A key is the rowid, then the ID. In that order, a scan of the store reads the file sequentially."""
        sql = (
            f"SELECT printf('%0{_ROWID_DIGITS}x', rowid) || id AS key, {', '.join(_COLUMNS[:-1])}, {_BODY}"
            " FROM projections WHERE rowid >= ? AND key > ? ORDER BY rowid LIMIT ?"
        )
        first_rowid, stored = int(after[:_ROWID_DIGITS] or "0", 16), []
        for key, *columns, body in self._database.read(sql, (first_rowid, after, limit)):
            summary = _decode_if_valid(body)
            is_intact = summary is not None and _build_column_values(summary) == tuple(columns)
            stored.append(StoredProjection(key, columns[0], summary if is_intact else None))
        return stored

    async def delete_by_key(self, key: str) -> None:
        await self._database.execute(_DELETE_SQL, (key[_ROWID_DIGITS:],))

    async def delete_summary(self, summary: Summary) -> None:
        await self._database.execute(_DELETE_SQL, (summary.id,))

    async def is_complete(self) -> bool:
        return not self._has_seen_corruption and bool(self._database.read(_COMPLETENESS_QUERY)[0][0])

    async def has_every_projection(self) -> bool:
        return not self._database.read(_UNPROJECTED_ROW_QUERY)

    async def check_counters(self, repair: bool) -> int:
        mismatch_count = await self._search_index.count_unindexed(repair)
        for table, sql in _DRIFT_QUERIES.items():
            drifts, counts = self._database.read(sql), _COUNTER_COLUMNS[table]
            mismatch_count += len(drifts)
            upsert_sql = (
                f"INSERT INTO {table} VALUES (?, ?{', ?' * len(counts)}) ON CONFLICT DO UPDATE"
                f" SET {', '.join(f'{name} = {name} + excluded.{name}' for name in counts)}"
            )
            if repair and drifts:
                await self._database.write(methodcaller("executemany", upsert_sql, drifts))
        return mismatch_count

    async def _search_page(self, listing: Listing, where: str, values: Sequence[object]) -> list[Summary]:
        scope, summaries = _format_scope(listing), list[Summary]()
        keys = await self._search_index.find_keys(scope, listing, where, values)
        for batch in batched(keys, ROWS_PER_SLICE, strict=False):
            # A key may be reused after a deletion, so `scope` is checked again.
            sql = (
                f"SELECT {_BODY} FROM projections INDEXED BY by_search_key"
                f" WHERE search_key IN ({', '.join('?' * len(batch))}) AND scope = ? ORDER BY position DESC"
            )
            summaries += self._decode_rows(self._database.read(sql, (*batch, scope)))
            await asyncio.sleep(0)
        return summaries

    def _decode_rows(self, rows: Sequence[Sequence[bytes]]) -> list[Summary]:
        """Decode `rows`, and skip corrupt ones: like missing projections, they are rebuilt."""
        summaries = [summary for row in rows if (summary := _decode_if_valid(row[0]))]
        self._has_seen_corruption |= len(summaries) < len(rows)
        return summaries


def _decode_if_valid(body: bytes) -> Summary | None:
    try:
        return _decode_summary(decompress_value(body))
    except ValueError, TypeError:
        return None


def _build_column_values(summary: Summary) -> tuple[object, ...]:
    listing_values = (summary.version, summary.status, summary.number, summary.position, summary.format)
    return (summary.id, _format_scope(summary), *listing_values, *astuple(summary.keys))


def _format_scope(source: Summary | Listing | Scope) -> str:
    return f"{source.tenant}:{source.environment}:{source.kind}"
