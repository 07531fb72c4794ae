"""Tests reporting from the edge unit's buffer through the cloud to the ZATCA simulator's ledger."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import msgspec

from domain.parsing import parse_request
from domain.zatca.request import InvoiceRequest
from domain.zatca.signing import FIRST_PIH, UnsignedInvoice, get_signer
from edge_agent.storage import operator_actions
from services.actions import Action, apply_action
from services.maintenance.verify import verify_store
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from tests.edge_agent.shop.harness import raise_connection_error
from tests.edge_agent.zatca_unit.harness import SELLER, list_codes, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice


def encode_request(request):
    return msgspec.json.encode(request).decode()


async def apply_operator_action(harness, id, action_name):
    return await apply_action(
        harness.services.documents, TENANT, "SANDBOX", id, Action(action_name, "an operator", "a test")
    )


async def test_the_cloud_reports_the_edge_units_xml_unchanged_and_accounts_for_it(edge_unit, harness):
    signed = await edge_unit.sign_invoice()
    credit_note = await edge_unit.sign_invoice(
        "CN-1", invoice_type="381", original_invoice_number="INV-1", reason="Returned", discount="100.00"
    )
    await edge_unit.run_sync()
    id, ledger = signed["id"], sorted(harness.zatca.ledger(), key=lambda booking: booking["icv"])

    assert [(booking["flow"], booking["hash"]) for booking in ledger] == [
        ("reporting", invoice["hash"]) for invoice in (signed, credit_note)
    ]
    cloud_xml, local_xml = await harness.get_invoice(id, "/xml"), await edge_unit.get(id, "/xml")
    assert cloud_xml.body == local_xml.body
    assert cloud_xml.headers["Content-Disposition"] == local_xml.headers["Content-Disposition"]
    local_view, cloud_view = (await edge_unit.get(id)).json, (await harness.get_invoice(id)).json
    assert (local_view["status"], local_view["authority_status"], local_view["qr"]) == (
        "CLEARED",
        "REPORTED",
        signed["qr"],
    )
    assert {name for name in local_view if local_view[name] != cloud_view[name]} == {"created_at"}
    assert (cloud_view.pop("balance"), len(cloud_view.pop("notes"))) == ("115.00", 1)
    assert cloud_view in (await harness.list_invoices())["invoices"]
    assert (
        await edge_unit.get_alerts(),
        await edge_unit.list_uploads(),
        await harness.get_chain_entries(),
    ) == ({}, [], [])

    (row,) = await build_report(harness.store, DocumentFilter(TENANT, "SANDBOX"))
    assert (row.location, row.accepted, row.accepted_total) == ("till-1", 2, Decimal("115.00"))
    verification = await verify_store(harness.store, harness.clock())
    assert (verification.signatures, verification.errors, verification.notes) == (2, [], [])


async def test_uploads_may_repeat_race_and_come_in_any_order(edge_unit, harness):
    signed = [await edge_unit.sign_invoice(f"INV-{number}") for number in range(4)]
    uploads = await edge_unit.list_uploads()
    await edge_unit.send_uploads(uploads[3], uploads[1])
    await harness.run_due_work()
    results = await asyncio.gather(
        edge_unit.send_uploads(*uploads[::-1]),
        edge_unit.send_uploads(*uploads, *uploads),
        harness.run_due_work(),
    )
    await harness.run_due_work(minutes=2)

    assert {result["result"] for result in results[0] + results[1]} == {"stored"}
    assert harness.count_bookings() == {invoice["invoice_number"]: 1 for invoice in signed}
    assert [invoice["warnings"] for invoice in (await harness.list_invoices())["invoices"]] == [[]] * 4


@sqlite_only
async def test_the_same_number_at_two_edge_units_and_in_the_cloud_is_three_invoices(open_edge_unit, harness):
    edge_units = [await open_edge_unit("till-1"), await open_edge_unit("till-2")]
    ids = {(await edge_unit.sign_invoice())["id"] for edge_unit in edge_units} | {
        (await harness.post_invoice(make_simplified_invoice(note="Another sale")))["id"]
    }
    for edge_unit in edge_units:
        await edge_unit.run_sync()
    assert (len(ids), harness.count_bookings()) == (3, {"INV-1": 3})


async def test_a_rejection_reaches_the_edge_unit_and_its_correction_becomes_a_revision(edge_unit, harness):
    harness.zatca.inject("reject")
    first = await edge_unit.sign_invoice()
    id, stale_uploads = first["id"], await edge_unit.list_uploads()
    assert (await edge_unit.retry_invoice(id)).status == 400
    await edge_unit.run_sync()
    assert list_codes((await edge_unit.get(id))["errors"]) == ["BR-KSA-44"]
    assert "/retry" in (await edge_unit.get_alerts())["sale_refused"]
    assert await edge_unit.get_metric("zatca_reporting_seconds_left") < 24 * 3600 - 1200

    cloud_responses = [
        await harness.retry_invoice(id),
        await harness.retry_invoice(id, make_simplified_invoice(note="Mended")),
    ]
    assert [
        (response.status, "only that edge unit" in response["detail"]) for response in cloud_responses
    ] == [(409, True)] * 2
    assert "only that edge unit" in (await apply_operator_action(harness, id, "retry")).message

    await edge_unit.sign_invoice("INV-2")
    second = await edge_unit.retry_invoice(
        id, make_simplified_invoice(note="Mended", invoice_date=harness.clock().isoformat())
    )
    assert (second["icv"], second["revision"], second["invoice_date"]) == (3, 2, first["invoice_date"])
    await edge_unit.run_sync()
    await edge_unit.send_uploads(*stale_uploads)
    await harness.run_due_work()

    cloud_view = await harness.get_invoice(id)
    assert (cloud_view["status"], cloud_view["revision"], cloud_view["hash"]) == (
        "CLEARED",
        2,
        second["hash"],
    )
    assert list_codes(cloud_view["warnings"]) == ["ISSUE_TIME_KEPT"]
    assert (await edge_unit.post(make_simplified_invoice()))["status"] == "CLEARED"
    assert (harness.count_bookings(), await edge_unit.get_alerts()) == ({"INV-1": 1, "INV-2": 1}, {})
    assert (await verify_store(harness.store, harness.clock())).errors == []


@sqlite_only
async def test_a_rejection_dismissed_in_the_cloud_is_closed_at_the_edge_unit(edge_unit, harness):
    harness.zatca.inject("reject", times=2)
    early, late = await edge_unit.sign_invoice("INV-1"), await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()
    for invoice in (early, late):
        await apply_operator_action(harness, invoice["id"], "dismiss")
    assert (await edge_unit.retry_invoice(early["id"])).status == 202
    await edge_unit.run_sync()
    assert (await edge_unit.retry_invoice(late["id"])).status == 409
    assert (harness.count_bookings(), await edge_unit.get_alerts()) == ({}, {})


@sqlite_only
async def test_after_a_lost_response_only_the_cloud_retries_and_with_the_same_bytes(edge_unit, harness):
    harness.zatca.inject("lose_answer")
    signed = await edge_unit.sign_invoice()
    await edge_unit.agent.sync_worker.run_cycle()
    await harness.run_due_work()
    harness.clock.advance(seconds=1)
    await edge_unit.agent.sync_worker.run_cycle()
    assert (await edge_unit.get(signed["id"]))["status"] == "FAILED"
    assert (await edge_unit.retry_invoice(signed["id"])).status == 409

    retried = await harness.retry_invoice(signed["id"])
    assert (retried["status"], retried["hash"], harness.count_bookings()) == (
        "CLEARED",
        signed["hash"],
        {"INV-1": 1},
    )


@sqlite_only
async def test_xml_that_fails_verification_is_stored_and_rejected_with_its_reason(edge_unit, harness):
    cloud_unit, unit = await harness.services.accounts.list_units(TENANT, "SANDBOX")
    for number in range(6):
        await edge_unit.sign_invoice(f"INV-{number}")
    uploads = await edge_unit.list_uploads()

    def replace_signed_xml(sale, request, credentials):
        unsigned_invoice, chain_position = (
            UnsignedInvoice(parse_request(InvoiceRequest, encode_request(request)), SELLER),
            (sale["uuid"], sale["icv"]),
        )
        signed_invoice = unsigned_invoice.sign(
            get_signer(credentials),
            uuid=chain_position[0],
            icv=chain_position[1],
            previous_hash=FIRST_PIH,
            now=harness.clock(),
        )
        sale.update(xml=signed_invoice.xml, hash=signed_invoice.hash, request=encode_request(request))

    altered, truncated, other_price, other_icv, foreign, cleared = (upload["sale"] for upload in uploads)
    altered["xml"] = altered["xml"].replace("Office chair", "Office stool")
    truncated["xml"] = truncated["xml"][:500]
    other_price["request"] = encode_request(
        make_simplified_invoice("INV-2", line_items=[make_line_item(unit_price="35.00")])
    )
    other_icv["icv"] = 40
    replace_signed_xml(foreign, make_simplified_invoice("INV-4"), cloud_unit.credentials)
    replace_signed_xml(cleared, make_standard_invoice("INV-5"), edge_unit.signing_service.unit.credentials)
    assert await edge_unit.send_uploads(*uploads) == [{"result": "stored"}] * 6
    await harness.run_due_work()

    rejected_invoices = sorted(
        (await harness.list_invoices("status=REJECTED"))["invoices"],
        key=lambda invoice: invoice["invoice_number"],
    )
    assert [
        (invoice["errors"][0]["code"], invoice["errors"][0]["message"][-22:]) for invoice in rejected_invoices
    ] == [
        ("TILL_XML_DAMAGED", "ot match the document."),
        ("TILL_XML_DAMAGED", "l-formed XML (line 2)."),
        ("TILL_XML_DISAGREES", "mount, payable_amount."),
        ("TILL_XML_DISAGREES", "iffer in: ICV or hash."),
        ("TILL_WRONG_CERTIFICATE", " of the unit 'till-1'."),
        ("TILL_NOT_SIMPLIFIED", "y simplified invoices."),
    ]
    assert harness.count_bookings() == {}
    assert "Office stool" in str(await harness.store.streams.load_commits(rejected_invoices[0]["id"]))

    # The buffer's copies are intact, and each replaces a damaged upload.
    await edge_unit.run_sync()
    assert [harness.count_bookings()[f"INV-{number}"] for number in range(4)] == [1] * 4
    assert not await edge_unit.get_metric("zatca_chain_forked")
    assert unit.credentials.private_key == ""


@sqlite_only
async def test_invoices_share_the_breaker_the_dead_letters_and_the_heartbeat(open_edge_unit, harness):
    edge_unit = await open_edge_unit(max_attempts=2, breaker_failures=2)
    edge_unit.transport.fault = raise_connection_error
    signed = await edge_unit.sign_invoice()
    await edge_unit.run_sync()
    assert (
        await edge_unit.get_metric("kkt_circuit_breaker_state"),
        await edge_unit.get_metric("kkt_buffer_size"),
    ) == (1, 1)

    async def replace_unit_id(message, forward_request):
        for upload in message.get("receipts", ()):
            upload["sale"]["unit"] = "unknown"
        return await forward_request()

    edge_unit.transport.fault = replace_unit_id
    await edge_unit.run_sync()
    (dead_letter,) = operator_actions.iter_dead_letters(edge_unit.buffer)
    assert "does not know the unit" in dead_letter.last_error
    edge_unit.transport.fault = None
    await operator_actions.retry_dead_letter(edge_unit.buffer, dead_letter.id)
    await edge_unit.run_sync()
    assert (harness.count_bookings(), await edge_unit.get_alerts()) == ({"INV-1": 1}, {})
    assert b"signs Saudi invoices" in (await harness.store.records.scan_records("shop"))[0]

    harness.clock.advance(days=31)
    await edge_unit.buffer.prune(timedelta(days=30))
    assert (
        (await edge_unit.get(signed["id"], "/xml")).status,
        (await edge_unit.post(make_simplified_invoice()))["icv"],
    ) == (410, 1)


@sqlite_only
async def test_a_cloud_that_lost_its_invoices_gets_them_again_and_books_none_twice(edge_unit, harness):
    harness.zatca.inject("reject")
    id = (await edge_unit.sign_invoice())["id"]
    await edge_unit.run_sync()
    await edge_unit.retry_invoice(id)
    await edge_unit.run_sync()
    database = harness.store.records._port._database
    for table in ("commits", "intake", "records WHERE kind IN ('arrivals', 'icv')"):
        await database.execute(f"DELETE FROM {table}")

    harness.clock.advance(days=2)
    await edge_unit.run_sync()
    await edge_unit.run_sync()
    assert list_codes((await harness.get_invoice(id))["warnings"])[-1] == "REPORTED_EARLIER"
    assert ((await harness.get_invoice(id))["status"], harness.count_bookings()) == ("CLEARED", {"INV-1": 1})
