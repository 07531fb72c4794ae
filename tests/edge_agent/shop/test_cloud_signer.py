"""Tests that a shop without a register never causes ATOL to book a sale twice."""

import pytest

from domain.errors import CommandError
from edge_agent.storage import operator_actions
from services.actions import Action, apply_action, apply_bulk_action
from services.maintenance.verify import verify_store
from services.queries.action_items import list_action_items
from services.queries.search import DocumentFilter, count_matches
from tests.edge_agent.shop.harness import clear_arrivals, list_cloud_receipts
from tests.edge_agent.shop.test_sync import build_corruption_fault
from tests.support.harness import TENANT


@pytest.fixture
async def shop(open_shop, harness):
    await harness.add_atol_account()
    return await open_shop(harness, has_register=False)


async def run_sync_rounds(shop, harness):
    for _ in range(4):
        await shop.run_sync(minutes=11)
        await harness.run_due_work(minutes=11)


async def create_refused_sale(shop, harness):
    harness.authorities.atol.inject("error", code=32)
    id = (await shop.enqueue_sale()).id
    await run_sync_rounds(shop, harness)
    assert shop.get_receipt(id)["status"] == "refused"
    return id


async def retry_in_cloud(harness, id):
    document = (await list_cloud_receipts(harness))[id]["id"]
    return await apply_action(
        harness.services.documents, TENANT, "SANDBOX", document, Action("retry", "me", "mended")
    )


async def delete_cloud_sales(shop, harness, database):
    """Simulate restoring the cloud from a backup made before the shop's first sale."""
    for table in ("intake", "commits", "projections"):
        await database.execute(f"DELETE FROM {table}")
    await clear_arrivals(harness, shop)


async def test_a_restored_cloud_records_a_signed_sale_as_signed(shop, harness, database):
    id = await create_refused_sale(shop, harness)
    await retry_in_cloud(harness, id)
    await run_sync_rounds(shop, harness)
    await delete_cloud_sales(shop, harness, database)
    call_count = len(harness.authorities.atol.calls())
    await run_sync_rounds(shop, harness)

    receipt, (booking,) = (await list_cloud_receipts(harness))[id], harness.authorities.atol.ledger()
    assert (receipt["status"], receipt["fiscal_doc"]["fiscal_sign"]) == ("CLEARED", booking["fiscal_sign"])
    assert len(harness.authorities.atol.calls()) == call_count
    assert (await verify_store(harness.store, harness.clock())).errors == []


async def test_a_restored_cloud_does_not_register_a_refused_sale(shop, harness, database):
    id = await create_refused_sale(shop, harness)
    await delete_cloud_sales(shop, harness, database)
    await run_sync_rounds(shop, harness)

    assert ((await list_cloud_receipts(harness))[id]["status"], shop.get_receipt(id)["status"]) == (
        "REJECTED",
        "refused",
    )
    assert harness.authorities.atol.ledger() == []


async def test_a_restored_cloud_marks_a_retried_sale_as_in_doubt(shop, harness, database):
    id = await create_refused_sale(shop, harness)
    await retry_in_cloud(harness, id)
    await shop.run_sync(minutes=11)
    await harness.run_due_work(minutes=1)
    await delete_cloud_sales(shop, harness, database)
    await run_sync_rounds(shop, harness)

    assert ((await list_cloud_receipts(harness))[id]["in_doubt"], shop.get_receipt(id)["status"]) == (
        True,
        "buffered",
    )
    assert len(harness.authorities.atol.ledger()) == 1


async def create_failed_sale(shop, harness):
    async def raise_error(*_):
        raise LookupError("a fault")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("adapters.russia.atol_route.AtolRoute.prepare_submission", raise_error)
        id = (await shop.enqueue_sale()).id
        while shop.get_receipt(id)["status"] != "refused":
            await run_sync_rounds(shop, harness)
    return id


@pytest.mark.parametrize("create_unsigned_sale", [create_refused_sale, create_failed_sale])
async def test_a_refused_sale_is_never_retried_by_filter_nor_at_all_once_dismissed(
    shop, harness, create_unsigned_sale
):
    id, document_filter = (
        await create_unsigned_sale(shop, harness),
        DocumentFilter(TENANT, "SANDBOX", states=("rejected", "failed")),
    )
    (action_item,) = await list_action_items(harness.store, TENANT, "SANDBOX", harness.clock())
    assert "whether it was sold again" in action_item.advice
    assert [
        result
        async for result in apply_bulk_action(
            harness.services.documents, document_filter, Action("retry", "me", "")
        )
    ] == []

    await operator_actions.dismiss_sale(shop.buffer, id, "sold again")
    await run_sync_rounds(shop, harness)
    assert "It is dismissed" in (await retry_in_cloud(harness, id)).message
    upload_count = len(shop.transport.batches)
    await run_sync_rounds(shop, harness)
    assert (len(shop.transport.batches), harness.authorities.atol.ledger()) == (upload_count, [])


async def test_a_dismissal_is_uploaded_again_to_a_restored_cloud(shop, harness, database):
    await operator_actions.dismiss_sale(shop.buffer, await create_refused_sale(shop, harness), "sold again")
    await run_sync_rounds(shop, harness)
    await delete_cloud_sales(shop, harness, database)
    await run_sync_rounds(shop, harness)

    assert await count_matches(harness.store, DocumentFilter(TENANT, "SANDBOX", states=("dismissed",))) == 1
    assert harness.authorities.atol.ledger() == []


async def test_a_dismissed_sale_that_the_cloud_signs_raises_an_alert_until_acknowledged(shop, harness):
    id = await create_refused_sale(shop, harness)
    await retry_in_cloud(harness, id)
    await operator_actions.dismiss_sale(shop.buffer, id, "sold again")
    await run_sync_rounds(shop, harness)
    shop.advance_clock(days=40)
    await shop.agent.prune_buffer()
    await shop.restart()

    assert (shop.get_receipt(id)["status"], id in shop.alerts["signed_after_dismissal"]) == ("printed", True)
    assert [
        bool(shop.buffer.load_sale(sale)) for sale in operator_actions.iter_unsigned_sales(shop.buffer)
    ] == [True]
    await operator_actions.acknowledge_signed_sale(shop.buffer, id, "refunded")
    assert "signed_after_dismissal" not in shop.alerts


async def test_a_resolved_dead_letter_that_the_cloud_may_have_signed_is_unknown(open_shop, harness):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False, max_attempts=1)
    id = (await shop.enqueue_sale()).id
    await shop.run_sync()
    shop.transport.fault = build_corruption_fault(1)
    await run_sync_rounds(shop, harness)
    await operator_actions.resolve_dead_letter(shop.buffer, id, "Gave up.")

    record = shop.get_receipt(id)
    assert (record["status"], len(harness.authorities.atol.ledger())) == ("unknown", 1)
    assert record["message"].startswith("It is unknown whether")
    with pytest.raises(CommandError, match="may be signed"):
        await operator_actions.dismiss_sale(shop.buffer, id, "Sold again.")
