"""`fiscalflow rebuild`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "services.maintenance.rebuild",
    "services.projection_repair",
]

import logging
from typing import Annotated

import typer

from fiscalflow.cli.common.filters import FilterOptions, parse_filters, resolve_document
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, IdsArgument, JsonOption
from fiscalflow.cli.common.progress import estimate_document_count, show_progress
from fiscalflow.cli.common.store_factory import open_store
from fiscalflow.cli.common.terminal import print_json, print_line
from services.maintenance.rebuild import rebuild_all_projections, rebuild_projection
from services.projection_repair import RebuildState

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("rebuild")
async def rebuild_projections(
    identifiers: IdsArgument = None,
    data: DataOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from where the last rebuild stopped.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Rebuild projections from the streams, for these documents or all. The service may be running.

    It also repairs the counts, the search index and damaged indexes. Listings work throughout, and nothing is
    sent. If a document's projection is lost, give its ID, not its number.
    """
    async with open_store(data) as store:
        if identifiers:
            result, filters = RebuildState(), await parse_filters(store, FilterOptions())
            for summary in [await resolve_document(store, filters, identifier) for identifier in identifiers]:
                await rebuild_projection(store, summary.tenant, summary.id, result)
        else:
            with show_progress(await estimate_document_count(store)) as progress:
                result = await rebuild_all_projections(store, resume=resume, progress=progress)
    if as_json:
        print_json(
            {
                "documents": result.documents,
                "written": result.written,
                "removed": result.removed,
                "repaired": result.repaired,
                "unreadable": result.unreadable,
            }
        )
    else:
        print_line(
            f"Documents read: {result.documents:,}. Projections written: {result.written:,}."
            f" Wrong ones removed: {result.removed:,}."
        )
        if result.repaired:
            print_line(
                f"Damaged pages, missing records and missing intake rows repaired: {result.repaired:,}."
            )
        for id in result.unreadable:
            print_line(f"The stored data of document {id} is damaged. Run `fiscalflow verify`.")
    if result.unreadable:
        raise typer.Exit(1)
