"""`fiscalflow edge`. Each command has a module, so that an agent loads only its own code on Python 3.14."""

import typer

from fiscalflow.cli.common.groups import create_on_demand_group

_MODULES_BY_COMMAND = {
    "run": "agent",
    "onboard": "onboarding",
    "dlq": "dead_letters",
    "sales": "sales",
    "backup": "backup",
}

app = typer.Typer(
    name="edge",
    cls=create_on_demand_group(__name__, _MODULES_BY_COMMAND),
    help="The agent in a shop, between the POS and the register.",
    no_args_is_help=True,
)
