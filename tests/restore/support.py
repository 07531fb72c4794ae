"""Runs commands, and the procedures of the restore guides, beside a running event loop."""

import asyncio
import shlex
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path
from string import Template

from typer.testing import CliRunner

from fiscalflow.cli import app
from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import OTP, add_sandbox_unit
from services.maintenance.restore import accept_restored_store
from tests.adapters.test_atol import call_receipt_endpoint, post_sale
from tests.docs.support import extract_code
from tests.support.harness import TENANT

RESTORE_PAGES = ("how-to/restore-a-host.md", "how-to/restore-azure.md")


def get_invoice_time():
    """Return a time just ahead, as an invoice's time has no fraction of a second."""
    return (datetime.now(UTC) + timedelta(seconds=1)).isoformat(timespec="seconds")


async def run_cli(*arguments, exit_code=0):
    result = await asyncio.to_thread(
        CliRunner().invoke, app, list(map(str, arguments)), catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result


async def run_procedure(heading, **variables):
    """Run the commands under `heading`, and return the output of those of fiscalflow."""
    (script,) = (code for page in RESTORE_PAGES for code in extract_code(page, "sh", heading))
    variables, output = {"TENANT": TENANT, "ENVIRONMENT": "SANDBOX", "OTP": OTP} | variables, ""
    for line in script.splitlines():
        program, *arguments = (Template(word).substitute(variables) for word in shlex.split(line))
        if program == "fiscalflow":
            output += (await run_cli(*arguments)).output
        else:
            await asyncio.to_thread(subprocess.run, [program, *arguments], check=True)
    return output


async def run_restored(harness, **options):
    await accept_restored_store(harness.services, "operator", has_separate_intake=False, **options)
    harness.clock.advance(seconds=2)
    harness.services = harness.create_worker()
    client = create_zatca_client(harness.settings, harness.transport)
    await add_sandbox_unit(harness.services.accounts, client, TENANT, harness.clock())


def list_booked_numbers(zatca):
    return sorted(booking["invoice_number"] for booking in zatca.ledger())


def write_authority_list(zatca):
    Path("zatca.csv").write_text("\n".join(["Invoice number", *list_booked_numbers(zatca)]))


def list_error_codes(document):
    return [error["code"] for error in document["errors"]]


async def assert_changed_id_stops_sale(harness, replace_text):
    """Flip one bit of a stored `external_id` through `replace_text`, after a lost response."""
    await harness.add_atol_account()
    harness.authorities.atol.inject("lose_answer")
    receipt = await post_sale(harness)
    await replace_text(f"{receipt['id']}-1", f"{receipt['id']}-3")
    await harness.run_due_work(minutes=1)

    response = await call_receipt_endpoint(harness, receipt)
    assert (response.status, len(harness.authorities.atol.ledger())) == (503, 1)
    assert "is damaged" in response["detail"]
