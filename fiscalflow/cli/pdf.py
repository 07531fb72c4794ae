"""`fiscalflow pdf`."""

__lazy_modules__ = [
    "asyncio",
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "projections.summary",
    "services.container",
    "services.cpu_pool",
    "services.document_reader",
    "services.printing.errors",
    "services.printing.invoices",
    "services.printing.rendering",
    "services.queries.report",
    "services.queries.search",
]

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Annotated, Literal

import typer

from domain.errors import CommandError
from fiscalflow.cli.common.filters import FilterOptions, parse_filters, resolve_document
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    DataOption,
    DateFromOption,
    DateToOption,
    EnvironmentFilterOption,
    LocationOption,
    StatesOption,
    TenantOption,
    parse_optional_path,
)
from fiscalflow.cli.common.progress import show_progress
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.cli.common.terminal import print_line, print_stderr
from projections.summary import Summary
from services.container import Services
from services.cpu_pool import CURRENT_POOL, MAX_WORKERS, CpuPool
from services.document_reader import load_document
from services.printing.errors import NotPrintableError
from services.printing.invoices import PrintedInvoice, format_print_error, print_invoice
from services.printing.rendering import Layout
from services.queries.report import CorruptDocumentError
from services.queries.search import DocumentFilter, iter_pages

MAX_CONCURRENT_JOBS = 32

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("pdf")
async def write_pdfs(
    identifier: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]", help="An ID or an invoice number. Default: all that match the filters."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            parser=parse_optional_path,
            help="A file, or a directory in which each file has ZATCA's name.",
        ),
    ] = None,
    layout: Annotated[
        Literal["a4", "receipt"],
        typer.Option(case_sensitive=False, help="a4, or receipt for an 80 mm thermal printer."),
    ] = "a4",
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    states: StatesOption = None,
    location: LocationOption = None,
    date_from: DateFromOption = None,
    date_to: DateToOption = None,
    search: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Words of the number or the buyer's name, a VAT number or a total."
        ),
    ] = None,
) -> None:
    """Write an invoice as PDF/A-3 with its XML attached, or write a directory of them.

    A standard invoice prints once it is cleared, a simplified one once it is signed, and a rejected one
    never. Files of the same name are overwritten. It lists the invoices that it skips, and exits with 1 if
    one of those is not rejected or dismissed.
    """
    if identifier is None and (output is None or output.suffix.lower() == ".pdf" or output.is_file()):
        raise CommandError("Specify an invoice's ID or number, or a directory with --output.")
    options = FilterOptions(
        tenant, environment, "invoice", location, date_from, date_to, states, search=search
    )
    async with open_services(data) as services:
        store = services.documents.context.store
        filters = await parse_filters(store, options)
        if identifier is not None:
            await _write_file(services, await resolve_document(store, filters, identifier), layout, output)
        elif output:
            await _write_directory(services, filters, layout, output)


async def _write_file(services: Services, summary: Summary, layout: Layout, output: Path | None) -> None:
    if summary.kind != "invoice":
        raise CommandError(f"{summary.id} is a {summary.kind}, and only an invoice has a PDF.")
    path = output or Path()
    if not path.parent.is_dir():
        raise CommandError(f"The directory {path.parent} does not exist. Create it, or specify another file.")
    printed = await _try_print_invoice(services, summary, layout)
    if isinstance(printed, str):
        raise CommandError(printed)
    if path.is_dir():
        path /= printed.file_name
    path.write_bytes(printed.pdf)
    print_line(f"Wrote {path}.")


async def _write_directory(
    services: Services, filters: list[DocumentFilter], layout: Layout, directory: Path
) -> None:
    """Write every printable invoice. Exit with 1 if one is skipped that is not rejected or dismissed."""
    directory.mkdir(parents=True, exist_ok=True)
    used_names: set[str] = set()
    file_count, has_missing_invoice = 0, False
    # One tenant gets half of a pool's workers, and here it may use every core.
    pool = CpuPool(2 * min(os.process_cpu_count() or 1, MAX_WORKERS))
    with closing(pool), CURRENT_POOL.set(pool), show_progress() as progress:
        async for summary, printed in _iter_printed_invoices(services, filters, layout):
            progress("Invoices", 1)
            if isinstance(printed, str):
                print_stderr(printed)
                has_missing_invoice |= summary.processing_state.state not in ("rejected", "dismissed")
                continue
            # ZATCA's name is not unique: A/1 and a-1 can have the same one.
            is_duplicate = printed.file_name.casefold() in used_names
            used_names.add(printed.file_name.casefold())
            parent = directory / summary.id if is_duplicate else directory
            parent.mkdir(exist_ok=True)
            (parent / printed.file_name).write_bytes(printed.pdf)
            file_count += 1
    print_line(f"Wrote {file_count:,} {'PDF' if file_count == 1 else 'PDFs'} to {directory}.")
    if has_missing_invoice:
        raise typer.Exit(1)


async def _iter_printed_invoices(
    services: Services, filters: list[DocumentFilter], layout: Layout
) -> AsyncIterator[tuple[Summary, PrintedInvoice | str]]:
    for document_filter in filters:
        async for summaries in iter_pages(services.documents.context.store, document_filter):
            for batch in batched(summaries, MAX_CONCURRENT_JOBS, strict=False):
                results = await asyncio.gather(
                    *(_try_print_invoice(services, item, layout) for item in batch)
                )
                for summary, printed in zip(batch, results, strict=True):
                    yield summary, printed


async def _try_print_invoice(services: Services, summary: Summary, layout: Layout) -> PrintedInvoice | str:
    """Return the PDF, or the message that says why there is none."""
    store = services.documents.context.store
    stored = await load_document(store, summary.tenant, summary.id)
    if stored is None:
        raise CorruptDocumentError(summary.id)
    try:
        return await print_invoice(store.records, services.accounts, stored.document, layout)
    except NotPrintableError as error:
        return format_print_error(stored.document, error)
