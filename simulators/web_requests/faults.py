"""Faults that can be injected into one posted request, in protocol order."""

from enum import StrEnum

from msgspec import Struct


class TaskFaultKind(StrEnum):
    REQUEST_LOST = "request_lost"
    """The task is not queued, and the connection is dropped."""
    RESTART_BEFORE = "restart_before"
    """The server restarts before it runs the task."""
    LINK_LOST_BEFORE = "link_lost_before"
    """The link to the register fails before the task runs. A fiscal task blocks the queue."""
    ERROR_BEFORE = "error_before"
    """The task is not run, and gets the code `error`."""
    REQUEST_DELAYED = "request_delayed"
    """The connection is dropped, and the request arrives after `seconds`."""
    RESPONSE_LOST = "response_lost"
    """The task is run, and the connection is dropped."""
    SLOW = "slow"
    """The task is run after `seconds`."""
    LINK_LOST_AFTER = "link_lost_after"
    """The task is run, and the link fails before its result. A fiscal task blocks the queue."""
    ERROR_AFTER = "error_after"
    """The task is run, but gets the code `error`."""
    PAPER_OUT = "paper_out"
    """The task is run, and the paper runs out during the printout."""
    RESTART_AFTER = "restart_after"
    """The task is run, and the server restarts and forgets it."""


class TaskFault(Struct, frozen=True):
    """Fires once, on the next request with a task of `task_type` (any, if None) after `skip` of them."""

    kind: TaskFaultKind
    task_type: str | None = None
    """The task's type, such as `sell`."""
    skip: int = 0
    """How many matching requests pass first."""
    seconds: float = 0
    """The delay of REQUEST_DELAYED and SLOW, or how long the link or the server then stays down."""
    error: int = 115
    """The code for ERROR_BEFORE and ERROR_AFTER. By default, the exchange with the drive failed."""
