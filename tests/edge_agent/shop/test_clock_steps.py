"""Tests sales that are accepted while the host's clock is wrong."""

from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from edge_agent.timing import get_system_uptime
from tests.edge_agent.shop.harness import list_cloud_receipts
from tests.edge_agent.shop.test_cloud_signer import run_sync_rounds


async def boot_with_skew(shop, **skew):
    shop.host_skew = timedelta(**skew)
    await shop.restart()


@pytest.mark.parametrize("skew_days", [-400, -1, 400])
@pytest.mark.parametrize("has_register", [False, True])
async def test_a_sale_is_not_late_because_the_clock_was_corrected(
    open_shop, harness, has_register, skew_days
):
    await harness.add_atol_account()
    shop = await open_shop(harness, has_register=has_register)
    await boot_with_skew(shop, days=skew_days)
    ids, sold_at = [(await shop.enqueue_sale()).id], shop.time
    shop.host_skew = timedelta()
    ids.append((await shop.enqueue_sale()).id)
    if has_register:
        await shop.agent.signing_worker.run_cycle()
    await run_sync_rounds(shop, harness)
    cloud_receipts = await list_cloud_receipts(harness)
    for id in ids:
        assert not shop.get_receipt(id)["fiscal_doc"].is_correction
        for receipt in (shop.get_receipt(id), cloud_receipts[id]):
            assert abs(datetime.fromisoformat(receipt["sold_at"]) - sold_at) < timedelta(minutes=1)


@pytest.mark.parametrize(("boot_id", "expected_shift_days"), [("first", 400), ("second", 0)])
async def test_a_correction_between_runs_moves_the_sales_of_its_boot_once(shop, boot_id, expected_shift_days):
    earlier_receipt = await shop.enqueue_sale()
    shop.timing = replace(shop.timing, boot_id="first")
    await boot_with_skew(shop, days=-400)
    receipt = await shop.enqueue_sale()
    shop.timing = replace(shop.timing, boot_id=boot_id)
    for _ in range(2):
        await boot_with_skew(shop)
        await shop.enqueue_sale()
    shift = datetime.fromisoformat(shop.get_receipt(receipt.id)["sold_at"]) - datetime.fromisoformat(
        receipt.sold_at
    )
    assert shift.total_seconds() == pytest.approx(expected_shift_days * 86_400, abs=1)
    assert shop.get_receipt(earlier_receipt.id)["sold_at"] == earlier_receipt.sold_at


async def test_a_step_does_not_move_a_sale_of_an_earlier_run(shop):
    receipt = await shop.enqueue_sale()
    await boot_with_skew(shop, days=-400)
    shop.host_skew = timedelta()
    await shop.agent.signing_worker.run_cycle()
    assert shop.get_receipt(receipt.id)["sold_at"] == receipt.sold_at


@pytest.mark.parametrize("is_corrected", [False, True])
async def test_a_late_sale_on_a_slow_clock_corrects_the_day_of_the_sale(shop, is_corrected):
    await boot_with_skew(shop, days=-400)
    await shop.enqueue_sale()
    sale_date = shop.time.date()
    shop.advance_clock(days=1)
    if is_corrected:
        shop.host_skew = timedelta()
    await shop.agent.signing_worker.run_cycle()
    assert [receipt.tags[1178] for receipt in shop.simulator.receipts] == [str(sale_date)]


def test_the_system_uptime_is_not_the_time_of_day():
    assert 0 < get_system_uptime() <= get_system_uptime() < timedelta(days=3650).total_seconds()
