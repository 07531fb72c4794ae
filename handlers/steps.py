"""What the steps share: the result that they return, calling a route, and reopening an intake row."""

import logging
from collections.abc import Awaitable, Callable, Hashable
from datetime import datetime

from msgspec import Struct

from domain.errors import ConcurrencyError, DocumentExistsError, ServiceUnavailableError
from domain.workflow.events import Commit
from domain.workflow.results import AttemptFailure, FailureKind, RouteResult
from handlers.context import WorkflowContext
from handlers.outputs import store_outputs
from handlers.ports import RowStatus
from handlers.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

CALL_SLOT_TIMEOUT_SECONDS = 1


class SendResult(Struct, frozen=True):
    revision: int
    delivery: int | None
    """None if no delivery was started."""
    result: RouteResult
    at: datetime


class StepResult(Struct, frozen=True):
    not_before: datetime | None = None
    """When to run the step again, if it recorded no event."""
    send_result: SendResult | None = None
    """Recorded but not committed. It must be recorded again after a write conflict, or it would be lost."""
    unexpected_error: Exception | None = None
    """An exception from the route that the step handled as a failed attempt."""


async def call_route[T](
    uow: UnitOfWork, call: Awaitable[T], *, may_send: bool = False
) -> tuple[T | AttemptFailure, Exception | None]:
    """Return the result of `call` and None or, if it has a bug, an AttemptFailure and the exception.

    As a failed attempt, the bug is shown to operators and retried.
    """
    try:
        return await call, None
    except ConcurrencyError, DocumentExistsError, ServiceUnavailableError:
        raise
    except Exception as error:
        log.exception("Document %s: unexpected error", uow.id)
        message = f"Unexpected {type(error).__name__}: {error}"
        return AttemptFailure(FailureKind.RETRYABLE, message, may_send), error


async def run_with_call_slot(
    uow: UnitOfWork, destination: Hashable, step: Callable[[UnitOfWork], Awaitable[StepResult]]
) -> StepResult:
    """Run `step`, which calls `destination`, within the call quota. Postpone it if no slot becomes free.

    A longer wait would occupy a handler, and use up the intake row's lease.
    """
    limiter, keys = uow.context.call_limiter, (uow.tenant, destination)
    if not await limiter.acquire(keys, CALL_SLOT_TIMEOUT_SECONDS):
        return StepResult(not_before=calculate_retry_time(uow.context, uow.document.last_event.at))
    try:
        return await step(uow)
    finally:
        limiter.release(keys)


def calculate_retry_time(context: WorkflowContext, waiting_since: datetime) -> datetime:
    now = context.clock()
    return now + context.policy.calculate_poll_delay(now - waiting_since, context.random)


async def reopen_row(uow: UnitOfWork, command: Commit) -> None:
    """Lease the row with `command` on it, then record `command`.

    In the other order, a crash could leave an unfinished stream with a closed row, hidden from discovery.
    """
    lease_until = uow.context.clock() + uow.context.policy.lease
    await store_outputs(uow)
    await uow.write_row(RowStatus.IN_PROGRESS, lease_until, command)
    uow.record_events(*command)
