"""Projections in Cosmos DB, partitioned by tenant, environment and month of issue."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import itemgetter

import msgspec

from adapters.azure.calls import EntityNotFoundError
from adapters.azure.container import CosmosContainer, Item
from adapters.azure.projection_partitions import ProjectionPartitions
from adapters.compression.codec import DENSE_LEVEL, compress_value, decompress_value
from domain.errors import ConcurrencyError, ServiceUnavailableError
from handlers.ports import KeyValueStore, StoredProjection
from projections.search_terms import expand_terms
from projections.summary import PROJECTION_FORMAT, KeyRange, Listing, Scope, Summary

# With these fields, an update has nine operations; one patch allows ten.
_INDEXED_FIELDS = ("kind", "status", "number", "position", "keys")

_decode_summary = msgspec.json.Decoder(Summary).decode

PROJECTION_DELAY_SECONDS = 1
"""The usual limit on the time between a document's first commit and its projection."""
_RECENT_SECONDS = 5
"""More than the difference between this clock and that of Cosmos DB."""


class CosmosProjectionStore:
    def __init__(self, container: CosmosContainer, records: KeyValueStore, streams: CosmosContainer) -> None:
        self._container = container
        self._streams = streams
        self._partitions = ProjectionPartitions(records, container)
        self._has_seen_corruption = False

    async def get_summary(self, summary: Summary) -> Summary | None:
        item = await self._container.get(await self._find_partition(summary), summary.id)
        return await self._decode_item(item) if item else None

    async def put_summary(self, summary: Summary, likely_stored: bool = False) -> None:
        async def build_item(day: str, body: bytes) -> Item:
            partition = await self._partitions.assign_partition(
                _format_month(summary, day), summary.keys.hour
            )
            return await self._container.build_item(partition, summary.id, body)

        # A tombstone in each former partition stops a delayed writer from restoring the old record.
        # Tombstones come first: once the new record is stored, a read detects nothing to repair.
        for month in summary.former_months:
            tombstone = await build_item(month, b"") | dict.fromkeys(_INDEXED_FIELDS)
            await self._upsert_item(tombstone, summary.version, likely_stored=True)
        body = compress_value(msgspec.json.encode(summary), level=DENSE_LEVEL)
        item = await build_item(summary.position, body)
        await self._upsert_item(item | _build_indexed_fields(summary), summary.version, likely_stored)

    async def list_page(self, listing: Listing) -> list[Summary]:
        if listing.search_terms == ():
            return []
        start, end = listing.bounds
        # The first filter after `kind` selects the composite index, so the most selective comes first.
        filter_values = {"kind": listing.kind, "number": listing.number, "state": listing.state}
        filter_values |= {"place": listing.location, "status": listing.status}
        filters = {name: value for name, value in filter_values.items() if value is not None}
        where = "".join(f"AND {_get_field_path(name)} = @{name} " for name in filters)
        order = _format_order(*list(filters)[:2], "position", direction="DESC")
        terms = {f"term{index}": term for index, term in enumerate(listing.search_terms or ())}
        where += "".join(f"AND ARRAY_CONTAINS(c.keys.terms, @{name}) " for name in terms)
        clauses = f"{where}AND c.position >= @start AND c.position < @end {order}"
        summaries: list[Summary] = []
        for layout in reversed(await self._partitions.list_layouts(_format_month(listing, ""))):
            while _format_month(listing, start) <= layout.month <= _format_month(listing, end):
                remaining_count = listing.limit - len(summaries)
                values = {"start": start, "end": end} | filters | terms
                items = await self._query_partitions(
                    layout.partitions, f"TOP {remaining_count} *", clauses, values
                )
                items = sorted(items, key=itemgetter("position"), reverse=True)[:remaining_count]
                summaries += await self._decode_items(items)
                if len(summaries) == listing.limit:
                    return summaries
                if len(items) < remaining_count:
                    break
                end = items[-1]["position"]
        return summaries

    async def query_range(self, scope: Scope, key_range: KeyRange) -> list[Summary]:
        key, low, high, limit = key_range.key, key_range.low, key_range.high, key_range.limit
        path = _get_field_path(key)
        clauses = f"AND c.kind = @kind AND {path} >= @low AND {path} < @high {_format_order('kind', key)}"
        values = {"kind": scope.kind, "low": low, "high": high}
        # A position starts with the day of issue, and a backdated key with an earlier day.
        first_day = low if key in ("position", "backdated") else ""
        partitions = await self._list_partitions(scope, first_day, high if key == "position" else "~")
        items = await self._query_partitions(partitions, f"TOP {limit} *", clauses, values)
        return await self._decode_items(sorted(items, key=lambda item: (item | item["keys"])[key])[:limit])

    async def list_outdated_ids(self, scope: Scope, limit: int) -> list[str]:
        select, clauses = f"TOP {limit} c.format, c.id", "AND c.kind = @kind AND c.format < @format"
        values = {"kind": scope.kind, "format": PROJECTION_FORMAT}
        items = await self._query_partitions(await self._list_partitions(scope), select, clauses, values)
        return [item["id"] for item in items[-limit:]]

    async def count_by_state(self, scope: Scope) -> Counter[str]:
        async def count_partition(partition: str) -> Counter[str]:
            """Count by a skip scan over the counter keys in the index, reading no document."""
            counts, counter_key = Counter[str](), ""
            next_key_clause = f"AND c.kind = @kind AND c.keys.tally > @tally {_format_order('kind', 'tally')}"
            same_key_clause = "AND c.kind = @kind AND c.keys.tally = @tally"
            while top_items := await self._container.query(
                partition, "TOP 1 c.format, c.keys.tally", next_key_clause, kind=scope.kind, tally=counter_key
            ):
                counter_key = top_items[0]["tally"]
                counts[counter_key] = await self._container.count(
                    partition, same_key_clause, kind=scope.kind, tally=counter_key
                )
            return counts

        return sum(await asyncio.gather(*map(count_partition, await self._list_partitions(scope))), Counter())

    async def count_arrivals(self, scope: Scope, hours: Sequence[str]) -> list[Counter[str]]:
        span_clause = "AND c.kind = @kind AND c.keys.hour >= @start AND c.keys.hour < @end"

        async def count_span(partition: str, start: str, end: str) -> Counter[str]:
            """Count the `accepted` majority in the index, and fetch only the other items."""
            values = {"kind": scope.kind, "start": start, "end": end}
            accepted_count = await self._container.count(
                partition, f"{span_clause} AND c.keys.fared = 'accepted'", **values
            )
            other_items = await self._container.query(
                partition, "c.format, c.keys.fared", f"{span_clause} AND c.keys.fared != 'accepted'", **values
            )
            return Counter(accepted=accepted_count) + Counter(item["fared"] for item in other_items)

        spans = [Counter[str]() for _ in pairwise(hours)]
        for partition in await self._list_partitions(scope):
            if await self._container.count(
                partition, span_clause, kind=scope.kind, start=hours[0], end=hours[-1]
            ):
                partition_counts = await asyncio.gather(
                    *(count_span(partition, *span) for span in pairwise(hours))
                )
                spans = [total + increment for total, increment in zip(spans, partition_counts, strict=True)]
        return spans

    async def scan_projections(self, after: str, limit: int) -> list[StoredProjection]:
        last_partition, _, last_id = after.partition("/")
        clauses = "AND IS_STRING(c.kind) AND c.id > @after ORDER BY c.pk, c.id"
        layouts = await self._partitions.list_layouts()
        for partition in sorted(partition for layout in layouts for partition in layout.partitions):
            if partition >= last_partition and (
                items := await self._container.query(
                    partition, f"TOP {limit} *", clauses, after=last_id if partition == last_partition else ""
                )
            ):
                return [
                    StoredProjection(
                        f"{partition}/{item['id']}", item["id"], await self._decode_if_intact(item)
                    )
                    for item in items
                ]
        return []

    async def delete_by_key(self, key: str) -> None:
        await self._container.delete(*key.split("/", 1))

    async def delete_summary(self, summary: Summary) -> None:
        await self._container.delete(await self._find_partition(summary), summary.id)

    async def is_complete(self) -> bool:
        """Compare the numbers of streams and projections, as Table Storage cannot count intake rows.

        A document that arrives between the counts must not make up for a missing projection, so the items
        that were written in the last seconds are listed by ID.
        """
        since = int(time.time()) - _RECENT_SECONDS
        is_old, is_recent = f"c._ts < {since}", f"c._ts >= {since}"
        query_streams, query_projections = (
            self._streams.query_all_partitions,
            self._container.query_all_partitions,
        )
        counted_ids = set(await query_streams("c.pk", f"c.id = '1' AND {is_recent}"))
        stream_count = len(counted_ids) + sum(await query_streams("COUNT(1)", f"c.id = '1' AND {is_old}"))
        for delay_seconds in (0, PROJECTION_DELAY_SECONDS):
            await asyncio.sleep(delay_seconds)
            # A tombstone has no kind. In this order, a concurrently updated projection never counts twice.
            recent_ids = set(await query_projections("c.id", f"c.kind > '' AND {is_recent}"))
            old_count = sum(await query_projections("COUNT(1)", f"c.kind > '' AND {is_old}"))
            later_ids = set(await query_streams("c.pk", f"c.id = '1' AND {is_recent}")) - counted_ids
            if old_count + len(recent_ids - later_ids) >= stream_count:
                return not self._has_seen_corruption
        return False

    async def has_every_projection(self) -> bool:
        """Return False: the rows are in another service, so only a scan can compare them."""
        return False

    async def check_counters(self, repair: bool) -> int:
        """Return 0: counts are computed from the index on each query, so none can drift."""
        return 0

    async def _find_partition(self, summary: Summary) -> str:
        return await self._partitions.find_partition(
            _format_month(summary, summary.position), summary.keys.hour
        )

    async def _list_partitions(self, scope: Scope, first_day: str = "", last_day: str = "~") -> list[str]:
        return [
            partition
            for layout in await self._partitions.list_layouts(_format_month(scope, ""))
            if _format_month(scope, first_day) <= layout.month <= _format_month(scope, last_day)
            for partition in layout.partitions
        ]

    async def _query_partitions(
        self, partitions: list[str], select: str, clauses: str, values: Mapping[str, object]
    ) -> list[Item]:
        pages = await asyncio.gather(
            *(self._container.query(partition, select, clauses, **values) for partition in partitions)
        )
        return [item for page in pages for item in page]

    async def _decode_if_intact(self, item: Item) -> Summary | None:
        if (summary := await self._decode_item(item)) is None:
            return None
        identity = {
            "id": summary.id,
            "pk": await self._find_partition(summary),
            "version": summary.version,
        }
        return summary if item | identity | _build_indexed_fields(summary) == item else None

    async def _upsert_item(self, item: Item, version: int, likely_stored: bool) -> None:
        """Upsert `item` without reading: one call if `likely_stored` is correct, otherwise two."""
        item |= {"version": version}
        if likely_stored and await self._try_update(item):
            return
        try:
            await self._container.create(item)
        except ConcurrencyError:
            if not await self._try_update(item):
                raise ServiceUnavailableError(
                    f"The projection of {item['id']} was deleted concurrently."
                ) from None

    async def _try_update(self, item: Item) -> bool:
        """Update `item` unless a later version is stored. Return False if it does not exist."""
        try:
            await self._container.update(item, f"c.version <= {item['version']}")
        except EntityNotFoundError:
            return False
        except ConcurrencyError:
            pass  # A later version is stored.
        return True

    async def _decode_items(self, items: list[Item]) -> list[Summary]:
        summaries = [summary for item in items if (summary := await self._decode_item(item))]
        self._has_seen_corruption |= len(summaries) < len(items)
        return summaries

    async def _decode_item(self, item: Item) -> Summary | None:
        try:
            return _decode_summary(decompress_value(await self._container.read_body(item)))
        except ValueError:
            return None  # A corrupt projection is rebuilt, like a missing one.


def _build_indexed_fields(summary: Summary) -> Item:
    keys = {name: key for name, key in msgspec.to_builtins(summary.keys).items() if key is not None}
    if summary.search_terms:
        keys["terms"] = expand_terms(summary.search_terms)
    return {name: getattr(summary, name) for name in ("format", *_INDEXED_FIELDS[:-1])} | {"keys": keys}


def _format_order(*names: str, direction: str = "ASC") -> str:
    """Return the ORDER BY clause for one of `layout.PROJECTION_ORDERS`."""
    return "ORDER BY " + ", ".join(f"{path} {direction}" for path in ("c.pk", *map(_get_field_path, names)))


def _get_field_path(name: str) -> str:
    return f"c.{name}" if name in _INDEXED_FIELDS else f"c.keys.{name}"


def _format_month(source: Summary | Listing | Scope, day: str) -> str:
    return f"{source.tenant}:{source.environment}:{day[:7]}"
