"""Runs examples/erp.py against the real API, in each failure case that it documents."""

import runpy
from asyncio import to_thread
from ipaddress import ip_network
from pathlib import Path

import pytest
from standardwebhooks import WebhookVerificationError

from examples import erp
from tests.services.test_webhooks import SECRET, add_endpoint
from tests.support.receiver import run_webhook_receiver
from tests.support.samples import make_line_item, make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

EXAMPLES_DIRECTORY = Path(erp.__file__).parent


@pytest.fixture(autouse=True)
def _erp_environment(harness, monkeypatch):
    monkeypatch.setenv("FISCALFLOW_URL", harness.url)
    monkeypatch.setenv("FISCALFLOW_API_KEY", harness.api_key)


async def test_the_client_submits_a_file_despite_an_error_after_a_committed_write(
    harness, monkeypatch, capsys
):
    harness.store.streams.inject_fault("append_commit", after_effect=True)
    monkeypatch.setattr("sys.argv", ["erp.py", str(EXAMPLES_DIRECTORY / "standard-invoice.json")])
    await to_thread(runpy.run_path, erp.__file__, run_name="__main__")

    assert (harness.store.streams.pending_fault_count, capsys.readouterr().out.split()[0]) == (0, "CLEARED")
    assert harness.count_bookings() == {"INV-2026/001": 1}


async def test_the_client_corrects_a_rejection_once_and_cannot_change_a_cleared_invoice(harness):
    id = (
        await to_thread(
            erp.submit_invoice, make_standard_invoice(line_items=[make_line_item(tax_rate="0.15")])
        )
    )["id"]
    for _ in range(2):
        assert (await to_thread(erp.correct_invoice, id, make_standard_invoice()))["revision"] == 2
    with pytest.raises(erp.RequestRejectedError, match="other content"):
        await to_thread(erp.correct_invoice, id, make_standard_invoice(note="Too late"))
    assert harness.count_bookings() == {"INV-1": 1}


async def test_a_webhook_reports_the_final_status_after_a_timeout(harness):
    harness.settings.webhook_networks = (ip_network("127.0.0.1/32"),)
    harness.services = harness.create_worker()
    harness.zatca.inject("lose_answer")
    with run_webhook_receiver() as receiver:
        await add_endpoint(harness, receiver.url)
        assert (await to_thread(erp.submit_invoice, make_standard_invoice()))["status"] == "FAILED"
        await harness.run_due_work(seconds=3)
        await harness.run_due_work()

    invoices = [await to_thread(erp.handle_webhook, SECRET, *delivery) for delivery in receiver.requests]
    assert [invoice["status"] for invoice in invoices] == ["CLEARED", "CLEARED"]
    with pytest.raises(WebhookVerificationError):
        erp.handle_webhook(SECRET, receiver.requests[0][0], b"{}")
