"""PollExternalJob: poll the authority's job for the final result, or resend if there is no job."""

import logging
from datetime import datetime, timedelta
from functools import partial
from typing import cast

from domain.workflow import decisions
from domain.workflow.document_breaker import DocumentBreaker
from domain.workflow.results import AttemptFailure, FinalResult
from handlers.context import PollBreakerKey
from handlers.ports import JobRoute
from handlers.steps import StepResult, calculate_retry_time, call_route, run_with_call_slot
from handlers.submit_job import submit_job, update_breaker
from handlers.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

OVERDUE_AFTER = timedelta(hours=24)


async def poll_external_job(uow: UnitOfWork) -> StepResult:
    origin, current = uow.document.origin, uow.document.current
    if current.job is None or current.job.job is None or current.submission is None:
        return await submit_job(uow)

    await uow.commit()
    destination = current.submission.account or PollBreakerKey(
        origin.route, origin.tenant, origin.environment, origin.kind
    )
    poll = partial(_poll_job, uow.context.get_breaker(destination), current.job.job, current.job.at)
    return await run_with_call_slot(uow, destination, poll)


async def _poll_job(
    breaker: DocumentBreaker, job: str, submitted_at: datetime, uow: UnitOfWork
) -> StepResult:
    context, current, unexpected_error = uow.context, uow.document.current, None
    if breaker.allow_call(uow.id, context.clock()):
        result, unexpected_error = await call_route(
            uow, cast(JobRoute, uow.route).poll_job(uow.document, job)
        )
        update_breaker(uow, breaker, result)
        if isinstance(result, FinalResult):
            uow.record_events(*decisions.decide_poll_events(current, result, context.clock(), context.policy))
            return StepResult()
        if isinstance(result, AttemptFailure):
            log.warning("Document %s: %s", uow.id, result.message)
    if context.clock() - submitted_at > OVERDUE_AFTER:
        log.warning("Document %s has had a pending job since %s", uow.id, submitted_at)
    return StepResult(
        not_before=calculate_retry_time(context, submitted_at), unexpected_error=unexpected_error
    )
