"""Faults that can be injected into one exchange, in protocol order."""

from enum import StrEnum

from msgspec import Struct


class RegisterFaultKind(StrEnum):
    REQUEST_LOST = "request_lost"
    """The command is not run, and nothing comes back."""
    REQUEST_DAMAGED = "request_damaged"
    """The command is not run, and gets a NAK."""
    POWER_CUT_BEFORE = "power_cut_before"
    """The power fails after the ACK, and the command is not run."""
    ERROR_BEFORE = "error_before"
    """The command is not run, and gets the code `error`."""
    ACK_LOST = "ack_lost"
    """The command is run, and its response comes without the ACK."""
    STRAY_BYTE = "stray_byte"
    """The command is run, and a stray byte precedes the ACK."""
    SLOW = "slow"
    """The command is run, and its response comes after `seconds`."""
    REPLY_LOST = "reply_lost"
    """The command is run, and both the ACK and the response are lost."""
    ANSWER_LOST = "answer_lost"
    """The command is run, and only the ACK comes back."""
    ANSWER_CUT_SHORT = "answer_cut_short"
    """The command is run, and its response is truncated."""
    ANSWER_DAMAGED = "answer_damaged"
    """The command is run, and its response has a wrong checksum."""
    POWER_CUT_AFTER = "power_cut_after"
    """The command is run, and the power fails before the response."""
    ERROR_AFTER = "error_after"
    """The command is run, but gets the code `error`."""
    PAPER_OUT = "paper_out"
    """The command is run, and the paper runs out during the printout."""
    HOST_ACK_LOST = "host_ack_lost"
    """The response is delivered, but the register misses the host's ACK."""
    POWER_CUT_UNSEEN = "power_cut_unseen"
    """The response is delivered, and then the power fails."""


class Fault(Struct, frozen=True):
    """Fires once, on the next request with `command` (any, if None) after `skip` matching requests."""

    kind: RegisterFaultKind
    command: int | None = None
    """The command's code, such as 0xFF45."""
    skip: int = 0
    """How many matching requests pass first."""
    seconds: float = 0
    """How long the line then stays down or, for SLOW, the response delay."""
    error: int = 0x2F
    """The code for ERROR_BEFORE and ERROR_AFTER. By default, the drive timed out."""
    keeps_receipt: bool = False
    """Whether an open receipt survives a power cut."""
