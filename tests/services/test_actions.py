"""Tests of operator actions: each records its actor and reason, and only workers send documents."""

import asyncio

import pytest
from msgspec.structs import replace

from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import add_sandbox_unit
from services.actions import Action, apply_action, apply_bulk_action, narrow_filter, select_documents
from services.maintenance.restore import mark_unfinished_in_doubt, retire_units
from services.maintenance.verify import verify_store
from services.queries import action_items, search
from tests.services.scenario import (
    ALL_DOCUMENTS,
    create_in_doubt_invoice,
    create_rejected_invoice,
    create_retrying_invoice,
    post_invoice,
    sqlite_only,
)
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_standard_invoice


async def run_action(harness, verb, id, tenant=TENANT, environment="SANDBOX"):
    action = Action(verb, "on call", "Ticket 7")
    return await apply_action(harness.create_worker().documents, tenant, environment, id, action)


async def run_bulk_action(harness, verb, document_filter=ALL_DOCUMENTS):
    action = Action(verb, "on call", "Ticket 7")
    return {
        result.id: result.outcome
        async for result in apply_bulk_action(harness.create_worker().documents, document_filter, action)
    }


async def get_event_summaries(harness, id):
    return [event["summary"] for event in (await harness.get_invoice(id, "/events"))["events"]]


async def test_bulk_retry_applies_to_counted_documents_and_sends_nothing(harness):
    ids = [await create_retrying_invoice(harness, f"DOWN-{number}") for number in range(2)]
    rejected_id = await create_rejected_invoice(harness)
    counted_filter = narrow_filter(replace(ALL_DOCUMENTS, as_of=harness.clock()), "retry")
    assert await search.count_matches(harness.store, counted_filter) == 2
    late_id, call_count = await create_retrying_invoice(harness, "LATE"), len(harness.zatca.calls())

    assert await run_bulk_action(harness, "retry", counted_filter) == dict.fromkeys(ids, "done")
    assert len(harness.zatca.calls()) == call_count
    await harness.run_due_work()
    assert [(await harness.get_invoice(id))["status"] for id in (*ids, late_id, rejected_id)] == [
        "CLEARED",
        "CLEARED",
        "FAILED",
        "REJECTED",
    ]
    assert "Retried by on call: Ticket 7" in await get_event_summaries(harness, ids[0])


@sqlite_only
async def test_an_action_is_refused_in_the_wrong_state_and_across_tenants(harness):
    in_doubt_id = await create_in_doubt_invoice(harness)
    before = await harness.get_event_types(in_doubt_id)
    assert "It is in doubt" in (await run_action(harness, "retry", in_doubt_id)).message
    assert (await run_action(harness, "dismiss", in_doubt_id)).outcome == "refused"
    for arguments in ((in_doubt_id, OTHER_TENANT), (in_doubt_id, TENANT, "PRODUCTION"), ("../x",)):
        assert (await run_action(harness, "booked", *arguments)).outcome == "not_found"
    assert await harness.get_event_types(in_doubt_id) == before

    results = await asyncio.gather(
        run_action(harness, "booked", in_doubt_id), run_action(harness, "booked", in_doubt_id)
    )
    await harness.run_due_work()
    assert "done" in [result.outcome for result in results]
    assert (await harness.get_event_types(in_doubt_id)).count("resolved") == 1
    await harness.assert_finished_once(in_doubt_id)


@sqlite_only
async def test_bulk_decision_skips_documents_in_doubt_after_the_count(harness):
    first_id = await create_in_doubt_invoice(harness)
    harness.zatca.inject("lose_answer", status=504)
    second_id = await post_invoice(harness, make_standard_invoice("SECOND"))
    counted_filter = replace(ALL_DOCUMENTS, as_of=harness.clock())
    await harness.run_due_work(hours=23, minutes=1)

    assert await run_bulk_action(harness, "booked", counted_filter) == {first_id: "done"}
    assert (await harness.get_invoice(second_id))["in_doubt"]


@sqlite_only
async def test_bulk_action_applies_to_selected_documents_despite_clock_skew(harness):
    first_id = await create_in_doubt_invoice(harness)
    selected = await select_documents(harness.store, ALL_DOCUMENTS, "booked")
    harness.zatca.inject("lose_answer", status=504)
    second_id = await post_invoice(harness, make_standard_invoice("SECOND"))
    await harness.run_due_work(hours=23, minutes=1)
    harness.clock.advance(days=-3)

    results = apply_bulk_action(
        harness.create_worker().documents, ALL_DOCUMENTS, Action("booked", "on call", "Portal"), selected
    )
    assert {result.id: result.outcome async for result in results} == {first_id: "done"}
    assert await run_bulk_action(harness, "booked") == {second_id: "done"}


@sqlite_only
async def test_action_is_refused_if_the_result_changed_after_selection(harness):
    id = await create_rejected_invoice(harness)
    selected = await select_documents(harness.store, ALL_DOCUMENTS, "dismiss")
    harness.zatca.inject("reject")
    await run_action(harness, "retry", id)
    await harness.run_due_work(seconds=1)

    results = apply_bulk_action(
        harness.create_worker().documents, ALL_DOCUMENTS, Action("dismiss", "on call", "Old"), selected
    )
    [result] = [result async for result in results]
    assert (result.outcome, "has changed since it was shown" in result.message) == ("refused", True)


async def test_a_reset_changes_no_state_and_repeats_no_send(harness):
    waiting_id = await harness.enqueue_invoice(make_standard_invoice("WAITING"))
    assert (await run_action(harness, "reset", waiting_id)).outcome == "done"
    assert (await harness.get_invoice(waiting_id))["status"] == "CREATED"
    await harness.run_due_work()

    harness.zatca.inject("delay", seconds=0.5)
    sending_id, call_count = (
        await harness.enqueue_invoice(make_standard_invoice("SENDING")),
        len(harness.zatca.calls()),
    )
    worker_task = asyncio.create_task(harness.run_due_work())
    while len(harness.zatca.calls()) == call_count:
        await asyncio.sleep(0.01)
    assert (await run_action(harness, "reset", sending_id)).outcome == "done"
    await harness.run_discovery()
    await worker_task
    await harness.run_due_work()
    events = await harness.get_event_types(sending_id)
    assert events.index("started") < events.index("reset") < events.index("terminal")

    before = (await harness.get_invoice(sending_id)).json
    await run_action(harness, "reset", sending_id)
    assert (await harness.get_intake_row(sending_id)).is_open
    await harness.run_due_work()
    assert (await harness.get_invoice(sending_id)).json == before
    assert (await get_event_summaries(harness, sending_id))[-1] == "Reset by on call: Ticket 7"
    assert len(harness.zatca.calls()) == call_count + 1
    await harness.assert_finished_once(waiting_id, sending_id)
    assert (await verify_store(harness.store, harness.clock())).errors == []


@sqlite_only
async def test_interrupted_reset_is_finished_by_discovery(harness):
    id = await post_invoice(harness, make_standard_invoice())
    harness.store.streams.inject_fault("append_commit")
    assert (await run_action(harness, "reset", id)).outcome == "unavailable"
    await harness.run_due_work()
    assert (await harness.get_event_types(id)).count("reset") == 1
    await harness.assert_finished_once(id)


@sqlite_only
async def test_a_dismissed_rejection_needs_no_attention_and_is_never_retried(harness):
    id = await create_rejected_invoice(harness)
    assert (await run_action(harness, "dismiss", id)).outcome == "done"
    await harness.run_due_work()
    assert await action_items.list_action_items(harness.store, TENANT, "SANDBOX", harness.clock()) == []
    assert ((await harness.get_invoice(id))["status"], (await harness.get_intake_row(id)).status) == (
        "REJECTED",
        "Fail",
    )
    assert "It is dismissed" in (await run_action(harness, "retry", id)).message


@sqlite_only
async def test_after_a_restore_a_chain_gets_no_entry_until_its_unit_is_onboarded_again(harness):
    accounts = harness.services.accounts
    await post_invoice(harness, make_standard_invoice("BEFORE"))
    (unit,) = await retire_units(accounts, TENANT)
    refused = await harness.post_invoice(make_standard_invoice("AFTER"))

    assert (refused["status"], refused["errors"][0]["code"]) == ("REJECTED", "UNIT_RETIRED")
    assert await harness.store.chains.get_floor(unit.id) == 1
    await add_sandbox_unit(
        accounts, create_zatca_client(harness.settings, harness.transport), TENANT, harness.clock()
    )
    retried = await harness.retry_invoice(refused["id"])
    assert (retried["status"], retried["icv"]) == ("CLEARED", 1)


@pytest.mark.parametrize("is_entry_stored", [False, True])
async def test_invoice_backed_up_during_signing_adds_no_entry_to_the_old_chain(harness, is_entry_stored):
    accounts = harness.services.accounts
    harness.store.chains.inject_fault("get_or_append", after_effect=is_entry_stored)
    assert (await harness.post_invoice(make_standard_invoice())).status == 503
    (marked,) = [
        result
        async for result in mark_unfinished_in_doubt(harness.create_worker().documents, TENANT, "on call")
    ]
    (unit,) = await retire_units(accounts, TENANT)
    await add_sandbox_unit(
        accounts, create_zatca_client(harness.settings, harness.transport), TENANT, harness.clock()
    )
    await run_action(harness, "not_booked", marked.id)
    await harness.run_due_work()

    assert await harness.store.chains.get_floor(unit.id) == is_entry_stored
    if not is_entry_stored:
        assert (await harness.get_invoice(marked.id))["errors"][0]["code"] == "UNIT_RETIRED"
        await harness.retry_invoice(marked.id)
    assert (await harness.get_invoice(marked.id))["status"] == "CLEARED"
    assert list(harness.count_bookings().values()) == [1]


@sqlite_only
async def test_after_a_restore_nothing_unfinished_is_sent_until_an_operator_decides(harness):
    harness.zatca.inject("status", status=413)
    ids = [
        await post_invoice(harness, make_standard_invoice("GAVE-UP")),
        await create_retrying_invoice(harness),
        await harness.enqueue_invoice(make_standard_invoice("ROW")),
    ]
    await post_invoice(harness, make_standard_invoice("DONE"))
    call_count = len(harness.zatca.calls())
    marked = [
        result.id
        async for result in mark_unfinished_in_doubt(harness.create_worker().documents, TENANT, "on call")
    ]

    await harness.run_due_work(hours=2)
    assert (sorted(marked), len(harness.zatca.calls())) == (sorted(ids), call_count)
    assert await run_bulk_action(harness, "not_booked") == dict.fromkeys(ids, "done")
    await harness.run_due_work()
    assert list(harness.count_bookings().values()) == [1] * 4
