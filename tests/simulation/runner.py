"""Builds the harness and workload for one seed, and runs its scenario."""

import asyncio
import json
import logging
import traceback
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import override

from domain.workflow.document import fold_commits
from fiscalflow.sandbox.tenants import SELLERS
from services.accounts import AccountRepository, OfdAccount, WebhookConfig, WebhookEndpoint
from services.cpu_pool import CURRENT_POOL
from simulators.ofd import API_KEY
from tests.simulation import branches, checks, clients, note_race
from tests.simulation.azure import AzureBackend
from tests.simulation.chaos import SECONDS_PER_HOUR, FaultScheduler
from tests.simulation.checks import InvariantViolation
from tests.simulation.cloud import SMALL_HANDLER_COUNT, InlineCpuPool, SimulatedCloud
from tests.simulation.disk import SqliteBackend
from tests.simulation.loop import CURRENT_PROCESS, VirtualLoop, start_detached_task
from tests.simulation.network import RECEIVER_URL, SimulatedNetwork
from tests.simulation.onboarded import (
    DEVICES,
    MASTER_KEY,
    TENANTS,
    create_temporary_directory,
    get_onboarding_snapshot,
)
from tests.simulation.shop import SimulatedShop
from tests.simulation.store_loss import StoreLossInjector
from tests.simulation.zatca_unit import SimulatedEdgeUnit

CI_SEEDS = range(1, 121)

FAULT_PHASE_SECONDS = 300
QUIESCENCE_TIMEOUT_SECONDS = 3 * SECONDS_PER_HOUR
MAX_REPAIR_ROUNDS = 6
BACKLOG_SIZE = 60
WIDE_CLOCK_SKEW = timedelta(days=5)
STARVATION_TIMEOUT_SECONDS = 20
"""Shorter than the call timeout, after which hanging calls free their workers."""


@dataclass
class SimulationResult:
    violation: InvariantViolation | None
    fault_counts: Counter
    branch_counts: Counter
    document_count: int
    trace: list


def format_replay_command(seed, mutant=None):
    return f"make simulation FIRST_SEED={seed} SEEDS=1" + (f" MUTANT={mutant}" if mutant else "")


def simulate_seed(seed):
    get_onboarding_snapshot()
    with (
        create_temporary_directory() as directory,
        ExitStack() as stack,
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(_run_simulation(seed, Path(directory), stack))


async def _run_simulation(seed, directory, stack):
    CURRENT_POOL.set(InlineCpuPool())
    harness, violation = SimulationHarness(FaultScheduler(seed), directory, stack), None
    try:
        await harness.run_scenario()
    except InvariantViolation as error:
        violation = error
    except Exception:
        violation = InvariantViolation("unexpected error", traceback.format_exc())
    finally:
        scheduler = harness.scheduler
        result = SimulationResult(
            violation,
            +scheduler.fault_counts,
            +scheduler.branch_counts,
            len(harness.workload),
            scheduler.trace[:],
        )
        await harness.cancel_tasks()
    return result


class _UnexpectedErrorHandler(logging.Handler):
    """Collects log records with a traceback, which the product writes only for unexpected errors."""

    def __init__(self, errors):
        super().__init__()
        self._errors = errors

    @override
    def emit(self, record):
        process = CURRENT_PROCESS.get()
        if record.exc_info and (not process or process.is_alive):
            self._errors.append(self.format(record))


class SimulationHarness:
    def __init__(self, scheduler, directory, stack):
        self.scheduler, self.directory = scheduler, directory
        self.keys, self.tenant_by_authorization = (
            get_onboarding_snapshot().keys,
            get_onboarding_snapshot().tenant_by_authorization,
        )
        self.unexpected_errors, self.leaks, self.workload, self.shops, self.subscribed_tenants = (
            [],
            [],
            [],
            [],
            set(),
        )
        self._stack, self.edge_unit = stack, None
        self._capture_unexpected_errors()
        self.authorities = stack.enter_context(
            closing(get_onboarding_snapshot().open_authorities(directory, scheduler.loop.now))
        )
        storage = (
            AzureBackend(scheduler)
            if scheduler.draw_bool(0.6)
            else SqliteBackend(scheduler, directory / "cloud.db")
        )
        self.storage = stack.enter_context(closing(storage))
        self.network = SimulatedNetwork(self)
        self.cloud = SimulatedCloud(self)
        self.operator = clients.Operator(self)
        self.store_loss = StoreLossInjector(self)
        self.has_wide_skew = scheduler.draw_bool(scheduler.scenario.wide_skew_probability)
        if self.has_wide_skew:
            self.cloud.max_clock_skew = WIDE_CLOCK_SKEW

    async def run_scenario(self):
        await self._start_system()
        await self._run_fault_phase()
        self.scheduler.stop_faults()
        for shop in self.shops:
            shop.clear_faults()
        if self.has_wide_skew:
            self.cloud.stop_workers()  # It corrects their clocks.
        await asyncio.sleep(max(0, self.scheduler.last_delay_end - self.scheduler.loop.time()))
        if self.network.partitioned_tenant:
            await self._wait_for_quiescence("starved", set(TENANTS) - {self.network.partitioned_tenant})
            self.network.partitioned_tenant = None
            if not self.cloud.drops_notifications:
                await self._wait_for_quiescence("stuck", TENANTS)
                await self._check_backlog_isolation()
        await self.store_loss.resend_workload()
        await self._wait_for_quiescence("stuck", TENANTS)
        await checks.check_quiescent_state(self)
        # An operator who reads the ledgers must be able to finish every remaining document.
        for round_index in range(MAX_REPAIR_ROUNDS):
            if not await self._repair_unfinished_documents():
                break
            await asyncio.sleep(round_index * 200)  # A shop polls a rejected sale only every ten minutes.
            await self._wait_for_quiescence("stuck", TENANTS)
        await checks.check_final_state(self)
        if not self.store_loss.has_lost_streams:
            await note_race.check_note_balances(self)
        await branches.count_branches(self)

    def enter_context(self, context):
        return self._stack.enter_context(context)

    async def cancel_tasks(self):
        while other_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in other_tasks:
                task.cancel()
            await asyncio.gather(*other_tasks, return_exceptions=True)

    async def load_document(self, id):
        commits = await self.storage.fault_free_store.streams.load_commits(id)
        return fold_commits(id, commits) if commits else None

    async def load_documents(self):
        return [
            document for _, id in self.storage.list_row_keys() if (document := await self.load_document(id))
        ]

    def find_workload_item(self, document):
        origin, content = document.origin, document.current.content
        name = content.number if origin.kind == "invoice" else json.loads(content.request)["items"][0]["name"]
        return next(
            workload_item
            for workload_item in self.workload
            if (workload_item.tenant, workload_item.name) == (origin.tenant, name)
        )

    def list_bookings(self, workload_item):
        """Return the entries for `workload_item` in the ledger of its authority or register."""
        if workload_item.is_register_sale:
            return workload_item.shop.find_signed_receipts(workload_item.name)
        if workload_item.kind == "invoice":
            identity = SELLERS[workload_item.tenant].vat_number, workload_item.name
            ledger = self.authorities.zatca.ledger()
            return [
                booking
                for booking in ledger
                if (booking["vat_number"], booking["invoice_number"]) == identity
            ]
        identity = workload_item.tenant, workload_item.body["items"][0]["total"]
        return [
            booking
            for booking in self.authorities.atol.ledger()
            if (booking["group_code"], booking["total"]) == identity
        ]

    def _capture_unexpected_errors(self):
        root = logging.getLogger()
        self._stack.callback(setattr, root, "handlers", root.handlers)
        self._stack.callback(root.setLevel, root.level)
        root.handlers = [_UnexpectedErrorHandler(self.unexpected_errors)]
        root.setLevel(logging.ERROR)

    async def _start_system(self):
        scheduler, records = self.scheduler, self.storage.fault_free_store.records
        await asyncio.gather(
            *(records.put_record(*key, value) for key, value in get_onboarding_snapshot().records.items())
        )
        accounts = AccountRepository(records, MASTER_KEY, scheduler.loop.now)
        for tenant in TENANTS:
            if scheduler.draw_bool(0.5):
                await accounts.save_account(tenant, "SANDBOX", OfdAccount(API_KEY))
            if scheduler.draw_bool(scheduler.scenario.webhook_probability):
                self.subscribed_tenants.add(tenant)
                endpoint = WebhookEndpoint(tenant, f"{RECEIVER_URL}/{tenant}", "whsec_c2VjcmV0")
                await accounts.save_account(tenant, "SANDBOX", WebhookConfig((endpoint,)))
        self._generate_workload()
        self.cloud.start()
        for shop in self.shops:
            await shop.start()

    def _generate_workload(self):
        scheduler, rng, scenario = self.scheduler, self.scheduler.rng, self.scheduler.scenario
        for device in DEVICES[: rng.choice(scenario.shop_counts)]:
            tenant, has_register = rng.choice(TENANTS), scheduler.draw_bool(scenario.register_probability)
            shop = SimulatedShop(self, tenant, device, has_register)
            self.shops.append(self._stack.enter_context(closing(shop)))
            for _ in range(rng.choice(scenario.shop_sale_counts)):
                self.workload.append(clients.build_sale_item(shop.tenant, len(self.workload), shop))
                if fault := scheduler.draw_fault("new sale"):
                    self.network.upload_faults[self.workload[-1].name] = fault
        if scheduler.draw_bool(scenario.edge_unit_probability):
            self.edge_unit = edge_unit = self._stack.enter_context(closing(SimulatedEdgeUnit(self)))
            self.shops.append(edge_unit)
            self.workload += [
                clients.build_invoice_item(scheduler, edge_unit.tenant, number, edge_unit)
                for number in range(rng.randint(1, 3))
            ]
        for _ in range(rng.choice((0, 0, 1, 2))):
            self.workload.append(clients.build_sale_item(rng.choice(TENANTS), len(self.workload)))
        counts = [rng.randint(0 if self.shops else 1, 1 if self.shops else 4), rng.randint(0, 1)]
        if scheduler.draw_bool(0.08) and not scenario.loses_cloud_store:
            self.network.partitioned_tenant = TENANTS[0]
            counts = [BACKLOG_SIZE if scheduler.draw_bool(0.03) else counts[0], 2]
        for tenant, count in zip(TENANTS, counts, strict=True):
            self.workload += [
                clients.build_invoice_item(scheduler, tenant, number) for number in range(count)
            ]
        self.workload += note_race.build_race_items(scheduler)

    async def _run_fault_phase(self):
        scheduler, rng = self.scheduler, self.scheduler.rng
        seconds = FAULT_PHASE_SECONDS
        if scheduler.draw_bool(scheduler.scenario.outage_probability):
            outage_start, outage_seconds = (
                rng.uniform(0, 150),
                rng.choice(scheduler.scenario.outage_hours) * SECONDS_PER_HOUR,
            )
            scheduler.outage_interval, seconds = (
                (outage_start, outage_start + outage_seconds),
                seconds + outage_seconds,
            )
        start_detached_task(self.operator.run_random_actions())
        spread_seconds = rng.choice(scheduler.scenario.spread_seconds)
        senders = []
        for workload_item in self.workload:
            start_seconds = scheduler.outage_interval[1] if scheduler.draw_bool(0.25) else 1
            for _ in range(rng.choice((1, 1, 2))):
                senders.append(
                    clients.submit_until_acknowledged(
                        self, workload_item, start_seconds + rng.uniform(0, spread_seconds)
                    )
                )
        if scheduler.scenario.loses_cloud_store:
            senders.append(self.store_loss.inject_losses())
        await asyncio.gather(asyncio.sleep(seconds), *senders)

    async def _check_backlog_isolation(self):
        """Check that a tenant with more hanging documents than there are workers does not delay another."""
        noisy_tenant, quiet_tenant = TENANTS
        self.network.partitioned_tenant = noisy_tenant
        for index in range(SMALL_HANDLER_COUNT + 2):
            await self._submit_invoice(noisy_tenant, BACKLOG_SIZE + index)
        id = await self._submit_invoice(quiet_tenant, BACKLOG_SIZE)
        await asyncio.sleep(STARVATION_TIMEOUT_SECONDS)
        if not (await self.load_document(id)).has_result:
            raise InvariantViolation("starved", f"{self.workload[-1]} waits for the calls of {noisy_tenant}")
        self.network.partitioned_tenant = None

    async def _submit_invoice(self, tenant, number):
        self.workload.append(invoice := clients.build_invoice_item(self.scheduler, tenant, number))
        _, view = await clients.call_api(
            self, self.cloud, tenant, "POST", "/api/v1/invoices", invoice.body, {"Prefer": "respond-async"}
        )
        invoice.acknowledgements.append(view)
        return view["id"]

    async def _wait_for_quiescence(self, violation_kind, tenants):
        now, delay_seconds = self.scheduler.loop.time(), 30
        # A failed webhook's retry delay is a quarter of its age.
        deadline = now + QUIESCENCE_TIMEOUT_SECONDS + (now / 4 if self.subscribed_tenants else 0)
        while True:
            await asyncio.sleep(delay_seconds)
            if not (unfinished := await checks.find_unfinished_work(self, tenants)):
                return
            if self.scheduler.loop.time() > deadline:
                await checks.check_safety(self)
                raise InvariantViolation(violation_kind, unfinished)
            delay_seconds = min(delay_seconds * 1.5, 600)

    async def _repair_unfinished_documents(self):
        unfinished_documents = [
            document for document in await self.load_documents() if not checks.is_final(document)
        ]
        unfinished_shops = [shop for shop in self.shops if shop.has_unfinished_work()]
        self.scheduler.stop_faults()
        for shop in unfinished_shops:
            await shop.run_operator_actions()
        for document in unfinished_documents:
            if document.has_result:
                await self.operator.repair_document(document)
        return unfinished_documents or unfinished_shops
