"""The cashier's operations other than selling: shifts, reports, cash moves and copies."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from domain.russia.stored_sale import decode_sale
from edge_agent.agent import Agent
from edge_agent.intake import IdempotencyKeyReusedError
from edge_agent.register import (
    Cashier,
    CashMove,
    Cause,
    ClosedShift,
    OpenedShift,
    RegisterError,
    ShiftTotals,
)
from edge_agent.register.errors import UNSUPPORTED_CAUSES
from edge_agent.storage.cash_queue import BufferedCashMove, CashState
from edge_agent.storage.receipt import BufferedReceipt
from edge_agent.storage.shop_state import ShopState


class OperationConflictError(Exception):
    """The operation does not apply to this shop or receipt."""


class CashierService:
    def __init__(self, agent: Agent) -> None:
        if not agent.register or not agent.signing_worker:
            raise OperationConflictError("This shop has no register: the cloud registers its sales.")
        self._agent, self._register, self._worker = agent, agent.register, agent.signing_worker
        self._cash_queue, self._shop_state = agent.signing_worker.cash_queue, ShopState(agent.buffer)

    @property
    def error_message(self) -> str | None:
        return self._worker.error_message

    async def open_shift(self, cashier: Cashier | None) -> tuple[OpenedShift, bool]:
        """Return the shift's opening document, and whether the shift was open before this call."""
        async with self._lock_shift():
            last_document = (await self._register.status()).last_document
            shift = await self._register.open_shift(cashier)
            await self._worker.resume_sales()
        return shift, shift.fiscal_doc_number <= last_document

    async def close_shift(self, cashier: Cashier | None) -> tuple[ClosedShift | None, ShiftTotals | None]:
        """Return the last shift's closing document and its totals. A repeat returns them again."""
        await self._wait_for_queue()
        async with self._lock_shift():
            if (totals := await self._find_totals()) and totals.is_open:
                await self._shop_state.store_closing_totals(totals)
            await self._worker.pause_failing_sales()
            shift = await self._register.z_report(cashier)
        return shift, self._shop_state.find_closing_totals(shift.shift_number) if shift else None

    async def read_totals(self) -> ShiftTotals:
        await self._wait_for_queue()
        return await self._register.read_totals()

    async def print_x_report(self) -> ShiftTotals | None:
        await self._wait_for_queue()
        async with self._worker.job_lock:
            totals = await self._find_totals()
            await self._register.x_report()
        return totals

    async def move_cash(self, key: str, move: CashMove, *, wait: bool) -> BufferedCashMove:
        """Store `move` durably. With `wait`, wait until the register has recorded it or is blocked."""
        buffered = self._cash_queue.find_by_key(key) or await self._agent.alerts.track_write_errors(
            self._cash_queue.add_move(key, move)
        )
        if buffered.move != move:
            raise IdempotencyKeyReusedError("This Idempotency-Key belongs to another cash move.")
        self._worker.wake_event.set()
        return await self._wait_for_move(buffered) if wait else buffered

    async def print_copy(self, receipt: BufferedReceipt) -> None:
        if receipt.signer != "register" or not (doc := receipt.document):
            raise OperationConflictError("This shop's register has not signed the sale, so it has no copy.")
        if not (encoded_sale := self._agent.buffer.load_sale(receipt)):
            raise OperationConflictError("The receipt is older than keep_days, and its lines are pruned.")
        await self._register.print_copy(decode_sale(encoded_sale), doc)
        await self._worker.queue.mark_reprinted(receipt)

    async def open_drawer(self) -> None:
        await self._register.open_drawer()

    async def _find_totals(self) -> ShiftTotals | None:
        """Return None if the firmware refuses the query, which must not prevent a report."""
        try:
            return await self._register.read_totals()
        except RegisterError as error:
            if error.cause in UNSUPPORTED_CAUSES:
                return None
            raise

    async def _wait_for_queue(self) -> None:
        """Wait for the stored sales and cash moves, so that a report includes them."""
        await self._agent.wait_for_pending_signatures()
        if last_move := self._cash_queue.find_last_move():
            await self._wait_for_move(last_move)

    async def _wait_for_move(self, buffered: BufferedCashMove) -> BufferedCashMove:
        if (buffered := self._cash_queue.reload_move(buffered)).state == CashState.BUFFERED:
            event = self._worker.cash_waiters.get_event(buffered.number)
            self._worker.wake_event.set()
            await self._agent.timing.wait_for_event(event, self._agent.policy.wait_seconds)
        return self._cash_queue.reload_move(buffered)

    @asynccontextmanager
    async def _lock_shift(self) -> AsyncIterator[None]:
        """Stop the queue. Raise if a cash move is in doubt, as closing the shift would erase its evidence."""
        async with self._worker.job_lock:
            if (buffered := self._cash_queue.find_next_move()) and buffered.intent:
                raise RegisterError(
                    Cause.BUSY, f"A cash move is not resolved yet. {buffered.reason or ''}".rstrip()
                )
            yield
