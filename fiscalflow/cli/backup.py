"""`fiscalflow backup`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "fiscalflow.runtime.backup",
]

import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from domain.errors import CommandError
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, JsonOption, parse_optional_path
from fiscalflow.cli.common.progress import show_progress
from fiscalflow.cli.common.store_factory import is_azure_selected, load_common_settings
from fiscalflow.cli.common.terminal import print_json, print_line
from fiscalflow.runtime.backup import create_backup

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("backup")
async def write_backup(
    target: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR",
            parser=parse_optional_path,
            help="A new directory. Default: fiscalflow-backup-TIME",
        ),
    ] = None,
    data: DataOption = None,
    with_key: Annotated[
        bool,
        typer.Option(
            "--with-key",
            help="Include the master key, without which no unit can sign and no account can be read.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a host's database to a new directory. The server may be running."""
    if is_azure_selected(data):
        raise CommandError(
            "This copies a host's database. On Azure, Cosmos DB keeps the backup:"
            " see docs/how-to/restore-azure.md."
        )
    target = target or Path(f"fiscalflow-backup-{datetime.now(UTC):%Y%m%dT%H%M%SZ}")
    with show_progress() as progress:
        database_path = await create_backup(load_common_settings(data), target, progress, with_key=with_key)
    size_bytes = database_path.stat().st_size
    if as_json:
        print_json({"folder": target, "bytes": size_bytes, "with_key": with_key})
        return
    print_line(f"Backed up {size_bytes:,} bytes to {target}.")
    if not with_key:
        print_line(
            "The master key is not in it, and is needed to restore it. Store a copy of the key separately."
        )
