"""Demo scenario: a shop sells while the cloud is unreachable, and a register response is lost."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from domain.errors import CommandError
from domain.russia import TaxSystem
from edge_agent.register.shtrih.commands import CommandCode
from edge_agent.settings import EdgeSettings
from fiscalflow.runtime.edge import serve_agent
from fiscalflow.sandbox.demo.cashier_day import run_cashier_day
from fiscalflow.sandbox.demo.client import DemoClient, console, print_heading, suppress_alert_logs
from simulators.register import Fault, Model, RegisterFaultKind, RegisterSimulator, serve_tcp
from simulators.web_requests import WebRequestsSimulator
from simulators.web_requests.server import serve_web_requests

_GOODS = (("Чай", "120.00"), ("Хлеб ржаной", "64.50"), ("Сыр «Горный»", "389.90"))


class CloudProxy:
    """A TCP proxy from the shop to the cloud. It closes every connection unless `is_online` is set."""

    def __init__(self, cloud_url: str) -> None:
        self._port = urlsplit(cloud_url).port
        self.is_online = False
        self._writers: list[asyncio.StreamWriter] = []

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        async with await asyncio.start_server(self._forward_connection, "127.0.0.1") as server:
            try:
                yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            finally:
                # Otherwise the standard event loop's server waits for the agent's idle connections.
                for writer in self._writers:
                    writer.close()

    async def _forward_connection(
        self, shop_reader: asyncio.StreamReader, shop_writer: asyncio.StreamWriter
    ) -> None:
        if self.is_online:
            cloud_reader, cloud_writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._writers += [shop_writer, cloud_writer]
            await asyncio.gather(
                _copy_stream(shop_reader, cloud_writer), _copy_stream(cloud_reader, shop_writer)
            )
        shop_writer.close()


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
    writer.close()


@asynccontextmanager
async def configure_demo_agent(
    proxy: CloudProxy, client: DemoClient, **overrides: Any
) -> AsyncIterator[EdgeSettings]:
    """Yield settings for a new agent that reaches the cloud through `proxy`, with short intervals."""
    with suppress_alert_logs(), TemporaryDirectory(prefix="fiscalflow-demo-") as directory:
        async with proxy.serve() as cloud_url:
            # Built without validation, which would also read the user's own settings.
            yield EdgeSettings.model_construct(
                data=Path(directory, "data"),
                checkpoint_directory=Path(directory, "checkpoints"),
                port=0,
                cloud=cloud_url,
                key=SecretStr(client.edge_key),
                sync_seconds=0.05,
                watch_seconds=0.2,
                heartbeat_seconds=0.3,
                backoff_max_seconds=0.1,
                breaker_open_seconds=0.1,
                **overrides,
            )


async def run_shop_demo(client: DemoClient) -> None:
    await _run_offline_demo(client)
    register, proxy = (
        WebRequestsSimulator(Model(drive_serial="9999078900000002", opening_cash=0)),
        CloudProxy(client.api_url),
    )
    proxy.is_online = True
    async with (
        serve_web_requests(register) as register_url,
        configure_demo_agent(
            proxy, client, register_driver="atol", register_url=register_url, tax_system=TaxSystem.GENERAL
        ) as settings,
        serve_agent(settings) as agent_url,
    ):
        await run_cashier_day(client, agent_url, register)


async def _run_offline_demo(client: DemoClient) -> None:
    register, proxy = RegisterSimulator(), CloudProxy(client.api_url)
    async with (
        serve_tcp(register) as port,
        configure_demo_agent(proxy, client, register_port=port, tax_system=TaxSystem.GENERAL) as settings,
        serve_agent(settings) as agent_url,
    ):
        print_heading(
            "A shop sells while the cloud is down. Its register signs the second sale, and never responds."
        )
        signed_receipts = []
        for number, (name, price) in enumerate(_GOODS, 1):
            if number == 2:
                register.faults.append(Fault(RegisterFaultKind.POWER_CUT_AFTER, CommandCode.CLOSE))
            item = {"name": name, "price": price, "quantity": 1, "total": price, "vat_rate": 22}
            sale = {
                "pos_id": "POS-001",
                "type": "sale",
                "items": [item],
                "payments": [{"type": "card", "amount": price}],
            }
            receipt = await client.request_json(
                "POST", f"{agent_url}/v1/kkt/receipt", sale, key=f"sale-{number}"
            )
            url = f"{agent_url}/v1/kkt/receipt/{receipt['receipt_id']}"
            signed_receipts.append(await client.poll_until(url, lambda current: current["fiscal_doc"]))
            console.print(
                f"  {name}: {signed_receipts[-1]['status']}, "
                f"document {signed_receipts[-1]['fiscal_doc']['fiscal_doc_number']}"
            )
        status_url = f"{agent_url}/v1/kkt/buffer/status"
        console.print(
            f"  Receipts in the buffer: {(await client.request_json('GET', status_url))['pending']}"
        )

        print_heading("The cloud is back. The shop uploads its buffer, and each receipt is confirmed.")
        proxy.is_online = True
        await client.poll_until(status_url, lambda current: current["pending"] == 0)
        confirmed = [
            await client.poll_until(
                f"{client.api_url}/api/v1/receipts/{receipt['receipt_id']}",
                lambda current: current["success"],
            )
            for receipt in signed_receipts
        ]
        await client.print_timeline(f"receipts/{signed_receipts[1]['receipt_id']}")

    cloud_numbers = [receipt["fiscal_doc"]["fiscal_doc_number"] for receipt in confirmed]
    drive_numbers = [receipt.number for receipt in register.receipts]
    if cloud_numbers != drive_numbers or register.faults:
        raise CommandError(
            f"The cloud holds the documents {cloud_numbers}, and the register {drive_numbers}."
        )
    console.print(
        f"  The register holds {drive_numbers}: each sale was signed exactly once.", style="bold green"
    )
