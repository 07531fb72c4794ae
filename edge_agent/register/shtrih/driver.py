"""The `RegisterDriver` for Shtrih-M and POS Center registers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from domain.parsing import FieldError
from domain.russia import FiscalDoc, ResolvedSale
from edge_agent.register import archive
from edge_agent.register.cash import CashIntent, CashMove, CashOutcome, CashTransaction, StoreCashIntent
from edge_agent.register.driver import get_local_time
from edge_agent.register.errors import retry_register_operation
from edge_agent.register.outcomes import DrivePosition, Intent, Outcome, StoreIntent
from edge_agent.register.port import Port
from edge_agent.register.shift import Cashier, ClosedShift, OpenedShift, ShiftTotals
from edge_agent.register.shtrih import commands, receipt
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.device import RegisterDevice, Sleep
from edge_agent.register.shtrih.drawer import ShtrihDrawer
from edge_agent.register.shtrih.drive import FiscalDrive
from edge_agent.register.shtrih.health import read_status
from edge_agent.register.shtrih.link_layer import LinkLayer
from edge_agent.register.shtrih.settings import RegisterSettings
from edge_agent.register.shtrih.signing import SignTransaction
from edge_agent.register.shtrih.text_copy import format_copy_lines
from edge_agent.register.status import ArchiveScan, RegisterStatus

_FIRST_DRAWER = b"\x00"
_FEED_LINE_COUNT = 6


class Register:
    """`now` returns the time in the shop's time zone, and is used only to measure the clock drift."""

    def __init__(
        self,
        port: Port,
        settings: RegisterSettings | None = None,
        *,
        now: Callable[[], datetime] = get_local_time,
        sleep: Sleep = asyncio.sleep,
    ) -> None:
        self.required_inn: str | None = None
        self._settings = settings or RegisterSettings()
        self._device = RegisterDevice(LinkLayer(port), self._settings.password, sleep)
        self._drive = FiscalDrive(self._device)
        self._now = now
        self._lock = asyncio.Lock()

    def iter_unsupported_fields(self, sale: ResolvedSale) -> Iterator[FieldError]:
        return receipt.iter_unsupported_fields(sale, self._settings)

    async def sign(self, sale: ResolvedSale, remember: StoreIntent, earlier: Intent | None = None) -> Outcome:
        async with self._lock:
            transaction = SignTransaction(
                self._device, self._drive, self._settings, self.required_inn, sale, remember, earlier
            )
            return await transaction.execute()

    async def move_cash(
        self, move: CashMove, store_intent: StoreCashIntent, stored_intent: CashIntent | None = None
    ) -> CashOutcome:
        async with self._lock:
            return await CashTransaction(self._create_drawer(), move, store_intent, stored_intent).execute()

    async def status(self) -> RegisterStatus:
        async def read_own_status() -> RegisterStatus:
            status = await read_status(self._device, self._now)
            await self._drive.require_owner(status.drive_serial, self.required_inn)
            return status

        return await self._run_with_retries(read_own_status)

    async def acknowledged(self, fn_number: str, fiscal_doc_number: int) -> bool | None:
        async def read_acknowledgement() -> bool | None:
            if (await self._device.read_drive_status()).serial != fn_number:
                return None
            document = await self._device.find_document(fiscal_doc_number)
            return document.is_acknowledged if document else None

        return await self._run_with_retries(read_acknowledgement)

    async def archive_after(self, start: DrivePosition, most: int) -> ArchiveScan:
        return await self._run_with_retries(partial(archive.scan_archive_after, self._drive, start, most))

    async def archive_within(self, age: timedelta) -> ArchiveScan:
        return await self._run_with_retries(partial(archive.scan_recent_archive, self._drive, age))

    async def open_shift(self, cashier: Cashier | None = None) -> OpenedShift:
        async def open_and_find_shift() -> OpenedShift:
            await self._drive.open_shift(*await self._drive.ensure_ready(self.required_inn), cashier)
            return await archive.find_opened_shift(self._drive, await self._device.read_print_state())

        return await self._run_with_retries(open_and_find_shift)

    async def read_totals(self) -> ShiftTotals:
        return await self._run_with_retries(self._create_drawer().read_totals)

    async def x_report(self) -> None:
        async with self._lock:
            await retry_register_operation(partial(self._drive.ensure_ready, self.required_inn))
            await self._device.execute(RegisterCommand(CommandCode.X_REPORT))

    async def z_report(self, cashier: Cashier | None = None) -> ClosedShift | None:
        async def close_and_find_shift() -> ClosedShift | None:
            status = await self._device.read_drive_status()
            await self._drive.require_owner(status.serial, self.required_inn)
            if status.is_shift_open:
                await self._device.ensure_idle()
                await self._drive.sign_report(CommandCode.Z_REPORT, cashier)
            return await archive.find_closed_shift(self._drive, await self._device.read_print_state())

        return await self._run_with_retries(close_and_find_shift)

    async def print_copy(self, sale: ResolvedSale, doc: FiscalDoc) -> None:
        async with self._lock:
            status, _ = await retry_register_operation(partial(self._drive.ensure_ready, self.required_inn))
            if (status.serial, status.last_document) == (doc.fn_number, doc.fiscal_doc_number):
                await self._device.execute(RegisterCommand(CommandCode.PRINT_COPY))
                return
            for line in format_copy_lines(sale, doc):
                await self._device.execute(commands.build_print_line(line))
            await self._device.execute(commands.build_feed_paper(_FEED_LINE_COUNT))

    async def open_drawer(self) -> None:
        async def release_drawer() -> None:
            serial = (await self._device.read_drive_status()).serial
            await self._drive.require_owner(serial, self.required_inn)
            await self._device.execute(RegisterCommand(CommandCode.OPEN_DRAWER, _FIRST_DRAWER))

        await self._run_with_retries(release_drawer)

    def _create_drawer(self) -> ShtrihDrawer:
        return ShtrihDrawer(self._device, self._drive, self.required_inn)

    async def _run_with_retries[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            return await retry_register_operation(operation)
