"""The number and size of the requests that are sent to Azure."""

from datetime import timedelta
from typing import get_args, get_type_hints
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from adapters.azure import container, table
from adapters.azure.topic import parse_notification
from domain.errors import ServiceUnavailableError
from handlers.ports import RowStatus
from projections.summary import KeyRange, Scope
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.support.stored import (
    NOW,
    make_commit,
    make_intake_row,
    make_listing,
    make_processing_state,
    make_summary,
)
from tests.support.stored_values import make_random_text


async def test_an_invoice_cleared_in_one_request_costs_at_most_ten_calls_when_warm(azure_harness, proxy):
    await azure_harness.post_invoice(make_standard_invoice("warm"))
    proxy.pop_call_counts()
    assert (await azure_harness.post_invoice(make_standard_invoice()))["status"] == "CLEARED"
    assert proxy.pop_call_counts() == {"tables": 3, "cosmos": 5, "topic": 1}


async def test_reloading_a_tenants_units_and_webhooks_costs_one_extra_call(azure_harness, proxy):
    await azure_harness.post_invoice(make_standard_invoice("warm"))
    azure_harness.clock.advance(minutes=1)
    proxy.pop_call_counts()
    assert (await azure_harness.post_invoice(make_standard_invoice()))["status"] == "CLEARED"
    assert proxy.pop_call_counts() == {"tables": 4, "cosmos": 5, "topic": 1}


async def test_an_invoice_through_all_the_functions_costs_fourteen_calls_to_cosmos(azure_harness, proxy):
    harness = azure_harness
    await harness.post_invoice(make_standard_invoice("warm"))
    proxy.pop_call_counts()
    proxy.topic.published.clear()
    id = await harness.enqueue_invoice(make_standard_invoice())
    await harness.run_discovery()
    for event in proxy.topic.published:
        if "completed" not in event["type"]:
            await harness.deliver_notification(
                parse_notification(event["id"], event["type"], event["time"], event["data"])
            )
    counts = proxy.pop_call_counts()
    assert (counts["cosmos"], counts["topic"]) == (14, 4)
    assert (await harness.get_intake_row(id)).status == "Pass"


async def test_the_writes_and_loads_of_a_receipt_cost_thirteen_calls_to_cosmos(proxied_store, proxy):
    for id in ("warm", "a"):
        proxy.pop_call_counts()
        for version in range(1, 7):
            await proxied_store.streams.append_commit(id, version, make_commit())
        for _ in range(4):
            await proxied_store.streams.load_commits(id)
        for version in (1, 3, 6):
            await proxied_store.projections.put_summary(
                make_summary(id, version=version), likely_stored=version > 1
            )
    assert proxy.pop_call_counts() == {"cosmos": 13}


async def test_finished_rows_cost_discovery_nothing(azure_harness, proxy):
    intake = azure_harness.store.intake

    async def measure_sweep_cost():
        proxy.pop_call_counts()
        assert await azure_harness.run_discovery() == 0
        return len(proxy.calls), sum(len(call.response_body) for call in proxy.calls)

    await intake.add_row(make_intake_row("waiting", lease_until=azure_harness.clock() + timedelta(hours=1)))
    await measure_sweep_cost()  # The first sweep also looks for rows that a fast clock deferred.
    before = await measure_sweep_cost()
    for number in range(table.PAGE_ROWS + 10):
        added = await intake.add_row(make_intake_row(f"d{number}"))
        await intake.replace_row(added, replace(added, status=RowStatus.PASS, command=None))
    assert await measure_sweep_cost() == before
    assert before[0] == 2


async def test_successive_batches_do_not_reread_a_leased_backlog(proxied_store, proxy, monkeypatch):
    monkeypatch.setattr(table, "PAGE_ROWS", 5)
    intake, later = proxied_store.intake, NOW + timedelta(hours=1)
    for number in range(60):
        await intake.add_row(make_intake_row(f"{number:02}", lease_until=later if number < 30 else None))
    proxy.pop_call_counts()
    claimed_count = 0
    while due_rows := await intake.list_due("shop", NOW, 3):
        claimed_count += len(
            [await intake.replace_row(due_row, replace(due_row, lease_until=later)) for due_row in due_rows]
        )
    assert claimed_count == 30
    # 12 pages for the final empty batch, 12 for one full pass, and one for each other batch.
    assert sum(call.is_query for call in proxy.calls) <= 12 + 12 + 11


async def test_every_document_finishes_while_event_grid_drops_everything(azure_harness, proxy):
    harness = azure_harness
    proxy.topic.drops_all_events = True
    ids = [await harness.enqueue_invoice(make_standard_invoice(f"S-{number}")) for number in range(3)]
    for number in range(3):
        ids.append(
            (
                await harness.post_invoice(
                    make_simplified_invoice(f"B-{number}"), headers={"Prefer": "respond-async"}
                )
            )["id"]
        )
    for _ in range(2):
        await harness.run_due_work(minutes=2)
    assert {event["subject"] for event in proxy.topic.published} == set(ids)
    await harness.assert_finished_once(*ids)


async def test_invoice_numbers_may_contain_characters_that_azure_keys_forbid(azure_harness):
    numbers = ["INV/2027\\1", "#1?a=b", "فاتورة-١٢٣", 'O\'Neil "1" @pk %2F']
    ids = [(await azure_harness.post_invoice(make_standard_invoice(number)))["id"] for number in numbers]
    await azure_harness.assert_finished_once(*ids)
    for id, number in zip(ids, numbers, strict=True):
        invoices = (await azure_harness.list_invoices(urlencode({"invoice_number": number})))["invoices"]
        assert [(invoice["id"], invoice["invoice_number"]) for invoice in invoices] == [(id, number)]


async def test_five_thousand_lines_pass_through_intake_within_azures_limits(
    azure_harness, proxy, azure_emulators
):
    harness = azure_harness
    lines = [
        make_line_item(name=f"صنف رقم {number}", quantity=1, unit_price="1.01") for number in range(5000)
    ]
    id = await harness.enqueue_invoice(make_standard_invoice(line_items=lines))
    for _ in range(2):
        await harness.run_due_work(minutes=2)

    await harness.assert_finished_once(id)
    assert (await harness.get_invoice(id, "/xml")).body.count(b"<cac:InvoiceLine>") == 5000
    assert max(len(call.body) for call in proxy.calls if call.service == "blobs") > container.MAX_INLINE_BYTES
    assert not [call for call in proxy.calls if call.status == 400]


async def test_the_largest_bodies_that_stay_inline_are_within_azures_limits(proxied_store, proxy):
    text = make_random_text(container.MAX_INLINE_BYTES - 3000)
    await proxied_store.streams.append_commit("a", 1, make_commit(text))
    await proxied_store.intake.add_row(make_intake_row(command=b"\xff" * table.MAX_INLINE_BYTES))
    assert "blobs" not in proxy.pop_call_counts()


async def test_every_query_of_an_operator_has_its_index(proxied_store):
    """The proxy rejects unindexed queries. The emulator would scan, and Cosmos DB would refuse to sort."""
    projections, scope = proxied_store.projections, Scope("shop", "SANDBOX", "invoice")
    stored = make_summary(processing_state=make_processing_state("retrying", location="Тверь"))
    await projections.put_summary(stored)
    await proxied_store.streams.append_commit("a", 1, make_commit())

    filters = {"status": "CLEARED", "number": "a", "state": "retrying", "location": "Тверь"}
    assert await projections.list_page(make_listing(**filters)) == [stored]
    for key in get_args(get_type_hints(KeyRange)["key"]):
        await projections.query_range(scope, KeyRange(key, 1))
    assert (await projections.count_by_state(scope)).total() == 1
    assert await projections.count_arrivals(scope, ["2027-01-02T09", "2027-01-02T10"]) == [{"failed": 1}]
    assert [projection.summary for projection in await projections.scan_projections("", 10)] == [stored]
    assert await proxied_store.streams.list_ids("", 10) == ["a"]


async def test_the_proxy_enforces_the_limits_that_the_emulators_do_not(proxied_store, monkeypatch):
    monkeypatch.setattr(container, "MAX_INLINE_BYTES", 10**9)
    with pytest.raises(ServiceUnavailableError, match="400"):
        await proxied_store.streams.append_commit("a", 1, make_commit(make_random_text(1_600_000)))
