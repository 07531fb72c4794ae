"""Assigns projections to logical partitions, which hold at most 20 GB each.

A tenant's month of issue starts with one partition. When that is large, documents that arrive after a certain
hour go to the next. A document's hour of arrival never changes, and neither does an hour's assignment, so
instances cache the assignments and need no clock to agree on them.
"""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from adapters.azure.container import CosmosContainer
from domain.errors import ConcurrencyError
from handlers.ports import KeyValueStore

RECORD_KIND = "projection-partition"

SPLIT_ITEM_COUNT = 1_000_000
ASSIGNED_HOURS = 6
"""Hours are assigned this far ahead. At its limit of 10,000 RU/s, a partition cannot fill in that time."""


class MonthLayout(Struct, frozen=True):
    month: str
    """The tenant, environment and month of issue. It is also the name of the first partition."""
    split_hours: tuple[str, ...] = ()
    """The first hour of arrival of each later partition."""
    assigned_until: str = ""
    """The first hour that has no partition yet."""

    @property
    def partitions(self) -> list[str]:
        return [self.month, *(f"{self.month}:{hour}" for hour in self.split_hours)]

    def get_partition(self, hour: str) -> str:
        return self.partitions[bisect_right(self.split_hours, hour)]


class ProjectionPartitions:
    def __init__(self, records: KeyValueStore, container: CosmosContainer) -> None:
        self._records = records
        self._container = container
        self._layouts: dict[str, MonthLayout] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def list_layouts(self, prefix: str = "") -> list[MonthLayout]:
        """Return the layouts of the months that start with `prefix`, in ascending order."""
        return [_decode_layout(record) for record in await self._records.scan_records(RECORD_KIND, prefix)]

    async def find_partition(self, month: str, hour: str) -> str:
        """Return the partition that has the projection of a document, if it has one."""
        if not self._is_assigned(month, hour):
            record = await self._records.get_record(RECORD_KIND, month)
            self._layouts[month] = _decode_layout(record or month.encode())
        return self._layouts[month].get_partition(hour)

    async def assign_partition(self, month: str, hour: str) -> str:
        """Return the partition to write to. Listings include it from now on."""
        if not self._is_assigned(month, hour):
            async with self._locks[month]:
                while not self._is_assigned(month, hour):
                    with suppress(ConcurrencyError):  # Another instance has just extended the layout.
                        self._layouts[month] = await self._extend_layout(month, hour)
        return self._layouts[month].get_partition(hour)

    def _is_assigned(self, month: str, hour: str) -> bool:
        return month in self._layouts and hour < self._layouts[month].assigned_until

    async def _extend_layout(self, month: str, hour: str) -> MonthLayout:
        record, version = await self._records.get_versioned(RECORD_KIND, month)
        layout = _decode_layout(record or month.encode())
        if hour < layout.assigned_until:
            return layout
        split_hours, last_partition = layout.split_hours, layout.partitions[-1]
        if record and await self._container.count(last_partition, "") >= SPLIT_ITEM_COUNT:
            # Format 1 wrote without assigning hours, so its items may be later than `assigned_until`.
            split_hours += (max(layout.assigned_until, await self._read_end_hour(last_partition)),)
        layout = MonthLayout(month, split_hours, _add_hours(max((hour, *split_hours)), ASSIGNED_HOURS))
        await self._records.compare_and_swap(RECORD_KIND, month, version, msgspec.json.encode(layout))
        return layout

    async def _read_end_hour(self, partition: str) -> str:
        """Return the hour after the last arrival in `partition`."""
        items = await self._container.query(
            partition, "TOP 1 c.format, c.keys.hour", "AND IS_STRING(c.keys.hour) ORDER BY c.keys.hour DESC"
        )
        return _add_hours(items[0]["hour"], 1) if items else ""


def _decode_layout(record: bytes) -> MonthLayout:
    """Decode `record`. In format 1 it is the month alone."""
    if record.startswith(b"{"):
        return msgspec.json.decode(record, type=MonthLayout)
    return MonthLayout(record.decode())


def _add_hours(hour: str, hour_count: int) -> str:
    return (datetime.fromisoformat(hour) + timedelta(hours=hour_count)).isoformat(timespec="hours")
