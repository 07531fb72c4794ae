"""The steps of a cash move on an ATOL register."""

from edge_agent.register.atol.device import AtolDevice, AtolState
from edge_agent.register.atol.tasks import build_cashier_task
from edge_agent.register.cash import CashCounters, CashDirection, CashIntent, CashMove

_TASK_TYPES = {"cash_in": "cashIn", "cash_out": "cashOut"}


class AtolDrawer:
    def __init__(self, device: AtolDevice, required_inn: str | None) -> None:
        self._device, self._required_inn = device, required_inn

    async def read_counters(self, direction: CashDirection, intent: CashIntent | None) -> CashCounters:
        if intent and intent.task_id:
            await self._device.client.fence_task(intent.task_id)
        return await self._read_totals(await self._device.read_own_state(self._required_inn), direction)

    async def prepare_move(self, move: CashMove) -> CashIntent:
        state = await self._device.read_state()
        state.require_ready()
        counters = await self._read_totals(await self._device.open_shift(state, move.cashier), move.direction)
        return CashIntent(counters, self._device.client.generate_task_id())

    async def send_move(self, move: CashMove, intent: CashIntent) -> None:
        task = build_cashier_task(_TASK_TYPES[move.direction], move.cashier, cashSum=move.amount)
        await self._device.run_printing_task(task, intent.task_id)

    async def _read_totals(self, state: AtolState, direction: CashDirection) -> CashCounters:
        totals = await self._device.read_totals(state)
        return CashCounters(
            state.position.drive_serial,
            totals.shift_number if totals.is_open else None,
            totals.cash_in_drawer,
            totals.cash_in if direction == "cash_in" else totals.cash_out,
        )
