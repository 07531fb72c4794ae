"""Runs chain stores on virtual time, against a model of Cosmos DB in which every call takes 10 ms.

A read sees the container as it is when the call starts, and a write applies when the call ends. That gives a
writer the longest possible window for a conflict.
"""

import asyncio
import re
from bisect import bisect_right
from collections import Counter
from itertools import count
from operator import itemgetter
from random import Random

from adapters.azure.chains import CosmosChainStore
from adapters.azure.container import CosmosContainer
from handlers.context import MAX_CONCURRENT_SIGNATURES
from tests.simulation.azure import FakeHttpError
from tests.simulation.loop import VirtualLoop
from tests.support.stored import make_sign_callback

LATENCY_SECONDS = 0.01
WARM_UP_SECONDS = 2


class ModelContainer:
    """The SDK's container client, for one partition of `chains`."""

    id = "chains"

    def __init__(self):
        self.segments, self.ids, self.call_counts = [], set(), Counter()

    async def create_item(self, item, **options):
        self.call_counts["writes"] += 1
        await asyncio.sleep(LATENCY_SECONDS)
        if item["id"] in self.ids:
            raise FakeHttpError(409)
        self.ids.add(item["id"])
        self.segments.append(item)

    async def query_items(self, sql, parameters, **options):
        self.call_counts["reads"] += 1
        values = {parameter["name"]: parameter["value"] for parameter in parameters}
        if sql.endswith("DESC"):
            items = self.segments[-1:]
        else:
            start = bisect_right(self.segments, values["@after"], key=itemgetter("counter"))
            end = bisect_right(self.segments, values["@end"] - 1, key=itemgetter("counter"))
            items = self.segments[start:end][: int(re.search(r"TOP (\d+)", sql)[1])]
        await asyncio.sleep(LATENCY_SECONDS)
        for item in items:
            yield item


def measure_chain(arrival_rates, duration_seconds, seed=0):
    """Return the throughput, latency and calls per entry of one chain.

    `arrival_rates` has each instance's documents per second. None keeps its signing semaphore saturated.
    """
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(_run_instances(arrival_rates, duration_seconds, Random(seed)))


async def _run_instances(arrival_rates, duration_seconds, rng):
    container, loop, document_ids = ModelContainer(), asyncio.get_running_loop(), count()
    end_time, latencies = WARM_UP_SECONDS + duration_seconds, []

    async def append_document(store, semaphore):
        """Make the calls of `prepare_submission`."""
        document, start_time = f"d{next(document_ids)}", loop.time()
        async with semaphore:
            floor = await store.get_floor("unit")
            await asyncio.sleep(LATENCY_SECONDS)  # The commit of `chain.pinned`.
            await store.get_or_append("unit", floor, document, 1, make_sign_callback(document))
        latencies.append(loop.time() - start_time)

    async def append_continuously(store, semaphore):
        await asyncio.sleep(rng.random())
        while loop.time() < end_time:
            await append_document(store, semaphore)

    async def append_at_rate(store, semaphore, rate):
        while await asyncio.sleep(rng.expovariate(rate), result=True) and loop.time() < end_time:
            tasks.create_task(append_document(store, semaphore))

    async with asyncio.TaskGroup() as tasks:
        for rate in arrival_rates:
            store = CosmosChainStore(CosmosContainer(container, None), random=rng)
            semaphore = asyncio.Semaphore(MAX_CONCURRENT_SIGNATURES)
            if rate:
                tasks.create_task(append_at_rate(store, semaphore, rate))
            else:
                for _ in range(MAX_CONCURRENT_SIGNATURES):
                    tasks.create_task(append_continuously(store, semaphore))
        await asyncio.sleep(WARM_UP_SECONDS)
        container.call_counts.clear()
        warm_up_count = len(latencies)
        await asyncio.sleep(duration_seconds)
        entry_count, call_counts = len(latencies) - warm_up_count, container.call_counts.copy()

    owners = [document for segment in container.segments for document, _ in segment["owners"]]
    assert len(set(owners)) == len(owners) == len(latencies) == container.segments[-1]["counter"]
    latencies.sort()
    return {
        "links_per_second": round(entry_count / duration_seconds),
        "writes_per_link": round(call_counts["writes"] / entry_count, 2),
        "reads_per_link": round(call_counts["reads"] / entry_count, 2),
        "median_seconds": round(latencies[len(latencies) // 2], 2),
        "max_seconds": round(latencies[-1], 2),
    }
