"""Tests, on both stores, of resends and retries that the authorities have seen before the store was lost."""

from datetime import timedelta

import pytest

from services.lost_interval import record_lost_interval
from tests.adapters.test_atol import call_receipt_endpoint, post_sale
from tests.restore.support import list_booked_numbers, list_error_codes, run_restored
from tests.services.scenario import sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_sale, make_standard_invoice
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload

NOT_BOOKED = {"booked": False, "by": "operator", "reason": "Checked"}
BOOKED = {"booked": True, "by": "operator", "reason": "Checked"}


async def decide_invoice(harness, invoice, decision):
    return await harness.send_request("POST", f"/api/v1/invoices/{invoice['id']}/decision", decision)


async def finish_sale(harness, body=None):
    await post_sale(harness, body)
    return (await post_sale(harness, body)).json


async def test_a_retry_of_a_rejection_that_was_cleared_since_is_in_doubt(harness, lost_store):
    harness.zatca.inject("reject", code="BR-KSA-37")
    invoice = await harness.post_invoice(make_standard_invoice())
    async with lost_store.activate():
        assert (await harness.retry_invoice(invoice["id"]))["status"] == "CLEARED"
    await run_restored(harness)

    assert list_error_codes(await harness.retry_invoice(invoice["id"])) == ["RESTORED"]
    assert (await decide_invoice(harness, invoice, BOOKED))["status"] == "CLEARED"
    assert list_booked_numbers(harness.zatca) == ["INV-1"]


@sqlite_only
async def test_a_rejection_in_a_hosts_backup_says_that_it_may_be_booked(harness):
    harness.zatca.inject("reject", code="BR-KSA-37")
    invoice = await harness.post_invoice(make_standard_invoice())
    for _ in range(2):
        await run_restored(harness)
    await harness.run_due_work()

    marked = await harness.get_invoice(invoice["id"])
    assert (marked["status"], list_error_codes(marked)) == ("REJECTED", ["BR-KSA-37", "REJECTED_IN_BACKUP"])
    assert (await harness.get_intake_row(invoice["id"])).status == "Fail"
    assert list_error_codes(await harness.retry_invoice(invoice["id"])) == ["RESTORED"]


async def test_a_lost_credit_note_counts_in_the_balance_of_its_original(harness, lost_store):
    def make_note(number, **changes):
        fields = {"invoice_type": "381", "original_invoice_number": "INV-1", "reason": "Returned"}
        return make_standard_invoice(number, line_items=[make_line_item(quantity=2)], **fields, **changes)

    await harness.post_invoice(make_standard_invoice())
    async with lost_store.activate():
        assert (await harness.post_invoice(make_note("CN-1")))["status"] == "CLEARED"
    await run_restored(harness)

    note = await harness.post_invoice(make_note("CN-1"))
    assert list_error_codes(note) == ["RESTORED"]
    await decide_invoice(harness, note, BOOKED)
    second_note = await harness.post_invoice(make_note("CN-2", invoice_date=harness.clock().isoformat()))
    assert second_note["status"] == "REJECTED"
    assert list_booked_numbers(harness.zatca) == ["CN-1", "INV-1"]


async def test_a_lost_sale_gets_its_receipt_unless_its_total_differs(harness, lost_store):
    async with lost_store.activate():
        first = await finish_sale(harness)
        await post_sale(harness, key="order-18")
    await run_restored(harness)
    assert (await finish_sale(harness))["fiscal_doc"] == first["fiscal_doc"]

    item = {"name": "Чай", "price": "50.00", "quantity": 1, "total": "50.00", "vat_rate": 22}
    other_sale = make_sale(items=[item], payments=[{"type": "card", "amount": "50.00"}])
    receipt = await call_receipt_endpoint(harness, await post_sale(harness, other_sale, "order-18"))
    assert (receipt["status"], receipt["fiscal_doc"]) == ("FAILED", None)
    assert list_error_codes(receipt) == ["ATOL_TOTAL_DIFFERS"]
    assert len(harness.authorities.atol.ledger()) == 2


@pytest.mark.parametrize(("fault", "code"), [("agent_fail", 2003), ("error", 32)])
async def test_a_lost_sale_that_a_retry_had_booked_gets_that_receipt(harness, lost_store, fault, code):
    harness.authorities.atol.inject(fault, code=code)
    async with lost_store.activate():
        rejected = await finish_sale(harness)
        assert rejected["status"] == "REJECTED"
        await call_receipt_endpoint(harness, rejected, "/retry")
        booked = await finish_sale(harness)
    await run_restored(harness)

    receipt = await finish_sale(harness)
    if fault == "agent_fail":
        assert (receipt["status"], list_error_codes(receipt)[0]) == ("FAILED", "RETRIED_EARLIER")
        await call_receipt_endpoint(harness, receipt, "/decision", NOT_BOOKED)
    assert (await finish_sale(harness))["fiscal_doc"] == booked["fiscal_doc"] is not None
    assert len(harness.authorities.atol.ledger()) == 1


@sqlite_only
async def test_a_shop_sale_from_before_the_restore_is_in_doubt_once_atol_may_forget_it(harness, lost_store):
    shop = ShopClient(harness, await harness.add_device())
    await run_restored(harness)
    harness.clock.advance(days=30)
    await shop.send_uploads(make_upload(signer="cloud"))
    await harness.run_due_work()

    (receipt,) = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
    assert (list_error_codes(receipt), harness.authorities.atol.ledger()) == (["RESTORED"], [])


@sqlite_only
async def test_external_ids_of_format_1_are_never_reused_once_registered(harness, monkeypatch):
    await harness.add_atol_account()
    harness.settings.verdict_wait_seconds = 0.3
    with monkeypatch.context() as patch:
        # Format 1 numbered them by revision, so a refused send left a gap.
        patch.setattr(
            "adapters.russia.atol_route._derive_external_id",
            lambda document: f"{document.id}-{document.current.number}",
        )
        harness.authorities.atol.inject("error", code=32)
        receipt = await finish_sale(harness)
        harness.authorities.atol.inject("agent_fail", code=2003)
        await call_receipt_endpoint(harness, receipt, "/retry")
        assert (await finish_sale(harness))["status"] == "REJECTED"

    await call_receipt_endpoint(harness, receipt, "/retry")
    assert (await finish_sale(harness))["status"] == "CLEARED"
    (booking,) = harness.authorities.atol.ledger()
    assert booking["external_id"] == f"{receipt['id']}-3"


async def test_a_signature_that_is_entered_again_without_its_descriptive_fields_is_no_conflict(harness):
    shop = ShopClient(
        harness, await harness.services.accounts.keys.issue_key(TENANT, "SANDBOX", device="shop-1")
    )
    uploads = [make_fiscal_doc(ofd_name="OFD"), make_fiscal_doc(), make_fiscal_doc(fiscal_sign="1")]
    outcomes = [await shop.send_and_get_outcomes(make_upload(1, fiscal_doc)) for fiscal_doc in uploads]
    assert outcomes == [["stored"], ["stored"], ["refused"]]


async def test_a_clock_that_is_behind_the_restore_does_not_park_a_decided_invoice_for_ever(harness):
    await record_lost_interval(harness.store.records, harness.clock() + timedelta(days=2))
    id = (await harness.post_invoice(make_standard_invoice("LOST")))["id"]
    for index in range(2):
        decision = NOT_BOOKED | {"reason": f"Check {index}"}
        await harness.send_request("POST", f"/api/v1/invoices/{id}/decision", decision)
        await harness.run_due_work(minutes=1)
    assert list_booked_numbers(harness.zatca) == ["LOST"]
