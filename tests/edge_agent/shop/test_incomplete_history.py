"""Tests resends that the device's history lacks, or has without their results."""

from datetime import timedelta

import pytest

from edge_agent.storage import operator_actions
from services.maintenance.table_restore import TableRestore
from tests.edge_agent.shop.harness import list_cloud_receipts
from tests.edge_agent.shop.test_cloud_signer import run_sync_rounds
from tests.edge_agent.shop.test_lost_buffer import (
    deposit_cash,
    disconnect_cloud,
    lose_buffer,
    read_deposits,
    sign_amount,
)
from tests.edge_agent.shop.test_restore import build_sale_fields, copy_buffer_to_backup, list_signed_amounts


@pytest.fixture(autouse=True)
def _limit_search(monkeypatch):
    for module in ("storage.unexplained_documents", "workers.reconciliation"):
        monkeypatch.setattr(f"edge_agent.{module}.MAX_RESEND_DOCUMENTS", 2)


async def imitate_first_release(message, forward_request):
    for field in ("history", "unsigned"):
        message.pop(field, None)
    return await forward_request()


@pytest.mark.parametrize("is_resent_before_download", [False, True])
@pytest.mark.parametrize("gap", ["expired", "first release", "lost in the cloud"])
async def test_the_cloud_register_books_a_resend_once(
    open_shop, harness, database, gap, is_resent_before_download
):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False)
    shop.transport.fault = imitate_first_release if gap == "first release" else None
    ids = []
    for key in ("resent", "later"):
        ids.append((await shop.enqueue_sale(key)).id)
        await run_sync_rounds(shop, harness)
    shop.transport.fault = None
    if gap == "expired":
        harness.clock.advance(days=31)
        shop.advance_clock(days=31)
    elif gap == "lost in the cloud":
        await database.execute("DELETE FROM records WHERE kind IN ('device-history', 'device-id-key')")
    for _ in range(2):
        await lose_buffer(shop, "deleted", has_checkpoint=gap == "lost in the cloud")
        if not is_resent_before_download:
            await shop.run_sync()
    resent_id = (await shop.enqueue_sale("resent")).id
    await run_sync_rounds(shop, harness)
    resent = shop.get_receipt(resent_id)
    assert (resent["receipt_id"], resent["status"]) == (ids[0], "printed")
    assert len(harness.authorities.atol.ledger()) == 2


async def test_a_sale_from_before_the_first_contact_keeps_its_id(online_shop, harness):
    id = (await sign_amount(online_shop, "first", 10))["receipt_id"]
    await online_shop.run_sync()
    assert list(await list_cloud_receipts(harness)) == [id]


async def test_an_upgraded_buffer_adds_its_earlier_receipts_to_the_history(online_shop, monkeypatch):
    monkeypatch.setattr("edge_agent.storage.history._MAX_BACKFILL_ENTRIES", 2)
    shop = online_shop
    shop.transport.fault = imitate_first_release
    receipts = [await sign_amount(shop, str(index), 10) for index in range(5)]
    await shop.run_sync()
    shop.transport.fault = None
    await shop.database.execute("UPDATE recovery SET backfill_through = 5")
    await shop.run_sync()
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    for index, receipt in enumerate(receipts):
        assert (await sign_amount(shop, str(index), 10))["fiscal_doc"] == receipt["fiscal_doc"]


async def delete_and_rebuild_history(harness, database, *, has_streams=True):
    if has_streams:
        await harness.run_due_work()
    await database.execute("DELETE FROM records WHERE kind IN ('device-history', 'device-id-key')")
    await TableRestore(harness.services).restore_tables()


async def sign_amounts(shop, amounts):
    return [await sign_amount(shop, str(amount), amount) for amount in amounts]


@pytest.mark.parametrize("has_register", [False, True])
async def test_a_history_that_the_cloud_lost_is_rebuilt_once(open_shop, harness, database, has_register):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=has_register)

    async def submit_sales():
        ids = [(await shop.enqueue_sale(str(index))).id for index in range(4)]
        if has_register:
            await shop.agent.signing_worker.run_cycle()
        await run_sync_rounds(shop, harness)
        return [(id, shop.get_receipt(id)["fiscal_doc"]) for id in ids]

    first_receipts = await submit_sales()
    await delete_and_rebuild_history(harness, database)
    await TableRestore(harness.services).restore_tables()
    assert database.read("SELECT count(*) FROM records WHERE kind = 'device-history'") == [(1,)]
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    assert await submit_sales() == first_receipts
    assert len(shop.simulator.receipts) + len(harness.authorities.atol.ledger()) == 4


@pytest.mark.parametrize("has_streams", [False, True])
async def test_a_rebuilt_history_confirms_no_new_device(online_shop, harness, database, has_streams):
    shop = online_shop
    await sign_amount(shop, "uploaded", 5)
    await shop.run_sync()
    await sign_amount(shop, "lost", 7)
    await delete_and_rebuild_history(harness, database, has_streams=has_streams)
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    statuses = [(await sign_amount(shop, *sale))["status"] for sale in [("new", 10), ("lost", 7)]]
    assert statuses == ["printed", "buffered"]


async def test_a_rebuilt_history_raises_no_doubt_in_an_intact_buffer(online_shop, harness, database):
    shop = online_shop
    await sign_amount(shop, "first", 5)
    await shop.run_sync()
    await delete_and_rebuild_history(harness, database)
    await shop.restart()
    await shop.run_sync()
    assert shop.database.read("SELECT loss_detected_at FROM recovery") == [(None,)]


async def test_a_key_that_is_older_than_keep_days_outlasts_a_lost_buffer(online_shop, harness):
    shop = online_shop
    first = await sign_amount(shop, "old", 5)
    for amount in (10, 20, 30):
        await shop.run_sync()
        await sign_amount(shop, str(amount), amount)
    await shop.run_sync()
    harness.clock.advance(days=400)
    shop.advance_clock(days=400)
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    assert (await sign_amount(shop, "old", 5))["fiscal_doc"] == first["fiscal_doc"]


@pytest.mark.parametrize("known_by", ["buffer", "checkpoint", "cloud"])
async def test_every_receipt_after_the_last_known_one_holds_its_resend(driver_shop, known_by):
    shop = driver_shop
    await sign_amount(shop, "early", 5)
    await shop.run_sync()
    await copy_buffer_to_backup(shop)
    await sign_amounts(shop, range(10, 17))
    await lose_buffer(
        shop, "restored" if known_by == "buffer" else "deleted", has_checkpoint=known_by == "checkpoint"
    )
    if known_by != "cloud":
        disconnect_cloud(shop)
    await shop.run_sync()
    assert {receipt["status"] for receipt in await sign_amounts(shop, range(10, 17))} == {"buffered"}
    assert (await sign_amount(shop, "new", 5))["status"] == "printed"


@pytest.mark.parametrize(("is_ended", "expected_status"), [(False, "buffered"), (True, "printed")])
async def test_a_long_search_continues_between_sales_and_after_a_restart(
    shop, monkeypatch, is_ended, expected_status
):
    monkeypatch.setattr("edge_agent.workers.signing._MAX_BLOCKING_DOCUMENTS", 2)
    await sign_amount(shop, "early", 5)
    await copy_buffer_to_backup(shop)
    await sign_amounts(shop, range(10, 19))
    await lose_buffer(shop, "restored")
    assert (await sign_amount(shop, "new", 5))["status"] == "printed"
    assert shop.database.read("SELECT count(*) FROM unexplained_documents") == [(4,)]
    if is_ended:
        await operator_actions.mark_held_unsigned(shop.buffer, "Nothing is resent")
    await shop.restart()
    for _ in range(3):
        await shop.agent.signing_worker.run_cycle()
    assert (await sign_amount(shop, "10", 10))["status"] == expected_status


async def test_a_sale_that_was_uploaded_unsigned_is_held_if_the_search_cannot_reach_it(driver_shop):
    shop = driver_shop
    for amount in (10, 20, 30):
        await shop.enqueue_sale(str(amount), **build_sale_fields(amount))
    await shop.run_sync()
    await shop.agent.signing_worker.run_cycle()
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    held = await sign_amount(shop, "10", 10)
    assert "Look it up at the OFD" in held["message"]
    assert (await sign_amount(shop, "new", 10))["status"] == "printed"
    await operator_actions.mark_unsigned(shop.buffer, held["receipt_id"], "a wrong decision")
    assert (await sign_amount(shop, "10", 10))["status"] == "printed"


@pytest.mark.parametrize(("is_signed", "expected_status"), [(False, "printed"), (True, "buffered")])
async def test_a_sale_that_was_uploaded_unsigned_is_searched_for_at_any_later_time(
    online_shop, is_signed, expected_status
):
    shop = online_shop
    for index in range(3):
        await sign_amount(shop, str(index), 5)
    await shop.enqueue_sale("resent", **build_sale_fields(10))
    await shop.run_sync()
    if is_signed:
        await shop.agent.signing_worker.run_cycle()
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    for index in range(3):
        await sign_amount(shop, f"new {index}", 5)
    shop.host_skew = timedelta(days=2)
    assert (await sign_amount(shop, "resent", 10))["status"] == expected_status
    assert list_signed_amounts(shop).count(10) == 1


async def test_equal_cash_moves_that_are_both_resent_are_recorded_once_each(driver_shop):
    shop = driver_shop
    for key in ("first", "second"):
        await deposit_cash(shop, key, 100)
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    states = [(await deposit_cash(shop, key, 100)).state for key in ("first", "second", "new")]
    assert (states, await read_deposits(shop)) == (["unknown", "unknown", "recorded"], 300)
