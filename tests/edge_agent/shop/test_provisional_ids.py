"""A new buffer changes the IDs of its offline sales when it reaches the cloud, but a POS keeps the first."""

from tests.edge_agent.shop.test_lost_buffer import disconnect_cloud, lose_buffer, reconnect_cloud, sign_amount
from tests.services.test_receipt_turnover import (
    build_prepayment_fields,
    build_sale_item,
    build_settlement_fields,
)
from tests.support.harness import OTHER_TENANT


async def test_the_cloud_finds_a_receipt_and_a_prepayment_by_the_id_that_the_pos_got(online_shop, harness):
    shop = online_shop
    await sign_amount(shop, "early", 5)
    await shop.run_sync()
    await lose_buffer(shop, "deleted")
    disconnect_cloud(shop)
    first_id = (await shop.sign_sale("advance", **build_prepayment_fields({"22/122": 122})))["receipt_id"]
    reconnect_cloud(shop)
    await shop.run_sync(minutes=1)
    settlement = await shop.sign_sale(
        "final", **build_settlement_fields([build_sale_item(122)], 122, first_id)
    )
    await shop.run_sync()
    await harness.run_due_work(minutes=1)

    receipt = await harness.send_request("GET", f"/api/v1/receipts/{first_id}")
    assert receipt["receipt_id"] == shop.get_receipt(first_id)["receipt_id"] != first_id
    settled = await harness.send_request("GET", f"/api/v1/receipts/{settlement['receipt_id']}")
    assert settled["warnings"] == []
    other_key = await harness.add_tenant(OTHER_TENANT)
    assert (await harness.send_request("GET", f"/api/v1/receipts/{first_id}", key=other_key)).status == 404
