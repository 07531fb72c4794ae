"""Keeps each chain's head in Table Storage, so that nothing is signed from a rolled-back Cosmos DB."""

import asyncio
import logging
from contextlib import suppress

import msgspec

from adapters.azure.container import STALE_READ_DELAYS_SECONDS
from adapters.checkpoint_file import Position
from domain.errors import ServiceUnavailableError
from handlers.ports import ChainEntry, ChainStore, KeyValueStore, SignCallback
from services.maintenance.restore import CHAIN_HEAD_KIND
from services.records import update_record

log = logging.getLogger(__name__)

WRITE_DELAY_SECONDS = 1
"""An instance writes each chain's head at most once in this time, and never while a request waits."""

_decode_position = msgspec.json.Decoder(Position).decode


class CheckpointedChainStore:
    """Checks a chain once per process: a restore creates another account, so every instance restarts."""

    def __init__(self, chains: ChainStore, records: KeyValueStore) -> None:
        self._chains, self._records = chains, records
        self._checked_chains: set[str] = set()
        self._unwritten_heads: dict[str, Position] = {}
        self._writer_task: asyncio.Task[None] | None = None

    async def get_floor(self, chain: str) -> int:
        return await self._chains.get_floor(chain)

    async def list_entries(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        return await self._chains.list_entries(chain, after, limit)

    async def get_or_append(
        self, chain: str, floor: int, document: str, revision: int, sign: SignCallback
    ) -> ChainEntry:
        if chain not in self._checked_chains:
            await self._check_head(chain)
            self._checked_chains.add(chain)
        entry = await self._chains.get_or_append(chain, floor, document, revision, sign)
        if entry.counter > self._unwritten_heads.get(chain, Position(0)).counter:
            self._unwritten_heads[chain] = Position(entry.counter, entry.hash)
        if self._writer_task is None or self._writer_task.done():
            self._writer_task = asyncio.create_task(self._write_periodically())
        return entry

    async def aclose(self) -> None:
        if self._writer_task:
            self._writer_task.cancel()
            await asyncio.wait([self._writer_task])
        with suppress(TimeoutError):
            await asyncio.wait_for(self._write_heads(), WRITE_DELAY_SECONDS * 2)

    async def _check_head(self, chain: str) -> None:
        if not (record := await self._records.get_record(CHAIN_HEAD_KIND, chain)):
            return
        head = _decode_position(record)
        for delay_seconds in STALE_READ_DELAYS_SECONDS:
            await asyncio.sleep(delay_seconds)
            try:
                entries = await self._chains.list_entries(chain, head.counter - 1, 1)
            except ValueError as error:
                # Its segment exists, so nothing was rolled back, and signing needs only the headers.
                log.error("Entry %d of chain %s is unreadable: %s", head.counter, chain, error)
                return
            if [entry.hash for entry in entries] == [head.fingerprint]:
                return
        raise ServiceUnavailableError(
            f"The unit {chain} has signed ICV {head.counter}, which Cosmos DB lacks, so it signs nothing."
            " If Cosmos DB was restored, run `fiscalflow restored`: see docs/how-to/restore-azure.md."
        )

    async def _write_periodically(self) -> None:
        while self._unwritten_heads:
            await asyncio.sleep(WRITE_DELAY_SECONDS)
            await self._write_heads()

    async def _write_heads(self) -> None:
        for chain, head in list(self._unwritten_heads.items()):
            try:
                await self._advance_head(chain, head)
            except ServiceUnavailableError as error:
                log.warning("The head of chain %s could not be stored: %s", chain, error)
            else:
                if self._unwritten_heads[chain] is head:
                    del self._unwritten_heads[chain]

    async def _advance_head(self, chain: str, head: Position) -> None:
        def select_later_head(record: bytes | None) -> bytes | None:
            is_later = not record or _decode_position(record).counter < head.counter
            return msgspec.json.encode(head) if is_later else None

        await update_record(self._records, CHAIN_HEAD_KIND, chain, select_later_head)
