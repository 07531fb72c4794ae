"""Tests the real exporter against an ingestion endpoint on loopback."""

import asyncio
import json
import logging
import os
import socket
import threading
from unittest import mock
from uuid import uuid4

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from domain.log_context import bind_document_id
from fiscalflow.runtime.functions import FunctionWorker
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def resolved_hosts(monkeypatch):
    """Return the set of resolved hosts. Resolving any host but loopback fails before a packet is sent."""
    hosts, resolve = set(), socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        hosts.add(host)
        if host != "127.0.0.1":
            raise OSError(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    return hosts


@pytest.fixture
async def ingested_items(resolved_hosts):
    items = []

    async def handle_track(request):
        batch = json.loads(await request.read())
        items.extend(item["data"]["baseData"] for item in batch)
        return web.json_response({"itemsReceived": len(batch), "itemsAccepted": len(batch), "errors": []})

    app = web.Application()
    app.router.add_post("/v2.1/track", handle_track)
    async with Server(app, host="127.0.0.1") as server:
        connection_string = f"InstrumentationKey={uuid4()};IngestionEndpoint=http://127.0.0.1:{server.port}"
        with mock.patch.dict(
            os.environ, {"APPLICATIONINSIGHTS_CONNECTION_STRING": connection_string}, clear=True
        ):
            yield items


def create_function_worker(harness):
    worker = FunctionWorker()
    worker.get_services = mock.AsyncMock(return_value=harness.services)
    return worker


async def test_a_worker_sends_metrics_and_logs_only_to_the_ingestion_endpoint(
    harness, ingested_items, resolved_hosts
):
    before = set(threading.enumerate())
    worker = create_function_worker(harness)
    threads = {thread.name for thread in set(threading.enumerate()) - before}
    harness.zatca.inject("status", status=401)
    paused_id = (await harness.post_invoice(make_standard_invoice()))["id"]
    with bind_document_id("another"):
        logging.getLogger("handlers.steps").error("Broken", exc_info=ZeroDivisionError("by zero"))
    await worker.run_discovery()
    await worker._metrics_task
    # Runs in a thread, because this loop must respond to the final export.
    await asyncio.to_thread(asyncio.run, worker._exit_stack.aclose())

    metrics = [
        (m["name"], m["value"], i.get("properties")) for i in ingested_items for m in i.get("metrics", ())
    ]
    retrying = {"tenant": TENANT, "environment": "SANDBOX", "kind": "invoice", "state": "retrying"}
    assert [metric for metric in metrics if metric[0] == "fiscalflow_documents"] == [
        ("fiscalflow_documents", 1, retrying)
    ]
    nonzero_names = {name for name, value, _ in metrics if value}
    assert {"fiscalflow_attempts_failed_total", "fiscalflow_send_seconds_sum"} <= nonzero_names
    assert "fiscalflow_discovery_sweeps_total" in nonzero_names

    [trace] = (item for item in ingested_items if item.get("message", "").startswith("An account is paused"))
    assert (trace["properties"]["document"], trace["severityLevel"]) == (paused_id, 3)
    [error] = (item for item in ingested_items if "exceptions" in item)
    assert error["properties"]["document"] == "another"
    assert error["exceptions"][0]["typeName"] == "ZeroDivisionError"

    assert resolved_hosts == {"127.0.0.1"}
    # Statsbeat and remote settings would each add a thread that sends requests only later.
    assert len(threads) == 2, threads


async def test_no_sweep_waits_for_the_store_metrics(harness, ingested_items):
    worker = create_function_worker(harness)
    worker._store_metrics.refresh = lambda services: asyncio.Event().wait()
    await asyncio.wait_for(worker.run_discovery(), 30)

    assert not worker._metrics_task.done()
    worker._metrics_task.cancel()
    await asyncio.to_thread(asyncio.run, worker._exit_stack.aclose())


async def test_a_wrong_connection_string_stops_no_document(harness, ingested_items, caplog):
    os.environ["APPLICATIONINSIGHTS_CONNECTION_STRING"] = "nonsense"
    await harness.enqueue_invoice(make_standard_invoice())
    await create_function_worker(harness).run_discovery()

    assert "No telemetry is sent" in caplog.text
    assert harness.fake_publisher.published
