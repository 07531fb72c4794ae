"""`fiscalflow reconcile`."""

__lazy_modules__ = [
    "adapters.spreadsheets.column_reader",
    "adapters.spreadsheets.table",
    "fiscalflow.cli.common.action_results",
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.store_factory",
    "services.actions",
    "services.maintenance.reconciliation",
]

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from adapters.spreadsheets.column_reader import read_identifiers
from adapters.spreadsheets.table import SpreadsheetError
from domain.errors import CommandError
from fiscalflow.cli.common.action_results import print_results
from fiscalflow.cli.common.filters import FilterOptions, parse_filters
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import ActorOption, DataOption, JsonOption
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.cli.common.terminal import print_stderr
from fiscalflow.cli.common.validation import resolve_actor, validate_line
from services.actions import Action, ActionResult, apply_bulk_action
from services.maintenance.reconciliation import match_invoices

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("reconcile")
async def reconcile_invoices(
    file: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="CSV or xlsx: the invoices that ZATCA holds.")
    ],
    tenant: Annotated[str, typer.Option(metavar="ID", help="The tenant whose invoices the file lists.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Where the file came from.")],
    environment: Annotated[
        str, typer.Option(metavar="NAME", help="The invoices' environment.")
    ] = "PRODUCTION",
    column: Annotated[
        str, typer.Option(metavar="TITLE", help="The title of the column with the invoice numbers.")
    ] = "invoice_number",
    data: DataOption = None,
    by: ActorOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before acting.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Decide the invoices that a restore left in doubt: booked if the file lists them, and sent if not.

    The file must be complete, or an invoice is booked twice. An invoice stays in doubt if its number only
    resembles a listed one, or if another document shares it.
    """
    actor_name, reason = resolve_actor(by), validate_line("--reason", reason).strip()
    if not reason:
        raise CommandError("--reason is required. It is stored in each document's history.")
    try:
        booked_numbers = read_identifiers(file.read_bytes(), column)
    except SpreadsheetError as error:
        raise CommandError(f"{file}: {error}") from None
    async with open_services(data) as services:
        store = services.documents.context.store
        (scope,) = await parse_filters(store, FilterOptions(tenant, environment))
        matches = await match_invoices(store, scope, booked_numbers)
        _print_numbers(
            matches.unknown_numbers,
            f"not in the store's {scope.environment} environment",
            "Check --environment, or have each sent again",
        )
        _print_numbers(
            matches.rejected_numbers,
            "rejected in the backup",
            "Do not dismiss or replace them. Have each correction or retry repeated",
        )
        _confirm_decisions(
            f"In the file, so booked: {len(matches.booked):,}."
            f" Not in it, so to be sent: {len(matches.not_booked):,}.",
            skip_prompt=yes or not (matches.booked or matches.not_booked),
        )
        results = [
            result
            for action, selected in (
                (Action("booked", actor_name, reason), matches.booked),
                (Action("not_booked", actor_name, reason), matches.not_booked),
            )
            async for result in apply_bulk_action(services.documents, scope, action, selected)
        ]
    results += (
        ActionResult(summary.id, "refused", summary.number, f"{cause} Use `fiscalflow decide`.")
        for summary, cause in matches.ambiguous
    )
    print_results(len(results), results, "decided", as_json=as_json)


def _print_numbers(numbers: list[str], cause: str, next_action: str) -> None:
    if numbers:
        print_stderr(
            f"In the file, but {cause}: {len(numbers):,}. Reports lack them."
            f" {next_action}, and then repeat this command:"
        )
    for number in numbers:
        print_stderr(f"  {number}")


def _confirm_decisions(message: str, *, skip_prompt: bool) -> None:
    if skip_prompt:
        print_stderr(message)
    elif sys.stdin.isatty():
        typer.confirm(f"{message} Continue?", abort=True, err=True)
    else:
        raise CommandError(f"{message} Add --yes to continue.")
