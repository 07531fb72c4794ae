"""The requests that were sent to an authority for a document, each with its response."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from domain.workflow.document import apply_event, create_document
from domain.workflow.events import (
    AttemptFailed,
    AuthorityResponse,
    Commit,
    DeliveryStarted,
    JobSubmitted,
    JobTerminal,
)
from projections.progress import format_diagnostics


class Exchange(Struct):
    revision: int
    delivery: int | None
    """None for a poll. Only the poll that returned the final result is stored."""
    sent_at: datetime | None
    request: str
    """The payload that was sent or, for a poll, the job ID."""
    answered_at: datetime | None = None
    outcome: str = "unanswered"
    """Or `failed`, `queued`, `accepted`, `rejected` or `in_doubt`."""
    message: str | None = None
    response: AuthorityResponse | None = None


def build_exchanges(id: str, commits: Sequence[Commit]) -> list[Exchange]:
    """Return the exchanges recorded in `commits`, oldest first."""
    document = create_document(id, commits[0][0])
    exchanges: list[Exchange] = []
    by_delivery: dict[int | None, Exchange] = {}
    for commit in commits:
        submitted_exchange = None
        for event in commit:
            apply_event(document, event)
            current, open_exchange, submitted_exchange = document.current, submitted_exchange, None
            match event:
                case DeliveryStarted() if current.submission:
                    exchange = Exchange(current.number, event.delivery, event.at, current.submission.payload)
                    by_delivery[event.delivery] = exchange
                    exchanges.append(exchange)
                case AttemptFailed() if failed_exchange := by_delivery.get(event.delivery):
                    failed_exchange.answered_at, failed_exchange.outcome = event.at, "failed"
                    failed_exchange.message, failed_exchange.response = event.message, event.response
                case JobSubmitted() if submitted_exchange := by_delivery.get(event.delivery):
                    submitted_exchange.answered_at, submitted_exchange.outcome, submitted_exchange.message = (
                        event.at,
                        "queued",
                        event.job,
                    )
                case JobTerminal() if open_exchange or event.response:
                    if open_exchange is None:
                        job = current.job.job if current.job else None
                        exchanges.append(open_exchange := Exchange(event.revision, None, None, job or ""))
                    open_exchange.answered_at, open_exchange.outcome = event.at, event.outcome
                    open_exchange.message, open_exchange.response = (
                        format_diagnostics(event.errors),
                        event.response,
                    )
    return exchanges
