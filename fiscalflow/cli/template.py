"""`fiscalflow template`."""

__lazy_modules__ = [
    "adapters.spreadsheets.template",
    "domain.zatca.fields",
    "fiscalflow.cli.common.spreadsheet_files",
]

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from adapters.spreadsheets.template import render_template
from domain.errors import CommandError
from domain.zatca.fields import RIYADH
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.spreadsheet_files import get_output_format
from fiscalflow.cli.common.terminal import print_stderr

app = AsyncTyper()


@app.async_command("template")
async def write_template(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new .xlsx or .csv file.")],
) -> None:
    """Write a spreadsheet for `submit`, with every column and example rows.

    The example rows have the environment SANDBOX, so a production key refuses any that you leave in.
    """
    content = render_template(get_output_format(file), datetime.now(RIYADH).date())
    try:
        with file.open("xb") as output:
            output.write(content)
    except FileExistsError:
        raise CommandError(f"{file} exists. Give the name of a new file.") from None
    print_stderr(f"Wrote {file}. Replace its example rows, then run `fiscalflow submit` on it.")
