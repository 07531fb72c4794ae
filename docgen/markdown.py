"""Formats Markdown."""

import re
from collections.abc import Iterable, Sequence

MISSING_DESCRIPTION = "**Undocumented**"


def format_code(*values: object) -> str:
    return ", ".join(f"`{value}`" for value in values)


def format_link(heading: str) -> str:
    """Return a link to `heading` on the same page."""
    return f"[{heading}](#{re.sub(r'[^\w -]', '', heading).lower().replace(' ', '-')})"


def format_description(text: str | None) -> str:
    # Click does not rewrap a paragraph that follows a backspace character.
    return text.replace("\b\n", "").strip() if text else MISSING_DESCRIPTION


def format_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table without its empty columns, or "" if there are no rows."""
    columns = [column for column in zip(titles, *rows, strict=True) if any(column[1:])]
    lines = [f"| {' | '.join(map(_format_cell, row))} |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


def _format_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
