"""Opens the store for a command: the --data directory, or else Azure if it is configured.

The Azure SDKs are optional, and Python 3.14 ignores `__lazy_modules__`, so they are imported in functions.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

from adapters.local_queue import LocalQueue
from adapters.sqlite.store import create_sqlite_store
from adapters.transport import HttpTransport
from domain.errors import CommandError
from fiscalflow.runtime import data_directory
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.simulated_time import open_host_clock
from fiscalflow.runtime.wiring import KINDS, build_services, utc_now
from handlers.ports import Store
from services.accounts import list_tenants
from services.container import Services


class _BackendSettings(Settings, extra="ignore"):
    """Detects an Azure configuration without importing the Azure SDKs, which are optional."""

    tables_url: str | None = None
    blobs_url: str | None = None
    cosmos_url: str | None = None


def is_azure_selected(data: Path | None) -> bool:
    settings = load_settings(_BackendSettings, {"data": data})
    if data or not (settings.tables_url or settings.blobs_url or settings.cosmos_url):
        return False
    if not (find_spec("azure") and find_spec("azure.cosmos")):
        raise CommandError("The settings name Azure, whose SDKs are missing. Install fiscalflow[azure].")
    return True


def load_common_settings(data: Path | None, simulator: str | None = None) -> Settings:
    """Load the settings that host and Azure installations share."""
    return load_settings(_BackendSettings, {"data": data, "simulator": simulator})


async def get_server_time(data: Path | None) -> datetime:
    """Return the current time on the server's clock, which on Azure is always real time."""
    if is_azure_selected(data):
        return utc_now()
    async with (
        aclosing(HttpTransport()) as transport,
        open_host_clock(load_settings(Settings, {"data": data}), transport) as clock,
    ):
        return clock()


@asynccontextmanager
async def open_store(data: Path | None) -> AsyncIterator[Store]:
    if is_azure_selected(data):
        from fiscalflow.runtime.azure import AzureSettings, open_azure_store

        async with open_azure_store(load_settings(AzureSettings, {})) as store:
            yield store
    else:
        async with data_directory.open_host_database(
            load_settings(Settings, {"data": data}).data
        ) as database:
            yield create_sqlite_store(database, KINDS)


@asynccontextmanager
async def open_services(
    data: Path | None, simulator: str | None = None, *, create: bool = False
) -> AsyncIterator[Services]:
    """Open the services for a command.

    A command must not run workflow steps, because a host's server assumes that it is the only sender.
    It commits its events, then makes the intake row due with `DocumentService.release_document`.
    """
    flags = {"data": data, "simulator": simulator}
    if is_azure_selected(data):
        from fiscalflow.runtime.azure import AzureSettings, open_azure_services

        async with open_azure_services(load_settings(AzureSettings, flags)) as services:
            yield services
        return
    settings = load_settings(Settings, flags)
    async with (
        data_directory.open_host_database(settings.data, create=create) as database,
        aclosing(HttpTransport()) as transport,
        open_host_clock(settings, transport) as clock,
    ):
        store = create_sqlite_store(database, KINDS)
        key = data_directory.load_master_key(settings, create=not await list_tenants(store.records))
        yield build_services(
            settings, store, LocalQueue(), transport, key, is_single_worker=False, clock=clock
        )
