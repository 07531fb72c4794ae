"""`fiscalflow unit`."""

__lazy_modules__ = [
    "adapters.transport",
    "adapters.zatca.certifier",
    "domain.zatca.csr",
    "domain.zatca.unit",
    "domain.zatca.unit_checks",
    "services.onboarding",
    "fiscalflow.cli.common.seller_file",
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.cli.common.tenant_lookup",
    "fiscalflow.runtime.wiring",
    "fiscalflow.sandbox.tenants",
]

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from adapters.transport import HttpTransport
from adapters.zatca.certifier import ZatcaCertifier
from domain.environment import Environment
from domain.errors import CommandError
from domain.zatca.csr import MAX_NAME_LENGTH
from domain.zatca.unit import Unit, UnitProfile
from domain.zatca.unit_checks import EXPIRY_WARNING_PERIOD
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    BusinessCategoryOption,
    DataOption,
    EnvironmentOption,
    JsonOption,
    MemberTinOption,
    OptionalTenantArgument,
    SimulatorOption,
    TenantArgument,
)
from fiscalflow.cli.common.seller_file import load_seller
from fiscalflow.cli.common.store_factory import load_common_settings, open_services
from fiscalflow.cli.common.tenant_lookup import open_tenant, select_tenants
from fiscalflow.cli.common.terminal import print_json, print_line, print_rows, print_stderr
from fiscalflow.cli.common.validation import validate_name
from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import is_sandbox
from services.onboarding import Enrolment, list_unfinished_attempts

UnitNameOption = Annotated[str, typer.Option(help="The name that invoices use in their `unit` field.")]
SellerFileOption = Annotated[Path, typer.Option(metavar="FILE", help="JSON, like examples/seller.json.")]
OtpOption = Annotated[
    str | None,
    typer.Option(
        metavar="N",
        help="The one-time password from the Fatoora portal, valid for an hour. The sandbox's is"
        " 123345. Not needed to resume.",
    ),
]
RestartOption = Annotated[
    bool, typer.Option("--restart", help="Start again with the OTP instead of resuming.")
]

app = AsyncTyper("unit", help="The units that sign a tenant's Saudi invoices.")


@app.async_command("onboard")
async def onboard_unit(
    tenant_name: TenantArgument,
    seller: SellerFileOption,
    otp: OtpOption = None,
    name: UnitNameOption = "main",
    environment: EnvironmentOption = None,
    invoices: Annotated[
        Literal["both", "standard", "simplified"],
        typer.Option(
            help="The invoice subtypes that it may sign. Another is rejected as UNIT_WRONG_SUBTYPE."
        ),
    ] = "both",
    member_tin: MemberTinOption = None,
    business_category: BusinessCategoryOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace a unit with the same name and another VAT number.")
    ] = False,
    restart: RestartOption = False,
    simulator: SimulatorOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Obtain a unit's certificate from ZATCA. After a failure, run it again to resume.

    It creates the private key, passes ZATCA's compliance checks and gets the production certificate. A
    working unit of the same name stays in use until then. The new unit starts a new chain, at ICV 1.
    """
    profile = UnitProfile(
        subtypes=UnitProfile().subtypes if invoices == "both" else (invoices,),
        member_tin=member_tin,
        business_category=business_category or UnitProfile().business_category,
    )
    parsed_seller = load_seller(seller)
    async with _open_enrolment(tenant_name, environment, name, data, simulator) as enrolment:
        unit = await enrolment.onboard_unit(
            parsed_seller, profile, otp, allow_seller_change=replace, restart=restart
        )
        await _print_ready_unit(enrolment, unit, as_json)


@app.async_command("renew")
async def renew_unit(
    tenant_name: TenantArgument,
    otp: OtpOption = None,
    name: UnitNameOption = "main",
    environment: EnvironmentOption = None,
    restart: RestartOption = False,
    simulator: SimulatorOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Renew a unit's certificate before it expires. After a failure, run it again to resume.

    It needs a new OTP, and starts a new chain. If the certificate has expired, onboard the unit again
    instead.
    """
    async with _open_enrolment(tenant_name, environment, name, data, simulator) as enrolment:
        await _print_ready_unit(enrolment, await enrolment.renew_certificate(otp, restart=restart), as_json)


@app.async_command("add")
async def add_unit(
    tenant_name: TenantArgument,
    seller: SellerFileOption,
    name: UnitNameOption = "main",
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a Phase 1 seller, which needs no certificate."""
    parsed_seller = load_seller(seller)
    async with _open_enrolment(tenant_name, environment, name, data, calls_zatca=False) as enrolment:
        await _print_ready_unit(enrolment, await enrolment.add_phase1_unit(parsed_seller), as_json)


@app.async_command("update")
async def update_unit(
    tenant_name: TenantArgument,
    seller: SellerFileOption,
    name: UnitNameOption = "main",
    environment: EnvironmentOption = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Change the seller's address, identifier or alternate name. It needs no OTP, and the chain continues.

    The name and the VAT number are in the certificate, so changing them needs `unit onboard`.
    """
    parsed_seller = load_seller(seller)
    async with _open_enrolment(tenant_name, environment, name, data, calls_zatca=False) as enrolment:
        unit = await enrolment.update_seller(parsed_seller)
        now = enrolment.clock()
    if as_json:
        print_json(_build_row(unit, _get_unit_status(unit, now)))
    else:
        address = unit.seller.address
        location = f"{address.building_number} {address.street}, {address.city}"
        print_line(f"New invoices of the unit {unit.name} show {unit.seller.name}, {location}.")


@app.async_command("list")
async def list_units(
    tenant_name: OptionalTenantArgument = None, data: DataOption = None, as_json: JsonOption = False
) -> None:
    """Show each unit, and when its certificate expires."""
    rows = []
    async with open_services(data) as services:
        accounts, context = services.accounts, services.documents.context
        for tenant in await select_tenants(context.store.records, tenant_name):
            for environment in get_args(Environment):
                units = await accounts.list_units(tenant.id, environment)
                latest_ids = {unit.name: unit.id for unit in units}
                for unit in units:
                    is_latest = latest_ids[unit.name] == unit.id
                    status = _get_unit_status(unit, context.clock()) if is_latest else "replaced"
                    rows.append(_build_row(unit, status))
                for attempt in await list_unfinished_attempts(accounts, tenant.id, environment):
                    rows.append(_build_row(attempt.to_unit(tenant.id, environment), "unfinished"))
    print_rows(
        rows, as_json=as_json, empty_message="There is no unit. Add one with `fiscalflow unit onboard`."
    )


@asynccontextmanager
async def _open_enrolment(
    tenant_name: str,
    environment: Environment | None,
    unit_name: str,
    data: Path | None,
    simulator: str | None = None,
    *,
    calls_zatca: bool = True,
) -> AsyncIterator[Enrolment]:
    unit_name = validate_name("A unit's name", unit_name, MAX_NAME_LENGTH)
    settings = load_common_settings(data, simulator)
    async with (
        open_tenant(tenant_name, environment, data, simulator) as (services, tenant, selected_environment),
        aclosing(HttpTransport()) as transport,
    ):
        context = services.documents.context
        if calls_zatca and not settings.simulator and await is_sandbox(context.store.records):
            raise CommandError(
                "This store holds a sandbox. Give --simulator the address in its sandbox.json."
            )
        if calls_zatca and settings.simulator:
            print_stderr(f"ZATCA is simulated at {settings.simulator}.")
        certifier = ZatcaCertifier(create_zatca_client(settings, transport), context.clock, print_stderr)
        yield Enrolment(
            services.accounts, certifier, context.clock, tenant.id, selected_environment, unit_name
        )


async def _print_ready_unit(enrolment: Enrolment, unit: Unit, as_json: bool) -> None:
    if as_json:
        print_json(_build_row(unit, _get_unit_status(unit, unit.created_at)))
    else:
        validity = f"until {unit.expires_at:%Y-%m-%d}" if unit.expires_at else "for Phase 1 invoices"
        print_line(f"The unit {unit.name} of {unit.seller.name} is ready in {unit.environment}, {validity}.")
    units = await enrolment.accounts.list_units(unit.tenant, unit.environment)
    if len({other.name for other in units if other.device is None}) > 1:
        print_stderr("The tenant has several units, so each invoice must name its `unit`.")


def _get_unit_status(unit: Unit, now: datetime) -> str:
    if unit.expires_at is None:
        return "phase 1"
    if unit.retired:
        return "retired"
    if unit.expires_at <= now:
        return "expired"
    return "expiring" if unit.expires_at - now <= EXPIRY_WARNING_PERIOD else "active"


def _build_row(unit: Unit, status: str) -> dict[str, object]:
    return {
        "tenant": unit.tenant,
        "environment": unit.environment,
        "name": unit.name,
        "status": status,
        "expires_at": unit.expires_at and unit.expires_at.isoformat(),
        "vat_number": unit.seller.vat_number,
        "id": unit.id,
    }
