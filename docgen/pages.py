"""The list of generated pages."""

from collections.abc import Callable, Iterator

from docgen import commands, events, http_api, metrics, requests, settings, simulators
from docgen.source import PROJECT_ROOT

REFERENCE_DIRECTORY = PROJECT_ROOT / "docs" / "reference"

_NOTICE = "<!-- Generated from the code by `make docs`. Edit the descriptions there, not this file. -->"
_PAGES: dict[str, tuple[str, Callable[[], Iterator[str]]]] = {
    "commands.md": ("Commands", commands.render_commands),
    "settings.md": ("Settings", settings.render_settings),
    "invoice-fields.md": ("Saudi invoice fields and codes", requests.render_invoice_fields),
    "sale-fields.md": ("Russian sale fields and codes", requests.render_sale_fields),
    "spreadsheet-columns.md": ("Spreadsheet columns", requests.render_spreadsheet_columns),
    "http-api.md": ("HTTP API", http_api.render_http_api),
    "events.md": ("Events", events.render_events),
    "metrics.md": ("Metrics and alerts", metrics.render_metrics),
    "simulators.md": ("Simulators", simulators.render_simulators),
}


def render_pages() -> dict[str, str]:
    """Return each page's Markdown by its file name."""
    return {
        file_name: "\n\n".join(filter(None, [f"# {title}", _NOTICE, *render_blocks()])) + "\n"
        for file_name, (title, render_blocks) in _PAGES.items()
    }
