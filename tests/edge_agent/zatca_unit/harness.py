"""Test harness: a real edge unit and its API on the cloud harness's clock. It uploads only on request."""

import json
import shutil
from contextlib import AsyncExitStack

import pytest

from edge_agent.agent import Agent
from edge_agent.api.routes import create_api
from edge_agent.cloud_client import CloudClient
from edge_agent.settings import EdgeSettings
from edge_agent.timing import Timing
from edge_agent.zatca_unit.routes import add_invoice_routes
from edge_agent.zatca_unit.startup import open_edge_unit
from fiscalflow.runtime.edge_buffer import open_locked_buffer
from fiscalflow.runtime.http_server import serve_app
from fiscalflow.runtime.zatca_unit import onboard_edge_unit
from fiscalflow.sandbox.tenants import OTP, SELLERS
from tests.edge_agent.shop import harness
from tests.support.harness import TENANT
from tests.support.samples import make_simplified_invoice

SELLER = SELLERS[TENANT]

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


class EdgeUnitHarness:
    def __init__(self, cloud_harness, directory, key, **policy):
        self.cloud_harness, self.directory, self.key = cloud_harness, directory, key
        self.settings = EdgeSettings(data=directory, cloud=cloud_harness.url, key=key, **policy)
        self.transport, self._stack = harness.InterceptingTransport(cloud_harness.transport), AsyncExitStack()

    async def onboard(self, otp=OTP, seller=SELLER):
        return await onboard_edge_unit(self.settings, seller, otp, sandbox=True)

    async def start(self):
        enter = self._stack.enter_async_context
        self.buffer = await enter(open_locked_buffer(self.settings, sandbox=True))
        self.buffer.timing = Timing(self.cloud_harness.clock)
        self.signing_service, health = await open_edge_unit(self.buffer, self.directory)
        cloud = CloudClient(self.transport, self.cloud_harness.url, self.key, 10)
        self.agent = Agent(self.buffer, self.settings.shop, self.settings, None, cloud, health)
        api = create_api(self.agent)
        add_invoice_routes(api, self.signing_service)
        self.pos = await enter(harness.connect_pos(await enter(serve_app(api, "127.0.0.1", 0))))

    async def stop(self):
        await self._stack.aclose()

    async def repeat_onboarding(self):
        await self.stop()
        await self.onboard()
        await self.start()

    def copy_to(self, directory):
        shutil.copytree(self.directory, directory, ignore=shutil.ignore_patterns("*.lock", "*-shm"))
        return EdgeUnitHarness(self.cloud_harness, directory, self.key)

    async def post(self, request):
        return await self.pos.send_request("POST", "/api/v1/invoices", json.dumps(request))

    async def sign_invoice(self, number="INV-1", **changes):
        response = await self.post(make_simplified_invoice(number, **changes))
        assert response.status == 202, response.json
        return response.json

    async def get(self, id, path_suffix=""):
        return await self.pos.get(f"/api/v1/invoices/{id}{path_suffix}")

    async def retry_invoice(self, id, request=None):
        return await self.pos.send_request(
            "POST", f"/api/v1/invoices/{id}/retry", request and json.dumps(request)
        )

    async def run_sync(self):
        """Upload, run the cloud's due work and poll for the results."""
        for _ in range(2):
            self.cloud_harness.clock.advance(minutes=10)
            await self.agent.sync_worker.run_cycle()
            await self.cloud_harness.run_due_work()

    async def list_uploads(self):
        """Return the pending uploads, for the test to send directly."""
        return [
            json.loads(bytes(upload)) for _, upload in self.agent.sync_worker._outbox.build_due_batch(500)
        ]

    async def send_uploads(self, *uploads, key=None):
        batch = {"installation": str(self.buffer.installation), "receipts": uploads}
        return (
            await self.cloud_harness.send_request("POST", "/api/v1/edge/receipts", batch, key or self.key)
        )["results"]

    async def get_alerts(self):
        return {alert["code"]: alert["message"] for alert in (await self.pos.get("/v1/health"))["alerts"]}

    async def get_metric(self, name):
        lines = (await self.pos.get("/metrics")).body.decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def list_codes(diagnostics):
    return [diagnostic["code"] for diagnostic in diagnostics]
