"""`fiscalflow account`. Secrets are never flags, which every user of the host can read."""

__lazy_modules__ = [
    "domain.russia",
    "domain.russia.fields",
    "fiscalflow.cli.common.atol_flags",
    "fiscalflow.cli.common.tenant_lookup",
    "getpass",
    "services.accounts",
    "services.seller_inns",
    "signal",
]

import getpass
import os
import signal
import sys
from typing import Annotated

import typer

from domain.environment import Environment
from domain.errors import CommandError
from domain.russia import PaymentType, ShopSettings
from domain.russia.fields import parse_inn
from fiscalflow.cli.common.atol_flags import parse_atol_flags
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, EnvironmentOption, JsonOption, TenantArgument
from fiscalflow.cli.common.tenant_lookup import open_tenant
from fiscalflow.cli.common.terminal import print_json, print_line, print_stderr
from fiscalflow.cli.common.validation import validate_name
from services.accounts import AtolAccount, OfdAccount, Tenant
from services.seller_inns import load_seller_inns, save_seller_inns

MAX_SECRET_LENGTH = 1000

app = AsyncTyper("account", help="A tenant's accounts with ATOL Online and First OFD, and its INNs.")


@app.async_command("atol")
async def set_atol_account(
    tenant_name: TenantArgument,
    login: Annotated[str, typer.Option(help="The login for ATOL's API.")],
    group: Annotated[str, typer.Option(help="The code of the group of registers.")],
    inn: Annotated[str, typer.Option(help="The seller's INN.")],
    email: Annotated[str, typer.Option(help="The seller's email address, printed on receipts.")],
    payment_address: Annotated[str, typer.Option(help="The place of sale as registered, such as a site.")],
    tax_system: Annotated[
        str | None, typer.Option(help="The tax_system of a sale that names none, such as osn.")
    ] = None,
    default_vat_rate: Annotated[
        str | None, typer.Option(help="The vat_rate of an item that names none, such as 22.")
    ] = None,
    other_payment: Annotated[
        str | None, typer.Option(help="The payment type that `other` means, such as card.")
    ] = None,
    registers: Annotated[
        int,
        typer.Option(
            min=1, max=1000, help="The number of registers in the group. It sets how fast ATOL may be polled."
        ),
    ] = 1,
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set the ATOL Online account.

    The password comes from FISCALFLOW_ATOL_PASSWORD, else from a hidden prompt or standard input.

    It replaces the environment's account. The values are validated, but the login is not tried.
    """
    flags = parse_atol_flags(
        login=login,
        group=group,
        inn=inn,
        email=email,
        payment_address=payment_address,
        tax_system=tax_system,
        default_vat_rate=default_vat_rate,
        other_payment=other_payment,
    )
    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        account = AtolAccount(
            login=flags.login,
            password=_read_secret("FISCALFLOW_ATOL_PASSWORD", "ATOL's password"),
            group=flags.group,
            inn=flags.inn,
            email=flags.email,
            payment_address=flags.payment_address,
            defaults=ShopSettings(
                tax_system=flags.tax_system,
                default_vat_rate=flags.default_vat_rate,
                other_payment=PaymentType(flags.other_payment) if flags.other_payment else None,
            ),
            reports_per_second=registers,
        )
        await services.accounts.save_account(tenant.id, environment, account)
    _print_saved_account("ATOL Online", tenant, environment, as_json)


@app.async_command("ofd")
async def set_ofd_account(
    tenant_name: TenantArgument,
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set the First OFD account.

    The API key comes from FISCALFLOW_OFD_API_KEY, else from a hidden prompt or standard input.
    """
    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        account = OfdAccount(_read_secret("FISCALFLOW_OFD_API_KEY", "The OFD's API key"))
        await services.accounts.save_account(tenant.id, environment, account)
    if environment != "PRODUCTION":
        print_stderr(f"First OFD has no {environment} service, so this account works only with a simulator.")
    _print_saved_account("First OFD", tenant, environment, as_json)


@app.async_command("inn")
async def set_seller_inns(
    tenant_name: TenantArgument,
    inns: Annotated[
        list[str] | None,
        typer.Argument(metavar="[INN]...", help="Every INN. With none, they are only shown."),
    ] = None,
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Set the INNs under which the tenant's registers sign. A receipt under another INN is rejected.

    The ATOL Online account's INN is always allowed. Without a list, each device is bound to the INN of its
    first signed receipt.
    """
    parsed_inns = [_parse_inn_argument(text) for text in inns or ()]
    async with open_tenant(tenant_name, environment, data) as (services, tenant, environment):
        records = services.documents.context.store.records
        if parsed_inns:
            await save_seller_inns(records, tenant.id, environment, parsed_inns)
        current_inns = sorted(await load_seller_inns(records, services.accounts, tenant.id, environment))
    if as_json:
        print_json({"tenant": tenant.id, "environment": environment, "inns": current_inns})
    else:
        description = ", ".join(current_inns) or "none yet, so each shop may have its own"
        print_line(f"INNs of {tenant.name} in {environment}: {description}.")


def _parse_inn_argument(text: str) -> str:
    try:
        return parse_inn(text)
    except ValueError as error:
        raise CommandError(f"{text!r}: {error}") from None


def _read_secret(variable: str, label: str) -> str:
    # The event loop's SIGINT handler cannot interrupt a blocking prompt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    secret = os.environ.get(variable, "").strip() or (
        getpass.getpass(f"{label}: ") if sys.stdin.isatty() else sys.stdin.readline().removeprefix("\ufeff")
    )
    if not secret.strip():
        raise CommandError(f"{label} is missing. Type it at the prompt, pipe it in, or set {variable}.")
    return validate_name(label, secret, MAX_SECRET_LENGTH)


def _print_saved_account(service: str, tenant: Tenant, environment: Environment, as_json: bool) -> None:
    if as_json:
        print_json({"tenant": tenant.id, "environment": environment, "account": service})
    else:
        print_line(f"Saved the {service} account of {tenant.name} for {environment}.")
