"""The errors that every register driver raises, their causes, and which of them are retried."""

from collections.abc import Awaitable, Callable
from enum import StrEnum

NO_PAPER_MESSAGE = "The register is out of paper. Load a roll and close the cover"
NOT_FISCAL_MESSAGE = "The fiscal drive is not registered, or its archive is closed."

_MAX_ATTEMPTS = 3


class Cause(StrEnum):
    LINK = "link"
    BUSY = "busy"
    PAPER = "paper"
    CLOCK = "clock"
    CASH = "cash"
    DRIVE = "drive"
    SETUP = "setup"
    OWNER = "owner"
    HARDWARE = "hardware"
    STATE = "state"
    SHIFT = "shift"
    CONTENT = "content"
    UNKNOWN = "unknown"


# What a register reports for a query that its firmware lacks.
UNSUPPORTED_CAUSES = (Cause.CONTENT, Cause.SETUP, Cause.UNKNOWN)


class RegisterError(Exception):
    """A failed register operation. `code` is the register's error code, if it returned one."""

    def __init__(self, cause: Cause, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message
        self.code = code


class ResponseLostError(RegisterError):
    """No valid response arrived. The command may have run, and the register can be queried at once."""

    def __init__(self, message: str) -> None:
        super().__init__(Cause.LINK, message)


async def retry_register_operation[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Retry `operation` on transient errors. It must first read the register's state, to be idempotent."""
    for _ in range(_MAX_ATTEMPTS - 1):
        try:
            return await operation()
        except RegisterError as error:
            if not (isinstance(error, ResponseLostError) or error.cause in (Cause.STATE, Cause.SHIFT)):
                raise
    return await operation()
