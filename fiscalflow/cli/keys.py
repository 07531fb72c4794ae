"""`fiscalflow key`."""

__lazy_modules__ = [
    "asyncio",
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.cli.common.tenant_lookup",
    "fiscalflow.runtime.key_rotation",
    "services.accounts",
]

import asyncio
from typing import Annotated

import typer

from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    DataOption,
    EnvironmentOption,
    JsonOption,
    OptionalTenantArgument,
    TenantArgument,
)
from fiscalflow.cli.common.store_factory import is_azure_selected, load_common_settings, open_services
from fiscalflow.cli.common.tenant_lookup import open_tenant, resolve_tenant
from fiscalflow.cli.common.terminal import print_json, print_line, print_rows, print_stderr
from fiscalflow.cli.common.validation import validate_name
from fiscalflow.runtime.key_rotation import rotate_azure_key, rotate_host_key
from services.accounts import LOCAL_CACHE_TTL, ApiKey

MAX_DEVICE_LENGTH = 40

app = AsyncTyper("key", help="API keys, and the master key.")


@app.async_command("issue")
async def issue_key(
    tenant_name: TenantArgument,
    environment: EnvironmentOption = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow only GET requests.")] = False,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Make it the key of the edge agent with this device name. It reaches only the edge routes.",
        ),
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create an API key and print it. It cannot be shown again."""
    if device is not None:
        device = validate_name("A device's name", device, MAX_DEVICE_LENGTH)
        if read_only:
            raise CommandError("A device's key uploads, so it cannot be read-only.")
    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        secret = await services.accounts.keys.issue_key(
            tenant.id, environment, device=device, read_only=read_only
        )
        key = await services.accounts.keys.authenticate(secret)
    if key is None:
        raise ServiceUnavailableError("The new key could not be read back. Issue another.")
    if as_json:
        print_json(_build_row(key) | {"key": secret})
    else:
        print_stderr(f"Issued the {environment} key {key.id} to {tenant.name}. It cannot be shown again:")
        print_line(secret)


@app.async_command("list")
async def list_keys(
    tenant_name: OptionalTenantArgument = None, data: DataOption = None, as_json: JsonOption = False
) -> None:
    """Show each key's ID and permissions."""
    async with open_services(data) as services:
        keys = await services.accounts.keys.list_keys()
        if tenant_name is not None:
            tenant = await resolve_tenant(services.documents.context.store.records, tenant_name)
            keys = [key for key in keys if key.tenant == tenant.id]
    rows = sorted(map(_build_row, keys), key=lambda row: (row["tenant"], str(row["issued_at"])))
    print_rows(
        rows, as_json=as_json, empty_message="There is no key. Create one with `fiscalflow key issue`."
    )


@app.async_command("revoke")
async def revoke_key(
    id: Annotated[str, typer.Argument(metavar="ID", help="The key's ID, as `key list` shows it.")],
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke a key immediately and permanently."""
    async with open_services(data) as services:
        key = next(
            (key for key in await services.accounts.keys.list_keys() if key.id == id.strip().lower()), None
        )
        if key is None:
            # `id` may be the secret key, so the message omits it.
            raise CommandError("No key has that ID. Give the 12 characters that `fiscalflow key list` shows.")
        await services.accounts.keys.revoke_key(key)
    await asyncio.sleep(LOCAL_CACHE_TTL.total_seconds())  # A host's server may still have the key cached.
    if as_json:
        print_json(_build_row(key) | {"revoked": True})
    else:
        print_line(f"The key {key.id} is revoked.")


@app.async_command("rotate-master")
async def rotate_master_key(
    existing_key: Annotated[
        bool,
        typer.Option(
            "--existing-key",
            help="Add no key, and use the first one in the key file: after an interruption, or if a"
            " secret manager writes that file.",
        ),
    ] = False,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Encrypt the stored secrets with a new master key. The service may be running.

    The old key stays in the list, to open earlier backups. Console sessions end, and API keys do not change.
    On Azure, first add the key with `infra/deploy.py --add-master-key`, and wait 15 minutes.
    """
    is_azure = is_azure_selected(data)
    async with open_services(data) as services:
        if is_azure:
            record_count = await rotate_azure_key(services)
        else:
            record_count = await rotate_host_key(
                services, load_common_settings(data), add_key=not existing_key
            )
    if as_json:
        print_json({"records": record_count})
    else:
        print_line(f"All {record_count} secret records are encrypted with the newest master key.")
    if not is_azure:
        print_stderr("Replace your separate copy of the key file: the old copy does not open new backups.")


def _build_row(key: ApiKey) -> dict[str, object]:
    return {
        "id": key.id,
        "tenant": key.tenant,
        "environment": key.environment,
        "device": key.device,
        "read_only": key.read_only,
        "revoked": key.revoked,
        "issued_at": key.issued_at and key.issued_at.isoformat(timespec="seconds"),
    }
