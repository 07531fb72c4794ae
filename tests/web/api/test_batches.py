"""The batch endpoints: per-invoice results, limits and fairness between tenants."""

import asyncio
import json
from contextlib import closing
from itertools import pairwise

import pytest

from fiscalflow.cli.submit import submit_file
from fiscalflow.runtime.host_api import serve_api
from fiscalflow.runtime.settings import Settings
from simulators.authorities import Authorities
from simulators.server import serve_simulator
from tests.support.harness import OTHER_TENANT
from tests.support.processes import request_json
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from web.api.batches import CHUNK_SIZE, MAX_BACKLOG, MAX_INVOICES

BATCH_PATH = "/api/v1/invoices/batch"
sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


async def test_each_invoice_has_its_result_and_a_repeat_books_nothing_twice(harness):
    batch = [
        make_standard_invoice("A"),
        make_standard_invoice("A", note="x"),
        make_standard_invoice("A"),
        make_simplified_invoice("B"),
    ]
    batch += [make_standard_invoice("C", line_items=[make_line_item(discont=1)]), {}, None]
    first_results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    await harness.run_due_work()
    repeat_results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]

    assert [result["outcome"] for result in first_results] == [
        "stored",
        "conflict",
        "known",
        "stored",
        *["invalid"] * 3,
    ]
    assert first_results[4]["errors"][0]["field"] == "line_items.0.discont"
    assert [(result["outcome"], result["status"]) for result in repeat_results[:2]] == [
        ("known", "CLEARED"),
        ("conflict", "CLEARED"),
    ]
    id_a, id_b = first_results[0]["id"], first_results[3]["id"]
    await harness.assert_finished_once(id_a, id_b)
    response = await harness.send_request("GET", f"{BATCH_PATH}?ids={id_b},nothing,{id_a}")
    assert response["invoices"] == [
        (await harness.get_invoice(id_b)).json,
        None,
        (await harness.get_invoice(id_a)).json,
    ]


@sqlite_only
async def test_a_batch_that_is_half_stored_can_be_sent_again(harness):
    batch = [make_standard_invoice("A"), make_standard_invoice("B")]
    harness.store.intake.inject_fault("add_row", after_effect=True)
    assert (await harness.send_request("POST", BATCH_PATH, batch)).status == 503

    results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    await harness.run_due_work()
    await harness.assert_finished_once(*(result["id"] for result in results))


@sqlite_only
async def test_batch_limits_are_enforced(harness):
    for body, status in [
        ([{}] * (MAX_INVOICES + 1), 413),
        (make_standard_invoice(), 422),
        (b"[" * 100_000, 422),
        ([], 200),
    ]:
        assert (await harness.send_request("POST", BATCH_PATH, body)).status == status
    assert (await harness.send_request("GET", f"{BATCH_PATH}?ids={',' * 3000}")).status == 422


@sqlite_only
async def test_a_batch_yields_to_the_event_loop_and_a_backlog_throttles_only_its_tenants_batches(harness):
    other_key, added_rows, row_counts = await harness.add_tenant(OTHER_TENANT), [], []
    harness.store.intake.inject_fault(
        "add_row", added_rows.append
    )  # The predicate records each row and never matches.
    batch_task = asyncio.create_task(
        harness.send_request(
            "POST", BATCH_PATH, [make_simplified_invoice(f"B{n}") for n in range(MAX_BACKLOG)]
        )
    )
    while not batch_task.done():
        row_counts.append(len(added_rows))
        await asyncio.sleep(0)
    assert (
        len(added_rows),
        max(next_count - previous_count for previous_count, next_count in pairwise(row_counts)),
    ) == (MAX_BACKLOG, CHUNK_SIZE)

    harness.settings.verdict_wait_seconds = 0.3
    throttled_response = await harness.send_request("POST", BATCH_PATH, [make_standard_invoice("NEXT")])
    assert (throttled_response.status, throttled_response.headers["Retry-After"], len(added_rows)) == (
        429,
        "1",
        MAX_BACKLOG,
    )
    assert f"limit of {MAX_BACKLOG} documents" in throttled_response["detail"]
    harness.settings.verdict_wait_seconds = 10
    assert (
        await harness.send_request("POST", BATCH_PATH, [make_standard_invoice("THEIRS")], other_key)
    ).status == 200
    assert (await harness.post_invoice(make_standard_invoice("LIVE")))["icv"] == 1


@sqlite_only
async def test_a_host_runs_a_batch_without_discovery_and_a_note_follows_its_original(harness):
    harness.services = harness.create_worker(is_single_worker=True)
    note = make_standard_invoice("N", invoice_type="381", original_invoice_number="A", reason="Returned")
    batch = [note, *(make_standard_invoice(f"F{n}") for n in range(CHUNK_SIZE))]
    batch += [make_standard_invoice("A"), make_standard_invoice("A"), make_standard_invoice("A", note="x")]
    results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    assert [result["outcome"] for result in results[-4:]] == ["stored", "stored", "known", "conflict"]

    await harness.services.documents.background_tasks.drain()
    ids = [results[0]["id"], results[-1]["id"]]
    path = f"{BATCH_PATH}?ids={','.join(ids)}"
    foreign_response = await harness.send_request("GET", path, None, await harness.add_tenant(OTHER_TENANT))
    cached, loaded = [(await harness.send_request("GET", path))["invoices"] for _ in range(2)]
    assert (cached, foreign_response["invoices"]) == (loaded, [None, None])
    assert (cached[0]["status"], cached[0]["warnings"]) == ("CLEARED", [])
    assert cached[0]["icv"] > cached[1]["icv"]
    await harness.assert_finished_once(*dict.fromkeys(result["id"] for result in results))


@sqlite_only
async def test_a_batch_result_is_awaited_and_is_not_served_once_it_is_stale(harness):
    harness.services = harness.create_worker(is_single_worker=True)
    harness.zatca.inject("reject", times=2)
    batch = [make_standard_invoice("A"), make_standard_invoice("B")]
    ids = [result["id"] for result in (await harness.send_request("POST", BATCH_PATH, batch))["results"]]

    async def get_status(id):
        return (await harness.send_request("GET", f"{BATCH_PATH}?wait=true&ids={id}"))["invoices"][0][
            "status"
        ]

    assert await get_status(ids[0]) == "REJECTED"
    await harness.services.documents.background_tasks.drain()
    await harness.send_request("POST", f"/api/v1/invoices/{ids[1]}/retry")
    assert await get_status(ids[1]) == "CLEARED"


@sqlite_only
async def test_a_host_runs_a_half_stored_batch_that_is_sent_again(harness):
    harness.services = harness.create_worker(is_single_worker=True)
    batch = [make_standard_invoice("A"), make_standard_invoice("B")]
    harness.store.intake.inject_fault("add_row", after_effect=True)
    assert (await harness.send_request("POST", BATCH_PATH, batch)).status == 503

    results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    await harness.services.documents.background_tasks.drain()
    await harness.assert_finished_once(*(result["id"] for result in results))


@sqlite_only
@pytest.mark.parametrize("is_single_worker", [False, True])
async def test_a_note_is_not_signed_while_its_original_in_the_batch_is_unstored(
    harness, monkeypatch, is_single_worker
):
    monkeypatch.setattr("services.references.route.ORIGINAL_POLL_DELAYS_SECONDS", ())
    monkeypatch.setattr("web.api.batches.CHUNK_SIZE", 1)
    harness.services = harness.create_worker(is_single_worker=is_single_worker)
    note = make_standard_invoice(
        "N",
        invoice_type="381",
        original_invoice_number="A",
        reason="Returned",
        line_items=[make_line_item(quantity=1000)],
    )
    batch = [note, make_standard_invoice("A"), note | {"reason": "Damaged"}]
    harness.store.intake.inject_fault("add_row", lambda row: b'"381"' not in row.command)
    assert (await harness.send_request("POST", BATCH_PATH, batch)).status == 503
    await harness.services.documents.background_tasks.drain()
    await harness.run_due_work()
    assert harness.count_bookings() == {}

    results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    assert [result["outcome"] for result in results] == ["stored", "stored", "conflict"]
    await harness.services.documents.background_tasks.drain()
    for _ in range(2):
        await harness.run_due_work(minutes=1)
    assert (await harness.get_invoice(results[0]["id"]))["errors"][0]["code"] == "EXCEEDS_ORIGINAL"


@sqlite_only
async def test_a_batch_stores_each_invoice_after_those_it_may_refer_to(harness):
    amounts = {"taxable_amount": "10.00", "tax_amount": "1.50", "tax_rate": 15}
    settlement = make_standard_invoice(
        "S", prepayments=[{"invoice_number": "P", "invoice_date": harness.clock().isoformat(), **amounts}]
    )
    batch = [
        make_standard_invoice("C", invoice_type="381", original_invoice_number="D", reason="Returned"),
        make_standard_invoice("D", invoice_type="383", original_invoice_number="S", reason="Price"),
        settlement,
        make_standard_invoice("S"),
        make_standard_invoice("P", invoice_type="386"),
    ]
    added_rows = []
    harness.store.intake.inject_fault("add_row", added_rows.append)  # It records, and never matches.
    results = (await harness.send_request("POST", BATCH_PATH, batch))["results"]
    assert [result["outcome"] for result in results] == ["stored"] * 3 + ["conflict", "stored"]
    assert [row.id for row in added_rows] == [result["id"] for result in reversed(results)]


@pytest.mark.slow
async def test_a_bulk_submission_does_not_block_live_invoices_or_another_tenants_batch(tmp_path, capsys):
    invoice_count = 1200
    (tmp_path / "load").write_text(
        "".join(json.dumps(make_simplified_invoice(f"L{n}")) + "\n" for n in range(invoice_count))
    )
    with closing(Authorities()) as authorities:
        async with serve_simulator(authorities) as simulator:
            settings = Settings(data=tmp_path, port=0, simulator=simulator, discovery_period_seconds=0.05)
            async with serve_api(settings, sandbox=True) as url:
                own_key, other_key = (
                    tenant["api_key"]
                    for tenant in json.loads((tmp_path / "sandbox.json").read_text())["tenants"]
                )
                options = {"wait": True, "retry_rejected": False, "as_json": True}
                submit_task = asyncio.create_task(submit_file(tmp_path / "load", own_key, url, **options))
                while not authorities.zatca.ledger() and not submit_task.done():
                    await asyncio.sleep(0.01)
                await asyncio.gather(
                    asyncio.to_thread(
                        request_json, f"{url}/api/v1/invoices", make_standard_invoice("LIVE"), own_key
                    ),
                    asyncio.to_thread(
                        request_json, url + BATCH_PATH, [make_standard_invoice("THEIRS")], other_key
                    ),
                )
                await submit_task
        booking_order = [booking["invoice_number"] for booking in authorities.zatca.ledger()]

    assert sorted(booking_order) == sorted(["LIVE", "THEIRS", *(f"L{n}" for n in range(invoice_count))])
    assert max(booking_order.index("LIVE"), booking_order.index("THEIRS")) < invoice_count - 100
    results = [json.loads(text) for text in capsys.readouterr().out.splitlines()]
    assert [(result["invoice_number"], result["status"]) for result in results] == [
        (f"L{n}", "CLEARED") for n in range(invoice_count)
    ]
