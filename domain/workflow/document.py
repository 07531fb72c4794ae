"""A document's state, and the one reducer that folds its stream into it.

Document codes:
- `EARLIER_REVISION_BOOKED`: In doubt: the authority accepted an earlier revision after this one was made.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from json.encoder import encode_basestring_ascii

from domain.diagnostics import Diagnostic
from domain.workflow.events import (
    AttemptFailed,
    ChainPinned,
    Commit,
    Content,
    DeliveryStarted,
    DoubtResolved,
    Event,
    InputReceived,
    JobSubmitted,
    JobTerminal,
    Metadata,
    PollRequested,
    RejectionDismissed,
    RequestCompleted,
    RequestDiscovered,
    RequestReset,
    RequestRetried,
    RequestRevised,
    SubmissionPrepared,
)


class Status(StrEnum):
    CREATED = "CREATED"
    PROCESSING = "PROCESSING"
    CLEARED = "CLEARED"
    REJECTED = "REJECTED"
    FAILED = "FAILED"


_FINAL_STATUS = {
    "accepted": Status.CLEARED,
    "rejected": Status.REJECTED,
    "failed": Status.FAILED,
    "in_doubt": Status.FAILED,
}


def derive_document_id(*identity: str) -> str:
    """Return the UUID for `identity`. The mapping must never change: it makes intake idempotent."""
    # Equals UUID(bytes=sha256(json.dumps(identity))[:16], version=5), in a third of the time.
    digits = hashlib.sha256(f"[{', '.join(map(encode_basestring_ascii, identity))}]".encode()).hexdigest()
    variant = "89ab"[int(digits[16], 16) % 4]
    return f"{digits[:8]}-{digits[8:12]}-5{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:32]}"


@dataclass(slots=True)
class Revision:
    """One version of a document's payload, and its processing state."""

    number: int
    content: Content
    pin: ChainPinned | None = None
    submission: SubmissionPrepared | None = None
    active_delivery: DeliveryStarted | None = None
    submitted_at: datetime | None = None
    unconfirmed_deliveries: dict[int, DeliveryStarted] = field(default_factory=dict)
    """Sends that may have arrived, by delivery number."""
    clock_step_back: timedelta = timedelta()
    """The most by which a failure is dated before an unconfirmed send that preceded it."""
    failure: AttemptFailed | None = None
    failure_count: int = 0
    attempt_count: int = 0
    bypass_breaker: bool = False
    """An operator requested the next send, so it ignores the circuit breaker."""
    job: JobSubmitted | None = None
    poll: PollRequested | None = None
    terminal_event: JobTerminal | None = None
    completed: bool = False
    dismissed: bool = False
    parsed_request: object = field(default=None, compare=False, repr=False)
    """A cache of `content.request` for the document's kind, which decodes it in several steps."""

    @property
    def resend_until(self) -> datetime | None:
        return min(
            (
                started.resend_until
                for started in self.unconfirmed_deliveries.values()
                if started.resend_until
            ),
            default=None,
        )


@dataclass(slots=True)
class Document:
    id: str
    origin: RequestDiscovered
    revisions: list[Revision]
    current: Revision
    """The last element of `revisions`."""
    last_event: Event
    delivery_count: int = 0
    inputs: Metadata = field(default_factory=dict)
    decisions: list[DoubtResolved] = field(default_factory=list)

    @property
    def status(self) -> Status:
        current = self.current
        if current.terminal_event:
            return _FINAL_STATUS[current.terminal_event.outcome] if current.completed else Status.PROCESSING
        if current.failure:
            return Status.FAILED
        return Status.CREATED if self.last_event is self.origin else Status.PROCESSING

    @property
    def has_result(self) -> bool:
        """Whether a caller that waits for the result can stop waiting."""
        return self.status not in (Status.CREATED, Status.PROCESSING)

    @property
    def in_doubt(self) -> bool:
        return self.current.terminal_event is not None and self.current.terminal_event.outcome == "in_doubt"


def create_document(id: str, event: Event) -> Document:
    if not isinstance(event, RequestDiscovered):
        raise ValueError(f"The stream of document {id} does not start with RequestDiscovered.")
    first_revision = Revision(1, event.content)
    return Document(id, event, [first_revision], first_revision, event)


def fold_commits(id: str, commits: Sequence[Commit]) -> Document:
    first_event, *later_events = (event for commit in commits for event in commit)
    document = create_document(id, first_event)
    for event in later_events:
        apply_event(document, event)
    return document


def apply_event(document: Document, event: Event) -> None:
    if isinstance(event, RequestReset):
        return
    document.last_event = event
    current = document.current
    match event:
        case SubmissionPrepared():
            current.submission, current.failure = event, None
        case DeliveryStarted():
            document.delivery_count = event.delivery
            current.active_delivery = current.unconfirmed_deliveries[event.delivery] = event
            current.submitted_at, current.failure, current.bypass_breaker = event.at, None, False
        case JobSubmitted():
            if event.delivery is None or event.delivery in current.unconfirmed_deliveries:
                current.active_delivery = current.failure = None
                current.job = event if event.job is not None else current.job
        case PollRequested():
            current.poll = event
        case JobTerminal():
            _apply_terminal_event(current, event)
        case RequestCompleted():
            current.completed = True
        case ChainPinned():
            current.pin = event
        case InputReceived():
            document.inputs |= event.metadata
        case AttemptFailed():
            _apply_failure(current, event)
        case RequestRetried():
            _reset_attempts(current)
        case DoubtResolved():
            document.decisions.append(event)
            current.unconfirmed_deliveries.clear()
            current.clock_step_back = timedelta()
            _reset_attempts(current)
        case RejectionDismissed():
            current.dismissed = True
        case RequestRevised():
            document.current = Revision(current.number + 1, event.content, bypass_breaker=True)
            document.revisions.append(document.current)


def is_active_delivery(current: Revision, delivery: int | None) -> bool:
    """Return False if `delivery` has been superseded by a later delivery or by a terminal event."""
    active_number = current.active_delivery.delivery if current.active_delivery else None
    return current.terminal_event is None and delivery == active_number


def _apply_failure(current: Revision, event: AttemptFailed) -> None:
    if event.delivery is not None and not event.may_have_arrived:
        current.unconfirmed_deliveries.pop(event.delivery, None)
    for delivery, started in current.unconfirmed_deliveries.items():
        if event.delivery is None or delivery <= event.delivery:
            current.clock_step_back = max(current.clock_step_back, started.at - event.at)
    if is_active_delivery(current, event.delivery):
        current.active_delivery, current.failure, current.bypass_breaker = None, event, False
        current.failure_count += 1
        current.attempt_count += event.spends_attempt


def _apply_terminal_event(current: Revision, event: JobTerminal) -> None:
    """Keep the first terminal event, unless a late response shows that the document was booked."""
    if event.revision != current.number:
        if event.outcome != "accepted":
            return
        error = Diagnostic("EARLIER_REVISION_BOOKED", f"The authority booked revision {event.revision} late.")
        event = JobTerminal(at=event.at, revision=current.number, outcome="in_doubt", errors=(error,))
    elif current.terminal_event and (
        current.terminal_event.outcome == "accepted" or event.outcome != "accepted"
    ):
        return
    current.terminal_event, current.completed = event, False
    current.active_delivery = current.failure = None


def _reset_attempts(current: Revision) -> None:
    current.terminal_event = current.failure = None
    current.completed, current.bypass_breaker = False, True
    current.failure_count = current.attempt_count = 0
