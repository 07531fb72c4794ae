"""Tests uploads from the buffer to the real cloud application over a failing connection."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import timedelta
from itertools import pairwise

import pytest

from adapters.transport import HttpResponse, TransportError
from domain.workflow.circuit_breaker import BreakerState
from edge_agent.api import views
from edge_agent.intake import IdempotencyKeyReusedError
from edge_agent.storage import operator_actions
from tests.domain.russia.sales import build_payments, build_sale_item
from tests.edge_agent.shop.harness import (
    build_status_fault,
    clear_arrivals,
    list_cloud_receipts,
    raise_connection_error,
    raise_timeout,
)


def list_sequences(message):
    return [upload["sequence"] for upload in message.get("receipts", ())]


def build_corruption_fault(sequence):
    async def corrupt_upload(message, forward_request):
        for upload in message.get("receipts", ()):
            if upload["sequence"] == sequence:
                upload["sale"]["items"] = []
        return await forward_request()

    return corrupt_upload


async def return_cloud_error(message, forward_request):
    return HttpResponse(500, {}, b'{"detail": "An unexpected error was logged."}')


def build_selective_fault(matches_sequence, fault):
    async def apply_fault(message, forward_request):
        return await (
            fault(message, forward_request)
            if any(map(matches_sequence, list_sequences(message)))
            else forward_request()
        )

    return apply_fault


async def test_a_sale_is_uploaded_unsigned_then_signed_then_acknowledged(online_shop, harness):
    id, observed_states = (await online_shop.enqueue_sale()).id, []
    for step in (
        online_shop.run_sync,
        online_shop.agent.signing_worker.run_cycle,
        online_shop.agent.register_monitor.run_cycle,
    ):
        await step()
        await online_shop.run_sync()
        await harness.run_due_work(minutes=10)
        receipt = (await list_cloud_receipts(harness))[id]
        observed_states.append((receipt["status"], bool(receipt["fiscal_doc"])))
    await online_shop.run_sync(hours=1)

    assert observed_states == [("CREATED", False), ("PROCESSING", True), ("CLEARED", True)]
    assert online_shop.transport.batches == [[1]] * 3
    assert online_shop.list_event_types(id) == [
        "receipt_added",
        "receipt_synced",
        "receipt_signed",
        "receipt_synced",
    ]
    assert (bool(online_shop.get_receipt(id)["server_time"]), online_shop.transport.timeout_seconds) == (
        True,
        10,
    )


async def test_a_signature_that_arrives_during_an_upload_is_not_lost(online_shop, harness):
    async def sign_during_upload(message, forward_request):
        await online_shop.agent.signing_worker.run_cycle()
        return await forward_request()

    id, online_shop.transport.fault = (await online_shop.enqueue_sale()).id, sign_during_upload
    await online_shop.run_sync()
    assert (await list_cloud_receipts(harness))[id]["fiscal_doc"]["fiscal_doc_number"] == 3


async def test_sales_continue_while_the_breaker_opens_probes_and_closes(online_shop, harness):
    online_shop.transport.fault, attempt_times = raise_connection_error, []
    ids = [(await online_shop.sign_sale())["receipt_id"]]
    for second in range(1000):
        call_count = online_shop.transport.call_count
        await online_shop.run_sync(seconds=0.1)
        attempt_times += [second / 10] * (online_shop.transport.call_count - call_count)
    delays = [later - earlier for earlier, later in pairwise(attempt_times)]
    assert all(2**index / 2 <= delay <= 2**index + 0.11 for index, delay in enumerate(delays[:4]))
    assert delays[4:] == pytest.approx([30, 30], abs=0.2)
    sale = await online_shop.sign_sale()
    assert (sale["status"], online_shop.agent.breaker_state) == ("printed", BreakerState.OPEN)
    assert list(online_shop.alerts) == ["cloud_offline"]

    states = []

    async def record_breaker_state(message, forward_request):
        states.append(online_shop.agent.breaker_state)
        return await forward_request()

    online_shop.transport.fault = record_breaker_state
    await online_shop.run_sync(seconds=30)
    assert (states, online_shop.agent.breaker_state) == ([BreakerState.HALF_OPEN] * 2, BreakerState.CLOSED)
    assert (await list_cloud_receipts(harness)).keys() == {*ids, sale["receipt_id"]}
    assert (online_shop.buffer_status["network_status"], online_shop.buffer_status["synced"]) == ("online", 2)


async def test_no_kind_of_outage_counts_as_an_attempt(online_shop, harness):
    async def return_unavailable(message, forward_request):
        results = b",".join([b'{"result": "unavailable"}'] * len(list_sequences(message)))
        return HttpResponse(200, {}, b'{"server_time": "2027-01-01T00:00:00Z", "results": [%b]}' % results)

    ids = await online_shop.sign_sales(8)
    nonempty_batch_fault = build_selective_fault(bool, build_status_fault(500))
    for fault in (
        raise_timeout,
        *map(build_status_fault, (200, 302, 401, 404, 422, 429, 500, 503)),
        return_unavailable,
        nonempty_batch_fault,
    ):
        online_shop.transport.fault, call_count = fault, online_shop.transport.call_count
        for _ in range(25):
            await online_shop.run_sync(seconds=61)
        assert online_shop.transport.call_count - call_count < 150, "the breaker must limit the call count"
        assert online_shop.buffer_status["network_status"] != "online"
        assert [online_shop.get_receipt(id)["retry_count"] for id in ids] == [0] * 8

    online_shop.transport.fault = None
    await online_shop.run_sync(seconds=61)
    assert ((await list_cloud_receipts(harness)).keys(), online_shop.buffer_status["pending"]) == (
        set(ids),
        0,
    )


async def test_a_key_that_the_cloud_refuses_is_an_outage_that_names_its_cause(online_shop, harness):
    await online_shop.connect(harness.transport, harness.url, "not-a-key")
    id = (await online_shop.sign_sale())["receipt_id"]
    for _ in range(25):
        await online_shop.run_sync(seconds=61)
    assert "refuses this device's key" in online_shop.alerts["cloud_offline"]
    assert (online_shop.get_receipt(id)["retry_count"], online_shop.buffer_status["dlq_size"]) == (0, 0)


async def test_a_refused_receipt_is_dead_lettered_at_20_attempts_and_can_be_retried(online_shop, harness):
    online_shop.transport.fault = build_corruption_fault(2)
    first, failing_id, third = await online_shop.sign_sales(3)
    await online_shop.run_sync()
    assert (await list_cloud_receipts(harness)).keys() == {first, third}
    for _ in range(25):
        await online_shop.run_sync(seconds=61)

    record = online_shop.get_receipt(failing_id)
    assert sum(2 in batch for batch in online_shop.transport.batches) == record["retry_count"] == 20
    assert record["events"][-1].type == "receipt_failed"
    assert record["events"][-1].detail.startswith("reason=max_retries: body.items")
    assert (
        online_shop.buffer_status["dlq_size"],
        online_shop.buffer_status["pending"],
        "dead_letters" in online_shop.alerts,
    ) == (
        1,
        0,
        True,
    )

    online_shop.transport.fault = None
    await operator_actions.retry_dead_letter(online_shop.buffer, failing_id)
    await online_shop.run_sync()
    assert (failing_id in await list_cloud_receipts(harness), online_shop.buffer_status["dlq_size"]) == (
        True,
        0,
    )


@pytest.mark.parametrize("fault", [return_cloud_error, raise_timeout])
async def test_a_receipt_that_breaks_every_batch_blocks_no_other(online_shop, harness, fault):
    online_shop.transport.fault = raise_connection_error
    failing_id, *valid_ids = await online_shop.sign_sales(30)
    for _ in range(5):
        await online_shop.run_sync(seconds=20)
    online_shop.transport.fault = build_selective_fault(lambda sequence: sequence == 1, fault)
    await online_shop.run_sync(seconds=30)
    assert (await list_cloud_receipts(harness)).keys() == set(valid_ids)

    for _ in range(30):
        await online_shop.run_sync(seconds=61)
        assert online_shop.agent.breaker_state is BreakerState.CLOSED
    assert online_shop.get_receipt(failing_id)["retry_count"] <= 1, (
        "without other uploads, the failure may be an outage"
    )
    for _ in range(20):
        await online_shop.sign_sale()
        await online_shop.run_sync(seconds=61)
    assert (
        [dead_letter.id for dead_letter in operator_actions.iter_dead_letters(online_shop.buffer)],
        online_shop.buffer_status["synced"],
    ) == (
        [failing_id],
        49,
    )


async def test_a_manual_sync_beside_the_timer_uploads_each_receipt_once(online_shop, harness):
    ids = await online_shop.sign_sales(30)
    sync = online_shop.agent.sync_worker
    first, second, _ = await asyncio.gather(sync.sync_now(), sync.sync_now(), sync.run_cycle())

    assert (first + second, online_shop.transport.batches) == (Counter(synced=30), [list(range(1, 31))])
    assert (await list_cloud_receipts(harness)).keys() == set(ids)
    with pytest.raises(IdempotencyKeyReusedError):
        await online_shop.enqueue_sale("sale-0", pos_id="POS-002")


async def test_a_connection_lost_after_7_of_20_receipts_loses_and_duplicates_none(online_shop, harness):
    async def drop_connection(message, forward_request):
        online_shop.transport.fault, message["receipts"] = raise_connection_error, message["receipts"][:7]
        await forward_request()
        raise TransportError("the connection broke", may_have_arrived=True)

    ids, online_shop.transport.fault = await online_shop.sign_sales(20), drop_connection
    await online_shop.run_sync()
    assert (len(await list_cloud_receipts(harness)), online_shop.buffer_status["pending"]) == (7, 20)

    online_shop.transport.fault = None
    await online_shop.restart()
    assert online_shop.buffer_status["pending"] == 20
    await online_shop.run_sync()
    assert ((await list_cloud_receipts(harness)).keys(), online_shop.buffer_status["pending"]) == (
        set(ids),
        0,
    )


async def test_the_heartbeat_requeues_receipts_missing_from_the_cloud(online_shop, harness):
    async def drop_second_receipt(message, forward_request):
        message["receipts"][1] = message["receipts"][0]
        online_shop.transport.fault = None
        return await forward_request()

    ids, online_shop.transport.fault = await online_shop.sign_sales(3), drop_second_receipt
    await online_shop.run_sync()
    await online_shop.run_sync(seconds=31)

    (shop,) = (await harness.send_request("GET", "/api/v1/shops"))["shops"]
    assert (online_shop.transport.batches, (await list_cloud_receipts(harness)).keys()) == (
        [[1, 2, 3], [2]],
        set(ids),
    )
    assert (shop["missing"], shop["heartbeat"]["synced_through"]) == ([], 3)


async def test_a_host_clock_that_goes_back_is_reported_and_delays_no_upload(online_shop):
    online_shop.transport.fault = build_corruption_fault(1)
    await online_shop.sign_sale()
    await online_shop.run_sync()
    online_shop.transport.fault, online_shop.host_skew = None, timedelta(hours=-1)
    await online_shop.run_sync()
    assert (online_shop.buffer_status["synced"], list(online_shop.alerts)) == (1, ["host_clock"])


async def test_large_receipts_go_in_small_batches(online_shop):
    large_sale = {
        "items": [build_sale_item("1.00", name="Я" * 1000)] * 25,
        "payments": build_payments(card=25),
    }
    await asyncio.gather(*(online_shop.enqueue_sale(**large_sale) for _ in range(6)))
    await online_shop.run_sync()
    assert [len(batch) for batch in online_shop.transport.batches] == [4, 2]


async def test_a_sale_that_the_cloud_register_cannot_sign_is_shown_as_refused(open_shop, harness):
    shop = await open_shop(harness, has_register=False)
    id = (await shop.enqueue_sale()).id
    for _ in range(2):
        await shop.run_sync(minutes=1)
        await harness.run_due_work(minutes=1)
    assert (shop.get_receipt(id)["status"], list(shop.alerts)) == ("refused", ["sale_refused"])
    assert "ATOL" in shop.get_receipt(id)["message"]


@pytest.mark.slow
async def test_30_days_offline_then_all_arrive_once_and_are_pruned(open_shop, harness):
    shop = await open_shop(harness, days_ago=30)
    shop.transport.fault, ids = raise_connection_error, []
    for hour in range(30 * 24):
        if hour % 24 == 1:
            ids += await shop.sign_sales(8)
            await shop.agent.register_monitor.run_cycle()
            await shop.agent.prune_buffer()
        await shop.run_sync(hours=1)
    assert (shop.buffer_status["pending"], shop.buffer_status["dlq_size"], len(shop.document_numbers)) == (
        240,
        0,
        240,
    )

    shop.transport.fault = None
    await shop.run_sync(seconds=30)
    cloud_receipts = await list_cloud_receipts(harness)
    assert [cloud_receipts[id]["fiscal_doc"]["fiscal_doc_number"] for id in ids] == shop.document_numbers
    assert (len(cloud_receipts), shop.buffer_status["synced"], shop.buffer_status["dlq_size"]) == (
        240,
        240,
        0,
    )

    before = await shop.sign_sale("sale-0")
    shop.advance_clock(days=400)
    await shop.agent.prune_buffer()
    assert shop.database.read("SELECT count(*) FROM sales") == [(240,)], "Only the shop's clock has advanced."
    shop.advance_clock(days=-400)
    for days, expected_count in ((29, 241), (2, 2)):
        harness.clock.advance(days=days)
        await shop.run_sync(days=days)
        await shop.enqueue_sale()
        await shop.agent.prune_buffer()
        assert shop.database.read("SELECT count(*) FROM sales") == [(expected_count,)]
    await shop.restart()
    after = await shop.sign_sale("sale-0")
    assert (after["receipt_id"], after["fiscal_doc"], after["events"]) == (ids[0], before["fiscal_doc"], [])

    await clear_arrivals(harness, shop)
    await shop.run_sync()
    assert "cloud_lost_receipts" in shop.alerts


async def test_statement_cost_does_not_grow_with_the_buffer(online_shop, monkeypatch):
    """Count SQLite's virtual machine steps, which do not depend on machine load."""
    steps, connect = Counter(), sqlite3.connect

    def connect_with_step_counter(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.update(["all"]), 1)
        return connection

    async def count_steps():
        steps.clear()
        await online_shop.restart()
        await online_shop.sign_sale()
        await online_shop.agent.register_monitor.run_cycle()
        views.build_health_report(online_shop.agent)
        online_shop.agent._build_heartbeat()
        return steps["all"]

    await online_shop.sign_sales(2)
    await online_shop.agent.register_monitor.run_cycle()
    with (
        closing(connect(online_shop.directory / "edge.db")) as other_connection,
        other_connection,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sqlite3, "connect", connect_with_step_counter)
        baseline_steps = await count_steps()
        other_connection.executemany(
            "INSERT INTO receipts (id, key, digest, till, sold_at, hlc, signer, fiscal, upload) "
            "VALUES (?1, ?1, '', 'POS-001', '2027-01-01T00:00:00Z', '0-0', 'register', 'signed', 'pending')",
            [(str(number),) for number in range(5000)],
        )
        other_connection.commit()
        assert await count_steps() == pytest.approx(baseline_steps, rel=0.1)


@pytest.mark.parametrize(("seconds", "expected_sizes"), [(0.1, [1, 7, 2]), (3, [1] * 10)])
async def test_batches_grow_only_on_a_fast_connection(online_shop, monkeypatch, seconds, expected_sizes):
    async def delay_response(message, forward_request):
        online_shop.time += timedelta(seconds=seconds)
        return await forward_request()

    receipts = [await online_shop.enqueue_sale(f"sale-{number}") for number in range(10)]
    upload_bytes = len(online_shop.agent.sync_worker._outbox._encode_upload(receipts[0]))
    monkeypatch.setattr("edge_agent.workers.sync.BATCH_BYTES", int(upload_bytes * 1.9))
    online_shop.transport.fault = delay_response
    await online_shop.run_sync()

    assert list(map(len, online_shop.transport.batches)) == expected_sizes
