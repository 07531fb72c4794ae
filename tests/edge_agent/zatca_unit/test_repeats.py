"""Tests that the edge unit and the cloud recognise a signed invoice that current rules would reject."""

from edge_agent.zatca_unit import signing
from tests.edge_agent.zatca_unit.harness import sqlite_only
from tests.support.samples import make_line_item, make_simplified_invoice
from tests.support.stricter_rules import reject_all_schemas

pytestmark = sqlite_only


async def test_the_edge_unit_recognises_each_revision_under_stricter_rules(edge_unit, monkeypatch):
    rejected_request = make_simplified_invoice(line_items=[make_line_item(tax_rate=14)])
    rejected = await edge_unit.post(rejected_request)
    corrected = await edge_unit.retry_invoice(rejected["id"], make_simplified_invoice())
    reject_all_schemas(monkeypatch)

    assert (rejected["status"], corrected["icv"]) == ("REJECTED", 1)
    assert (
        (await edge_unit.post(make_simplified_invoice())).json
        == (await edge_unit.post(rejected_request)).json
        == corrected.json
    )
    assert (await edge_unit.post(make_simplified_invoice(note="Other content"))).status == 422
    assert (await edge_unit.post(make_simplified_invoice("INV-2"))).status == 422


async def test_a_pruned_invoice_is_recognised_by_its_digest_or_named_in_the_error(edge_unit, monkeypatch):
    signed = await edge_unit.sign_invoice()
    await edge_unit.buffer.database.execute("DELETE FROM sales")
    monkeypatch.setattr(signing, "MAX_LINES", 0)

    assert (await edge_unit.post(make_simplified_invoice())).json == signed
    assert (await edge_unit.post(make_simplified_invoice(note="Other content"))).status == 422
    assert (await edge_unit.post(make_simplified_invoice(environment="PRODUCTION"))).status == 422
    reject_all_schemas(monkeypatch)
    assert (
        f"GET /api/v1/invoices/{signed['id']}"
        in (await edge_unit.post(make_simplified_invoice()))["detail"][-1]["msg"]
    )


async def test_the_cloud_recognises_a_repeated_upload_under_stricter_rules(edge_unit, harness, monkeypatch):
    await edge_unit.sign_invoice("INV-1")
    await edge_unit.sign_invoice("INV-2")
    first_upload, second_upload = await edge_unit.list_uploads()
    await edge_unit.send_uploads(first_upload)
    await harness.run_due_work()
    reject_all_schemas(monkeypatch)

    repeated, new = await edge_unit.send_uploads(first_upload, second_upload)
    assert (repeated["result"], new["result"]) == ("stored", "refused")
    assert repeated["invoice"]["view"]["status"] == "CLEARED"
