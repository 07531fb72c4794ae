"""Cash deposits and withdrawals.

They are not fiscal documents, so the drive's archive cannot resolve one after a lost response. The shift's
counter of deposits or withdrawals can: it is stored before the move, and compared afterwards.
"""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Literal, Protocol

from msgspec import Struct

from domain.russia import PaymentType, ResolvedSale
from edge_agent.register.errors import Cause, RegisterError, retry_register_operation
from edge_agent.register.outcomes import InDoubt, Postponed, Refused
from edge_agent.register.shift import Cashier

CashDirection = Literal["cash_in", "cash_out"]


class CashMove(Struct, frozen=True):
    direction: CashDirection
    amount: Decimal
    cashier: Cashier | None = None


class CashCounters(Struct, frozen=True):
    drive_serial: str
    open_shift_number: int | None
    cash_in_drawer: Decimal
    moved_total: Decimal
    """The shift's total in the direction of the move."""


class CashIntent(Struct, frozen=True):
    counters: CashCounters
    task_id: str | None = None


class CashMoved(Struct, frozen=True, tag=True):
    cash_in_drawer: Decimal


CashOutcome = CashMoved | Refused | Postponed | InDoubt
StoreCashIntent = Callable[[CashIntent], Awaitable[None]]


class CashDrawer(Protocol):
    """The steps of a cash move that differ between drivers."""

    async def read_counters(self, direction: CashDirection, intent: CashIntent | None) -> CashCounters:
        """Return the counters, once the move of `intent` can no longer start."""

    async def prepare_move(self, move: CashMove) -> CashIntent:
        """Open a shift if needed, and return the intent for `move`."""

    async def send_move(self, move: CashMove, intent: CashIntent) -> None: ...


class CashTransaction:
    def __init__(
        self,
        drawer: CashDrawer,
        move: CashMove,
        store_intent: StoreCashIntent,
        stored_intent: CashIntent | None,
    ) -> None:
        self._drawer, self._move, self._store_intent = drawer, move, store_intent
        self._pending_intent = stored_intent

    async def execute(self) -> CashOutcome:
        try:
            return await retry_register_operation(self._run_attempt)
        except RegisterError as error:
            if self._pending_intent:
                return InDoubt(error.cause, f"The cash move may have been recorded. {error.message}")
            if error.cause in (Cause.CASH, Cause.CONTENT, Cause.UNKNOWN):
                return Refused(error.message, error.code)
            return Postponed(error.cause, error.message, error.code)

    async def _run_attempt(self) -> CashOutcome:
        move = self._move
        counters = await self._drawer.read_counters(move.direction, self._pending_intent)
        if resolved := self._resolve_intent(counters):
            return resolved
        if move.direction == "cash_out":
            require_cash(move.amount, counters.cash_in_drawer)
        intent = await self._drawer.prepare_move(move)
        await self._store_intent(intent)
        self._pending_intent = intent
        try:
            await self._drawer.send_move(move, intent)
        except RegisterError as error:
            # A move that reports an error may still be recorded: the cutter can jam afterwards.
            if error.cause is not Cause.LINK and (
                resolved := self._resolve_intent(await self._drawer.read_counters(move.direction, intent))
            ):
                return resolved
            raise
        return self._build_moved(intent)

    def _resolve_intent(self, counters: CashCounters) -> CashMoved | InDoubt | None:
        """Return the outcome of `_pending_intent`, or None if there is none or its move did not run."""
        if not (intent := self._pending_intent):
            return None
        before = intent.counters
        if (counters.drive_serial, counters.open_shift_number) == (
            before.drive_serial,
            before.open_shift_number,
        ):
            if counters.moved_total == before.moved_total + self._move.amount:
                return self._build_moved(intent)
            if counters.moved_total == before.moved_total:
                self._pending_intent = None
                return None
        message = (
            f"The register's counters were changed by someone else. The drawer's total was "
            f"{before.cash_in_drawer} before this move, and is {counters.cash_in_drawer} now."
        )
        return InDoubt(Cause.DRIVE, message, needs_person=True)

    def _build_moved(self, intent: CashIntent) -> CashMoved:
        change = self._move.amount if self._move.direction == "cash_in" else -self._move.amount
        return CashMoved(intent.counters.cash_in_drawer + change)


def get_cash_payout(sale: ResolvedSale) -> Decimal:
    """Return the cash that `sale` takes from the drawer."""
    return sale.sum_net_payments().get(PaymentType.CASH, Decimal()) if sale.type.is_refund else Decimal()


def require_cash(amount: Decimal, cash_in_drawer: Decimal) -> None:
    if amount > cash_in_drawer:
        raise RegisterError(
            Cause.CASH,
            f"The drawer has too little cash: {cash_in_drawer} of {amount}. Record a cash deposit.",
        )
