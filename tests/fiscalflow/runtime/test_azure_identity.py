"""Tests a deployment's authentication, TLS with managed identity tokens, on loopback."""

import asyncio
import logging
import os
import re
import ssl
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from unittest import mock
from uuid import uuid4

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from azure.core.credentials import AzureNamedKeyCredential
from azure.data import tables
from azure.storage import blob
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from yarl import URL

from domain.errors import ServiceUnavailableError
from fiscalflow.runtime.azure import open_azure_services
from fiscalflow.sandbox.demo.azure import PROJECT_DIRECTORY
from fiscalflow.telemetry.insights import export_telemetry
from handlers.ports import Notification
from services.queries.store_metrics import StoreMetricsCollector
from simulators.eventgrid import Topic
from tests.support.azure_proxy import filter_forwarded_headers
from tests.support.stored import NOW, make_commit, make_intake_row

NO_KEYS = dict.fromkeys(("storage_account", "storage_key", "cosmos_key", "topic_key"))


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    """Return a server TLS context whose certificate aiohttp trusts."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    now, file = datetime.now(UTC), tmp_path / "loopback.pem"
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    private_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    file.write_bytes(certificate.public_bytes(Encoding.PEM) + private_pem)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ssl.create_default_context(cafile=file))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(file)
    return context


@pytest.fixture
async def identity_endpoint():
    """Yield a fake managed identity endpoint. Each token's value is the requested resource."""

    async def issue_token(request):
        endpoint.token_requests.append((request.headers["X-IDENTITY-HEADER"], request.query["client_id"]))
        if endpoint.rejects_requests:
            return web.json_response({"message": "No such identity"}, status=400)
        resource = request.query["resource"]
        return web.json_response(
            {"access_token": resource, "expires_on": int(time.time()) + 3600, "resource": resource}
        )

    async with RawTestServer(issue_token, host="127.0.0.1") as endpoint:
        endpoint.token_requests, endpoint.rejects_requests = [], False
        variables = {"IDENTITY_ENDPOINT": str(endpoint.make_url("/token")), "IDENTITY_HEADER": "header"}
        with mock.patch.dict(os.environ, variables | {"AZURE_CLIENT_ID": "the-app"}, clear=True):
            yield endpoint


@pytest.fixture
async def keyless_deployment(azure_settings, identity_endpoint, tls_context):
    """Yield keyless settings and the Authorization headers received. A proxy adds each emulator's key."""
    account, key = azure_settings.storage_account, azure_settings.storage_key.get_secret_value()
    sas_arguments = ("sco", "rwdlacu", datetime.now(UTC) + timedelta(hours=1))
    signatures = {
        "tables": tables.generate_account_sas(AzureNamedKeyCredential(account, key), *sas_arguments),
        "blobs": blob.generate_account_sas(account, key, *sas_arguments),
    }
    authorizations = set()

    async def start_tls_proxy(service, target):
        async def forward_request(request):
            authorizations.add((service, request.headers["Authorization"]))
            headers = [
                header for header in filter_forwarded_headers(request.headers) if header[0] != "Authorization"
            ]
            query = "&".join(filter(None, (request.url.raw_query_string, signatures.get(service))))
            async with session.request(
                request.method,
                URL(f"{target.origin()}{request.url.raw_path}?{query}", encoded=True),
                headers=[*headers, ("aeg-sas-key", "topic key")],
                data=await request.read() or None,
            ) as response:
                body = await response.read()
                return web.Response(
                    status=response.status, body=body, headers=filter_forwarded_headers(response.headers)
                )

        server = RawTestServer(forward_request, host="127.0.0.1")
        await server.start_server(ssl=tls_context)
        stack.push_async_callback(server.close)
        return str(target.with_scheme("https").with_port(server.port))

    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(auto_decompress=False))
        topic_url = await stack.enter_async_context(Topic("topic key").serve_endpoint())
        direct_settings = azure_settings.model_copy(update={"topic_url": topic_url})
        urls = {
            f"{service}_url": await start_tls_proxy(service, URL(getattr(direct_settings, f"{service}_url")))
            for service in ("tables", "blobs", "cosmos", "topic")
        }
        yield direct_settings.model_copy(update=urls | NO_KEYS), authorizations


async def test_each_service_receives_its_own_token_which_is_fetched_once(
    keyless_deployment, identity_endpoint
):
    settings, authorizations = keyless_deployment
    async with open_azure_services(settings) as services:
        context = services.documents.context
        for id in "ab":
            added = await context.store.intake.add_row(make_intake_row(id, command=id.encode() * 100_000))
            assert await context.store.intake.get_row("shop", id) == added
            await context.store.streams.append_commit(id, 1, make_commit())
            assert await context.store.streams.load_commits(id) == [make_commit()]
            await context.publisher.publish_notification(
                Notification(id, "workflow.request.discovered.v1", NOW, "shop", id, 1)
            )

    assert authorizations == {
        ("tables", "Bearer https://storage.azure.com"),
        ("blobs", "Bearer https://storage.azure.com"),
        ("cosmos", "type=aad&ver=1.0&sig=https://127.0.0.1"),
        ("topic", "Bearer https://eventgrid.azure.net"),
    }
    assert set(identity_endpoint.token_requests) == {("header", "the-app")}
    assert len(identity_endpoint.token_requests) <= len(authorizations)


async def test_an_identity_that_gets_no_token_is_named_as_the_cause(keyless_deployment, identity_endpoint):
    identity_endpoint.rejects_requests = True
    with pytest.raises(ServiceUnavailableError, match="no Azure login"):
        async with open_azure_services(keyless_deployment[0]):
            pass


async def test_telemetry_authenticates_with_the_setting_from_the_template(
    identity_endpoint, tls_context, tmp_path
):
    template = (PROJECT_DIRECTORY / "infra/modules/app.bicep").read_text()
    name, value = re.search(r"(APPLICATIONINSIGHTS_AUTHENTICATION_STRING): '(.*)'", template).groups()
    os.environ[name] = value.replace("${identity.properties.clientId}", "from-the-template")
    os.environ["REQUESTS_CA_BUNDLE"] = str(tmp_path / "loopback.pem")
    authorizations = set()

    async def handle_track(request):
        authorizations.add(request.headers.get("Authorization"))
        return web.json_response({"itemsReceived": 1, "itemsAccepted": 1, "errors": []})

    def log_error(target):
        with export_telemetry(
            f"InstrumentationKey={uuid4()};IngestionEndpoint={target}", StoreMetricsCollector()
        ):
            logging.getLogger("handlers").error("Broken")

    server = RawTestServer(handle_track, host="127.0.0.1")
    await server.start_server(ssl=tls_context)
    await asyncio.to_thread(log_error, f"https://127.0.0.1:{server.port}")
    await server.close()

    assert authorizations == {"Bearer https://monitor.azure.com/"}
    assert set(identity_endpoint.token_requests) == {("header", "from-the-template")}
