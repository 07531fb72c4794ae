"""A host that tests stop, copy and restart, while its simulated authorities keep their state."""

import asyncio
import json
import logging
import os
import shutil
from contextlib import AsyncExitStack, asynccontextmanager, closing

import aiohttp
import pytest

from adapters.sqlite.store import create_sqlite_store, open_database
from fiscalflow.runtime.host_api import serve_api
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import KINDS
from fiscalflow.sandbox.tenants import SELLERS
from services import scan
from simulators.authorities import Authorities
from simulators.server import serve_simulator
from tests.restore.support import get_invoice_time
from tests.support.harness import TENANT
from tests.support.processes import read_sandbox_tenant
from tests.support.samples import make_standard_invoice


class RestartableHost:
    def __init__(self, data, authorities, session):
        self.data, self.zatca, self._session = data, authorities.zatca, session

    @asynccontextmanager
    async def serve(self):
        settings = Settings(data=self.data, port=0, discovery_period_seconds=0.02)
        async with serve_api(settings, sandbox=True) as self.url:
            yield

    async def send_request(self, path, body=None, headers=None):
        headers = {"X-API-Key": read_sandbox_tenant(self.data)["api_key"], **(headers or {})}
        method = "GET" if body is None else "POST"
        async with self._session.request(method, self.url + path, json=body, headers=headers) as response:
            return response.status, await response.json()

    async def post_invoice(self, number, invoice_date=None, headers=None):
        request = make_standard_invoice(number, invoice_date=invoice_date or get_invoice_time())
        return (await self.send_request("/api/v1/invoices", request, headers))[1]

    async def wait_for_response(self, path, is_expected):
        async with asyncio.timeout(20):
            while not is_expected(*(response := await self.send_request(path))):
                await asyncio.sleep(0.02)
        return response[1]

    def replace_data(self, source):
        shutil.rmtree(self.data)
        shutil.copytree(source, self.data)


class LostStore:
    """A copy of the harness's store. What happens in it reaches the authorities, and is then lost."""

    def __init__(self, harness, copy):
        self._harness, self._copy = harness, copy

    @asynccontextmanager
    async def activate(self):
        harness, store, copy = self._harness, self._harness.store, self._copy
        for kind in ("store", "tenant", "key", "setup"):
            for key in await store.records.list_record_keys(kind):
                await copy.records.put_record(kind, key, await store.records.get_record(kind, key))
        async for keys in scan.iter_row_keys(store):
            for tenant, id in keys:
                await copy.intake.add_row(await store.intake.get_row(tenant, id))
                for version, commit in enumerate(await store.streams.load_commits(id), 1):
                    await copy.streams.append_commit(id, version, commit)
        (unit,) = await harness.services.accounts.list_units(TENANT, "SANDBOX")
        for entry in await harness.get_chain_entries():
            await copy.chains.get_or_append(
                unit.id, 0, entry.document, entry.revision, lambda *_, copied=entry: copied
            )
        harness.store = copy
        harness.services = harness.create_worker()
        yield
        harness.store = store
        harness.services = harness.create_worker()


@pytest.fixture
async def lost_store(harness, tmp_path):
    await harness.add_atol_account()
    harness.settings.verdict_wait_seconds = 0.3
    database = open_database(tmp_path / "lost.db")
    yield LostStore(harness, create_sqlite_store(database, KINDS))
    await database.close()


def pytest_itemcollected(item):
    """Leave this directory's runs on Azure's emulators to `make test-slow`."""
    if hasattr(item, "callspec") and item.callspec.params.get("store") == "azure":
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _prepare_working_directory(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("FISCALFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fiscalflow.runtime.runner.configure_logging", lambda level: None)
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    (tmp_path / "seller.json").write_text(json.dumps(SELLERS[TENANT].model_dump(mode="json")))


@pytest.fixture
async def host(tmp_path, monkeypatch):
    async with AsyncExitStack() as stack:
        authorities = stack.enter_context(closing(Authorities()))
        monkeypatch.setenv(
            "FISCALFLOW_SIMULATOR", await stack.enter_async_context(serve_simulator(authorities))
        )
        yield RestartableHost(
            tmp_path / "data", authorities, await stack.enter_async_context(aiohttp.ClientSession())
        )
