"""Runs function_app.py in a separate process, with the Event Grid simulator and the emulators."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from runpy import run_path
from zipfile import ZipFile

import aiohttp
import azure.functions as func
import pytest
from cryptography.fernet import Fernet

from domain.errors import ServiceUnavailableError
from fiscalflow.runtime import functions
from fiscalflow.sandbox.demo.azure import PROJECT_DIRECTORY, run_azure_scenarios, run_emulated_app
from fiscalflow.sandbox.tenants import SELLERS
from services.accounts import Tenant
from simulators.eventgrid import PROBATION_FAILURE_COUNT
from simulators.functions.host import WEBHOOK_PATH
from simulators.functions.process import run_function_host
from tests.support.samples import make_simplified_invoice, make_standard_invoice
from tests.support.shared_data import skip_or_fail
from tests.support.stored import make_intake_row

TENANT = next(iter(SELLERS))
EVENT = {
    "specversion": "1.0",
    "id": "1",
    "source": "/fiscalflow",
    "type": "workflow.submission.prepared.v1",
    "time": "2027-01-02T12:00:00Z",
    "data": {"tenant": TENANT, "document": "unseen", "version": 1},
}


async def wait_until_booked_once(app, *invoices):
    """Poll the store directly, because a read through the API repairs projections."""
    intake = app.services.documents.context.store.intake
    async with asyncio.timeout(60):
        for invoice in invoices:
            while (row := await intake.get_row(TENANT, invoice["id"])).is_open:
                await asyncio.sleep(0.05)
            assert row.status == "Pass"
    booking_counts = Counter(booking["invoice_number"] for booking in app.authorities.zatca.ledger())
    assert [booking_counts[invoice["invoice_number"]] for invoice in invoices] == [1] * len(invoices)


@pytest.mark.slow
async def test_microsofts_worker_indexes_the_deployed_package_and_runs_every_function(
    azure_emulators, tmp_path
):
    if not (PROJECT_DIRECTORY / ".venv-worker/.installed").exists():
        skip_or_fail("needs Python 3.14 and Microsoft's worker library, which `make azure-tools` installs")
    run_path(PROJECT_DIRECTORY / "infra/app_package.py")["build_package"](tmp_path / "app.zip")
    ZipFile(tmp_path / "app.zip").extractall(tmp_path / "app")
    package_options = {
        "project": tmp_path / "app",
        "worker_python": PROJECT_DIRECTORY / ".venv-worker/bin/python",
    }

    async with run_emulated_app(azure_emulators, {"backoff_first_seconds": 0.1}, **package_options) as app:
        await run_azure_scenarios(app)
        assert {
            name: (item["trigger"]["type"], item["finished"] > 0, item["failed"])
            for name, item in (await app.get_function_report()).items()
        } == {
            "Api": ("httpTrigger", True, 0),
            "Discovery": ("timerTrigger", True, 0),
            "PrepareSubmission": ("eventGridTrigger", True, 0),
            "SubmitJob": ("eventGridTrigger", True, 0),
            "PollExternalJob": ("eventGridTrigger", True, 0),
            "CompleteRequest": ("eventGridTrigger", True, 0),
        }

        # The platform's ASGI bridge could corrupt a query string or a streamed response.
        invoice = await app.client.call_invoice_api("POST", body=make_standard_invoice("فاتورة/1 #?"))
        page = await app.client.call_invoice_api("GET", "?invoice_number=فاتورة%2F1%20%23%3F")
        assert [item["id"] for item in page["invoices"]] == [invoice["id"]]
        assert (await app.client.call_invoice_api("GET", f"/{invoice['id']}/logs"))["logs"]
        await check_console_session(app.client, invoice)


async def check_console_session(client, invoice):
    """Sign in to and out of the console, because the Functions host rewrites cookies."""
    async with aiohttp.ClientSession(client.api_url, cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        assert (await browser.post("/console/sign-in", data={"key": client.api_key})).url.path == "/console"
        assert invoice["id"] in await (await browser.get("/console/documents")).text()
        assert (await browser.get("/console/static/console.css")).content_type == "text/css"
        await browser.post("/console/sign-out")
        assert (await browser.get("/console")).url.path == "/console/sign-in"


async def test_redelivery_after_an_event_grid_timeout_sends_the_invoice_once(azure_emulators):
    async with run_emulated_app(azure_emulators, {}, topic_speed=150) as app:
        await app.client.inject_fault("delay", seconds=1)
        invoice = await app.submit_async(make_standard_invoice())
        await wait_until_booked_once(app, invoice)
        await app.topic.wait_until_idle()

        first, *redeliveries = (
            attempt for attempt in app.topic.attempts if attempt.subscription == "SubmitJob"
        )
        assert first.status is None
        assert first.event["id"] in [attempt.event["id"] for attempt in redeliveries]
        events = (await app.client.call_invoice_api("GET", f"/{invoice['id']}/events"))["events"]
        assert [event["type"] for event in events].count("workflow.delivery.started.v1") == 1
        assert len([call for call in app.authorities.zatca.calls() if "clearance" in str(call)]) == 1


async def test_slow_sends_are_acknowledged_before_event_grid_times_out(azure_emulators):
    """At this speed Event Grid's timeout is 3 s, and the sends last longer."""
    async with run_emulated_app(
        azure_emulators, {"event_acknowledgement_seconds": 0.2}, topic_speed=10
    ) as app:
        await app.client.inject_fault("delay", seconds=3.2, times=PROBATION_FAILURE_COUNT)
        invoices = [
            await app.submit_async(make_standard_invoice(f"A-{n}")) for n in range(PROBATION_FAILURE_COUNT)
        ]
        await wait_until_booked_once(app, *invoices)
        await app.topic.wait_until_idle()

        statuses = [attempt.status for attempt in app.topic.attempts if attempt.subscription == "SubmitJob"]
        assert statuses == [202] * len(invoices)

        # The same app, to save its start-up time: the host drops a chunked body.
        response = await app.client.session.post(
            f"{app.client.api_url}/api/v1/invoices",
            json=make_standard_invoice("chunked"),
            headers={"X-API-Key": app.client.api_key},
            chunked=True,
        )
        assert (response.status, "Content-Length" in (await response.json())["detail"]) == (411, True)


async def test_every_document_finishes_when_event_grid_duplicates_reorders_or_drops_events(azure_emulators):
    policy = {"lease_seconds": 2, "call_timeout_seconds": 1, "backoff_first_seconds": 0.1}
    async with run_emulated_app(azure_emulators, policy, topic_speed=10) as app:
        app.topic.duplicate_probability, app.topic.max_delivery_delay_seconds = 1, 1
        duplicated = await asyncio.gather(
            *(app.enqueue_invoice(make_standard_invoice(f"A-{n}")) for n in range(5))
        )
        await wait_until_booked_once(app, *duplicated)
        await app.topic.wait_until_idle()

        app.topic.drops_all_events, attempt_count = True, len(app.topic.attempts)
        dropped = [
            await app.enqueue_invoice(make_standard_invoice("B-1")),
            await app.submit_async(make_simplified_invoice("B-2")),
        ]
        await wait_until_booked_once(app, *duplicated, *dropped)
        assert len(app.topic.attempts) == attempt_count
        assert sorted(booking["icv"] for booking in app.authorities.zatca.ledger()) == list(range(1, 8))


async def test_without_azure_settings_every_function_refuses_and_no_database_is_made(tmp_path):
    variables = {"FISCALFLOW_DISCOVERY_SCHEDULE": "*/5 * * * * *", "FISCALFLOW_DATA": str(tmp_path / "data")}
    async with run_function_host(PROJECT_DIRECTORY, variables) as url, aiohttp.ClientSession(url) as session:
        api_response = await session.get("/api/v1/invoices")
        step_response = await session.post(f"{WEBHOOK_PATH}?functionName=SubmitJob", json=EVENT)

        assert (api_response.status, step_response.status) == (503, 500)
        for message in ((await api_response.json())["detail"], await step_response.text()):
            assert "SQLite is refused on Azure" in message
            assert "FISCALFLOW_COSMOS_URL" in message
    assert not (tmp_path / "data").exists()


def test_serve_is_refused_inside_a_function_app(tmp_path):
    command = [sys.executable, "-m", "fiscalflow", "serve", "--port", "0", "--data", tmp_path / "data"]
    environment = os.environ | {"FUNCTIONS_WORKER_RUNTIME": "python"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    assert (process.returncode, (tmp_path / "data").exists()) == (1, False)
    assert process.stderr.startswith("Error: SQLite is refused on Azure")


@pytest.fixture
async def worker(azure_environment, monkeypatch):
    """Yield an in-process worker whose `open_count` is the number of times that it created its clients."""
    topic = {"FISCALFLOW_TOPIC_URL": "http://127.0.0.1/api/events", "FISCALFLOW_TOPIC_KEY": "unused"}
    for name, value in (azure_environment | topic).items():
        monkeypatch.setenv(name, value)
    worker, original = functions.FunctionWorker(), functions.open_azure_services
    worker.open_count = 0

    @asynccontextmanager
    async def open_and_count(settings):
        worker.open_count += 1
        async with original(settings) as services:
            yield services

    monkeypatch.setattr(functions, "open_azure_services", open_and_count)
    yield worker
    await worker._exit_stack.aclose()


async def test_clients_are_created_once_and_a_failure_is_not_cached(worker, monkeypatch):
    monkeypatch.setenv("FISCALFLOW_MASTER_KEY", "@Microsoft.KeyVault(VaultName=v;SecretName=master-key)")
    with pytest.raises(ServiceUnavailableError, match="Key Vault reference was not resolved"):
        await worker.run_discovery()

    monkeypatch.setenv("FISCALFLOW_MASTER_KEY", Fernet.generate_key().decode())
    await asyncio.gather(*(worker.run_discovery() for _ in range(5)))
    assert worker.open_count == 1


async def test_concurrent_callers_share_one_failed_attempt_to_create_clients(worker, monkeypatch):
    monkeypatch.setattr("adapters.azure.calls.RETRY_DELAYS_SECONDS", ())
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "FISCALFLOW_TABLES_URL", f"http://127.0.0.1:{closed_socket.getsockname()[1]}/emulated"
        )
        errors = await asyncio.gather(*(worker.get_services() for _ in range(20)), return_exceptions=True)

    assert ({type(error) for error in errors}, worker.open_count) == ({ServiceUnavailableError}, 1)


async def test_a_wrong_master_key_is_refused_before_any_work(worker, monkeypatch):
    await worker.get_services()
    monkeypatch.setenv("FISCALFLOW_MASTER_KEY", Fernet.generate_key().decode())

    with pytest.raises(ServiceUnavailableError, match="master key is not the one"):
        await functions.FunctionWorker().get_services()


async def test_discovery_starts_one_upgrade_and_does_not_wait_for_it(worker, monkeypatch):
    upgraded_stores = []

    async def upgrade_forever(store):
        upgraded_stores.append(store)
        await asyncio.Event().wait()

    monkeypatch.setattr(functions, "upgrade_store", upgrade_forever)
    await worker.run_discovery()
    await worker.run_discovery()
    assert upgraded_stores == [(await worker.get_services()).documents.context.store]


async def test_a_blocked_task_does_not_delay_the_next_sweep(worker, monkeypatch):
    monkeypatch.setattr(functions, "SWEEP_INTERVAL_SECONDS", 0.01)
    intake, second = (await worker.get_services()).documents.context.store.intake, asyncio.Event()

    async def block_first_document(discovery, claimed):
        if claimed.id == "first":
            await intake.add_row(make_intake_row("second", lease_until=None))
            await second.wait()
        second.set()

    monkeypatch.setattr(functions.Discovery, "_publish_document", block_first_document)
    await intake.add_row(make_intake_row("first", lease_until=None))
    await asyncio.wait_for(worker.run_discovery(), 30)
    assert second.is_set()


async def test_a_step_that_cannot_finish_does_not_acknowledge(worker, monkeypatch):
    monkeypatch.setattr("handlers.workflow.CONFLICT_DELAYS_SECONDS", (0, 0))
    fields = EVENT | {"time": datetime.now(UTC), "subject": None, "datacontenttype": None, "dataschema": None}

    with pytest.raises(ServiceUnavailableError, match="not visible yet"):
        await worker.handle_event(func.CloudEvent(**fields))


async def test_an_unexpected_error_still_returns_the_api_error_body(worker, monkeypatch, caplog):
    async def raise_error(secret):
        raise ZeroDivisionError

    monkeypatch.setattr((await worker.get_services()).accounts.keys, "authenticate", raise_error)
    request = func.HttpRequest("GET", "http://app/api/v1/invoices", headers={"X-API-Key": "k"}, body=b"")
    response = await func.AsgiMiddleware(worker.handle_request).handle_async(request)

    assert response.status_code == 500
    assert "safe to send" in json.loads(response.get_body())["detail"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("body", "expected_status"), [(b"", 411), (b'{"invoice_number": ', 422)])
async def test_a_chunked_body_is_read_if_the_host_passes_it(worker, body, expected_status):
    accounts = (await worker.get_services()).accounts
    await accounts.add_tenant(Tenant(TENANT, "Shop"))
    headers = {"X-API-Key": await accounts.keys.issue_key(TENANT, "SANDBOX"), "Transfer-Encoding": "chunked"}
    request = func.HttpRequest("POST", "http://app/api/v1/invoices", headers=headers, body=body)
    response = await func.AsgiMiddleware(worker.handle_request).handle_async(request)

    assert response.status_code == expected_status
