"""Gap-free chains in Cosmos DB, with no lease, transaction or strongly consistent read.

A segment is an immutable item with the consecutive entries that one instance had waiting. Its ID is its first
counter, so one write allocates the counters and stores the payloads; its `counter` and `hash` are the last
entry's. A writer first reads every segment from a revision's floor up to the counter that it tries, so it
finds any entry that the revision already has. A stale read can only delay that.
"""

import asyncio
from collections import defaultdict
from random import Random

import msgspec

from adapters.azure.chain_backoff import ChainBackoff
from adapters.azure.chain_cache import ChainCache, PendingAppend
from adapters.azure.chain_segments import SegmentReader, SegmentWriter
from adapters.azure.container import (
    MAX_INLINE_BYTES,
    PAGE_ITEMS,
    STALE_READ_DELAYS_SECONDS,
    CosmosContainer,
    Item,
)
from domain.errors import ConcurrencyError, ServiceUnavailableError
from handlers.ports import ChainEntry, SignCallback

ENTRIES_PER_PARTITION = 100_000
"""This many entries of the maximum inline size fit in the 20 GB of a partition."""

MAX_SEGMENT_ENTRIES = 64
"""Part of the stored format: a range query relies on no stored segment having more."""

MAX_SEGMENT_BYTES = 512 * 1024
"""Limits a segment before compression, and its inline body after. An item holds 2 MB."""

APPEND_TIMEOUT_SECONDS = 20

_HEADER_FIELDS = "c.format, c.id, c.counter, c.hash, c.owners, c.writer, c.document, c.revision"

_decode_entries = msgspec.json.Decoder(ChainEntry).decode_lines


class CosmosChainStore:
    def __init__(
        self,
        container: CosmosContainer,
        entries_per_partition: int = ENTRIES_PER_PARTITION,
        random: Random | None = None,
    ) -> None:
        self._container = container
        self._partition_size = entries_per_partition
        rng = random or Random()
        self._writer_id = rng.randbytes(4).hex()
        self._caches: defaultdict[str, ChainCache] = defaultdict(lambda: ChainCache(ChainBackoff(rng)))
        self._writers: defaultdict[str, SegmentWriter] = defaultdict(lambda: SegmentWriter(container))

    async def get_floor(self, chain: str) -> int:
        cache = self._caches[chain]
        if not cache.is_initialized:
            header = await self._find_last_header(chain)
            if header and not cache.is_initialized:
                cache.low = int(header["id"]) - 1
                cache.add_header(header)
            cache.is_initialized = True
        return cache.tail

    async def get_or_append(
        self, chain: str, floor: int, document: str, revision: int, sign: SignCallback
    ) -> ChainEntry:
        await self.get_floor(chain)
        cache, append = self._caches[chain], PendingAppend((document, revision), floor, sign)
        cache.pending.append(append)
        try:
            async with asyncio.timeout(APPEND_TIMEOUT_SECONDS), cache.lock:
                await self._extend_cache_backward(chain, cache, floor)
                if cache.tail < floor:
                    await self._extend_cache_forward(chain, cache, floor)
                await self._write_until_resolved(chain, cache, append)
                counter = cache.counters.get(append.owner, 0)
        except TimeoutError:
            raise ServiceUnavailableError(
                f"Timed out after {APPEND_TIMEOUT_SECONDS} s appending document {document} to chain {chain}."
            ) from None
        finally:
            cache.evict_old_entries()
            cache.pending.remove(append)
        if isinstance(append.result, Exception):
            raise append.result
        if append.result:
            return append.result
        (segment,) = await self._read_existing_range(chain, "*", counter - 1, 1)
        return (await _read_entries(SegmentReader(self._container), segment, counter - 1))[0]

    async def list_entries(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        entries: list[ChainEntry] = []
        end, reader = after + limit, SegmentReader(self._container)
        while after < end:
            page_end = min(end, after + PAGE_ITEMS)
            segments = await self._read_range(chain, "*", after, page_end - after)
            for segment in segments:
                entries += await _read_entries(reader, segment, after)
                after = segment["counter"]
            if not segments or (after < page_end and after % self._partition_size):
                break
        return entries[:limit]

    async def _write_until_resolved(self, chain: str, cache: ChainCache, append: PendingAppend) -> None:
        """Write segments for all pending appends, until `append` has a result or a stored entry."""
        backoff, min_counter = cache.backoff, 0
        while append.result is None and append.owner not in cache.counters:
            await backoff.wait_for_next_write()
            previous_tail = cache.tail
            # Under contention the cached tail is stale, and a read costs less than a rejected write.
            if backoff.is_contended:
                await self._extend_cache_forward(chain, cache, min_counter)
            backoff.is_contended, first_counter = cache.tail > previous_tail, cache.tail + 1
            try:
                await self._write_segment(chain, cache)
            except ConcurrencyError:
                # The existing segment may be this write's own first attempt. The next read shows that.
                backoff.is_contended, min_counter = True, first_counter
            # Writing a backlog with no delay would win every race, as other instances must first read.
            if backoff.is_contended or cache.list_unsigned():
                backoff.schedule_next_write()

    async def _write_segment(self, chain: str, cache: ChainCache) -> None:
        """Store the pending appends after the cached tail. Raise ConcurrencyError if that counter exists."""
        first_counter = cache.tail + 1
        entries, body = self._sign_pending(cache)
        if not entries:
            return
        last_entry = next(reversed(entries.values()))
        header = {
            "id": str(first_counter),
            "counter": last_entry.counter,
            "hash": last_entry.hash,
            "owners": [list(append.owner) for append in entries],
            "writer": self._writer_id,
        }
        await self._writers[chain].create_segment(
            self._get_partition_key(chain, first_counter),
            header,
            body,
            min(len(entries) * MAX_INLINE_BYTES, MAX_SEGMENT_BYTES),
        )
        cache.add_header(header)
        for append, entry in entries.items():
            append.result = entry

    def _sign_pending(self, cache: ChainCache) -> tuple[dict[PendingAppend, ChainEntry], bytes]:
        """Sign as many pending appends as fit in one segment. Return their entries, and its body."""
        max_count = min(MAX_SEGMENT_ENTRIES, self._partition_size - cache.tail % self._partition_size)
        entries: dict[PendingAppend, ChainEntry] = {}
        body, previous_hash = bytearray(), cache.tail_hash
        for append in cache.list_unsigned():
            try:
                entry = append.sign(cache.tail + len(entries) + 1, previous_hash)
            except Exception as error:
                append.result = error
                continue
            entries[append], previous_hash = entry, entry.hash
            body += msgspec.json.encode(entry) + b"\n"
            if len(entries) == max_count or len(body) > MAX_SEGMENT_BYTES - MAX_INLINE_BYTES:
                break
        return entries, bytes(body)

    async def _extend_cache_backward(self, chain: str, cache: ChainCache, floor: int) -> None:
        after = floor
        while after < cache.low:
            for header in await self._read_existing_range(
                chain, _HEADER_FIELDS, after, min(cache.low - after, PAGE_ITEMS)
            ):
                cache.add_header(header)
                after = header["counter"]
        cache.low = min(cache.low, floor)

    async def _extend_cache_forward(self, chain: str, cache: ChainCache, min_counter: int) -> None:
        """Read to the visible end of the chain, and at least to `min_counter`, which is known to exist."""
        while True:
            after = cache.tail
            read_range = self._read_existing_range if after < min_counter else self._read_range
            for header in await read_range(chain, _HEADER_FIELDS, after, PAGE_ITEMS):
                cache.add_header(header)
            if min_counter <= cache.tail < after + PAGE_ITEMS:
                return

    async def _read_existing_range(self, chain: str, select: str, after: int, limit: int) -> list[Item]:
        for delay_seconds in STALE_READ_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            if items := await self._read_range(chain, select, after, limit):
                return items
        raise ServiceUnavailableError(f"Entry {after + 1} of chain {chain} exists, but could not be read.")

    async def _read_range(self, chain: str, select: str, after: int, limit: int) -> list[Item]:
        """Return the visible, contiguous segments of one partition with the `limit` entries after `after`."""
        items = await self._container.query(
            self._get_partition_key(chain, after + 1),
            f"TOP {limit} {select}",
            "AND c.counter > @after AND c.counter < @end ORDER BY c.counter",
            after=after,
            end=after + limit + MAX_SEGMENT_ENTRIES,
        )
        segments: list[Item] = []
        last_counter = after
        for item in items:
            if int(item["id"]) > last_counter + 1 or last_counter >= after + limit:
                break
            segments.append(item)
            last_counter = item["counter"]
        return segments

    async def _find_last_header(self, chain: str) -> Item | None:
        """Return the last segment's header, locating its partition by exponential search."""
        last_header, last_used_index, step, is_doubling = None, -1, 1, True
        while step:
            partition = self._get_partition_key(chain, (last_used_index + step) * self._partition_size + 1)
            if top_items := await self._container.query(
                partition, f"TOP 1 {_HEADER_FIELDS}", "ORDER BY c.counter DESC"
            ):
                last_header, last_used_index = top_items[0], last_used_index + step
                if last_header["counter"] % self._partition_size:
                    break
            is_doubling = is_doubling and bool(top_items)
            step = step * 2 if is_doubling else step // 2
        return last_header

    def _get_partition_key(self, chain: str, counter: int) -> str:
        return f"{chain}:{(counter - 1) // self._partition_size}"


async def _read_entries(reader: SegmentReader, segment: Item, after: int) -> list[ChainEntry]:
    """Raise ValueError if `segment` or its base is damaged."""
    entries = _decode_entries(await reader.read_body(segment))
    if not entries:
        raise ValueError(f"Segment {segment['id']} of the chain partition {segment['pk']} has no body.")
    return entries[max(after + 1 - int(segment["id"]), 0) :]
