"""The options and arguments that the `fiscalflow edge` commands share."""

__lazy_modules__ = ["edge_agent.settings"]

from pathlib import Path
from typing import Annotated

import typer

from edge_agent.settings import EdgeSettings
from fiscalflow.cli.common.options import parse_data_flag


def _parse_edge_data(text: str) -> Path | None:
    return parse_data_flag(text, EdgeSettings.database_file)


EdgeDataOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", parser=_parse_edge_data, help="The agent's directory. Default: ./edge-data"),
]
ReceiptIdArgument = Annotated[str, typer.Argument(metavar="ID", help="The receipt_id.")]
OptionalReceiptIdArgument = Annotated[str | None, typer.Argument(metavar="[ID]", help="The receipt_id.")]
NoteOption = Annotated[str, typer.Option(help="The operator and the reason. Stored with the receipt.")]


def require_id_or_all(id: str | None, select_all: bool) -> None:
    if select_all == bool(id):
        raise typer.BadParameter("Give either an ID or --all.")
