"""Executes register commands, and resets the register to an idle state."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from edge_agent.register.archive import ArchivedDocument, convert_to_roubles
from edge_agent.register.errors import (
    NO_PAPER_MESSAGE,
    UNSUPPORTED_CAUSES,
    Cause,
    RegisterError,
    ResponseLostError,
)
from edge_agent.register.outcomes import PrintState
from edge_agent.register.shtrih import commands, error_codes, responses
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.link_layer import LinkLayer
from edge_agent.register.shtrih.responses import DriveStatus, Mode, RegisterState, Submode

Sleep = Callable[[float], Awaitable[None]]

# The same timeouts as in the vendor's driver.
_COMMAND_TIMEOUTS_S = {
    CommandCode.SHORT_STATUS: 3,
    CommandCode.LONG_STATUS: 3,
    CommandCode.Z_REPORT: 65,
    CommandCode.OPEN_SHIFT: 120,
}
_DEFAULT_TIMEOUT_S = 30
_PRINT_TIMEOUT_S = 60
_POLL_INTERVAL_S = 0.02
_PRINT_STATE_TIMEOUT_S = 3
# 0 prints every document, 1 skips the next, and 2 skips all.
_SKIP_PRINTING_FIELD = (17, 1, 7)

PRINTING_SUBMODES = (Submode.PRINTING, Submode.PRINTING_REPORT)


class RegisterDevice:
    def __init__(self, link_layer: LinkLayer, password: int, sleep: Sleep) -> None:
        self._link_layer = link_layer
        self._password = password
        self._sleep = sleep
        self.may_skip_printing = False
        """Set for a paperless sale only, because the field means something else on some models."""

    async def execute(self, command: RegisterCommand) -> None:
        await self.query(command, bytes)

    async def query[T](self, command: RegisterCommand, parser: Callable[[bytes], T]) -> T:
        error_code, data = await self._send_command(command)
        if error_code == error_codes.STILL_PRINTING and command.code is not CommandCode.SHORT_STATUS:
            # STILL_PRINTING means that the command did not run, so resending is safe.
            await self.wait_for_printer()
            error_code, data = await self._send_command(command)
        if error_code:
            raise await self._build_error(error_code)
        try:
            return parser(data)
        except ValueError as parse_error:
            raise _build_parse_error(command, parse_error) from None

    async def read_state(self) -> RegisterState:
        return await self.query(RegisterCommand(CommandCode.SHORT_STATUS), responses.parse_state)

    async def read_clock(self) -> datetime:
        return await self.query(RegisterCommand(CommandCode.LONG_STATUS), responses.parse_clock)

    async def read_drive_status(self) -> DriveStatus:
        return await self.query(RegisterCommand(CommandCode.DRIVE_STATUS), responses.parse_drive_status)

    async def read_shift_counters(self) -> responses.ShiftCounters:
        return await self.query(RegisterCommand(CommandCode.SHIFT), responses.parse_shift_counters)

    async def read_money_counter(self, number: int) -> Decimal:
        command = commands.build_read_money_counter(number)
        return convert_to_roubles(await self.query(command, responses.parse_money_counter))

    async def find_document(self, number: int) -> ArchivedDocument | None:
        try:
            document = await self.query(commands.build_find_document(number), responses.parse_document)
        except RegisterError as error:
            if error.code == error_codes.NO_SUCH_DOCUMENT:
                return None
            raise
        if document.number != number:
            raise ResponseLostError(
                f"Requested document {number}, but the register returned {document.number}."
            )
        return document

    async def read_table_field(self, table: int, row: int, field: int) -> bytes | None:
        """Return a settings table field, or None if the firmware does not have it."""
        try:
            return await self.query(commands.build_read_table(table, row, field), bytes)
        except RegisterError as error:
            if error.cause in UNSUPPORTED_CAUSES:
                return None
            raise

    async def wait_for_printer(self, timeout_s: float = _PRINT_TIMEOUT_S) -> RegisterState:
        """Wait up to `timeout_s` for printing to end. Resume an interrupted printout if paper is loaded."""
        for _ in range(round(timeout_s / _POLL_INTERVAL_S)):
            state = await self.read_state()
            if state.submode is Submode.PAPER_RELOADED:
                error_code, _ = await self._send_command(RegisterCommand(CommandCode.CONTINUE_PRINTING))
                if error_code:
                    raise await self._build_error(error_code)
            elif state.submode in PRINTING_SUBMODES:
                await self._sleep(_POLL_INTERVAL_S)
            else:
                return state
        return await self.read_state()

    async def read_print_state(self) -> PrintState:
        """Return the state of the last printout, after waiting up to 3 s for it to end."""
        try:
            state = await self.wait_for_printer(_PRINT_STATE_TIMEOUT_S)
        except RegisterError:
            return PrintState.UNKNOWN
        return PrintState.PRINTED if state.submode in (Submode.IDLE, Submode.NO_PAPER) else PrintState.PENDING

    async def skip_next_printout(self) -> bool:
        """Keep the next document off the paper. Return False if the firmware has no such setting."""
        value = await self.read_table_field(*_SKIP_PRINTING_FIELD)
        if value == b"\x00":
            self.may_skip_printing = True
            await self.execute(commands.build_write_table(*_SKIP_PRINTING_FIELD, b"\x01"))
        return value is not None

    async def ensure_idle(self) -> tuple[RegisterState, DriveStatus]:
        """Wait for the printer and cancel any open document. Raise if the register is not ready."""
        state = await self.wait_for_printer()
        if state.submode in (Submode.NO_PAPER, Submode.PRINT_INTERRUPTED):
            raise RegisterError(Cause.PAPER, f"{NO_PAPER_MESSAGE}.")
        if state.submode is not Submode.IDLE:
            raise RegisterError(Cause.BUSY, "The register has been printing for over a minute.")
        if state.mode == Mode.CONFIRM_DATE:
            raise RegisterError(Cause.CLOCK, f"{error_codes.CONFIRM_DATE_MESSAGE}.")
        if state.mode not in list(Mode):
            raise RegisterError(Cause.BUSY, f"The register is locked or in service (mode {state.mode}).")
        if state.mode == Mode.DOCUMENT_OPEN:
            await self.execute(RegisterCommand(CommandCode.CANCEL_RECEIPT))
            state = await self.wait_for_printer()
        drive = await self.read_drive_status()
        if drive.is_document_open:
            await self.execute(RegisterCommand(CommandCode.CANCEL_DRIVE_DOCUMENT))
            drive = await self.read_drive_status()
        if self.may_skip_printing:
            # An abandoned paperless receipt must not suppress the next buyer's printout.
            if await self.read_table_field(*_SKIP_PRINTING_FIELD) == b"\x01":
                await self.execute(commands.build_write_table(*_SKIP_PRINTING_FIELD, b"\x00"))
            self.may_skip_printing = False
        return state, drive

    async def _send_command(self, command: RegisterCommand) -> tuple[int, bytes]:
        timeout_s = _COMMAND_TIMEOUTS_S.get(command.code, _DEFAULT_TIMEOUT_S)
        body = await self._link_layer.send_request(command.encode_body(self._password), timeout_s)
        try:
            return responses.split_response(command.code, body)
        except ValueError as parse_error:
            raise _build_parse_error(command, parse_error) from None

    async def _build_error(self, code: int) -> RegisterError:
        error = error_codes.build_register_error(code)
        # Newer firmware adds codes and reuses hardware codes, so its error text is more reliable.
        if error.cause in (Cause.UNKNOWN, Cause.HARDWARE):
            with suppress(RegisterError):
                lookup_error_code, error_text = await self._send_command(commands.build_error_text(code))
                if error_text and not lookup_error_code:
                    return RegisterError(
                        error.cause, f"{error} Firmware text: {responses.decode_text(error_text)}", code
                    )
        return error


def _build_parse_error(command: RegisterCommand, parse_error: ValueError) -> ResponseLostError:
    return ResponseLostError(
        f"The register's response to command {command.code:02X}h is invalid: {parse_error}."
    )
