"""A shop's connection to a simulated ATOL Web Requests server, with fault injection."""

from fiscalflow.runtime.simulator_transport import InProcessTransport
from simulators.web_requests import TaskFault, TaskFaultKind
from tests.simulation.chaos import crash_current_process
from tests.simulation.loop import CURRENT_PROCESS

# The probability of a fault on a task that changes the register's state, and on any other.
_CHANGE_FAULT_RATE, _QUERY_FAULT_RATE = 0.5, 0.03
_CHANGING_TASKS = (b'"type":"sell', b'"type":"cash')


class AtolLink:
    """The driver's `Transport`. `registers` is the shop's list, whose last entry is in use."""

    def __init__(self, scheduler, registers):
        self._scheduler, self._registers = scheduler, registers

    async def send_request(self, method, url, headers, body, timeout_seconds):
        CURRENT_PROCESS.get().raise_if_killed()
        scheduler, register = self._scheduler, self._registers[-1]
        is_changing = bool(body) and any(task in body for task in _CHANGING_TASKS)
        fault_rate = _CHANGE_FAULT_RATE if is_changing else _QUERY_FAULT_RATE
        if body and scheduler.is_injecting and scheduler.draw_bool(fault_rate):
            fault_kind = scheduler.rng.choice(list(TaskFaultKind))
            register.faults[:] = [TaskFault(fault_kind, seconds=scheduler.rng.choice((0, 0, 2, 15)))]
            scheduler.record_trace("FAULT", f"ATOL register: {fault_kind}")
        crash = is_changing and scheduler.draw_fault("signing")
        if crash == "crash before the close":
            crash_current_process()
        try:
            transport = InProcessTransport(register.handle)
            return await transport.send_request(method, url, headers, body, timeout_seconds)
        finally:
            if is_changing:
                scheduler.record_trace("ATOL task", len(register.receipts), register.machine.cash_in_drawer)
            if crash:
                crash_current_process()
