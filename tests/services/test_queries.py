"""Tests of the overview, search and action item queries."""

from datetime import timedelta

from msgspec.structs import replace

from domain.edge_protocol import HEARTBEAT_PATH
from projections.exchanges import build_exchanges
from services.document_reader import load_document
from services.queries import action_items, overview, search
from services.queries.search import DocumentFilter
from tests.services.scenario import ALL_DOCUMENTS, SHOP, run_day_scenario, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice
from tests.web.api.test_edge_intake import INSTALLATION_ID


async def test_a_day_with_faults_is_counted_charted_and_searched(harness):
    ids, scope = await run_day_scenario(harness), (harness.store, TENANT, "SANDBOX")

    counts = await overview.count_by_state(*scope)
    assert {
        kind: {state: count for state, count in states.items() if count} for kind, states in counts.items()
    } == {
        "invoice": {"accepted": 4, "rejected": 1, "in_doubt": 1, "retrying": 1},
        "receipt": {"accepted": 1, "pending": 1},
        "webhook": {},
    }
    buckets = await overview.get_activity(*scope, harness.clock(), "day", 3)
    field_names = ("received", "accepted", "recovered", "pending", "failed")
    assert [sum(getattr(bucket, name) for bucket in buckets) for name in field_names] == [9, 3, 2, 1, 3]
    assert (await overview.find_oldest_open(*scope)).processing_state.location == SHOP
    (outage,) = await overview.list_outages(*scope)
    assert (outage.waiting, outage.oldest.id) == (1, ids["retrying"])

    first_page = await search.get_page(harness.store, ALL_DOCUMENTS, 5)
    second_page = await search.get_page(harness.store, ALL_DOCUMENTS, 5, first_page[-1].position)
    assert (len(first_page), len({summary.id for summary in first_page + second_page})) == (5, 9)
    assert await search.count_matches(harness.store, DocumentFilter(TENANT, "SANDBOX", location=SHOP)) == 2

    stored_document = await load_document(harness.store, TENANT, ids["recovered"])
    failed_exchange, accepted_exchange = build_exchanges(stored_document.id, stored_document.commits)
    assert [(call.outcome, call.response.status) for call in (failed_exchange, accepted_exchange)] == [
        ("failed", 504),
        ("accepted", 409),
    ]
    assert (
        failed_exchange.request
        == accepted_exchange.request
        == (await harness.get_invoice(stored_document.id, "/xml")).body.decode()
    )


@sqlite_only
async def test_action_items_are_sorted_by_deadline_and_name_the_next_action(harness):
    ids = await run_day_scenario(harness)
    harness.zatca.inject("lose_answer", status=504)
    unconfirmed_id = (await harness.post_invoice(make_standard_invoice("SILENT")))["id"]
    heartbeat = {
        "installation": INSTALLATION_ID,
        "sent_at": harness.clock().isoformat(),
        "health": "degraded",
    }
    heartbeat |= {
        "last_sequence": 2,
        "synced_through": 2,
        "backlog": 0,
        "dead_letters": 3,
        "register": "ready",
    }
    await harness.send_request("POST", HEARTBEAT_PATH, heartbeat, await harness.add_device(SHOP))

    async def list_items_after(hours, *paging):
        now = harness.clock() + timedelta(hours=hours)
        return await action_items.list_action_items(harness.store, TENANT, "SANDBOX", now, *paging)

    assert [(item.problem, item.action) for item in await list_items_after(0)] == [
        ("rejected", "correct"),
        ("overdue", "visit_shop"),
        ("in_doubt", "decide"),
        ("dead_letters", "visit_shop"),
    ]
    items = await list_items_after(21)
    assert [(item.problem, item.document.id) for item in items[3:5]] == [
        ("resend_deadline", unconfirmed_id),
        ("reporting_limit", ids["retrying"]),
    ]
    assert (items[0].document.id, "total_amount" in items[0].cause) == (ids["rejected"], True)
    assert "throttling" in items[4].cause
    assert await list_items_after(21, 3) + await list_items_after(21, 9, items[2].cursor) == items

    heartbeat["oldest_dead_at"] = (harness.clock() - timedelta(days=90)).isoformat()
    await harness.send_request("POST", HEARTBEAT_PATH, heartbeat, await harness.add_device(SHOP))
    assert (await list_items_after(0))[0].problem == "dead_letters"


async def test_state_filters_are_counted_without_reading_documents(harness):
    await run_day_scenario(harness)
    filters = [
        replace(ALL_DOCUMENTS, states=states) for states in ((), ("accepted",), ("rejected", "in_doubt"))
    ]
    listed_counts = [
        len(await search.get_page(harness.store, document_filter)) for document_filter in filters
    ]
    assert await search.count_matches(harness.store, replace(ALL_DOCUMENTS, location=SHOP)) == 2
    harness.store.projections.inject_fault("list_page", lambda listing: True)
    assert (
        [await search.count_matches(harness.store, document_filter) for document_filter in filters]
        == listed_counts
        == [9, 5, 2]
    )
