"""Fills a tenant with Arabic and Russian documents in every state, and visits every console page."""

from services.accounts import OfdAccount, Tenant
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_sale, make_simplified_invoice, make_standard_invoice
from tests.web.console import scenarios

_LINES = [
    make_line_item(name="كرسي مكتب مريح"),
    make_line_item(name="Standing desk", quantity=1, unit_price="1200.00", discount="100.00"),
]
_SPREADSHEET = """invoice_number,invoice_date,buyer_name,item_name,quantity,unit_price,tax_rate
INV-2027/301,{now},مؤسسة الأفق,قهوة عربية,2,18,15
INV-2027/302,{now},Al Noor Trading,Office chair,1,35O,15
INV-2027/303,{now},متجر الواحة,تمر سكري,4,62.5,14
"""


async def create_documents(harness):
    """Return the IDs of the documents whose pages differ most, by name."""

    def make_invoice(number, **changes):
        fields = {"invoice_date": harness.clock().isoformat(), "buyer_name": "مؤسسة الأفق للتجارة"}
        return make_standard_invoice(f"INV-2027/{number}", line_items=_LINES, **fields | changes)

    await harness.services.accounts.add_tenant(Tenant(TENANT, "شركة المثال للتجارة"))
    ids = {"in-doubt": await scenarios.create_in_doubt_invoice(harness, make_invoice(101))}
    charges = [{"amount": "30.00", "reason": "توصيل", "tax_rate": 15}]
    ids["invoice"] = (await harness.post_invoice(make_invoice(102, buyer_tax_number="39999")))["id"]
    await harness.retry_invoice(ids["invoice"], make_invoice(102, discount="50.00", charges=charges))
    note_fields = {"invoice_type": "381", "original_invoice_number": "INV-2027/102", "reason": "مرتجع"}
    await harness.post_invoice(make_invoice("CN-7", **note_fields) | {"line_items": _LINES[:1]})
    ids["rejected"] = (await harness.post_invoice(make_invoice(103, total_amount="2185.00")))["id"]
    await scenarios.create_failed_invoice(harness, make_invoice(104, buyer_name="Al Noor Trading"))

    closed_key, key = (
        await harness.add_device("Самара, Ленина 3"),
        await harness.add_device("Казань, Баумана 7"),
    )
    await scenarios.send_heartbeat(harness, closed_key, backlog=12, register="Готова")
    harness.clock.advance(minutes=4)
    sold_at = (await harness.get_invoice(ids["invoice"]))["invoice_date"]
    signed_fields = {"fiscal_doc": scenarios.make_fiscal_doc(), "ofd_acknowledged": True}
    sale = make_sale(cashier="Иванова А. П.")
    ids["receipt"] = await scenarios.upload_receipt(
        harness, key, 1, sale=sale, sold_at=sold_at, **signed_fields
    )
    await scenarios.upload_receipt(harness, key, 2, sold_at=sold_at, refusal="Ошибка 0x8E: нулевой итог чека")
    alerts = ["Sales refused: 1. See `fiscalflow edge sales list`."]
    await scenarios.send_heartbeat(
        harness, key, health="degraded", register="Нет бумаги", unsigned=2, alerts=alerts
    )
    await scenarios.send_heartbeat(harness, await harness.add_device("Москва, Тверская 12"), unsigned=0)
    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount("wrong-key"))
    fiscal_doc = scenarios.make_fiscal_doc(fiscal_doc_number=402)
    await scenarios.upload_receipt(harness, key, 3, sold_at=sold_at, fiscal_doc=fiscal_doc)
    harness.zatca.inject("status", status=401)
    await harness.post_invoice(make_simplified_invoice("فاتورة-0917", invoice_date=sold_at))
    return ids


async def visit_pages(harness, page, ids):
    """Show each page and dialog in turn, and yield its name."""
    paths = {
        "overview": "",
        "attention": "/attention",
        "documents": "/documents",
        "bulk": "/bulk?verb=retry&state=rejected",
        "shops": "/shops",
        "reports": "/reports?date_from=2020-01-01&date_to=2099-12-31",
        "error": "/documents?date_from=yesterday",
        "sign-in": "/sign-in",
    } | {name: f"/documents/{id}" for name, id in ids.items()}
    for name, path in paths.items():
        await page.goto(f"{harness.url}/console{path}")
        yield name

    await page.goto(f"{harness.url}/console{paths['in-doubt']}")
    await page.get_by_role("button", name="Decide").click()
    yield "dialog"
    await page.goto(f"{harness.url}/console{paths['rejected']}/correct")
    yield "correct"
    await page.get_by_label("Stated total", exact=True).fill("")
    await page.get_by_label("Unit price").first.fill("3500")
    await page.get_by_role("button", name="Review changes").click()
    await page.get_by_role("button", name="Send correction").wait_for()
    yield "review"
    await page.goto(f"{harness.url}/console/upload")
    content = _SPREADSHEET.format(now=harness.clock().isoformat(timespec="seconds")).encode()
    file = {"name": "فواتير يناير.csv", "mimeType": "text/csv", "buffer": content}
    await page.locator("input[type=file]").set_input_files(file)
    await page.get_by_role("button", name="Send 1 invoice").wait_for()
    yield "upload"

    await page.goto(f"{harness.url}/console/bulk?verb=dismiss")
    await page.get_by_label("Your name").fill("Бухгалтер")
    await page.get_by_label("Reason").fill("استبدلت بفاتورة أخرى")
    await page.context.clear_cookies()
    await page.get_by_role("button", name="Dismiss").click()
    await page.get_by_label("API key").fill(harness.api_key)
    yield "session-ended"
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_text("Action: Dismiss, on all the selected documents").wait_for()
    yield "resume"
    await harness.retry_invoice(ids["rejected"])
    await page.get_by_role("button", name="Submit the form").click()
    await page.get_by_text("Action: Dismiss. 1 document skipped").wait_for()
    yield "bulk-result"
