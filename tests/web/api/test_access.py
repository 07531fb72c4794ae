"""Access control tests that iterate over the OpenAPI document, so they cover new routes too."""

import logging
import re
from base64 import b64encode
from uuid import UUID

import pytest

from domain.edge_protocol import HEARTBEAT_PATH, UPLOAD_PATH
from domain.zatca.unit_protocol import UNIT_PATH
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT
from services.accounts import OfdAccount, WebhookConfig, WebhookEndpoint
from tests.domain.zatca.invoices import CERTIFICATE, SELLER_FIELDS
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import (
    ISSUED_AT,
    make_line_item,
    make_sale,
    make_simplified_invoice,
    make_standard_invoice,
)
from tests.support.stored_values import read_decompressed_values
from tests.web.api.test_edge_intake import INSTALLATION_ID, make_fiscal_doc, make_upload

PRIVATE_MARKER = "private-7f3a"
"""Occurs in each of the owner's documents, and in none of the requests that probe the routes."""

HEARTBEAT = {
    "installation": INSTALLATION_ID,
    "sent_at": ISSUED_AT,
    "last_sequence": 1,
    "synced_through": 1,
    "backlog": 0,
    "dead_letters": 0,
    "health": "healthy",
    "register": "ready",
}
BODIES_BY_PATH = {
    "/api/v1/invoices/batch": [make_standard_invoice("WALK")],
    "/api/v1/branding": {"footer": "walk"},
    "/api/v1/receipts": make_sale(),
    UPLOAD_PATH: {"installation": INSTALLATION_ID, "receipts": [make_upload(1)]},
    HEARTBEAT_PATH: HEARTBEAT,
    UNIT_PATH: {"seller": SELLER_FIELDS, "token": b64encode(CERTIFICATE.encode()).decode(), "secret": "walk"},
}


async def create_owner_documents(harness):
    """Create the owner's documents, and return a value for each route parameter."""
    device_key = await harness.add_device(PRIVATE_MARKER)
    invoice = await harness.post_invoice(
        make_simplified_invoice(PRIVATE_MARKER, line_items=[make_line_item(name=PRIVATE_MARKER)])
    )
    receipt = make_upload(1, make_fiscal_doc(), sale=make_sale(pos_id=PRIVATE_MARKER))
    await harness.send_request(
        "POST", UPLOAD_PATH, {"installation": INSTALLATION_ID, "receipts": [receipt]}, device_key
    )
    await harness.send_request("POST", HEARTBEAT_PATH, HEARTBEAT | {"register": PRIVATE_MARKER}, device_key)
    await harness.run_due_work()
    return {"invoice_id": invoice["id"], "ids": invoice["id"], "receipt_id": str(UUID(int=1))}


class ApiRoute:
    def __init__(self, method, path, operation, parameter_values):
        required_names = [
            parameter["name"]
            for parameter in operation.get("parameters", [])
            if parameter["in"] == "query" and parameter["required"]
        ]
        self.method, self.path = method.upper(), path
        self.url = (
            path.format(**parameter_values)
            + "?"
            + "&".join(f"{name}={parameter_values[name]}" for name in required_names)
        )
        self.is_public = operation.get("security") == []
        self.is_device_route = "edge" in operation.get("tags", ())
        self.body = None if method == "get" else BODIES_BY_PATH.get(path, make_standard_invoice("WALK"))

    async def send_request(self, harness, key):
        return await harness.send_request(self.method, self.url, self.body, key, {"Idempotency-Key": "walk"})


async def list_api_routes(harness, parameter_values):
    paths = (await harness.send_request("GET", "/openapi.json"))["paths"]
    routes = [
        ApiRoute(method, path, paths[path][method], parameter_values)
        for path in paths
        for method in paths[path]
    ]
    assert len(routes) > 20
    return routes


async def test_every_route_enforces_the_scope_of_the_key(harness):
    accounts, parameter_values = harness.services.accounts, await create_owner_documents(harness)
    routes = await list_api_routes(harness, parameter_values)
    foreign_keys = [
        await harness.add_tenant(OTHER_TENANT),
        await accounts.keys.issue_key(TENANT, "SIMULATION"),
    ]
    device_key, foreign_device_key = (
        await harness.add_device("shop-2"),
        await harness.add_device(tenant=OTHER_TENANT),
    )
    read_only_key = await accounts.keys.issue_key(TENANT, "SANDBOX", read_only=True)
    revoked_keys = [await accounts.keys.issue_key(TENANT, "SANDBOX"), await harness.add_device("shop-3")]
    for key in revoked_keys:
        await accounts.keys.revoke_key(await accounts.keys.authenticate(key))
    read_routes = [
        route for route in routes if route.method == "GET" and not (route.is_public or route.is_device_route)
    ]
    initial_responses = [await route.send_request(harness, harness.api_key) for route in read_routes]
    assert {response.status for response in initial_responses} == {200}
    assert sum(PRIVATE_MARKER.encode() in response.body for response in initial_responses) >= 7

    # Foreign keys may store their own documents, so routes with an owner's ID in the path run first.
    for route in sorted(routes, key=lambda route: "{" not in route.path):

        async def fetch_status(key, route=route):
            response = await route.send_request(harness, key)
            assert PRIVATE_MARKER.encode() not in response.body, route.url
            return response.status

        if route.is_public:
            assert (route.method, route.path.startswith("/api/"), await fetch_status("")) == (
                "GET",
                False,
                200,
            )
            continue
        assert [await fetch_status(key) for key in ("", "ff_sandbox_guess", *revoked_keys)] == [401] * 4, (
            route.url
        )
        if route.is_device_route:
            assert [
                await fetch_status(key) for key in (harness.api_key, read_only_key, foreign_device_key)
            ] == [403, 403, 200], route.url
            continue
        assert await fetch_status(device_key) == 403, route.url
        assert (await route.send_request(harness, read_only_key)).status == (
            200 if route in read_routes else 403
        ), route.url
        assert [await fetch_status(key) for key in foreign_keys] == [404 if "{" in route.path else 200] * 2, (
            route.url
        )

    assert [(await route.send_request(harness, harness.api_key)).body for route in read_routes] == [
        response.body for response in initial_responses
    ]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_no_secret_reaches_the_database_the_events_the_log_or_a_response(harness, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    accounts, webhook_secret = harness.services.accounts, b64encode(b"w" * 32).decode()
    await harness.add_atol_account()
    await accounts.save_account(TENANT, "SANDBOX", OfdAccount("sandbox-ofd-key"))
    # Loopback is not an allowed destination, so delivery fails, and is logged, without connecting.
    endpoint = WebhookEndpoint("e1", f"{harness.simulator_url}/hook", f"whsec_{webhook_secret}")
    await accounts.save_account(TENANT, "SANDBOX", WebhookConfig((endpoint,)))
    credentials = (await accounts.list_units(TENANT, "SANDBOX"))[0].credentials
    basic_credentials = b64encode(f"{credentials.token}:{credentials.secret}".encode()).decode()
    parameter_values, device_key = await create_owner_documents(harness), await harness.add_device()

    harness.zatca.inject("status", status=401, body={"message": f"Basic {basic_credentials} is refused"})
    harness.authorities.atol.inject("drop", on="token")
    responses = [
        await harness.post_invoice(make_standard_invoice("REFUSED")),
        await harness.post_invoice(make_standard_invoice(harness.api_key[:5], discont=harness.api_key)),
    ]
    harness.store.intake.inject_fault("add_row", error=RuntimeError)
    responses.append(await harness.post_invoice(make_standard_invoice("CRASH")))
    routes = await list_api_routes(harness, parameter_values)
    for _ in range(2):
        responses += [
            await route.send_request(harness, device_key if route.is_device_route else harness.api_key)
            for route in routes
        ]
        await harness.run_due_work(minutes=1)

    assert [response.status for response in responses[:3]] == [200, 422, 500]
    assert harness.authorities.atol.ledger()
    database = read_decompressed_values(tmp_path / "test.db")
    database += b"".join(path.read_bytes() for path in tmp_path.glob("test.db*"))
    assert (PRIVATE_MARKER.encode() in database, "HTTP 401" in caplog.text) == (True, True)
    all_output = b"".join(
        [
            database,
            caplog.text.encode(),
            repr(harness.fake_publisher.published).encode(),
            *(response.body for response in responses),
        ]
    )
    secrets = [
        harness.api_key,
        device_key,
        credentials.secret,
        basic_credentials[-40:],
        ATOL_ACCOUNT.password,
        "sandbox-ofd-key",
        webhook_secret,
    ]
    secrets += [*re.findall("^[^-]{40,64}$", credentials.private_key, re.M)[:2], "PRIVATE KEY"]
    assert [secret for secret in secrets if secret.encode() in all_output] == []
