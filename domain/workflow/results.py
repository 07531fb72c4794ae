"""The results of a route call: final, pending, or a failed attempt with a possibly unknown outcome."""

from datetime import timedelta
from enum import Enum, auto
from typing import Literal

from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.workflow.events import AuthorityResponse, Metadata


class FinalResult(Struct, frozen=True):
    outcome: Literal["accepted", "rejected", "in_doubt"]
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    metadata: Metadata = {}
    legal_copy: str | None = None
    response: AuthorityResponse | None = None
    retry_as_new_revision: bool = False
    """The job definitely failed, for a reason unrelated to the document. A new revision may succeed."""


class AwaitsInput(Struct, frozen=True):
    """The document cannot be prepared until its sender adds an input."""

    retry_after: timedelta = timedelta(hours=6)
    """When to prepare again. Appending an input makes the row due, so the default is only a fallback."""


class PendingJob(Struct, frozen=True):
    """The authority has the document, and its final result must be polled for."""

    job: str
    poll_delay: timedelta = timedelta()
    is_duplicate: bool = False
    """The authority had the job before this send."""


class PollSkipped(Struct, frozen=True):
    """The route made no call, for example to respect a rate limit. The breaker ignores this result."""


class FailureKind(Enum):
    OUTAGE = auto()
    """The authority is down or busy. Counts towards the breaker's threshold, but not as an attempt."""
    ACCOUNT = auto()
    """No document of this account can succeed. Opens the breaker, and does not count as an attempt."""
    RETRYABLE = auto()
    """An error specific to this document, or a bug. Counts as an attempt."""
    PERMANENT = auto()
    """Resending the same payload cannot succeed."""


class AttemptFailure(Struct, frozen=True):
    kind: FailureKind
    message: str
    may_have_arrived: bool
    response: AuthorityResponse | None = None
    retry_after: timedelta = timedelta()


RouteResult = FinalResult | PendingJob | AttemptFailure
PollResult = RouteResult | PollSkipped
