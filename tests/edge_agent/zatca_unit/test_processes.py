"""Tests the edge unit's commands as separate processes."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import aiohttp
import pytest

from domain.zatca.signing import FIRST_PIH
from tests.edge_agent.shop.harness import connect_pos as connect_pos_client
from tests.support.paths import PROJECT_ROOT
from tests.support.processes import (
    read_sandbox_tenant,
    request_json,
    run_fiscalflow,
    start_process,
    wait_until,
)
from tests.support.samples import make_simplified_invoice

pytestmark = pytest.mark.slow

SELLER_FILE = PROJECT_ROOT / "examples" / "seller.json"
INVOICE_COUNT, KILL_AFTER_COUNT = 1000, 400


@pytest.fixture
def cloud(tmp_path):
    data = tmp_path / "cloud"
    with start_process("serve", "--sandbox", "--data", data, "--port", 0) as cloud:
        cloud.data, cloud.flags = data, ("--cloud", cloud.url, "--key", read_sandbox_tenant(data)["edge_key"])
        cloud.zatca = json.loads((data / "sandbox.json").read_text())["simulator"] + "/control/zatca"
        yield cloud


async def post_all_invoices(agent, kill_after_count=None):
    """Post all invoices from 8 concurrent tasks, and return the responses received by invoice number."""
    responses, numbers = {}, iter(range(INVOICE_COUNT))

    async def post_invoices(pos):
        with suppress(aiohttp.ClientError):
            for number in numbers:
                response = await pos.send_request(
                    "POST", "/api/v1/invoices", json.dumps(make_simplified_invoice(f"INV-{number}"))
                )
                responses[response["invoice_number"]] = response.json
                if len(responses) == kill_after_count:
                    agent.kill()

    async with connect_pos_client(agent.url) as pos:
        await asyncio.gather(*(post_invoices(pos) for _ in range(8)))
    return responses


async def test_an_edge_unit_signs_1000_invoices_offline_across_a_kill_and_each_is_reported_once(
    cloud, tmp_path
):
    unit_flags = ("--sandbox", "--data", tmp_path / "till")
    process = run_fiscalflow(
        "edge", "onboard", "--seller", SELLER_FILE, "--otp", "123345", *unit_flags, *cloud.flags
    )
    assert "The edge unit shop-1 of شركة المثال للتجارة is ready in SANDBOX" in process.stdout, process.stderr

    with start_process("edge", "run", "--port", 0, *unit_flags) as agent:
        responses_before_kill = await post_all_invoices(agent, KILL_AFTER_COUNT)
    assert (agent.returncode, KILL_AFTER_COUNT <= len(responses_before_kill) < INVOICE_COUNT) == (-9, True)
    with start_process("edge", "run", "--port", 0, *unit_flags) as agent:
        signed_invoices = await post_all_invoices(agent)
    assert len(signed_invoices) == INVOICE_COUNT
    assert responses_before_kill.items() <= signed_invoices.items()

    with start_process(
        "edge", "run", "--port", 0, *unit_flags, *cloud.flags, edge_backoff_first_seconds=0.3
    ) as agent:
        wait_until(lambda: request_json(f"{agent.url}/v1/health")[1]["components"]["unit"]["unreported"] == 0)
    ledger = sorted(request_json(f"{cloud.zatca}/ledger")[1]["bookings"], key=lambda booking: booking["icv"])
    assert [booking["icv"] for booking in ledger] == list(range(1, INVOICE_COUNT + 1))
    assert [booking["pih"] for booking in ledger] == [FIRST_PIH] + [
        previous_booking["hash"] for previous_booking in ledger[:-1]
    ]
    assert all(signed_invoices[booking["invoice_number"]]["hash"] == booking["hash"] for booking in ledger)


def test_a_sandbox_edge_unit_starts_with_one_command_and_lists_rejected_invoices(cloud, tmp_path):
    data = ("--data", tmp_path / "till")
    run_arguments = ("edge", "run", "--sandbox", "--seller", SELLER_FILE, "--port", 0, *data, *cloud.flags)
    with start_process(*run_arguments, edge_sync_seconds=0.05, edge_backoff_first_seconds=0.1) as agent:
        request_json(f"{cloud.zatca}/faults", {"kind": "reject"})
        id = request_json(f"{agent.url}/api/v1/invoices", make_simplified_invoice())[1]["id"]
        wait_until(lambda: request_json(f"{agent.url}/api/v1/invoices/{id}")[1]["status"] == "REJECTED")
    output = run_fiscalflow("edge", "sales", "list", *data).stdout
    assert f"Invoice INV-1 (ICV 1, id {id})  refused  BR-KSA-44" in output


def test_an_agent_that_is_no_unit_loads_none_of_the_zatca_code():
    program = """
import asyncio, sys
if sys.version_info >= (3, 15):
    sys.set_lazy_imports_filter(lambda *_: False)  # As on Python 3.14, which loads the most.
from fiscalflow import cli
from fiscalflow.runtime import edge

async def main():
    async with edge.serve_agent(edge.EdgeSettings(port=0), sandbox=True):
        print(*sys.modules)

asyncio.run(main())
"""
    loaded_modules = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stdout.split()
    assert "edge_agent.workers.sync" in loaded_modules
    protocol_modules = {"domain.zatca", "domain.zatca.unit_protocol"}
    other_modules = set(loaded_modules) - protocol_modules
    forbidden_modules = ("lxml", "btclib", "cryptography", "zatca")
    assert [name for name in other_modules if any(part in name for part in forbidden_modules)] == []
