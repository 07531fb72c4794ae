"""`fiscalflow edge dlq`."""

__lazy_modules__ = ["edge_agent.storage", "fiscalflow.cli.edge.listing", "fiscalflow.runtime.edge_buffer"]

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

app = AsyncTyper("dlq", help="Receipts that the cloud did not accept.")


@app.async_command("list")
async def list_dead_letters(data: EdgeDataOption = None) -> None:
    """Show each dead letter with the cloud's last response."""
    async with open_existing_buffer(data) as buffer:
        print_receipts(
            buffer,
            operator_actions.iter_dead_letters(buffer),
            lambda receipt: f"reason=max_retries  attempts={receipt.attempts}  {receipt.last_error}",
            "The dead-letter queue is empty.",
        )


@app.async_command("retry")
async def retry_dead_letters(
    id: OptionalReceiptIdArgument = None,
    select_all: Annotated[bool, typer.Option("--all", help="Every dead letter.")] = False,
    data: EdgeDataOption = None,
) -> None:
    """Upload a dead letter again, with its attempt count reset. It is never signed twice."""
    require_id_or_all(id, select_all)
    async with open_existing_buffer(data) as buffer:
        if id:
            await operator_actions.retry_dead_letter(buffer, id)
            typer.echo("Queued for upload again.")
        else:
            typer.echo(f"Queued for upload again: {await operator_actions.retry_all_dead_letters(buffer)}")


@app.async_command("resolve")
async def resolve_dead_letter(id: ReceiptIdArgument, note: NoteOption, data: EdgeDataOption = None) -> None:
    """Remove a dead letter from the queue without uploading it.

    With `signer = "cloud"`, an unsigned sale becomes `unknown`, as the cloud may have stored it.
    """
    async with open_existing_buffer(data) as buffer:
        await operator_actions.resolve_dead_letter(buffer, id, note)
        typer.echo("Resolved. It stays in the buffer and is not uploaded.")
