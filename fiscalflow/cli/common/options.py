"""The options and arguments that several command groups share, and their parsers."""

__lazy_modules__ = ["adapters.settings_file", "fiscalflow.runtime.settings"]

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from adapters.settings_file import check_blank_data
from domain.environment import Environment
from domain.errors import CommandError
from fiscalflow.runtime.settings import Settings


def parse_optional_path(text: str) -> Path | None:
    """Return None if `text` is blank, because `Path("")` is the working directory."""
    return Path(text) if text.strip() else None


def parse_optional_port(text: str) -> int | None:
    try:
        return int(text) if text.strip() else None
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a valid integer.") from None


def parse_data_flag(text: str, database_file: str) -> Path | None:
    if (path := parse_optional_path(text)) is None:
        try:
            check_blank_data(text, database_file)
        except CommandError as error:
            raise typer.BadParameter(str(error)) from None
    return path


def require_parent_directory(path: Path) -> None:
    if not path.parent.is_dir():
        raise CommandError(f"The directory {path.parent} does not exist. Create it, or specify another file.")


def parse_host_data(text: str) -> Path | None:
    return parse_data_flag(text, Settings.database_file)


DataOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        parser=parse_host_data,
        help="The data directory. Default: Azure if it is set up, else the setting `data`.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for a script.")]
SimulatorOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The address of `fiscalflow simulate`. No real authority is then called."
    ),
]

# For commands that configure a tenant.
TenantArgument = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's ID or name.")]
OptionalTenantArgument = Annotated[
    str | None, typer.Argument(metavar="[TENANT]", help="The tenant's ID or name. Default: every tenant.")
]
EnvironmentOption = Annotated[
    Environment | None,
    typer.Option(
        case_sensitive=False,
        help="SANDBOX is ZATCA's developer portal, and SIMULATION is Fatoora's simulation. Only"
        " PRODUCTION has legal effect. Default: SANDBOX, but a tenant with a PRODUCTION key and no SANDBOX"
        " key needs this option.",
    ),
]
BusinessCategoryOption = Annotated[
    str | None, typer.Option(help="The line of business, for the certificate. Default: Supply activities")
]
MemberTinOption = Annotated[
    str | None, typer.Option(help="In a VAT group, the 10-digit TIN of the member that owns the unit.")
]

# For commands that select documents.
_DATE_FORMATS = ["%Y-%m-%d"]
TenantOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The tenant's ID or name. Default: every tenant.")
]
EnvironmentFilterOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only SANDBOX, SIMULATION or PRODUCTION.")
]
KindOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this kind of document, such as invoice or receipt.")
]
StatesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--state",
        metavar="NAME",
        help="pending, retrying, failed, in_doubt, rejected, dismissed or accepted. May be repeated.",
    ),
]
LocationOption = Annotated[
    str | None,
    typer.Option(
        "--shop",
        "--unit",
        metavar="NAME",
        help="The device name of a shop, the pos_id of an online sale, or the name of a signing unit.",
    ),
]
DateFromOption = Annotated[
    datetime | None,
    typer.Option(
        "--from",
        formats=_DATE_FORMATS,
        metavar="DAY",
        help="The first day of issue, as YYYY-MM-DD, in the document's own time zone.",
    ),
]
DateToOption = Annotated[
    datetime | None,
    typer.Option("--to", formats=_DATE_FORMATS, metavar="DAY", help="The last day of issue, inclusive."),
]
PeriodStartOption = Annotated[
    datetime | None,
    typer.Option(
        "--from",
        formats=_DATE_FORMATS,
        metavar="DAY",
        help="The period's first day, as YYYY-MM-DD. Default: no limit.",
    ),
]
PeriodEndOption = Annotated[
    datetime | None,
    typer.Option("--to", formats=_DATE_FORMATS, metavar="DAY", help="The period's last day, inclusive."),
]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
DecimalCommaOption = Annotated[
    bool,
    typer.Option(
        "--decimal-comma", help="Write CSV with decimal commas and semicolons, for a Russian spreadsheet."
    ),
]
IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="IDs, invoice numbers or receipt IDs.")
]
ActorOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The operator's name. Default: your login.")
]
