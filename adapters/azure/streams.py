"""Streams in Cosmos DB: a partition for each document, and an immutable item for each commit."""

import asyncio
from secrets import token_hex
from zlib import crc32

from adapters.azure.container import STALE_READ_DELAYS_SECONDS, CosmosContainer, Item
from adapters.compression.codec import DENSE_LEVEL
from adapters.compression.commits import (
    BaseCommit,
    compress_commit,
    decompress_commit,
    find_base_commit,
    has_legal_copy,
)
from domain.errors import ConcurrencyError, CorruptStreamError
from domain.workflow.events import Commit, RequestCompleted, decode_commit, encode_commit

MAX_CACHED_BYTES = 16 * 1024 * 1024


class _SubmissionCache:
    """The stored submissions of unfinished documents, so that compressing a legal copy needs no read."""

    def __init__(self) -> None:
        self._bases: dict[str, BaseCommit] = {}
        self._byte_count = 0

    def get_base(self, id: str, version: int) -> BaseCommit | None:
        base = self._bases.get(id)
        return base if base and base.version < version else None

    def set_base(self, id: str, base: BaseCommit | None) -> None:
        self._remove_base(id)
        if base:
            self._bases[id] = base
            self._byte_count += len(base.events)
        while self._byte_count > MAX_CACHED_BYTES:
            self._remove_base(next(iter(self._bases)))

    def _remove_base(self, id: str) -> None:
        if base := self._bases.pop(id, None):
            self._byte_count -= len(base.events)


class CosmosEventStore:
    def __init__(self, container: CosmosContainer) -> None:
        self._container = container
        self._submissions = _SubmissionCache()

    async def load_commits(self, id: str) -> list[Commit]:
        items = {item["id"]: item for item in await self._container.query(id, "*")}
        stream: list[bytes] = []
        # A replica that lags may show a commit without the one before it.
        while item := items.get(str(len(stream) + 1)):
            if (stored := await self._read_intact_body(item)) is None:
                raise CorruptStreamError(id, len(stream) + 1)
            stream.append(decompress_commit(stored, stream))
        commits = [decode_commit(events) for events in stream]
        is_finished = not commits or _is_final_commit(commits[-1])
        self._submissions.set_base(id, None if is_finished else find_base_commit(stream))
        return commits

    async def append_commit(self, id: str, version: int, commit: Commit) -> None:
        writer_id, events = token_hex(8), encode_commit(commit)
        base = self._submissions.get_base(id, version) if has_legal_copy(commit) else None
        stored = compress_commit(events, base, DENSE_LEVEL)
        item = await self._container.build_item(id, str(version), stored)
        try:
            await self._container.create(item | {"writer": writer_id, "checksum": crc32(stored)})
        except ConcurrencyError:
            if await self._read_writer_id(id, version) != writer_id:
                raise ConcurrencyError(f"Version {version} of document {id} already exists.") from None
        if _is_final_commit(commit):
            self._submissions.set_base(id, None)
        elif submission := find_base_commit([events], version):
            self._submissions.set_base(id, submission)

    async def list_ids(self, after: str, limit: int) -> list[str]:
        return await self._container.list_partitions(after, limit)

    async def find_corrupt_versions(self, id: str) -> list[int]:
        intact_by_version = {
            int(item["id"]): await self._read_intact_body(item) is not None
            for item in await self._container.query(id, "*")
        }
        return [
            version
            for version in range(1, max(intact_by_version, default=0) + 1)
            if not intact_by_version.get(version)
        ]

    async def _read_intact_body(self, item: Item) -> bytes | None:
        try:
            stored = await self._container.read_body(item)
        except ValueError:
            return None
        return stored if item.get("checksum") == crc32(stored) else None

    async def _read_writer_id(self, id: str, version: int) -> str | None:
        for delay_seconds in STALE_READ_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            if item := await self._container.get(id, str(version)):
                return str(item["writer"])
        return None


def _is_final_commit(commit: Commit) -> bool:
    return any(isinstance(event, RequestCompleted) for event in commit)
