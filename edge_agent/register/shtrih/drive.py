"""The register's fiscal drive: its archive, its registration and its shifts."""

from datetime import datetime

from edge_agent.register.archive import ArchivedDocument, RegisterIdentity
from edge_agent.register.errors import NOT_FISCAL_MESSAGE, Cause, RegisterError
from edge_agent.register.outcomes import DrivePosition
from edge_agent.register.shift import Cashier
from edge_agent.register.shtrih import receipt, responses
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.device import RegisterDevice
from edge_agent.register.shtrih.responses import DriveStatus, Mode

_SERIAL_FIELD = (18, 1, 1)
_OFD_NAME_FIELD = (18, 1, 10)
_BEGIN_CODES = {
    CommandCode.OPEN_SHIFT: CommandCode.BEGIN_OPEN_SHIFT,
    CommandCode.Z_REPORT: CommandCode.BEGIN_Z_REPORT,
}


class FiscalDrive:
    def __init__(self, device: RegisterDevice) -> None:
        self._device = device
        self._identities: dict[tuple[str, int], RegisterIdentity] = {}
        self.setup_errors: dict[tuple[str, int], RegisterError] = {}
        """By drive and shift, a mismatch of settings and firmware. Each retry would cancel another slip."""

    async def read_position(self) -> DrivePosition:
        status = await self._device.read_drive_status()
        return DrivePosition(status.serial, status.last_document, *await self._device.read_shift_counters())

    async def read_clock(self) -> datetime:
        return await self._device.read_clock()

    async def find_document(self, number: int) -> ArchivedDocument | None:
        return await self._device.find_document(number)

    async def load_identity(self, drive_serial: str, shift_number: int) -> RegisterIdentity:
        """Return the registration data. It is cached, as it can change only between shifts."""
        key = drive_serial, shift_number
        if key not in self._identities:
            registration = await self._device.query(
                RegisterCommand(CommandCode.REGISTRATION), responses.parse_registration
            )
            serial = await self._read_text_field(_SERIAL_FIELD)
            ofd_name = await self._read_text_field(_OFD_NAME_FIELD)
            self._identities = {key: RegisterIdentity(drive_serial, *registration, serial, ofd_name)}
        return self._identities[key]

    async def require_owner(self, drive_serial: str, required_inn: str | None) -> None:
        """Raise unless the drive is registered to `required_inn`. A drive's INN never changes."""
        if required_inn:
            identity = next((it for it in self._identities.values() if it.drive_serial == drive_serial), None)
            (identity or await self.load_identity(drive_serial, -1)).require_inn(required_inn)

    async def ensure_ready(self, required_inn: str | None) -> tuple[DriveStatus, bool]:
        """Reset the register to idle. Return the drive's status and whether its shift has expired."""
        if required_inn and not any(it.inn == required_inn for it in self._identities.values()):
            # Check first, so that another company's open receipt is not cancelled.
            await self.require_owner((await self._device.read_drive_status()).serial, required_inn)
        state, status = await self._device.ensure_idle()
        if not status.is_fiscal:
            raise RegisterError(Cause.DRIVE, NOT_FISCAL_MESSAGE)
        await self.require_owner(status.serial, required_inn)
        return status, state.mode == Mode.SHIFT_EXPIRED

    async def open_shift(self, status: DriveStatus, is_expired: bool, cashier: Cashier | None) -> DriveStatus:
        """Open a shift unless a valid one is open, and return the drive's new status."""
        if status.is_shift_open and is_expired:
            await self.sign_report(CommandCode.Z_REPORT, cashier)
            _, status = await self._device.ensure_idle()
        if not status.is_shift_open:
            await self.sign_report(CommandCode.OPEN_SHIFT, cashier)
            await self._device.wait_for_printer()
            status = await self._device.read_drive_status()
        return status

    async def sign_report(self, code: CommandCode, cashier: Cashier | None) -> None:
        if cashier:
            await self._device.execute(RegisterCommand(_BEGIN_CODES[code]))
            for command in receipt.iter_cashier_commands(cashier):
                await self._device.execute(command)
            # A power cut between two commands would silently drop the cashier's tags.
            if not (await self._device.read_drive_status()).is_document_open:
                raise RegisterError(Cause.STATE, "The register dropped the report that was begun.")
        await self._device.execute(RegisterCommand(code))

    async def _read_text_field(self, field: tuple[int, int, int]) -> str | None:
        return responses.decode_text(await self._device.read_table_field(*field) or b"") or None
