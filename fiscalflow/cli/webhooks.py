"""`fiscalflow webhook`."""

__lazy_modules__ = [
    "base64",
    "fiscalflow.cli.common.tenant_lookup",
    "pydantic",
    "secrets",
    "services.accounts",
]

import secrets
from base64 import b64encode
from typing import Annotated

import typer
from pydantic import HttpUrl, ValidationError

from domain.environment import Environment
from domain.errors import CommandError
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, EnvironmentOption, JsonOption, TenantArgument
from fiscalflow.cli.common.tenant_lookup import open_tenant
from fiscalflow.cli.common.terminal import print_json, print_line, print_rows, print_stderr
from services.accounts import AccountRepository, WebhookConfig, WebhookEndpoint

MAX_ENDPOINTS = 20
_MAX_REMOVED_IDS = 100

app = AsyncTyper("webhook", help="Endpoints that receive a tenant's document events.")


@app.async_command("add")
async def add_endpoint(
    tenant_name: TenantArgument,
    url: Annotated[
        str,
        typer.Argument(metavar="URL", help="A public HTTPS address, or one in the setting webhook_networks."),
    ],
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add an endpoint, and print its signing secret. It cannot be shown again."""
    try:
        url = str(HttpUrl(url))
    except ValidationError:
        raise CommandError("Give the endpoint's full URL, such as https://erp.example.com/hook.") from None
    endpoint = WebhookEndpoint(
        secrets.token_hex(6), url, f"whsec_{b64encode(secrets.token_bytes(32)).decode()}"
    )

    def append_endpoint(stored: WebhookConfig | None) -> WebhookConfig:
        other_endpoints = _exclude_endpoint(stored, endpoint.id)
        if len(other_endpoints) >= MAX_ENDPOINTS:
            raise CommandError(f"A tenant has at most {MAX_ENDPOINTS} endpoints. Remove one first.")
        return WebhookConfig((*other_endpoints, endpoint), (stored or WebhookConfig()).removed_ids)

    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        await services.accounts.update_account(WebhookConfig, tenant.id, environment, append_endpoint)
    if url.startswith("http:"):
        print_stderr("Plain HTTP is sent only to the networks in the server's webhook_networks setting.")
    if as_json:
        print_json(_build_row(endpoint) | {"secret": endpoint.secret})
    else:
        print_stderr(f"Added the {environment} endpoint {endpoint.id}. Its secret cannot be shown again:")
        print_line(endpoint.secret)


@app.async_command("list")
async def list_endpoints(
    tenant_name: TenantArgument,
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each endpoint's ID and host."""
    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        endpoints = await _get_endpoints(services.accounts, tenant.id, environment)
    rows = [_build_row(endpoint) for endpoint in endpoints]
    print_rows(rows, as_json=as_json, empty_message=f"There is no endpoint in {environment}.")


@app.async_command("remove")
async def remove_endpoint(
    tenant_name: TenantArgument,
    id: Annotated[str, typer.Argument(metavar="ID", help="The endpoint's ID, as `webhook list` shows it.")],
    environment: EnvironmentOption = None,
    data: DataOption = None,
) -> None:
    """Remove an endpoint. Its pending deliveries are abandoned."""

    def record_removal(stored: WebhookConfig | None) -> WebhookConfig:
        removed_ids = (*(stored or WebhookConfig()).removed_ids, id)[-_MAX_REMOVED_IDS:]
        return WebhookConfig(_exclude_endpoint(stored, id), removed_ids)

    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        endpoints = await _get_endpoints(services.accounts, tenant.id, environment)
        if all(endpoint.id != id for endpoint in endpoints):
            raise CommandError(f"No endpoint in {environment} has that ID. See `fiscalflow webhook list`.")
        await services.accounts.update_account(WebhookConfig, tenant.id, environment, record_removal)
    print_line(f"The endpoint {id} is removed.")


async def _get_endpoints(
    accounts: AccountRepository, tenant: str, environment: Environment
) -> tuple[WebhookEndpoint, ...]:
    return (await accounts.get_account(WebhookConfig, tenant, environment) or WebhookConfig()).endpoints


def _exclude_endpoint(webhooks: WebhookConfig | None, id: str) -> tuple[WebhookEndpoint, ...]:
    return tuple(endpoint for endpoint in (webhooks or WebhookConfig()).endpoints if endpoint.id != id)


def _build_row(endpoint: WebhookEndpoint) -> dict[str, object]:
    # The rest of the URL may contain a token.
    return {"id": endpoint.id, "host": HttpUrl(endpoint.url).host}
