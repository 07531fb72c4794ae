"""Stores the sequence numbers that each shop's buffer has uploaded. A shop uploads again what is missing."""

from array import array
from collections import defaultdict
from collections.abc import Collection
from uuid import UUID

import msgspec
from msgspec import Struct

from domain.edge_protocol import Heartbeat
from domain.russia.metadata import read_receipt_metadata
from domain.sequence_ranges import Ranges, add_to_ranges, find_gaps
from domain.workflow.document import Document
from handlers.ports import KeyValueStore
from services.accounts import ApiKey
from services.records import update_record

MAX_RANGES = 1000
REUPLOAD_HEARTBEAT_COUNT = 10
"""A shop that ignores this many requests to upload a range again has pruned it."""

_KIND, _FORMER_KIND = "arrivals", "former-arrivals"


class _FormerArrivals(Struct, frozen=True):
    """What had arrived before a restore asked for it again."""

    ranges: Ranges
    heartbeat_count: int = 0


class SequenceIndex:
    """The sequence numbers of uploaded receipts, by the key of their buffer's record."""

    def __init__(self) -> None:
        self.sequences_by_key: defaultdict[str, array[int]] = defaultdict(lambda: array("Q"))

    def add_document(self, document: Document) -> None:
        origin = document.origin
        if origin.kind == "receipt" and (metadata := read_receipt_metadata(origin.content)).sequence:
            key = _format_key(origin.tenant, origin.environment, metadata.device, metadata.installation)
            self.sequences_by_key[key].append(metadata.sequence)


def format_buffer_key(key: ApiKey, installation: UUID) -> str:
    return _format_key(key.tenant, key.environment, key.device, str(installation))


async def record_arrivals(
    records: KeyValueStore, key: ApiKey, installation: UUID, sequences: Collection[int]
) -> None:
    await _add_ranges(records, format_buffer_key(key, installation), add_to_ranges([], sequences))


async def find_missing_ranges(records: KeyValueStore, key: ApiKey, heartbeat: Heartbeat) -> Ranges:
    """Return the ranges that the shop considers uploaded, and must upload again."""
    record_key = format_buffer_key(key, heartbeat.installation)
    arrived_ranges = _decode_ranges(await records.get_record(_KIND, record_key))
    missing_ranges = find_gaps(arrived_ranges, heartbeat.synced_through)
    # An arrival and an empty backlog show that the shop receives responses.
    if missing_ranges and arrived_ranges and not heartbeat.backlog:
        await _count_ignored_request(records, record_key)
    return missing_ranges


async def request_reupload(records: KeyValueStore, index: SequenceIndex) -> None:
    """Make the shops upload the receipts in `index` again."""
    for key, sequences in index.sequences_by_key.items():
        if ranges := _decode_ranges(await records.get_record(_KIND, key)):
            last_sequence = ranges[-1][1]
            gaps = add_to_ranges(find_gaps(ranges, last_sequence), sequences)
            await _replace_ranges(records, key, find_gaps(gaps, last_sequence))


async def request_reupload_except(records: KeyValueStore, index: SequenceIndex) -> None:
    """Make the shops upload everything again, except the receipts in `index`."""
    for key in sorted({*await records.list_record_keys(_KIND), *index.sequences_by_key}):
        await _replace_ranges(records, key, add_to_ranges([], index.sequences_by_key.get(key, ())))


async def _replace_ranges(records: KeyValueStore, key: str, ranges: Ranges) -> None:
    former = await _load_former_arrivals(records, key)
    former_ranges = add_to_ranges([*former.ranges, *_decode_ranges(await records.get_record(_KIND, key))], ())
    await records.put_record(_FORMER_KIND, key, msgspec.json.encode(_FormerArrivals(former_ranges)))
    await records.put_record(_KIND, key, msgspec.json.encode(ranges[:MAX_RANGES]))


async def _count_ignored_request(records: KeyValueStore, key: str) -> None:
    """Count the former arrivals again in the end, or a pruned receipt would be reported as lost for ever."""
    former = await _load_former_arrivals(records, key)
    if not former.ranges:
        return
    if former.heartbeat_count < REUPLOAD_HEARTBEAT_COUNT:
        former = _FormerArrivals(former.ranges, former.heartbeat_count + 1)
    else:
        await _add_ranges(records, key, former.ranges)
        former = _FormerArrivals([])
    await records.put_record(_FORMER_KIND, key, msgspec.json.encode(former))


async def _load_former_arrivals(records: KeyValueStore, key: str) -> _FormerArrivals:
    record = await records.get_record(_FORMER_KIND, key)
    return msgspec.json.decode(record, type=_FormerArrivals) if record else _FormerArrivals([])


async def _add_ranges(records: KeyValueStore, key: str, ranges: Ranges) -> None:
    def merge_ranges(record: bytes | None) -> bytes | None:
        stored_ranges = _decode_ranges(record)
        merged_ranges = add_to_ranges([*stored_ranges, *ranges], ())[:MAX_RANGES]
        return None if merged_ranges == stored_ranges else msgspec.json.encode(merged_ranges)

    await update_record(records, _KIND, key, merge_ranges)


def _decode_ranges(record: bytes | None) -> Ranges:
    return msgspec.json.decode(record, type=Ranges) if record else []


def _format_key(tenant: str, environment: str, device: str | None, installation: str | None) -> str:
    return f"{tenant}:{environment}:{(device or '').encode().hex()}:{installation}"
