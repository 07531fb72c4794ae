"""The bodies of chain segments.

A unit's entries repeat its certificate and seller, which are half of a compressed entry. So an instance
compresses a segment against the first entry of an earlier segment that it wrote, whose ID is the item's
`base`. A base is in the same partition, and has no base itself.
"""

import asyncio
from dataclasses import dataclass

from adapters.azure.container import STALE_READ_DELAYS_SECONDS, CosmosContainer, Item
from adapters.compression.codec import DENSE_LEVEL, compress_value, decompress_value
from domain.errors import ServiceUnavailableError

MAX_SEGMENTS_PER_BASE = 100
"""Limits the segments that one damaged item makes unreadable, including those written after the damage."""
MAX_BASE_BYTES = 64 * 1024


class MissingBaseError(ServiceUnavailableError, ValueError):
    """A replica lags, or the item has been deleted."""


@dataclass(slots=True)
class _Base:
    partition: str
    id: str
    first_line: bytes
    use_count: int = 0


class SegmentWriter:
    """Writes the segments of one chain, one at a time."""

    def __init__(self, container: CosmosContainer) -> None:
        self._container = container
        self._base: _Base | None = None

    async def create_segment(self, partition: str, header: Item, body: bytes, max_inline_bytes: int) -> None:
        """Store `body`, which is JSON lines, with `header`. Raise ConcurrencyError if its `id` exists."""
        base = self._base
        if base and (base.partition != partition or base.use_count == MAX_SEGMENTS_PER_BASE):
            base = None
        stored = compress_value(body, base.first_line if base else None, DENSE_LEVEL)
        item = await self._container.build_item(partition, header["id"], stored, max_inline_bytes)
        await self._container.create(item | header | ({"base": base.id} if base else {}))
        if base:
            base.use_count += 1
        elif len(first_line := _get_first_line(body)) <= MAX_BASE_BYTES:
            self._base = _Base(partition, header["id"], first_line)


class SegmentReader:
    """Reads each base once, so use one for a whole page of segments."""

    def __init__(self, container: CosmosContainer) -> None:
        self._container = container
        self._first_lines: dict[tuple[str, str], bytes] = {}

    async def read_body(self, segment: Item) -> bytes:
        base = await self._read_base(segment["pk"], segment["base"]) if "base" in segment else None
        return decompress_value(await self._container.read_body(segment), base)

    async def _read_base(self, partition: str, id: str) -> bytes:
        if (partition, id) not in self._first_lines:
            stored = await self._container.read_body(await self._read_existing_item(partition, id))
            self._first_lines[partition, id] = _get_first_line(decompress_value(stored))
        return self._first_lines[partition, id]

    async def _read_existing_item(self, partition: str, id: str) -> Item:
        for delay_seconds in STALE_READ_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            if item := await self._container.get(partition, id):
                return item
        raise MissingBaseError(f"Segment {id} of the chain partition {partition} could not be read.")


def _get_first_line(body: bytes) -> bytes:
    return body.partition(b"\n")[0]
