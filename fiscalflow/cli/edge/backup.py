"""`fiscalflow edge backup`."""

__lazy_modules__ = ["edge_agent.settings", "fiscalflow.runtime.edge_backup", "fiscalflow.runtime.runner"]

from pathlib import Path
from typing import Annotated

import typer

from edge_agent.settings import UNIT_FILE, EdgeSettings
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.edge.options import EdgeDataOption
from fiscalflow.runtime.edge_backup import create_edge_backup
from fiscalflow.runtime.runner import load_settings

app = AsyncTyper()


@app.async_command("backup")
async def back_up_agent(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    data: EdgeDataOption = None,
    with_key: Annotated[
        bool,
        typer.Option(
            "--with-key", help="Include a Saudi edge unit's unit.json, with its unencrypted private key."
        ),
    ] = False,
) -> None:
    """Copy the agent's buffer. The agent may be running.

    Run it as the agent's user. A Saudi edge unit's private key is omitted by default: after a restore, put
    its unit.json back or onboard it again.
    """
    data_directory = load_settings(EdgeSettings, {"data": data}).data
    receipt_count = create_edge_backup(data_directory, target, with_key=with_key)
    typer.echo(f"Backed up to {target}. Receipts: {receipt_count}")
    if (target / UNIT_FILE).exists():
        typer.echo(f"{UNIT_FILE} holds the unit's private key, unencrypted. Protect the backup.")
    elif (data_directory / UNIT_FILE).exists():
        typer.echo(
            f"{UNIT_FILE}, with the unit's private key, is not in it. Store a copy separately, "
            "or onboard the unit again after a restore."
        )
