"""Runs the real API, steps and ZATCA client on loopback, with controlled time, delivery and faults."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta
from random import Random

from cryptography.fernet import Fernet
from msgspec.structs import replace

from domain.errors import ServiceUnavailableError
from domain.workflow.events import get_event_type
from fiscalflow.runtime.http_server import serve_app
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import build_services, create_zatca_client
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT, SELLERS, add_sandbox_unit
from handlers.discovery import Discovery
from handlers.ports import RowStatus, Store
from handlers.workflow import handle_notification
from services.accounts import Tenant
from services.invoices import build_invoice_event
from simulators.server import serve_simulator
from web.app import create_api

TENANT, OTHER_TENANT = SELLERS


class Clock:
    def __init__(self):
        self._offset = timedelta()

    def __call__(self):
        return datetime.now(UTC) + self._offset

    def advance(self, **duration):
        self._offset += timedelta(**duration)


class FaultInjector:
    """A proxy for a port that makes selected calls raise, before or after they take effect."""

    def __init__(self, port):
        self._port = port
        self._faults = []

    def inject_fault(
        self, method, predicate=lambda *arguments: True, *, after_effect=False, error=ServiceUnavailableError
    ):
        assert hasattr(self._port, method), f"{self._port} has no method {method}"
        self._faults.append((method, predicate, after_effect, error))

    @property
    def pending_fault_count(self):
        return len(self._faults)

    def __getattr__(self, name):
        async def call_port(*arguments):
            fault = next(
                (
                    candidate
                    for candidate in self._faults
                    if candidate[0] == name and candidate[1](*arguments)
                ),
                None,
            )
            if fault is None:
                return await getattr(self._port, name)(*arguments)
            self._faults.remove(fault)
            if fault[2]:
                await getattr(self._port, name)(*arguments)
            raise fault[3](f"Injected fault in {name}")

        return call_port


class TransactionsInjector(FaultInjector):
    """Is false while a fault waits on one of `other_ports`, so that the workflow makes separate writes."""

    def __init__(self, transactions, other_ports):
        super().__init__(transactions)
        self._other_ports = other_ports

    def __bool__(self):
        return not any(port.pending_fault_count for port in self._other_ports)


def match_commit_with(event_type):
    """Return a predicate that matches an append whose commit has an `event_type` event."""
    return lambda id, version, commit: any(isinstance(event, event_type) for event in commit)


class FakePublisher:
    """Buffers notifications until the test delivers them."""

    def __init__(self):
        self.pending, self.published = [], []

    async def publish_notification(self, notification):
        self.pending.append(notification)
        self.published.append(notification)

    def pop_pending(self):
        notifications, self.pending = self.pending, []
        return notifications


@dataclass
class ApiResponse:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    def __getitem__(self, name):
        return self.json[name]


class Harness:
    def __init__(self, store, clock, authorities, transport, session):
        self.fake_publisher = FakePublisher()
        self.publisher = FaultInjector(self.fake_publisher)
        ports = [FaultInjector(getattr(store, port.name)) for port in fields(store)[:-2]]
        transactions = store.transactions and TransactionsInjector(
            store.transactions, [*ports, self.publisher]
        )
        self.store = Store(*ports, store.kinds, transactions)
        self.clock, self.authorities, self.zatca = clock, authorities, authorities.zatca
        self.transport, self.session = transport, session
        self._master_key = Fernet.generate_key()
        self._simulator_stack = AsyncExitStack()
        self._workers = []

    async def start(self, stack):
        await stack.enter_async_context(self._simulator_stack)
        self.simulator_url = await self._simulator_stack.enter_async_context(
            serve_simulator(self.authorities)
        )
        self.settings = Settings(simulator=self.simulator_url)
        self.services = self.create_worker()
        stack.push_async_callback(self._stop_workers)
        self.api_key = await self.add_tenant(TENANT)

        async def get_services():
            return self.services

        self.app = create_api(get_services)
        self.url = await stack.enter_async_context(serve_app(self.app, "127.0.0.1", 0))

    async def _stop_workers(self):
        for worker in self._workers:
            await worker.documents.background_tasks.drain(0)

    def create_worker(self, is_single_worker=False, shared_state=None):
        """Return new services on the same store, as another process would have."""
        dependencies = (self.settings, self.store, self.publisher, self.transport, self._master_key)
        self._workers.append(
            build_services(
                *dependencies,
                is_single_worker=is_single_worker,
                shared_state=shared_state,
                clock=self.clock,
                random=Random(len(self._workers)),
            )
        )
        return self._workers[-1]

    @property
    def context(self):
        return self.services.documents.context

    async def add_tenant(self, tenant):
        accounts = self.services.accounts
        await accounts.add_tenant(Tenant(tenant, tenant))
        await add_sandbox_unit(
            accounts, create_zatca_client(self.settings, self.transport), tenant, self.clock()
        )
        return await accounts.keys.issue_key(tenant, "SANDBOX")

    async def add_device(self, name="shop-1", tenant=TENANT):
        return await self.services.accounts.keys.issue_key(tenant, "SANDBOX", device=name)

    async def add_atol_account(self, **changes):
        await self.services.accounts.save_account(TENANT, "SANDBOX", replace(ATOL_ACCOUNT, **changes))

    async def stop_authorities(self):
        await self._simulator_stack.aclose()

    async def restart_authorities(self):
        await self._simulator_stack.enter_async_context(
            serve_simulator(self.authorities, int(self.simulator_url.split(":")[2]))
        )

    async def send_request(self, method, path, body=None, key=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"X-API-Key": self.api_key if key is None else key, **(headers or {})}
        async with self.session.request(method, self.url + path, data=data, headers=headers) as response:
            return ApiResponse(response.status, response.headers, await response.read())

    async def post_invoice(self, request, **options):
        return await self.send_request("POST", "/api/v1/invoices", request, **options)

    async def get_invoice(self, id, path_suffix="", **options):
        return await self.send_request("GET", f"/api/v1/invoices/{id}{path_suffix}", **options)

    async def list_invoices(self, query="", **options):
        return await self.send_request("GET", f"/api/v1/invoices?{query}", **options)

    async def retry_invoice(self, id, body=None, **options):
        return await self.send_request("POST", f"/api/v1/invoices/{id}/retry", body, **options)

    async def enqueue_invoice(self, request, key=None):
        """Add an invoice to the intake table for discovery, and return its ID."""
        api_key = await self.services.accounts.keys.authenticate(key or self.api_key)
        id, discovered = build_invoice_event(api_key, json.dumps(request), self.clock())
        await self.services.documents.enqueue_document(id, discovered)
        return id

    async def run_discovery(self):
        discovery = Discovery(self.context)
        claimed = await discovery.sweep()
        await discovery.background.drain()
        return claimed

    async def deliver_notification(self, notification):
        """Deliver `notification` to its step, without running the following steps."""
        await handle_notification(self.context, notification, run_all_due_steps=False)

    async def deliver_notifications(self):
        """Deliver the currently pending notifications, and return them."""
        notifications = [
            notification
            for notification in self.fake_publisher.pop_pending()
            if "completed" not in notification.type
        ]
        await asyncio.gather(*map(self.deliver_notification, notifications))
        return notifications

    async def run_due_work(self, **duration):
        """Advance the clock by `duration`, run discovery, and deliver notifications until none remain."""
        self.clock.advance(**duration)
        await self.run_discovery()
        while await self.deliver_notifications():
            pass

    async def get_intake_row(self, id, tenant=TENANT):
        return await self.store.intake.get_row(tenant, id)

    async def reset_intake_row(self, id):
        row = await self.get_intake_row(id)
        await self.store.intake.replace_row(row, replace(row, status=RowStatus.UNPROCESSED, lease_until=None))

    async def get_event_types(self, id):
        """Return the stream's event types, without their prefix and version."""
        commits = await self.store.streams.load_commits(id)
        return [get_event_type(event).split(".")[2] for commit in commits for event in commit]

    async def get_chain_entries(self, tenant=TENANT):
        unit = (await self.services.accounts.list_units(tenant, "SANDBOX"))[-1]
        return await self.store.chains.list_entries(unit.id, 0, 10_000)

    def count_bookings(self):
        return Counter(booking["invoice_number"] for booking in self.zatca.ledger())

    async def assert_finished_once(self, *ids):
        invoices = [(await self.get_invoice(id)).json for id in ids]
        assert [invoice["status"] for invoice in invoices] == ["CLEARED"] * len(ids)
        assert self.count_bookings() == Counter(invoice["invoice_number"] for invoice in invoices)
        assert [(await self.get_intake_row(id)).status for id in ids] == ["Pass"] * len(ids)
        assert [entry.counter for entry in await self.get_chain_entries()] == list(
            range(1, sum(invoice["revision"] for invoice in invoices) + 1)
        )
