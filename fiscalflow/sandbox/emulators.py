"""Runs the Azure services that `func start` needs, on the loopback ports of local.settings.sample.json."""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import typer

from adapters.azure import layout
from domain.errors import CommandError
from fiscalflow.runtime.runner import run_command
from fiscalflow.sandbox.demo.azure import PROJECT_DIRECTORY, build_subscriptions, open_sandbox_services
from simulators.authorities import Authorities
from simulators.azure_emulators import EmulatorsUnavailableError, run_emulators
from simulators.eventgrid import Topic
from simulators.server import serve_simulator

SAMPLE_SETTINGS_PATH = PROJECT_DIRECTORY / "local.settings.sample.json"
CORE_TOOLS_URL = "http://127.0.0.1:7071"


@asynccontextmanager
async def run_local_services(app_settings: Mapping[str, str], app_url: str) -> AsyncIterator[str]:
    """Serve what `app_settings` names, deliver events to `app_url`, and yield a sandbox tenant's API key."""
    values = {
        name.removeprefix("FISCALFLOW_").lower(): value
        for name, value in app_settings.items()
        if name.startswith("FISCALFLOW_")
    }

    def get_port(name: str) -> int:
        return urlsplit(values[name]).port or 0

    storage_fields = dict(field.split("=", 1) for field in app_settings["AzureWebJobsStorage"].split(";"))
    ports = {
        "Blob": get_port("blobs_url"),
        "Queue": urlsplit(storage_fields["QueueEndpoint"]).port or 0,
        "Table": get_port("tables_url"),
        "Cosmos": get_port("cosmos_url"),
    }
    async with AsyncExitStack() as stack:
        emulators = stack.enter_context(run_emulators(ports, values["storage_key"]))
        emulators.reset_store(
            layout.TABLES, layout.BLOB_CONTAINER, layout.CONTAINERS, values["cosmos_database"]
        )
        authorities = stack.enter_context(closing(Authorities()))
        await stack.enter_async_context(serve_simulator(authorities, get_port("simulator")))
        topic = Topic(values["topic_key"])
        topic.subscriptions = build_subscriptions(app_url)
        await stack.enter_async_context(topic.serve_endpoint(get_port("topic_url")))
        sandbox_path = Path(stack.enter_context(TemporaryDirectory()), "sandbox.json")
        async with open_sandbox_services(values, sandbox_path):
            api_key = json.loads(sandbox_path.read_bytes())["tenants"][0]["api_key"]
        yield api_key


async def serve_until_interrupted() -> None:
    try:
        async with run_local_services(
            json.loads(SAMPLE_SETTINGS_PATH.read_bytes())["Values"], CORE_TOOLS_URL
        ) as api_key:
            typer.echo(f"The emulators are running, with their data in memory. A sandbox API key: {api_key}")
            typer.echo("In another terminal: cp local.settings.sample.json local.settings.json && func start")
            await asyncio.Event().wait()
    except EmulatorsUnavailableError as error:
        raise CommandError(str(error)) from None


if __name__ == "__main__":
    try:
        with suppress(KeyboardInterrupt):
            run_command(serve_until_interrupted(), logging.ERROR)
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
