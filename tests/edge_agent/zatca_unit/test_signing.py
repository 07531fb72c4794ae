"""Tests the edge unit offline, without any upload to the cloud."""

import asyncio
import json
import sqlite3
from datetime import timedelta

import pytest
import zxingcpp
from PIL import Image

from domain.zatca.signing import FIRST_PIH
from domain.zatca.verification import extract_chain_position, extract_qr
from projections.kinds.invoice_view import InvoiceView
from tests.domain.zatca.invoices import load_checker
from tests.edge_agent.zatca_unit.harness import list_codes, sqlite_only
from tests.support.samples import make_line_item, make_simplified_invoice, make_standard_invoice
from web.common.response_models import derive_model

pytestmark = sqlite_only


async def test_an_invoice_gets_its_qr_immediately_in_the_clouds_response_schema(edge_unit, harness, tmp_path):
    response = await edge_unit.post(make_simplified_invoice())
    xml, cloud_view = (
        (await edge_unit.get(response["id"], "/xml")).body,
        (await harness.post_invoice(make_simplified_invoice())).json,
    )

    assert (response.status, response["status"], response["icv"], edge_unit.transport.call_count) == (
        202,
        "PROCESSING",
        1,
        0,
    )
    assert (response["qr"], response["hash"]) == (extract_qr(xml), extract_chain_position(xml).hash)
    assert (
        response.json.keys() == cloud_view.keys() | {"till"} <= derive_model(InvoiceView).model_fields.keys()
    )
    assert derive_model(InvoiceView).model_validate(response.json).till
    assert all(
        response[name] == cloud_view[name] for name in ("total_amount", "tax_breakdown", "invoice_date")
    )
    assert (await edge_unit.pos.get(response.headers["Location"])).json == response.json
    assert load_checker().check(xml) == ([], [])
    (tmp_path / "qr.png").write_bytes((await edge_unit.get(response["id"], "/qr.png")).body)
    assert zxingcpp.read_barcode(Image.open(tmp_path / "qr.png")).text == response["qr"]
    assert "InvoiceRequest" in (await edge_unit.pos.get("/openapi.json"))["components"]["schemas"]


async def test_concurrent_requests_append_one_chain_entry_each_and_repeats_append_none(edge_unit):
    responses = await asyncio.gather(*(edge_unit.sign_invoice(f"INV-{index % 10}") for index in range(30)))
    await edge_unit.stop()
    await edge_unit.start()
    conflicting = await edge_unit.post(
        make_simplified_invoice("INV-3", line_items=[make_line_item(quantity=3)])
    )
    responses += [await edge_unit.sign_invoice("INV-3"), await edge_unit.sign_invoice("INV-10")]

    entries = sorted({(invoice["icv"], invoice["id"], invoice["hash"]) for invoice in responses})
    positions = [extract_chain_position((await edge_unit.get(id, "/xml")).body) for _, id, _ in entries]
    assert [icv for icv, _, _ in entries] == list(range(1, 12))
    assert [position.previous_hash for position in positions] == [FIRST_PIH] + [
        hash for _, _, hash in entries[:-1]
    ]
    assert (conflicting.status, "other content" in conflicting["detail"]) == (409, True)


async def test_an_unsupported_invoice_is_refused_with_advice_and_uses_no_icv(edge_unit):
    for request, field, advice in [
        (make_standard_invoice(), "subtype", "Send it to the cloud"),
        (make_simplified_invoice(mode="PHASE_1"), "mode", "Send it to the cloud"),
        (make_simplified_invoice(line_items=[make_line_item()] * 1001), "line_items", "at most 1,000 lines"),
        (make_simplified_invoice(unit="main"), "unit", "till-1"),
        (make_simplified_invoice(environment="PRODUCTION"), "environment", "SANDBOX"),
        (make_simplified_invoice(discont=5), "discont", "Unknown field"),
    ]:
        response = await edge_unit.post(request)
        (field_error,) = response["detail"]
        assert (response.status, field_error["loc"], advice in field_error["msg"]) == (
            422,
            ["body", field],
            True,
        )
    assert (await edge_unit.pos.post_sale()).status == 409
    assert (await edge_unit.get("nothing")).status == 404
    assert (await edge_unit.sign_invoice())["icv"] == 1


async def test_an_invoice_that_breaks_a_rule_is_rejected_without_an_icv_and_can_be_corrected(edge_unit):
    rejected = await edge_unit.post(make_simplified_invoice(line_items=[make_line_item(tax_rate=14)]))
    id = rejected["id"]
    assert (rejected.status, rejected["status"], rejected["icv"]) == (200, "REJECTED", None)
    assert rejected["errors"][0]["field"] == "line_items.0.tax_rate"
    assert [(await edge_unit.get(id, path_suffix)).status for path_suffix in ("/xml", "/qr.svg")] == [
        409,
        409,
    ]
    assert await edge_unit.list_uploads() == []
    assert (await edge_unit.retry_invoice(id))["status"] == "REJECTED"
    assert (await edge_unit.retry_invoice(id, make_simplified_invoice("INV-2"))).status == 422

    concurrent_responses = await asyncio.gather(
        *(edge_unit.retry_invoice(id, make_simplified_invoice()) for _ in range(3))
    )
    assert sorted(response.status for response in concurrent_responses) == [202, 400, 400]
    assert (await edge_unit.sign_invoice())["icv"] == len(await edge_unit.list_uploads()) == 1


async def test_a_commit_that_fails_gives_no_qr_and_leaves_no_gap(edge_unit):
    database = edge_unit.buffer.database
    original_offload = database._offload

    async def raise_disk_full(commit):
        raise sqlite3.OperationalError("database or disk is full")

    database._offload = raise_disk_full
    assert (await edge_unit.post(make_simplified_invoice())).status == 503
    assert (await edge_unit.pos.get("/v1/health"))["status"] == "unhealthy"
    database._offload = original_offload
    assert (await edge_unit.sign_invoice("INV-2"))["icv"] == len(await edge_unit.list_uploads()) == 1
    assert (await edge_unit.pos.get("/v1/health"))["status"] == "healthy"


async def test_health_and_metrics_warn_long_before_the_24_hours_end(edge_unit, harness):
    await edge_unit.sign_invoice("INV-1")
    await edge_unit.sign_invoice("INV-2", invoice_date=(harness.clock() - timedelta(hours=2)).isoformat())
    assert await edge_unit.get_alerts() == {}

    harness.clock.advance(hours=4, minutes=1)
    assert "INV-2" in (warning := (await edge_unit.get_alerts())["reporting_limit"])
    assert "18.0 of 24 hours left" in warning
    assert await edge_unit.get_metric("zatca_unreported_invoices") == 2
    assert await edge_unit.get_metric("zatca_reporting_seconds_left") == pytest.approx(18 * 3600 - 60, abs=30)
    harness.clock.advance(hours=18)
    assert "reporting_overdue" in await edge_unit.get_alerts()


async def test_a_certificate_warns_before_it_expires_and_signs_nothing_after(edge_unit, harness):
    harness.clock.advance(
        seconds=(edge_unit.signing_service.unit.expires_at - harness.clock()).total_seconds(), days=-59
    )
    signed = await edge_unit.sign_invoice(invoice_date=harness.clock().isoformat())
    assert list_codes(signed["warnings"]) == ["CERTIFICATE_EXPIRING"]
    assert "edge onboard" in (await edge_unit.get_alerts())["certificate_expiring"]
    assert await edge_unit.get_metric("zatca_certificate_days_left") == pytest.approx(59, abs=0.01)

    harness.clock.advance(days=60)
    late = await edge_unit.post(make_simplified_invoice("INV-2", invoice_date=harness.clock().isoformat()))
    health = await edge_unit.pos.get("/v1/health")
    assert (list_codes(late["errors"]), late["icv"]) == (["CERTIFICATE_EXPIRED"], None)
    assert (health.status, "certificate_expired" in json.dumps(health.json)) == (503, True)
