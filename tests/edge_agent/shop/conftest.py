"""Fixtures that provide a shop harness, with or without a connection to the cloud."""

import os

import pytest

from adapters.sqlite.store import create_sqlite_store, open_database
from edge_agent.register import AtolRegister
from fiscalflow.runtime.simulator_transport import SIMULATOR_ADDRESS, InProcessTransport
from fiscalflow.runtime.wiring import KINDS
from simulators.web_requests import WebRequestsSimulator
from tests.edge_agent.shop.harness import ShopHarness


@pytest.fixture(autouse=True)
def isolate_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("FISCALFLOW_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def database(tmp_path):
    database = open_database(tmp_path / "cloud.db")
    yield database
    await database.close()


@pytest.fixture
def store(database):
    """Use SQLite only, because the cloud's store type is invisible to the agent."""
    return create_sqlite_store(database, KINDS)


@pytest.fixture
async def open_shop(tmp_path):
    shops = []

    async def open_shop(harness=None, **options):
        shops.append(shop := ShopHarness(tmp_path, **options))
        await (
            shop.connect(harness.transport, harness.url, await harness.add_device())
            if harness
            else shop.restart()
        )
        return shop

    yield open_shop
    for shop in shops:
        await shop.close()


@pytest.fixture
async def shop(open_shop):
    return await open_shop()


@pytest.fixture
async def online_shop(open_shop, harness):
    """Return a shop that is connected to the real cloud application."""
    return await open_shop(harness)


@pytest.fixture(params=["shtrih", "atol"])
async def driver_shop(request, online_shop):
    shop = online_shop
    if request.param == "atol":
        shop.simulator = WebRequestsSimulator(now=lambda: shop.time)
        transport = InProcessTransport(shop.simulator.handle)
        shop.create_register = lambda: AtolRegister(transport, SIMULATOR_ADDRESS, now=shop.timing.now)
        await shop.restart()
    return shop
