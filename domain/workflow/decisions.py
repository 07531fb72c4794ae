"""Pure decisions: from a document's state to its next step, or to the events that an input causes.

Document codes:
- `ABANDONED`: An operator dismissed a receipt that its shop never finished.
- `BOOKED_BY_DECISION`: A warning: an operator decided that the authority has the document.
- `GAVE_UP`: No more attempts are scheduled. Fix the cause in the message, then retry.
- `IN_DOUBT`: The authority may have booked it, and a resend is no longer safe. Find out whether it did, and
  record that with `fiscalflow decide`.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from enum import StrEnum
from random import Random

from domain.diagnostics import Diagnostic
from domain.workflow.document import Document, Revision, Status, is_active_delivery
from domain.workflow.events import (
    AttemptFailed,
    AuthorityResponse,
    ChainPinned,
    Commit,
    Content,
    DeliveryStarted,
    DoubtResolved,
    Event,
    InputReceived,
    JobSubmitted,
    JobTerminal,
    PollRequested,
    RejectionDismissed,
    RequestDiscovered,
    RequestReset,
    RequestRetried,
    RequestRevised,
    SubmissionPrepared,
)
from domain.workflow.policy import Policy
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, PendingJob, RouteResult

MAX_RESPONSE_DEPTH = 20
MAX_CLOCK_SKEW = timedelta(hours=1)

IN_DOUBT_RESULT = FinalResult(
    "in_doubt",
    errors=(
        Diagnostic(
            "IN_DOUBT",
            "A send may have reached the authority, which would no longer know a resend for a duplicate. "
            "Find out whether the document was booked, then record the decision.",
        ),
    ),
)


class Step(StrEnum):
    PREPARE = "PrepareSubmission"
    SUBMIT = "SubmitJob"
    POLL = "PollExternalJob"
    COMPLETE = "CompleteRequest"


# The event types that trigger each step. The stream's state decides which step actually runs.
SUBSCRIPTIONS: dict[Step, tuple[type[Event], ...]] = {
    Step.PREPARE: (RequestDiscovered, RequestRevised, InputReceived, ChainPinned, RequestReset),
    Step.SUBMIT: (SubmissionPrepared, RequestRetried, DoubtResolved),
    Step.POLL: (DeliveryStarted, AttemptFailed, JobSubmitted, PollRequested),
    Step.COMPLETE: (JobTerminal, RejectionDismissed),
}


class InvalidStateError(Exception):
    """The document's state does not allow the requested command."""

    def __init__(self, status: Status, in_doubt: bool = False) -> None:
        super().__init__(f"Status is {status}")
        self.status = status
        self.in_doubt = in_doubt


class DocumentDismissedError(InvalidStateError):
    """Another document has replaced this one, so a retry would duplicate the sale."""


class RepeatedDecisionError(Exception):
    """The same decision is already recorded. A duplicate request must not resolve a new in-doubt state."""

    def __init__(self) -> None:
        super().__init__(
            "This decision is recorded already, and the document is in doubt again. "
            "Check anew, and give a new reason."
        )


def is_scheduled_by_fast_clock(current: Revision, now: datetime) -> bool:
    """Return whether the event that set the due time of `current` is in the future, so that time is void."""
    event = current.poll or current.active_delivery or current.failure
    return event is not None and event.at > now + MAX_CLOCK_SKEW


def decide_next_step(
    current: Revision, is_worker_dead: Callable[[str], bool]
) -> tuple[Step, datetime | None]:
    """Return the next step for `current`, and the earliest time at which it may run.

    A delivery's lease is ignored if `is_worker_dead` is true of its worker's ID.
    """
    if current.terminal_event:
        return Step.COMPLETE, None
    if current.poll:
        return Step.POLL, current.poll.due_at
    if current.active_delivery:
        is_abandoned = is_worker_dead(current.active_delivery.worker)
        return Step.POLL, None if is_abandoned else current.active_delivery.lease_until
    if current.failure:
        due_at = current.failure.next_attempt_at or current.resend_until
        return Step.POLL if current.submission else Step.PREPARE, due_at
    return Step.SUBMIT if current.submission else Step.PREPARE, None


def build_terminal_event(revision: int, final_result: FinalResult, now: datetime) -> JobTerminal:
    return JobTerminal(
        at=now,
        revision=revision,
        outcome=final_result.outcome,
        errors=final_result.errors,
        warnings=final_result.warnings,
        metadata=final_result.metadata,
        legal_copy=final_result.legal_copy,
        response=_truncate_response(final_result.response),
    )


def decide_poll_events(current: Revision, final_result: FinalResult, now: datetime, policy: Policy) -> Commit:
    terminal = build_terminal_event(current.number, final_result, now)
    if final_result.retry_as_new_revision and current.number < policy.max_attempts:
        return [terminal, RequestRevised(at=now, by="the workflow", content=current.content)]
    return [terminal]


def decide_submit_events(
    document: Document,
    revision: int,
    delivery: int | None,
    result: RouteResult,
    now: datetime,
    policy: Policy,
    random: Random,
) -> Commit:
    """Return the events for a submit `result`. Late results are recorded too; the reducer resolves them."""
    current = document.current
    match result:
        case FinalResult():
            return [JobSubmitted(at=now, delivery=delivery), build_terminal_event(revision, result, now)]
        case PendingJob():
            submitted = JobSubmitted(
                at=now, delivery=delivery, job=result.job, is_duplicate=result.is_duplicate
            )
            if current.poll or current.number != revision:
                return [submitted]
            return [submitted, PollRequested(at=now, due_at=now + result.poll_delay)]
        case AttemptFailure():
            return decide_failure_events(current, delivery, result, now, policy, random)


def decide_failure_events(
    current: Revision,
    delivery: int | None,
    result: AttemptFailure,
    now: datetime,
    policy: Policy,
    random: Random,
) -> Commit:
    counts_as_attempt = result.kind in (FailureKind.RETRYABLE, FailureKind.PERMANENT)
    is_last_attempt = (
        result.kind is FailureKind.PERMANENT
        or current.attempt_count + counts_as_attempt >= policy.max_attempts
    )
    delay = max(policy.calculate_backoff(current.failure_count, random), result.retry_after)
    failure = AttemptFailed(
        at=now,
        delivery=delivery,
        message=result.message,
        may_have_arrived=result.may_have_arrived,
        spends_attempt=counts_as_attempt,
        next_attempt_at=None if is_last_attempt else now + delay,
        response=_truncate_response(result.response),
        is_account_error=result.kind is FailureKind.ACCOUNT,
    )
    may_become_in_doubt = any(
        started.resend_until and (number != delivery or result.may_have_arrived)
        for number, started in current.unconfirmed_deliveries.items()
    )
    # Stay open if a delivery is unconfirmed, to be marked in doubt when the resend window ends.
    if not is_last_attempt or may_become_in_doubt or not is_active_delivery(current, delivery):
        return [failure]
    error = Diagnostic("GAVE_UP", result.message)
    return [failure, JobTerminal(at=now, revision=current.number, outcome="failed", errors=(error,))]


def decide_retry_events(
    document: Document, by: str, now: datetime, corrected_content: Content | None = None, reason: str = ""
) -> Commit:
    """Return the events for a manual retry. FAILED reuses its payload; only a rejection allows a new one."""
    status, current = document.status, document.current
    is_changed = corrected_content is not None and corrected_content.digest != current.content.digest
    if current.dismissed:
        raise DocumentDismissedError(status)
    # The outcome "failed" is recorded only if no send can have arrived, so it is as definite as a rejection.
    has_failed_permanently = (
        current.completed
        and current.submission
        and current.terminal_event
        and current.terminal_event.outcome == "failed"
    )
    if status is Status.REJECTED or (has_failed_permanently and is_changed):
        return [RequestRevised(at=now, by=by, content=corrected_content or current.content, reason=reason)]
    if status is not Status.FAILED or document.in_doubt or is_changed:
        raise InvalidStateError(status, document.in_doubt)
    return [RequestRetried(at=now, by=by, reason=reason)]


def resolve_doubt(document: Document, by: str, reason: str, booked: bool, now: datetime) -> Commit:
    if not document.in_doubt:
        raise InvalidStateError(document.status)
    if any(
        (previous.by, previous.reason, previous.booked) == (by, reason, booked)
        for previous in document.decisions
    ):
        raise RepeatedDecisionError
    if not booked:
        decision = DoubtResolved(at=now, by=by, reason=reason, booked=False)
        # A job that ended in doubt is finished, so polling it again would never terminate.
        revised = RequestRevised(at=now, by=by, content=document.current.content)
        return [decision, revised] if document.current.job else [decision]
    return decide_booking_events(document, by, reason, now)


def decide_booking_events(document: Document, by: str, reason: str, now: datetime) -> Commit:
    warning = Diagnostic("BOOKED_BY_DECISION", f"{by} decided that the authority has this document: {reason}")
    accepted = build_terminal_event(
        document.current.number, FinalResult("accepted", warnings=(warning,)), now
    )
    return [DoubtResolved(at=now, by=by, reason=reason, booked=True), accepted]


def decide_abandon_events(document: Document, by: str, reason: str, now: datetime) -> Commit:
    """Return the events that reject a document that is never sent and will get no further input."""
    error = Diagnostic("ABANDONED", f"{by} gave up waiting for its shop: {reason}")
    rejected = build_terminal_event(document.current.number, FinalResult("rejected", (error,)), now)
    return [rejected, RejectionDismissed(at=now, by=by, reason=reason)]


def _truncate_response(response: AuthorityResponse | None) -> AuthorityResponse | None:
    """Truncate `response`: a body at the parser's depth limit could make its stream unreadable."""
    return response and AuthorityResponse(response.status, _truncate_depth(response.body, MAX_RESPONSE_DEPTH))


def _truncate_depth(value: object, max_depth: int) -> object:
    if isinstance(value, dict):
        return (
            {name: _truncate_depth(child, max_depth - 1) for name, child in value.items()}
            if max_depth
            else "…"
        )
    if isinstance(value, list):
        return [_truncate_depth(child, max_depth - 1) for child in value] if max_depth else "…"
    return value
