"""A report must notice a deleted projection while documents keep arriving."""

import pytest

from adapters.azure import projections
from adapters.azure.container import CosmosContainer
from tests.support.stored import make_commit, make_summary


@pytest.mark.parametrize("store", ["azure"], indirect=True)
@pytest.mark.parametrize("is_deleted", [False, True])
async def test_arriving_documents_do_not_hide_a_deleted_projection(store, monkeypatch, is_deleted):
    async def add_document(id):
        await store.streams.append_commit(id, 1, make_commit())
        await store.projections.put_summary(make_summary(id))

    await add_document("a")
    await add_document("b")
    if is_deleted:
        await store.projections.delete_summary(make_summary("a"))
    query, arriving_ids = CosmosContainer.query_all_partitions, iter(range(100))

    async def query_after_arrival(*arguments):
        await add_document(f"new-{next(arriving_ids)}")
        return await query(*arguments)

    monkeypatch.setattr(CosmosContainer, "query_all_partitions", query_after_arrival)
    monkeypatch.setattr(projections, "PROJECTION_DELAY_SECONDS", 0)

    assert await store.projections.is_complete() is not is_deleted
