"""PrepareSubmission: validate the request and build the payload that will be sent."""

from domain.workflow import decisions
from domain.workflow.events import ChainPinned
from domain.workflow.results import AttemptFailure, AwaitsInput, FinalResult
from handlers.ports import ChainEntry, SignCallback
from handlers.steps import StepResult, call_route
from handlers.unit_of_work import UnitOfWork


async def prepare_submission(uow: UnitOfWork) -> StepResult:
    context, current = uow.context, uow.document.current
    chains, now = context.store.chains, context.clock()

    async def append_entry(chain: str, sign: SignCallback) -> ChainEntry:
        async with context.signing_semaphores[chain]:
            pin = current.pin
            if pin is None:
                pin = ChainPinned(at=now, chain=chain, floor=await chains.get_floor(chain))
                uow.record_events(pin)
            await uow.commit()
            async with uow.pace_write():
                return await chains.get_or_append(pin.chain, pin.floor, uow.id, current.number, sign)

    result, unexpected_error = await call_route(
        uow, uow.route.prepare_submission(uow.document, now, append_entry)
    )
    match result:
        case FinalResult() as final_result:
            uow.record_events(decisions.build_terminal_event(current.number, final_result, now))
        case AwaitsInput(retry_after):
            return StepResult(not_before=now + retry_after)
        case AttemptFailure() as failure:
            uow.record_events(
                *decisions.decide_failure_events(current, None, failure, now, context.policy, context.random)
            )
        case prepared:
            uow.record_events(prepared)
    return StepResult(unexpected_error=unexpected_error)
