"""`fiscalflow tenant`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.cli.common.tenant_lookup",
    "fiscalflow.sandbox.tenants",
    "hashlib",
    "services.accounts",
    "services.printing.branding",
    "services.printing.logo",
]

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from domain.environment import Environment
from domain.errors import CommandError
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, JsonOption, TenantArgument
from fiscalflow.cli.common.store_factory import open_services, open_store
from fiscalflow.cli.common.tenant_lookup import find_tenant, normalize_name, resolve_tenant
from fiscalflow.cli.common.terminal import print_json, print_line, print_rows, print_stderr
from fiscalflow.cli.common.validation import validate_name
from fiscalflow.sandbox.tenants import is_sandbox
from services.accounts import Tenant, list_tenants
from services.printing.branding import load_branding, update_branding, validate_footer
from services.printing.logo import MAX_LOGO_BYTES, normalize_logo

MAX_NAME_LENGTH = 200

app = AsyncTyper("tenant", help="The companies that this installation serves.")


@app.async_command("create")
async def create_tenant(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The company's name.")],
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a tenant, and print its ID."""
    name = validate_name("A tenant's name", name, MAX_NAME_LENGTH)
    async with open_services(data, create=True) as services:
        records = services.documents.context.store.records
        if await is_sandbox(records):
            raise CommandError("This store holds a sandbox. Give real tenants another --data.")
        if existing := await find_tenant(records, name):
            raise CommandError(f"The tenant {existing.name!r} exists already, as {existing.id}.")
        await services.accounts.check_master_key()
        tenant = Tenant(_derive_tenant_id(name), name)
        if (stored := await services.accounts.create_tenant(tenant)) != tenant:
            raise CommandError(f"The tenant {stored.name!r} exists already, as {stored.id}.")
    if as_json:
        print_json(_build_row(tenant))
    else:
        print_stderr(f"Created the tenant {name}. Its ID:")
        print_line(tenant.id)


@app.async_command("list")
async def print_tenants(data: DataOption = None, as_json: JsonOption = False) -> None:
    """Show every tenant."""
    async with open_store(data) as store:
        rows = [_build_row(tenant) for tenant in await list_tenants(store.records)]
    print_rows(
        rows, as_json=as_json, empty_message="There is no tenant. Add one with `fiscalflow tenant create`."
    )


@app.async_command("branding")
async def set_branding(
    tenant: TenantArgument,
    logo: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A PNG or JPEG image of up to 5 MiB. It is scaled to fit 56 x 18 mm."
        ),
    ] = None,
    remove_logo: Annotated[bool, typer.Option("--remove-logo", help="Print no logo.")] = False,
    footer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="A line of the footer. Repeat it for up to three lines and 300 characters. ''"
            " removes the footer.",
        ),
    ] = None,
    environment: Annotated[
        Environment | None,
        typer.Option(case_sensitive=False, help="Only this environment. Default: every environment."),
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set or show the logo and the footer of the tenant's printed invoices."""
    changes, rows = _parse_branding_changes(logo, remove_logo, footer), []
    async with open_store(data) as store:
        tenant_id = (await resolve_tenant(store.records, tenant)).id
        for name in [environment] if environment else get_args(Environment):
            if changes:
                await update_branding(store.records, tenant_id, name, changes)
            branding = await load_branding(store.records, tenant_id, name)
            rows.append({"environment": name, "has_logo": bool(branding.logo), "footer": branding.footer})
    print_rows(rows, as_json=as_json, empty_message="")


def _parse_branding_changes(logo: Path | None, remove_logo: bool, footer: list[str] | None) -> dict[str, Any]:
    if logo and remove_logo:
        raise CommandError("Specify either --logo or --remove-logo, not both.")
    changes: dict[str, Any] = {"logo": None} if remove_logo else {}
    try:
        if footer:
            changes["footer"] = validate_footer("\n".join(footer))
        if logo:
            with logo.open("rb") as file:
                changes["logo"] = normalize_logo(file.read(MAX_LOGO_BYTES + 1))
    except ValueError as error:
        raise CommandError(str(error)) from None
    return changes


def _derive_tenant_id(name: str) -> str:
    """Derive the ID from `name`, so that concurrent commands create only one tenant."""
    normalized = normalize_name(name)
    slug = "-".join(re.findall("[a-z0-9]+", normalized))[:24].rstrip("-")
    return f"{slug or 'tenant'}-{hashlib.sha256(normalized.encode()).hexdigest()[:8]}"


def _build_row(tenant: Tenant) -> dict[str, object]:
    return {"id": tenant.id, "name": tenant.name}
