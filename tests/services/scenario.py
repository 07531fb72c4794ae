"""A one-day scenario with injected faults, which ends with a document in each state."""

from datetime import timedelta

import pytest

from domain.edge_protocol import UPLOAD_PATH
from services.queries import action_items, overview, search
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from tests.web.api.test_edge_intake import INSTALLATION_ID, make_fiscal_doc, make_upload

ALL_DOCUMENTS = DocumentFilter(TENANT, "SANDBOX")
SHOP = "Тверская, 7"

ZERO_RATED = make_line_item(unit_price="100.00", tax_rate=0, tax_category="Z", exemption_code="VATEX-SA-35")


async def post_invoice(harness, request):
    response = await harness.post_invoice(request)
    assert response.status == 200, response.body
    return response["id"]


async def create_in_doubt_invoice(harness, number="DOUBT"):
    harness.zatca.inject("lose_answer", status=504, invoice_number=number)
    id = await post_invoice(harness, make_standard_invoice(number))
    await harness.run_due_work(hours=23, minutes=1)
    return id


async def create_retrying_invoice(harness, number="DOWN", build_request=make_simplified_invoice):
    harness.zatca.inject("throttle", retry_after=3600, invoice_number=number)
    return await post_invoice(harness, build_request(number, invoice_date=harness.clock().isoformat()))


async def create_rejected_invoice(harness, number="WRONG"):
    return await post_invoice(harness, make_standard_invoice(number, total_amount="1.00"))


async def upload_receipts(harness, *uploads):
    key = await harness.add_device(SHOP)
    response = await harness.send_request(
        "POST", UPLOAD_PATH, {"installation": INSTALLATION_ID, "receipts": uploads}, key
    )
    assert {result["result"] for result in response["results"]} == {"stored"}


async def run_day_scenario(harness):
    """Run the scenario, and return the invoice IDs by label."""
    ids = {
        "plain": await post_invoice(
            harness, make_standard_invoice("فاتورة/1", line_items=[make_line_item(), ZERO_RATED])
        )
    }
    harness.zatca.inject("lose_answer", status=504)
    ids["recovered"] = await post_invoice(harness, make_simplified_invoice("LOST"))
    harness.zatca.inject("reject", code="BR-KSA-37")
    ids["revised"] = await post_invoice(harness, make_standard_invoice("REVISED"))
    await harness.retry_invoice(
        ids["revised"], make_standard_invoice("REVISED", line_items=[make_line_item(quantity=3)])
    )
    note = {"invoice_type": "381", "original_invoice_number": "REVISED", "reason": "Returned"}
    ids["credit"] = await post_invoice(
        harness, make_standard_invoice("CREDIT", line_items=[make_line_item(quantity=1)], **note)
    )
    ids["rejected"] = await create_rejected_invoice(harness)
    await upload_receipts(harness, make_upload(1, make_fiscal_doc(), ofd_acknowledged=True), make_upload(2))
    await harness.run_due_work(minutes=1)
    ids["in_doubt"] = await create_in_doubt_invoice(harness)
    ids["retrying"] = await create_retrying_invoice(harness)
    return ids


async def run_all_queries(harness):
    """Return the result of every operator and accounting query, by name."""
    store, now = (
        harness.store,
        harness.clock().replace(minute=0, second=0, microsecond=0) + timedelta(hours=1),
    )
    scope = (store, TENANT, "SANDBOX")
    return {
        "counts": await overview.count_by_state(*scope),
        "activity": await overview.get_activity(*scope, now, "day", 3),
        "oldest": (await overview.find_oldest_open(*scope)).id,
        "outages": [(outage.waiting, outage.oldest.id) for outage in await overview.list_outages(*scope)],
        "attention": [
            (item.cursor, item.cause) for item in await action_items.list_action_items(*scope, now)
        ],
        "listed": [summary.view for summary in await search.get_page(store, ALL_DOCUMENTS)],
        "report": await build_report(store, ALL_DOCUMENTS),
    }


sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
