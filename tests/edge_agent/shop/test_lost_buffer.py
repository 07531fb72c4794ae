"""Tests that a POS which resends after the loss or restore of a buffer gets its first receipt."""

from datetime import timedelta
from decimal import Decimal
from unittest.mock import patch

import pytest

from adapters.transport import TransportError
from domain.device_history import HISTORY_PATH
from edge_agent.cashier import CashierService
from edge_agent.register import CashMove
from edge_agent.register.atol.client import WebRequestsClient
from edge_agent.storage import operator_actions
from edge_agent.storage.buffer import BUFFER_FILE
from edge_agent.storage.checkpoint import detect_loss, get_positions
from services.maintenance.verify import verify_store
from simulators.web_requests import TaskFault, TaskFaultKind
from tests.domain.russia.sales import build_sale_json
from tests.edge_agent.shop.harness import list_cloud_receipts, raise_timeout
from tests.edge_agent.shop.test_cloud_signer import run_sync_rounds
from tests.edge_agent.shop.test_restore import (
    build_sale_fields,
    copy_buffer_to_backup,
    list_signed_amounts,
    restore_buffer,
    sign_sale_externally,
)

each_loss = pytest.mark.parametrize("loss", ["deleted", "restored"])


async def lose_buffer(shop, loss, *, has_checkpoint=False):
    checkpoint = get_positions(shop.buffer, None)
    if loss == "restored":
        await restore_buffer(shop)
    else:
        await shop.close()
        (shop.directory / BUFFER_FILE).unlink()
        await shop.restart()
    if has_checkpoint:
        await detect_loss(shop.buffer, checkpoint)


def disconnect_cloud(shop):
    async def refuse_connection(*arguments):
        raise TransportError("could not connect", may_have_arrived=False)

    shop.transport.send_request = refuse_connection


def reconnect_cloud(shop):
    del shop.transport.send_request


async def sign_amount(shop, key, amount):
    return await shop.sign_sale(key, **build_sale_fields(amount))


async def deposit_cash(shop, key, amount):
    await CashierService(shop.agent).move_cash(key, CashMove("cash_in", Decimal(amount)), wait=False)
    await shop.agent.signing_worker.run_cycle()
    return shop.agent.signing_worker.cash_queue.find_by_key(key)


async def read_deposits(shop):
    return (await shop.agent.register.read_totals()).cash_in


@each_loss
async def test_a_resend_at_startup_gets_the_first_receipt(driver_shop, harness, loss):
    shop = driver_shop
    await sign_amount(shop, "early", 5)
    await copy_buffer_to_backup(shop)
    async with shop.serve_api() as pos:
        first = await pos.post_sale("resent")
        await pos.post("buffer/sync")
    await lose_buffer(shop, loss)
    async with shop.serve_api() as pos:
        assert (await pos.post_sale("resent")).json == first.json
        assert (await pos.post_sale("equal sale", build_sale_json()))["status"] == "printed"
        await pos.post("buffer/sync")
    await harness.run_due_work()
    receipts = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
    assert (len(shop.simulator.receipts), len(receipts), shop.alerts) == (3, 3, {})
    assert (await verify_store(harness.store, harness.clock())).errors == []


@each_loss
async def test_offline_only_a_matching_sale_is_held_until_the_download(driver_shop, loss):
    shop = driver_shop
    await sign_amount(shop, "early", 5)
    await copy_buffer_to_backup(shop)
    first = await sign_amount(shop, "resent", 10)
    await shop.run_sync()
    await lose_buffer(shop, loss)
    disconnect_cloud(shop)
    await shop.run_sync()
    results = [await sign_amount(shop, *sale) for sale in [("equal", 10), ("resent", 10), ("other", 20)]]
    assert [result["status"] for result in results] == ["buffered", "buffered", "printed"]

    reconnect_cloud(shop)
    await shop.run_sync(minutes=1)
    await shop.agent.signing_worker.run_cycle()
    resent = shop.get_receipt(results[1]["receipt_id"])
    assert (resent["receipt_id"], resent["fiscal_doc"]) == (first["receipt_id"], first["fiscal_doc"])
    assert (list_signed_amounts(shop), shop.alerts) == ([5, 10, 20, 10], {})


@each_loss
async def test_a_resend_that_was_never_uploaded_is_held_with_its_document(driver_shop, loss):
    shop = driver_shop
    await sign_amount(shop, "early", 5)
    await shop.agent.register.z_report()
    await copy_buffer_to_backup(shop)
    first = await sign_amount(shop, "resent", 10)
    await sign_amount(shop, "last", 7)
    shop.advance_clock(days=3)
    await lose_buffer(shop, loss, has_checkpoint=True)
    await shop.run_sync()
    held = await sign_amount(shop, "resent", 10)
    assert (held["status"], "sales_held" in shop.alerts) == ("buffered", True)

    assert await operator_actions.mark_held_signed(shop.buffer, "restored") == 1
    assert shop.get_receipt(held["receipt_id"])["fiscal_doc"] == first["fiscal_doc"]
    assert (await sign_amount(shop, "equal", 10))["status"] == "printed"


async def test_an_unexplained_receipt_expires_by_both_time_and_document_count(shop, monkeypatch):
    monkeypatch.setattr("edge_agent.storage.unexplained_documents.MAX_RESEND_DOCUMENTS", 2)
    await sign_amount(shop, "lost", 7)
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    await sign_amount(shop, "other", 5)
    shop.host_skew = timedelta(hours=25)
    assert (await sign_amount(shop, "after a clock jump", 7))["status"] == "buffered"
    await sign_amount(shop, "another", 5)
    assert (await sign_amount(shop, "later", 7))["status"] == "printed"


async def test_a_late_upload_of_a_lost_buffer_does_not_double_its_resend(open_shop, harness):
    async def delay_upload(message, forward_request):
        if message.get("receipts"):
            delayed_requests.append(forward_request)
        await raise_timeout(message, forward_request)

    await harness.add_atol_account()
    shop, delayed_requests = await open_shop(harness, has_register=False), []
    first_id = (await shop.enqueue_sale("1")).id
    shop.transport.fault = delay_upload
    await shop.run_sync()
    shop.transport.fault = None
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    await delayed_requests[0]()
    resent_id = (await shop.enqueue_sale("1")).id
    await run_sync_rounds(shop, harness)
    assert (shop.get_receipt(resent_id)["receipt_id"], len(harness.authorities.atol.ledger())) == (
        first_id,
        1,
    )


async def test_the_waiting_sales_of_a_backup_get_their_results_from_the_history(online_shop):
    shop = online_shop
    await sign_amount(shop, "early", 5)
    signed, dismissed = [await shop.enqueue_sale(key) for key in ("signed", "dismissed")]
    await copy_buffer_to_backup(shop)
    await operator_actions.dismiss_sale(shop.buffer, dismissed.id, "rung twice")
    await shop.agent.signing_worker.run_cycle()
    await shop.run_sync()
    await restore_buffer(shop)
    await shop.run_sync()
    await shop.agent.signing_worker.run_cycle()
    assert [shop.get_receipt(receipt.id)["status"] for receipt in (signed, dismissed)] == [
        "printed",
        "refused",
    ]
    assert len(shop.simulator.receipts) == 2


async def test_a_resend_that_an_operator_settles_offline_is_one_receipt_in_the_cloud(online_shop, harness):
    shop = online_shop
    first = await sign_amount(shop, "resent", 10)
    await shop.run_sync()
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    await sign_amount(shop, "resent", 10)
    assert await operator_actions.mark_held_signed(shop.buffer, "restored") == 1
    await shop.run_sync()
    assert (list(await list_cloud_receipts(harness)), shop.alerts) == ([first["receipt_id"]], {})


async def test_a_copy_that_is_restored_twice_still_holds_a_resend(shop):
    await copy_buffer_to_backup(shop)
    await sign_amount(shop, "resent", 10)
    shop.advance_clock(days=1)
    for _ in range(2):
        await lose_buffer(shop, "restored", has_checkpoint=True)
    assert (await sign_amount(shop, "resent", 10))["status"] == "buffered"


async def test_a_new_device_on_a_used_register_holds_nothing(online_shop):
    await sign_sale_externally(online_shop, 10)
    await online_shop.run_sync()
    assert (await sign_amount(online_shop, "first", 10))["status"] == "printed"


async def test_a_lost_upload_response_and_a_restart_raise_no_doubt(online_shop):
    async def lose_response(message, forward_request):
        await forward_request()
        await raise_timeout(message, forward_request)

    shop = online_shop
    await sign_amount(shop, "first", 10)
    await deposit_cash(shop, "first", 100)
    shop.transport.fault = lose_response
    await shop.run_sync()
    shop.transport.fault, checkpoint = None, get_positions(shop.buffer, None)
    await shop.restart()
    await detect_loss(shop.buffer, checkpoint)
    await shop.run_sync(minutes=2)
    assert shop.database.read("SELECT loss_detected_at FROM recovery") == [(None,)]
    assert (await sign_amount(shop, "second", 10))["status"] == "printed"


@each_loss
@pytest.mark.parametrize("is_resent_before_download", [False, True])
async def test_the_cloud_register_books_a_resend_once(open_shop, harness, loss, is_resent_before_download):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=False)
    await copy_buffer_to_backup(shop)
    first_id = (await shop.enqueue_sale("1")).id
    await run_sync_rounds(shop, harness)
    first = shop.get_receipt(first_id)
    await lose_buffer(shop, loss)
    if not is_resent_before_download:
        await shop.run_sync()
    resent_id = (await shop.enqueue_sale("1")).id
    await run_sync_rounds(shop, harness)
    resent = shop.get_receipt(resent_id)
    assert (resent["receipt_id"], resent["fiscal_doc"]) == (first_id, first["fiscal_doc"])
    assert len(harness.authorities.atol.ledger()) == 1


@each_loss
@pytest.mark.parametrize(("is_uploaded", "expected_state"), [(True, "recorded"), (False, "unknown")])
async def test_a_resent_cash_move_is_recorded_once(driver_shop, loss, is_uploaded, expected_state):
    shop = driver_shop
    await copy_buffer_to_backup(shop)
    await deposit_cash(shop, "resent", 100)
    if is_uploaded:
        await shop.run_sync()
    await lose_buffer(shop, loss, has_checkpoint=not is_uploaded)
    await shop.run_sync()
    assert (await deposit_cash(shop, "resent", 100)).state == expected_state
    assert await read_deposits(shop) == 100
    assert (await deposit_cash(shop, "new", 100)).state == "recorded"


@pytest.mark.parametrize("has_checkpoint", [False, True])
async def test_a_cash_move_that_waited_in_a_backup_is_not_recorded_again(driver_shop, has_checkpoint):
    shop = driver_shop
    await CashierService(shop.agent).move_cash("move", CashMove("cash_in", Decimal(100)), wait=False)
    await copy_buffer_to_backup(shop)
    cash_in_drawer = Decimal((await deposit_cash(shop, "move", 100)).cash_in_drawer)
    if has_checkpoint:
        await shop.agent.register.z_report()
    await lose_buffer(shop, "restored", has_checkpoint=has_checkpoint)
    assert (await deposit_cash(shop, "move", 100)).state == "unknown"
    assert (await shop.agent.register.read_totals()).cash_in_drawer == cash_in_drawer


async def test_the_history_is_paged_recent_first_and_private_to_its_device(online_shop, harness, monkeypatch):
    monkeypatch.setattr("services.device_history.MAX_DOWNLOAD_ENTRIES", 2)
    shop = online_shop
    for index in range(9):
        await sign_amount(shop, str(index), 10 + index)
        await shop.run_sync()
        if index == 3:
            harness.clock.advance(days=31)
    await lose_buffer(shop, "deleted")
    sql = "SELECT number FROM recovered_sales ORDER BY 1"
    await shop.agent.sync_worker.sync_now()
    assert [number for (number,) in shop.database.read(sql)] == shop.document_numbers[3:]
    for _ in range(2):
        await shop.run_sync()
    assert [number for (number,) in shop.database.read(sql)] == shop.document_numbers
    assert not shop.agent.sync_worker.history.has_skipped_pages
    response = await harness.send_request("GET", HISTORY_PATH, None, await harness.add_device("other"))
    assert (response["entries"], response["is_complete"]) == ([], True)


@pytest.mark.parametrize("driver_shop", ["atol"], indirect=True)
async def test_a_resend_is_held_if_a_task_of_the_lost_buffer_signs_after_the_startup_search(driver_shop):
    shop = driver_shop
    await sign_amount(shop, "early", 5)
    await shop.run_sync()
    shop.simulator.faults.append(TaskFault(TaskFaultKind.REQUEST_DELAYED, "sell", seconds=30))
    # The agent stops before it can fence the task.
    with patch.object(WebRequestsClient, "fence_task", side_effect=SystemError), pytest.raises(SystemError):
        await sign_amount(shop, "resent", 10)
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    await shop.run_sync()
    await shop.agent.signing_worker.run_cycle()
    shop.advance_clock(minutes=1)

    resent = await sign_amount(shop, "resent", 10)
    await sign_amount(shop, "new", 20)

    assert (resent["fiscal_state"], list_signed_amounts(shop)) == ("in_doubt", [5, 10, 20])
