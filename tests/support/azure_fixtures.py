"""Fixtures for an empty Azure store on emulators, which start once per test process."""

from contextlib import AsyncExitStack, aclosing, closing

import aiohttp
import pytest
from cryptography.fernet import Fernet
from pydantic import SecretStr

from adapters.azure import layout
from adapters.transport import HttpTransport
from fiscalflow.runtime.azure import AzureSettings, open_azure_services, open_azure_store
from simulators.authorities import Authorities
from simulators.azure_emulators import EmulatorsUnavailableError, run_emulators
from simulators.eventgrid import Topic
from tests.support.azure_proxy import AzureProxy
from tests.support.harness import Clock, Harness
from tests.support.shared_data import skip_or_fail


@pytest.fixture(scope="session")
def azure_emulators():
    try:
        with run_emulators() as emulators:
            yield emulators
    except EmulatorsUnavailableError as error:
        skip_or_fail(str(error))


@pytest.fixture
def azure_settings(azure_emulators):
    """Return settings with an empty store and a master key, but no topic."""
    store = azure_emulators.reset_store(layout.TABLES, layout.BLOB_CONTAINER, layout.CONTAINERS)
    return AzureSettings(**store, master_key=Fernet.generate_key().decode())


@pytest.fixture
def azure_environment(azure_settings):
    """Return `azure_settings` as FISCALFLOW_* environment variables."""
    return build_environment_variables(azure_settings)


@pytest.fixture
async def proxy(azure_settings):
    """Yield a proxy for an empty store and `topic`. Its `settings` use it, and `direct` bypasses it."""
    proxy = AzureProxy()
    proxy.topic = Topic("topic key", speed=20)
    async with proxy.topic.serve_endpoint() as url:
        proxy.direct = azure_settings.model_copy(
            update={"topic_url": url, "topic_key": SecretStr("topic key")}
        )
        async with proxy.proxy_services(proxy.direct) as proxy.settings:
            yield proxy


@pytest.fixture
async def proxied_store(proxy):
    async with open_azure_store(proxy.settings) as store:
        yield store


@pytest.fixture
async def azure_harness(proxy):
    """Yield a harness whose store and real publisher use `proxy`. Its topic has no subscriber."""
    clock = Clock()
    async with AsyncExitStack() as stack:
        context = (await stack.enter_async_context(open_azure_services(proxy.settings))).documents.context
        authorities = stack.enter_context(closing(Authorities(clock=clock)))
        transport = await stack.enter_async_context(aclosing(HttpTransport()))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        harness = Harness(context.store, clock, authorities, transport, session)
        harness.publisher = context.publisher
        harness._master_key = proxy.settings.master_key.get_secret_value().encode()
        await harness.start(stack)
        yield harness


def build_environment_variables(settings):
    values = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {
        f"FISCALFLOW_{name.upper()}": value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        for name, value in values.items()
    }
