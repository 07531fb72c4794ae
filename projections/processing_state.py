"""A document's processing state for operators, and the keys by which stores index and count it."""

from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from msgspec import Struct, field

from domain.workflow.document import Document, Revision

DocumentState = Literal["pending", "retrying", "failed", "in_doubt", "rejected", "dismissed", "accepted"]
"""`retrying` is retried automatically and `failed` is not. `dismissed` is a resolved rejection."""

STATES: tuple[DocumentState, ...] = get_args(DocumentState)
OPEN_STATES: tuple[DocumentState, ...] = ("pending", "retrying")
STUCK_STATES: tuple[DocumentState, ...] = ("failed", "in_doubt", "rejected")

ResultCategory = Literal["accepted", "recovered", "pending", "failed"]
"""`accepted` succeeded on the first attempt, and `recovered` on a later one."""

DeadlineKind = Literal["reporting", "resend"]

DEFAULT_COMPLETION_LIMIT = timedelta(hours=24)


class ProcessingState(Struct, frozen=True, omit_defaults=True):
    state: DocumentState
    received_at: datetime
    since: datetime
    """The time of the terminal event, or `received_at` if there is none."""
    location: str = field(name="place", default="")
    """The shop or unit, once that is known."""
    had_failures: bool = field(name="troubled", default=False)
    due_at: datetime | None = None
    """The completion deadline. None once the document is accepted or dismissed."""
    limit: DeadlineKind | None = None
    """The limit that expires at `due_at`. None for DEFAULT_COMPLETION_LIMIT."""
    failing_account: str | None = None
    """Set while the document is retrying because its authority is down or rejects the account."""
    is_account_refused: bool = False


class IndexKeys(Struct, frozen=True):
    """Sortable text keys. Few documents have the optional ones, which keeps those indexes small."""

    state: str
    location: str = field(name="place")
    counter_key: str = field(name="tally")
    hour: str
    result_category: ResultCategory = field(name="fared")
    open_since: str | None = None
    open_due: str | None = None
    stuck_due: str | None = None
    outage: str | None = None
    backdated: str | None = None
    """`Turnover.tax_date`, then the position."""


def build_processing_state(
    document: Document, location: str, reporting_deadline: datetime | None
) -> ProcessingState:
    current, received_at = document.current, document.origin.at
    state = _derive_state(current)
    due_at, limit = (
        (None, None)
        if state in ("accepted", "dismissed")
        else _calculate_deadline(document, reporting_deadline)
    )
    is_outage = state == "retrying" and current.failure and not current.failure.spends_attempt
    return ProcessingState(
        state=state,
        received_at=received_at,
        since=current.terminal_event.at if current.terminal_event else received_at,
        location=location,
        had_failures=document.delivery_count > 1 or current.number > 1 or current.failure_count > 0,
        due_at=due_at,
        limit=limit,
        failing_account=current.submission.account if is_outage and current.submission else None,
        is_account_refused=bool(is_outage and current.failure and current.failure.is_account_error),
    )


def build_index_keys(processing_state: ProcessingState, id: str, backdated_key: str | None) -> IndexKeys:
    state, location, account = (
        processing_state.state,
        processing_state.location,
        processing_state.failing_account,
    )
    received_key = format_sort_key(processing_state.received_at)
    if state == "accepted":
        return IndexKeys(
            state,
            location,
            state,
            received_key[:13],
            "recovered" if processing_state.had_failures else "accepted",
            backdated=backdated_key,
        )
    due_key = format_due_key(processing_state, id)
    return IndexKeys(
        state=state,
        location=location,
        counter_key=f"{state} {account}" if account else state,
        hour=received_key[:13],
        result_category="pending" if state == "pending" else "failed",
        open_since=received_key if state in OPEN_STATES else None,
        open_due=due_key if state in OPEN_STATES else None,
        stuck_due=due_key if state in STUCK_STATES else None,
        outage=f"{account} {received_key}" if account else None,
        backdated=backdated_key,
    )


def format_due_key(processing_state: ProcessingState, id: str) -> str:
    return f"{format_sort_key(processing_state.due_at or processing_state.received_at)} {id}"


def format_sort_key(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).isoformat(timespec="microseconds")[:26]


def _derive_state(current: Revision) -> DocumentState:
    if current.terminal_event and current.completed:
        is_dismissed = current.dismissed and current.terminal_event.outcome == "rejected"
        return "dismissed" if is_dismissed else current.terminal_event.outcome
    if current.failure:
        return "retrying" if current.failure.next_attempt_at else "failed"
    return "pending"


def _calculate_deadline(
    document: Document, reporting_deadline: datetime | None
) -> tuple[datetime, DeadlineKind | None]:
    current = document.current
    deadlines: list[tuple[datetime, DeadlineKind | None]] = []
    if reporting_deadline:
        deadlines.append((reporting_deadline, "reporting"))
    if current.resend_until and not (current.terminal_event or current.job):
        deadlines.append((current.resend_until, "resend"))
    deadlines.append((document.origin.at + DEFAULT_COMPLETION_LIMIT, None))
    return min(deadlines, key=lambda deadline: deadline[0])
