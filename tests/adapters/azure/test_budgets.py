"""The average number of Azure calls per document."""

import asyncio
import json
from uuid import UUID

import pytest

from adapters.azure.topic import parse_notification
from domain.edge_protocol import UPLOAD_PATH
from tests.support.samples import ISSUED_AT, make_sale, make_standard_invoice

RECEIPT_COUNT, BATCH_SIZE = 200, 20


@pytest.mark.slow
async def test_an_atol_receipt_through_the_five_functions(azure_harness, proxy, record_testsuite_property):
    harness, device = azure_harness, await azure_harness.add_device()
    await harness.add_atol_account()
    proxy.pop_call_counts()
    for first_sequence in range(1, RECEIPT_COUNT, BATCH_SIZE):
        uploads = [
            {
                "receipt_id": str(UUID(int=n)),
                "sequence": n,
                "sold_at": ISSUED_AT,
                "hlc": "",
                "signer": "cloud",
                "sale": make_sale(),
            }
            for n in range(first_sequence, first_sequence + BATCH_SIZE)
        ]
        await harness.send_request(
            "POST", UPLOAD_PATH, {"installation": str(UUID(int=1)), "receipts": uploads}, device
        )
        await harness.run_discovery()
        while events := [event for event in proxy.topic.published if "completed" not in event["type"]]:
            proxy.topic.published.clear()
            notifications = [parse_notification(e["id"], e["type"], e["time"], e["data"]) for e in events]
            await asyncio.gather(*map(harness.deliver_notification, notifications))
    average_calls = {service: count / RECEIPT_COUNT for service, count in proxy.pop_call_counts().items()}
    record_testsuite_property("receipt", json.dumps(average_calls))

    cleared = await harness.send_request("GET", "/api/v1/receipts?status=CLEARED&limit=1000")
    assert len(cleared["receipts"]) == len(harness.authorities.atol.ledger()) == RECEIPT_COUNT
    assert average_calls["topic"] == 5, "each step ran as a function of its own"
    assert average_calls["cosmos"] <= 16
    assert sum(average_calls.values()) <= 25


async def test_an_invoice_in_one_request(azure_harness, proxy, record_testsuite_property):
    await azure_harness.post_invoice(make_standard_invoice("warm"))
    proxy.pop_call_counts()
    assert {
        (await azure_harness.post_invoice(make_standard_invoice(f"INV-{n}")))["status"] for n in range(10)
    } == {"CLEARED"}
    average_calls = {service: count / 10 for service, count in proxy.pop_call_counts().items()}
    record_testsuite_property("invoice", json.dumps(average_calls))

    assert sum(average_calls.values()) <= 10
