"""Runs the commands of the how-to guides. The restore procedures run in the tests of restores."""

import re
from pathlib import Path

import pytest
from PIL import Image
from standardwebhooks import Webhook

from fiscalflow.sandbox.tenants import OTP
from tests.docs.support import extract_code, list_code_blocks, needs_shell_tools, run_blocks
from tests.support.processes import request_json, start_process, wait_until
from tests.support.receiver import run_webhook_receiver
from tests.support.stored_values import read_decompressed_values

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), needs_shell_tools]

# In the order in which they build on each other.
CLOUD_PAGES = (
    "go-live",
    "credit-notes",
    "print-invoices",
    "month-end",
    "submit-files",
    "rotate-the-master-key",
)
SECRET_VARIABLES = {
    "FISCALFLOW_ATOL_PASSWORD": "sandbox-password",
    "FISCALFLOW_OFD_API_KEY": "sandbox-ofd-key",
}
SETUP_SCRIPT = 'export PATH="$PWD/.venv/bin:$PATH"\ncp examples/seller.json .\n'


def test_a_company_goes_live_and_closes_its_first_month(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (100, 40)).save("logo.png")
    blocks = [
        ("sh", SETUP_SCRIPT),
        *(block for page in CLOUD_PAGES for block in list_code_blocks(f"how-to/{page}.md")),
        *list_code_blocks("how-to/restore-a-host.md", "Back up"),
        ("sh", 'echo "$FISCALFLOW_API_KEY" > api.key\n'),
    ]
    with (
        run_webhook_receiver() as receiver,
        Path("server.log").open("w") as log,
        start_process("simulate", "--port", 0) as simulator,
        start_process(
            "serve", "--port", 0, stderr=log, simulator=simulator.url, webhook_networks="127.0.0.1/32"
        ) as server,
    ):
        output = run_blocks(
            blocks,
            tmp_path,
            FISCALFLOW_SIMULATOR=simulator.url,
            FISCALFLOW_URL=server.url,
            TENANT="Example Trading",
            ENVIRONMENT="SANDBOX",
            OTP=OTP,
            ATOL_LOGIN="sandbox",
            ATOL_GROUP="shop",
            WEBHOOK_URL=receiver.url,
            DATA="data",
            BACKUP="backup",
            **SECRET_VARIABLES,
        )
        bookings = request_json(f"{simulator.url}/control/zatca/ledger")[1]["bookings"]
        wait_until(lambda: len(receiver.requests) >= len(bookings))
        stored_bytes = b"".join(path.read_bytes() for path in [Path("server.log"), *Path("data").iterdir()])
        stored_bytes += read_decompressed_values("data/fiscalflow.db")

    assert [(booking["invoice_number"], booking["icv"], booking["total"]) for booking in bookings[:2]] == [
        ("INV-2026/001", 1, "2070.00"),
        ("CN-2026/001", 2, "402.50"),
    ]
    api_key, webhook_secret = (Path(name).read_text().strip() for name in ("api.key", "webhook.secret"))
    events = [Webhook(webhook_secret).verify(body, headers) for headers, body in receiver.requests]
    assert {(event["type"], event["data"]["invoice_number"]) for event in events} == {
        ("invoice.cleared", booking["invoice_number"]) for booking in bookings
    }
    assert re.search("main +replaced.*\n.*main +active", output)
    assert re.search(r"Total sales +1,800\.00 +350\.00 +217\.50", output)
    pdf_paths = [Path("invoice.pdf"), Path("receipt.pdf"), *Path("december").iterdir()]
    assert [path.read_bytes()[:4] for path in pdf_paths] == [b"%PDF"] * 4
    for secret in (api_key, webhook_secret, *SECRET_VARIABLES.values(), "PRIVATE KEY"):
        assert secret.encode() not in stored_bytes


def test_a_saudi_edge_unit_signs_in_a_sandbox_and_is_onboarded(tmp_path):
    page = "how-to/saudi-edge-unit.md"
    (onboarding_script,) = extract_code(page, "sh", "Onboard a real unit")
    arguments = re.search(r"edge onboard .*", onboarding_script)[0]
    arguments = (
        arguments.replace("123456", OTP).replace("/etc/fiscalflow", "$EXAMPLES").replace("/var/lib/", "")
    )
    cloud_flags = '--cloud "$FISCALFLOW_URL" --key $(fiscalflow key issue sandbox-1 --device shop-2)'
    blocks = [
        *list_code_blocks("tutorials/erp.md", "Start a sandbox"),
        ("sh", f"fiscalflow {arguments} {cloud_flags} --sandbox\n"),
        *list_code_blocks(page, "Try it"),
    ]
    assert "is ready in SANDBOX" in run_blocks(blocks, tmp_path)
