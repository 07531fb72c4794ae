"""Distinct Idempotency-Keys are distinct sales, and a repeat is recognised even if validation changed."""

import asyncio
import json
from uuid import UUID

import pytest
from msgspec.structs import replace

from domain.russia import ShopSettings, TaxSystem
from domain.workflow.document import derive_document_id
from services.receipts import build_online_receipt, derive_receipt_document_id
from tests.support.harness import TENANT
from tests.support.samples import make_line_item, make_sale, make_simplified_invoice, make_standard_invoice
from tests.support.stricter_rules import reject_all_schemas
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

CANONICAL_KEY = "0a1b2c3d-0000-4000-8000-00000000002a"
HEX_KEY = UUID(CANONICAL_KEY).hex
COLLIDING_KEYS = {
    "hyphens": ["1-1202701060000000000000000000042", "11-202701060000000000000000000042"],
    "uuid_spellings": [
        CANONICAL_KEY.upper(),
        CANONICAL_KEY,
        HEX_KEY,
        f"{{{CANONICAL_KEY}}}",
        f"urn:uuid:{CANONICAL_KEY}",
    ],
    "integer_spellings": ["0" + "1" * 31, "+" + "1" * 31, "1_" + "1" * 30, "{ " + "1" * 31 + "}"],
    "receipt_id_as_key": ["order-1", derive_document_id("idempotency key", "order-1")],
}


@pytest.fixture(autouse=True)
async def atol_account(harness):
    await harness.add_atol_account(defaults=ShopSettings(tax_system=TaxSystem.GENERAL))


async def post_sale(harness, key, body=None):
    headers = {"Idempotency-Key": key, "Prefer": "respond-async"}
    return await harness.send_request("POST", "/api/v1/receipts", body or make_sale(), headers=headers)


async def post_sales(harness, keys):
    responses = await asyncio.gather(*(post_sale(harness, key) for key in keys))
    return [response["receipt_id"] for response in responses]


async def finish_receipts(harness):
    for _ in range(3):
        await harness.run_due_work(minutes=2)


async def store_format_1_receipt(harness, key, receipt_id):
    """Store a receipt as the released version did: under `receipt_id`, with no record of `key`."""
    api_key = await harness.services.accounts.keys.authenticate(harness.api_key)
    _, request, _ = build_online_receipt(
        api_key, key, json.dumps(make_sale()), ShopSettings(), harness.clock()
    )
    metadata = {
        name: request.content.metadata[name] for name in ("signer", "device", "pos_id", "type", "total")
    }
    request = replace(request, content=replace(request.content, number=receipt_id, metadata=metadata))
    await harness.services.documents.enqueue_document(
        derive_receipt_document_id(api_key, receipt_id), request
    )


@pytest.mark.parametrize("keys", COLLIDING_KEYS.values(), ids=COLLIDING_KEYS)
async def test_distinct_keys_with_equal_sales_get_distinct_receipts(harness, keys, monkeypatch):
    receipt_ids = await post_sales(harness, keys)
    await finish_receipts(harness)

    assert len(set(receipt_ids)) == len(harness.authorities.atol.ledger()) == len(keys)
    assert await post_sales(harness, keys) == receipt_ids
    for key, receipt_id in zip(keys, receipt_ids, strict=True):
        assert (await post_sale(harness, key, make_sale(pos_id="OTHER"))).status == 409
        assert (await harness.send_request("GET", f"/api/v1/receipts/{receipt_id}"))["status"] == "CLEARED"
    reject_all_schemas(monkeypatch)
    assert await post_sales(harness, keys) == receipt_ids


async def test_colliding_keys_with_different_sales_do_not_conflict(harness):
    first_key, second_key = COLLIDING_KEYS["hyphens"]
    first, second = (
        await post_sale(harness, first_key),
        await post_sale(harness, second_key, make_sale(pos_id="WEB")),
    )

    assert (first["pos_id"], second.status, second["pos_id"]) == ("POS-001", 202, "WEB")


@pytest.mark.parametrize(
    ("key", "receipt_id"),
    [
        ("1-1202701060000000000000000000042", "11202701-0600-0000-0000-000000000042"),
        (CANONICAL_KEY.upper(), CANONICAL_KEY),
        ("order-1", derive_document_id("idempotency key", "order-1")),
    ],
)
async def test_a_key_used_before_the_upgrade_finds_its_receipt(harness, key, receipt_id):
    await store_format_1_receipt(harness, key, receipt_id)

    assert (await post_sale(harness, key))["receipt_id"] == receipt_id
    assert (await post_sale(harness, key, make_sale(pos_id="OTHER"))).status == 409
    await finish_receipts(harness)
    assert len(harness.authorities.atol.ledger()) == 1


async def test_a_first_request_does_not_read_the_intake_table(harness):
    harness.store.intake.inject_fault("get_row")

    assert (await post_sale(harness, HEX_KEY)).status == 202
    assert harness.store.intake.pending_fault_count == 1


async def test_a_cleared_sale_is_recognised_after_its_default_is_removed(harness):
    without_tax_system = make_sale(tax_system=None)
    first = await post_sale(harness, "order-1", without_tax_system)
    await finish_receipts(harness)
    await harness.add_atol_account(defaults=ShopSettings())

    for body in (without_tax_system, make_sale(tax_system="osn")):
        repeat = await post_sale(harness, "order-1", body)
        assert (repeat.status, repeat["status"], repeat["id"]) == (200, "CLEARED", first["id"])
    assert (await post_sale(harness, "order-1", make_sale(tax_system="patent"))).status == 409
    assert (await post_sale(harness, "order-1", without_tax_system | {"pos_id": "OTHER"})).status == 422
    assert (await post_sale(harness, "order-2", without_tax_system)).status == 422
    assert len(harness.authorities.atol.ledger()) == 1


async def test_a_repeated_upload_delivers_its_signature_under_stricter_rules(harness, monkeypatch):
    shop, other_shop = (
        ShopClient(harness, await harness.add_device()),
        ShopClient(harness, await harness.add_device("shop-2")),
    )
    await shop.send_uploads(make_upload(1), make_upload(2, signer="cloud"))
    await finish_receipts(harness)
    reject_all_schemas(monkeypatch)

    results = await shop.send_uploads(
        make_upload(1, make_fiscal_doc(), ofd_acknowledged=True),
        make_upload(2, signer="cloud"),
        make_upload(1, sale=make_sale(pos_id="OTHER")),
        make_upload(1, signer="cloud"),
        make_upload(3),
    )
    await harness.run_due_work()

    assert [result["result"] for result in results] == ["stored"] * 2 + ["refused"] * 3
    assert results[1]["fiscal_doc"]["fiscal_sign"] == harness.authorities.atol.ledger()[0]["fiscal_sign"]
    assert (await shop.get_receipt(1))["status"] == "CLEARED"
    assert await other_shop.send_and_get_outcomes(make_upload(1)) == ["refused"]


async def assert_invoice_is_recognised(harness, request, id):
    single_response = await harness.post_invoice(request)
    dry_run = await harness.send_request("POST", "/api/v1/invoices/validate", request)
    (batch_result,) = (await harness.send_request("POST", "/api/v1/invoices/batch", [request]))["results"]

    assert (single_response.status, dry_run.status, batch_result["outcome"]) == (200, 200, "known")
    assert (single_response["id"], single_response["status"], dry_run["exists"], batch_result["id"]) == (
        id,
        "CLEARED",
        True,
        id,
    )


@pytest.mark.parametrize("changes", [{}, {"invoice_type": 386}, {"invoice_type": ""}])
async def test_a_repeated_invoice_is_recognised_under_stricter_rules(harness, monkeypatch, changes):
    request = make_standard_invoice(" INV-1\u200f", **changes)
    first = await harness.post_invoice(request)
    reject_all_schemas(monkeypatch)

    await assert_invoice_is_recognised(harness, dict(reversed(request.items())), first["id"])
    assert (await harness.post_invoice(request | {"line_items": [make_line_item(quantity=3)]})).status == 422
    assert (await harness.post_invoice(make_standard_invoice("INV-2"))).status == 422
    assert harness.count_bookings() == {"INV-1": 1}


async def test_a_repeated_invoice_is_recognised_after_its_unit_is_retired_and_its_deadline_passes(harness):
    request, accounts = make_simplified_invoice(), harness.services.accounts
    first = await harness.post_invoice(request)
    for unit in await accounts.list_units(TENANT, "SANDBOX"):
        await accounts.save_unit(replace(unit, retired=True))
    harness.clock.advance(days=4000)

    await assert_invoice_is_recognised(harness, request, first["id"])
    assert (await harness.post_invoice(request | {"environment": "PRODUCTION"})).status == 422
