"""Fixtures shared by all tests: an empty store and a running harness."""

from contextlib import AsyncExitStack, aclosing, closing

import aiohttp
import pytest

from adapters.sqlite.store import create_sqlite_store, open_database
from adapters.transport import HttpTransport
from fiscalflow.runtime.azure import open_azure_store
from fiscalflow.runtime.wiring import KINDS
from simulators.authorities import Authorities
from tests.support.harness import Clock, Harness

pytest_plugins = ["tests.support.azure_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def _isolate_state_home(tmp_path_factory):
    """Keep the checkpoints of every server and agent, subprocesses included, out of the user's directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("FISCALFLOW_WORKERS", "1")
        yield


@pytest.fixture(params=["sqlite", "azure"])
async def store(request, tmp_path):
    """Yield an empty store of each backend."""
    if request.param == "azure":
        async with open_azure_store(request.getfixturevalue("azure_settings")) as store:
            yield store
    else:
        database = open_database(tmp_path / "test.db")
        yield create_sqlite_store(database, KINDS)
        await database.close()


@pytest.fixture
async def harness(store):
    clock = Clock()
    async with AsyncExitStack() as stack:
        authorities = stack.enter_context(closing(Authorities(clock=clock)))
        transport = await stack.enter_async_context(aclosing(HttpTransport()))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        harness = Harness(store, clock, authorities, transport, session)
        await harness.start(stack)
        yield harness
