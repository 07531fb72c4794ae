"""Ordered queries work after an upgrade, while Cosmos DB is still building the composite indexes."""

import pytest

from adapters.azure import layout
from domain.errors import ServiceUnavailableError
from projections.summary import KeyRange, Scope
from tests.support.stored import make_listing, make_summary


async def test_ordered_queries_return_the_same_results_without_composite_indexes(
    proxied_store, proxy, monkeypatch
):
    projections, scope = proxied_store.projections, Scope("shop", "SANDBOX", "invoice")
    first, second, third = (make_summary(id, f"2027-01-0{day}") for day, id in enumerate("abc", 1))
    for summary in (second, third, first):
        await projections.put_summary(summary)
    monkeypatch.setitem(layout.PROJECTIONS["indexingPolicy"], "compositeIndexes", [])

    assert await projections.list_page(make_listing(limit=2)) == [third, second]
    # The check of a credit note makes this query, so intake depends on it.
    assert await projections.list_page(make_listing(number="b")) == [second]
    assert await projections.query_range(scope, KeyRange("position", 2)) == [first, second]
    assert [stored.id for stored in await projections.scan_projections("", 2)] == ["a", "b"]
    assert sum((await projections.count_by_state(scope)).values()) == 3
    assert 400 in [call.status for call in proxy.calls]


async def test_a_query_that_is_refused_for_another_reason_fails(proxied_store, proxy):
    await proxied_store.projections.put_summary(make_summary())
    proxy.inject_fault("400", "colls/projections/docs", times=2)
    with pytest.raises(ServiceUnavailableError, match="HTTP 400"):
        await proxied_store.projections.list_page(make_listing())
