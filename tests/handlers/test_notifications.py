"""Documents complete even if notifications are lost, duplicated or reordered."""

import asyncio
from random import Random

import pytest

from tests.support.samples import make_simplified_invoice, make_standard_invoice


async def submit_mixed_invoices(harness):
    """Submit eight invoices with injected ZATCA faults: four for discovery, four signed by the API."""
    for kind in ("lose_answer", "down", "throttle", "drop"):
        harness.zatca.inject(kind)
    ids = []
    for number in range(4):
        build_request = make_standard_invoice if number % 2 else make_simplified_invoice
        ids.append(await harness.enqueue_invoice(build_request(f"ROW-{number}")))
        ids.append(
            (await harness.post_invoice(build_request(f"API-{number}"), headers={"Prefer": "respond-async"}))[
                "id"
            ]
        )
    return ids


async def are_all_rows_closed(harness, ids):
    return not any([(await harness.get_intake_row(id)).is_open for id in ids])


async def test_every_document_finishes_with_every_notification_dropped(harness):
    ids = await submit_mixed_invoices(harness)
    for _ in range(8):
        await harness.run_discovery()
        harness.fake_publisher.pop_pending()
        harness.clock.advance(seconds=91)

    await harness.assert_finished_once(*ids)


async def test_every_document_finishes_while_nothing_can_be_published(harness):
    for _ in range(100):
        harness.publisher.inject_fault("publish_notification")
    ids = await submit_mixed_invoices(harness)
    for _ in range(6):
        await harness.run_due_work(seconds=91)

    assert [(await harness.get_invoice(id))["status"] for id in ids] == ["CLEARED"] * 8
    assert harness.fake_publisher.published == []
    assert list(harness.count_bookings().values()) == [1] * 8


@pytest.mark.parametrize("seed", range(2))
async def test_every_document_finishes_with_notifications_duplicated_and_out_of_order(harness, seed):
    rng, pending = Random(seed), []
    ids = await submit_mixed_invoices(harness)
    while not await are_all_rows_closed(harness, ids):
        # Less than the lease, so that notifications run the steps, not discovery.
        harness.clock.advance(seconds=5)
        await harness.run_discovery()
        while (
            pending := pending
            + [n for n in harness.fake_publisher.pop_pending() if "completed" not in n.type] * 2
        ):
            rng.shuffle(pending)
            await asyncio.gather(*map(harness.deliver_notification, pending[:6]))
            del pending[:6]

    await harness.assert_finished_once(*ids)
    assert len(harness.zatca.calls()) == 8 + 4
