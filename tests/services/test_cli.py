"""Tests of the operator commands, against a running server and on Azure."""

import asyncio
import json
import shlex
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fiscalflow.cli import app
from tests.docs.support import extract_code
from tests.services.scenario import create_rejected_invoice, create_retrying_invoice
from tests.support.azure_fixtures import build_environment_variables
from tests.support.processes import read_sandbox_tenant, request_json, start_process, wait_until
from tests.support.samples import ISSUED_AT, make_simplified_invoice, make_standard_invoice

pytestmark = pytest.mark.slow

MARKUP = "[red]فاتورة[/red] :smile:"


@pytest.fixture(autouse=True)
def _disable_logging_setup(monkeypatch):
    monkeypatch.setattr("fiscalflow.runtime.runner.configure_logging", lambda level: None)


def run_cli(*arguments, exit_code=0, env=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_cli_lists_repairs_verifies_and_backs_up_a_running_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tmp_path / "data"

    def run_cli_json(*arguments, exit_code=0):
        return json.loads(run_cli(*arguments, "--json", exit_code=exit_code).stdout)

    with (
        start_process("simulate", "--port", 0) as simulator,
        start_process("serve", "--sandbox", "--simulator", simulator.url, "--port", 0) as server,
    ):
        invoices_url, key = f"{server.url}/api/v1/invoices", read_sandbox_tenant(data)["api_key"]

        def post_with_fault(request, **fault):
            if fault:
                assert request_json(f"{simulator.url}/control/zatca/faults", fault)[0] < 300
            return request_json(invoices_url, request, key)[1]

        post_with_fault(make_simplified_invoice(MARKUP))
        post_with_fault(make_standard_invoice("WRONG"), kind="reject", code="BR\x1b[31m")
        throttled = post_with_fault(make_standard_invoice("DOWN"), kind="throttle", retry_after=3600)

        table = run_cli("list").stdout
        assert (MARKUP in table, "\x1b" in table + run_cli("show", "WRONG").stdout, "\\x1b" in table) == (
            True,
            False,
            True,
        )
        assert [row["id"] for row in run_cli_json("list", "--state", "Retrying")] == [throttled["id"]]
        assert [(row["number"], row["action"]) for row in run_cli_json("list", "--attention")] == [
            ("WRONG", "correct")
        ]
        assert "1 document would be retried. Add --yes" in run_cli("retry", "--all", exit_code=1).stderr
        assert run_cli_json("retry", "--unit", "main", "--dry-run") == {
            "matched": 1,
            "done": 0,
            "results": [],
        }
        assert "It is retrying" in run_cli("decide", "DOWN", "--booked", "--reason", "x", exit_code=1).stdout
        for arguments, expected_error in [
            (["retry"], "Name the documents"),
            (["retry", "DOWN", "NONE"], "No document has the ID or the number 'NONE'"),
            (["retry", "--state", "accepted"], "Only a failed or rejected"),
            (["dismiss", "WRONG"], "--reason is required"),
            (["list", "--state", "broken"], "--state must be one of"),
            (["list", "--tenant", "nobody"], "No tenant has the ID or name"),
            (["report", "--from", "2027-02-01", "--to", "2027-01-01"], "is after"),
            (["verify", "--data", "nowhere"], "no fiscalflow data"),
            (["restored"], "Another server"),
            (["backup", data], "is not empty"),
        ]:
            assert expected_error in run_cli(*arguments, exit_code=1).stderr

        run_cli("backup", "copy", "--with-key")
        assert run_cli_json("retry", "--all", "--yes", "--by", "on call", "--reason", "Back up")["done"] == 1
        wait_until(
            lambda: request_json(f"{invoices_url}/{throttled['id']}", key=key)[1]["status"] == "CLEARED"
        )
        details = run_cli_json("show", "DOWN")
        assert "Retried by on call (command line): Back up" in [
            event["summary"] for event in details["events"]
        ]
        assert [exchange["response"]["status"] for exchange in details["exchanges"]] == [429, 200]

        assert "Received 2,415.00 = accepted 1,610.00 + rejected 805.00" in run_cli("report").stdout
        before = run_cli("report", "--csv").stdout_bytes
        with closing(sqlite3.connect(data / "fiscalflow.db", isolation_level=None)) as database:
            database.execute("DELETE FROM projections")
        assert (
            f"WRONG: document {throttled['id']}: It has no projection"
            in run_cli("verify", exit_code=1).stdout
        )
        assert (run_cli_json("rebuild", throttled["id"])["written"], run_cli_json("rebuild")["written"]) == (
            1,
            2,
        )
        assert "Nothing is wrong" in run_cli("verify").stdout
        assert run_cli("report", "--csv").stdout_bytes == before
        exported = run_cli_json("export")

    assert run_cli_json("verify", exported["archive"], "--data", "nowhere")["digest"] == exported["digest"]
    assert "exists" in run_cli("export", exported["archive"], exit_code=1).stderr
    assert run_cli_json("verify", "--data", "copy")["documents"] == 3
    assert "Run `fiscalflow restored" in run_cli("serve", "--sandbox", "--data", "copy", exit_code=1).stderr
    restored = run_cli("restored", "--data", "copy", "--json")
    assert [result["number"] for result in json.loads(restored.stdout)["results"]] == ["DOWN"]
    assert "fiscalflow unit onboard sandbox-1 --environment SANDBOX --name main" in restored.stderr
    assert "holds a sandbox" in run_cli("serve", "--data", "copy", exit_code=1).stderr
    assert (
        run_cli_json("decide", "--all", "-y", "--booked", "--reason", "Portal", "--data", "copy")["done"] == 1
    )
    for private_path in ("copy/fiscalflow.db", "copy/master.key", exported["archive"]):
        assert stat.S_IMODE((tmp_path / private_path).stat().st_mode) == 0o600


def extract_doc_commands(page):
    lines = "".join(extract_code(page, "sh")).replace("2026-12", ISSUED_AT[:7]).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if not line.startswith("fiscalflow serve")]


def test_documented_commands_handle_an_outage_and_a_month_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_process("serve", "--sandbox", "--port", 0) as server:
        control_url = json.loads(Path("data/sandbox.json").read_text())["simulator"] + "/control"
        invoices_url, key = f"{server.url}/api/v1/invoices", read_sandbox_tenant(tmp_path / "data")["api_key"]
        request_json(invoices_url, make_standard_invoice("INV-2027/001"), key)
        request_json(
            f"{control_url}/zatca/faults", {"kind": "lose_answer", "times": None, "invoice_number": "INV-19"}
        )
        request_json(invoices_url, make_standard_invoice("INV-19"), key)
        request_json(f"{control_url}/clock", {"advance_seconds": 24 * 3600})
        wait_until(lambda: "INV-19" in run_cli("list", "--state", "in_doubt").stdout)
        for number in ("INV-17", "INV-18"):
            request_json(
                f"{control_url}/zatca/faults",
                {"kind": "throttle", "retry_after": 3600, "invoice_number": number},
            )
            request_json(invoices_url, make_standard_invoice(number), key)

    # Each page's commands run on a separate copy of the same data.
    output_by_page = {}
    for page in ("OPERATIONS.md", "how-to/month-end.md"):
        shutil.copytree(tmp_path / "data", tmp_path / page / "data")
        monkeypatch.chdir(tmp_path / page)
        output_by_page[page] = "".join(run_cli(*arguments).output for arguments in extract_doc_commands(page))
    for page, expected in [
        ("OPERATIONS.md", "Outage: 2 invoice(s) wait"),
        ("OPERATIONS.md", "Needs attention: 1."),
        ("OPERATIONS.md", "1 document recorded as not booked"),
        ("OPERATIONS.md", "2 documents retried"),
        ("how-to/month-end.md", "Pending or in doubt: 3."),
        ("how-to/month-end.md", "Exported 4 documents"),
    ]:
        assert expected in output_by_page[page]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_health_fails_while_sales_cannot_be_stored(tmp_path):
    import resource

    with start_process("serve", "--sandbox", "--port", 0, "--data", tmp_path) as server:
        health_url, original_limits = (
            f"{server.url}/health",
            resource.prlimit(server.pid, resource.RLIMIT_FSIZE),
        )
        max_file_bytes = (tmp_path / "fiscalflow.db-wal").stat().st_size + 6000
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (max_file_bytes, original_limits[1]))
        assert (
            request_json(
                f"{server.url}/api/v1/invoices",
                make_standard_invoice(),
                read_sandbox_tenant(tmp_path)["api_key"],
            )[0]
            == 503
        )
        status, body = request_json(health_url)
        assert (status, "could not be written" in body["detail"]) == (503, True)
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, original_limits)
        wait_until(lambda: request_json(health_url) == (200, {"status": "ok"}))


def test_cli_import_loads_no_runtime_dependency():
    script = "import sys, fiscalflow.cli; print(*{'asyncio', 'msgspec', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_the_report_prints_a_foreign_invoices_vat_in_riyals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_process("serve", "--sandbox", "--port", 0) as server:
        key = read_sandbox_tenant(tmp_path / "data")["api_key"]
        request_json(
            f"{server.url}/api/v1/invoices", make_standard_invoice(currency="USD", exchange_rate="3.75"), key
        )
        (total,) = request_json(f"{server.url}/api/v1/report", key=key)[1]["totals"]
    _, headings, row, *_ = run_cli("report").stdout.splitlines()
    assert headings.endswith("VAT IN SAR")
    assert row.split()[-1] == total["accepted_vat_in_tax_currency"] == "393.75"
    assert ",105.00,393.75," in run_cli("report", "--csv").stdout


@pytest.mark.parametrize("simulator_mode", ["inside", "apart"])
def test_commands_on_a_sandbox_use_the_simulator_clock(tmp_path, monkeypatch, simulator_mode):
    monkeypatch.chdir(tmp_path)

    def run_cli_json(*arguments):
        return json.loads(run_cli(*arguments, "--json").stdout)

    with ExitStack() as stack:
        flags = []
        if simulator_mode == "apart":
            flags = ["--simulator", stack.enter_context(start_process("simulate", "--port", 0)).url]
        with start_process("serve", "--sandbox", "--port", 0, *flags) as server:
            control_url = json.loads((tmp_path / "data/sandbox.json").read_text())["simulator"] + "/control"
            request_json(f"{control_url}/zatca/faults", {"kind": "lose_answer", "times": None})
            request_json(
                f"{server.url}/api/v1/invoices",
                make_standard_invoice(),
                read_sandbox_tenant(tmp_path / "data")["api_key"],
            )
            assert run_cli_json("list", "--attention") == []
            request_json(f"{control_url}/clock", {"advance_seconds": 20 * 3600})
            assert [row["problem"] for row in run_cli_json("list", "--attention")] == ["resend_deadline"]
            request_json(f"{control_url}/clock", {"advance_seconds": 4 * 3600})
            wait_until(lambda: run_cli_json("list", "--state", "in_doubt"))
        assert run_cli_json("decide", "--all", "--booked", "--reason", "Portal", "--yes")["done"] == 1
        times = [event["at"] for event in run_cli_json("show", "INV-1")["events"]]
        assert times == sorted(times)


async def test_on_azure_the_commands_need_only_its_settings(azure_harness, proxy, tmp_path):
    harness, env = azure_harness, build_environment_variables(proxy.direct)
    throttled, _ = await create_retrying_invoice(harness), await create_rejected_invoice(harness)

    async def run_cli_json(*arguments):
        return json.loads((await asyncio.to_thread(run_cli, *arguments, "--json", env=env)).stdout)

    assert [row["number"] for row in await run_cli_json("list")] == ["DOWN", "WRONG"]
    assert (await run_cli_json("retry", "--all", "--yes"))["done"] == 1
    assert (await harness.get_event_types(throttled))[-1] == "retried"
    assert (await run_cli_json("rebuild"))["documents"] == (await run_cli_json("verify"))["documents"] == 2
    assert (await run_cli_json("report"))["totals"][0]["received"] == 2
    assert (await run_cli_json("export", tmp_path / "period.tar.gz"))["documents"] == 2
