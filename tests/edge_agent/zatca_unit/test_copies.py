"""Tests an edge unit that was restored from a backup or that runs as two copies."""

import asyncio
import io
from decimal import Decimal

import pytest

from fiscalflow.runtime.wiring import KINDS
from services.maintenance.archive import export_archive, verify_archive
from services.maintenance.verify import verify_store
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from tests.edge_agent.zatca_unit.harness import list_codes, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice


@pytest.fixture
async def unit_copy(edge_unit, open_edge_unit):
    """Return a copy of the edge unit, made after its first invoice."""
    await edge_unit.sign_invoice("INV-1")
    return await open_edge_unit(copy_of=edge_unit)


async def test_two_invoices_with_one_icv_are_both_reported_and_raise_a_fork_alert(
    edge_unit, unit_copy, harness
):
    await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()
    id = (await unit_copy.sign_invoice("INV-3"))["id"]
    await unit_copy.run_sync()

    for invoice in (await harness.get_invoice(id), await unit_copy.get(id)):
        assert (invoice["status"], list_codes(invoice["warnings"])) == ("CLEARED", ["CHAIN_FORKED"])
        assert "ICV 2 is also another invoice's" in invoice["warnings"][0]["message"]
    assert harness.count_bookings() == {"INV-1": 1, "INV-2": 1, "INV-3": 1}
    assert "edge onboard" in (await unit_copy.get_alerts())["chain_forked"]
    assert await unit_copy.get_metric("zatca_chain_forked") == 1
    assert "ICV 2 is also taken" in (await verify_store(harness.store, harness.clock())).errors[0].message

    await unit_copy.repeat_onboarding()
    assert (await unit_copy.sign_invoice("INV-4"))["icv"] == 1
    await unit_copy.run_sync()
    assert (await unit_copy.get_alerts(), harness.count_bookings()["INV-4"]) == ({}, 1)


@pytest.mark.parametrize("order", ["earlier first", "later first", "at once"])
async def test_a_pih_mismatch_is_detected_in_any_upload_order(edge_unit, unit_copy, harness, order):
    await edge_unit.sign_invoice("INV-2")
    await unit_copy.sign_invoice("INV-3")
    await unit_copy.sign_invoice("INV-4")
    uploads = [(await edge_unit.list_uploads())[1], (await unit_copy.list_uploads())[2]]
    if order == "at once":
        await asyncio.gather(*map(edge_unit.send_uploads, uploads))
    else:
        for upload in uploads[:: 1 if order == "earlier first" else -1]:
            await edge_unit.send_uploads(upload)
            await harness.run_due_work()
    await harness.run_due_work()

    invoices = (await harness.list_invoices())["invoices"]
    assert sorted(list_codes(invoice["warnings"]) for invoice in invoices) == [[], ["CHAIN_FORKED"]]
    assert harness.count_bookings() == {"INV-2": 1, "INV-4": 1}


async def test_a_sale_signed_again_after_a_restore_is_stored_and_booked_once(edge_unit, unit_copy, harness):
    first, repeated = await edge_unit.sign_invoice("INV-2"), await unit_copy.sign_invoice("INV-2")
    await asyncio.gather(edge_unit.agent.sync_worker.run_cycle(), unit_copy.agent.sync_worker.run_cycle())
    await edge_unit.run_sync()
    await unit_copy.run_sync()

    invoice = await harness.get_invoice(first["id"])
    duplicate, duplicate_unit = (
        (repeated, unit_copy) if invoice["hash"] == first["hash"] else (first, edge_unit)
    )
    assert harness.count_bookings() == {"INV-1": 1, "INV-2": 1}
    assert (
        list_codes(invoice["warnings"])
        == list_codes((await duplicate_unit.get(first["id"]))["warnings"])
        == ["SEALED_TWICE"]
    )
    shown = await duplicate_unit.get(first["id"])
    assert (shown["status"], shown["hash"], shown["qr"]) == ("CLEARED", invoice["hash"], invoice["qr"])
    assert (await duplicate_unit.get(first["id"], "/xml")).status == 410
    assert duplicate["hash"] in invoice["warnings"][0]["message"]
    assert duplicate["qr"] in str(await harness.store.streams.load_commits(first["id"]))
    assert invoice.json in (await harness.list_invoices())["invoices"]
    assert "chain_forked" in await duplicate_unit.get_alerts()


@sqlite_only
async def test_the_same_sales_signed_in_another_order_raise_a_fork_alert(edge_unit, unit_copy):
    for edge_number, copy_number in [("INV-2", "INV-3"), ("INV-3", "INV-2")]:
        await edge_unit.sign_invoice(edge_number)
        await unit_copy.sign_invoice(copy_number)
    await edge_unit.run_sync()
    await unit_copy.run_sync()
    assert list(await unit_copy.get_alerts()) == ["chain_forked"]


@sqlite_only
async def test_a_sale_signed_again_on_a_new_chain_causes_no_fork_or_gap(edge_unit, unit_copy, harness):
    await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()
    await unit_copy.repeat_onboarding()
    for number in ("INV-3", "INV-2", "INV-4"):
        await unit_copy.sign_invoice(number)
    await unit_copy.run_sync()
    verification = await verify_store(harness.store, harness.clock())
    assert (set(harness.count_bookings().values()), await unit_copy.get_alerts()) == ({1}, {})
    assert (verification.signatures, verification.errors, verification.notes) == (5, [], [])


@sqlite_only
@pytest.mark.parametrize(
    ("is_same_sale", "booking_count", "total"), [(True, 1, "1610.00"), (False, 2, "2012.50")]
)
async def test_a_reused_invoice_number_waits_for_an_operator(
    edge_unit, unit_copy, harness, is_same_sale, booking_count, total
):
    first = await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()
    await unit_copy.sign_invoice("INV-2", line_items=[make_line_item(quantity=1)])
    await unit_copy.run_sync()

    (duplicate,) = (await harness.list_invoices("status=FAILED"))["invoices"]
    assert (duplicate["twin_of"], duplicate["in_doubt"], list_codes(duplicate["errors"])) == (
        first["id"],
        True,
        ["NUMBER_REUSED"],
    )
    assert duplicate["id"] in (await unit_copy.get(first["id"]))["error_message"]
    assert ("chain_forked" in await unit_copy.get_alerts(), harness.count_bookings()["INV-2"]) == (True, 1)

    decision = {"booked": is_same_sale, "by": "The accountant", "reason": "Compared the paper"}
    await harness.send_request("POST", f"/api/v1/invoices/{duplicate['id']}/decision", decision)
    await unit_copy.run_sync()
    (row,) = await build_report(harness.store, DocumentFilter(TENANT, "SANDBOX"))
    assert (await unit_copy.get(first["id"]))["status"] == "CLEARED"
    assert (harness.count_bookings()["INV-2"], row.accepted_total) == (booking_count, Decimal(total))


@sqlite_only
@pytest.mark.parametrize("copy_also_corrects", [False, True])
async def test_an_invoice_that_the_other_copy_corrected_is_downloaded_or_superseded(
    edge_unit, open_edge_unit, harness, copy_also_corrects
):
    harness.zatca.inject("reject")
    id = (await edge_unit.sign_invoice())["id"]
    if copy_also_corrects:
        await edge_unit.run_sync()
    unit_copy = await open_edge_unit(copy_of=edge_unit)
    await edge_unit.run_sync()
    corrected = await edge_unit.retry_invoice(id, make_simplified_invoice(note="Mended"))
    await edge_unit.run_sync()
    if copy_also_corrects:
        await unit_copy.retry_invoice(id, make_simplified_invoice(note="Mended otherwise"))
    await unit_copy.run_sync()
    if not copy_also_corrects:
        assert (await unit_copy.get(id))["hash"] == corrected["hash"]
        return

    stale = await unit_copy.get(id)
    assert (stale["status"], stale["authority_status"]) == ("REJECTED", None)
    assert list_codes(stale["errors"]) == ["SEAL_SUPERSEDED"]
    assert ((await unit_copy.retry_invoice(id)).status, list(await unit_copy.get_alerts())) == (
        409,
        ["chain_forked"],
    )
    assert ((await edge_unit.get(id))["status"], await edge_unit.get_alerts()) == ("CLEARED", {})
    assert [booking["hash"] for booking in harness.zatca.ledger()] == [corrected["hash"]]


@pytest.mark.parametrize("invoice_count_at_copy", [0, 1])
async def test_a_second_running_copy_raises_an_alert_before_its_first_sale(
    edge_unit, open_edge_unit, invoice_count_at_copy
):
    for number in range(invoice_count_at_copy):
        await edge_unit.sign_invoice(f"EARLY-{number}")
    unit_copy = await open_edge_unit(copy_of=edge_unit)
    await unit_copy.run_sync()
    assert await unit_copy.get_alerts() == {}

    await edge_unit.sign_invoice("LATER")
    await edge_unit.run_sync()
    await unit_copy.run_sync()
    assert (list(await unit_copy.get_alerts()), await edge_unit.get_alerts()) == (["chain_forked"], {})
    await unit_copy.repeat_onboarding()
    await unit_copy.run_sync()
    assert await unit_copy.get_alerts() == {}


async def test_a_fork_fails_verification_until_its_own_chain_is_replaced(
    edge_unit, unit_copy, open_edge_unit, harness
):
    async def verify_store_and_archive():
        file = io.BytesIO()
        await export_archive(harness.store, [DocumentFilter(TENANT, "SANDBOX")], file, harness.clock())
        stored = await verify_store(harness.store, harness.clock())
        archived, _ = verify_archive(io.BytesIO(file.getvalue()), KINDS)
        assert (archived.errors, archived.notes) == (stored.errors, stored.notes)
        return stored

    async def fork_chain(*copies):
        for unit_harness in copies:
            await unit_harness.sign_invoice("INV-2")
            await unit_harness.run_sync()

    await fork_chain(edge_unit, unit_copy)
    (fork_error,) = (await verify_store_and_archive()).errors
    assert "One invoice was signed twice as ICV 2" in fork_error.message

    await unit_copy.repeat_onboarding()
    verification = await verify_store_and_archive()
    assert (verification.error_count, [note.subject for note in verification.notes]) == (
        0,
        [fork_error.subject],
    )

    other_unit = await open_edge_unit("till-2")
    await fork_chain(other_unit, await open_edge_unit(copy_of=other_unit))
    verification = await verify_store_and_archive()
    assert (verification.error_count, [note.subject for note in verification.notes]) == (
        1,
        [fork_error.subject],
    )
