"""`fiscalflow serve` and `simulate`."""

__lazy_modules__ = [
    "fiscalflow.runtime.http_server",
    "fiscalflow.runtime.runner",
    "fiscalflow.runtime.settings",
    "fiscalflow.runtime.workers.server",
    "simulators.authorities",
    "simulators.server",
    "simulators.store",
]

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    SimulatorOption,
    parse_data_flag,
    parse_host_data,
    parse_optional_port,
)
from fiscalflow.runtime.http_server import wait_for_stop_signal
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.workers.server import serve_with_workers
from simulators.authorities import Authorities
from simulators.server import serve_simulator
from simulators.store import FILE_NAME as SIMULATOR_DATABASE_FILE

app = AsyncTyper()


@app.async_command("serve")
async def run_server(
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", parser=parse_host_data, help="The data directory. Default: ./data"),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on, with plain HTTP. Default: 127.0.0.1")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", parser=parse_optional_port, help="The port to listen on. Default: 8080"),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of server processes. Default: one for each usable core, at most 4."
        ),
    ] = None,
    sandbox: Annotated[
        bool,
        typer.Option(
            "--sandbox",
            help="Use two sample tenants and simulated authorities. The keys are in sandbox.json in"
            " the data directory, which then serves only as a sandbox.",
        ),
    ] = False,
    simulator: SimulatorOption = None,
) -> None:
    """Run the API and the workflow on this host.

    SIGTERM or Ctrl-C stops it after the requests and sends in progress. Killing it loses nothing.
    """
    flags = {"data": data, "host": host, "port": port, "workers": workers, "simulator": simulator}
    settings = load_settings(Settings, flags)
    async with serve_with_workers(settings, sandbox=sandbox) as url:
        if sandbox:
            typer.echo(f"The sandbox's API keys are in {settings.data / 'sandbox.json'}")
        typer.echo(f"Serving on {url}")
        await wait_for_stop_signal()


def _parse_simulator_data(text: str) -> Path | None:
    return parse_data_flag(text, SIMULATOR_DATABASE_FILE)


@app.async_command("simulate")
async def run_simulator(
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            parser=_parse_simulator_data,
            help="Keep the ledger and the CA in this directory. Default: in memory",
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on, at 127.0.0.1.")] = 8090,
) -> None:
    """Run only the simulated authorities."""
    with closing(Authorities(data)) as authorities:
        async with serve_simulator(authorities, port) as url:
            typer.echo(f"Simulating on {url}")
            await wait_for_stop_signal()
