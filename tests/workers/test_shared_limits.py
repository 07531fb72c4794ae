"""Limits, caches, /health and /metrics on a real host with two workers."""

import asyncio
import hashlib
import select
import sqlite3
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from adapters.sqlite.store import create_sqlite_store
from fiscalflow.runtime.data_directory import load_master_key, open_host_database
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import KINDS, utc_now
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT
from services.accounts.repository import LOCAL_CACHE_TTL, AccountRepository
from tests.isolation.sockets import connect, encode_post_headers, read_response
from tests.support.processes import run_fiscalflow, wait_until
from tests.support.samples import make_sale, make_standard_invoice
from tests.workers.support import ASYNC_HEADERS, start_host, wait_for_status

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

MEBIBYTE = 1024 * 1024


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with start_host(
        tmp_path_factory.mktemp("data"), backoff_first_seconds=0.05, breaker_open_seconds=0.2
    ) as host:
        yield host


@pytest.fixture
def clients(host):
    return host.connect_to_each_worker()


def test_connections_are_spread_evenly_and_fill_the_worker_that_lost_some(host):
    clients = [host.open_client() for _ in range(20)]
    assert sorted(Counter(client.worker for client in clients).values()) in ([10, 10], [9, 11])

    (child,) = host.list_children()
    for client in clients:
        if client.worker == child:
            client.close()
    wait_until(lambda: len(child.net_connections()) < 5)
    assert {host.open_client().worker for _ in range(5)} == {child}


def test_a_request_that_is_repeated_on_another_worker_is_sent_once(host, clients):
    host.call_simulator("zatca/faults", {"kind": "delay", "seconds": 1, "invoice_number": "REPEATED"})
    request = make_standard_invoice("REPEATED")
    invoice = clients[1].send_request("/api/v1/invoices", request, ASYNC_HEADERS)[1]
    wait_until(lambda: not host.call_simulator("zatca/faults")["faults"])

    assert clients[0].send_request("/api/v1/invoices", request)[1]["status"] == "CLEARED"
    assert [call["hash"] for call in host.call_simulator("zatca/calls")["calls"]].count(invoice["hash"]) == 1


def test_each_worker_reports_the_metrics_of_the_whole_host(host, clients):
    def fetch_completions(client):
        return client.fetch_metric(
            "fiscalflow_documents_completed_total", route="russia.atol", outcome="accepted"
        )

    for number, client in enumerate(clients * 3):
        view = client.send_request("/api/v1/receipts", make_sale(), {"Idempotency-Key": f"sale-{number}"})[1]
        assert view["status"] == "CLEARED"

    resident_bytes = sum(worker.memory_info().rss for worker in host.list_workers())
    for client in clients:
        assert (fetch_completions(client), client.fetch_metric("fiscalflow_workers")) == (6, 2)
        assert client.fetch_metric("process_resident_memory_bytes") == pytest.approx(resident_bytes, rel=0.2)
        assert client.fetch_metric("process_start_time_seconds") < time.time()


def test_damage_that_one_worker_finds_fails_health_on_all_until_it_is_repaired(host, clients):
    def update_checksums(delta):
        with closing(sqlite3.connect(host.data / "fiscalflow.db", autocommit=True)) as connection:
            connection.execute("UPDATE commits SET checksum = checksum + ? WHERE document = ?", (delta, id))

    id = clients[0].send_request("/api/v1/invoices", make_standard_invoice("DAMAGED"))[1]["id"]
    for finder in clients:
        update_checksums(1)
        assert finder.send_request(f"/api/v1/invoices/{id}")[0] == 503
        for client in clients:
            assert "damaged stream: 1" in client.send_request("/health")[1]["detail"]
        update_checksums(-1)
        wait_until(lambda: all(client.send_request("/health")[0] == 200 for client in clients), 20)


def test_health_fails_while_a_worker_does_not_respond(clients):
    main_client, child = clients[0], clients[1].worker
    child.suspend()
    try:
        status, body = main_client.send_request("/health")
    finally:
        child.resume()
    assert (status, body["detail"]) == (503, f"Worker 1, process {child.pid}, does not respond.")
    assert main_client.send_request("/health")[0] == 200


def test_a_tenant_that_fills_its_body_quota_on_every_worker_does_not_block_another(host):
    body_bytes, other_clients = 8 * MEBIBYTE, host.connect_to_each_worker(host.other_tenant_key)
    headers = encode_post_headers("/api/v1/invoices", body_bytes, {"X-API-Key": host.key})
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(host.url, headers + b" ")) for _ in range(24)]
        refused = wait_until(lambda: (ready := select.select(connections, [], [], 0)[0])[15:] and ready)

        for number, client in enumerate(other_clients):
            request = make_standard_invoice(f"QUIET-{number}")
            assert client.send_request("/api/v1/invoices", request)[1]["status"] == "CLEARED"
        # Half of 128 MiB, as with one worker.
        assert len(select.select(connections, [], [], 0)[0]) == len(connections) - 64 * MEBIBYTE // body_bytes
        assert {read_response(connection)[0] for connection in refused} == {429}


def test_documents_finish_once_after_an_outage_that_opened_both_breakers(host, clients):
    host.call_simulator("zatca/faults", {"kind": "status", "status": 503, "times": 14})
    invoices = [
        client.send_request("/api/v1/invoices", make_standard_invoice(f"OUTAGE-{number}"), ASYNC_HEADERS)[1]
        for number, client in enumerate(clients * 7)
    ]
    for invoice in invoices:
        wait_for_status(clients[0], invoice, "CLEARED")
    booked_hashes = [booking["hash"] for booking in host.call_simulator("zatca/ledger")["bookings"]]
    assert [booked_hashes.count(invoice["hash"]) for invoice in invoices] == [1] * 14


def test_a_revocation_applies_to_every_worker_when_the_command_returns(host):
    clients = host.connect_to_each_worker(host.other_tenant_key)
    assert [client.send_request("/api/v1/invoices")[0] for client in clients] == [200, 200]
    key_id = hashlib.sha256(host.other_tenant_key.encode()).hexdigest()[:12]

    assert run_fiscalflow("key", "revoke", key_id, "--data", host.data).returncode == 0
    assert [client.send_request("/api/v1/invoices")[0] for client in clients] == [401, 401]


async def test_atols_report_rate_is_counted_across_workers(host, clients):
    settings = Settings(data=host.data)
    async with open_host_database(host.data) as database:
        records = create_sqlite_store(database, KINDS).records
        accounts = AccountRepository(records, load_master_key(settings, create=False), utc_now)
        account = replace(ATOL_ACCOUNT, group="limited", reports_per_second=0.001)
        await accounts.save_account("sandbox-1", "SANDBOX", account)
    await asyncio.sleep(LOCAL_CACHE_TTL.total_seconds())

    views = [
        client.send_request("/api/v1/receipts", make_sale(), {"Idempotency-Key": f"limited-{number}"})[1]
        for number, client in enumerate(clients)
    ]
    assert [view["status"] for view in views] == ["CLEARED", "PROCESSING"]


def test_a_keys_rate_limit_is_counted_across_workers(tmp_path):
    with start_host(tmp_path, requests_per_minute=4) as host:
        main_client, child_client = host.connect_to_each_worker()
        senders = [main_client, child_client, child_client, child_client, main_client, child_client]
        assert [client.send_request("/api/v1/invoices")[0] for client in senders] == [200] * 4 + [429] * 2
        assert host.open_client(host.other_tenant_key).send_request("/api/v1/invoices")[0] == 200
