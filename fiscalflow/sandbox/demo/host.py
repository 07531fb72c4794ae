"""Runs the demo on one host, and defines its invoice scenarios."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from domain.errors import CommandError
from fiscalflow.runtime.host_api import serve_api
from fiscalflow.runtime.http_server import wait_for_stop_signal
from fiscalflow.runtime.settings import Settings
from fiscalflow.sandbox.demo.client import DemoClient, build_demo_invoice, console, print_heading
from fiscalflow.sandbox.demo.month_end import run_month_end_demo
from fiscalflow.sandbox.demo.shop import run_shop_demo
from fiscalflow.sandbox.demo.zatca_unit import run_edge_unit_demo

_BUYER = {
    "buyer_name": "Sample Stores",
    "buyer_tax_number": "399999999800003",
    "buyer_address": {
        "street": "King Fahd Road",
        "building_number": "2322",
        "district": "Olaya",
        "city": "Riyadh",
        "postal_code": "12222",
        "country": "SA",
    },
}


async def run_invoice_demo(client: DemoClient) -> None:
    print_heading("A standard invoice is cleared. The ERP sends it twice, and gets the same invoice back.")
    standard = build_demo_invoice("INV-1", "Office chair", "350.00", **_BUYER)
    await client.call_invoice_api("POST", body=standard)
    await client.wait_until_cleared(await client.call_invoice_api("POST", body=standard))

    print_heading("A simplified invoice is signed and reported.")
    await client.wait_until_cleared(
        await client.call_invoice_api("POST", body=build_demo_invoice("INV-2", "قهوة عربية", "18.00"))
    )

    print_heading("ZATCA rejects an invoice. Its correction keeps the number and takes the next ICV.")
    await client.inject_fault("reject")
    original = build_demo_invoice("INV-3", "Desk", "900.00", **_BUYER)
    rejected = await client.call_invoice_api("POST", body=original)
    await client.expect_status(rejected, "REJECTED")
    corrected = original | {"buyer_name": "Sample Stores Company"}
    await client.wait_until_cleared(
        await client.call_invoice_api("POST", f"/{rejected['id']}/retry", corrected)
    )

    print_heading(
        "ZATCA books an invoice, and its response is lost. The same bytes are resent automatically."
    )
    await client.inject_fault("lose_answer")
    unconfirmed = await client.call_invoice_api(
        "POST", body=build_demo_invoice("INV-4", "Bookshelf", "420.00", **_BUYER)
    )
    await client.expect_status(unconfirmed, "FAILED")
    await client.wait_until_cleared(unconfirmed)

    print_heading("The simulated ZATCA's own ledger")
    bookings = (await client.request_json("GET", f"{client.simulator_url}/control/zatca/ledger"))["bookings"]
    for booking in bookings:
        console.print(
            f"  {booking['invoice_number']}  ICV {booking['icv']}  {booking['flow']:9}  {booking['hash']}"
        )
    booking_counts = Counter(booking["invoice_number"] for booking in bookings)
    if booking_counts != Counter(("INV-1", "INV-2", "INV-3", "INV-4")):
        raise CommandError(
            f"Each invoice should be booked once, but the ledger holds {dict(booking_counts)}."
        )
    console.print("  Each invoice was booked exactly once.", style="bold green")


async def serve_demo_console(client: DemoClient) -> None:
    print_heading("Two invoices are left for you: one has failed, and one breaks a tax rule.")
    await client.inject_fault("status", status=413)
    failed = await client.call_invoice_api("POST", body=build_demo_invoice("INV-5", "تمر سكري", "45.00"))
    await client.expect_status(failed, "FAILED")
    mistyped = build_demo_invoice("INV-6", "Filing cabinet", "610.00", **_BUYER) | {"total_amount": "1430.00"}
    await client.expect_status(await client.call_invoice_api("POST", body=mistyped), "REJECTED")
    console.print(f"  Sign in with the key {client.api_key}")
    console.print("  Ctrl-C stops it, and deletes the demo's data.")
    console.print(f"  The console is on {client.api_url}/console", style="bold")
    await wait_for_stop_signal()


async def run_host_demo(*, keep: bool = False, output_directory: Path | None = None) -> None:
    """Run every scenario. Without `output_directory`, the files that they write are temporary."""
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="fiscalflow-demo-") as directory:
        # Built without validation, which would also read the user's own settings.
        settings = Settings.model_construct(
            data=Path(directory),
            checkpoint_directory=Path(directory, "checkpoints"),
            port=0,
            backoff_first_seconds=0.5,
        )
        async with serve_api(settings, sandbox=True) as api_url, aiohttp.ClientSession() as session:
            client = DemoClient.from_sandbox_file(session, api_url, settings.data / "sandbox.json")
            await run_invoice_demo(client)
            await run_month_end_demo(client, output_directory or settings.data)
            await run_edge_unit_demo(client)
            await run_shop_demo(client)
            if output_directory:
                print_heading(f"The spreadsheet, the PDF and the VAT return are in {output_directory}.")
            if keep:
                await serve_demo_console(client)
