"""Prints command output. User text is never interpreted as markup or as an escape sequence."""

__lazy_modules__ = ["json", "rich.cells"]


import json
from collections.abc import Mapping, Sequence

import typer
from rich.cells import cell_len

from fiscalflow.escaping import escape_control_characters


def print_line(text: object) -> None:
    typer.echo(escape_control_characters(text))


def print_stderr(text: object) -> None:
    """Print to standard error, so that standard output contains only the result."""
    typer.echo(escape_control_characters(text), err=True)


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, default=str))


def print_rows(rows: Sequence[Mapping[str, object]], *, as_json: bool, empty_message: str) -> None:
    if as_json:
        print_json(rows)
    elif not rows:
        print_line(empty_message)
    else:
        headings = [name.replace("_", " ").upper() for name in rows[0]]
        print_table(
            [headings, *([_format_cell(value) for value in row.values()] for row in rows)], len(headings)
        )


def print_table(lines: Sequence[Sequence[str]], text_column_count: int) -> None:
    """Print a table, right-aligning the columns after the first `text_column_count`.

    Rich's table is not used: it truncates IDs, and takes a minute to render a month's report.
    """
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad_cell(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column < text_column_count else padding + cell

    typer.echo("\n".join("  ".join(pad_cell(*cell) for cell in enumerate(line)).rstrip() for line in lines))


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else escape_control_characters(value)
