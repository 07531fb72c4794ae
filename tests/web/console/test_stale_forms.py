"""A form applies only to the API key, the documents and the versions that its page showed."""

import pytest

from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_line_item, make_standard_invoice
from tests.web.console import scenarios

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

USER_INPUT = {"by": "on call", "reason": 'Ticket "7" <urgent>'}


async def open_form(visit, page_path, action_path):
    return (await visit.get(page_path)).get_form_values(action_path) | USER_INPUT


async def open_dismiss_all(visit):
    return await open_form(visit, "/console/bulk?verb=dismiss", "/console/bulk")


async def open_correction(console, id, changes):
    return (await console.review_correction(id, changes)).get_form_values(
        f"/console/documents/{id}"
    ) | USER_INPUT


def get_submitted_text(page):
    return [field.value for field in page.tree.xpath("//*[@id='submitted']//*[@readonly]")]


@sqlite_only
async def test_a_bulk_form_is_refused_after_signing_in_as_another_tenant(harness, console):
    own_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice())
    other_key = await harness.add_tenant(OTHER_TENANT)
    other_invoice = await harness.send_request(
        "POST", "/api/v1/invoices", make_standard_invoice(total_amount="1.00"), other_key
    )
    form = await open_dismiss_all(console)

    await console.sign_in(other_key)
    page = await console.post("/console/bulk", **form)

    assert (await console.get("/console/bulk?verb=dismiss")).text.startswith("Dismiss 1 document?")
    assert other_invoice["status"] == "REJECTED"
    assert "dismissed" not in await harness.get_event_types(own_id)
    assert (page.status, "different API key" in page.text) == (409, True)
    assert get_submitted_text(page) == list(USER_INPUT.values())


@sqlite_only
async def test_a_document_form_is_refused_with_another_key_or_after_signing_out(harness, console):
    id = await scenarios.create_rejected_invoice(harness, make_standard_invoice())
    path = f"/console/documents/{id}"
    form = await open_correction(console, id, {})

    await console.sign_in(await harness.services.accounts.keys.issue_key(TENANT, "SANDBOX"))
    with_other_key = await console.post(path, **form)
    console.cookie = ""
    signed_out = await console.post(path, **form)

    assert (with_other_key.status, signed_out.status) == (409, 403)
    assert get_submitted_text(with_other_key) == [form["corrected"], *USER_INPUT.values()]
    assert signed_out.get_form_values("/console/sign-in")["resume.corrected"] == form["corrected"]
    assert "revised" not in await harness.get_event_types(id)


async def test_a_bulk_form_skips_documents_that_matched_or_changed_later(harness, console):
    unchanged_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice("UNCHANGED"))
    revised_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice("REVISED"))
    form = await open_dismiss_all(console)

    harness.clock.advance(seconds=-30)  # Another instance's clock is behind.
    later_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice("LATER"))
    harness.zatca.inject("reject")
    assert (await harness.retry_invoice(revised_id))["status"] == "REJECTED"
    page = await console.post("/console/bulk", **form)

    is_dismissed = [
        "dismissed" in await harness.get_event_types(id) for id in (unchanged_id, revised_id, later_id)
    ]
    assert is_dismissed == [True, False, False]
    assert "REVISED The document has changed since it was shown" in page.text
    assert get_submitted_text(page) == list(USER_INPUT.values())


async def test_a_stale_correction_does_not_restore_the_old_price(harness, console):
    id = await scenarios.create_rejected_invoice(
        harness, make_standard_invoice(line_items=[make_line_item(unit_price="350.00")])
    )
    path = f"/console/documents/{id}"
    form = await open_correction(console, id, {})

    harness.zatca.inject("reject")
    await console.post(path, **await open_correction(console, id, {"line_items.0.unit_price": "300.00"}))
    await harness.run_due_work()
    page = await console.post(path, **form)
    await harness.run_due_work()

    invoice = await harness.get_invoice(id)
    assert (invoice["status"], invoice["revision"]) == ("REJECTED", 2)
    assert (page.status, "It is now rejected, at revision 2." in page.text) == (409, True)
    assert get_submitted_text(page) == [form["corrected"], *USER_INPUT.values()]

    await console.post(path, **await open_correction(console, id, {}))
    await harness.run_due_work()
    assert (await harness.get_invoice(id))["status"] == "CLEARED"
    assert "300.00" in (await console.get(f"{path}/request")).body


@sqlite_only
@pytest.mark.parametrize("verb", ["retry", "dismiss"])
async def test_a_stale_action_on_a_rejected_invoice_is_refused(harness, console, verb):
    id = await scenarios.create_rejected_invoice(harness, make_standard_invoice())
    path = f"/console/documents/{id}"
    form = await open_form(console, path, path) | {"verb": verb}
    harness.zatca.inject("reject")
    await harness.retry_invoice(id)
    expected_events = await harness.get_event_types(id)

    assert (await console.post(path, **form)).status == 409
    assert await harness.get_event_types(id) == expected_events


@sqlite_only
@pytest.mark.parametrize("verb", ["booked", "not_booked"])
async def test_a_stale_decision_does_not_resolve_a_later_doubt(harness, console, verb):
    id = await scenarios.create_in_doubt_invoice(harness, make_standard_invoice())
    path = f"/console/documents/{id}"
    await console.sign_in()
    form = await open_form(console, "/console/attention", path)
    harness.zatca.inject("drop")
    await console.post(path, **form | {"verb": "not_booked", "reason": "First check"})
    await harness.run_due_work()
    await harness.run_due_work(hours=24)
    await console.sign_in()

    page = await console.post(path, **form | {"verb": verb})
    assert (page.status, "It is now in doubt" in page.text) == (409, True)
    assert (await harness.get_event_types(id)).count("resolved") == 1


@sqlite_only
async def test_a_stale_settlement_does_not_dismiss_a_receipt_that_was_signed_later(harness, console):
    device_key = await harness.add_device()
    id = await scenarios.upload_receipt(harness, device_key)
    path = f"/console/documents/{id}"
    await harness.run_due_work(days=1)
    await console.sign_in()
    form = await open_form(console, path, path) | {"verb": "dismiss"}
    await scenarios.upload_receipt(harness, device_key, fiscal_doc=scenarios.make_fiscal_doc())

    assert (await console.post(path, **form)).status == 409
    assert "dismissed" not in await harness.get_event_types(id)


@sqlite_only
@pytest.mark.parametrize("is_bulk", [False, True])
async def test_background_attempts_do_not_invalidate_a_retry_form(harness, console, is_bulk):
    harness.zatca.inject("status", status=503, times=3)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    path = "/console/bulk" if is_bulk else f"/console/documents/{id}"
    form = await open_form(console, f"{path}?verb=retry", path)
    for _ in range(2):
        await harness.run_due_work(minutes=6)
    assert (await harness.get_event_types(id)).count("failed") == 3

    await console.post(path, **form)
    assert (await harness.get_event_types(id))[-1] == "retried"
