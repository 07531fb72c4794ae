"""Tests graceful shutdown on SIGTERM."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from adapters.sqlite.store import create_sqlite_store, open_database
from domain.workflow.document import fold_commits
from fiscalflow.runtime.wiring import KINDS
from tests.support.processes import read_sandbox_tenant, request_json, start_process, wait_until
from tests.support.samples import make_simplified_invoice, make_standard_invoice


async def test_sigterm_completes_and_records_in_flight_sends(tmp_path):
    serve_arguments = ("serve", "--sandbox", "--data", tmp_path, "--port", 0)
    with start_process(*serve_arguments, stderr=subprocess.PIPE) as server, ThreadPoolExecutor() as pool:
        tenant, invoices_url = read_sandbox_tenant(tmp_path), f"{server.url}/api/v1/invoices"
        control_url = json.loads((tmp_path / "sandbox.json").read_text())["simulator"] + "/control/zatca"
        # The asynchronous send ends last, after the HTTP server has stopped.
        request_json(f"{control_url}/faults", {"kind": "delay", "seconds": 1, "invoice_number": "WAITED"})
        request_json(f"{control_url}/faults", {"kind": "delay", "seconds": 2, "invoice_number": "LEFT"})
        sync_response = pool.submit(
            request_json, invoices_url, make_standard_invoice("WAITED"), tenant["api_key"]
        )
        async_invoice = request_json(
            invoices_url, make_simplified_invoice("LEFT"), tenant["api_key"], {"Prefer": "respond-async"}
        )[1]
        wait_until(lambda: not request_json(f"{control_url}/faults")[1]["faults"])

        server.terminate()
        assert server.wait(30) == 0
        assert (sync_response.result()[0], sync_response.result()[1]["status"]) == (200, "CLEARED")
        log_records = [json.loads(line) for line in server.stderr]

    assert log_records
    assert "ERROR" not in [record["level"] for record in log_records]
    database = open_database(tmp_path / "fiscalflow.db")
    store = create_sqlite_store(database, KINDS)
    document = fold_commits(async_invoice["id"], await store.streams.load_commits(async_invoice["id"]))
    row = await store.intake.get_row(tenant["id"], async_invoice["id"])
    await database.close()
    assert (document.status, document.delivery_count, row.status) == ("CLEARED", 1, "Pass")
