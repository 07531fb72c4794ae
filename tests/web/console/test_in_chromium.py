"""End-to-end tests of the console in Chromium."""

from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from playwright.async_api import expect

from services.accounts import Tenant
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_sale, make_simplified_invoice, make_standard_invoice
from tests.web.console import scenarios
from tests.web.console.browser import launch_chromium, sign_in

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", ["sqlite"], indirect=True)]


@pytest.fixture
async def page(harness):
    async with launch_chromium() as browser:
        # Bypass the Content Security Policy, which would hide the effect of unescaped markup.
        page = await browser.new_page(bypass_csp=True)
        await sign_in(page, harness.url, harness.api_key)
        yield page


async def test_find_a_failed_invoice_read_why_retry_it_and_see_it_cleared(harness):
    cleared_id = (await harness.post_invoice(make_simplified_invoice("INV-1")))["id"]
    id = await scenarios.create_failed_invoice(harness, make_standard_invoice("فاتورة/2"))

    async with launch_chromium() as browser:
        page, console_errors = await browser.new_page(), []
        page.on("console", lambda message: message.type == "error" and console_errors.append(message.text))
        await sign_in(page, harness.url, harness.api_key)
        await expect(page.locator("h1")).to_have_text("1 item needs attention")
        await page.get_by_role("link", name="فاتورة/2").click()
        await expect(page.locator("#cause")).to_contain_text("413")

        await page.get_by_role("button", name="Retry", exact=True).click()
        dialog = page.locator(":popover-open")
        await dialog.get_by_label("Your name").fill("дежурный")
        await dialog.get_by_label("Reason").fill("تم رفع الحد")
        await dialog.get_by_role("button", name="Retry now").click()
        await expect(page.get_by_role("status")).to_contain_text("Waiting for the outcome")
        await harness.run_due_work()

        await expect(page.locator("h1 .badge")).to_have_text("Accepted", timeout=20_000)
        await expect(page.locator(".facts")).to_contain_text("CLEARED")
        await expect(page.locator(".request-retried")).to_contain_text("Retried by дежурный (key ")
        await expect(page.locator(".request-retried")).to_contain_text("تم رفع الحد")
        await page.wait_for_load_state()
        assert await page.locator("img.qr").evaluate("image => image.naturalWidth") > 200
        assert await page.evaluate("document.cookie") == ""
        await page.get_by_role("link", name="See what else needs attention").click()
        await expect(page.get_by_text("Nothing needs attention.")).to_be_visible()

    assert console_errors == [], "the browser logged errors, such as CSP violations"
    await harness.assert_finished_once(cleared_id, id)


def make_xss_payload(field):
    return f"'\"></textarea></title></bdi><img id=x src=x>{field}"


async def test_markup_in_every_field_is_escaped_and_fits_a_phone_viewport(harness, page, console):
    await harness.services.accounts.add_tenant(Tenant(TENANT, make_xss_payload("tenant")))
    in_doubt_id = await scenarios.create_in_doubt_invoice(
        harness, make_standard_invoice(make_xss_payload("doubted"))
    )
    await sign_in(page, harness.url, harness.api_key)
    await console.sign_in()
    await console.submit_action(
        in_doubt_id, "booked", by=make_xss_payload("decider"), reason=make_xss_payload("finding")
    )

    harness.zatca.inject(
        "status", status=413, body={"timestamp": 0, "status": 413, "error": make_xss_payload("answer")}
    )
    request = make_standard_invoice(
        make_xss_payload("number"),
        buyer_name=make_xss_payload("buyer"),
        line_items=[make_line_item(name=make_xss_payload("item"))],
    )
    failed_id = (await harness.post_invoice(request))["id"]
    await console.submit_action(
        failed_id, "reset", by=make_xss_payload("who"), reason=make_xss_payload("why")
    )
    invalid_fields = {
        "unit": make_xss_payload("unit"),
        "buyer_tax_number": make_xss_payload("vat"),
        "note": make_xss_payload("note"),
    }
    invalid_fields |= {"invoice_type": "381", "original_invoice_number": make_xss_payload("original")}
    rejected_id = (await harness.post_invoice(make_standard_invoice("W" * 120, **invalid_fields)))["id"]

    correction = make_standard_invoice("W" * 120, **invalid_fields | {"reason": make_xss_payload("editor")})
    await harness.retry_invoice(rejected_id, correction)

    device_key = await harness.add_device(make_xss_payload("shop"))
    await scenarios.send_heartbeat(
        harness,
        device_key,
        register=make_xss_payload("register"),
        dead_letters=1,
        alerts=[make_xss_payload("alert")],
        shop_name=make_xss_payload("chain"),
    )
    sale_body = make_sale(pos_id=make_xss_payload("till"), cashier=make_xss_payload("cashier"))
    sale_body["items"][0]["name"] = make_xss_payload("goods")
    refused_id = await scenarios.upload_receipt(
        harness, device_key, 1, sale=sale_body, refusal=make_xss_payload("refusal")
    )
    signature = scenarios.make_fiscal_doc(
        fiscal_sign=make_xss_payload("sign"), fn_number=make_xss_payload("drive")
    )
    signed_id = await scenarios.upload_receipt(harness, device_key, 2, fiscal_doc=signature)

    location = quote(make_xss_payload("shop"))
    fields_by_path = {
        "": "tenant number shop refusal",
        "/attention": "number unit shop refusal",
        "/documents": "number doubted shop buyer",
        f"/documents?q={quote(make_xss_payload('query'))}": "query",
        f"/documents?place={location}": "shop",
        f"/documents/{failed_id}": "number buyer item answer who why",
        f"/documents/{in_doubt_id}": "decider finding",
        f"/documents/{rejected_id}": "unit vat original editor",
        f"/documents/{rejected_id}/correct": "unit vat note original editor",
        f"/documents/{refused_id}": "shop till cashier goods refusal",
        f"/documents/{signed_id}": "sign drive",
        f"/documents/{failed_id}/exchanges/1/answer": "answer",
        f"/bulk?verb=dismiss&place={location}": "shop",
        f"/shops?name={location}": "shop register alert chain",
        f"/reports?date_from=2020-01-01&place={location}": "shop",
        f"/bulk?verb=retry&q={quote(make_xss_payload('query'))}": "query",
        f"/sign-in?next={location}": "",
    }
    await page.set_viewport_size({"width": 360, "height": 700})
    inspect_script = """() => [
                     document.body.textContent
                       + [...document.querySelectorAll('.inputs input')].map(i => i.value),
                     document.querySelectorAll('#x').length,
                     document.documentElement.scrollWidth]"""
    for path, fields in fields_by_path.items():
        await page.goto(f"{harness.url}/console{path}")
        text, injected_count, width = await page.evaluate(inspect_script)
        assert (path, injected_count, width) == (path, 0, 360)
        assert [field for field in fields.split() if make_xss_payload(field)[2:] not in text] == [], path


async def test_a_form_posted_from_another_origin_is_refused(harness, page, console):
    """Another port is the same site, so the browser does send the cookie."""
    id = await scenarios.create_failed_invoice(harness, make_standard_invoice())
    path = f"/console/documents/{id}"
    await console.sign_in()
    fields = (await console.get(path)).get_form_values(path) | {"verb": "retry", "by": "x", "reason": "x"}
    inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in fields.items())

    async def serve_foreign_form(request):
        form = f"<form method=post action={harness.url}{path}>{inputs}<button>Go</button></form>"
        return web.Response(text=form, content_type="text/html")

    foreign_app = web.Application()
    foreign_app.router.add_get("/", serve_foreign_form)
    async with Server(foreign_app, host="127.0.0.1") as server:
        await page.goto(str(server.make_url("/")))
        async with page.expect_response(f"{harness.url}/console/documents/*") as response_info:
            await page.get_by_role("button").click()
        response = await response_info.value
        assert "fiscalflow_session" in await response.request.header_value("cookie")
        await expect(page.get_by_role("alert")).to_contain_text("another site")
        await page.close()

    assert response.status == 403
    assert "retried" not in await harness.get_event_types(id)

    # The same fields are applied without the foreign origin, so only the origin check refused them.
    assert (await console.post(path, **fields)).status == 303
    assert "retried" in await harness.get_event_types(id)
