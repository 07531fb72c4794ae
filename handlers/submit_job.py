"""SubmitJob: commit a lease, then send the stored payload."""

import logging
from datetime import datetime, timedelta

from msgspec.structs import replace

from domain.workflow import decisions
from domain.workflow.document_breaker import DocumentBreaker
from domain.workflow.events import AttemptFailed, Commit, DeliveryStarted, JobSubmitted
from domain.workflow.results import AttemptFailure, FailureKind, PollResult, RouteResult
from handlers.steps import (
    SendResult,
    StepResult,
    calculate_retry_time,
    call_route,
    reopen_row,
    run_with_call_slot,
)
from handlers.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

IN_DOUBT_WARNING_PERIOD = timedelta(hours=3)

BREAKER_OPEN_FAILURE = AttemptFailure(
    FailureKind.OUTAGE, "Not sent: recent calls to this recipient failed.", False
)
LEASE_TOO_SHORT_FAILURE = AttemptFailure(
    FailureKind.OUTAGE, "Not sent: too little of the lease was left.", False
)


async def submit_job(uow: UnitOfWork) -> StepResult:
    submission = uow.document.current.submission
    if submission and submission.account:
        return await run_with_call_slot(uow, submission.account, _submit_payload)
    return await _submit_payload(uow)


async def _submit_payload(uow: UnitOfWork) -> StepResult:
    context, current = uow.context, uow.document.current
    now, deadline = context.clock(), current.resend_until
    account = current.submission.account if current.submission else None

    if account is None:
        result, unexpected_error = await call_route(uow, uow.route.submit_document(uow.document))
        step_result = _record_result(uow, None, result, unexpected_error)
    elif deadline and now >= deadline:
        log.error("Document %s is in doubt and needs an operator's decision", uow.id)
        uow.record_events(decisions.build_terminal_event(current.number, decisions.IN_DOUBT_RESULT, now))
        step_result = StepResult()
    elif current.bypass_breaker or context.get_breaker(account).allow_call(uow.id, now):
        step_result = await _send_payload(uow, context.get_breaker(account), now)
    elif current.failure:
        step_result = StepResult(not_before=calculate_retry_time(context, current.failure.at))
    else:
        # After a crash, this records the abandoned delivery as unconfirmed.
        abandoned_delivery = current.active_delivery.delivery if current.active_delivery else None
        step_result = _record_result(
            uow,
            abandoned_delivery,
            replace(BREAKER_OPEN_FAILURE, may_have_arrived=abandoned_delivery is not None),
        )

    if deadline and not current.terminal_event and now >= deadline - IN_DOUBT_WARNING_PERIOD:
        log.warning("Document %s has no final result, and will be marked in doubt at %s", uow.id, deadline)
    return step_result


async def restore_send_result(uow: UnitOfWork, send_result: SendResult) -> None:
    """Record `send_result` on a document that was reloaded after a conflict, unless its stream has it."""
    await uow.commit()  # A pending command from the row has its own version.
    event_type = AttemptFailed if isinstance(send_result.result, AttemptFailure) else JobSubmitted
    if any(
        isinstance(event, event_type) and (event.delivery, event.at) == (send_result.delivery, send_result.at)
        for commit in uow.stream
        for event in commit
    ):
        return
    events = _decide_events(uow, send_result)
    if uow.document.current.completed:
        await reopen_row(uow, events)
    else:
        uow.record_events(*events)


def update_breaker(uow: UnitOfWork, breaker: DocumentBreaker, result: PollResult) -> None:
    if isinstance(result, AttemptFailure) and result.kind is FailureKind.ACCOUNT:
        log.error("An account is paused: %s", result.message)
    breaker.record_result(uow.id, result, uow.context.clock())


async def _send_payload(uow: UnitOfWork, breaker: DocumentBreaker, now: datetime) -> StepResult:
    context, resend_window = uow.context, uow.route.resend_window
    started = DeliveryStarted(
        at=now,
        delivery=uow.document.delivery_count + 1,
        worker=context.worker,
        lease_until=now + context.policy.lease,
        resend_until=now + resend_window if resend_window else None,
    )
    uow.record_events(started)
    await uow.commit()

    # A worker that stalled in the commit must not send: another may already have taken over.
    if (started.lease_until - context.clock()).total_seconds() < context.policy.call_timeout_seconds:
        return _record_result(uow, started.delivery, LEASE_TOO_SHORT_FAILURE)
    result, unexpected_error = await call_route(uow, uow.route.submit_document(uow.document), may_send=True)
    update_breaker(uow, breaker, result)
    return _record_result(uow, started.delivery, result, unexpected_error)


def _record_result(
    uow: UnitOfWork, delivery: int | None, result: RouteResult, unexpected_error: Exception | None = None
) -> StepResult:
    if isinstance(result, AttemptFailure):
        log.warning("Document %s: %s", uow.id, result.message)
    send_result = SendResult(uow.document.current.number, delivery, result, uow.context.clock())
    uow.record_events(*_decide_events(uow, send_result))
    # Without a delivery nothing was sent, so after a conflict the step can run again.
    return StepResult(
        send_result=None if delivery is None else send_result, unexpected_error=unexpected_error
    )


def _decide_events(uow: UnitOfWork, send: SendResult) -> Commit:
    policy, random = uow.context.policy, uow.context.random
    return decisions.decide_submit_events(
        uow.document, send.revision, send.delivery, send.result, send.at, policy, random
    )
