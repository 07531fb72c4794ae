"""Test harness: a real agent and buffer with a simulated register, a manual clock and fault injection."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import datetime, timedelta, timezone
from itertools import count
from random import Random

import aiohttp
from msgspec.structs import asdict

from adapters.sqlite.database import Database
from adapters.transport import HttpResponse, TransportError
from domain.edge_protocol import UPLOAD_PATH
from edge_agent.agent import Agent
from edge_agent.api import views
from edge_agent.api.routes import create_api
from edge_agent.cloud_client import CloudClient
from edge_agent.policy import EdgePolicy
from edge_agent.register import Register
from edge_agent.storage.buffer import BUFFER_FILE, BUFFER_FORMAT_VERSION, Buffer, read_schema
from edge_agent.timing import Timing
from fiscalflow.runtime.http_server import serve_app
from simulators.register import Fault, MemoryPort, Model, RegisterSimulator
from tests.domain.russia.sales import SHOP_SETTINGS, build_sale_json, build_sale_request
from tests.support.harness import ApiResponse

CLOSE_RECEIPT_COMMAND = 0xFF45
MOSCOW = timezone(timedelta(hours=3))


async def _commit_inline(commit):
    commit()


async def wait_until(condition, timeout_seconds=30):
    async with asyncio.timeout(timeout_seconds):
        while not condition():
            await asyncio.sleep(0.005)


def build_status_fault(status):
    async def return_status(message, forward_request):
        return HttpResponse(status, {}, b"<html>")

    return return_status


async def raise_connection_error(message, forward_request):
    raise TransportError("could not connect", may_have_arrived=False)


async def raise_timeout(message, forward_request):
    raise TransportError("timed out", may_have_arrived=True)


class InterceptingTransport:
    """The agent's transport to the cloud. `fault` may replace the response or modify the posted message."""

    def __init__(self, transport):
        self.transport, self.fault, self.call_count, self.batches = transport, None, 0, []

    async def send_request(self, method, url, headers, body, timeout_seconds):
        if method == "GET":
            return await self.transport.send_request(method, url, headers, body, 60)
        self.call_count, self.timeout_seconds, message = (
            self.call_count + 1,
            timeout_seconds,
            json.loads(body),
        )
        if url.endswith(UPLOAD_PATH):
            self.batches.append([upload["sequence"] for upload in message["receipts"]])

        async def forward_request():
            return await self.transport.send_request(method, url, headers, json.dumps(message).encode(), 60)

        return await (self.fault(message, forward_request) if self.fault else forward_request())


class ShopHarness:
    """An agent whose workers run only when the test calls them or serves the API."""

    def __init__(self, directory, *, model=None, has_register=True, days_ago=0, **policy):
        self.directory, self.policy, self.has_register = directory, EdgePolicy(**policy), has_register
        self.time, self.host_skew = datetime.now(MOSCOW) - timedelta(days=days_ago), timedelta()
        self.simulator = RegisterSimulator(Model(**model or {}), now=lambda: self.time)
        self.machine = self.simulator.machine
        self.port = MemoryPort(self.simulator, self._simulate_sleep)
        self.timing = Timing(
            lambda: self.time + self.host_skew, rng=Random(1), get_uptime=lambda: self.time.timestamp()
        )
        self.settings, self.database, self.cloud, self._key_counter = SHOP_SETTINGS, None, None, count()

    async def connect(self, transport, url, key):
        self.transport = InterceptingTransport(transport)
        self.cloud = CloudClient(self.transport, url, key, self.policy.cloud_timeout_seconds)
        await self.restart()

    async def restart(self):
        """Replace the agent with a new one that has only the state stored on disk."""
        await self.close()
        self.database = Database(
            self.directory / BUFFER_FILE, read_schema(), BUFFER_FORMAT_VERSION, _commit_inline
        )
        self.buffer = await Buffer.open(self.database, self.directory, self.timing, sandbox=True)
        register = self.create_register() if self.has_register else None
        self.agent = Agent(self.buffer, self.settings, self.policy, register, self.cloud)

    def create_register(self):
        return Register(self.port, now=self.timing.now, sleep=self._simulate_sleep)

    async def close(self):
        if self.database:
            await self.database.close()

    def advance_clock(self, **duration):
        self.time += timedelta(**duration)

    async def _simulate_sleep(self, seconds):
        self.advance_clock(seconds=seconds)

    def inject_fault(self, fault_kind, command=CLOSE_RECEIPT_COMMAND, **details):
        self.simulator.faults.append(Fault(fault_kind, command, **details))

    async def enqueue_sale(self, key=None, **fields):
        return await self.agent.submit_sale(
            key or f"sale-{next(self._key_counter)}", build_sale_request(**fields), wait=False
        )

    async def sign_sale(self, key=None, **fields):
        """Enqueue a sale, run one signing cycle and return the API's view of the receipt."""
        receipt = await self.enqueue_sale(key, **fields)
        await self.agent.signing_worker.run_cycle()
        return self.get_receipt(receipt.id)

    async def sign_sales(self, sale_count):
        receipts = await asyncio.gather(*(self.enqueue_sale() for _ in range(sale_count)))
        await self.agent.signing_worker.run_cycle()
        return [receipt.id for receipt in receipts]

    async def run_sync(self, **elapsed):
        self.advance_clock(**elapsed)
        await self.agent.sync_worker.run_cycle()

    def get_receipt(self, id):
        return asdict(views.build_receipt_details(self.agent, self.buffer.find_by_id(id)))

    def list_event_types(self, id):
        return [event.type for event in self.get_receipt(id)["events"]]

    @property
    def buffer_status(self):
        return asdict(views.build_buffer_status(self.agent))

    @property
    def alerts(self):
        return {alert.code: alert.message for alert in views.build_health_report(self.agent).alerts}

    @property
    def document_numbers(self):
        return [receipt.number for receipt in self.simulator.receipts]

    @asynccontextmanager
    async def serve_api(self, token=None, origins=()):
        api = create_api(self.agent, token, origins)
        async with (
            self.agent.run_workers(),
            serve_app(api, "127.0.0.1", 0) as url,
            connect_pos(url) as client,
        ):
            yield client


class PosClient:
    def __init__(self, session, url):
        self._session, self.url = session, url

    async def send_request(self, method, path, data=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        async with self._session.request(method, self.url + path, data=data, headers=headers) as response:
            return ApiResponse(response.status, response.headers, await response.read())

    async def get(self, path, **headers):
        return await self.send_request("GET", path, **headers)

    async def post(self, path, **headers):
        return await self.send_request("POST", f"/v1/kkt/{path}", **headers)

    async def post_sale(self, key="sale", sale=None, **headers):
        data = sale if isinstance(sale, bytes) else json.dumps(sale or build_sale_json())
        return await self.send_request("POST", "/v1/kkt/receipt", data, Idempotency_Key=key, **headers)

    async def poll_until(self, path, condition):
        async with asyncio.timeout(30):
            while not condition(response := await self.get(path)):
                await asyncio.sleep(0.02)
        return response


@asynccontextmanager
async def connect_pos(url):
    async with aiohttp.ClientSession() as session:
        yield PosClient(session, url)


async def list_cloud_receipts(harness):
    """Run the cloud's due work, and return its receipts by ID."""
    while await harness.run_discovery() or await harness.deliver_notifications():
        pass
    receipts = (await harness.send_request("GET", "/api/v1/receipts?limit=1000"))["receipts"]
    assert len(receipts) == len({receipt["sequence"] for receipt in receipts})
    return {receipt["receipt_id"]: receipt for receipt in receipts}


async def clear_arrivals(harness, shop):
    owner = shop.buffer.owner
    name = f"{owner.tenant}:{owner.environment}:{owner.device.encode().hex()}:{shop.buffer.installation}"
    await harness.store.records.put_record("arrivals", name, b"[]")
