"""Simulated API clients that submit documents, and an operator who applies random actions to them."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from uuid import UUID

from msgspec.structs import replace

from adapters.transport import TransportError
from domain.errors import ConcurrencyError, ServiceUnavailableError
from domain.workflow.document import Status
from handlers.ports import RowStatus
from services.actions import Action, apply_action
from tests.simulation.loop import EPOCH, start_detached_task
from tests.simulation.onboarded import TENANTS
from tests.support import samples

ISSUED = (EPOCH - timedelta(hours=1)).isoformat()
REQUEST_TIMEOUT_SECONDS = 15
MAX_ATTEMPTS = 6
MAX_ACKNOWLEDGEMENT_POLLS = 50


@dataclass
class WorkloadItem:
    """One invoice or sale, and the responses that acknowledged it."""

    kind: str
    tenant: str
    name: str
    body: dict
    shop: object = None
    original: object = None
    """For a credit note, the item that it credits."""
    acknowledgements: list = field(default_factory=list)

    def __str__(self):
        return f"{self.tenant}'s {self.kind} {self.name}"

    @property
    def idempotency_key(self):
        return str(UUID(bytes=self.name.encode().ljust(16), version=4))

    @property
    def is_register_sale(self):
        return bool(self.shop and self.shop.registers)


def build_invoice_item(scheduler, tenant, number, edge_unit=None):
    """Build an invoice. All tenants use the same numbers, to expose any tenant isolation failure."""
    is_standard = not edge_unit and scheduler.draw_bool(scheduler.scenario.standard_invoice_probability)
    build_body = samples.make_standard_invoice if is_standard else samples.make_simplified_invoice
    body = build_body(f"{'TILL' if edge_unit else 'INV'}-{number}", invoice_date=ISSUED)
    if scheduler.draw_bool(0.08):
        body["total_amount"] = "1.00"
    return WorkloadItem("invoice", tenant, body["invoice_number"], body, edge_unit)


def build_corrected_body(body, document):
    valid_body = {name: value for name, value in body.items() if name != "total_amount"}
    # One note is checked again. The others abandon their original, so their claims must stop counting.
    if "original_invoice_number" in body and (
        body["invoice_number"] != "NOTE-0" or document.current.number > 1
    ):
        valid_body["original_invoice_number"] = "EXTERNAL"
    return valid_body | {"note": f"revision {document.current.number}, after {document.delivery_count} sends"}


def build_sale_item(tenant, number, shop=None):
    """Build a sale.

    ATOL's ledger identifies sales by total. Register sales share one total, which makes recovery harder.
    """
    name, total = f"Tea {number}", "240.00" if shop and shop.registers else f"{100 + number}.00"
    item = {"name": name, "price": total, "quantity": 1, "total": total, "vat_rate": 22}
    body = samples.make_sale(items=[item], payments=[{"type": "card", "amount": total}])
    return WorkloadItem("receipt", tenant, name, body, shop)


async def call_api(
    harness, server, tenant, method, path, body=None, headers=None, timeout_seconds=REQUEST_TIMEOUT_SECONDS
):
    """Return the response's status and JSON body, or (None, None) if there was no response."""
    headers = {"X-API-Key": harness.keys[tenant, None], **(headers or {})}
    deliver = partial(server.serve_request, method, path, headers, body and json.dumps(body).encode())
    try:
        response = await harness.network.send_with_faults(deliver, timeout_seconds)
    except TransportError:
        return None, None
    harness.scheduler.record_trace("user", tenant, method, path, response.status)
    return response.status, json.loads(response.body)


async def _wait_for_acknowledgement(workload_item):
    """Return False if there is none soon. All callers poll at the same times, so their requests race."""
    for _ in range(MAX_ACKNOWLEDGEMENT_POLLS):
        await asyncio.sleep(5)
        if workload_item.acknowledgements:
            return True
    return False


async def submit_until_acknowledged(harness, workload_item, delay_seconds):
    """Repeat the request until it is acknowledged, at most `MAX_ATTEMPTS` times."""
    scheduler = harness.scheduler
    if workload_item.original:
        if not await _wait_for_acknowledgement(workload_item.original):
            return
    # An original is sent at once, so that its notes race while faults are injected.
    elif all(other.original is not workload_item for other in harness.workload):
        await asyncio.sleep(delay_seconds)
    path = (
        "/v1/kkt/receipt"
        if workload_item.shop and workload_item.kind == "receipt"
        else f"/api/v1/{workload_item.kind}s"
    )
    headers = {"Idempotency-Key": workload_item.idempotency_key} | (
        {"Prefer": "respond-async"} if scheduler.draw_bool(0.5) else {}
    )
    for _ in range(MAX_ATTEMPTS):
        status, response_body = await call_api(
            harness,
            workload_item.shop or harness.cloud,
            workload_item.tenant,
            "POST",
            path,
            workload_item.body,
            headers,
        )
        if status in (200, 202):
            workload_item.acknowledgements.append(response_body)
            return
        if status not in (None, 503) and not (status == 401 and harness.store_loss.has_lost_records):
            harness.unexpected_errors.append(f"{workload_item} was answered {status}: {response_body}")
        await asyncio.sleep(scheduler.rng.uniform(0, 10))


class Operator:
    """Acts at random times and repeats failed requests. Its decisions always match the ledgers."""

    def __init__(self, harness):
        self._harness, self._scheduler = harness, harness.scheduler
        self._deciding_ids = set()
        self._decision_count = 0
        self.deleted_projection_ids = set()

    async def run_random_actions(self):
        while self._scheduler.is_injecting:
            if rows := self._harness.storage.list_row_keys():
                self._scheduler.record_fault("operator action")
                start_detached_task(self.run_random_action(self._scheduler.rng.choice(rows)[1]))
            await self._scheduler.sleep_at_least(self._scheduler.rng.uniform(0, 60))

    async def run_random_action(self, id):
        if self._scheduler.draw_bool(0.5):
            await self._scheduler.simulate_latency()
        document = await self._harness.load_document(id)
        if document and document.origin.kind != "webhook":
            actions = (
                self.repair_document,
                self.repair_document,
                self._run_console_action,
                self._reset_intake_row,
                self._delete_projection,
                self._check_tenant_isolation,
            )
            await self._scheduler.rng.choice(actions)(document)

    async def repair_document(self, document):
        if document.in_doubt:
            await self._resolve_doubt(document)
            return
        body = None
        if document.origin.kind == "invoice" and (
            document.status is Status.REJECTED or self._should_send_unneeded_correction()
        ):
            body = build_corrected_body(self._harness.find_workload_item(document).body, document)
        await self._call_document_api(document, "POST", "/retry", body)

    async def read_document(self, document):
        return await self._call_document_api(document, "GET")

    async def _resolve_doubt(self, document):
        if document.id in self._deciding_ids:
            return
        self._deciding_ids.add(document.id)
        store_loss = self._harness.store_loss
        loss_count = store_loss.loss_count
        _, view = await self.read_document(document)
        if view and view.get("in_doubt"):
            self._decision_count += 1
            booked = bool(self._harness.list_bookings(self._harness.find_workload_item(document)))
            decision = {"booked": booked, "by": "the operator", "reason": f"check {self._decision_count}"}
            for _ in range(3):
                if loss_count != store_loss.loss_count or not store_loss.running_event.is_set():
                    break  # After a restore, the ledger must be read again.
                if (await self._call_document_api(document, "POST", "/decision", decision))[0] not in (
                    None,
                    503,
                ):
                    break
                await asyncio.sleep(self._scheduler.draw_delay_seconds())
        self._deciding_ids.remove(document.id)

    def _should_send_unneeded_correction(self):
        return self._scheduler.is_injecting and self._scheduler.draw_bool(0.3)

    async def _run_console_action(self, document):
        verbs = (
            ("retry", "reset")
            if self._harness.find_workload_item(document).shop
            else ("retry", "reset", "dismiss")
        )
        action = Action(self._scheduler.rng.choice(verbs), "the operator", "random action")
        if worker := self._harness.cloud.pick_live_worker():
            worker.start_task(
                apply_action(
                    worker.services.documents, document.origin.tenant, "SANDBOX", document.id, action
                )
            )

    async def _reset_intake_row(self, document):
        """Reset the intake row directly in the table, bypassing the API."""
        intake = self._harness.storage.fault_free_store.intake
        row = await intake.get_row(document.origin.tenant, document.id)
        if row is None:
            return
        with suppress(ConcurrencyError, ServiceUnavailableError):
            await intake.replace_row(row, replace(row, status=RowStatus.UNPROCESSED, lease_until=None))
            self._scheduler.branch_counts["a finished row is reset, and only closes again"] += not row.is_open

    async def _delete_projection(self, document):
        self.deleted_projection_ids.add(document.id)
        await self._harness.storage.delete_projection(document.id)

    async def _check_tenant_isolation(self, document):
        (other_tenant,) = set(TENANTS) - {document.origin.tenant}
        method, path_suffix = self._scheduler.rng.choice((("GET", ""), ("POST", "/retry")))
        status, response_body = await self._call_document_api(
            document, method, path_suffix, tenant=other_tenant
        )
        if status not in (None, 401, 404, 503):
            self._harness.leaks.append(f"{other_tenant} got {status} for {document.id}: {response_body}")

    async def _call_document_api(self, document, method, path_suffix="", body=None, tenant=None):
        origin = document.origin
        name = document.id if origin.kind == "invoice" else document.current.content.number
        path = f"/api/v1/{origin.kind}s/{name}{path_suffix}"
        return await call_api(self._harness, self._harness.cloud, tenant or origin.tenant, method, path, body)
