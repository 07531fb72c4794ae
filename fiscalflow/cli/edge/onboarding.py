"""`fiscalflow edge onboard`."""

__lazy_modules__ = [
    "edge_agent.settings",
    "fiscalflow.cli.common.seller_file",
    "fiscalflow.cli.common.terminal",
    "fiscalflow.runtime.runner",
    "fiscalflow.runtime.zatca_unit",
]

from pathlib import Path
from typing import Annotated

import typer

from edge_agent.settings import EdgeSettings
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import BusinessCategoryOption, MemberTinOption
from fiscalflow.cli.common.seller_file import load_seller
from fiscalflow.cli.common.terminal import print_line
from fiscalflow.cli.edge.options import EdgeDataOption
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.zatca_unit import onboard_edge_unit

app = AsyncTyper()


@app.async_command("onboard")
async def onboard_agent(
    seller: Annotated[
        Path | None, typer.Option(metavar="FILE", help="JSON, like examples/seller.json.")
    ] = None,
    otp: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The one-time password from the Fatoora portal. Omit it to resume, or to change"
            " only the seller's address.",
        ),
    ] = None,
    data: EdgeDataOption = None,
    cloud: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The address of the fiscalflow server that reports this edge unit's invoices."
        ),
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="This device's key. It sets the unit's tenant, environment and name.")
    ] = None,
    member_tin: MemberTinOption = None,
    business_category: BusinessCategoryOption = None,
    sandbox: Annotated[bool, typer.Option("--sandbox", help="Use the cloud's simulated ZATCA.")] = False,
) -> None:
    """Make this agent a ZATCA unit, with a local private key. Run it again for a new certificate.

    Stop the agent first. It needs both ZATCA and the cloud. A new OTP begins a new chain, and the old chain's
    invoices are still reported. ZATCA's own sandbox is refused, so rehearse in SIMULATION.
    """
    settings = load_settings(EdgeSettings, {"data": data, "cloud": cloud, "key": key})
    await run_onboarding(
        settings, seller, otp, sandbox=sandbox, member_tin=member_tin, business_category=business_category
    )


async def run_onboarding(
    settings: EdgeSettings, seller_file: Path | None, otp: str | None, *, sandbox: bool, **profile: str | None
) -> None:
    seller = load_seller(seller_file) if seller_file else None
    unit = (await onboard_edge_unit(settings, seller, otp, sandbox=sandbox, **profile)).build_unit()
    validity = f"in {unit.environment}, until {unit.expires_at:%Y-%m-%d}"
    print_line(f"The edge unit {unit.name} of {unit.seller.name} is ready {validity}.")
