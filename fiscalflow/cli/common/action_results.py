"""Prints the results of an action on documents."""

from collections.abc import Sequence

import msgspec
import typer

from fiscalflow.cli.common.terminal import print_json, print_line
from services.actions import ActionResult


def print_results(
    match_count: int, results: Sequence[ActionResult], past_participle: str, *, as_json: bool
) -> None:
    """Print the results, and exit with 1 unless every outcome is "done"."""
    unsuccessful = [result for result in results if result.outcome != "done"]
    if as_json:
        print_json(
            {
                "matched": match_count,
                "done": len(results) - len(unsuccessful),
                "results": msgspec.to_builtins(results),
            }
        )
    else:
        for result in unsuccessful:
            print_line(f"{result.id} {result.number}: {result.message}")
        print_line(f"{format_document_count(len(results) - len(unsuccessful))} {past_participle}.")
    if unsuccessful:
        raise typer.Exit(1)


def format_document_count(document_count: int) -> str:
    return f"{document_count:,} document{'' if document_count == 1 else 's'}"
