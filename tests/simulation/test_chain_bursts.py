"""Bursts on one chain, under the simulation's Azure faults. The workflow's seeds rarely fill a segment."""

import asyncio
from collections import Counter
from contextlib import suppress

from adapters.azure import layout
from domain.errors import ServiceUnavailableError
from tests.simulation.azure import AzureBackend
from tests.simulation.chaos import FaultScheduler
from tests.simulation.loop import SimulatedProcess, VirtualLoop
from tests.simulation.mutants import MUTANTS
from tests.support.stored import make_sign_callback

SEEDS = range(1, 41)
DOCUMENT_COUNT, INSTANCE_COUNT = 16, 3


async def run_burst(seed):
    """Append each document from two workers at once. Return whether the chain is valid, and the counts."""
    scheduler = FaultScheduler(seed)
    backend, rng, instances = AzureBackend(scheduler), scheduler.rng, {}

    async def call_instance(call):
        """Call a random instance until one returns, restarting those that crashed."""
        while True:
            index = rng.randrange(INSTANCE_COUNT)
            if index not in instances or not instances[index][0].is_alive:
                process = SimulatedProcess(f"instance {index}")
                instances[index] = process, (await backend.open_store(process)).chains
            process, chains = instances[index]
            await asyncio.wait([task := process.start_task(call(chains))])
            with suppress(ServiceUnavailableError, asyncio.CancelledError):
                return task.result()

    async def sign_document(document):
        await asyncio.sleep(rng.uniform(0, 0.1))
        floor = await call_instance(lambda chains: chains.get_floor("unit"))

        def append_entry(chains):
            return chains.get_or_append("unit", floor, document, 1, make_sign_callback(document))

        return await asyncio.gather(call_instance(append_entry), call_instance(append_entry))

    results = await asyncio.gather(*(sign_document(f"d{number}") for number in range(DOCUMENT_COUNT)))
    await asyncio.sleep(300)  # Delayed writes apply.
    entries = await backend.fault_free_store.chains.list_entries("unit", 0, 1000)
    is_valid = (
        sorted(results, key=lambda pair: pair[0].counter) == [[entry, entry] for entry in entries]
        and [entry.counter for entry in entries] == list(range(1, DOCUMENT_COUNT + 1))
        and [entry.metadata["previous"] for entry in entries]
        == [None, *(entry.hash for entry in entries[:-1])]
    )
    shared_segment_count = sum(
        len(segment["owners"]) > 1
        for (container, _), items in backend.partitions.items()
        if container == layout.CHAINS["id"]
        for segment in items.values()
    )
    return is_valid, scheduler.fault_counts + Counter({"shared segment": shared_segment_count})


def simulate_burst(seed):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(run_burst(seed))


def test_each_document_gets_one_entry_with_stale_reads_lost_responses_and_crashes():
    total_counts = Counter()
    for seed in SEEDS:
        is_valid, counts = simulate_burst(seed)
        assert is_valid, f"seed {seed}"
        total_counts += counts

    assert total_counts.keys() >= {
        "shared segment",
        "stale read",
        "Azure's response lost",
        "Azure's write applied late",
        "crash inside an Azure write",
    }


def test_a_cache_that_forgets_owners_is_detected():
    with MUTANTS["blind-link"].apply_patch():
        assert not all(simulate_burst(seed)[0] for seed in SEEDS)
