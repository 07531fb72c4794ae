"""Kills the server, and one of its workers before it, with SIGKILL under load."""

import http.client
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from domain.zatca.signing import FIRST_PIH
from tests.support.processes import read_sandbox_tenant, request_json, start_process, wait_until
from tests.support.samples import make_simplified_invoice, make_standard_invoice

CLIENT_COUNT = 16


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.slow
def test_every_acknowledged_invoice_finishes_once_on_an_unbroken_chain(tmp_path, worker_count):
    numbers, acknowledged = itertools.count(), {}

    def send_until_killed(url, key):
        with suppress(OSError, ValueError, http.client.HTTPException):
            for number in itertools.islice(numbers, 2000):
                request = (make_standard_invoice if number % 2 else make_simplified_invoice)(f"INV-{number}")
                headers = {"Prefer": "respond-async"} if number % 3 else {}
                status, invoice = request_json(f"{url}/api/v1/invoices", request, key, headers)
                assert status in (200, 202)
                acknowledged[request["invoice_number"]] = invoice["hash"]

    with start_process("simulate", "--port", 0) as simulator:
        serve_arguments = (
            "serve",
            "--sandbox",
            "--simulator",
            simulator.url,
            "--data",
            tmp_path,
            "--port",
            0,
            "--workers",
            worker_count,
        )
        control_url = f"{simulator.url}/control/zatca"
        for round_number in range(1, 4):
            # These invoices are booked, but have no response yet when the server is killed.
            request_json(f"{control_url}/faults", {"kind": "delay", "seconds": 30, "times": 3})
            with start_process(*serve_arguments) as server, ThreadPoolExecutor(CLIENT_COUNT) as pool:
                key = read_sandbox_tenant(tmp_path)["api_key"]
                clients = [pool.submit(send_until_killed, server.url, key) for _ in range(CLIENT_COUNT)]
                if worker_count > 1:
                    wait_until(lambda min_count=100 * round_number - 50: len(acknowledged) >= min_count)
                    psutil.Process(server.pid).children()[0].kill()
                wait_until(lambda min_count=100 * round_number: len(acknowledged) >= min_count)
                server.kill()
                for client in clients:
                    client.result()

        with start_process(*serve_arguments) as server:

            def get_results_if_all_cleared():
                invoices = request_json(f"{server.url}/api/v1/invoices?limit=1000", key=key)[1]["invoices"]
                ledger = request_json(f"{control_url}/ledger")[1]["bookings"]
                icvs = {invoice["icv"] for invoice in invoices if invoice["status"] == "CLEARED"}
                return icvs == set(range(1, max(len(invoices), len(ledger)) + 1)) and (invoices, ledger)

            # Shorter than a lease: a restarted server releases its leases immediately.
            invoices, ledger = wait_until(get_results_if_all_cleared, timeout_seconds=45)
        calls = request_json(f"{control_url}/calls")[1]["calls"]

    ledger.sort(key=lambda booking: booking["icv"])
    booked_hashes = {booking["invoice_number"]: booking["hash"] for booking in ledger}
    assert set(Counter(booking["invoice_number"] for booking in ledger).values()) == {1}
    assert acknowledged.items() <= booked_hashes.items()
    assert booked_hashes == {invoice["invoice_number"]: invoice["hash"] for invoice in invoices}
    assert [booking["pih"] for booking in ledger] == [FIRST_PIH] + [
        booking["hash"] for booking in ledger[:-1]
    ]
    assert {call["hash"] for call in calls} == set(booked_hashes.values()), (
        "an invoice was sent with a hash that was not booked"
    )
    assert any(call["status"] in (208, 409) for call in calls), (
        "no kill occurred between a send and its commit"
    )
