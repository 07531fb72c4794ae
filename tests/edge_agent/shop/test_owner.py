"""A buffer's sales go to one tenant, environment and device, whatever key the agent is given."""

import pytest

from adapters.transport import TransportError
from services.projection_repair import refresh_open_projections
from services.queries.search import DocumentFilter, count_matches
from services.shops import list_shop_records
from tests.edge_agent.shop.harness import list_cloud_receipts
from tests.support.harness import TENANT


async def switch_key(harness, shop, tenant=TENANT, environment="SANDBOX", device="shop-1"):
    key = await harness.services.accounts.keys.issue_key(tenant, environment, device=device)
    await shop.connect(harness.transport, harness.url, key)
    for _ in range(25):
        await shop.run_sync(seconds=61)


async def count_cloud_documents(harness, tenant, environment):
    await refresh_open_projections(harness.store, tenant)
    return await count_matches(harness.store, DocumentFilter(tenant, environment))


@pytest.mark.parametrize(
    "other_owner",
    [("other", "SANDBOX", "shop-1"), (TENANT, "SIMULATION", "shop-1"), (TENANT, "SANDBOX", "shop-2")],
)
async def test_another_owners_key_is_an_outage_even_if_the_first_response_was_lost(
    online_shop, harness, other_owner
):
    async def drop_response(message, forward_request):
        await forward_request()
        raise TransportError("timed out", may_have_arrived=True)

    ids, online_shop.transport.fault = await online_shop.sign_sales(1), drop_response
    await online_shop.run_sync()
    ids += await online_shop.sign_sales(1)
    await switch_key(harness, online_shop, *other_owner)

    assert f"belongs to the device shop-1 of {TENANT} in SANDBOX" in online_shop.alerts["cloud_offline"]
    assert [online_shop.get_receipt(id)["retry_count"] for id in ids] == [0, 0]
    assert await count_cloud_documents(harness, *other_owner[:2]) == (other_owner[:2] == (TENANT, "SANDBOX"))

    await switch_key(harness, online_shop)
    assert ((await list_cloud_receipts(harness)).keys(), online_shop.buffer_status["pending"]) == (
        set(ids),
        0,
    )


async def test_a_heartbeat_with_another_owners_key_requeues_nothing(online_shop, harness):
    await online_shop.sign_sale()
    await online_shop.run_sync()
    await switch_key(harness, online_shop, environment="PRODUCTION")

    assert (
        online_shop.transport.batches,
        await list_shop_records(harness.store.records, TENANT, "PRODUCTION"),
    ) == ([], [])
    assert "empty --data directory" in online_shop.alerts["cloud_offline"]


async def test_a_sandbox_never_uploads_to_production(shop, harness):
    await shop.sign_sale()
    await switch_key(harness, shop, environment="PRODUCTION")
    assert "Give it a SANDBOX key" in shop.alerts["cloud_offline"]
    assert await count_cloud_documents(harness, TENANT, "PRODUCTION") == 0

    await switch_key(harness, shop)
    assert shop.buffer_status["synced"] == 1


async def test_a_wrong_key_can_be_changed_before_the_first_sale(shop, harness):
    await switch_key(harness, shop, device="shop-2")
    await shop.sign_sale()
    await switch_key(harness, shop)
    assert shop.buffer_status["synced"] == 1


async def test_a_real_shops_sales_never_go_to_the_test_cloud_register(open_shop, harness):
    shop = await open_shop(has_register=False)
    await shop.database.execute("UPDATE installation SET sandbox = 0")
    await shop.enqueue_sale()
    await switch_key(harness, shop)
    assert "Give the agent a PRODUCTION key" in shop.alerts["cloud_offline"]
    assert await count_cloud_documents(harness, TENANT, "SANDBOX") == 0

    await switch_key(harness, shop, environment="PRODUCTION")
    assert await count_cloud_documents(harness, TENANT, "PRODUCTION") == 1
