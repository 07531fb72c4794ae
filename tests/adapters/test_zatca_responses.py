"""Tests the handling of each ZATCA response, through the real client."""

import asyncio
from base64 import encodebytes
from datetime import datetime, timedelta

import pytest
from msgspec.structs import replace

from domain.zatca.signing import FIRST_PIH
from domain.zatca.verification import extract_qr
from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import add_sandbox_unit
from tests.support.harness import TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice


def list_call_statuses(harness):
    return [call["status"] for call in harness.zatca.calls()]


async def test_a_resend_after_a_lost_clearance_response_stores_the_cleared_xml(harness):
    harness.zatca.inject("lose_answer")
    invoice = await harness.post_invoice(make_standard_invoice())
    assert (invoice.status, invoice["status"], invoice["in_doubt"]) == (200, "FAILED", False)
    for _ in range(3):
        await harness.run_due_work(hours=1)

    assert list_call_statuses(harness) == [None, 208]
    xml, (entry,) = (await harness.get_invoice(invoice["id"], "/xml")).body, await harness.get_chain_entries()
    assert xml.decode() != entry.payload
    assert (await harness.get_invoice(invoice["id"]))["qr"] == extract_qr(xml)
    await harness.assert_finished_once(invoice["id"])


@pytest.mark.parametrize("terse", [False, True])
async def test_a_409_after_a_504_means_reported(harness, terse):
    harness.zatca.inject("lose_answer", status=504)
    if terse:
        harness.zatca.inject("terse_duplicate")
    id = (await harness.post_invoice(make_simplified_invoice()))["id"]
    await harness.run_due_work(seconds=3)

    invoice = await harness.get_invoice(id)
    assert list_call_statuses(harness) == [504, 409]
    assert (invoice["authority_status"], invoice["errors"], invoice["error_message"]) == (
        "REPORTED",
        [],
        None,
    )
    await harness.assert_finished_once(id)


async def test_a_restarted_server_resends_the_bytes_of_a_worker_that_crashed_mid_send(harness):
    harness.zatca.inject("delay", seconds=30)
    harness.settings.verdict_wait_seconds = 0.05
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    while not harness.zatca.ledger():
        await asyncio.sleep(0.01)
    await harness.services.documents.background_tasks.drain(0)

    harness.services = harness.create_worker(is_single_worker=True)
    harness.settings.verdict_wait_seconds = 10
    assert (await harness.post_invoice(make_standard_invoice()))["icv"] == 1
    assert len({(call["hash"], call["uuid"]) for call in harness.zatca.calls()}) == 1
    assert list_call_statuses(harness)[1:] == [208]
    await harness.assert_finished_once(id)


async def test_one_timeout_does_not_stop_the_chain(harness):
    harness.settings.call_timeout_seconds = 1
    harness.services = harness.create_worker()
    harness.zatca.inject("delay", seconds=30, invoice_number="INV-3")
    invoices = [await harness.post_invoice(make_standard_invoice(f"INV-{number}")) for number in range(1, 5)]

    assert [invoice["status"] for invoice in invoices] == ["CLEARED", "CLEARED", "FAILED", "CLEARED"]
    assert "timed out" in invoices[2]["error_message"]
    assert [(booking["icv"], booking["pih"]) for booking in harness.zatca.ledger()] == list(
        enumerate([FIRST_PIH, *(invoice["hash"] for invoice in invoices[:3])], 1)
    )
    await harness.run_due_work(seconds=3)
    await harness.assert_finished_once(*(invoice["id"] for invoice in invoices))


async def test_repeated_onboarding_starts_a_new_chain_and_keeps_the_old_chain(harness):
    old_invoices = [await harness.post_invoice(make_standard_invoice(f"INV-{number}")) for number in range(3)]
    old_unit = (await harness.services.accounts.list_units(TENANT, "SANDBOX"))[0]
    await add_sandbox_unit(
        harness.services.accounts,
        create_zatca_client(harness.settings, harness.transport),
        TENANT,
        harness.clock(),
    )
    await harness.post_invoice(make_standard_invoice("INV-3"))

    assert (harness.zatca.ledger()[-1]["icv"], harness.zatca.ledger()[-1]["pih"]) == (1, FIRST_PIH)
    assert [entry.hash for entry in await harness.store.chains.list_entries(old_unit.id, 0, 9)] == [
        invoice["hash"] for invoice in old_invoices
    ]


async def test_line_wrapped_base64_of_the_cleared_xml_is_decoded(harness):
    xml = (
        await harness.get_invoice((await harness.post_invoice(make_standard_invoice("INV-0")))["id"], "/xml")
    ).body
    lines = encodebytes(xml).decode().replace("\n", "\r\n")
    harness.zatca.inject("status", status=200, body={"clearanceStatus": "CLEARED", "clearedInvoice": lines})
    invoice = await harness.post_invoice(make_standard_invoice())

    assert ((await harness.get_invoice(invoice["id"], "/xml")).body, invoice["qr"]) == (xml, extract_qr(xml))


async def test_a_202_is_final_and_keeps_its_warnings(harness):
    harness.zatca.inject("warn")
    invoice = await harness.post_invoice(make_standard_invoice())
    await harness.run_due_work(hours=1)

    assert (invoice["status"], len(invoice["warnings"]), list_call_statuses(harness)) == ("CLEARED", 1, [202])


async def test_a_303_sends_the_same_bytes_to_reporting(harness):
    harness.zatca.inject("clearance_off", times=None)
    invoice = await harness.post_invoice(make_standard_invoice())

    (entry,) = await harness.get_chain_entries()
    assert (invoice["status"], invoice["authority_status"]) == ("CLEARED", "REPORTED")
    assert [(call["flow"], call["status"]) for call in harness.zatca.calls()] == [
        ("clearance", 303),
        ("reporting", 200),
    ]
    assert (await harness.get_invoice(invoice["id"], "/xml")).body.decode() == entry.payload
    assert invoice["qr"] == extract_qr(entry.payload.encode())


@pytest.mark.parametrize(
    ("status", "body"),
    [
        *((status, None) for status in (401, 403, 404, 406, 428, 429, 500, 502, 503, 504)),
        (400, {"message": "Bad Request"}),
        (200, "<html>Sign in to the network</html>"),
        (409, {"message": "only reporting answers so"}),
    ],
)
async def test_a_response_without_a_final_result_causes_a_resend_of_the_same_bytes(harness, status, body):
    harness.zatca.inject("status", status=status, body=body)
    invoice = await harness.post_invoice(make_standard_invoice())
    assert (invoice.status, invoice["status"]) == (200, "FAILED")
    assert f"HTTP {status}" in invoice["error_message"]
    assert datetime.fromisoformat(invoice["next_attempt_at"]) > harness.clock()

    await harness.run_due_work(seconds=11)
    assert {call["hash"] for call in harness.zatca.calls()} == {invoice["hash"]}
    await harness.assert_finished_once(invoice["id"])


@pytest.mark.parametrize("status", [401, 406])
async def test_an_account_failure_opens_the_breaker_and_logs_an_error(harness, status, caplog):
    harness.zatca.inject("status", status=status)
    await harness.post_invoice(make_standard_invoice("INV-1"))
    postponed = await harness.post_invoice(make_standard_invoice("INV-2"))

    assert (postponed["status"], list_call_statuses(harness)) == ("FAILED", [status])
    assert any(record.levelname == "ERROR" and "paused" in record.message for record in caplog.records)


async def test_a_413_is_not_retried_automatically(harness):
    harness.zatca.inject("status", status=413)
    invoice = await harness.post_invoice(make_standard_invoice())
    await harness.run_due_work(hours=1)

    assert (invoice["status"], invoice["next_attempt_at"], list_call_statuses(harness)) == (
        "FAILED",
        None,
        [413],
    )
    assert (await harness.get_intake_row(invoice["id"])).status == "Fail"
    assert (await harness.retry_invoice(invoice["id"]))["status"] == "CLEARED"


async def test_an_invoice_that_was_too_large_can_be_corrected(harness):
    harness.zatca.inject("status", status=413)
    id = (await harness.post_invoice(make_standard_invoice(note="A long story")))["id"]

    assert (await harness.retry_invoice(id, make_standard_invoice()))["revision"] == 2
    await harness.assert_finished_once(id)


async def test_retry_after_is_respected(harness):
    harness.zatca.inject("throttle", retry_after=120)
    invoice = await harness.post_invoice(make_standard_invoice())
    assert datetime.fromisoformat(invoice["next_attempt_at"]) - harness.clock() > timedelta(seconds=110)

    await harness.run_due_work(seconds=100)
    assert list_call_statuses(harness) == [429]
    await harness.run_due_work(seconds=21)
    await harness.assert_finished_once(invoice["id"])


async def test_a_400_with_a_duplicate_message_is_in_doubt(harness):
    message = {"code": None, "message": "Invoice Hash Previously Submitted"}
    harness.zatca.inject("status", status=400, body={"validationResults": {"errorMessages": [message]}})
    invoice = await harness.post_invoice(make_standard_invoice())

    assert (invoice["status"], invoice["in_doubt"]) == ("FAILED", True)
    assert (await harness.retry_invoice(invoice["id"])).status == 409


@pytest.mark.parametrize("code", ["certificate-expired", "Duplicate-Document", "BR-KSA-10", "BR-KSA-98"])
async def test_a_400_after_a_lost_response_is_in_doubt_if_its_cause_may_be_new(harness, code):
    harness.zatca.inject("lose_answer")
    id = (await harness.post_invoice(make_standard_invoice(buyer_address=None)))[
        "id"
    ]  # Causes the warning BR-KSA-10.
    harness.zatca.inject("reject", code=code)
    invoice = await harness.retry_invoice(id)

    assert (invoice["status"], [error["code"] for error in invoice["errors"]]) == (
        "FAILED",
        ["IN_DOUBT", code],
    )
    assert (await harness.retry_invoice(id, make_standard_invoice())).status == 409
    assert harness.count_bookings() == {"INV-1": 1}


async def test_an_in_doubt_400_is_a_rejection_after_a_not_booked_decision(harness):
    harness.zatca.inject("status", status=503)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    harness.zatca.inject("reject", code="certificate-expired", times=2)
    assert (await harness.retry_invoice(id))["in_doubt"]
    decision = {"booked": False, "by": "on call", "reason": "not in the portal"}

    assert (await harness.send_request("POST", f"/api/v1/invoices/{id}/decision", decision))[
        "status"
    ] == "REJECTED"
    await harness.retry_invoice(id)
    await harness.assert_finished_once(id)


@pytest.mark.parametrize(("status", "code"), [(503, "BR-KSA-44"), (429, "certificate-expired")])
async def test_a_400_is_final_if_no_earlier_send_can_have_been_accepted(harness, status, code):
    harness.zatca.inject("status", status=status)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    harness.zatca.inject("reject", code=code)

    assert (await harness.retry_invoice(id))["status"] == "REJECTED"


async def test_a_208_without_the_xml_is_cleared_with_a_warning(harness):
    harness.zatca.inject("status", status=208, body={"validationResults": {"infoMessages": {"code": None}}})
    invoice = await harness.post_invoice(make_standard_invoice())

    assert (invoice["status"], invoice["warnings"][0]["code"]) == ("CLEARED", "NO_CLEARED_XML")
    assert (await harness.get_invoice(invoice["id"], "/xml")).status == 409


async def test_a_production_document_is_never_sent_to_a_simulator(harness):
    (unit,) = await harness.services.accounts.list_units(TENANT, "SANDBOX")
    await harness.services.accounts.save_unit(replace(unit, environment="PRODUCTION"))
    invoice = await harness.post_invoice(
        make_standard_invoice(), key=await harness.services.accounts.keys.issue_key(TENANT, "PRODUCTION")
    )

    assert (invoice["status"], harness.zatca.calls()) == ("FAILED", [])
    assert "simulator" in invoice["error_message"]
