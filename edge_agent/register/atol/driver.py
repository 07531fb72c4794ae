"""The `RegisterDriver` for ATOL registers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from random import Random, SystemRandom

from msgspec import structs

from adapters.transport import Transport
from domain.parsing import FieldError
from domain.russia import FiscalDoc, ResolvedSale
from edge_agent.register import archive
from edge_agent.register.atol.client import Sleep, Task, WebRequestsAddress, WebRequestsClient
from edge_agent.register.atol.device import AtolDevice, AtolState, get_print_state
from edge_agent.register.atol.drawer import AtolDrawer
from edge_agent.register.atol.signing import AtolSignTransaction
from edge_agent.register.atol.tasks import build_cashier_task
from edge_agent.register.cash import CashIntent, CashMove, CashOutcome, CashTransaction, StoreCashIntent
from edge_agent.register.driver import get_local_time
from edge_agent.register.errors import Cause, RegisterError, retry_register_operation
from edge_agent.register.outcomes import DrivePosition, Intent, Outcome, PrintState, StoreIntent
from edge_agent.register.shift import Cashier, ClosedShift, OpenedShift, ShiftTotals
from edge_agent.register.status import (
    DRIVE_CLOSED_WARNING,
    DRIVE_FULL_WARNING,
    ArchiveScan,
    RegisterStatus,
    ShiftState,
    iter_status_warnings,
)

_SHIFT_STATES = {"opened": ShiftState.OPEN, "expired": ShiftState.EXPIRED, "closed": ShiftState.CLOSED}


class AtolRegister:
    """`now` returns the time in the shop's time zone, and is used only to measure the clock drift."""

    def __init__(
        self,
        transport: Transport,
        address: WebRequestsAddress,
        *,
        now: Callable[[], datetime] = get_local_time,
        sleep: Sleep = asyncio.sleep,
        rng: Random | None = None,
    ) -> None:
        self.required_inn: str | None = None
        self._device = AtolDevice(WebRequestsClient(transport, address, sleep, rng or SystemRandom()))
        self._now = now
        self._lock = asyncio.Lock()

    def iter_unsupported_fields(self, sale: ResolvedSale) -> Iterator[FieldError]:
        return iter(())

    async def sign(self, sale: ResolvedSale, remember: StoreIntent, earlier: Intent | None = None) -> Outcome:
        async with self._lock:
            return await AtolSignTransaction(
                self._device, self.required_inn, sale, remember, earlier
            ).execute()

    async def move_cash(
        self, move: CashMove, store_intent: StoreCashIntent, stored_intent: CashIntent | None = None
    ) -> CashOutcome:
        async with self._lock:
            drawer = AtolDrawer(self._device, self.required_inn)
            return await CashTransaction(drawer, move, store_intent, stored_intent).execute()

    async def status(self) -> RegisterStatus:
        return await self._run_with_retries(self._read_status)

    async def acknowledged(self, fn_number: str, fiscal_doc_number: int) -> bool | None:
        async def read_acknowledgement() -> bool | None:
            position = await self._device.read_position()
            if position.drive_serial != fn_number or fiscal_doc_number > position.last_document:
                return None
            # A drive sends its documents in order.
            queue = await self._device.read_ofd_status()
            return not queue.not_sent_count or fiscal_doc_number < queue.not_sent_first_doc_number

        return await self._run_with_retries(read_acknowledgement)

    async def archive_after(self, start: DrivePosition, most: int) -> ArchiveScan:
        return await self._run_with_retries(partial(archive.scan_archive_after, self._device, start, most))

    async def archive_within(self, age: timedelta) -> ArchiveScan:
        return await self._run_with_retries(partial(archive.scan_recent_archive, self._device, age))

    async def open_shift(self, cashier: Cashier | None = None) -> OpenedShift:
        async def open_and_find_shift() -> OpenedShift:
            state = await self._device.open_shift(await self._read_ready_state(), cashier)
            paper = PrintState.PRINTED if state.has_paper else PrintState.PENDING
            return await archive.find_opened_shift(self._device, paper)

        return await self._run_with_retries(open_and_find_shift)

    async def read_totals(self) -> ShiftTotals:
        async def read_own_totals() -> ShiftTotals:
            return await self._device.read_totals(await self._device.read_own_state(self.required_inn))

        return await self._run_with_retries(read_own_totals)

    async def x_report(self) -> None:
        async with self._lock:
            await retry_register_operation(self._read_ready_state)
            await self._device.run_printing_task({"type": "reportX"})

    async def z_report(self, cashier: Cashier | None = None) -> ClosedShift | None:
        return await self._run_with_retries(partial(self._close_shift, cashier))

    async def print_copy(self, sale: ResolvedSale, doc: FiscalDoc) -> None:
        async with self._lock:
            position = (await retry_register_operation(self._read_ready_state)).position
            if position.drive_serial != doc.fn_number:
                raise RegisterError(
                    Cause.CONTENT, f"Drive {doc.fn_number} has left the register and cannot be searched."
                )
            task: Task = {"type": "printFnDocument", "fiscalDocumentNumber": doc.fiscal_doc_number}
            await self._device.run_printing_task(task)

    async def open_drawer(self) -> None:
        async def release_drawer() -> None:
            await self._device.read_own_state(self.required_inn)
            await self._device.client.run_tasks([{"type": "openCashDrawer"}])

        await self._run_with_retries(release_drawer)

    async def _close_shift(self, cashier: Cashier | None) -> ClosedShift | None:
        state = await self._device.read_own_state(self.required_inn)
        paper = PrintState.PRINTED if state.has_paper else PrintState.PENDING
        if state.shift.state != "closed":
            state.require_ready()
            result = await self._device.run_printing_task(build_cashier_task("closeShift", cashier))
            paper, params = get_print_state(result), result.fiscal_params
            # Use the result if it is complete: without paper, the queue is now blocked to queries.
            if params and params.fiscal_document_sign and params.fiscal_document_date_time:
                return ClosedShift(
                    state.shift.number,
                    state.position.last_receipt,
                    state.position.drive_serial,
                    params.fiscal_document_number,
                    str(int(params.fiscal_document_sign)),
                    params.fiscal_document_date_time.replace(tzinfo=None, second=0, microsecond=0),
                    paper,
                )
        return await archive.find_closed_shift(self._device, paper)

    async def _read_ready_state(self) -> AtolState:
        state = await self._device.read_own_state(self.required_inn)
        state.require_ready()
        return state

    async def _read_status(self) -> RegisterStatus:
        state = await self._device.read_own_state(self.required_inn)
        queue, clock = await self._device.read_ofd_status(), state.clock
        expiry_date, oldest_unsent = state.drive_info.validity_date.date(), clock
        if queue.not_sent_count:
            with suppress(ValueError):
                oldest_unsent = datetime.fromisoformat(queue.not_sent_first_doc_date_time).replace(
                    tzinfo=None
                )
        status = RegisterStatus(
            drive_serial=state.position.drive_serial,
            drive_expires=expiry_date,
            drive_days_left=(expiry_date - clock.date()).days,
            last_document=state.position.last_document,
            shift=_SHIFT_STATES[state.shift.state],
            has_paper=state.has_paper,
            clock=clock,
            clock_drift_s=int((clock - self._now().replace(tzinfo=None, microsecond=0)).total_seconds()),
            unsent_count=queue.not_sent_count,
            oldest_unsent_age_s=max(0, int((clock - oldest_unsent).total_seconds())),
        )
        warnings = list(iter_status_warnings(status))
        if not state.device.fn_fiscal:
            warnings.insert(0, DRIVE_CLOSED_WARNING)
        if state.drive.warnings.memory_overflow:
            warnings.append(DRIVE_FULL_WARNING)
        return structs.replace(status, warnings=tuple(warnings))

    async def _run_with_retries[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            return await retry_register_operation(operation)
