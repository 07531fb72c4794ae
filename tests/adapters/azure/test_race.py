"""Two worker processes share one store, with all faults injected, and one of them is killed."""

import asyncio
import json
import os
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import get_args

import aiohttp
import pytest

from domain.workflow.events import Event, RequestCompleted, get_event_type
from simulators.eventgrid import Subscription
from tests.support.azure_fixtures import build_environment_variables
from tests.support.azure_proxy import FAULTS, AzureProxy
from tests.support.samples import make_simplified_invoice, make_standard_invoice

INVOICE_COUNT = 30
SHORT_TIMEOUTS = {
    "call_timeout_seconds": 1.5,
    "lease_seconds": 3,
    "backoff_first_seconds": 0.2,
    "backoff_max_seconds": 0.5,
    "breaker_open_seconds": 0.5,
    "discovery_period_seconds": 0.2,
    "verdict_wait_seconds": 2,
}
SUBSCRIBED_EVENT_TYPES = [get_event_type(event) for event in get_args(Event) if event is not RequestCompleted]


@asynccontextmanager
async def start_worker(settings, seed):
    """Start a worker with its own proxy, so that the test can attribute each call to a worker."""
    proxy = AzureProxy(seed)
    async with proxy.proxy_services(settings) as proxied:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.support.azure_worker"),
            env=os.environ | build_environment_variables(proxied),
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            process.url, process.proxy = (await process.stdout.readline()).decode().strip(), proxy
            assert process.url
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def kill_on_chain_append(workers, counter):
    """Kill the worker that stores the entry `counter`, before it can record that in the stream."""

    def handle_applied_call(process, call):
        if "/chains/" in call.path and call.status == 201:
            segment = json.loads(call.body)
            if int(segment["id"]) <= counter <= segment["counter"]:
                process.kill()

    for process in workers:
        process.proxy.on_forwarded = partial(handle_applied_call, process)


@pytest.mark.slow
async def test_every_invoice_is_booked_once_and_the_chain_has_no_gap_or_fork(azure_harness, proxy):
    harness = azure_harness
    settings = proxy.direct.model_copy(
        update=SHORT_TIMEOUTS
        | {"simulator": harness.simulator_url, "master_key": harness._master_key.decode()}
    )
    proxy.topic.duplicate_probability, proxy.topic.max_delivery_delay_seconds = 0.2, 2

    async def post_invoice(url, request, prefer):
        headers = {"X-API-Key": harness.api_key, "Prefer": prefer}
        with suppress(aiohttp.ClientError):
            async with harness.session.post(
                f"{url}/api/v1/invoices", json=request, headers=headers
            ) as response:
                assert response.status in (200, 202, 503)
                return (await response.json()).get("id")

    async def send_to_all_workers(number):
        """Post the invoice to both workers concurrently, as an ERP might, until one returns its ID."""
        await asyncio.sleep(number * 0.05)
        request = (make_standard_invoice if number % 2 else make_simplified_invoice)(f"INV-{number}")
        ids = set()
        while not ids:
            posts = (
                post_invoice(process.url, request, "" if number % 3 else "respond-async")
                for process in workers
            )
            ids = set(await asyncio.gather(*posts)) - {None}
        (id,) = ids
        return id

    async with AsyncExitStack() as stack:
        workers = await asyncio.gather(
            *(stack.enter_async_context(start_worker(settings, n)) for n in range(2))
        )
        for process in workers:
            process.proxy.fault_probability = 0.03
            for fault in FAULTS:
                process.proxy.inject_fault(fault)
            proxy.topic.subscriptions.append(
                Subscription(str(process.pid), f"{process.url}/events", SUBSCRIBED_EVENT_TYPES)
            )
        kill_on_chain_append(workers, INVOICE_COUNT // 2)
        async with asyncio.timeout(90):
            ids = await asyncio.gather(*map(send_to_all_workers, range(INVOICE_COUNT)))
            for id in ids:
                while (await harness.get_intake_row(id)).is_open:
                    await asyncio.sleep(0.2)
        assert {process.returncode for process in workers} == {-9, None}

    await harness.assert_finished_once(*ids)
    assert sum((process.proxy.injected_counts for process in workers), Counter()).keys() == set(FAULTS)
    entries = await harness.get_chain_entries()
    assert sorted(entry.document for entry in entries) == sorted(ids)
    assert all(previous.hash in entry.payload for previous, entry in pairwise(entries))
    invoices = (await harness.list_invoices())["invoices"]
    assert {(invoice["status"], invoice["icv"], invoice["hash"]) for invoice in invoices} == {
        ("CLEARED", entry.counter, entry.hash) for entry in entries
    }
