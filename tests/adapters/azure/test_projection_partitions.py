"""A tenant's month of projections continues in new partitions, and stays one listing."""

import asyncio
import json
import re
from collections import Counter
from datetime import timedelta
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import replace

from adapters.azure import projection_partitions
from fiscalflow.runtime.azure import open_azure_store
from projections.summary import KeyRange, Scope
from tests.support.stored import NOW, make_listing, make_processing_state, make_summary

MONTH, SCOPE = "shop:SANDBOX:2027-01", Scope("shop", "SANDBOX", "invoice")


@pytest.fixture(autouse=True)
def _use_small_partitions(monkeypatch):
    monkeypatch.setattr(projection_partitions, "SPLIT_ITEM_COUNT", 2)


def make_arrival(id, hours, day="2027-01-02", **changes):
    processing_state = make_processing_state(received_at=NOW + timedelta(hours=hours))
    return make_summary(id, day, processing_state=processing_state, **changes)


async def scan_store(projections):
    scanned = []
    while page := await projections.scan_projections(scanned[-1].key if scanned else "", 2):
        scanned += page
    return scanned


async def test_racing_instances_split_a_month_and_list_each_document_once(azure_settings):
    # The days of issue interleave across the partitions.
    summaries = [
        make_arrival(f"d{n}", n // 2 * 7, f"2027-01-0{n % 3 + 1}", search_terms="all") for n in range(6)
    ]
    async with open_azure_store(azure_settings) as first, open_azure_store(azure_settings) as second:
        for summary in summaries:
            await asyncio.gather(
                first.projections.put_summary(summary), second.projections.put_summary(summary)
            )
        summaries[0] = replace(summaries[0], version=2, status="REJECTED")
        await second.projections.put_summary(summaries[0], True)

    async with open_azure_store(azure_settings) as store:
        projections = store.projections
        assert [await projections.get_summary(summary) for summary in summaries] == summaries
        scanned = await scan_store(projections)
        assert [stored.summary for stored in scanned] == summaries
        assert list(Counter(stored.key.partition("/")[0] for stored in scanned).values()) == [2, 2, 2]

        ascending = sorted(summaries, key=lambda summary: summary.position)
        listed, listing = [], make_listing(limit=4, search_terms=("all",))
        while page := await projections.list_page(
            replace(listing, before=listed[-1].position if listed else None)
        ):
            listed += page
        assert listed == ascending[::-1]
        assert await projections.query_range(SCOPE, KeyRange("position", 5)) == ascending[:5]
        assert await projections.count_by_state(SCOPE) == {"accepted": 6}

        moved = make_arrival("d5", 14, "2026-12-31", version=2, former_months=("2027-01",))
        await projections.put_summary(moved)
        await projections.delete_summary(summaries[3])
        assert [summary.id for summary in await projections.list_page(make_listing())] == [
            "d2",
            "d4",
            "d1",
            "d0",
            "d5",
        ]


async def test_a_large_partition_of_format_1_keeps_its_items(azure_settings):
    early, late = make_arrival("early", 0), make_arrival("late", 3)
    async with open_azure_store(azure_settings) as store:
        for summary in (early, late):
            await store.projections.put_summary(summary)
        await store.records.put_record(projection_partitions.RECORD_KIND, MONTH, MONTH.encode())

    async with open_azure_store(azure_settings) as store:
        for summary in (early, late, make_arrival("new", 4)):
            await store.projections.put_summary(summary, True)
        assert [stored.key for stored in await scan_store(store.projections)] == [
            f"{MONTH}/early",
            f"{MONTH}/late",
            f"{MONTH}:2027-01-02T13/new",
        ]


async def test_a_new_instance_reads_the_assignment_once(proxied_store, proxy):
    async with open_azure_store(proxy.direct) as store:
        await store.projections.put_summary(make_arrival("first", 0))
    proxy.pop_call_counts()
    await asyncio.gather(*(proxied_store.projections.put_summary(make_arrival(f"d{n}", n)) for n in range(5)))
    assert proxy.pop_call_counts()["tables"] == 1


async def test_every_ordered_query_uses_a_composite_index(proxied_store, proxy):
    """The emulator, like Cosmos DB, refuses an ORDER BY of several fields that has no composite index."""
    projections, stored = (
        proxied_store.projections,
        make_summary(processing_state=make_processing_state(location="x")),
    )
    await projections.put_summary(stored)
    for filters in ({}, {"status": "CLEARED"}, {"number": "a"}, {"state": "accepted"}, {"location": "x"}):
        assert await projections.list_page(make_listing(**filters)) == [stored]
    for key in get_args(get_type_hints(KeyRange)["key"]):
        await projections.query_range(SCOPE, KeyRange(key, 1))
    await projections.count_by_state(SCOPE)
    await projections.scan_projections("", 1)

    queries = [
        json.loads(call.body)["query"] for call in proxy.calls if call.service == "cosmos" and call.is_query
    ]
    ordered_queries = [query.split("ORDER BY") for query in queries if "ORDER BY" in query]
    assert len(ordered_queries) >= 13
    for where, order in ordered_queries:
        assert re.findall(r"(c\.[\w.]+) = ", where) == re.findall(r"c\.[\w.]+", order)[:-1]
