"""Chain appends from several instances that share only Cosmos DB."""

import asyncio
import json
from contextlib import suppress
from itertools import product
from math import ceil
from random import Random

import pytest

from adapters.azure import chain_cache, chain_segments, chains
from adapters.azure.chain_checkpoint import CheckpointedChainStore
from adapters.azure.chains import CosmosChainStore
from domain.errors import ServiceUnavailableError
from tests.formats.frozen import load_azure_sample, read_sample
from tests.support.stored import make_sign_callback
from tests.support.stored_values import make_random_text


@pytest.fixture
def create_instance(proxied_store):
    """Return a factory of chain stores with empty caches, as in a new process."""
    return lambda **options: CosmosChainStore(proxied_store.chains._container, **options)


def append_entry(chain_store, document, floor):
    return chain_store.get_or_append("unit", floor, document, 1, make_sign_callback(document))


async def load_verified_chain(chain_store):
    entries = await chain_store.list_entries("unit", 0, 10_000)
    assert [entry.counter for entry in entries] == list(range(1, len(entries) + 1))
    assert [entry.metadata["previous"] for entry in entries] == [None] + [
        entry.hash for entry in entries[:-1]
    ]
    return entries


@pytest.mark.parametrize("seed", range(2))
async def test_racing_instances_with_faults_and_crashes_give_each_document_one_entry(
    create_instance, proxy, monkeypatch, seed
):
    monkeypatch.setattr(chains, "PAGE_ITEMS", 3)
    monkeypatch.setattr(chain_cache, "CACHED_ENTRY_COUNT", 1)
    rng, instances = Random(seed), [create_instance(entries_per_partition=7) for _ in range(3)]

    async def append_with_retries(document, floor):
        while True:
            with suppress(ServiceUnavailableError, TimeoutError):
                async with asyncio.timeout(rng.choice([0.005, 0.02, None])):
                    return await append_entry(rng.choice(instances), document, floor)
            instances[rng.randrange(3)] = create_instance(entries_per_partition=7)

    async def sign_document(document):
        await asyncio.sleep(rng.random())
        floor = 0
        with suppress(ServiceUnavailableError):
            floor = await rng.choice(instances).get_floor("unit")
        first, second = await asyncio.gather(
            append_with_retries(document, floor), append_with_retries(document, floor)
        )
        assert first == second
        return first

    proxy.fault_probability = 0.04
    appended_entries = await asyncio.gather(*(sign_document(f"d{number}") for number in range(25)))
    proxy.fault_probability = 0
    assert await load_verified_chain(create_instance(entries_per_partition=7)) == sorted(
        appended_entries, key=lambda entry: entry.counter
    )


async def test_a_stale_replica_does_not_cause_a_second_entry_for_a_document(create_instance, proxy):
    lagging, writer = [create_instance() for _ in range(10)], create_instance()
    for reader in lagging:
        await reader.get_floor("unit")
    entries = [await append_entry(writer, document, 0) for document in "abc"]
    for reader in lagging:
        proxy.inject_fault("stale")
        assert await append_entry(reader, "b", 0) == entries[1]
    assert await load_verified_chain(writer) == entries


async def test_concurrent_appends_share_writes_and_a_successor_reads_each_entry_once(create_instance, proxy):
    first, documents = create_instance(), [f"d{number}" for number in range(300)]
    floor = await first.get_floor("unit")
    await append_entry(first, "warm", floor)
    proxy.pop_call_counts()
    entries = await asyncio.gather(*(append_entry(first, document, floor) for document in documents))
    assert proxy.pop_call_counts() == {"cosmos": 1 + ceil(299 / chains.MAX_SEGMENT_ENTRIES)}

    successor = create_instance()
    await successor.get_floor("unit")
    proxy.pop_call_counts()
    repeated_entries = await asyncio.gather(
        *(append_entry(successor, entry.document, entry.counter - 1) for entry in entries[::-5])
    )
    assert repeated_entries == entries[::-5]
    item_count = sum(json.loads(call.response_body).get("_count", 1) for call in proxy.calls)
    assert item_count <= len(entries) + len(repeated_entries)
    assert len(await load_verified_chain(first)) == 301


async def test_a_stale_cache_is_refreshed_in_one_query(create_instance, proxy):
    lagging, busy = create_instance(), create_instance()
    await append_entry(lagging, "first", 0)
    for number in range(40):
        await append_entry(busy, f"d{number}", 1)
    proxy.pop_call_counts()
    assert (await append_entry(lagging, "last", await lagging.get_floor("unit"))).counter == 42
    assert proxy.pop_call_counts() == {"cosmos": 3}


async def test_a_new_instance_finds_the_tail_in_any_partition(create_instance):
    writer = create_instance(entries_per_partition=2)
    for counter in range(1, 20):
        await append_entry(writer, f"d{counter}", counter - 1)
        assert await create_instance(entries_per_partition=2).get_floor("unit") == counter


async def test_an_append_timeout_raises_unavailable_and_consumes_no_counter(
    create_instance, proxy, monkeypatch
):
    chain = create_instance()
    await chain.get_floor("unit")
    with monkeypatch.context() as patch:
        patch.setattr(chains, "APPEND_TIMEOUT_SECONDS", 0.05)
        proxy.inject_fault("503", times=100)
        with pytest.raises(ServiceUnavailableError, match=r"Timed out after .* appending"):
            await append_entry(chain, "a", 0)
    proxy.pending_faults.clear()
    assert (await append_entry(chain, "b", 0)).counter == 1


async def append_one_segment(chain_store, sign_callbacks):
    """Append an entry for each document of `sign_callbacks`, all waiting behind another append."""
    floor = await chain_store.get_floor("unit")
    _, *results = await asyncio.gather(
        append_entry(chain_store, f"after {floor}", floor),
        *(
            chain_store.get_or_append("unit", floor, document, 1, sign)
            for document, sign in sign_callbacks.items()
        ),
        return_exceptions=True,
    )
    return results


async def test_any_range_of_entries_is_listed_across_segments_and_partitions(create_instance):
    chain = create_instance(entries_per_partition=5)
    await append_one_segment(chain, {document: make_sign_callback(document) for document in "abcdefg"})
    entries = await load_verified_chain(chain)
    assert len(entries) == 8
    for after, limit in product(range(9), (1, 2, 6)):
        assert await chain.list_entries("unit", after, limit) == entries[after : after + limit]


async def test_a_failed_signature_consumes_no_counter_and_fails_no_other_append(create_instance):
    chain = create_instance()
    first, failed, last = await append_one_segment(
        chain, {"a": make_sign_callback("a"), "b": lambda *_: 1 / 0, "c": make_sign_callback("c")}
    )
    assert isinstance(failed, ZeroDivisionError)
    assert (await load_verified_chain(chain))[1:] == [first, last]


async def test_large_entries_are_split_into_segments_that_cosmos_accepts(create_instance):
    chain, sizes = create_instance(), (90_000,) * 7 + (1_600_000, 10)
    entries = await append_one_segment(
        chain,
        {
            f"d{n}": make_sign_callback(f"d{n}", payload=make_random_text(size, n))
            for n, size in enumerate(sizes)
        },
    )
    assert (await load_verified_chain(create_instance()))[1:] == entries


async def test_segments_share_a_base_up_to_the_limit_and_within_a_partition(
    create_instance, proxy, monkeypatch
):
    monkeypatch.setattr(chain_segments, "MAX_SEGMENTS_PER_BASE", 2)
    chain, certificate = create_instance(entries_per_partition=5), make_random_text(1000)
    entries = [
        await chain.get_or_append("unit", 0, id, 1, make_sign_callback(id, payload=certificate + id))
        for id in "abcdefg"
    ]
    segments = [json.loads(call.body) for call in proxy.calls if call.status == 201]
    assert [segment.get("base") for segment in segments] == [None, "1", "1", None, "4", None, "6"]
    assert all((len(segment["body"]) < 500) == ("base" in segment) for segment in segments)
    assert await load_verified_chain(create_instance(entries_per_partition=5)) == entries


async def test_a_missing_base_fails_only_the_segments_that_need_it(create_instance, monkeypatch):
    monkeypatch.setattr(chain_segments, "STALE_READ_DELAYS_SECONDS", (0,))
    first, second = create_instance(), create_instance()
    *_, last_entry = [
        await append_entry(chain, id, 0) for chain, id in ((first, "a"), (first, "b"), (second, "c"))
    ]
    await first._container.delete("unit:0", "1")
    with pytest.raises(chain_segments.MissingBaseError, match="Segment 1 "):
        await first.list_entries("unit", 1, 1)
    assert await first.list_entries("unit", 2, 1) == [last_entry]


@pytest.mark.parametrize(
    ("segment_id", "body"), [("1", "KLUv/QAA"), ("1", None), ("2", "KLUv/QAA"), ("2", "")]
)
async def test_a_damaged_segment_neither_stops_signing_nor_repeats_a_counter(
    create_instance, proxied_store, monkeypatch, segment_id, body
):
    """Segment 2 is the checkpoint's head, and segment 1 is its base. A `body` of None deletes the item."""
    for module in ("chain_segments", "chain_checkpoint"):
        monkeypatch.setattr(f"adapters.azure.{module}.STALE_READ_DELAYS_SECONDS", (0,))
    first, second = (CheckpointedChainStore(create_instance(), proxied_store.records) for _ in range(2))
    *_, head = [await append_entry(first, id, 0) for id in "ab"]
    await first.aclose()
    container = proxied_store.chains._container
    if body is None:
        await container.delete("unit:0", segment_id)
    else:
        await container.update({"id": segment_id, "pk": "unit:0", "body": body}, "c.counter > 0")

    entry = await append_entry(second, "c", await second.get_floor("unit"))
    assert (entry.counter, entry.metadata["previous"]) == (3, head.hash)
    with pytest.raises(ValueError, match=r"damaged|one frame|Segment"):
        await append_entry(second, "b", 1)
    assert await second.list_entries("unit", 2, 10) == [entry]
    await second.aclose()


async def test_a_format_1_chain_continues_without_a_gap(
    create_instance, proxy, azure_emulators, azure_settings
):
    await load_azure_sample(azure_emulators, azure_settings)
    items = read_sample("cosmos.json")["chains"]
    chain_id = items[0]["pk"].removesuffix(":0")
    old_entries = await create_instance().list_entries(chain_id, 0, 100)
    assert [entry.hash for entry in old_entries] == [item["hash"] for item in items]

    chain, owners = create_instance(), [(entry.document, entry.revision) for entry in old_entries]
    owners += [("a", 1), ("b", 1), ("c", 1)]
    entries = await asyncio.gather(
        *(chain.get_or_append(chain_id, 0, *owner, make_sign_callback(*owner)) for owner in owners)
    )
    assert entries[:-3] == old_entries
    assert sorted(entry.counter for entry in entries) == list(range(1, len(owners) + 1))
    stored_entries = await create_instance().list_entries(chain_id, 0, 100)
    assert stored_entries[-3].metadata["previous"] == old_entries[-1].hash
    # The first release must refuse a segment, as it would not find the owners in it.
    segments = [json.loads(call.body) for call in proxy.calls if call.status == 201]
    assert min(segment["format"] for segment in segments) >= 2
