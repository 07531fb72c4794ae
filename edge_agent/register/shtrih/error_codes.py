"""Maps the firmware's error codes to causes and operator messages."""

from edge_agent.register.errors import NO_PAPER_MESSAGE, Cause, RegisterError

NO_SUCH_DOCUMENT = 0x08
STILL_PRINTING = 0x50
CONFIRM_DATE_MESSAGE = "The register requires its date to be confirmed. Check its clock"

_ERROR_GROUPS: dict[tuple[int, ...], tuple[Cause, str]] = {
    (STILL_PRINTING,): (Cause.BUSY, "The register is still printing"),
    (0x6B, 0x72): (Cause.PAPER, NO_PAPER_MESSAGE),
    (0x58,): (Cause.STATE, "The register has to finish an interrupted printout"),
    (0x16, 0x4E): (Cause.SHIFT, "The shift is over 24 hours old and must be closed"),
    (0x02, 0x4A, 0x55, 0x59, 0x73): (Cause.STATE, "The register is in the wrong state for this command"),
    (0x2F, 0x30): (Cause.STATE, "The fiscal drive did not respond to the register. Check that it is seated"),
    (NO_SUCH_DOCUMENT,): (Cause.DRIVE, "The fiscal drive has no such document"),
    (0x45,): (Cause.CONTENT, "The payments are less than the total"),
    (0x4D,): (Cause.CONTENT, "The cashless payments exceed the total"),
    (0x40,): (Cause.CONTENT, "The register refuses the rounding or discount"),
    (0x09, 0x33, 0x35, 0x36, 0x5E, 0x7E): (Cause.CONTENT, "The register refuses a value"),
    (0x10, 0x4B, 0x94): (Cause.CONTENT, "The receipt is too large for the register"),
    (0x60, 0x61, 0x62, 0x63): (Cause.CONTENT, "A price, quantity or total is too large for the register"),
    (0x8E,): (Cause.CONTENT, "The register refuses a total of zero"),
    tuple(range(0xA0, 0xA6)): (
        Cause.CONTENT,
        "The register demands a marking code, which this driver cannot send",
    ),
    (0x46,): (Cause.CASH, "The register's drawer balance shows too little cash. Record a cash deposit"),
    (0x01, 0x37): (Cause.SETUP, "The firmware lacks a command. Update it, or change the close command"),
    (0x4F,): (Cause.SETUP, "The register refuses the password. Set its system administrator's password"),
    (0x07,): (Cause.CLOCK, "The register's clock is earlier than its last document. Correct it"),
    (0x17,): (Cause.CLOCK, "The register's clock is over 5 minutes off the fiscal drive's. Correct it"),
    (0xC0,): (Cause.CLOCK, CONFIRM_DATE_MESSAGE),
    (0x12,): (Cause.DRIVE, "The fiscal drive has expired or is full. Replace it"),
    (0x14,): (
        Cause.DRIVE,
        "The fiscal drive has stopped: its documents have not reached the OFD for 30 days, or fill it. "
        "Restore the register's own connection and check the OFD contract",
    ),
    (0x03, 0x04): (Cause.HARDWARE, "The fiscal drive has failed. Call the service centre"),
    (0x71,): (Cause.HARDWARE, "The cutter is jammed"),
    (0x74, 0x77, 0x7B): (Cause.HARDWARE, "The register reports a memory, sensor or hardware fault"),
}
_ERRORS_BY_CODE = {code: meaning for codes, meaning in _ERROR_GROUPS.items() for code in codes}


def build_register_error(code: int) -> RegisterError:
    cause, message = _ERRORS_BY_CODE.get(code, (Cause.UNKNOWN, "The register reports an error"))
    return RegisterError(cause, f"{message} (error {code:02X}h).", code)
