"""The `fiscalflow` command.

Each module of this package declares a group of related commands, and `common` has what they share. A module
lists its slow imports in `__lazy_modules__`, so that `--help` loads none of them on Python 3.15.
"""

__lazy_modules__ = ["importlib.metadata"]

from importlib.metadata import version
from typing import Annotated

import typer

from fiscalflow.cli.common.groups import create_on_demand_group

_MODULES_BY_COMMAND = {
    "demo": "demo",
    "serve": "serving",
    "simulate": "serving",
    "edge": "edge",
    "tenant": "tenants",
    "key": "keys",
    "account": "accounts",
    "unit": "units",
    "webhook": "webhooks",
    "submit": "submit",
    "template": "template",
    "pdf": "pdf",
    "status": "status",
    "list": "documents",
    "show": "documents",
    "retry": "actions",
    "dismiss": "actions",
    "decide": "actions",
    "rebuild": "rebuild",
    "verify": "accounting",
    "report": "accounting",
    "vat-return": "month_end",
    "sales-register": "month_end",
    "export": "accounting",
    "backup": "backup",
    "restored": "restore",
    "reconcile": "reconcile",
    "intake": "actions",
}

_EPILOG = (
    "A command that takes --data works on the store itself, and may run beside the server unless its help"
    " says otherwise. It covers every tenant and environment unless a filter narrows it. With a sandbox's"
    " directory or FISCALFLOW_SIMULATOR, it uses the simulator's clock.\n\n"
    "Progress goes to standard error. The exit code is 0 if everything was done, 1 if anything was not, and 2"
    " for a wrong flag."
)

app = typer.Typer(
    cls=create_on_demand_group(__name__, _MODULES_BY_COMMAND),
    help="Gets every sale fiscalised exactly once.",
    epilog=_EPILOG,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # Pretty tracebacks print local variables, including secrets.
)


def print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"fiscalflow {version('fiscalflow')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    pass
