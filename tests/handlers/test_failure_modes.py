"""Each step fails at each of its writes, with one function invocation per notification."""

import asyncio
from datetime import timedelta

import pytest
from msgspec.structs import replace

from domain.errors import ServiceUnavailableError
from domain.workflow.events import (
    ChainPinned,
    JobTerminal,
    RequestCompleted,
    RequestDiscovered,
    SubmissionPrepared,
)
from domain.workflow.results import FinalResult, PendingJob
from handlers.discovery import BATCH_ROWS
from handlers.ports import RowStatus
from handlers.workflow import handle_notification
from tests.support.harness import OTHER_TENANT, match_commit_with
from tests.support.samples import make_simplified_invoice, make_standard_invoice

HAPPY_PATH = ["discovered", "pinned", "prepared", "started", "submitted", "terminal", "completed"]


async def advance_to_event(harness, event):
    """Process a new invoice until `event` is published. Return its ID and that notification."""
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_discovery()
    while event not in harness.fake_publisher.pending[0].type:
        await harness.deliver_notifications()
    (notification,) = harness.fake_publisher.pop_pending()
    return id, notification


async def fail_then_redeliver(harness, notification):
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notification(notification)
    assert harness.fake_publisher.pending == []
    await harness.deliver_notification(notification)


async def test_each_step_appends_and_then_publishes(harness):
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_due_work()

    assert await harness.get_event_types(id) == HAPPY_PATH
    assert [(notification.type, notification.id) for notification in harness.fake_publisher.published] == [
        ("workflow.request.discovered.v1", f"{id}.1.0"),
        ("workflow.submission.prepared.v1", f"{id}.3.0"),
        ("workflow.job.terminal.v1", f"{id}.5.1"),
        ("workflow.request.completed.v1", f"{id}.6.0"),
    ]
    await harness.assert_finished_once(id)


async def test_discovery_reclaims_a_row_after_a_failed_append_once_its_lease_expires(harness):
    id = await harness.enqueue_invoice(make_standard_invoice())
    harness.store.streams.inject_fault("append_commit", match_commit_with(RequestDiscovered))
    await harness.run_due_work()
    assert (await harness.get_intake_row(id)).status == "InProgress"
    assert (await harness.get_invoice(id))["status"] == "CREATED"

    await harness.run_due_work(seconds=60)
    assert await harness.get_event_types(id) == []
    await harness.run_due_work(seconds=31)
    await harness.assert_finished_once(id)


async def test_discovery_publishes_the_stored_event_again_after_a_failed_publish(harness):
    id = await harness.enqueue_invoice(make_standard_invoice())
    harness.publisher.inject_fault("publish_notification")
    await harness.run_due_work()
    assert harness.fake_publisher.published == []

    await harness.run_due_work(seconds=91)
    assert harness.fake_publisher.published[0].id == f"{id}.1.0"
    assert await harness.get_event_types(id) == HAPPY_PATH
    await harness.assert_finished_once(id)


async def test_a_reset_makes_a_leased_row_due_immediately(harness):
    id = await harness.enqueue_invoice(make_standard_invoice())
    harness.publisher.inject_fault("publish_notification")
    await harness.run_due_work()

    await harness.reset_intake_row(id)
    await harness.run_due_work()
    await harness.assert_finished_once(id)


async def test_resetting_a_finished_row_books_nothing_and_restores_its_projection(harness):
    harness.store.projections.inject_fault("put_summary")
    harness.store.projections.inject_fault("put_summary")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    assert (await harness.list_invoices())["invoices"] == []

    for _ in range(2):
        await harness.reset_intake_row(id)
        await harness.run_due_work()
        assert [invoice["status"] for invoice in (await harness.list_invoices())["invoices"]] == ["CLEARED"]
        assert (await harness.get_intake_row(id)).status == "Pass"
    assert await harness.get_event_types(id) == HAPPY_PATH
    assert len(harness.zatca.calls()) == 1


async def test_a_poison_row_does_not_block_other_rows(harness):
    poison = await harness.get_intake_row(await harness.enqueue_invoice(make_standard_invoice("INV-0")))
    await harness.store.intake.replace_row(poison, replace(poison, command=b"[{broken"))
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_due_work()

    await harness.assert_finished_once(id)
    assert (await harness.get_intake_row(poison.id)).lease_until > harness.clock()


async def test_discovery_serves_tenants_round_robin_until_nothing_is_due(harness):
    other_key = await harness.add_tenant(OTHER_TENANT)
    for number in range(BATCH_ROWS + 5):
        await harness.enqueue_invoice(make_simplified_invoice(f"INV-{number}"))
    await harness.enqueue_invoice(make_simplified_invoice(), other_key)
    claims = []
    harness.store.intake.inject_fault("replace_row", lambda old, new: claims.append(old.tenant))

    assert await harness.run_discovery() == BATCH_ROWS + 6
    assert claims.index(OTHER_TENANT) <= BATCH_ROWS


@pytest.mark.parametrize("event", ["discovered", "prepared", "terminal"])
async def test_workers_that_race_on_one_notification_append_each_event_once(harness, event):
    id, notification = await advance_to_event(harness, event)
    contexts = [harness.create_worker().documents.context for _ in range(4)]
    await asyncio.gather(
        *(handle_notification(context, notification, run_all_due_steps=False) for context in contexts)
    )
    await harness.run_due_work()

    assert await harness.get_event_types(id) == HAPPY_PATH
    assert len(harness.zatca.calls()) == 1
    await harness.assert_finished_once(id)


@pytest.mark.parametrize(
    ("event", "published"),
    [("discovered", "prepared"), ("prepared", "terminal"), ("terminal", "completed")],
)
async def test_a_redelivery_publishes_the_stored_event_after_a_failed_publish(harness, event, published):
    id, notification = await advance_to_event(harness, event)
    failed_notifications = []
    harness.publisher.inject_fault(
        "publish_notification", lambda notification: failed_notifications.append(notification) or True
    )
    await fail_then_redeliver(harness, notification)

    assert harness.fake_publisher.pending == failed_notifications[:1]
    assert published in failed_notifications[0].type
    await harness.run_due_work()
    assert await harness.get_event_types(id) == HAPPY_PATH
    await harness.assert_finished_once(id)


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize("event_type", [ChainPinned, SubmissionPrepared])
async def test_a_failure_before_or_after_the_chain_append_uses_one_icv(harness, event_type, is_applied):
    id, notification = await advance_to_event(harness, "discovered")
    harness.store.streams.inject_fault(
        "append_commit", match_commit_with(event_type), after_effect=is_applied
    )
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notification(notification)
    other_id = (await harness.post_invoice(make_standard_invoice("INV-2")))["id"]
    await harness.deliver_notification(notification)
    await harness.run_due_work()

    await harness.assert_finished_once(id, other_id)


async def test_a_send_with_no_stored_outcome_is_repeated_with_the_same_bytes(harness):
    id, notification = await advance_to_event(harness, "prepared")
    harness.store.streams.inject_fault("append_commit", match_commit_with(JobTerminal))
    await fail_then_redeliver(harness, notification)
    assert len(harness.zatca.calls()) == 1, "a redelivery inside the lease sends nothing"

    await harness.run_due_work(seconds=91)
    first, second = harness.zatca.calls()
    assert (first["status"], second["status"], first["hash"]) == (200, 208, second["hash"])
    await harness.assert_finished_once(id)


async def test_the_row_stays_open_while_the_completion_is_not_stored(harness):
    id, notification = await advance_to_event(harness, "terminal")
    harness.store.streams.inject_fault("append_commit", match_commit_with(RequestCompleted))
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notification(notification)
    assert (await harness.get_intake_row(id)).is_open

    await harness.deliver_notification(notification)
    assert await harness.get_event_types(id) == HAPPY_PATH
    await harness.assert_finished_once(id)


@pytest.mark.parametrize(("port", "method"), [("intake", "replace_row"), ("projections", "put_summary")])
async def test_discovery_finishes_a_completion_that_stopped_after_the_append(harness, port, method):
    id, notification = await advance_to_event(harness, "terminal")
    getattr(harness.store, port).inject_fault(method)
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notification(notification)

    await harness.run_due_work(seconds=91)
    assert [invoice["status"] for invoice in (await harness.list_invoices())["invoices"]] == ["CLEARED"]
    assert await harness.get_event_types(id) == HAPPY_PATH
    await harness.assert_finished_once(id)


async def test_a_resend_result_is_published_on_redelivery_after_a_failed_publish(harness):
    harness.zatca.inject("down")
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    harness.clock.advance(seconds=3)
    await harness.run_discovery()
    (notification,) = harness.fake_publisher.pop_pending()
    harness.publisher.inject_fault("publish_notification")
    await fail_then_redeliver(harness, notification)

    assert [notification.type for notification in harness.fake_publisher.pending] == [
        "workflow.job.terminal.v1"
    ]
    await harness.run_due_work()
    await harness.assert_finished_once(id)


async def test_a_poll_that_is_not_terminal_appends_nothing_and_moves_the_due_time(harness):
    results = [PendingJob("job-1"), PendingJob("job-1"), FinalResult("accepted")]

    class PollingRoute(type(harness.context.routes["zatca.phase2"])):
        async def submit_document(self, document):
            return PendingJob("job-1", timedelta(seconds=5))

        async def poll_job(self, document, job):
            return results.pop(0)

    harness.context.routes["zatca.phase2"] = PollingRoute(**vars(harness.context.routes["zatca.phase2"]))
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_due_work()
    polling_events = await harness.get_event_types(id)
    assert polling_events[-2:] == ["submitted", "pollrequested"]

    for remaining_count in (2, 1):
        await harness.run_due_work(seconds=10)
        row = await harness.get_intake_row(id)
        assert (len(results), await harness.get_event_types(id), row.status) == (
            remaining_count,
            polling_events,
            RowStatus.UNPROCESSED,
        )
        assert row.lease_until > harness.clock()
    await harness.run_due_work(seconds=20)
    assert await harness.get_event_types(id) == [*polling_events, "terminal", "completed"]


async def test_a_missing_projection_is_rebuilt_when_the_invoice_is_read(harness):
    harness.store.projections.inject_fault("put_summary")
    harness.store.projections.inject_fault("put_summary")
    invoice = (await harness.post_invoice(make_standard_invoice())).json
    assert (await harness.list_invoices())["invoices"] == []

    await harness.get_invoice(invoice["id"])
    assert (await harness.list_invoices())["invoices"] == [invoice]


async def test_a_stale_projection_is_rebuilt_when_the_invoice_is_read(harness):
    id, notification = await advance_to_event(harness, "terminal")
    harness.store.projections.inject_fault("put_summary")
    with pytest.raises(ServiceUnavailableError):
        await harness.deliver_notification(notification)
    assert (await harness.list_invoices())["invoices"][0]["status"] == "PROCESSING"

    await harness.get_invoice(id)
    assert (await harness.list_invoices())["invoices"][0]["status"] == "CLEARED"
