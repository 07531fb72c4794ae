"""One process's cache of a chain's recent entries, with the appends that wait for it."""

import asyncio
from dataclasses import dataclass, field

from adapters.azure.chain_backoff import ChainBackoff
from adapters.azure.container import Item
from handlers.ports import ChainEntry, SignCallback

CACHED_ENTRY_COUNT = 200

type Owner = tuple[str, int]
"""The document and revision of an entry."""


@dataclass(slots=True, eq=False)
class PendingAppend:
    owner: Owner
    floor: int
    sign: SignCallback
    result: ChainEntry | Exception | None = None
    """The entry that this process stored, or the exception that `sign` raised."""


@dataclass(slots=True)
class ChainCache:
    """The owners of the contiguous entries above `low`, up to `tail`, which always ends a segment.

    Writers share it under `lock`, so the process reads each entry at most once, and none that it wrote.
    """

    backoff: ChainBackoff
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_initialized: bool = False
    low: int = 0
    tail: int = 0
    tail_hash: str | None = None
    counters: dict[Owner, int] = field(default_factory=dict)
    pending: list[PendingAppend] = field(default_factory=list)
    """The appends that hold or await `lock`, oldest first."""

    def add_header(self, header: Item) -> None:
        # A format 1 item has one entry, and no `owners` or `writer`.
        owners = header.get("owners") or [(header["document"], header["revision"])]
        for counter, (document, revision) in enumerate(owners, int(header["id"])):
            self.counters[document, revision] = counter
        if header["counter"] > self.tail:
            self.tail, self.tail_hash = header["counter"], header["hash"]
            self.backoff.record_writer(header.get("writer"))

    def list_unsigned(self) -> list[PendingAppend]:
        """Return one append for each owner that is known to have no entry between its floor and `tail`."""
        unsigned: dict[Owner, PendingAppend] = {}
        for append in self.pending:
            is_covered = self.low <= append.floor <= self.tail
            if is_covered and append.result is None and append.owner not in self.counters:
                unsigned.setdefault(append.owner, append)
        return list(unsigned.values())

    def evict_old_entries(self) -> None:
        low = min(self.tail, *(append.floor for append in self.pending)) - CACHED_ENTRY_COUNT
        if low - self.low > len(self.counters) // 2:
            self.low = low
            self.counters = {owner: counter for owner, counter in self.counters.items() if counter > low}
