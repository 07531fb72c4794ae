"""The register's money counters, and the commands that move cash."""

from decimal import Decimal

from domain.russia import PaymentType
from edge_agent.register.archive import convert_to_kopecks
from edge_agent.register.cash import CashCounters, CashDirection, CashIntent, CashMove
from edge_agent.register.errors import UNSUPPORTED_CAUSES, RegisterError
from edge_agent.register.shift import ShiftTotals
from edge_agent.register.shtrih import commands
from edge_agent.register.shtrih.commands import CommandCode
from edge_agent.register.shtrih.device import RegisterDevice
from edge_agent.register.shtrih.drive import FiscalDrive

DRAWER_COUNTER = 241

_MOVE_COUNTERS = {"cash_in": 242, "cash_out": 243}
_MOVE_CODES = {"cash_in": CommandCode.CASH_IN, "cash_out": CommandCode.CASH_OUT}
# Each payment type has four counters: sale, purchase, sale refund and purchase refund.
_SALE_COUNTERS = {
    PaymentType.CASH: 193,
    PaymentType.CARD: 197,
    PaymentType.PREPAYMENT: 4180,
    PaymentType.CREDIT: 4184,
    PaymentType.COUNTER_PROVISION: 4188,
}
_REFUND_OFFSET = 2


class ShtrihDrawer:
    def __init__(self, device: RegisterDevice, drive: FiscalDrive, required_inn: str | None) -> None:
        self._device, self._drive, self._required_inn = device, drive, required_inn

    async def read_counters(self, direction: CashDirection, intent: CashIntent | None) -> CashCounters:
        # The link layer sends only to an idle register, so no earlier command can still run.
        device = self._device
        await device.wait_for_printer()
        status = await device.read_drive_status()
        await self._drive.require_owner(status.serial, self._required_inn)
        return CashCounters(
            status.serial,
            (await device.read_shift_counters()).shift if status.is_shift_open else None,
            await device.read_money_counter(DRAWER_COUNTER),
            await device.read_money_counter(_MOVE_COUNTERS[direction]),
        )

    async def prepare_move(self, move: CashMove) -> CashIntent:
        await self._drive.open_shift(*await self._drive.ensure_ready(self._required_inn), move.cashier)
        return CashIntent(await self.read_counters(move.direction, None))

    async def send_move(self, move: CashMove, intent: CashIntent) -> None:
        code = _MOVE_CODES[move.direction]
        await self._device.execute(commands.build_cash_move(code, convert_to_kopecks(move.amount)))

    async def read_totals(self) -> ShiftTotals:
        device = self._device
        status = await device.read_drive_status()
        await self._drive.require_owner(status.serial, self._required_inn)
        return ShiftTotals(
            is_open=status.is_shift_open,
            shift_number=(await device.read_shift_counters()).shift,
            cash_in_drawer=await device.read_money_counter(DRAWER_COUNTER),
            cash_in=await device.read_money_counter(_MOVE_COUNTERS["cash_in"]),
            cash_out=await device.read_money_counter(_MOVE_COUNTERS["cash_out"]),
            sales=await self._read_payments(0),
            refunds=await self._read_payments(_REFUND_OFFSET),
        )

    async def _read_payments(self, offset: int) -> dict[PaymentType, Decimal]:
        """Return the shift's totals by payment type, omitting those for which the firmware has no counter."""
        amounts = {}
        for payment_type, number in _SALE_COUNTERS.items():
            try:
                amounts[payment_type] = await self._device.read_money_counter(number + offset)
            except RegisterError as error:
                if error.cause not in UNSUPPORTED_CAUSES:
                    raise
        return amounts
