"""Minimal regression tests for defects found by the simulation or its review."""

import pytest

from domain.errors import CommandError, ServiceUnavailableError
from edge_agent.storage import operator_actions
from simulators.register import MemoryPort, Model, RegisterSimulator
from tests.adapters.test_atol import call_receipt_endpoint, post_sale
from tests.edge_agent.shop.conftest import open_shop
from tests.edge_agent.shop.harness import list_cloud_receipts
from tests.support.samples import make_standard_invoice

__all__ = ["open_shop"]

BOOKED = {"booked": True, "by": "the accountant", "reason": "it is at the OFD"}
NOT_BOOKED = {"booked": False, "by": "the accountant", "reason": "it is not at the OFD"}


async def test_listing_is_repaired_after_a_worker_fails_before_its_projection(harness):
    harness.zatca.inject("throttle", retry_after=3000)
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_discovery()
    await harness.deliver_notifications()
    harness.store.projections.inject_fault("put_summary", lambda summary, *_: summary.status == "FAILED")
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notifications()

    await harness.deliver_notification(harness.fake_publisher.published[-1])

    assert [
        (invoice["id"], invoice["status"]) for invoice in (await harness.list_invoices())["invoices"]
    ] == [(id, "FAILED")]


async def test_a_decision_that_is_sent_twice_does_not_settle_a_later_doubt(harness):
    await harness.add_atol_account()
    harness.settings.verdict_wait_seconds = 0.3
    atol = harness.authorities.atol
    atol.inject("driver_fail", booked=False)
    atol.inject("driver_fail", booked=True)
    receipt = await post_sale(harness)
    await call_receipt_endpoint(harness, receipt, "/decision", NOT_BOOKED)
    assert (await call_receipt_endpoint(harness, receipt))["in_doubt"]

    repeat = await call_receipt_endpoint(harness, receipt, "/decision", NOT_BOOKED)

    assert (repeat.status, len(atol.ledger())) == (409, 1)
    assert "in doubt again" in repeat["detail"]
    await call_receipt_endpoint(harness, receipt, "/decision", BOOKED)
    assert ((await call_receipt_endpoint(harness, receipt))["status"], len(atol.ledger())) == ("CLEARED", 1)


async def create_in_doubt_sale(harness, shop):
    await harness.add_atol_account()
    harness.authorities.atol.inject("driver_fail", booked=True)
    id = (await shop.enqueue_sale()).id
    await shop.run_sync()
    assert (await list_cloud_receipts(harness))[id]["in_doubt"]
    await shop.run_sync(minutes=1)
    return id


async def test_pos_does_not_see_a_sale_in_doubt_as_unsigned(open_shop, harness):
    shop = await open_shop(harness, has_register=False)
    id = await create_in_doubt_sale(harness, shop)

    assert shop.get_receipt(id)["status"] == "buffered"
    assert "ATOL-driver" in shop.get_receipt(id)["message"]
    with pytest.raises(CommandError, match="may be signed"):
        await operator_actions.dismiss_sale(shop.buffer, id, "sold again")


async def test_shop_receives_an_operator_decision_that_its_sale_is_signed(open_shop, harness):
    shop = await open_shop(harness, has_register=False)
    id = await create_in_doubt_sale(harness, shop)
    await call_receipt_endpoint(harness, {"receipt_id": id}, "/decision", BOOKED)

    await shop.run_sync(hours=1)
    upload_count = len(shop.transport.batches)
    await shop.run_sync(hours=1)

    assert (shop.get_receipt(id)["fiscal_state"], shop.buffer_status["unsigned"]) == ("signed", 0)
    assert len(shop.transport.batches) == upload_count


async def test_unacknowledged_receipt_is_in_doubt_after_its_drive_is_removed(open_shop, harness):
    shop = await open_shop(harness)
    id = (await shop.sign_sale())["receipt_id"]
    shop.port = MemoryPort(RegisterSimulator(Model(drive_serial="9999078900000002"), now=lambda: shop.time))
    await shop.restart()

    await shop.agent.register_monitor.run_cycle()
    await shop.run_sync()

    receipt = (await list_cloud_receipts(harness))[id]
    assert (receipt["in_doubt"], receipt["errors"][0]["code"]) == (True, "DRIVE_REMOVED")
    assert (await call_receipt_endpoint(harness, receipt, "/decision", BOOKED))["status"] == "CLEARED"
