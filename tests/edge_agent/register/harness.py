"""Connects the driver to a simulated register, in memory and on virtual time."""

from datetime import datetime, timedelta

import msgspec

from edge_agent.register import InDoubt, Intent, Register, RegisterSettings, Signed
from simulators.register import Fault, MemoryPort, Model, RegisterSimulator
from tests.domain.russia.sales import build_resolved_sale

CLOSE_COMMAND = 0xFF45
TEA_SALE = build_resolved_sale()


class RegisterHarness:
    def __init__(self, settings=None, *, directory=None, deliver=None, **model):
        self.time = datetime.fromisoformat("2027-01-02T09:00:00+03:00")
        self.host_skew = timedelta()
        self.slept_s = 0
        self.settings = RegisterSettings(**settings or {})
        self.simulator = RegisterSimulator(
            Model(**model), directory=directory, now=lambda: self.time, deliver=deliver
        )
        self.machine = self.simulator.machine
        self.port = MemoryPort(self.simulator, self.sleep)
        self.stored_intent = None
        self.restart_driver()

    def restart_driver(self):
        """Replace the driver with a new instance. Only `stored_intent` is kept."""
        self.register = Register(
            self.port, self.settings, now=lambda: self.time + self.host_skew, sleep=self.sleep
        )

    async def sleep(self, seconds):
        self.slept_s += seconds
        self.advance_time(seconds=seconds)

    def advance_time(self, **duration):
        self.time += timedelta(**duration)

    def inject_fault(self, fault_kind, command=CLOSE_COMMAND, **options):
        self.simulator.faults.append(Fault(fault_kind, command, **options))

    async def store_intent(self, intent):
        self.stored_intent = msgspec.json.encode(intent)

    async def try_sign(self, sale=TEA_SALE):
        intent = self.stored_intent and msgspec.json.decode(self.stored_intent, type=Intent)
        outcome = await self.register.sign(sale, self.store_intent, intent)
        if not isinstance(outcome, InDoubt):
            self.stored_intent = None
        return outcome

    async def sign_sale(self, sale=TEA_SALE):
        outcome = await self.try_sign(sale)
        assert isinstance(outcome, Signed), outcome
        return outcome.doc

    @property
    def document_numbers(self):
        return [receipt.number for receipt in self.simulator.receipts]
