"""A shop: the real edge agent and a register driver, with a simulated register, cashier and operator."""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from functools import cache
from random import Random

from domain.errors import CommandError
from domain.russia import ShopSettings
from edge_agent.agent import Agent
from edge_agent.api.routes import create_api
from edge_agent.cloud_client import CloudClient
from edge_agent.policy import EdgePolicy
from edge_agent.register import AtolRegister, Register
from edge_agent.storage import operator_actions
from edge_agent.storage.buffer import BUFFER_FORMAT_VERSION, Buffer, read_schema
from edge_agent.storage.receipt import FiscalState, UploadState
from edge_agent.timing import Timing
from fiscalflow.runtime.simulator_transport import SIMULATOR_ADDRESS
from services.receipts import MOSCOW
from simulators.register import (
    DriveDocumentType,
    Fault,
    MemoryPort,
    Model,
    RegisterFaultKind,
    RegisterSimulator,
)
from simulators.web_requests import WebRequestsSimulator
from tests.simulation.atol_register import AtolLink
from tests.simulation.buffer_loss import BufferLossInjector
from tests.simulation.cash_moves import SimulatedCashier
from tests.simulation.chaos import SkewedClock, crash_current_process
from tests.simulation.cloud import supervise_program
from tests.simulation.disk import abort_database, open_fault_free_database, open_faulty_database
from tests.simulation.loop import CURRENT_PROCESS, start_detached_task
from tests.simulation.network import CLOUD_URL, serve_in_process

MAX_CLOCK_SKEW = timedelta(days=400)

SETTINGS = ShopSettings()
POLICY = EdgePolicy(watch_seconds=90, sync_seconds=30, heartbeat_seconds=150, max_attempts=2)
_SCHEMA = read_schema(), BUFFER_FORMAT_VERSION
_AWAITS_OPERATOR_CONDITION = "fiscal = 'in_doubt' AND for_person"
_STX = b"\x02"
# Closing a receipt, and cash in and out.
_CHANGING_COMMANDS = (b"\xff\x45", b"\x50", b"\x51")


@cache
def _get_api(device):
    return create_api(None)


def deliver_to_ofd(receive, document):
    if document.operation:
        delivery = {
            "type": "RECEIPT_CORRECTION" if document.kind is DriveDocumentType.CORRECTION else "TICKET",
            "inn": document.inn,
            "rn_kkt": document.registration_number,
            "fn_number": document.drive_serial,
            "fiscal_doc_number": document.number,
            "fiscal_sign": str(document.sign),
            "shift_number": document.shift,
            "fiscal_datetime": document.signed_at.isoformat(),
            "operation": document.operation,
            "total": str(Decimal(document.total) / 100),
        }
        receive(delivery)
    return True


async def record_ledger_decisions(buffer, registers):
    """Decide each sale that awaits an operator from the ledgers of `registers`, and return their count."""
    receipts = buffer.select_receipts(_AWAITS_OPERATOR_CONDITION)
    for receipt in receipts:
        name = json.loads(buffer.load_sale(receipt))["items"][0]["name"]
        with suppress(CommandError):
            if signed_receipts := _find_signed_receipts(registers, name):
                doc = signed_receipts[0]
                fields = (doc.number, doc.sign, doc.signed_at, None, doc.registration_number, doc.inn)
                if not receipt.intent:
                    fields = (*fields[:3], doc.receipt_number, *fields[4:], doc.drive_serial, doc.shift)
                await operator_actions.mark_signed(
                    buffer, receipt.id, operator_actions.ManualFiscalDocument(*fields), "seen"
                )
            else:
                await operator_actions.mark_unsigned(buffer, receipt.id, "not at the OFD")
    return len(receipts)


def _find_signed_receipts(registers, name):
    return [doc for register in registers for doc in register.receipts if doc.lines[0].name == name]


class SimulatedShop:
    buffer_name = "shop's buffer"

    def __init__(self, harness, tenant, device, has_register):
        self._harness, self._scheduler = harness, harness.scheduler
        self.tenant, self.device = tenant, device
        self.clock = SkewedClock(self._scheduler, MAX_CLOCK_SKEW)
        self.registers = []
        """The last is in use. Each earlier one represents a fiscal drive that was removed."""
        self._path, self._app, self._process = harness.directory / f"{device}.db", _get_api(device), None
        self._database = open_fault_free_database(self._path, *_SCHEMA)
        self.is_atol = has_register and self._scheduler.draw_bool(0.4)
        self._cashier = SimulatedCashier(harness, self)
        # Such a shop keeps its drive and moves no cash: see docs/explanation/guarantees.md.
        self._loss_injector = (
            BufferLossInjector(harness, self, self._path) if self._scheduler.draw_bool(0.3) else None
        )
        self._agent_process, self._buffer_ready_event = None, asyncio.Event()
        if has_register:
            self._install_drive()

    @property
    def has_lost_buffer(self):
        return bool(self._loss_injector and self._loss_injector.has_lost_buffer)

    def can_lose_buffer(self):
        return True

    def get_chain_head(self):
        return None

    def kill_agent(self):
        self._buffer_ready_event.clear()
        if self._agent_process:
            self._agent_process.kill()

    async def reopen_buffer(self, prepare_buffer):
        self._database = open_fault_free_database(self._path, *_SCHEMA)
        buffer = await Buffer.open(self._database, self._harness.directory, self.buffer.timing, sandbox=True)
        self.buffer = buffer
        await prepare_buffer(buffer)
        self._buffer_ready_event.set()

    async def start(self):
        timing = Timing(self._get_true_time, rng=Random(self._scheduler.rng.random()))
        self.buffer = await Buffer.open(self._database, self._harness.directory, timing, sandbox=True)
        self._buffer_ready_event.set()
        start_detached_task(supervise_program(self._scheduler, self.device, self._run_agent))
        start_detached_task(self._inject_faults())
        if self.registers and not self._loss_injector:
            self._cashier.start_moves()

    async def serve_request(self, *request):
        return await serve_in_process(self._process, self._app, *request)

    def close(self):
        abort_database(self._database)

    def find_signed_receipts(self, name):
        """Return the receipts for the sale `name` in the registers' ledgers."""
        return _find_signed_receipts(self.registers, name)

    def list_receipts(self):
        return self.buffer.select_receipts("1 ORDER BY sequence")

    def find_acknowledged(self, acknowledgement):
        return self.buffer.find_by_id(acknowledgement["receipt_id"])

    def has_unfinished_work(self):
        return self._cashier.has_unfinished_moves() or any(
            (receipt.fiscal, receipt.upload) != (FiscalState.SIGNED, UploadState.SYNCED)
            for receipt in self.list_receipts()
        )

    def list_awaiting_operator(self):
        return self.buffer.select_receipts(_AWAITS_OPERATOR_CONDITION)

    async def transfer(self, data, timeout_s):
        """Implement the register driver's port, with fault injection."""
        CURRENT_PROCESS.get().raise_if_killed()
        register, scheduler = self.registers[-1], self._scheduler
        is_changing = data[:1] == _STX and data[2:].startswith(_CHANGING_COMMANDS)
        if data[:1] == _STX and (fault := scheduler.draw_fault("close" if is_changing else "command")):
            fault_kind, seconds = (
                RegisterFaultKind(fault.removeprefix("register: ")),
                scheduler.rng.choice((0, 0, 2, 40)),
            )
            register.faults[:] = [Fault(fault_kind, seconds=seconds, keeps_receipt=scheduler.draw_bool(0.5))]
        fault = is_changing and scheduler.draw_fault("signing")
        if fault == "crash before the close":
            crash_current_process()
        response = await MemoryPort(register).transfer(data, timeout_s)
        if is_changing:
            scheduler.record_trace("close", len(register.receipts), response)
        if fault:
            crash_current_process()
        return response

    async def run_operator_actions(self):
        """Retry the dead letters, and resolve each in-doubt sale from the ledger, as an operator would."""
        await operator_actions.retry_all_dead_letters(self.buffer)
        # The ledger is not final while a lost buffer's task can still sign.
        if not (self.is_atol and self.has_lost_buffer and self.registers[-1].run_due_tasks()):
            await record_ledger_decisions(self.buffer, self.registers)

    def clear_faults(self):
        self.clock.skew = timedelta()
        for register in self.registers[-1:]:
            register.faults.clear()
            register.plugged_in = True
            register.machine.load_paper()

    def _get_true_time(self):
        return self._scheduler.loop.now().astimezone(MOSCOW)

    def _install_drive(self):
        model = Model(drive_serial=f"99990789000{self.device[-1]}{len(self.registers):04}")
        receive = self._harness.authorities.ofd.receive
        self.registers.append(
            (WebRequestsSimulator if self.is_atol else RegisterSimulator)(
                model, now=self._get_true_time, deliver=lambda doc: deliver_to_ofd(receive, doc)
            )
        )

    def _build_agent(self, buffer, cloud):
        register = Register(self, now=buffer.timing.now) if self.registers else None
        if self.is_atol:
            link = AtolLink(self._scheduler, self.registers)
            register = AtolRegister(link, SIMULATOR_ADDRESS, now=buffer.timing.now, rng=buffer.timing.rng)
        policy = POLICY.model_copy(update={"max_attempts": self._scheduler.scenario.max_upload_attempts})
        return Agent(buffer, SETTINGS, policy, register, cloud)

    async def _run_agent(self, process):
        scheduler, harness = self._scheduler, self._harness
        await self._buffer_ready_event.wait()
        self._agent_process = process
        timing = Timing(
            lambda: self.clock().astimezone(MOSCOW),
            scheduler.sleep_at_least,
            Random(scheduler.rng.random()),
            lambda: self._get_true_time().timestamp(),
        )
        database = open_faulty_database(scheduler, process, self._path, *_SCHEMA)
        buffer = await Buffer.open(database, harness.directory, timing, sandbox=True)
        key = harness.keys[self.tenant, self.device]
        cloud = CloudClient(harness.network, CLOUD_URL, key, POLICY.cloud_timeout_seconds)
        agent = self._app.state.agent = self._build_agent(buffer, cloud)
        self._process = process
        async with agent.run_workers():
            await asyncio.Event().wait()

    async def _inject_faults(self):
        scheduler = self._scheduler
        while scheduler.is_injecting:
            self.clock.inject_jump("shop's clock")
            if scheduler.draw_fault("arrivals"):
                name = f"{self.tenant}:SANDBOX:{self.device.encode().hex()}:{self.buffer.installation}"
                await self._harness.storage.fault_free_store.records.put_record("arrivals", name, b"[]")
            if self.registers:
                self._inject_register_fault(scheduler.draw_fault("shop"))
            if self._loss_injector:
                await self._loss_injector.inject_fault()
            if scheduler.draw_bool(0.5):
                await self.run_operator_actions()
            await scheduler.sleep_at_least(scheduler.rng.uniform(0, 40))

    def _inject_register_fault(self, fault):
        scheduler = self._scheduler
        register = self.registers[-1]
        register.plugged_in = fault != "register unplugged"
        if fault == "paper out":
            register.machine.run_out_of_paper()
        else:
            register.machine.load_paper()
        if fault == "power cut":
            if self.is_atol:
                register.restart()
            else:
                register.power_cut(keeps_receipt=scheduler.draw_bool(0.5))
            if self._process:
                self._process.kill()
        in_doubt_receipt = self.buffer.find_receipt("fiscal = 'in_doubt' AND NOT for_person")
        if in_doubt_receipt and not self._loss_injector and scheduler.draw_fault("doubt"):
            register.machine.send_to_ofd()
            self._install_drive()
