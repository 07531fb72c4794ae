"""Fuzzes a real server with schemathesis. FUZZ_EXAMPLES=500 selects a long run with every phase."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import read_sandbox_tenant, request_json, start_process
from tests.support.samples import make_standard_invoice

MAX_EXAMPLES = os.environ.get("FUZZ_EXAMPLES")

CONFIG_TEMPLATE = """
headers = {{ X-API-Key = "{api_key}", Prefer = "respond-async" }}

[[operations]]
include-tag = "edge"
headers = {{ X-API-Key = "{edge_key}" }}

[[operations]]
include-path-regex = "invoice_id"
parameters = {{ invoice_id = "{invoice_id}" }}
"""


@pytest.mark.timeout(3600 if MAX_EXAMPLES else 120)
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    with start_process("serve", "--sandbox", "--data", tmp_path, "--port", 0) as server:
        tenant = read_sandbox_tenant(tmp_path)
        rejected_invoice = request_json(
            f"{server.url}/api/v1/invoices", make_standard_invoice(total_amount=1), tenant["api_key"]
        )[1]
        (tmp_path / "schemathesis.toml").write_text(
            CONFIG_TEMPLATE.format(**tenant, invoice_id=rejected_invoice["id"])
        )
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--seed=1", f"--max-examples={MAX_EXAMPLES or 4}"]
        command += ["--suppress-health-check=all", "--report=har", "--report-har-path=calls.har"]
        command += [] if MAX_EXAMPLES else ["--phases=fuzzing"]
        process = subprocess.run(
            command, cwd=tmp_path, env={"PYTHONUTF8": "1"}, capture_output=True, text=True
        )

    assert process.returncode == 0, process.stdout + process.stderr
    calls = json.loads((tmp_path / "calls.har").read_text())["log"]["entries"]
    statuses = {entry["response"]["status"] for entry in calls}
    assert ({200, 422} <= statuses, 403 in statuses) == (True, False)
