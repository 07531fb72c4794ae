"""`make emulators` with local.settings.sample.json, whose ports are replaced with free ones."""

import asyncio
import json
import re
import socket
from contextlib import ExitStack

import aiohttp
import pytest

from fiscalflow.sandbox.emulators import SAMPLE_SETTINGS_PATH, run_local_services
from simulators.azure_emulators import EmulatorsUnavailableError
from simulators.functions.process import run_function_host
from tests.support.paths import PROJECT_ROOT
from tests.support.samples import make_standard_invoice

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("azure_emulators")]


@pytest.fixture
def app_settings():
    text = SAMPLE_SETTINGS_PATH.read_text()
    with ExitStack() as stack:
        free_ports = {
            port: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in set(re.findall(r"(?<=127\.0\.0\.1:)\d+", text))
        }
    return json.loads(re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(free_ports[port[0]]), text))["Values"]


async def test_the_sample_settings_clear_an_invoice_through_event_grid(app_settings):
    async with (
        # The timer never fires at this speed, so only events can finish the invoice.
        run_function_host(PROJECT_ROOT, app_settings, speed=0.001) as url,
        run_local_services(app_settings, url) as api_key,
        aiohttp.ClientSession(url, headers={"X-API-Key": api_key, "Prefer": "respond-async"}) as session,
        asyncio.timeout(60),
    ):
        invoice = await (await session.post("/api/v1/invoices", json=make_standard_invoice())).json()
        assert invoice["status"] != "CLEARED"
        while (await (await session.get(f"/api/v1/invoices/{invoice['id']}")).json())["status"] != "CLEARED":
            await asyncio.sleep(0.1)


async def test_a_port_in_use_is_named(app_settings):
    port = int(app_settings["FISCALFLOW_COSMOS_URL"].rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)), pytest.raises(EmulatorsUnavailableError, match=str(port)):
        async with run_local_services(app_settings, "unused"):
            pass
