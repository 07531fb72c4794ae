"""Runs the demo through function_app.py, on Azure emulators and a simulated Functions host."""

import json
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import typer
from cryptography.fernet import Fernet
from pydantic import SecretStr

from adapters.azure import layout
from adapters.transport import HttpTransport
from domain.errors import CommandError
from domain.workflow.decisions import SUBSCRIPTIONS
from domain.workflow.events import get_event_type
from fiscalflow.runtime.azure import AzureSettings, open_azure_services
from fiscalflow.runtime.runner import run_command
from fiscalflow.sandbox.demo.client import DemoClient, build_demo_invoice, console, print_heading
from fiscalflow.sandbox.demo.host import run_invoice_demo
from fiscalflow.sandbox.demo.shop import run_shop_demo
from fiscalflow.sandbox.tenants import prepare_sandbox
from services.container import Services
from services.invoices import build_invoice_event
from simulators.authorities import Authorities
from simulators.azure_emulators import Emulators, EmulatorsUnavailableError, run_emulators
from simulators.eventgrid import Subscription, Topic
from simulators.functions.host import FUNCTION_STATUS_PATH, WEBHOOK_PATH
from simulators.functions.process import run_function_host
from simulators.server import serve_simulator

PROJECT_DIRECTORY = Path(__file__).resolve().parents[3]

# Discovery runs five times a second.
DISCOVERY_SCHEDULE, TIMER_SPEED = "*/5 * * * * *", 25


@dataclass
class EmulatedApp:
    client: DemoClient
    topic: Topic
    authorities: Authorities
    services: Services
    """Services in this process that use the app's stores."""

    async def submit_async(self, invoice: dict[str, Any]) -> Any:
        headers = {"X-API-Key": self.client.api_key, "Prefer": "respond-async"}
        url = f"{self.client.api_url}/api/v1/invoices"
        async with self.client.session.post(url, json=invoice, headers=headers) as response:
            if response.status != 202:
                raise CommandError(f"POST {url} returned {response.status}: {await response.text()}")
            return await response.json()

    async def enqueue_invoice(self, invoice: dict[str, Any]) -> Any:
        context = self.services.documents.context
        key = await self.services.accounts.keys.authenticate(self.client.api_key)
        if key is None:
            raise CommandError("The sandbox's API key failed authentication.")
        id, discovered = build_invoice_event(key, json.dumps(invoice), context.clock())
        await self.services.documents.enqueue_document(id, discovered)
        return await self.client.call_invoice_api("GET", f"/{id}")

    async def get_function_report(self) -> Any:
        """Return each function's trigger and its counts of finished and failed calls."""
        return await self.client.request_json("GET", self.client.api_url + FUNCTION_STATUS_PATH)


def build_subscriptions(app_url: str) -> list[Subscription]:
    return [
        Subscription(
            step, f"{app_url}{WEBHOOK_PATH}?functionName={step}", [get_event_type(event) for event in events]
        )
        for step, events in SUBSCRIPTIONS.items()
    ]


@asynccontextmanager
async def open_sandbox_services(values: Mapping[str, str], sandbox_path: Path) -> AsyncIterator[Services]:
    """Create the sandbox tenants in the store that `values` names. The user's own settings are not read."""
    typed_values: dict[str, Any] = {
        name: SecretStr(value) if name.endswith("_key") else value for name, value in values.items()
    }
    settings = AzureSettings.model_construct(**typed_values)
    async with open_azure_services(settings) as services, aclosing(HttpTransport()) as transport:
        await prepare_sandbox(services, settings, transport, sandbox_path)
        yield services


@asynccontextmanager
async def run_emulated_app(
    emulators: Emulators,
    policy: Mapping[str, float],
    *,
    topic_speed: float = 1,
    project: Path = PROJECT_DIRECTORY,
    worker_python: Path | None = None,
) -> AsyncIterator[EmulatedApp]:
    """Run the app, deployed in production order: resources, code, subscriptions."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="fiscalflow-demo-")))
        authorities = stack.enter_context(closing(Authorities()))
        topic = Topic(topic_key := token_hex(16), speed=topic_speed)
        values = emulators.reset_store(layout.TABLES, layout.BLOB_CONTAINER, layout.CONTAINERS) | {
            "simulator": await enter(serve_simulator(authorities)),
            "topic_url": await enter(topic.serve_endpoint()),
            "topic_key": topic_key,
            "master_key": Fernet.generate_key().decode(),
        }

        # The app must not read the user's own settings.
        (empty_settings_file := directory / "empty.toml").touch()
        app_settings = {
            **values,
            **policy,
            "discovery_schedule": DISCOVERY_SCHEDULE,
            "settings": empty_settings_file,
        }
        variables = {f"FISCALFLOW_{name.upper()}": str(value) for name, value in app_settings.items()}

        services = await enter(open_sandbox_services(values, directory / "sandbox.json"))
        api = await enter(
            run_function_host(project, variables, speed=TIMER_SPEED, worker_python=worker_python)
        )
        topic.subscriptions = build_subscriptions(api)
        session = await enter(aiohttp.ClientSession())
        client = DemoClient.from_sandbox_file(session, api, directory / "sandbox.json")
        yield EmulatedApp(client, topic, authorities, services)


async def run_azure_scenarios(app: EmulatedApp) -> None:
    client, topic = app.client, app.topic
    topic.duplicate_probability, topic.max_delivery_delay_seconds = 0.3, 0.05
    await run_invoice_demo(client)
    await run_shop_demo(client)

    print_heading(
        "A POS submits asynchronously. It gets its QR at once, and Event Grid triggers the other steps."
    )
    await client.wait_until_cleared(await app.submit_async(build_demo_invoice("AZ-1", "Dates", "32.00")))

    print_heading(
        "A row is added to the intake table. Discovery finds it, and each step is a function of its own."
    )
    await client.inject_fault("down")
    await client.wait_until_cleared(await app.enqueue_invoice(build_demo_invoice("AZ-2", "Tea", "9.50")))
    await topic.wait_until_idle()

    print_heading("The calls that each function finished, with Event Grid duplicating and reordering events")
    for name, function in (await app.get_function_report()).items():
        console.print(f"  {name:18} {function['trigger']['type']:17} {function['finished']:4}")
        if not function["finished"]:
            raise CommandError(f"{name} never ran.")
    booked = [booking["invoice_number"] for booking in app.authorities.zatca.ledger()]
    if len(set(booked)) != len(booked) or not {"AZ-1", "AZ-2"} <= set(booked):
        raise CommandError(f"Each invoice should be booked once, but the ledger holds {booked}.")
    console.print("  Every function ran, and each invoice was booked exactly once.", style="bold green")


async def run_azure_demo() -> None:
    try:
        with run_emulators() as emulators:
            async with run_emulated_app(emulators, {"backoff_first_seconds": 0.5}) as app:
                await run_azure_scenarios(app)
    except EmulatorsUnavailableError as error:
        raise CommandError(str(error)) from None


if __name__ == "__main__":
    try:
        run_command(run_azure_demo(), logging.ERROR)
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
