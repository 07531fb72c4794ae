"""A document's amounts, revisions and correction, and the actions that are offered for it."""

import asyncio
import json
from typing import get_args

import pytest
from pydantic import BaseModel

from domain.zatca.request import InvoiceRequest, parse_invoice_request
from projections.kinds.invoice_form import INVOICE_FORM
from tests.support.paths import PROJECT_ROOT
from tests.support.samples import ISSUED_AT, make_line_item, make_sale, make_standard_invoice
from tests.web.console import scenarios

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

AUDIT_FIELDS = {"by": "on call", "reason": "checked"}


def get_totals(page):
    return [(row[0].text_content(), row[1].text) for row in page.tree.find_class("totals")[0]]


def iter_model_paths(annotation, path=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from list(iter_model_paths(field.annotation, f"{path}{name}.")) or [path + name]
    else:
        for argument in get_args(annotation):
            yield from iter_model_paths(argument, path)


def test_the_correction_form_has_every_field_of_the_request():
    form_paths = {
        ".".join(filter(None, (section.list_path, field.path)))
        for section in INVOICE_FORM.sections
        for field in section.all_fields
    }
    assert form_paths == set(iter_model_paths(InvoiceRequest))


@pytest.mark.parametrize("path", [*PROJECT_ROOT.glob("examples/*-invoice.json")], ids=lambda path: path.stem)
def test_an_unedited_form_gives_the_same_invoice(path):
    request = json.loads(path.read_text()) | {"note": "two\nlines", "discount": 5, "summary": False}
    rebuilt_request = INVOICE_FORM.build_request(INVOICE_FORM.flatten_request(request))
    assert parse_invoice_request(json.dumps(rebuilt_request)) == parse_invoice_request(json.dumps(request))


@sqlite_only
async def test_an_invoices_page_adds_up_to_the_amount_due(harness, console):
    prepayment = {"invoice_number": "ADV-1", "invoice_date": ISSUED_AT, "tax_rate": 15}
    request = make_standard_invoice(
        line_items=[make_line_item(), make_line_item(quantity=1, unit_price="1200.00", discount="100.00")],
        discount="50.00",
        charges=[{"amount": "30.00", "reason": "Delivery", "tax_rate": 15}],
        prepayments=[prepayment | {"taxable_amount": "200.00", "tax_amount": "30.00"}],
    )
    invoice = await harness.post_invoice(request)
    page = await console.get(f"/console/documents/{invoice['id']}")

    assert "2 Office chair 1 1,200.00 -100.00 15% 1,100.00" in page.text
    assert get_totals(page) == [
        ("Subtotal", "1,800.00"),
        ("Discount", "-50.00"),
        ("Charge: Delivery", "30.00"),
        ("Total before VAT", "1,780.00"),
        ("VAT 15%", "267.00"),
        ("Total", "2,047.00 SAR"),
        ("Prepaid: ADV-1", "-230.00"),
        ("Amount due", "1,817.00 SAR"),
    ]
    assert invoice["payable_amount"] == "1817.00"


@sqlite_only
async def test_credit_notes_and_refunds_are_negative_and_the_original_shows_its_balance(harness, console):
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    note_fields = {"invoice_type": "381", "original_invoice_number": "INV-1", "reason": "Returned"}
    await harness.post_invoice(
        make_standard_invoice("CN-1", line_items=[make_line_item(quantity=1)], **note_fields)
    )
    await scenarios.upload_receipt(harness, await harness.add_device(), sale=make_sale(type="refund"))

    rows = (await console.get("/console/documents")).tree.xpath("//tbody/tr")
    assert {row[-1].text for row in rows} == {"805.00 SAR", "-402.50 SAR", "-240.00 RUB"}
    page_text = (await console.get(f"/console/documents/{id}")).text
    assert "CN-1Credit note402.50 SAR Remaining balance402.50 SAR" in page_text


@sqlite_only
async def test_a_correction_adds_and_removes_lines_and_keeps_invalid_input(harness, console):
    lines = [make_line_item(name="First"), make_line_item(name="Second")]
    id = await scenarios.create_rejected_invoice(harness, make_standard_invoice(line_items=lines))
    path = f"/console/documents/{id}/correct"
    form = (await console.get(path)).get_form_values(path)

    form = (await console.post(path, **form, add="line_items")).get_form_values(path)
    new_line = make_line_item(name="Third", unit_price="1,5")
    form |= {f"field.line_items.2.{name}": value for name, value in new_line.items()}
    error_page = await console.post(path, **form | {"remove.line_items.0.": "1"})

    assert (error_page.status, "Line 2, Unit price: Input should be" in error_page.text) == (422, True)
    assert [field.value for field in error_page.tree.xpath("//*[@aria-invalid]")] == ["1,5"]
    review = await console.post(
        path, **error_page.get_form_values(path) | {"field.line_items.1.unit_price": "1.5"}
    )
    assert "The total changes from 1,610.00 SAR to 808.45 SAR" in review.text
    send_form = review.get_form_values(f"/console/documents/{id}") | AUDIT_FIELDS
    assert [line["name"] for line in json.loads(send_form["corrected"])["line_items"]] == ["Second", "Third"]
    resumed_form = (await console.post(path, **send_form)).get_form_values(path)
    assert (resumed_form["field.line_items.1.unit_price"], resumed_form["reason"]) == ("1.5", "checked")
    assert "revised" not in await harness.get_event_types(id)


@sqlite_only
async def test_a_long_invoice_is_corrected_and_an_oversized_form_is_refused(harness, console):
    request = make_standard_invoice(line_items=[make_line_item()] * 150, total_amount="1.00")
    id = (await harness.post_invoice(request))["id"]

    review = await console.review_correction(id, {"total_amount": "", "line_items.149.quantity": "3"})
    assert "Line 150, Quantity 2 3" in review.text
    extra_lines = {f"line_items.{index}.name": "Chair" for index in range(2001)}
    assert (await console.review_correction(id, extra_lines)).status == 413


async def test_submitting_a_form_twice_gives_the_same_result_once(harness, console):
    id, *bulk_ids = [
        await scenarios.create_failed_invoice(harness, make_standard_invoice(f"INV-{number}"))
        for number in range(3)
    ]
    path = f"/console/documents/{id}"
    form = (await console.get(path)).get_form_values(path) | AUDIT_FIELDS
    responses = await asyncio.gather(console.post(path, **form), console.post(path, **form))
    await harness.run_due_work()
    assert [response.status for response in (*responses, await console.post(path, **form))] == [303] * 3

    form = (await console.get("/console/bulk?verb=retry")).get_form_values("/console/bulk") | AUDIT_FIELDS
    for _ in range(2):
        assert (await console.post("/console/bulk", **form)).text.startswith("Recorded on 2 documents")
        await harness.run_due_work()
    for retried_id in (id, *bulk_ids):
        assert (await harness.get_event_types(retried_id)).count("retried") == 1
    await harness.assert_finished_once(id, *bulk_ids)


@sqlite_only
async def test_a_sale_that_needs_its_shop_is_named_as_excluded_from_a_retry(harness, console):
    await harness.add_atol_account()
    device_key = await harness.add_device()
    refused_id = await scenarios.upload_receipt(harness, device_key, 1, refusal="Нулевой итог")
    harness.authorities.atol.inject("error", code=32)
    resold_id = await scenarios.upload_receipt(harness, device_key, 2, signer="cloud")
    await harness.run_due_work(minutes=1)
    await scenarios.create_rejected_invoice(harness, make_standard_invoice())

    page = await console.get("/console/bulk?verb=retry&state=rejected")
    assert (page.text.startswith("Retry 1 document?"), "2 documents excluded" in page.text) == (True, True)
    assert set(page.tree.xpath("//*[@id='excluded']//td/a/@href")) == {
        f"/console/documents/{id}" for id in (refused_id, resold_id)
    }
    for path in ("/console/attention", f"/console/documents/{refused_id}"):
        assert f"retry-{refused_id}" not in (await console.get(path)).body


@sqlite_only
async def test_irreversible_actions_state_their_consequences(harness, console):
    in_doubt_id = await scenarios.create_in_doubt_invoice(harness, make_standard_invoice("DOUBTED"))
    await console.sign_in()
    rejected_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice())

    for path in (f"/documents/{in_doubt_id}", "/bulk?verb=decide"):
        assert (
            "This is final. A standard invoice then has no cleared XML"
            in (await console.get(f"/console{path}")).text
        )
    for path in (f"/documents/{rejected_id}", "/bulk?verb=dismiss"):
        assert "This is final. A dismissed document" in (await console.get(f"/console{path}")).text
