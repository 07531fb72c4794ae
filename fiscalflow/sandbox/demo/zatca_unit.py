"""Demo scenario: an edge unit signs invoices while the cloud is unreachable, and across a restart."""

from typing import Any

from domain.errors import CommandError
from domain.zatca.signing import FIRST_PIH
from fiscalflow.runtime.edge import serve_agent
from fiscalflow.runtime.zatca_unit import onboard_edge_unit
from fiscalflow.sandbox.demo.client import DemoClient, build_demo_invoice, console, print_heading
from fiscalflow.sandbox.demo.shop import CloudProxy, configure_demo_agent
from fiscalflow.sandbox.tenants import OTP, SELLERS

_GOODS = (("قهوة عربية", "18.00"), ("تمر سكري", "23.00"), ("خبز تميس", "3.00"))


async def run_edge_unit_demo(client: DemoClient) -> None:
    proxy = CloudProxy(client.api_url)
    async with configure_demo_agent(proxy, client) as settings:
        direct_settings = settings.model_copy(update={"cloud": client.api_url})
        await onboard_edge_unit(direct_settings, next(iter(SELLERS.values())), OTP, sandbox=True)

        print_heading(
            "A Saudi edge unit signs on its own chain while the cloud is down, and is restarted midway."
        )
        async with serve_agent(settings, sandbox=True) as edge_unit_url:
            signed = [await _issue_invoice(client, edge_unit_url, number) for number in (1, 2)]
        async with serve_agent(settings, sandbox=True) as edge_unit_url:
            signed.append(await _issue_invoice(client, edge_unit_url, 3))

            print_heading("The cloud is back. It verifies the edge unit's bytes, and reports them unchanged.")
            proxy.is_online = True
            for signed_invoice in signed:
                await client.poll_until(
                    f"{edge_unit_url}/api/v1/invoices/{signed_invoice['id']}",
                    lambda current: current["success"],
                )
    await client.wait_until_cleared(signed[0])

    bookings = (await client.request_json("GET", f"{client.simulator_url}/control/zatca/ledger"))["bookings"]
    chain = sorted(
        (booking["icv"], booking["pih"], booking["hash"])
        for booking in bookings
        if booking["invoice_number"].startswith("TILL")
    )
    hashes = [signed_invoice["hash"] for signed_invoice in signed]
    if chain != list(zip((1, 2, 3), [FIRST_PIH, *hashes[:-1]], hashes, strict=True)):
        raise CommandError(f"The edge unit signed {hashes}, but the ledger holds {chain}.")
    console.print(
        "  The ledger holds ICVs 1 to 3 of the edge unit, once each and unbroken.", style="bold green"
    )


async def _issue_invoice(client: DemoClient, edge_unit_url: str, number: int) -> Any:
    signed = await client.request_json(
        "POST", f"{edge_unit_url}/api/v1/invoices", build_demo_invoice(f"TILL-{number}", *_GOODS[number - 1])
    )
    console.print(
        f"  TILL-{number}: ICV {signed['icv']}, {signed['total_amount']} SAR, QR {signed['qr'][:32]}…"
    )
    return signed
