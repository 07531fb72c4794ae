"""`fiscalflow edge run`."""

__lazy_modules__ = [
    "edge_agent.settings",
    "fiscalflow.runtime.edge",
    "fiscalflow.runtime.http_server",
    "fiscalflow.runtime.runner",
]

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import CommandError
from edge_agent.settings import UNIT_FILE, EdgeSettings
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import parse_optional_port
from fiscalflow.cli.edge.options import EdgeDataOption
from fiscalflow.runtime.edge import serve_agent
from fiscalflow.runtime.edge_imports import defer_optional_imports
from fiscalflow.runtime.http_server import wait_for_stop_signal
from fiscalflow.runtime.runner import load_settings

app = AsyncTyper()


@app.async_command("run")
async def run_edge_agent(
    data: EdgeDataOption = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The address to listen on. Default: 127.0.0.1. Any other needs the setting `token`."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", parser=parse_optional_port, help="The port to listen on. Default: 8000"),
    ] = None,
    cloud: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The address of the fiscalflow server that receipts are uploaded to."
        ),
    ] = None,
    key: Annotated[str | None, typer.Option(help="This device's key for the cloud.")] = None,
    register_port: Annotated[
        str | None,
        typer.Option(
            metavar="PORT",
            help="The Shtrih register's port, such as /dev/ttyACM0, COM3 or socket://HOST:7778.",
        ),
    ] = None,
    register_driver: Annotated[
        str | None, typer.Option(metavar="NAME", help="shtrih or atol. Default: shtrih")
    ] = None,
    register_url: Annotated[
        str | None, typer.Option(metavar="URL", help="ATOL Web Requests, such as http://127.0.0.1:16732.")
    ] = None,
    sandbox: Annotated[
        bool,
        typer.Option(
            "--sandbox",
            help="Attach a simulated register, of the kind in --register-driver. It is out of paper while"
            " the file register/no-paper exists in the data directory.",
        ),
    ] = False,
    seller: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="With --sandbox: run as the Saudi edge unit of the seller in this JSON file."
        ),
    ] = None,
) -> None:
    """Receive sales from the POS, have them signed, and upload them."""
    flags = {
        "data": data,
        "host": host,
        "port": port,
        "cloud": cloud,
        "key": key,
        "register_port": register_port,
        "register_driver": register_driver,
        "register_url": register_url,
    }
    with defer_optional_imports():
        settings = load_settings(EdgeSettings, flags)
    if seller and not sandbox:
        raise CommandError("--seller goes with --sandbox. A real edge unit needs `fiscalflow edge onboard`.")
    if seller and not (settings.data / UNIT_FILE).exists():
        # Imported here because Python 3.14 ignores __lazy_modules__, and other agents need no ZATCA code.
        from fiscalflow.cli.edge.onboarding import run_onboarding
        from fiscalflow.sandbox.tenants import OTP

        await run_onboarding(settings, seller, OTP, sandbox=True)
    async with AsyncExitStack() as stack:
        with defer_optional_imports():
            url = await stack.enter_async_context(serve_agent(settings, sandbox=sandbox))
        typer.echo(f"Serving on {url}")
        await wait_for_stop_signal()
