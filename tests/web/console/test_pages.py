"""The content, pagination and forms of the console pages, over plain HTTP."""

from itertools import chain
from urllib.parse import quote, urlencode

import azure.functions as func
import pytest

from services.accounts import OfdAccount, WebhookConfig, WebhookEndpoint
from services.queries import sale_pages
from tests.support.harness import TENANT
from tests.support.processes import start_process
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload
from tests.web.console import scenarios
from tests.web.console.browser import ConsoleClient
from web.console import bulk, paging

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

AUDIT_FIELDS = {"by": "on call", "reason": "checked"}


async def test_every_state_is_shown_with_its_cause_and_no_link_is_broken(harness, console):
    await scenarios.create_in_doubt_invoice(harness, make_standard_invoice("DOUBTED"))
    await harness.post_invoice(make_simplified_invoice("CLEARED"))
    await scenarios.create_rejected_invoice(harness, make_standard_invoice("REJECTED"))
    await scenarios.create_failed_invoice(harness, make_standard_invoice("FAILED"))
    device_key = await harness.add_device("Магазин №1")
    await scenarios.upload_receipt(
        harness, device_key, 2, fiscal_doc=scenarios.make_fiscal_doc(), ofd_acknowledged=True
    )
    await scenarios.send_heartbeat(
        harness, device_key, synced_through=5, dead_letters=1, register="Нет бумаги"
    )
    harness.zatca.inject("status", status=401)
    await harness.post_invoice(make_simplified_invoice("LATE"))
    await console.sign_in()

    overview = (await console.get("/console")).text
    for expected_text in (
        "6 items need attention",
        "ZATCA, main Account refused",
        "2 accepted",
        "1 degraded",
        "valid until",
    ):
        assert expected_text in overview
    action_items = (await console.get("/console/attention")).tree.find_class("concerns")[0]
    assert [
        (row.find_class("about")[0][0].text_content(), row.find_class("next")[0][0].text)
        for row in action_items
    ] == [
        ("ZATCA", "View list"),
        ("LATE", "Retry"),
        ("DOUBTED", "Decide"),
        ("REJECTED", "Correct"),
        ("FAILED", "Retry"),
        ("Магазин №1", "View shop"),
    ]
    assert "Нет бумаги Degraded" in (await console.get("/console/shops")).text
    assert "4 no. 1, 3–5" in (await console.get("/console/shops")).text

    visited_paths, pending_paths = set(), {"/console"}
    while pending_paths:
        visited_paths.add(path := pending_paths.pop())
        page = await console.get(path)
        assert page.status == 200, path
        if page.headers["Content-Type"].startswith("text/html"):
            pending_paths |= set(page.tree.xpath("//@href[starts-with(., '/')] | //@src"))
        pending_paths -= visited_paths
    assert {"xml", "pdf", "qr.svg", "correct", "answer", "request", "vat-return", "template"} <= {
        path.partition("?")[0].rpartition("/")[2] for path in visited_paths
    }


async def test_a_bulk_action_applies_only_to_the_counted_documents(harness, console):
    counted_ids = [
        await scenarios.create_failed_invoice(harness, make_standard_invoice(f"INV-{number}"))
        for number in range(3)
    ]
    rejected_id = await scenarios.create_rejected_invoice(harness, make_standard_invoice("REJECTED"))
    confirmation_page = await console.get("/console/bulk?verb=retry&kind=invoice")
    assert confirmation_page.text.startswith("Retry 3 invoices?")
    assert "retried" not in await harness.get_event_types(counted_ids[0])

    later_id = await scenarios.create_failed_invoice(harness, make_standard_invoice("LATER"))
    result_page = await console.post(
        "/console/bulk", **confirmation_page.get_form_values("/console/bulk") | AUDIT_FIELDS
    )
    await harness.run_due_work()

    assert result_page.text.startswith("Recorded on 3 documents")
    statuses = [(await harness.get_invoice(id))["status"] for id in (*counted_ids, rejected_id, later_id)]
    assert statuses == ["CLEARED"] * 3 + ["REJECTED", "FAILED"]
    assert "Retried by on call (key " in (await console.get(f"/console/documents/{counted_ids[0]}")).text


@sqlite_only
async def test_a_decision_requires_an_operator_and_a_reason_and_is_recorded_once(harness, console):
    id = await scenarios.create_in_doubt_invoice(harness, make_standard_invoice())
    await console.sign_in()

    for missing_field, label in (("by", "Your name"), ("reason", "Reason")):
        error_page = await console.submit_action(id, "not_booked", **{missing_field: " "})
        assert (error_page.status, f"{label}: The value is blank" in error_page.text) == (422, True)
        kept_fields = error_page.get_form_values(f"/console/documents/{id}")
        assert kept_fields.items() >= (AUDIT_FIELDS | {"verb": "not_booked", missing_field: " "}).items()
    assert (await console.submit_action(id, "retry")).status == 409
    assert (await console.submit_action(id, "not_booked")).status == 303
    assert (await console.submit_action(id, "booked")).status == 409
    await harness.run_due_work()
    await harness.assert_finished_once(id)


@sqlite_only
async def test_lists_are_paginated_and_a_bulk_action_has_a_document_limit(harness, console, monkeypatch):
    monkeypatch.setattr(paging, "PAGE_SIZE", 2)
    monkeypatch.setattr(bulk, "MAX_BULK_DOCUMENTS", 4)
    for number in range(5):
        await scenarios.create_failed_invoice(harness, make_standard_invoice(f"N-{number}"))
        await scenarios.send_heartbeat(harness, await harness.add_device(f"N-{number}"))

    for first_path in ("/attention", "/documents?state=failed&kind=&place=", "/documents?q=sample", "/shops"):
        numbers_by_relation, urls = {}, [f"/console{first_path}"]
        for relation in ("next", "prev"):
            pages = numbers_by_relation[relation] = []
            while urls:
                tree = (await console.get(last_url := urls[0])).tree
                pages.append([element.text_content() for element in tree.find_class("number")])
                urls = tree.xpath(f"//a[@rel='{relation}']/@href")
            urls = [last_url]
        assert sorted(chain(*numbers_by_relation["next"])) == [f"N-{number}" for number in range(5)]
        assert numbers_by_relation["prev"] == numbers_by_relation["next"][::-1]
    assert "3–4 of 5" in (await console.get("/console/documents?page=2")).text
    monkeypatch.setattr(sale_pages, "MAX_COUNTED_MATCHES", 3)
    assert "1–2 of more than 3" in (await console.get("/console/documents?q=n")).text
    assert "Narrow the filter" in (await console.get("/console/bulk?verb=retry")).text
    error_page = await console.get("/console/documents?date_from=yesterday")
    assert (error_page.status, "Start date: Enter a date" in error_page.text) == (422, True)
    query = {"q": "typed", "date_from": "2027-02-01", "date_to": "2027-01-01", "state": "failed"}
    error_page = await console.get(f"/console/documents?{urlencode(query)}")
    assert "The start date is after the end date." in error_page.text
    assert dict(error_page.tree.xpath("//main//form")[0].form_values()) == query


@sqlite_only
async def test_a_huge_invoice_after_a_long_outage_has_a_small_page(harness, console):
    harness.zatca.inject("status", status=503, body="x" * 100_000, times=None)
    id = (
        await harness.post_invoice(
            make_simplified_invoice(line_items=[make_line_item(name="كرسي " * 100)] * 200)
        )
    )["id"]
    for _ in range(21):
        await harness.run_due_work(minutes=6)

    page = await console.get(f"/console/documents/{id}")
    assert len(page.body) < 150_000
    assert ("200 lines" in page.text, "Delivery 1 " in page.text) == (True, False)
    last_lines = (await console.get(f"/console/documents/{id}?lines=2")).tree.xpath(
        "//td[@class='index muted']"
    )
    assert [int(cell.text) for cell in last_lines] == list(range(101, 201))
    assert "Delivery 1 " in (await console.get(f"/console/documents/{id}?exchanges=3")).text
    assert (await console.get(f"/console/documents/{id}/xml")).body == (
        await harness.get_invoice(id, "/xml")
    ).body.decode()


@sqlite_only
async def test_a_webhook_delivery_has_a_page_that_hides_its_address(harness, console):
    endpoint = WebhookEndpoint("erp", "http://127.0.0.1:1/private-path", "whsec_c2VjcmV0")
    await harness.services.accounts.save_account(TENANT, "SANDBOX", WebhookConfig((endpoint,)))
    invoice = (await harness.post_invoice(make_standard_invoice()))["id"]
    await harness.run_due_work()

    [link] = (await console.get("/console/documents?kind=webhook")).tree.find_class("number")
    page, overview = await console.get(link.get("href")), await console.get("/console")
    assert ("invoice.cleared" in page.text, f"/console/documents/{invoice}" in page.body) == (True, True)
    assert "Webhooks" in overview.text
    assert len((await console.get("/console/documents")).tree.find_class("number")) == 1
    assert "private-path" not in page.body + overview.body


@sqlite_only
async def test_the_console_works_through_the_functions_asgi_middleware(harness):
    async def send_request(method, path, body="", **headers):
        request = func.HttpRequest(method, f"https://app{path}", headers=headers, body=body.encode())
        return await func.AsgiMiddleware(harness.app).handle_async(request)

    await harness.post_invoice(make_standard_invoice("فاتورة/1"))
    sign_in_response = await send_request(
        "POST", "/console/sign-in", f"key={harness.api_key}", origin="https://app", host="app"
    )
    cookie = sign_in_response.headers["set-cookie"]
    page = await send_request(
        "GET", f"/console/documents?q={quote('فاتورة')}", cookie=cookie.partition(";")[0]
    )

    assert ("Secure" in cookie, "فاتورة/1" in page.get_body().decode()) == (True, True)


@sqlite_only
async def test_the_demo_keeps_serving_the_console(harness):
    with start_process("demo", "--keep") as demo:
        harness.url = demo.url.removesuffix("/console")
        console = ConsoleClient(harness)
        await console.sign_in(next(line.split()[-1] for line in demo.startup_lines if "Sign in with" in line))
        assert "2 items need attention" in (await console.get("/console")).text
        document_links = (await console.get("/console/documents")).tree.find_class("number")
        assert {(await console.get(link.get("href"))).status for link in document_links} == {200}
        assert "fiscalflow_disk_free_bytes" in (await console.get("/metrics")).body
        demo.terminate()
        assert demo.wait(30) == 0


@sqlite_only
@pytest.mark.parametrize(("verb", "state"), [("booked", "accepted"), ("dismiss", "dismissed")])
async def test_a_registers_overdue_receipt_is_settled(harness, console, verb, state):
    id = await scenarios.upload_receipt(harness, await harness.add_device("Lost"))
    document_path, verbs_xpath = (
        f"/console/documents/{id}",
        f"//form[@id='settle-{id}']//input[@name='verb']/@value",
    )
    assert (await console.get(document_path)).tree.xpath(verbs_xpath) == []

    await harness.run_due_work(days=1)
    await console.sign_in()
    for page in (document_path, "/console/attention"):
        assert (await console.get(page)).tree.xpath(verbs_xpath) == ["booked", "dismiss"]
    result_page = await console.submit_action(id, verb)
    await harness.run_due_work()
    assert f"The document is {state}." in (await console.get(result_page.headers["Location"])).text


@sqlite_only
async def test_a_wrong_sandbox_ofd_key_does_not_delay_production_receipts(harness, console):
    accounts = harness.services.accounts
    await accounts.save_account(TENANT, "SANDBOX", OfdAccount("wrong-key"))
    await ShopClient(harness, await harness.add_device()).send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    assert "OFD Account refused" in (await console.get("/console")).text

    device_key = await accounts.keys.issue_key(TENANT, "PRODUCTION", device="shop-2")
    await ShopClient(harness, device_key).send_uploads(
        make_upload(2, make_fiscal_doc(2), ofd_acknowledged=True)
    )
    await harness.run_due_work()

    harness.api_key = await accounts.keys.issue_key(TENANT, "PRODUCTION")
    assert (await ShopClient(harness, device_key).get_receipt(2))["status"] == "CLEARED"
    production_console = ConsoleClient(harness)
    await production_console.sign_in()
    overview = (await production_console.get("/console")).text
    assert "No outage or delay" in overview
    assert "OFD" not in overview
