"""Reads the register's status, and warns of conditions that will stop it from signing.

Alerts:
- `ofd_annulled`: The OFD has lost its licence. Register with another.
- `ofd_refused`: The OFD refused a document's format. Ask the OFD.
- `ofd_setup`: The OFD asks for the register to be set up. Ask the OFD.
"""

from collections.abc import Callable, Iterator
from datetime import datetime

from msgspec import structs

from domain.diagnostics import Diagnostic
from edge_agent.register.shtrih import responses
from edge_agent.register.shtrih.commands import CommandCode, RegisterCommand
from edge_agent.register.shtrih.device import RegisterDevice
from edge_agent.register.shtrih.responses import Mode, Submode
from edge_agent.register.status import (
    DRIVE_CLOSED_WARNING,
    DRIVE_FULL_WARNING,
    RegisterStatus,
    ShiftState,
    iter_status_warnings,
)

_DRIVE_WARNINGS = {
    0x04: DRIVE_FULL_WARNING,
    0x10: Diagnostic("ofd_refused", "The OFD refused a document's format. Ask the OFD."),
    0x20: Diagnostic("ofd_setup", "The OFD asks for the register to be set up. Ask the OFD."),
    0x40: Diagnostic("ofd_annulled", "The OFD has lost its licence. Register with another."),
}


async def read_status(device: RegisterDevice, host_clock: Callable[[], datetime]) -> RegisterStatus:
    state = await device.wait_for_printer(timeout_s=0.1)
    drive = await device.read_drive_status()
    expiry_date = await device.query(RegisterCommand(CommandCode.DRIVE_EXPIRY), responses.parse_drive_expiry)
    queue = await device.query(RegisterCommand(CommandCode.OFD_QUEUE), responses.parse_ofd_queue)
    clock = await device.read_clock()
    if state.mode == Mode.SHIFT_EXPIRED:
        shift = ShiftState.EXPIRED
    else:
        shift = ShiftState.OPEN if drive.is_shift_open else ShiftState.CLOSED
    status = RegisterStatus(
        drive_serial=drive.serial,
        drive_expires=expiry_date,
        drive_days_left=(expiry_date - clock.date()).days,
        last_document=drive.last_document,
        shift=shift,
        has_paper=state.submode not in (Submode.NO_PAPER, Submode.PRINT_INTERRUPTED),
        clock=clock,
        clock_drift_s=int((clock - host_clock().replace(tzinfo=None, microsecond=0)).total_seconds()),
        unsent_count=queue.length,
        oldest_unsent_age_s=max(0, int((clock - (queue.oldest or clock)).total_seconds())),
    )
    return structs.replace(status, warnings=tuple(_iter_warnings(status, drive)))


def _iter_warnings(status: RegisterStatus, drive: responses.DriveStatus) -> Iterator[Diagnostic]:
    if not drive.is_fiscal:
        yield DRIVE_CLOSED_WARNING
    yield from iter_status_warnings(status)
    yield from (diagnostic for flag, diagnostic in _DRIVE_WARNINGS.items() if drive.warning_flags & flag)
