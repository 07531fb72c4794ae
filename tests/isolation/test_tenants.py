"""One tenant's or document's failures, hanging calls and heavy requests do not affect the others."""

import asyncio
import json
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import pytest

from adapters.local_queue import LocalQueue
from adapters.sqlite.store import create_sqlite_store, open_database
from domain import parsing
from domain.quota import Quota
from fiscalflow.runtime.wiring import KINDS
from handlers import discovery, steps
from handlers.background_tasks import BackgroundTasks
from handlers.discovery import Discovery
from handlers.fair_limiter import FairLimiter
from handlers.workflow import handle_notification
from services import cpu_pool
from services.accounts import OfdAccount, WebhookConfig, WebhookEndpoint
from services.queries import search
from services.queries.health import list_failing_confirmation_services
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload
from web.api import invoices

HANDLER_COUNT, CALL_COUNT, BACKLOG_SIZE = 16, 8, 30


@pytest.fixture
async def store(tmp_path):
    database = open_database(tmp_path / "test.db")
    yield create_sqlite_store(database, KINDS)
    await database.close()


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class BlockedCalls:
    """Replaces a transport's method. Calls made before `stop_blocking` hang until the test ends."""

    def __init__(self, monkeypatch, transport, method_name):
        self.count, self.is_blocking = 0, True
        self._method = getattr(transport, method_name)
        monkeypatch.setattr(transport, method_name, self._call_method)

    async def _call_method(self, *arguments):
        if self.is_blocking:
            self.count += 1
            await asyncio.Event().wait()
        return await self._method(*arguments)


@asynccontextmanager
async def run_workers(harness):
    """Run a host's workers with small quotas, and yield its discovery."""
    context, queue, tasks = harness.context, LocalQueue(HANDLER_COUNT), BackgroundTasks()
    context.publisher, context.call_limiter = queue, FairLimiter(CALL_COUNT)
    handler = partial(handle_notification, context, run_all_due_steps=True)
    dispatcher = asyncio.create_task(queue.dispatch_notifications(handler, tasks))
    try:
        yield Discovery(context, queue.has_capacity)
    finally:
        dispatcher.cancel()
        await tasks.drain(0)


async def test_hanging_calls_take_only_their_tenants_share_of_calls_and_handlers(harness, monkeypatch):
    monkeypatch.setattr(steps, "CALL_SLOT_TIMEOUT_SECONDS", 600)
    other_key = await harness.add_tenant(OTHER_TENANT)
    calls = BlockedCalls(monkeypatch, harness.transport, "send_request")
    async with run_workers(harness) as host_discovery:
        for number in range(BACKLOG_SIZE):
            await harness.enqueue_invoice(make_simplified_invoice(f"INV-{number}"))
        await host_discovery.sweep()
        await wait_until(lambda: calls.count == CALL_COUNT // 2)
        calls.is_blocking = False

        await harness.enqueue_invoice(make_simplified_invoice("OTHER"), other_key)
        await host_discovery.sweep()
        await wait_until(harness.count_bookings)
        assert harness.count_bookings() == {"OTHER": 1}


async def test_a_hanging_webhook_receiver_delays_no_invoice_of_any_tenant(harness, monkeypatch):
    monkeypatch.setattr(steps, "CALL_SLOT_TIMEOUT_SECONDS", 0.01)
    other_key = await harness.add_tenant(OTHER_TENANT)
    endpoint = WebhookEndpoint("e1", harness.url, "whsec_c2VjcmV0")
    await harness.services.accounts.save_account(TENANT, "SANDBOX", WebhookConfig((endpoint,)))
    for number in range(BACKLOG_SIZE):
        await harness.post_invoice(make_simplified_invoice(f"INV-{number}"))
    calls = BlockedCalls(monkeypatch, harness.transport, "post_webhook")
    async with run_workers(harness) as host_discovery:
        await host_discovery.sweep()
        await wait_until(lambda: calls.count == CALL_COUNT // 2)

        await harness.enqueue_invoice(make_simplified_invoice("OWN"))
        await harness.enqueue_invoice(make_simplified_invoice("OTHER"), other_key)
        await host_discovery.sweep()
        await wait_until(lambda: harness.count_bookings().keys() >= {"OWN", "OTHER"})
        assert calls.count == CALL_COUNT // 2


async def test_a_document_without_a_call_slot_is_sent_later_and_records_no_failure(harness, monkeypatch):
    monkeypatch.setattr(steps, "CALL_SLOT_TIMEOUT_SECONDS", 0.01)
    harness.settings.verdict_wait_seconds = 0.1
    limiter = harness.context.call_limiter = FairLimiter(1)
    await limiter.acquire(("other",))
    response = await harness.post_invoice(make_simplified_invoice())
    await harness.services.documents.background_tasks.drain()
    assert (response.status, harness.zatca.calls()) == (202, [])

    limiter.release(("other",))
    await harness.run_due_work(seconds=3)
    await harness.assert_finished_once(response["id"])
    assert [entry["status"] for entry in (await harness.get_invoice(response["id"], "/logs"))["logs"]] == [
        "CLEARED"
    ]


async def test_discovery_skips_a_tenant_with_hanging_recovered_documents(harness, monkeypatch):
    monkeypatch.setattr(discovery, "BATCH_ROWS", 2)
    monkeypatch.setattr(discovery, "MAX_TENANT_DOCUMENTS", 4)
    monkeypatch.setattr(discovery, "MAX_CONCURRENT_DOCUMENTS", 8)
    other_key = await harness.add_tenant(OTHER_TENANT)
    for number in range(10):
        await harness.enqueue_invoice(make_simplified_invoice(f"INV-{number}"))
    await harness.run_discovery()  # Its notifications are never delivered.
    harness.clock.advance(seconds=100)
    calls, recovery = BlockedCalls(monkeypatch, harness.transport, "send_request"), Discovery(harness.context)
    sweep = asyncio.create_task(recovery.sweep())
    await wait_until(lambda: calls.count == 4)

    id = await harness.enqueue_invoice(make_simplified_invoice("OTHER"), other_key)
    await wait_until(lambda: harness.fake_publisher.published[-1].document == id)
    assert calls.count == 4
    sweep.cancel()
    await recovery.background.drain(0)


async def test_ten_invoices_that_always_fail_do_not_keep_the_breaker_open(harness):
    for number in range(10):
        harness.zatca.inject("status", times=None, invoice_number=f"BAD-{number}", status=500)
        await harness.post_invoice(make_simplified_invoice(f"BAD-{number}"))
    for _ in range(6):
        await harness.run_due_work(seconds=301)

    statuses = []
    for number in range(15):
        await harness.run_due_work(seconds=100)
        statuses.append((await harness.post_invoice(make_simplified_invoice(f"INV-{number}")))["status"])
    assert statuses == ["CLEARED"] * 15


async def test_valid_invoices_behind_ten_new_failing_ones_are_all_sent(harness):
    for number in range(10):
        harness.zatca.inject("status", times=None, invoice_number=f"BAD-{number}", status=500)
        await harness.enqueue_invoice(make_simplified_invoice(f"BAD-{number}"))
        await harness.run_due_work()
    for number in range(15):
        await harness.enqueue_invoice(make_simplified_invoice(f"INV-{number}"))
    await harness.run_due_work()
    assert harness.count_bookings() == {}  # Five failures in a row look like an outage.

    for _ in range(30):
        await harness.run_due_work(seconds=3)
    assert harness.count_bookings() == {f"INV-{number}": 1 for number in range(15)}


async def test_a_wrong_sandbox_ofd_key_does_not_delay_production_receipts(harness):
    accounts = harness.services.accounts
    await accounts.save_account(TENANT, "SANDBOX", OfdAccount("wrong-key"))
    await ShopClient(harness, await harness.add_device()).send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    await harness.run_due_work(seconds=5)
    assert list_failing_confirmation_services(harness.context, TENANT, "SANDBOX") == ["OFD"]

    # PRODUCTION has no OFD account, so its poll reads the register's acknowledgement and makes no call.
    device_key = await accounts.keys.issue_key(TENANT, "PRODUCTION", device="shop-2")
    upload = make_upload(2, make_fiscal_doc(2), ofd_acknowledged=True)
    await ShopClient(harness, device_key).send_uploads(upload)
    await harness.run_due_work()
    key = await accounts.keys.issue_key(TENANT, "PRODUCTION")
    receipt = await harness.send_request("GET", f"/api/v1/receipts/{upload['receipt_id']}", key=key)
    assert receipt["status"] == "CLEARED"


async def test_a_key_over_its_rate_limit_gets_429_and_other_keys_do_not(harness):
    harness.settings.requests_per_minute = 2
    second_key = await harness.services.accounts.keys.issue_key(TENANT, "SANDBOX")
    assert [(await harness.list_invoices()).status for _ in range(2)] == [200, 200]

    refused = await harness.post_invoice(make_simplified_invoice())
    assert (refused.status, "limit of 2 requests a minute" in refused["detail"]) == (429, True)
    assert 1 <= int(refused.headers["Retry-After"]) <= 30
    assert (await harness.list_invoices(key=second_key))["invoices"] == []


async def test_a_tenant_gets_half_of_the_concurrent_requests(harness, monkeypatch):
    other_key = await harness.add_tenant(OTHER_TENANT)
    harness.app.state.request_quota = Quota(4)
    calls = BlockedCalls(monkeypatch, harness.transport, "send_request")
    waiting = asyncio.gather(*(harness.post_invoice(make_simplified_invoice(number)) for number in "AB"))
    await wait_until(lambda: calls.count == 2)

    refused = await harness.list_invoices()
    assert (refused.status, "limit of 4 concurrent requests" in refused["detail"]) == (429, True)
    assert (await harness.list_invoices(key=other_key)).status == 200
    await harness.services.documents.background_tasks.drain(0)
    await waiting
    assert (await harness.list_invoices()).status == 200


class BlockedCpuPool:
    """Holds each job until the test releases it, then runs it in this process."""

    def __init__(self):
        self.waiting_jobs, self.release = [], asyncio.Semaphore(0)

    async def run_job(self, tenant, function, arguments):
        self.waiting_jobs.append((tenant, function.__name__))
        await self.release.acquire()
        return function(*arguments)


async def test_other_tenants_are_served_while_a_large_invoice_is_parsed_and_rendered(harness, monkeypatch):
    other_key, pool = await harness.add_tenant(OTHER_TENANT), BlockedCpuPool()
    monkeypatch.setattr(cpu_pool, "CURRENT_POOL", ContextVar("cpu_pool", default=pool))
    large_invoice = make_standard_invoice("LARGE", line_items=[make_line_item()] * 500)
    response = asyncio.create_task(harness.post_invoice(large_invoice))
    for job_count in (1, 2, 3):  # Parsing at intake, parsing to select the unit, and rendering.
        await wait_until(lambda expected=job_count: len(pool.waiting_jobs) == expected)
        other = await harness.post_invoice(make_standard_invoice(f"INV-{job_count}"), key=other_key)
        assert (other["status"], response.done()) == ("CLEARED", False)
        pool.release.release()
    assert (await response)["status"] == "CLEARED"
    assert [tenant for tenant, _ in pool.waiting_jobs] == [TENANT] * 3


@pytest.mark.parametrize(
    ("line_changes", "expected_status"),
    [
        ({"tax_rate": 14}, "REJECTED"),
        ({"tax_rate": 0, "tax_category": "Z", "exemption_code": "VATEX-SA-35"}, "CLEARED"),
    ],
)
async def test_a_large_request_is_never_parsed_in_the_server_process(
    harness, monkeypatch, line_changes, expected_status
):
    validated_models = []
    monkeypatch.setattr(parsing, "validate_request", lambda model, value: validated_models.append(model))
    body = make_standard_invoice(line_items=[make_line_item(**line_changes)] * 500)
    id = (await harness.post_invoice(body))["id"]
    assert (await harness.get_invoice(id))["status"] == expected_status
    assert validated_models == []


async def test_a_backlog_of_large_invoices_does_not_overflow_the_cpu_queue(harness, monkeypatch):
    monkeypatch.setattr(cpu_pool, "MAX_QUEUED_JOBS", 2)
    harness.context.large_document_limiter = FairLimiter(4)
    ids = [
        await harness.enqueue_invoice(
            make_simplified_invoice(f"INV-{number}", line_items=[make_line_item(name="x" * 900)] * 40)
        )
        for number in range(6)
    ]
    await harness.run_due_work()
    await harness.assert_finished_once(*ids)


async def test_a_request_is_served_between_the_pages_of_reports(harness, monkeypatch):
    other_key = await harness.add_tenant(OTHER_TENANT)
    for number in range(BACKLOG_SIZE):
        await harness.post_invoice(make_simplified_invoice(f"INV-{number}"))
    monkeypatch.setattr(search, "PAGE_SIZE", 1)
    page_counts = []
    report = asyncio.create_task(
        build_report(
            harness.store,
            DocumentFilter(TENANT, "SANDBOX"),
            progress=lambda _, count: page_counts.append(count),
        )
    )
    assert (await harness.list_invoices(key=other_key)).status == 200
    assert sum(page_counts) < BACKLOG_SIZE
    await report
    assert sum(page_counts) == BACKLOG_SIZE


@pytest.mark.slow
async def test_a_batch_near_10_mib_is_stored_although_its_total_values_exceed_the_json_limit(harness):
    batch = [make_simplified_invoice(f"INV-{n}", line_items=[make_line_item()] * 255) for n in range(500)]
    body = json.dumps(batch).encode()
    assert len(body) > 10_000_000
    assert body.count(b",") > parsing.MAX_VALUES
    response = await harness.send_request("POST", "/api/v1/invoices/batch", body)
    assert [result["outcome"] for result in response["results"]] == ["stored"] * 500


async def test_a_batch_of_400_000_values_is_refused_by_its_count(harness):
    response = await harness.send_request("POST", "/api/v1/invoices/batch", b"[%b1]" % (b"1," * 400_000))
    assert (response.status, response["detail"]) == (413, "A batch holds at most 500 invoices.")


async def test_logs_are_paged_by_count_and_size_and_can_omit_payloads(harness, monkeypatch):
    harness.zatca.inject("status", times=5, status=401)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    for _ in range(5):
        await harness.run_due_work(seconds=301)

    async def read_pages(query):
        pages = [await harness.get_invoice(id, f"/logs?{query}")]
        while cursor := pages[-1]["next_cursor"]:
            pages.append(await harness.get_invoice(id, f"/logs?{query}&cursor={cursor}"))
        return [page["logs"] for page in pages]

    [entries] = await read_pages("")
    assert [entry["status"] for entry in entries] == ["ERROR"] * 5 + ["CLEARED"]
    assert await read_pages("limit=3") == [entries[:3], entries[3:]]

    monkeypatch.setattr(invoices, "MAX_LOG_PAGE_BYTES", len(entries[0]["generated_xml"]))
    assert await read_pages("") == [[entry] for entry in entries]
    for entry in entries:
        del entry["request_payload"], entry["generated_xml"]
    assert await read_pages("payloads=false") == [entries]
    assert (await harness.get_invoice(id, "/logs?cursor=-1")).status == 422
