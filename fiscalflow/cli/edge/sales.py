"""`fiscalflow edge sales`."""

__lazy_modules__ = ["edge_agent.storage", "fiscalflow.cli.edge.listing", "fiscalflow.runtime.edge_buffer"]

from datetime import datetime
from typing import Annotated

import typer

from edge_agent.storage import operator_actions
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.edge.listing import print_receipts
from fiscalflow.cli.edge.options import (
    EdgeDataOption,
    NoteOption,
    OptionalReceiptIdArgument,
    ReceiptIdArgument,
    require_id_or_all,
)
from fiscalflow.runtime.edge_buffer import open_existing_buffer

app = AsyncTyper("sales", help="Sales that are not signed: waiting, refused or in doubt.")


@app.async_command("list")
async def list_unsigned_sales(data: EdgeDataOption = None) -> None:
    """Show each sale that is not signed, and why."""
    async with open_existing_buffer(data) as buffer:
        print_receipts(
            buffer,
            operator_actions.iter_unsigned_sales(buffer),
            lambda receipt: receipt.reason or "",
            "No sale waits or needs an operator.",
        )


@app.async_command("signed")
async def mark_signed(
    note: NoteOption,
    id: OptionalReceiptIdArgument = None,
    select_all: Annotated[
        bool, typer.Option("--all", help="Every held sale that has a likely document.")
    ] = False,
    number: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**32 - 1, help="The fiscal document's number (ФД). Default: the likely document."
        ),
    ] = None,
    sign: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Its fiscal sign (ФП).")] = None,
    time: Annotated[
        datetime | None,
        typer.Option(
            formats=["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%d.%m.%y %H:%M"],
            help='Its time, such as "02.01.27 12:30".',
        ),
    ] = None,
    fn_number: Annotated[str | None, typer.Option(help="Its fiscal drive (ФН).")] = None,
    shift_number: Annotated[int | None, typer.Option(min=1, help="Its shift.")] = None,
    receipt_number: Annotated[int | None, typer.Option(min=1, help="Its number in the shift.")] = None,
    rn_kkt: Annotated[
        str | None,
        typer.Option(help="The register's registration number (РН ККТ). Default: as on the last receipt."),
    ] = None,
    inn: Annotated[
        str | None, typer.Option(help="The seller's INN. Default: as on the last receipt.")
    ] = None,
    data: EdgeDataOption = None,
) -> None:
    """Settle a sale that is in doubt or refused: the register did sign it, as this document.

    Use it too for a refused sale that was signed by hand on the register. It is refused if another sale has
    that document.
    """
    require_id_or_all(id, select_all)
    fiscal_document = None
    if id and number and sign is not None and time:
        fiscal_document = operator_actions.ManualFiscalDocument(
            number, sign, time, receipt_number, rn_kkt, inn, fn_number, shift_number
        )
    elif any((number, sign is not None, time, fn_number, shift_number, receipt_number, rn_kkt, inn)):
        raise typer.BadParameter("To name a document, give an ID, --number, --sign and --time.")
    async with open_existing_buffer(data) as buffer:
        if id:
            await operator_actions.mark_signed(buffer, id=id, manual_document=fiscal_document, note=note)
            typer.echo("Recorded as signed.")
        else:
            typer.echo(f"Recorded as signed: {await operator_actions.mark_held_signed(buffer, note)}")


@app.async_command("unsigned")
async def mark_unsigned(
    note: NoteOption,
    id: OptionalReceiptIdArgument = None,
    select_all: Annotated[bool, typer.Option("--all", help="Every held sale.")] = False,
    data: EdgeDataOption = None,
) -> None:
    """Settle a sale in doubt: the register did not sign it, so sign it now.

    A mistake doubles the sale, so it is refused while the register could still tell.
    """
    require_id_or_all(id, select_all)
    async with open_existing_buffer(data) as buffer:
        if id:
            await operator_actions.mark_unsigned(buffer, id, note)
            typer.echo("Queued for signing.")
        else:
            typer.echo(f"Queued for signing: {await operator_actions.mark_held_unsigned(buffer, note)}")


@app.async_command("dismiss")
async def dismiss_sale(id: ReceiptIdArgument, note: NoteOption, data: EdgeDataOption = None) -> None:
    """Dismiss a refused or waiting sale. The agent will never sign it.

    If money changed hands, the sale still needs a receipt.
    """
    async with open_existing_buffer(data) as buffer:
        await operator_actions.dismiss_sale(buffer, id, note)
        typer.echo("Dismissed. The agent will not have it signed.")


@app.async_command("acknowledge")
async def acknowledge_sale(id: ReceiptIdArgument, note: NoteOption, data: EdgeDataOption = None) -> None:
    """Clear the alert about a dismissed sale that the cloud nevertheless signed."""
    async with open_existing_buffer(data) as buffer:
        await operator_actions.acknowledge_signed_sale(buffer, id, note)
        typer.echo("Recorded. It stays signed.")
