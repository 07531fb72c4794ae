"""Demo scenario: a spreadsheet is submitted, then an invoice's PDF and the VAT return are downloaded."""

import asyncio
import os
import sys
from decimal import Decimal
from pathlib import Path
from typing import Any

from domain.errors import CommandError
from domain.zatca.fields import RIYADH
from fiscalflow.runtime.wiring import utc_now
from fiscalflow.sandbox.demo.client import DemoClient, console, print_heading

_SPREADSHEET = """\
Sales of {today}
Invoice No;Date;Item;Qty;Unit Price;VAT %;Tax Category;Exemption Code;Invoice Type;\
Original Invoice Number;Reason;Customer;Buyer Tax Number;\
Buyer Street;Buyer Building Number;Buyer District;Buyer City;Buyer Postal Code
S-1;{today};Standing desk;2;1.350,00;15%;;;;;;{buyer}
S-1;{today};كرسي مكتب;٤;350,00;15%
S-2;{today};Paracetamol 500 mg;30;12,50;0%;Z;VATEX-SA-35;;;;{buyer}
S-3;{today};كرسي مكتب;1;350,00;15%;;;Credit note;S-1;One chair was returned;{buyer}
S-4;03/04/2026;Desk lamp;1;95,00;15%
"""
_BUYER_CELLS = "Sample Stores;399999999800003;King Fahd Road;2322;Olaya;Riyadh;12222"
_PREVIEW_COLUMN_COUNT = 6


async def run_month_end_demo(client: DemoClient, output_directory: Path) -> None:
    print_heading("A finance team submits a spreadsheet. One date is ambiguous, so its row is returned.")
    content = _SPREADSHEET.format(today=utc_now().astimezone(RIYADH).date(), buyer=_BUYER_CELLS)
    (output_directory / "sales.csv").write_text(content, encoding="utf-8-sig")
    for line in content.splitlines():
        console.print("  " + ";".join(line.split(";")[:_PREVIEW_COLUMN_COUNT]), style="dim")
    results = await _submit_spreadsheet(client, output_directory)
    if [result[2] for result in results] != ["CLEARED", "CLEARED", "CLEARED", "INVALID"]:
        raise CommandError("S-1 to S-3 should be CLEARED, and S-4 INVALID.")

    print_heading("S-1 is printed in Arabic and English, as a PDF/A-3 with its legal XML attached.")
    pdf = await client.download_file(f"invoices/{results[0][4]}/pdf", output_directory / "S-1.pdf")
    if not pdf.startswith(b"%PDF-"):
        raise CommandError("S-1.pdf is not a PDF.")

    print_heading("The VAT return of all the invoices so far, in riyals")
    boxes = (await client.request_json("GET", f"{client.api_url}/api/v1/vat-return"))["boxes"]
    _print_boxes(boxes)
    await client.download_file("vat-return?format=xlsx", output_directory / "vat-return.xlsx")
    await _check_vat_against_ledger(client, Decimal(boxes[-1]["vat"]))


async def _submit_spreadsheet(client: DemoClient, directory: Path) -> list[list[str]]:
    """Run `fiscalflow submit`, print its output, and return the words of each result."""
    arguments = ("submit", "sales.csv", "--errors", "sales.errors.csv")
    console.print(f"  $ fiscalflow {' '.join(arguments)}", style="cyan")
    variables = {"FISCALFLOW_URL": client.api_url, "FISCALFLOW_API_KEY": client.api_key, "PYTHONUTF8": "1"}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fiscalflow", *arguments),
        cwd=directory,
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    lines = (await process.communicate())[0].decode().splitlines()
    for line in lines:
        console.print(f"  {line}")
    return [line.split() for line in lines if line.startswith("row ")]


def _print_boxes(boxes: list[dict[str, Any]]) -> None:
    heading = {"box": "", "name": "", "amount": "Amount", "adjustment": "Adjustment", "vat": "VAT"}
    for box in (heading, *boxes):
        console.print("  {box:1}  {name:44}{amount:>9}{adjustment:>12}{vat:>9}".format_map(box))


async def _check_vat_against_ledger(client: DemoClient, return_vat: Decimal) -> None:
    bookings = (await client.request_json("GET", f"{client.simulator_url}/control/zatca/ledger"))["bookings"]
    ledger_vat = sum(
        Decimal(booking["tax"]) * (-1 if booking["invoice_type"] == "381" else 1) for booking in bookings
    )
    if return_vat != ledger_vat:
        raise CommandError(f"The return's VAT is {return_vat}, but the ledger's is {ledger_vat}.")
    console.print("  Its VAT equals the VAT in the simulated ZATCA's ledger.", style="bold green")
