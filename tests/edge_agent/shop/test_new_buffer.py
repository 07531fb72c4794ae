"""Tests that a new buffer holds a sale only for a receipt that may be a lost buffer's."""

import shutil
from pathlib import Path

import pytest

from edge_agent.settings import EdgeSettings
from edge_agent.storage import operator_actions
from edge_agent.storage.buffer import NewSale
from edge_agent.storage.recovery_state import read_recovery_state
from fiscalflow.runtime.edge_buffer import open_locked_buffer, track_checkpoint
from tests.edge_agent.shop.test_lost_buffer import (
    deposit_cash,
    disconnect_cloud,
    lose_buffer,
    read_deposits,
    reconnect_cloud,
    sign_amount,
)
from tests.edge_agent.shop.test_restore import list_signed_amounts, sign_sale_externally


@pytest.mark.parametrize("has_cloud", [False, True])
async def test_a_resend_long_after_a_lost_disk_is_held_if_no_cloud_responds(open_shop, harness, has_cloud):
    shop = await open_shop(harness if has_cloud else None)
    await sign_amount(shop, "resent", 10)
    await deposit_cash(shop, "resent", 100)
    shop.advance_clock(hours=5)
    await lose_buffer(shop, "deleted")
    if has_cloud:
        disconnect_cloud(shop)
        await shop.run_sync()
    await sign_amount(shop, "other", 20)
    shop.advance_clock(hours=1)
    for key in ("equal", "resent"):
        await sign_amount(shop, key, 10)
    move = await deposit_cash(shop, "resent", 100)
    assert (list_signed_amounts(shop), move.state, await read_deposits(shop)) == ([10, 20], "unknown", 100)


async def test_a_heartbeat_of_a_buffer_that_never_uploaded_shows_that_the_device_is_not_new(online_shop):
    shop = online_shop
    await shop.run_sync()
    await sign_amount(shop, "lost", 7)
    await lose_buffer(shop, "deleted")
    await shop.run_sync()
    statuses = [(await sign_amount(shop, *sale))["status"] for sale in [("new", 10), ("lost", 7)]]
    assert statuses == ["printed", "buffered"]


async def test_one_command_ends_the_holds_of_a_new_shop_without_a_cloud(shop):
    await sign_sale_externally(shop, 10)
    assert (await sign_amount(shop, "first", 10))["status"] == "buffered"
    await operator_actions.mark_held_unsigned(shop.buffer, "A new installation")
    await sign_amount(shop, "second", 10)
    assert (list_signed_amounts(shop), shop.alerts) == ([10, 10, 10], {})


async def test_a_new_shop_that_is_offline_holds_a_matching_sale_until_the_cloud_responds(online_shop):
    shop = online_shop
    await sign_sale_externally(shop, 10)
    disconnect_cloud(shop)
    await shop.run_sync()
    held = await sign_amount(shop, "possible resend", 10)
    assert held["status"] == "buffered"

    reconnect_cloud(shop)
    await shop.run_sync(minutes=1)
    await shop.agent.signing_worker.run_cycle()
    assert shop.get_receipt(held["receipt_id"])["status"] == "printed"


@pytest.mark.parametrize("loss_count", [1, 2])
async def test_a_receipt_from_before_the_first_installation_holds_nothing(online_shop, loss_count):
    shop = online_shop
    await sign_sale_externally(shop, 10)
    await shop.run_sync()
    await sign_amount(shop, "uploaded", 5)
    await shop.run_sync()
    await sign_amount(shop, "lost", 7)
    for _ in range(loss_count):
        await lose_buffer(shop, "deleted", has_checkpoint=True)
        await shop.run_sync()
        await shop.agent.signing_worker.run_cycle()
    statuses = [(await sign_amount(shop, *sale))["status"] for sale in [("new", 10), ("lost", 7)]]
    assert statuses == ["printed", "buffered"]


async def test_a_buffer_that_only_seemed_to_be_the_first_passes_no_start_on(online_shop):
    shop = online_shop
    await sign_amount(shop, "uploaded", 5)
    await shop.run_sync()
    await sign_amount(shop, "lost", 7)
    await lose_buffer(shop, "deleted")
    await shop.agent.signing_worker.run_cycle()
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    await shop.run_sync()
    assert (await sign_amount(shop, "lost", 7))["status"] == "buffered"


@pytest.mark.parametrize(("is_drained", "expected_status"), [(True, "printed"), (False, "buffered")])
async def test_a_change_of_owner_holds_nothing_once_all_was_uploaded(
    online_shop, harness, is_drained, expected_status
):
    shop = online_shop
    await sign_amount(shop, "rehearsal", 10)
    await shop.run_sync()
    if not is_drained:
        await sign_amount(shop, "lost", 10)
    await shop.connect(harness.transport, harness.url, await harness.add_device("other"))
    await lose_buffer(shop, "deleted", has_checkpoint=True)
    await shop.run_sync()
    assert (await sign_amount(shop, "first", 10))["status"] == expected_status
    await shop.run_sync()
    assert shop.buffer_status["pending"] == 0


@pytest.mark.parametrize(
    ("is_sandbox", "is_used", "is_loss"), [(False, True, True), (True, True, False), (False, False, False)]
)
async def test_deleting_a_sandbox_or_an_unused_buffer_is_no_loss(is_sandbox, is_used, is_loss):
    settings = EdgeSettings(data=Path("data"), checkpoint_directory=Path("checkpoints"))
    for sandbox in (is_sandbox, False):
        shutil.rmtree(settings.data, ignore_errors=True)
        async with (
            open_locked_buffer(settings, sandbox=sandbox) as buffer,
            track_checkpoint(settings, buffer, lambda: None),
        ):
            loss_detected_at = read_recovery_state(buffer.database).loss_detected_at
            if is_used:
                await buffer.add_sales([NewSale("key", b"", b"{}", "POS")], "register")
    assert (loss_detected_at is not None) == is_loss
