"""The events of a document's stream. Their tags and encoded field names are a storage format.

A commit is a JSON array of events. Each event has its `type` and its time `at`, and omits a field that has
its default. An event's ID is its position, `DOCUMENT.VERSION.INDEX`. On Event Grid, a notification is a
CloudEvent with that ID and type, and with only `tenant`, `document` and `version` as its data.
"""

import re
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.environment import Environment

Metadata = dict[str, Any]
"""A kind's data about a document, as JSON values. Only that kind's code converts it to structs."""

Outcome = Literal["accepted", "rejected", "failed", "in_doubt"]


class Content(Struct, frozen=True, omit_defaults=True):
    """One revision of a document, as its sender wrote it."""

    request: str
    """The request's text."""
    digest: str
    """A hash that is equal for equivalent requests."""
    number: str
    """The invoice number or the receipt ID."""
    issued_at: datetime
    """In the sender's legal time zone, which decides the document's day."""
    metadata: Metadata = msgspec.field(name="facts", default_factory=dict)
    """Data that is particular to the kind of document."""


class AuthorityResponse(Struct, frozen=True):
    """An authority's HTTP status and body."""

    status: int
    """The HTTP status."""
    body: Any
    """The body, as JSON or as text."""


class BaseEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    at: datetime


class RequestDiscovered(BaseEvent, frozen=True, tag="workflow.request.discovered.v1"):
    """The first event of every stream: the request as it was sent."""

    tenant: str
    """The tenant's ID."""
    environment: Environment
    """The API key's environment."""
    kind: str
    """The kind of document, such as `invoice`, `receipt` or `webhook`."""
    route: str
    """The name of the route that prepares and sends it."""
    content: Content
    """Revision 1."""


class InputReceived(BaseEvent, frozen=True, tag="workflow.input.received.v1"):
    """Data that the sender added after submitting the document, such as its signature."""

    metadata: Metadata = msgspec.field(name="facts")
    """The added data."""


class ChainPinned(BaseEvent, frozen=True, tag="workflow.chain.pinned.v1"):
    """Every worker searches for this revision's chain entry above `floor`, so none appends a second."""

    chain: str
    """The ID of the signing unit's chain."""
    floor: int
    """An invoice counter value (ICV) that was already allocated."""


class SubmissionPrepared(BaseEvent, frozen=True, tag="workflow.submission.prepared.v1"):
    """The bytes to send are stored. Every later send of this revision uses them."""

    payload: str
    """The signed XML or the request body. Empty if there is nothing to send."""
    account: str | None
    """Selects the credentials and circuit breaker for a send. None if there is nothing to send."""
    metadata: Metadata = msgspec.field(name="facts", default_factory=dict)
    """The results of preparation, such as totals, the ICV and the QR code."""
    warnings: tuple[Diagnostic, ...] = ()
    """The warnings of local validation."""


class DeliveryStarted(BaseEvent, frozen=True, tag="workflow.delivery.started.v1"):
    """A worker has leased a send, which starts once this event is durable."""

    delivery: int
    """The send's number within the document."""
    worker: str
    """The worker that holds the lease."""
    lease_until: datetime
    """When another worker may send again."""
    resend_until: datetime | None
    """If this send may have arrived, a resend is safe only until this time. None means no limit."""


class AttemptFailed(BaseEvent, frozen=True, tag="workflow.attempt.failed.v1"):
    """An attempt ended without a final result."""

    delivery: int | None
    """The send's number, or None if the failure was not in a send."""
    message: str
    """The cause."""
    may_have_arrived: bool
    """Whether the authority may have received the send."""
    spends_attempt: bool
    """Whether it counts towards `max_attempts`. An outage does not."""
    next_attempt_at: datetime | None
    """When the next attempt is due, or None if none is scheduled."""
    response: AuthorityResponse | None = None
    """The authority's response, if there was one."""
    is_account_error: bool = False
    """The authority refused the account, so no retry can succeed until an operator acts."""


class JobSubmitted(BaseEvent, frozen=True, tag="workflow.job.submitted.v1"):
    """The authority has received the document."""

    delivery: int | None
    """The send's number, or None if nothing was sent."""
    job: str | None = None
    """The ID to poll, if the result comes later."""
    is_duplicate: bool = False
    """The authority had the job before this send."""


class PollRequested(BaseEvent, frozen=True, tag="workflow.job.pollrequested.v1"):
    """Polling begins. A poll without a final result appends no event."""

    due_at: datetime
    """When the first poll is due."""


class JobTerminal(BaseEvent, frozen=True, tag="workflow.job.terminal.v1"):
    """A revision has its final result."""

    revision: int
    """The revision's number."""
    outcome: Outcome
    """The result."""
    errors: tuple[Diagnostic, ...] = ()
    """Why it was not accepted."""
    warnings: tuple[Diagnostic, ...] = ()
    """The warnings that came with the result."""
    metadata: Metadata = msgspec.field(name="facts", default_factory=dict)
    """Data from the result, such as the fiscal document."""
    legal_copy: str | None = None
    """The document as the authority returned it, if that replaces the submitted one."""
    response: AuthorityResponse | None = None
    """The authority's response, if there was one."""


class RequestCompleted(BaseEvent, frozen=True, tag="workflow.request.completed.v1"):
    """The workflow has ended, until a retry or a decision reopens the document."""

    outcome: Outcome
    """The final result."""


class RequestRetried(BaseEvent, frozen=True, tag="workflow.request.retried.v1"):
    """Resume a failed revision. A payload that is already prepared is resent unchanged."""

    by: str
    """The operator or the API key."""
    reason: str = ""
    """The reason that was given."""


class RequestRevised(BaseEvent, frozen=True, tag="workflow.request.revised.v1"):
    """Start a new revision, with a new payload, after a definite rejection."""

    by: str
    """The operator or the API key."""
    content: Content
    """The new revision."""
    reason: str = ""
    """The reason that was given."""


class DoubtResolved(BaseEvent, frozen=True, tag="workflow.doubt.resolved.v1"):
    """An operator decided whether the authority booked a document that was in doubt."""

    by: str
    """The operator."""
    reason: str
    """The evidence for the decision."""
    booked: bool
    """True accepts the document. False sends it again."""


class RequestReset(BaseEvent, frozen=True, tag="workflow.request.reset.v1"):
    """An operator requeued the document for discovery. It changes no state."""

    by: str
    """The operator."""
    reason: str
    """The reason that was given."""


class RejectionDismissed(BaseEvent, frozen=True, tag="workflow.rejection.dismissed.v1"):
    """A rejected document needs no action, because another has replaced it. It stays rejected."""

    by: str
    """The operator."""
    reason: str
    """The reason that was given."""


Event = (
    RequestDiscovered
    | InputReceived
    | ChainPinned
    | SubmissionPrepared
    | DeliveryStarted
    | AttemptFailed
    | JobSubmitted
    | PollRequested
    | JobTerminal
    | RequestCompleted
    | RequestRetried
    | RequestRevised
    | DoubtResolved
    | RequestReset
    | RejectionDismissed
)
Commit = list[Event]

encode_commit = msgspec.json.Encoder().encode
_decode_commit = msgspec.json.Decoder(Commit).decode


def decode_commit(events: bytes | str) -> Commit:
    try:
        return _decode_commit(events)
    except msgspec.ValidationError as error:
        if unknown_type := re.match(r"Invalid value '(workflow\.[a-z.]+\.v\d+)'", str(error)):
            message = f"This fiscalflow does not know the event {unknown_type[1]}. Upgrade fiscalflow."
            raise msgspec.ValidationError(message) from None
        raise


def get_event_type(event: Event | type[Event]) -> str:
    return str(event.__struct_config__.tag)


def format_event_id(document_id: str, version: int, index: int) -> str:
    """Return an ID derived from the event's position, so that a republished event has the same ID."""
    return f"{document_id}.{version}.{index}"
