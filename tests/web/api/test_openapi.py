"""Checks the OpenAPI document and the manual against real requests and responses."""

import json
from contextlib import asynccontextmanager

import jsonschema_rs
import pytest

from tests.docs.support import extract_code
from tests.services import scenario
from tests.support.paths import PROJECT_ROOT
from tests.support.samples import make_sale, make_simplified_invoice, make_standard_invoice
from tests.web.api.test_edge_intake import make_fiscal_doc, make_upload

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def read_json_blocks(page):
    return [json.loads(code) for code in extract_code(page, "json")]


def read_example(name):
    return json.loads((PROJECT_ROOT / "examples" / name).read_bytes())


@asynccontextmanager
async def check_against_openapi(harness, prefix):
    """Yield a function that calls a route and validates it. Every route under `prefix` must be called."""
    document = (await harness.send_request("GET", "/openapi.json", key="")).json
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False  # An undocumented field must fail too.
    called_routes = set()

    def validate_against_schema(value, description):
        schema = description["content"]["application/json"]["schema"] | {"components": document["components"]}
        jsonschema_rs.validate(schema, value, validate_formats=True)

    async def call_route(status, method, route, body=None, id="", query="", **options):
        operation = document["paths"][prefix + route][method]
        response = await harness.send_request(
            method, prefix + route.format(invoice_id=id, receipt_id=id) + query, body, **options
        )
        assert response.status == status, response.body
        response_description = (
            operation["responses"].get(str(status)) or operation["responses"][f"{status // 100}XX"]
        )
        media_type = response.headers["Content-Type"]
        assert media_type in response_description["content"]
        if media_type == "application/json":
            validate_against_schema(response.json, response_description)
        if body and status != 422:
            validate_against_schema(body, operation["requestBody"])
        called_routes.add((method, prefix + route))
        return response

    yield call_route
    routes = {(method, path) for path, methods in document["paths"].items() for method in methods}
    assert called_routes == {route for route in routes if route[1].startswith(prefix)}


async def test_every_invoice_route_conforms_to_openapi(harness):
    async with check_against_openapi(harness, "/api/v1/invoices") as call_route:
        for path in sorted((PROJECT_ROOT / "examples").glob("*.json")):
            if path.name != "seller.json":
                await call_route(200, "post", "/validate", read_example(path.name))
                await call_route(200, "post", "", read_example(path.name))
        usd_invoice = await call_route(
            200, "post", "", make_standard_invoice("USD", currency="USD", exchange_rate="3.75")
        )
        assert (usd_invoice["exchange_rate"], usd_invoice["tax_in_sar"]) == ("3.75", "393.75")
        await call_route(
            202, "post", "", make_simplified_invoice("SOON"), headers={"Prefer": "respond-async"}
        )
        await call_route(401, "post", "", make_standard_invoice(), key="")
        await call_route(409, "post", "", make_standard_invoice("USD"))
        await call_route(422, "post", "", make_standard_invoice(discont=1))

        id = (await call_route(200, "post", "", make_standard_invoice(total_amount=1)))["id"]
        await call_route(409, "get", "/{invoice_id}/xml", id=id)
        harness.zatca.inject("status", status=504)
        await call_route(200, "post", "/{invoice_id}/retry", make_standard_invoice(), id)
        harness.zatca.inject("reject", code="certificate-expired")
        await call_route(200, "post", "/{invoice_id}/retry", id=id)
        await call_route(
            200, "post", "/{invoice_id}/decision", {"booked": False, "by": "me", "reason": "checked"}, id
        )
        await call_route(400, "post", "/{invoice_id}/retry", id=id)
        for path_suffix in ("", "/xml", "/pdf", "/logs", "/events", "/qr.png", "/qr.svg"):
            await call_route(200, "get", "/{invoice_id}" + path_suffix, id=id)
            await call_route(404, "get", "/{invoice_id}" + path_suffix, id="INV-1")

        await call_route(
            200,
            "post",
            "/batch",
            [make_standard_invoice("NEW"), make_standard_invoice(), make_standard_invoice("USD")],
        )
        await call_route(200, "get", "/batch", query=f"?ids={id},unknown")
        await call_route(200, "get", "", query="?limit=100")
        await call_route(422, "get", "", query="?status=done")


async def test_every_receipt_route_conforms_to_openapi(harness):
    await harness.add_atol_account()
    await scenario.upload_receipts(harness, make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work()
    async with check_against_openapi(harness, "/api/v1/receipts") as call_route:
        await call_route(422, "post", "", make_sale())
        await call_route(
            202, "post", "", make_sale(), headers={"Idempotency-Key": "soon", "Prefer": "respond-async"}
        )
        harness.authorities.atol.inject("error", code=32)
        id = (await call_route(200, "post", "", make_sale(), headers={"Idempotency-Key": "now"}))[
            "receipt_id"
        ]
        assert (await call_route(200, "post", "/{receipt_id}/retry", id=id))["fiscal_doc"]
        await call_route(
            409, "post", "/{receipt_id}/decision", {"booked": True, "by": "me", "reason": "seen"}, id
        )
        for path_suffix in ("", "/events"):
            await call_route(200, "get", "/{receipt_id}" + path_suffix, id=id)
        assert {receipt["signer"] for receipt in (await call_route(200, "get", ""))["receipts"]} == {
            "cloud",
            "register",
        }


async def test_the_manuals_request_clears_with_its_charge_and_prepayment(harness):
    (request,), (prepayments,) = map(read_json_blocks, ("explanation/amounts.md", "how-to/credit-notes.md"))
    invoice = await harness.post_invoice(request | prepayments)

    assert invoice["status"] == "CLEARED"
    assert (invoice["total_amount"], invoice["payable_amount"]) == ("803.75", "688.75")
