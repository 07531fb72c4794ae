"""Backoff, the attempt limit, the circuit breaker, and documents in doubt."""

import asyncio
from datetime import datetime

import pytest

from domain.workflow.events import AttemptFailed, DeliveryStarted
from tests.support.harness import OTHER_TENANT, match_commit_with
from tests.support.samples import make_simplified_invoice, make_standard_invoice


async def load_failures(harness, id):
    commits = await harness.store.streams.load_commits(id)
    return [event for commit in commits for event in commit if isinstance(event, AttemptFailed)]


async def create_in_doubt_invoice(harness, fault="lose_answer"):
    harness.zatca.inject(fault)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work(hours=23, minutes=1)
    return id


async def post_decision(harness, id, booked):
    decision = {"booked": booked, "by": "the duty engineer", "reason": "checked in the portal"}
    return await harness.send_request("POST", f"/api/v1/invoices/{id}/decision", decision)


async def test_backoff_doubles_with_jitter_up_to_its_cap_and_an_outage_does_not_count_as_an_attempt(harness):
    harness.settings.max_attempts, harness.settings.backoff_max_seconds = 2, 20
    harness.zatca.inject("down", times=6)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    for _ in range(6):
        await harness.run_due_work(seconds=21)

    delays = [
        (failure.next_attempt_at - failure.at).total_seconds() for failure in await load_failures(harness, id)
    ]
    assert all(
        max_delay / 2 <= delay < max_delay
        for delay, max_delay in zip(delays, [2, 4, 8, 16, 20, 20], strict=True)
    )
    assert delays[4] != delays[5]
    await harness.assert_finished_once(id)


@pytest.mark.parametrize("status", [200, 403, 404])
async def test_an_invalid_gateway_response_does_not_count_as_an_attempt(harness, status):
    harness.settings.max_attempts = 1
    harness.zatca.inject("status", status=status, body="<html>", times=2)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    for _ in range(2):
        await harness.run_due_work(minutes=1)

    await harness.assert_finished_once(id)


async def test_nothing_is_sent_before_it_is_due(harness):
    harness.settings.backoff_first_seconds = 60
    harness.zatca.inject("down")
    await harness.post_invoice(make_standard_invoice())
    await harness.run_due_work(seconds=20)
    await harness.post_invoice(make_standard_invoice())

    assert len(harness.zatca.calls()) == 1


async def test_a_repeated_error_stops_at_max_attempts_and_a_retry_resets_the_count(harness, monkeypatch):
    harness.settings.max_attempts = 3
    with monkeypatch.context() as patch:
        patch.setattr("adapters.zatca.routes.prepare_invoice", lambda *_: 1 / 0)
        id = (await harness.post_invoice(make_standard_invoice()))["id"]
        for _ in range(4):
            await harness.run_due_work(minutes=6)

    invoice = await harness.get_invoice(id)
    assert (invoice["status"], invoice["next_attempt_at"], invoice["in_doubt"]) == ("FAILED", None, False)
    assert (len(await load_failures(harness, id)), (await harness.get_intake_row(id)).status) == (3, "Fail")
    await harness.retry_invoice(id)
    await harness.assert_finished_once(id)


async def test_reaching_max_attempts_after_an_unconfirmed_delivery_ends_in_doubt(harness):
    harness.settings.max_attempts = 2
    harness.zatca.inject("status", status=400, body={}, times=2)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work(minutes=1)
    await harness.run_due_work(hours=1)
    invoice = await harness.get_invoice(id)
    assert (invoice["next_attempt_at"], invoice["in_doubt"], len(harness.zatca.calls())) == (None, False, 2)

    await harness.run_due_work(hours=22)
    assert ((await harness.get_invoice(id))["in_doubt"], len(harness.zatca.calls())) == (True, 2)


async def test_the_breaker_blocks_one_account_until_a_probe_succeeds(harness):
    other_key = await harness.add_tenant(OTHER_TENANT)
    harness.settings.breaker_open_seconds = 60
    harness.zatca.inject("down", times=7)
    invoices = [await harness.post_invoice(make_simplified_invoice(f"INV-{number}")) for number in range(8)]
    assert {invoice["status"] for invoice in invoices} == {"FAILED"}
    assert all(invoice["qr"] and invoice["next_attempt_at"] for invoice in invoices)
    assert len(harness.zatca.calls()) == 5

    await harness.run_due_work(seconds=61)
    assert len(harness.zatca.calls()) == 7, "one probe by a failed invoice and one by another, which fail"
    assert (await harness.post_invoice(make_simplified_invoice("OTHER"), key=other_key))[
        "status"
    ] == "CLEARED"
    for _ in range(2):
        await harness.run_due_work(seconds=121)
    assert harness.count_bookings() == {"OTHER": 1} | {f"INV-{number}": 1 for number in range(8)}


async def test_a_manual_retry_does_not_wait_for_the_breaker(harness):
    harness.zatca.inject("status", status=401)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]

    assert (await harness.retry_invoice(id))["status"] == "CLEARED"


async def test_an_unknown_outcome_becomes_in_doubt_when_the_resend_window_ends(harness):
    id = await create_in_doubt_invoice(harness)
    await harness.run_due_work(hours=5)

    invoice = await harness.get_invoice(id)
    assert (invoice["status"], invoice["in_doubt"], invoice["next_attempt_at"]) == ("FAILED", True, None)
    assert (await harness.retry_invoice(id)).status == 409
    assert (await harness.post_invoice(make_standard_invoice()))["in_doubt"]
    assert len(harness.zatca.calls()) == 1


async def test_the_resend_window_starts_at_the_first_send_and_throttling_does_not_reset_it(harness, caplog):
    harness.zatca.inject("lose_answer")
    harness.zatca.inject("throttle", times=2)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work(hours=10)
    assert "will be marked in doubt" not in caplog.text
    await harness.run_due_work(hours=11)
    assert "will be marked in doubt" in caplog.text
    await harness.run_due_work(hours=3)

    assert (await harness.get_invoice(id))["in_doubt"]
    assert harness.count_bookings() == {"INV-1": 1}


async def test_a_late_manual_retry_marks_the_invoice_in_doubt_instead_of_resending(harness):
    harness.zatca.inject("lose_answer")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    harness.clock.advance(hours=25)

    assert (await harness.retry_invoice(id))["in_doubt"]
    assert harness.count_bookings() == {"INV-1": 1}


async def test_days_of_refused_connections_do_not_end_in_doubt(harness):
    await harness.stop_authorities()
    invoice = await harness.post_invoice(make_standard_invoice())
    assert "could not connect" in invoice["error_message"]
    for _ in range(3):
        await harness.run_due_work(days=1)

    await harness.restart_authorities()
    await harness.run_due_work(minutes=6)
    await harness.assert_finished_once(invoice["id"])


@pytest.mark.parametrize(("fault", "booked"), [("lose_answer", True), ("drop", False)])
async def test_a_recorded_decision_resolves_an_invoice_in_doubt(harness, fault, booked):
    id = await create_in_doubt_invoice(harness, fault)
    assert (await post_decision(harness, id, booked))["status"] == "CLEARED"

    entry = next(
        entry for entry in (await harness.get_invoice(id, "/logs"))["logs"] if entry["action"] == "DECISION"
    )
    assert (entry["booked"], entry["reason"]) == (booked, "checked in the portal")
    assert entry["by"].startswith("the duty engineer")
    assert (await post_decision(harness, id, booked)).status == 409
    await harness.assert_finished_once(id)


async def test_a_response_after_the_lease_expires_is_still_recorded(harness):
    original_request, response_released = harness.transport.send_request, asyncio.Event()

    async def delay_response(*arguments):
        response = await original_request(*arguments)
        await response_released.wait()
        return response

    harness.transport.send_request = delay_response
    harness.settings.verdict_wait_seconds = 0.05
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    while not harness.zatca.ledger():
        await asyncio.sleep(0.01)
    await harness.run_due_work(hours=24)
    assert ((await harness.get_invoice(id))["in_doubt"], (await harness.get_intake_row(id)).status) == (
        True,
        "Fail",
    )

    response_released.set()
    await harness.services.documents.background_tasks.drain()
    assert (await harness.list_invoices())["invoices"][0]["status"] == "CLEARED"
    await harness.assert_finished_once(id)


async def test_a_worker_that_stalls_past_its_lease_does_not_send(harness):
    def advance_clock(id, version, commit):
        if match_commit_with(DeliveryStarted)(id, version, commit) and version == 2:
            harness.clock.advance(seconds=31)

    harness.store.streams.inject_fault("append_commit", advance_clock)
    invoice = await harness.post_invoice(make_standard_invoice())
    assert (invoice["status"], harness.zatca.calls()) == ("FAILED", [])
    assert datetime.fromisoformat(invoice["next_attempt_at"]) > harness.clock()

    await harness.run_due_work(days=2)
    await harness.assert_finished_once(invoice["id"])
