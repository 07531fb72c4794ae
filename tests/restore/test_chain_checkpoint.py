"""Tests of the check of a chain's head on Azure, without the emulators."""

from unittest.mock import AsyncMock

import msgspec
import pytest

from adapters.azure.chain_checkpoint import CheckpointedChainStore
from adapters.checkpoint_file import Position
from domain.errors import ServiceUnavailableError


async def test_a_stale_read_only_delays_signing_and_the_head_is_read_until_confirmed(monkeypatch):
    monkeypatch.setattr("adapters.azure.chain_checkpoint.STALE_READ_DELAYS_SECONDS", (0, 0))
    chains, records, head = AsyncMock(), AsyncMock(), AsyncMock(counter=2, hash="b")
    records.get_record.return_value = msgspec.json.encode(Position(2, "b"))
    chains.list_entries.side_effect = [[], [], [], [head]]
    chains.get_or_append.return_value = head
    monkeypatch.setattr(CheckpointedChainStore, "_write_periodically", AsyncMock())
    store = CheckpointedChainStore(chains, records)

    with pytest.raises(ServiceUnavailableError):
        await store.get_or_append("unit", 0, "document", 1, None)
    for _ in range(3):
        await store.get_or_append("unit", 0, "document", 1, None)
    assert (chains.get_or_append.await_count, records.get_record.await_count) == (3, 2)
