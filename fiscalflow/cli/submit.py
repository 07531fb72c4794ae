"""`fiscalflow submit`."""

__lazy_modules__ = [
    "adapters.spreadsheets.sheet",
    "adapters.transport",
    "fiscalflow.cli.common.batch_submitter",
    "fiscalflow.cli.common.invoice_client",
    "fiscalflow.cli.common.json_files",
    "fiscalflow.cli.common.spreadsheet_files",
    "json",
    "msgspec",
    "projections.progress",
    "rich.console",
    "rich.progress",
]

import json
import os
import sys
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from adapters.spreadsheets.sheet import ReadOptions
from adapters.transport import HttpTransport
from domain.errors import CommandError
from fiscalflow.cli.common.batch_submitter import (
    CONNECTION_COUNT,
    ERROR_STATUSES,
    BatchSubmitter,
    EntryResult,
)
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.invoice_client import InvoiceClient
from fiscalflow.cli.common.json_files import iter_entries
from fiscalflow.cli.common.spreadsheet_files import SpreadsheetSubmission
from fiscalflow.cli.common.terminal import print_stderr
from fiscalflow.escaping import escape_control_characters
from projections.progress import format_diagnostics

DEFAULT_URL = "http://127.0.0.1:8080"
EXIT_NEEDS_CORRECTION, EXIT_RESULTS_PENDING = 3, 4

# The reader names the remedy for the workbook formats that it does not support.
_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")

app = AsyncTyper()


@app.async_command("submit")
async def submit_file(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A .csv or .xlsx file, or JSON: one invoice, an array, or JSON Lines."
        ),
    ],
    key: Annotated[
        str,
        typer.Option(
            envvar="FISCALFLOW_API_KEY", help="The API key. Prefer the variable, which `ps` does not show."
        ),
    ],
    url: Annotated[str, typer.Option(envvar="FISCALFLOW_URL", help="The server's address.")] = DEFAULT_URL,
    wait: Annotated[bool, typer.Option(help="Wait for each final result.")] = True,
    retry_rejected: Annotated[
        bool, typer.Option("--retry-rejected", help="Retry rejected invoices with the file's content.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")] = False,
    report_path: Annotated[
        Path | None,
        typer.Option(
            "--errors",
            metavar="FILE",
            help="The .csv or .xlsx file for a spreadsheet's refused rows, which is replaced."
            " Default: a new NAME.errors file beside the input.",
        ),
    ] = None,
    sheet_name: Annotated[
        str | None,
        typer.Option("--sheet", metavar="NAME", help="The sheet to read, if several have invoices."),
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None, typer.Option(help="How a spreadsheet's 03/04/2027 is read.")
    ] = None,
    decimal_separator: Annotated[
        Literal[".", ","] | None, typer.Option(help="How a spreadsheet's 1,350 is read.")
    ] = None,
    ignored_columns: Annotated[
        list[str] | None,
        typer.Option("--ignore-column", metavar="TITLE", help="A spreadsheet column to skip. Repeatable."),
    ] = None,
) -> None:
    """Send a file of invoices. Running it again is safe.

    It prints a result for each invoice, in the file's order. It waits two minutes for a server that is
    restarting, and stops waiting after two minutes without a new result. The exit codes are:

    \b
    - 0: Every invoice is CLEARED, or with --no-wait is stored.
    - 1: The command could not continue.
    - 3: An invoice is INVALID (not stored), a CONFLICT (its number has other content) or REJECTED.
    - 4: An invoice is stored, and has no final result yet. The server continues with it.
    """
    url = url.strip() or os.environ.get("FISCALFLOW_URL", "").strip() or DEFAULT_URL
    counts: Counter[str] = Counter()
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    submission, total = None, None
    if file.suffix.lower() in _SPREADSHEET_SUFFIXES:
        options = ReadOptions(sheet_name, date_order, decimal_separator, tuple(ignored_columns or ()))
        submission = SpreadsheetSubmission(file, options, report_path)
        total = len(submission.spreadsheet)
        for notice in submission.spreadsheet.list_notices():
            print_stderr(notice)
    elif report_path or sheet_name or date_order or decimal_separator or ignored_columns:
        raise CommandError(f"{file} is read as JSON, but an option for .csv and .xlsx files is given.")
    elif file.is_file():
        # A first pass detects a wrong encoding before anything is sent. A pipe can be read only once.
        total = sum(1 for _ in iter_entries(file))
    format_result = (
        _format_json_line if as_json else partial(_format_text_line, is_row=submission is not None)
    )

    async with AsyncExitStack() as stack:
        transports = [
            await stack.enter_async_context(aclosing(HttpTransport())) for _ in range(CONNECTION_COUNT)
        ]
        client = InvoiceClient(transports[0], url, key)
        submitter = BatchSubmitter([*map(client.copy_with_transport, transports)], wait, retry_rejected)
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        ) as progress:
            task = progress.add_task("Invoices", total=total)

            def report_results(results: list[EntryResult]) -> None:
                counts.update(result.status for result in results)
                if submission:
                    for result in results:
                        submission.annotate_result(result)
                text = "\n".join(map(format_result, results))
                if console.is_terminal and sys.stdout.isatty():
                    console.out(text, highlight=False)  # Prints above the progress bar.
                else:
                    typer.echo(text)
                progress.advance(task, len(results))

            entries = submission.iter_entries() if submission else iter_entries(file)
            await submitter.submit_entries(entries, report_results)

    if not counts:
        raise CommandError(f"{file} holds no invoice.")
    print_stderr(
        f"Of {counts.total():,}: " + ", ".join(f"{n:,} {status}" for status, n in counts.most_common())
    )
    if submission and (message := submission.write_error_report()):
        print_stderr(message)
    if any(counts[status] for status in ERROR_STATUSES):
        raise typer.Exit(EXIT_NEEDS_CORRECTION)
    if wait and counts["CLEARED"] < counts.total():
        print_stderr(
            "The rest are stored, and the server is processing them. Run this again for their status."
        )
        raise typer.Exit(EXIT_RESULTS_PENDING)


def _format_json_line(result: EntryResult) -> str:
    # The standard encoder escapes every control character that a terminal might interpret.
    return json.dumps(msgspec.to_builtins(result))


def _format_text_line(result: EntryResult, is_row: bool) -> str:
    position = f"{'row' if is_row else 'line'} {result.line}"
    if not is_row and result.line != result.index + 1:
        # An array may be on one line, so the line number alone can be ambiguous.
        position += f" [{result.index}]"
    warnings = result.warnings and f"Warning: {format_diagnostics(result.warnings)}"
    parts = (position, result.status, result.invoice_number, result.id, result.error_message, warnings)
    return escape_control_characters("  ".join(part for part in parts if part))
