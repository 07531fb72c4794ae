"""The everyday jobs of a clerk, a support person and an accountant, done in Chromium."""

import csv
import io

import openpyxl
import pytest
from playwright.async_api import expect

from tests.support.samples import ISSUED_AT, make_line_item, make_simplified_invoice, make_standard_invoice
from tests.web.console import scenarios

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("store", ["sqlite", "azure"], indirect=True),
]

MARKUP = "'\"><img id=x src=x>"
expect.set_options(timeout=30_000)


async def download_file(page, link_name):
    async with page.expect_download() as download_info:
        await page.get_by_role("link", name=link_name, exact=True).click()
    return (await (await download_info.value).path()).read_bytes()


async def search_documents(page, text):
    await page.get_by_role("searchbox", name="Search").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    return await page.locator("tbody .lead").all_inner_texts()


async def select_file(page, rows):
    header = [
        "invoice_number",
        "invoice_date",
        "buyer_name",
        "item_name",
        "quantity",
        "unit_price",
        "tax_rate",
    ]
    csv.writer(text := io.StringIO()).writerows([header, *rows])
    file = {"name": "فواتير.csv", "mimeType": "text/csv", "buffer": text.getvalue().encode()}
    await page.locator("input[type=file]").set_input_files(file)


async def test_find_a_document_hand_over_the_invoice_and_report_the_period(harness, page):
    id = (await harness.post_invoice(make_standard_invoice("INV-14", buyer_name="مؤسسة الأفق")))["id"]
    await harness.post_invoice(make_simplified_invoice("INV-141", line_items=[make_line_item(quantity=1)]))
    receipt_fields = {"fiscal_doc": scenarios.make_fiscal_doc(), "ofd_acknowledged": True}
    await scenarios.upload_receipt(
        harness, await harness.add_device("Казань"), 0x14AB << 112, sequence=1, **receipt_fields
    )

    assert "Fiscal document 401" in "".join(await search_documents(page, "2840555001"))
    await page.get_by_label("Keywords").fill("")
    await page.get_by_label("Shop or unit").select_option("Казань")
    await page.get_by_role("button", name="Apply").click()
    await page.wait_for_url("**place=%D0*")
    await expect(page.locator("#count")).to_have_text("1–1 of 1, newest first")
    for text in ("14", "الافق", "399999999800003", "805.00"):
        assert [row.replace(" ", "") for row in await search_documents(page, text)] == ["INV-14مؤسسةالأفق"], (
            text
        )

    await page.get_by_role("link", name="INV-14").click()
    assert (await download_file(page, "Download PDF")).startswith(b"%PDF")
    assert await download_file(page, "Download XML") == (await harness.get_invoice(id, "/xml")).body
    assert b"<svg" in await download_file(page, "Download QR")

    await page.get_by_role("link", name="Reports").click()
    await page.get_by_label("Start date").fill("2020-01-01")
    await page.get_by_role("button", name="Show report").click()
    await expect(page.locator("#totals-1")).to_contain_text("1,207.50 SAR")
    await expect(page.locator("#totals-2")).to_contain_text("240.00 RUB")
    await expect(page.locator("#vat-return .emphasized td")).to_have_text(
        ["6. Total sales", "1,050.00", "0.00", "157.50"]
    )
    assert "Казань" in (await download_file(page, "Daily report (CSV)")).decode()
    assert b"1050.00" in await download_file(page, "VAT return (CSV)")
    register = openpyxl.load_workbook(io.BytesIO(await download_file(page, "Sales register (Excel)"))).active
    assert {"INV-14", "INV-141"} <= {cell for row in register.values for cell in row}


async def test_correct_an_invoice_through_a_typing_error_and_an_ended_session(harness, page):
    id = (await harness.post_invoice(make_standard_invoice(buyer_tax_number="39999")))["id"]
    await page.get_by_role("link", name="Needs attention").click()
    await page.get_by_role("link", name="Correct").click()
    await expect(page.locator("[aria-invalid]")).to_have_value("39999")

    await page.get_by_label("Buyer VAT number").fill("399999999800003")
    await page.get_by_label("Buyer name").fill(MARKUP)
    await page.get_by_label("Unit price").fill("3500")
    await page.keyboard.press("Enter")
    await expect(page.locator("#total")).to_have_text("The total changes from 805.00 SAR to 8,050.00 SAR")
    await expect(page.locator(".changes ins")).to_have_text(["3500", MARKUP, "399999999800003"])

    await page.get_by_role("button", name="Back to editing").click()
    await page.get_by_label("Unit price").fill("350.00")
    await page.context.clear_cookies()
    await page.get_by_role("button", name="Review changes").click()
    await page.get_by_label("API key").fill(harness.api_key)
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_role("button", name="Submit the form").click()
    await expect(page.locator("#total")).to_have_text("The total stays at 805.00 SAR")

    await page.get_by_label("Your name").fill("Бухгалтер")
    await page.get_by_label("Reason").fill("رقم ضريبي خاطئ")
    await page.get_by_role("button", name="Send correction").dblclick()
    await expect(page.get_by_role("status")).to_contain_text("The retry is recorded")
    await harness.run_due_work()
    await expect(page.locator("h1 .badge")).to_have_text("Accepted")
    await expect(page.locator("#revisions del")).to_have_text(["Sample Stores", "39999"])
    assert await page.locator("#x").count() == 0
    await page.get_by_role("link", name="As received").click()
    await expect(page.locator("body")).to_contain_text('"39999"')
    assert ((await harness.get_invoice(id))["revision"], harness.count_bookings()) == (2, {"INV-1": 1})


async def test_upload_a_spreadsheet_and_correct_its_refused_rows(harness, page):
    def build_row(number, price="350", rate=15, issued_at=ISSUED_AT):
        return [number, issued_at, MARKUP, "كرسي", 1, price, rate]

    await page.get_by_role("link", name="Upload").click()
    status, failure = page.get_by_role("status"), page.get_by_role("alert")
    await page.locator("input[type=file]").set_input_files(
        {"name": "a.csv", "mimeType": "text/csv", "buffer": b"a,b\n"}
    )
    await expect(failure).to_contain_text("No header is in the first")

    invalid_rows = [
        build_row("B", price=MARKUP),
        build_row("C", rate=14),
        build_row("D", issued_at="03/04/2026"),
    ]
    await select_file(page, [build_row(MARKUP), *invalid_rows])
    await expect(status).to_contain_text("1 of 4 invoices can be sent")
    await expect(page.locator("#invoices .bad")).to_contain_text(
        ["Cell F3", "Cell G4", "date order under Options"]
    )
    await expect(page.locator("#invoices tr").last).to_contain_text([MARKUP * 2])
    assert (await harness.list_invoices())["invoices"] == []

    harness.zatca.inject("reject")
    await page.get_by_role("button", name="Send 1 invoice").click()
    await expect(status).to_contain_text("Waiting for the results of 1 invoice")
    await harness.run_due_work()
    await expect(status).to_have_text("Finished: 0 of 4 invoices accepted")
    refused_text = (await download_file(page, "Download refused rows")).decode("utf-8-sig")
    refused_rows = list(csv.DictReader(io.StringIO(refused_text)))
    assert [(row["invoice_number"][-1], bool(row["error"])) for row in refused_rows] == [
        (end, True) for end in ">BCD"
    ]

    corrected_rows = [build_row(MARKUP, price="300"), build_row("B"), build_row("C")]
    await select_file(page, corrected_rows)
    await expect(page.locator("#invoices")).to_contain_text("Replaces a rejected invoice of 402.50 SAR")
    await page.get_by_role("button", name="Send 3 invoices").click()
    await expect(status).to_contain_text("Waiting for the results")
    await harness.run_due_work()
    await expect(status).to_have_text("Finished: 3 of 3 invoices accepted")

    await select_file(page, [*corrected_rows[:2], build_row("C", price="1")])
    await expect(status).to_have_text("This file has nothing new to send")
    await expect(page.locator("#counts .badge")).to_have_text(["Invalid: 1", "Accepted: 2"])
    assert (await page.locator("#x").count(), harness.count_bookings()) == (0, {MARKUP: 1, "B": 1, "C": 1})


async def test_the_automatic_refresh_waits_for_typed_text(harness, page):
    await scenarios.create_failed_invoice(harness, make_standard_invoice())
    await page.clock.install()
    await page.goto(f"{harness.url}/console?live=1")
    await scenarios.create_failed_invoice(harness, make_standard_invoice("INV-2"))
    async with page.expect_navigation():
        await page.clock.run_for(16_000)
    await expect(page.locator("h1")).to_have_text("2 items need attention")

    await page.get_by_role("button", name="Retry", exact=True).first.click()
    reason = page.locator(":popover-open").get_by_label("Reason")
    await reason.fill("Half a sentence")
    await page.clock.run_for(60_000)
    await page.keyboard.press("Escape")
    await page.clock.run_for(60_000)
    await page.get_by_role("button", name="Retry", exact=True).first.click()
    await expect(reason).to_have_value("Half a sentence")
