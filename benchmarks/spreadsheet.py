"""Times `fiscalflow submit` of the same invoices as JSON Lines, CSV and xlsx, each into an empty store.

Usage: python -m benchmarks.spreadsheet [ROW_COUNT]
"""

import json
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from adapters.spreadsheets.csv_format import render_csv
from adapters.spreadsheets.xlsx_writer import SheetContent, render_xlsx
from benchmarks import engines, work
from benchmarks.commands import run_command
from benchmarks.harness import fetch_json, get_cpu_seconds, print_report, require
from domain.zatca.fields import RIYADH

DEFAULT_ROW_COUNT = 100_000
LINES_PER_INVOICE = 5

_HEADER = [
    *("invoice_number", "invoice_date", "item_name", "quantity", "unit_price", "tax_rate"),
    *("buyer_name", "buyer_tax_number", *(f"buyer_{name}" for name in work.BUYER["buyer_address"])),
]


def iter_rows(invoices: list[dict[str, Any]]) -> Iterator[list[Any]]:
    """Yield rows as an ERP exports them, with the date and the buyer repeated in each."""
    for invoice in invoices:
        issued_at = datetime.fromisoformat(invoice["invoice_date"]).astimezone(RIYADH).replace(tzinfo=None)
        buyer = [invoice["buyer_name"], invoice["buyer_tax_number"], *invoice["buyer_address"].values()]
        for line in invoice["line_items"]:
            amounts = [float(line[name]) for name in ("quantity", "unit_price", "tax_rate")]
            yield [invoice["invoice_number"], issued_at, line["name"], *amounts, *buyer]


def measure_load(path: Path, invoice_count: int) -> dict[str, float]:
    with (
        TemporaryDirectory() as directory,
        engines.run_stub() as stub_port,
        engines.run_fiscalflow(Path(directory), stub_port) as engine,
    ):
        url, key = f"http://127.0.0.1:{engine.port}", engine.headers["X-API-Key"]
        cpu_seconds_before = get_cpu_seconds(*engine.pids)
        result = run_command("submit", path, "--url", url, FISCALFLOW_API_KEY=key)
        require(
            fetch_json(stub_port, "GET", "/counts") == {"cleared": invoice_count},
            f"the stub did not clear {invoice_count} invoices from {path.name}",
        )
        return {
            "seconds": result.seconds,
            "command_cpu_seconds": result.cpu_seconds,
            "server_cpu_seconds": get_cpu_seconds(*engine.pids) - cpu_seconds_before,
            "command_megabytes": result.megabytes,
        }


def main(row_count: int) -> None:
    invoices = [
        work.build_invoice(number, LINES_PER_INVOICE) | work.BUYER
        for number in range(row_count // LINES_PER_INVOICE)
    ]
    contents = {
        "jsonl": "".join(json.dumps(invoice, ensure_ascii=False) + "\n" for invoice in invoices).encode(),
        "csv": render_csv([_HEADER, *iter_rows(invoices)]),
        "xlsx": render_xlsx(SheetContent("Invoices", _HEADER, iter_rows(invoices))),
    }
    loads = {}
    with TemporaryDirectory() as directory:
        for suffix, content in contents.items():
            path = Path(directory, f"invoices.{suffix}")
            path.write_bytes(content)
            loads[suffix] = measure_load(path, len(invoices))
    ratios = {suffix: loads["jsonl"]["seconds"] / loads[suffix]["seconds"] for suffix in ("csv", "xlsx")}
    print_report(ratios, rows=row_count, **loads)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_ROW_COUNT)
