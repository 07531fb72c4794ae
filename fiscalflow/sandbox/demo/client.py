"""HTTP client and terminal output for the demo scenarios."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import aiohttp
from rich.console import Console
from rich.text import Text

from domain.errors import CommandError
from fiscalflow.runtime.wiring import utc_now

POLL_TIMEOUT_SECONDS = 60

console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass
class DemoClient:
    session: aiohttp.ClientSession
    api_url: str
    api_key: str
    edge_key: str
    simulator_url: str

    @classmethod
    def from_sandbox_file(cls, session: aiohttp.ClientSession, api_url: str, sandbox_file: Path) -> Self:
        sandbox = json.loads(sandbox_file.read_bytes())
        tenant = sandbox["tenants"][0]
        return cls(session, api_url, tenant["api_key"], tenant["edge_key"], sandbox["simulator"])

    async def request_json(self, method: str, url: str, body: object = None, key: str = "") -> Any:
        headers = {"X-API-Key": self.api_key, "Idempotency-Key": key}
        async with self.session.request(method, url, json=body, headers=headers) as response:
            if not response.ok:
                raise CommandError(f"{method} {url} returned {response.status}: {await response.text()}")
            return await response.json()

    async def download_file(self, route: str, path: Path) -> bytes:
        url = f"{self.api_url}/api/v1/{route}"
        async with self.session.get(url, headers={"X-API-Key": self.api_key}) as response:
            if not response.ok:
                raise CommandError(f"GET {url} returned {response.status}: {await response.text()}")
            path.write_bytes(content := await response.read())
        console.print(f"  Saved {path.name}, {len(content):,} bytes.")
        return content

    async def call_invoice_api(self, method: str, path: str = "", body: object = None) -> Any:
        return await self.request_json(method, f"{self.api_url}/api/v1/invoices{path}", body)

    async def inject_fault(self, kind: str, **options: object) -> None:
        await self.request_json(
            "POST", f"{self.simulator_url}/control/zatca/faults", {"kind": kind, **options}
        )

    async def expect_status(self, invoice: dict[str, Any], status: str) -> None:
        if invoice["status"] != status:
            await self.print_invoice(invoice)
            raise CommandError(f"{invoice['invoice_number']} should be {status}, but is {invoice['status']}.")

    async def poll_until(self, url: str, predicate: Callable[[Any], object]) -> Any:
        deadline = asyncio.get_running_loop().time() + POLL_TIMEOUT_SECONDS
        while not predicate(body := await self.request_json("GET", url)):
            if asyncio.get_running_loop().time() > deadline:
                raise CommandError(f"After {POLL_TIMEOUT_SECONDS} s, {url} still returns {body}")
            await asyncio.sleep(0.05)
        return body

    async def wait_until_cleared(self, invoice: dict[str, Any]) -> None:
        invoice = await self.poll_until(
            f"{self.api_url}/api/v1/invoices/{invoice['id']}", lambda current: current["success"]
        )
        await self.print_invoice(invoice)

    async def print_invoice(self, invoice: dict[str, Any]) -> None:
        await self.print_timeline(f"invoices/{invoice['id']}")
        state = invoice["authority_status"] or invoice["status"]
        outcome = (
            f"  {invoice['invoice_number']}: {state}, ICV {invoice['icv']}, {invoice['total_amount']} SAR"
        )
        console.print(outcome, style="green" if invoice["success"] else "red")

    async def print_timeline(self, document: str) -> None:
        events = (await self.request_json("GET", f"{self.api_url}/api/v1/{document}/events"))["events"]
        start = datetime.fromisoformat(events[0]["at"])
        for event in events:
            elapsed_seconds = (datetime.fromisoformat(event["at"]) - start).total_seconds()
            name = event["type"].removeprefix("workflow.").removesuffix(".v1")
            console.print(
                Text.assemble(
                    (f"  {elapsed_seconds:6.3f} s  ", "dim"), (f"{name:20} ", "cyan"), event["summary"]
                )
            )


def build_demo_invoice(number: str, item: str, price: str, **buyer: object) -> dict[str, Any]:
    line = {"name": item, "quantity": 2, "unit_price": price, "tax_rate": 15}
    issued_at = utc_now().isoformat(timespec="seconds")
    return {"invoice_number": number, "invoice_date": issued_at, **buyer, "line_items": [line]}


def print_heading(title: str) -> None:
    console.print(f"\n{title}", style="bold")


@contextmanager
def suppress_alert_logs() -> Iterator[None]:
    """Disable the agent's alert log, because the demo causes those failures deliberately."""
    logger = logging.getLogger("edge_agent.alerts")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
