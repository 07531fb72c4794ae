"""Starts, stops and kills the processes of a real host with several workers."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from domain.errors import CommandError
from fiscalflow.runtime.directory_lock import lock_directory
from tests.restore.test_host import zero_root_page
from tests.simulation.cloud import CHILD_EXIT_TRACE
from tests.simulation.runner import CI_SEEDS, simulate_seed
from tests.support.processes import CLI_COMMAND, run_fiscalflow, wait_until
from tests.support.samples import make_standard_invoice
from tests.workers.support import ASYNC_HEADERS, has_exited, start_host, wait_for_status

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]


def start_delayed_send(host, client, number, delay_seconds):
    """Return an invoice that ZATCA has booked, and whose response it delays."""
    fault = {"kind": "delay", "seconds": delay_seconds, "invoice_number": number}
    host.call_simulator("zatca/faults", fault)
    invoice = client.send_request("/api/v1/invoices", make_standard_invoice(number), ASYNC_HEADERS)[1]
    wait_until(lambda: not host.call_simulator("zatca/faults")["faults"])
    return invoice


def read_errors(log_path):
    records = map(json.loads, re.findall(r"^\{.*\}$", log_path.read_text(), re.MULTILINE))
    return [record["message"] for record in records if record["level"] == "ERROR"]


def test_a_killed_worker_is_replaced_and_only_its_own_send_is_repeated(tmp_path):
    with start_host(tmp_path) as host:
        main_client, child_client = host.connect_to_each_worker()
        orphaned = start_delayed_send(host, child_client, "ORPHANED", 50)
        surviving = start_delayed_send(host, main_client, "SURVIVING", 4)
        labels = {"route": "zatca.phase2"}
        assert main_client.fetch_metric("fiscalflow_documents_received_total", **labels) == 2

        child_client.worker.kill()
        for invoice in (orphaned, surviving):
            wait_for_status(main_client, invoice, "CLEARED")
        call_counts = Counter(call["hash"] for call in host.call_simulator("zatca/calls")["calls"])
        assert (call_counts[orphaned["hash"]], call_counts[surviving["hash"]]) == (2, 1)
        assert len(host.call_simulator("zatca/ledger")["bookings"]) == 2

        (replacement,) = wait_until(host.list_children)
        client = host.connect_to_worker(replacement)
        assert client.send_request("/api/v1/invoices", make_standard_invoice("LATER"))[1]["icv"] == 3
        assert client.fetch_metric("fiscalflow_documents_received_total", **labels) == 3
        assert client.fetch_metric("fiscalflow_worker_exits_total") == 1
        assert client.fetch_metric("fiscalflow_workers") == 2


@pytest.mark.parametrize("signals_every_worker", [False, True], ids=["kill", "systemd"])
def test_sigterm_drains_every_worker(tmp_path, signals_every_worker):
    data, log_path = tmp_path / "data", tmp_path / "log"
    with log_path.open("w") as log, start_host(data, stderr=log) as host, ThreadPoolExecutor() as pool:
        clients, workers = host.connect_to_each_worker(), host.list_workers()
        for number, client in enumerate(clients):
            start_delayed_send(host, client, f"ASYNC-{number}", 3)
        host.call_simulator("zatca/faults", {"kind": "delay", "seconds": 1, "times": 2})
        responses = [
            pool.submit(client.send_request, "/api/v1/invoices", make_standard_invoice(f"WAITED-{number}"))
            for number, client in enumerate(clients)
        ]
        wait_until(lambda: not host.call_simulator("zatca/faults")["faults"])

        for worker in workers if signals_every_worker else workers[:1]:
            worker.terminate()
        assert host.process.wait(30) == 0
        assert all(map(has_exited, workers))
        assert [response.result()[1]["status"] for response in responses] == ["CLEARED"] * 2

    assert read_errors(log_path) == []
    assert "Traceback" not in log_path.read_text()
    with closing(sqlite3.connect(data / "fiscalflow.db")) as connection:
        assert connection.execute("SELECT Status FROM intake").fetchall() == [("Pass",)] * 4


def test_killing_the_main_process_ends_the_children_and_the_last_one_holds_the_lock(tmp_path):
    with start_host(tmp_path, workers=3) as host:
        running_child, suspended_child = host.list_children()
        suspended_child.suspend()
        try:
            host.process.kill()
            host.process.wait()
            wait_until(lambda: has_exited(running_child), 10)
            with pytest.raises(CommandError, match="Another server"), lock_directory(tmp_path):
                pass
        finally:
            suspended_child.resume()
        wait_until(lambda: has_exited(suspended_child), 10)
        wait_until(lambda: is_unlocked(tmp_path), 10)


def test_a_server_that_is_killed_while_it_starts_leaves_no_child(tmp_path):
    command = [*CLI_COMMAND, "serve", "--sandbox", "--data", tmp_path, "--port", "0", "--workers", "2"]
    with subprocess.Popen(command) as process:
        try:
            (child,) = wait_until(psutil.Process(process.pid).children)
        finally:
            process.kill()
    wait_until(lambda: has_exited(child), 10)


def is_unlocked(directory):
    with suppress(CommandError), lock_directory(directory):
        return True
    return False


def test_a_replacement_refuses_a_swapped_database_and_is_retried_with_backoff(tmp_path):
    data, log_path = tmp_path / "data", tmp_path / "log"
    with log_path.open("w") as log, start_host(data, stderr=log) as host:
        main_client, database = host.connect_to_each_worker()[0], data / "fiscalflow.db"
        shutil.copy(database.rename(tmp_path / "original.db"), database)
        host.list_children()[0].kill()

        errors = wait_until(lambda: (errors := read_errors(log_path))[2:] and errors)
        assert [re.findall(r"code (\S+),.* in (\S+) ", error)[0] for error in errors[:3]] == [
            ("-9", "0.1"),
            ("1", "0.2"),
            ("1", "0.4"),
        ]
        assert "was replaced. Restart the server." in log_path.read_text()
        assert main_client.send_request("/api/v1/invoices")[0] == 200


def test_a_damaged_page_that_a_child_finds_fails_health_until_it_is_repaired(tmp_path):
    with start_host(tmp_path) as host:
        main_client, child_client = host.connect_to_each_worker()
        main_client.send_request("/api/v1/invoices", make_standard_invoice())
        with closing(sqlite3.connect(tmp_path / "fiscalflow.db")) as connection:
            wait_until(lambda: connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0)
        zero_root_page(tmp_path / "fiscalflow.db", "by_position")

        assert child_client.send_request("/api/v1/invoices")[0] == 503
        assert "The database is damaged" in main_client.send_request("/health")[1]["detail"]
        assert run_fiscalflow("rebuild", "--data", tmp_path).returncode == 0
        wait_until(lambda: main_client.send_request("/health")[0] == 200)


def test_the_simulations_seeds_include_a_host_that_loses_one_of_its_workers():
    assert any(CHILD_EXIT_TRACE in repr(simulate_seed(seed).trace) for seed in CI_SEEDS)


def test_a_copy_that_lacks_a_childs_invoice_is_refused(tmp_path):
    data, copy = tmp_path / "data", tmp_path / "copy.db"
    arguments = ("serve", "--sandbox", "--data", data, "--port", 0, "--workers", 2)
    with start_host(data) as host:
        assert "Another server is using" in run_fiscalflow(*arguments).stderr
        with closing(sqlite3.connect(data / "fiscalflow.db")) as connection:
            connection.execute("VACUUM INTO ?", (str(copy),))
        start_delayed_send(host, host.connect_to_each_worker()[1], "LOST", 1)
        host.process.terminate()
        assert host.process.wait(30) == 0
    copy.replace(data / "fiscalflow.db")

    assert "holds an older copy" in run_fiscalflow(*arguments).stderr
