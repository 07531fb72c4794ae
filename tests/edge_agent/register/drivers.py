"""One interface to both drivers, each with its simulator, on virtual time and with a link that can be cut."""

from datetime import datetime, timedelta
from random import Random

import msgspec

from adapters.transport import TransportError
from edge_agent.register import AtolRegister, CashIntent, InDoubt, Intent, Register, Signed
from fiscalflow.runtime.simulator_transport import SIMULATOR_ADDRESS, InProcessTransport
from simulators.register import Fault, MemoryPort, Model, RegisterFaultKind, RegisterSimulator
from simulators.web_requests import TaskFault, TaskFaultKind, WebRequestsSimulator
from tests.edge_agent.register.harness import TEA_SALE


class SimulatedCrash(BaseException):
    pass


class DriverHarness:
    """After `disconnect_after` exchanges, data in `direction` is dropped."""

    def __init__(self, **model):
        self.time = datetime.fromisoformat("2027-01-02T09:00:00+03:00")
        self.stored_intent, self.exchange_count = None, 0
        self.disconnect_after, self.direction, self.should_crash = None, None, False
        self.replace_register(**model)
        self.restart_driver()

    def replace_register(self, **model):
        self.simulator = self.simulator_class(Model(**model), now=self.get_time)
        self.machine = self.simulator.machine

    def restart_driver(self):
        self.register = self.create_driver()

    def get_time(self):
        return self.time

    def advance_time(self, **duration):
        self.time += timedelta(**duration)

    async def sleep(self, seconds):
        self.advance_time(seconds=seconds)

    async def store_intent(self, intent):
        self.stored_intent = msgspec.json.encode(intent)

    async def try_sign(self, sale=TEA_SALE):
        return await self._run_with_intent(self.register.sign, sale, Intent)

    async def try_move_cash(self, move):
        return await self._run_with_intent(self.register.move_cash, move, CashIntent)

    async def sign_sale(self, sale=TEA_SALE):
        outcome = await self.try_sign(sale)
        assert isinstance(outcome, Signed), outcome
        return outcome.doc

    async def _run_with_intent(self, operation, subject, intent_type):
        intent = self.stored_intent and msgspec.json.decode(self.stored_intent, type=intent_type)
        outcome = await operation(subject, self.store_intent, intent)
        if not isinstance(outcome, InDoubt):
            self.stored_intent = None
        return outcome

    async def _run_exchange(self, deliver, timeout_s):
        """Return the result of `deliver`, or None if the link is cut."""
        self.exchange_count += 1
        if self.disconnect_after is None or self.exchange_count <= self.disconnect_after:
            return await deliver()
        if self.direction == "from the register":
            await deliver()
        if self.should_crash:
            raise SimulatedCrash
        await self.sleep(timeout_s)
        return None


class ShtrihHarness(DriverHarness):
    simulator_class = RegisterSimulator

    def create_driver(self):
        return Register(self, now=self.get_time, sleep=self.sleep)

    async def transfer(self, data, timeout_s):
        port = MemoryPort(self.simulator, self.sleep)
        return await self._run_exchange(lambda: port.transfer(data, timeout_s), timeout_s) or b""

    def lose_volatile_state(self):
        self.simulator.power_cut()

    def cut_power_after(self, operation, seconds):
        command = {"sale": 0xFF45, "cash_in": 0x50, "z_report": 0x41}[operation]
        self.simulator.faults.append(Fault(RegisterFaultKind.POWER_CUT_AFTER, command, seconds=seconds))

    def end_paper_during(self, operation):
        command = {"sale": 0xFF45, "z_report": 0x41}[operation]
        self.simulator.faults.append(Fault(RegisterFaultKind.PAPER_OUT, command))

    def inject_unknown_error(self):
        self.simulator.faults.append(Fault(RegisterFaultKind.ERROR_BEFORE, 0xFF46, error=0xEE))


class AtolHarness(DriverHarness):
    simulator_class = WebRequestsSimulator
    task_types = {"sale": "sell", "cash_in": "cashIn", "z_report": "closeShift"}.get

    def __init__(self, **model):
        self._rng = Random(1)
        super().__init__(**model)

    def create_driver(self):
        return AtolRegister(self, SIMULATOR_ADDRESS, now=self.get_time, sleep=self.sleep, rng=self._rng)

    async def send_request(self, *request):
        transport = InProcessTransport(self.simulator.handle)
        if response := await self._run_exchange(lambda: transport.send_request(*request), request[-1]):
            return response
        raise TransportError("timed out", may_have_arrived=True)

    def lose_volatile_state(self):
        self.simulator.restart()

    def inject_fault(self, fault_kind, task_type="sell", **options):
        self.simulator.faults.append(TaskFault(fault_kind, task_type, **options))

    def cut_power_after(self, operation, seconds):
        self.inject_fault(TaskFaultKind.LINK_LOST_AFTER, self.task_types(operation), seconds=seconds)

    def end_paper_during(self, operation):
        self.inject_fault(TaskFaultKind.PAPER_OUT, self.task_types(operation))

    def inject_unknown_error(self):
        self.inject_fault(TaskFaultKind.ERROR_BEFORE, error=777)


HARNESS_CLASSES = {"shtrih": ShtrihHarness, "atol": AtolHarness}
