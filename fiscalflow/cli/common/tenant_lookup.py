"""Resolves a tenant from its ID or name."""

import unicodedata
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from domain.environment import Environment
from domain.errors import CommandError
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.sandbox.tenants import is_sandbox
from handlers.ports import KeyValueStore
from services.accounts import Tenant, list_tenants
from services.container import Services


async def find_tenant(records: KeyValueStore, id_or_name: str) -> Tenant | None:
    normalized = normalize_name(id_or_name)
    for tenant in await list_tenants(records):
        if normalized in (tenant.id, normalize_name(tenant.name)):
            return tenant
    return None


async def resolve_tenant(records: KeyValueStore, id_or_name: str) -> Tenant:
    if tenant := await find_tenant(records, id_or_name):
        return tenant
    raise CommandError(f"No tenant has the ID or name {id_or_name!r}. See `fiscalflow tenant list`.")


async def select_tenants(records: KeyValueStore, id_or_name: str | None) -> list[Tenant]:
    """Return the tenant `id_or_name`, or every tenant if it is None."""
    return await list_tenants(records) if id_or_name is None else [await resolve_tenant(records, id_or_name)]


@asynccontextmanager
async def open_tenant(
    id_or_name: str, environment: Environment | None, data: Path | None, simulator: str | None = None
) -> AsyncIterator[tuple[Services, Tenant, Environment]]:
    """Yield the services, the tenant and the environment for a command that configures them."""
    async with open_services(data, simulator) as services:
        records = services.documents.context.store.records
        tenant = await resolve_tenant(records, id_or_name)
        environment = environment or await _get_default_environment(services, tenant)
        if environment != "SANDBOX" and await is_sandbox(records):
            raise CommandError(f"This store holds a sandbox. Give {environment} another --data.")
        await services.accounts.check_master_key()
        yield services, tenant, environment


async def _get_default_environment(services: Services, tenant: Tenant) -> Environment:
    """Return SANDBOX, unless a webhook, account or key there would silently miss all the tenant's sales."""
    keys = await services.accounts.keys.list_keys()
    environments = {key.environment for key in keys if key.tenant == tenant.id and not key.revoked}
    if "PRODUCTION" in environments and "SANDBOX" not in environments:
        raise CommandError(
            f"{tenant.name} has a PRODUCTION key, and none for the default environment, SANDBOX."
            " Give --environment."
        )
    return "SANDBOX"


def normalize_name(name: str) -> str:
    """Normalize case, whitespace and Unicode form, so that visually identical names are equal."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return " ".join(visible.casefold().split())
