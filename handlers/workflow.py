"""Runs the workflow steps, for notifications, discovery and waiting HTTP requests."""

from collections.abc import Collection
from datetime import datetime

from domain.errors import QuotaExceededError
from domain.log_context import bind_document_id
from domain.parsing import LARGE_REQUEST_LENGTH
from domain.workflow.decisions import Step, decide_next_step, is_scheduled_by_fast_clock
from handlers.complete_request import complete_request
from handlers.conflicts import CONFLICT_DELAYS_SECONDS, retry_on_conflict
from handlers.context import MAX_LARGE_DOCUMENTS, WorkflowContext
from handlers.outputs import (
    publish_latest_event,
    store_outputs,
    store_projection_if_changed,
    try_commit_with_outputs,
)
from handlers.poll_external_job import poll_external_job
from handlers.ports import Notification, RowStatus
from handlers.prepare_submission import prepare_submission
from handlers.steps import SendResult
from handlers.stored_document import read_stored_document
from handlers.submit_job import restore_send_result, submit_job
from handlers.unit_of_work import UnitOfWork

STEPS = {
    Step.PREPARE: prepare_submission,
    Step.SUBMIT: submit_job,
    Step.POLL: poll_external_job,
    Step.COMPLETE: complete_request,
}


async def run_due_steps(uow: UnitOfWork, steps: Collection[Step] = STEPS) -> Exception | None:
    """Run `steps` while one is due. If a different step is due, publish a notification for it.

    Return the last unexpected exception of the route, which was handled as a failed attempt.
    """
    if len(uow.document.current.content.request) <= LARGE_REQUEST_LENGTH:
        return await _run_due_steps(uow, steps)
    limiter, keys = uow.context.large_document_limiter, (uow.tenant,)
    # The wait ends before the row's lease, after which discovery resumes the document.
    if not await limiter.acquire(keys, uow.context.policy.call_timeout_seconds):
        raise QuotaExceededError(
            f"The tenant is at its share of the limit of {MAX_LARGE_DOCUMENTS} large documents in progress."
        )
    try:
        return await _run_due_steps(uow, steps)
    finally:
        limiter.release(keys)


async def _run_due_steps(uow: UnitOfWork, steps: Collection[Step]) -> Exception | None:
    send_result: SendResult | None = None
    unexpected_error: Exception | None = None

    async def run_steps() -> None:
        nonlocal send_result, unexpected_error
        step, due_at = get_next_step(uow)
        # No step subscribes to RequestCompleted, so any worker that sees it closes the row.
        while due_at is None and (step in steps or uow.document.current.completed):
            result = await STEPS[step](uow)
            if step is Step.COMPLETE:
                return
            send_result = result.send_result or send_result
            unexpected_error = result.unexpected_error or unexpected_error
            step, due_at = get_next_step(uow, result.not_before)
        if due_at is None:
            await uow.commit()
            await store_projection_if_changed(uow)
            await publish_latest_event(uow)
            return
        status = RowStatus.IN_PROGRESS if uow.document.current.active_delivery else RowStatus.UNPROCESSED
        if not await try_commit_with_outputs(uow, status, due_at):
            await uow.commit()
            await store_outputs(uow)
            await uow.write_row(status, due_at)

    async def reload_document() -> None:
        await uow.reload()
        if send_result:
            await restore_send_result(uow, send_result)

    with bind_document_id(uow.id):
        await retry_on_conflict(run_steps, before_retry=reload_document)
    return unexpected_error


def get_next_step(uow: UnitOfWork, not_before: datetime | None = None) -> tuple[Step, datetime | None]:
    """Return the next step, with its due time if that is in the future."""
    context = uow.context
    step, due_at = decide_next_step(uow.document.current, context.is_worker_dead)
    if due_at and is_scheduled_by_fast_clock(uow.document.current, context.clock()):
        due_at = None
    if not_before:
        return step, max(not_before, due_at or not_before)
    return step, due_at if due_at and due_at > context.clock() else None


async def handle_notification(
    context: WorkflowContext, notification: Notification, *, run_all_due_steps: bool
) -> None:
    """Run the step that `notification` triggers or, if `run_all_due_steps`, all steps that are due.

    Raise if the step does not finish, so that the notification is redelivered.
    """
    with bind_document_id(notification.document):
        stored = await retry_on_conflict(
            lambda: read_stored_document(context.store, notification.document, None, notification.version),
            delays_seconds=CONFLICT_DELAYS_SECONDS,
        )
        uow = UnitOfWork(context, notification.tenant, stored)
    step, _ = get_next_step(uow)
    if run_all_due_steps:
        await run_due_steps(uow)
    elif uow.version == notification.version:
        await run_due_steps(uow, [step])
    else:
        # The step's events are already stored, but publishing them may have failed.
        await run_due_steps(uow, [])
