"""On SQLite, a document's row, commit and outputs share a transaction."""

import asyncio

import pytest
from msgspec.structs import replace

from adapters.sqlite.database import Database
from services.accounts import WebhookConfig, WebhookEndpoint
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_sale, make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


async def post_sale(harness, key="order-1", **changes):
    headers = {"Idempotency-Key": key}
    return await harness.send_request("POST", "/api/v1/receipts", make_sale(**changes), headers=headers)


async def test_a_receipt_and_its_webhook_take_three_writes(harness, monkeypatch):
    await harness.add_atol_account(first_poll_seconds=0)
    endpoint = WebhookEndpoint("e1", "https://erp.example/hook", "whsec_c2VjcmV0")
    await harness.services.accounts.save_account(TENANT, "SANDBOX", WebhookConfig((endpoint,)))
    writes, enqueue_write = [], Database._enqueue_write
    monkeypatch.setattr(Database, "_enqueue_write", lambda *args: writes.append(args) or enqueue_write(*args))

    receipt = await post_sale(harness)

    assert (receipt["status"], len(writes)) == ("CLEARED", 3)
    assert (await harness.get_intake_row(receipt["id"])).status == "Pass"
    assert (await harness.send_request("GET", "/api/v1/receipts"))["receipts"] == [receipt.json]
    assert len(await harness.store.intake.list_due(TENANT, harness.clock(), 10)) == 1


async def test_concurrent_drafts_with_one_number_book_one_invoice(harness):
    requests = [make_standard_invoice(line_items=[make_line_item(quantity=1 + n % 2)]) for n in range(8)]
    responses = await asyncio.gather(*map(harness.post_invoice, requests))

    assert {tuple(response.status for response in responses[start::2]) for start in (0, 1)} == {
        (200,) * 4,
        (409,) * 4,
    }
    await harness.assert_finished_once(next(r["id"] for r in responses if r.status == 200))


async def test_a_draft_does_not_take_the_receipt_of_a_colliding_key(harness, caplog):
    await harness.add_atol_account(first_poll_seconds=0)
    keys = ["0a1b2c3d-0000-4000-8000-00000000002a", "0A1B2C3D-0000-4000-8000-00000000002A"]
    receipts = [await post_sale(harness, key) for key in keys * 2]

    assert receipts[0]["id"] == receipts[2]["id"] != receipts[1]["id"] == receipts[3]["id"]
    assert (await post_sale(harness, keys[0], pos_id="other")).status == 409
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("is_applied", [False, True])
async def test_a_draft_is_not_acknowledged_or_sent_if_its_write_fails(harness, is_applied):
    harness.store.transactions.inject_fault("create_document", after_effect=is_applied)

    assert (await harness.post_invoice(make_standard_invoice())).status == 503
    assert not harness.count_bookings()
    await harness.assert_finished_once((await harness.post_invoice(make_standard_invoice()))["id"])


async def test_the_wait_does_not_end_before_a_draft_is_stored(harness, monkeypatch):
    harness.settings.verdict_wait_seconds = 0.001
    create_document = harness.store.transactions.create_document

    async def create_slowly(*arguments):
        await asyncio.sleep(0.1)
        return await create_document(*arguments)

    monkeypatch.setattr(harness.store.transactions, "create_document", create_slowly)
    response = await harness.post_invoice(make_standard_invoice())

    assert await harness.get_intake_row(response["id"])


async def test_a_draft_that_waits_for_the_store_gets_503_after_the_timeout(harness, monkeypatch):
    harness.settings.verdict_wait_seconds = 0.001
    monkeypatch.setattr("services.documents.DRAFT_TIMEOUT_SECONDS", 0.01, raising=False)
    create_document, store_available = harness.store.transactions.create_document, asyncio.Event()

    async def create_when_available(*arguments):
        await store_available.wait()
        return await create_document(*arguments)

    monkeypatch.setattr(harness.store.transactions, "create_document", create_when_available)
    response = await asyncio.wait_for(harness.post_invoice(make_standard_invoice()), 10)
    assert response.status == 503

    store_available.set()
    await harness.services.documents.background_tasks.drain()
    await harness.assert_finished_once((await harness.post_invoice(make_standard_invoice()))["id"])


async def test_a_repeated_sale_does_not_use_the_probe_of_an_open_breaker(harness):
    await harness.add_atol_account(first_poll_seconds=0)
    assert (await post_sale(harness, "old"))["status"] == "CLEARED"
    harness.authorities.atol.inject("down", harness.settings.breaker_failures)
    for index in range(harness.settings.breaker_failures):
        await post_sale(harness, f"failed-{index}")
    harness.clock.advance(seconds=harness.settings.breaker_open_seconds)

    assert (await post_sale(harness, "old"))["status"] == "CLEARED"
    assert (await post_sale(harness, "new"))["status"] == "CLEARED"


async def test_a_stale_row_does_not_lose_the_result(harness, monkeypatch):
    update_document = harness.store.transactions.update_document

    async def update_after_lease(old_row, *arguments):
        monkeypatch.undo()
        await harness.store.intake.replace_row(old_row, replace(old_row, lease_until=None))
        return await update_document(old_row, *arguments)

    monkeypatch.setattr(harness.store.transactions, "update_document", update_after_lease)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]

    await harness.assert_finished_once(id)
    assert (await harness.get_event_types(id)).count("started") == 1
