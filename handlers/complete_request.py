"""CompleteRequest: complete the stream, then close the intake row, so that a crash leaves the row open."""

from domain.workflow.document import Status
from domain.workflow.events import RequestCompleted
from handlers.outputs import enqueue_webhooks, publish_latest_event, store_projection, try_commit_with_outputs
from handlers.ports import RowStatus
from handlers.steps import StepResult
from handlers.unit_of_work import UnitOfWork


async def complete_request(uow: UnitOfWork) -> StepResult:
    async with uow.context.get_completion_limiter(uow.tenant):
        current = uow.document.current
        if current.terminal_event and not current.completed:
            uow.record_events(
                RequestCompleted(at=uow.context.clock(), outcome=current.terminal_event.outcome)
            )
        status = RowStatus.PASS if uow.document.status is Status.CLEARED else RowStatus.FAIL
        if await try_commit_with_outputs(uow, status, None):
            await publish_latest_event(uow)  # Best effort: on a host, nothing subscribes to it.
            return StepResult()

        await uow.commit()
        if (await uow.get_row()).is_open:
            await store_projection(uow)
            await publish_latest_event(uow)
            await enqueue_webhooks(uow)
            await uow.write_row(status, None)
    return StepResult()
