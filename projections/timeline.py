"""A human-readable description of each event in a document's stream."""

from collections.abc import Sequence
from datetime import datetime
from typing import assert_never

from msgspec import Struct

from domain.workflow import events
from domain.workflow.events import Commit, Event, format_event_id, get_event_type
from projections.progress import format_diagnostics


class TimelineEvent(Struct, frozen=True):
    id: str
    """The event's position in the stream."""
    type: str
    """The event's type."""
    at: datetime
    """Its time."""
    summary: str
    """What happened, for a person."""


class Timeline(Struct, frozen=True):
    events: list[TimelineEvent]
    """Oldest first."""


def build_timeline(id: str, commits: Sequence[Commit]) -> list[TimelineEvent]:
    return [
        TimelineEvent(
            format_event_id(id, version, index), get_event_type(event), event.at, _describe_event(event)
        )
        for version, commit in enumerate(commits, 1)
        for index, event in enumerate(commit)
    ]


def _describe_event(event: Event) -> str:
    match event:
        case events.RequestDiscovered():
            return f"Received {event.kind} {event.content.number}"
        case events.InputReceived():
            return f"The sender added: {', '.join(event.metadata)}"
        case events.ChainPinned():
            return f"Validated; its chain counter is above {event.floor}"
        case events.SubmissionPrepared():
            return "Prepared for sending" if event.account else "Validated; there is nothing to send"
        case events.DeliveryStarted():
            return f"Sending, delivery {event.delivery}"
        case events.AttemptFailed():
            return event.message + (" It may have arrived." if event.may_have_arrived else "")
        case events.JobSubmitted():
            return "Handed over" if event.delivery is None else f"Delivery {event.delivery} was answered"
        case events.PollRequested():
            return "Waiting for the result"
        case events.JobTerminal():
            status = f" (HTTP {event.response.status})" if event.response else ""
            outcome = event.outcome.replace("_", " ").capitalize() + status
            return f"{outcome}: {format_diagnostics(event.errors)}" if event.errors else outcome
        case events.RequestCompleted():
            return "Completed"
        case events.RequestRetried():
            return _describe_action("Retried", event.by, event.reason)
        case events.RequestRevised():
            return _describe_action("Revised", event.by, event.reason)
        case events.RequestReset():
            return _describe_action("Reset", event.by, event.reason)
        case events.RejectionDismissed():
            return _describe_action("Dismissed", event.by, event.reason)
        case events.DoubtResolved():
            return f"{event.by} decided that it was {'' if event.booked else 'not '}booked: {event.reason}"
    assert_never(event)


def _describe_action(action: str, by: str, reason: str) -> str:
    return f"{action} by {by}: {reason}" if reason else f"{action} by {by}"
