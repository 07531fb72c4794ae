"""Signs one sale at most once.

Only the close command signs. Before it, any failure is handled by cancelling the receipt and restarting.
The intent is stored just before the close, while the receipt is open. After that, the sale is restarted
only once the fiscal drive shows that the close did not run.
"""

from contextlib import suppress
from datetime import datetime

from domain.russia import Measure, ResolvedSale
from edge_agent.register.archive import (
    ArchivedDocument,
    convert_to_kopecks,
    find_signed_document,
    match_document,
)
from edge_agent.register.cash import get_cash_payout, require_cash
from edge_agent.register.errors import Cause, RegisterError, retry_register_operation
from edge_agent.register.outcomes import (
    InDoubt,
    Intent,
    Outcome,
    PrintState,
    Refused,
    Signed,
    StoreIntent,
    build_failure_outcome,
)
from edge_agent.register.shift import Cashier
from edge_agent.register.shtrih import commands, receipt, responses
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.device import RegisterDevice
from edge_agent.register.shtrih.drawer import DRAWER_COUNTER
from edge_agent.register.shtrih.drive import FiscalDrive
from edge_agent.register.shtrih.responses import DriveStatus, Submode
from edge_agent.register.shtrih.settings import RegisterSettings
from edge_agent.register.shtrih.vat_check import find_vat_error

_PIECE_COMMAND = receipt.build_unit_command(Measure.PIECE)


class SignTransaction:
    def __init__(
        self,
        device: RegisterDevice,
        drive: FiscalDrive,
        settings: RegisterSettings,
        required_inn: str | None,
        sale: ResolvedSale,
        store_intent: StoreIntent,
        stored_intent: Intent | None,
    ) -> None:
        self._device = device
        self._drive = drive
        self._settings = settings
        self._required_inn = required_inn
        self._sale = sale
        self._store_intent = store_intent
        # Set while a close command may have signed.
        self._pending_intent = stored_intent
        self._confirmed_intent: Intent | None = None
        self._is_shift_expired = False

    async def execute(self) -> Outcome:
        try:
            return await retry_register_operation(self._run_attempt)
        except RegisterError as error:
            return build_failure_outcome(error, has_intent=bool(self._pending_intent))

    async def _run_attempt(self) -> Outcome:
        # A previous process may have been killed after it switched printing off for this sale.
        self._device.may_skip_printing |= not self._sale.print
        if resolved := await self._resolve_intent():
            return resolved
        if field_error := next(receipt.iter_unsupported_fields(self._sale, self._settings), None):
            return Refused.from_field(field_error.loc[1:], field_error.msg)
        try:
            outcome = await self._sign_receipt()
        except RegisterError as error:
            self._is_shift_expired |= error.cause is Cause.SHIFT
            # Even a close that reports an error may have signed: the cutter can jam after signing.
            if error.cause is not Cause.LINK and (resolved := await self._resolve_intent()):
                return resolved
            raise
        if isinstance(outcome, Refused):
            # If this fails, the next register operation cancels the receipt.
            with suppress(RegisterError):
                await self._device.ensure_idle()
        return outcome

    async def _sign_receipt(self) -> Signed | Refused | InDoubt:
        device, sale = self._device, self._sale
        status, is_expired = await self._drive.ensure_ready(self._required_inn)
        is_expired |= self._is_shift_expired
        counters, now = await device.read_shift_counters(), await device.read_clock()
        if refusal := await self._check_sale(status, counters.shift, now):
            return refusal
        if is_expired or not status.is_shift_open:
            status = await self._drive.open_shift(status, is_expired, Cashier.from_sale(sale))
            counters, now = await device.read_shift_counters(), await device.read_clock()
            await self._drive.load_identity(status.serial, counters.shift)
        self._is_shift_expired = False
        if not sale.print and not await device.skip_next_printout():
            return Refused("print: The register's firmware cannot leave a receipt unprinted.")
        receipt_number, is_correction = counters.last_receipt + 1, sale.type.is_correction
        intent = Intent(
            status.serial, status.last_document, counters.shift, receipt_number, now, is_correction
        )
        try:
            if refusal := await self._fill_receipt():
                return refusal
            await self._store_intent(intent)
            self._pending_intent = intent
            return await self._close_receipt(intent)
        except RegisterError as error:
            if error.cause is Cause.SETUP:
                self._drive.setup_errors = {(status.serial, counters.shift): error}
            raise

    async def _check_sale(self, status: DriveStatus, shift_number: int, now: datetime) -> Refused | None:
        """Make every check that needs no open shift and uses no paper."""
        device, sale = self._device, self._sale
        if status.is_shift_open and (error := self._drive.setup_errors.get((status.serial, shift_number))):
            raise RegisterError(error.cause, error.message, error.code)
        identity = await self._drive.load_identity(status.serial, shift_number)
        if not identity.tax_systems & sale.tax_system.code:
            return Refused(f"The register is not registered for the tax system {sale.tax_system}.")
        if self._settings.check_vat_tables and (vat_error := await find_vat_error(device, sale, now)):
            return Refused(vat_error)
        if payout := get_cash_payout(sale):
            require_cash(payout, await device.read_money_counter(DRAWER_COUNTER))
        return None

    async def _fill_receipt(self) -> Refused | None:
        sale_type = self._sale.type
        try:
            await self._device.execute(
                commands.build_open_receipt(
                    is_refund=sale_type.is_refund, is_correction=sale_type.is_correction
                )
            )
        except RegisterError as error:
            # Firmware that lacks corrections still signs other sales.
            if error.cause is Cause.CONTENT or (sale_type.is_correction and error.cause is Cause.SETUP):
                return Refused.from_field(["type"], error.message, error.code)
            raise
        for path, command in receipt.iter_content_commands(self._sale, self._settings):
            try:
                await self._device.execute(command)
            except RegisterError as error:
                if path[-1] == "measure" and error.cause in (Cause.CONTENT, Cause.SETUP):
                    await self._require_units(command, error)
                elif error.cause is not Cause.CONTENT:
                    raise
                return self._build_refusal(path, command, error)
        # A power cut between two commands can silently drop the receipt; the next item opens a new one.
        if (await self._device.read_state()).line_count != len(self._sale.items):
            raise RegisterError(Cause.STATE, "The open receipt does not have the lines that were sent.")
        subtotal = await self._device.query(RegisterCommand(CommandCode.SUBTOTAL), responses.parse_subtotal)
        if subtotal != convert_to_kopecks(self._sale.total):
            return Refused(
                f"The register adds the lines up to {subtotal} kopecks, not to {self._sale.total}."
            )
        return None

    def _build_refusal(
        self, path: receipt.FieldPath, command: RegisterCommand, error: RegisterError
    ) -> Refused:
        if command.code is not CommandCode.ITEM:
            return Refused.from_field(path, error.message, error.code)
        # The rate is the usual cause, as its byte differs between models.
        sale = self._sale
        rate = next(
            it.vat_rate for index, it in enumerate(sale.items) if sale.get_request_index(index) == path[1]
        )
        return Refused(f"items.{path[1]}, with VAT rate {rate}: {error.message}", error.code)

    async def _require_units(self, refused_command: RegisterCommand, refusal: RegisterError) -> None:
        """Raise if the register refuses every unit. Some firmware refuses one unit alone."""
        if refused_command != _PIECE_COMMAND:
            try:
                return await self._device.execute(_PIECE_COMMAND)
            except RegisterError as error:
                if error.cause not in (Cause.CONTENT, Cause.SETUP):
                    raise
        message = "The register refuses units of measure. If it uses FFD 1.05, set ffd to that."
        raise RegisterError(Cause.SETUP, message, refusal.code)

    async def _close_receipt(self, intent: Intent) -> Signed | Refused | InDoubt:
        try:
            close_result = await self._device.query(
                receipt.build_close_command(self._sale, self._settings), responses.parse_close_result
            )
        except RegisterError as error:
            if error.cause is not Cause.CONTENT:
                raise
            return await self._resolve_intent() or Refused(f"payments: {error.message}", error.code)
        if close_result.number > intent.last_document:
            self._confirmed_intent = intent
        document = await self._device.find_document(close_result.number)
        match = document and match_document(document, self._sale, intent)
        if not match or close_result.number <= intent.last_document:
            raise RegisterError(Cause.STATE, f"Document {close_result.number} does not match the close.")
        return await self._build_signed(intent, match, PrintState.PRINTED)

    async def _resolve_intent(self) -> Signed | InDoubt | None:
        """Return the outcome of `_pending_intent`, or None if there is none or its close did not sign."""
        intent = self._pending_intent
        if not intent:
            return None
        state = await self._device.wait_for_printer()
        resolved = await self._search_drive(intent, await self._device.read_drive_status())
        if not resolved and state.submode is not Submode.NO_PAPER:
            # Search again after cancelling the receipt, when a delayed close can no longer execute.
            _, status = await self._device.ensure_idle()
            resolved = await self._search_drive(intent, status)
        if not resolved:
            self._pending_intent = None
        return resolved

    async def _search_drive(self, intent: Intent, status: DriveStatus) -> Signed | InDoubt | None:
        await self._drive.require_owner(status.serial, self._required_inn)
        is_confirmed = intent is self._confirmed_intent
        found = await find_signed_document(
            self._drive, self._sale, intent, status.serial, status.last_document, is_confirmed=is_confirmed
        )
        if isinstance(found, ArchivedDocument):
            # A power cut may have ended the printout, and the register keeps no record of that.
            return await self._build_signed(intent, found, PrintState.UNKNOWN)
        return found

    async def _build_signed(
        self, intent: Intent, document: ArchivedDocument, idle_state: PrintState
    ) -> Signed:
        """Build the outcome. Its paper is `idle_state` if the printer has nothing left to print."""
        identity = await self._drive.load_identity(intent.drive_serial, intent.shift_number)
        doc = identity.build_fiscal_doc(document, self._sale.type, intent.shift_number, intent.receipt_number)
        if not self._sale.print:
            return Signed(doc, PrintState.SKIPPED)
        paper = await self._device.read_print_state()
        return Signed(doc, idle_state if paper is PrintState.PRINTED else paper)
