"""`fiscalflow demo`."""

__lazy_modules__ = ["fiscalflow.sandbox.demo.host"]

import logging
from pathlib import Path
from typing import Annotated

import typer

from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.sandbox.demo.host import run_host_demo

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("demo")
async def run_demo(
    keep: Annotated[bool, typer.Option("--keep", help="Keep serving the console after the demo.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the demo's spreadsheet, PDF and VAT return here.")
    ] = None,
) -> None:
    """Run every demo scenario against the simulators, and check that each document was booked once."""
    await run_host_demo(keep=keep, output_directory=output)
