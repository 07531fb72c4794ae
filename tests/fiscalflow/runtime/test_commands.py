"""Runs `fiscalflow demo` and `serve` as processes."""

import json
import re
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.support.paths import PROJECT_ROOT
from tests.support.processes import (
    read_sandbox_tenant,
    request_json,
    run_fiscalflow,
    start_process,
    wait_until,
)
from tests.support.samples import make_standard_invoice

pytestmark = pytest.mark.slow


def start_sandbox(directory, *extra_flags):
    return start_process("serve", "--sandbox", "--data", directory, "--port", 0, *extra_flags)


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "fiscalflow.db", timeout=10)) as connection, connection:
        return connection.execute(statement).fetchall()


def get_simulator_url(directory):
    return json.loads((directory / "sandbox.json").read_text())["simulator"]


def get_bookings(directory):
    return request_json(f"{get_simulator_url(directory)}/control/zatca/ledger")[1]["bookings"]


def test_the_demo_runs_every_scenario():
    demo = run_fiscalflow("demo")

    assert demo.returncode == 0, demo.stderr
    for expected in (
        "INV-1: CLEARED",
        "INV-2: REPORTED",
        "request.revised",
        "HTTP 208",
        "booked exactly once",
        "signed exactly once",
    ):
        assert expected in demo.stdout


def test_the_readmes_curl_line_clears_an_invoice(tmp_path):
    readme = (PROJECT_ROOT / "README.md").read_text()
    script = re.search(r"^KEY=.*?(?=```)", readme, re.M | re.S)[0]
    with start_sandbox(tmp_path) as server:
        script = script.replace("data/sandbox.json", str(tmp_path / "sandbox.json"))
        script = script.replace("http://127.0.0.1:8080", server.url)
        output = subprocess.run(script, shell=True, cwd=PROJECT_ROOT, capture_output=True, text=True).stdout

    assert '"status":"CLEARED"' in output


def test_a_sandbox_survives_a_kill_and_concurrent_commands_and_sql_edits(tmp_path):
    with start_sandbox(tmp_path) as server:
        key = read_sandbox_tenant(tmp_path)["api_key"]
        first = request_json(f"{server.url}/api/v1/invoices", make_standard_invoice(), key)[1]

    with start_sandbox(tmp_path) as server:
        invoices_url = f"{server.url}/api/v1/invoices"
        assert request_json(invoices_url, make_standard_invoice("INV-2"), key)[1]["icv"] == 2
        second_server = run_fiscalflow("serve", "--sandbox", "--data", tmp_path, "--port", 0)
        assert (second_server.returncode, "Another server" in second_server.stderr) == (1, True)

        execute_sql(tmp_path, "DELETE FROM projections")
        reset = run_fiscalflow("intake", "reset", first["id"], "--data", tmp_path)
        assert (reset.returncode, "1 document reset" in reset.stdout) == (0, True)
        assert wait_until(lambda: request_json(invoices_url, key=key)[1]["invoices"]) == [first]

        execute_sql(tmp_path, "UPDATE intake SET Status = 'Unprocessed', LeaseUntilUtc = NULL")
        wait_until(lambda: execute_sql(tmp_path, "SELECT Status FROM intake") == [("Pass",), ("Pass",)])
        assert len(request_json(invoices_url, key=key)[1]["invoices"]) == len(get_bookings(tmp_path)) == 2
        with pytest.raises(sqlite3.IntegrityError):
            execute_sql(tmp_path, "UPDATE intake SET Status = 'unprocessed'")

        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0

    stored = (tmp_path / "fiscalflow.db").read_bytes()
    assert key.encode() not in stored
    assert b"PRIVATE KEY" not in stored
    for name in ("fiscalflow.db", "master.key", "sandbox.json"):
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600

    for arguments, cause in [
        (["serve"], "holds a sandbox"),
        (["intake", "reset", "INV-9"], "No document has the ID"),
    ]:
        process = run_fiscalflow(*arguments, "--data", tmp_path)
        assert (process.returncode, cause in process.stderr, "Traceback" in process.stderr) == (
            1,
            True,
            False,
        )
    (tmp_path / "master.key").unlink()
    assert "master key" in run_fiscalflow("serve", "--sandbox", "--data", tmp_path).stderr


@pytest.mark.parametrize("is_separate_process", [False, True])
def test_the_server_uses_the_simulator_clock_to_mark_an_invoice_in_doubt(tmp_path, is_separate_process):
    with ExitStack() as stack:
        extra_flags = (
            ("--simulator", stack.enter_context(start_process("simulate", "--port", 0)).url)
            if is_separate_process
            else ()
        )
        invoices_url = f"{stack.enter_context(start_sandbox(tmp_path, *extra_flags)).url}/api/v1/invoices"
        key, control_url = read_sandbox_tenant(tmp_path)["api_key"], f"{get_simulator_url(tmp_path)}/control"
        request_json(f"{control_url}/zatca/faults", {"kind": "lose_answer"})
        request_json(f"{control_url}/zatca/faults", {"kind": "down", "times": None})
        id = request_json(invoices_url, make_standard_invoice(), key)[1]["id"]
        request_json(f"{control_url}/clock", {"advance_seconds": 25 * 3600})

        wait_until(lambda: request_json(f"{invoices_url}/{id}", key=key)[1]["in_doubt"], timeout_seconds=20)


def test_a_wrong_setting_is_named(tmp_path):
    process = run_fiscalflow("serve", "--data", tmp_path, lease_seconds=5)

    assert (process.returncode, "must be greater than call_timeout_seconds" in process.stderr) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_returns_503_and_no_false_acknowledgement(tmp_path):
    with start_process("simulate", "--port", 0) as simulator:
        with start_sandbox(tmp_path, "--simulator", simulator.url) as server:
            key, invoices_url = read_sandbox_tenant(tmp_path)["api_key"], f"{server.url}/api/v1/invoices"
            unlimited = resource.prlimit(server.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (1_500_000, unlimited[1]))
            responses = [
                request_json(invoices_url, make_standard_invoice(f"INV-{number}"), key)
                for number in range(30)
            ]
            acknowledged = [invoice for status, invoice in responses if status == 200]
            assert {status for status, _ in responses} == {200, 503}
            assert request_json(f"{invoices_url}/{acknowledged[0]['id']}", key=key) == (200, acknowledged[0])

            resource.prlimit(server.pid, resource.RLIMIT_FSIZE, unlimited)
            assert request_json(invoices_url, make_standard_invoice("INV-29"), key)[1]["status"] == "CLEARED"

        with start_sandbox(tmp_path, "--simulator", simulator.url) as server:
            invoices_url = f"{server.url}/api/v1/invoices"
            assert [
                request_json(f"{invoices_url}/{invoice['id']}", key=key)[1] for invoice in acknowledged
            ] == acknowledged
            assert {
                request_json(invoices_url, make_standard_invoice(f"INV-{n}"), key)[1]["status"]
                for n in range(30)
            } == {"CLEARED"}
            assert sorted(booking["icv"] for booking in get_bookings(tmp_path)) == list(range(1, 31))
