"""An invoice's audit log: an entry for each retry, decision and result, read from its stream."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from domain.parsing import MalformedRequestError, read_json
from domain.workflow.document import Document, Revision, Status, apply_event, create_document
from domain.workflow.events import (
    AttemptFailed,
    AuthorityResponse,
    Commit,
    DoubtResolved,
    Event,
    JobTerminal,
    RequestRetried,
    RequestRevised,
    format_event_id,
)
from domain.zatca.metadata import read_invoice_metadata
from projections.progress import format_diagnostics

_STATUS_BY_OUTCOME = {"accepted": "CLEARED", "rejected": "REJECTED", "in_doubt": "ERROR"}

_ActionValue = Annotated[str | UnsetType, Meta(description="Only for an action")]


class LogEntry(Struct, frozen=True, kw_only=True):
    id: str
    """The entry's ID."""
    invoice_id: str
    """The invoice's ID."""
    created_at: datetime
    """The time of the action or the result."""
    action: Annotated[Literal["RETRY", "DECISION"] | None, Meta(description="Null for a result")] = None
    status: Literal["SUBMITTED", "CLEARED", "REJECTED", "ERROR"]
    """SUBMITTED for an action, and ERROR for a failed attempt."""
    previous_status: Status | None = None
    """The invoice's status before an action."""
    revision: int
    """The invoice's revision."""
    request_payload: dict[str, Any] | UnsetType | None = UNSET
    """The revision's request."""
    generated_xml: str | UnsetType | None = UNSET
    """The revision's signed XML."""
    zatca_response: Annotated[dict[str, Any] | None, Meta(description="Its body, and `http_status`")] = None
    error_message: str | None = None
    """The cause of a rejection or a failure."""
    submitted_at: datetime
    """When the attempt began."""
    cleared_at: datetime | None = None
    """When it became CLEARED."""
    by: _ActionValue = UNSET
    """The operator or the API key."""
    reason: _ActionValue = UNSET
    booked: Annotated[bool | UnsetType, Meta(description="Only for a decision")] = UNSET


class Logs(Struct, frozen=True):
    logs: list[LogEntry]
    """Oldest first."""
    next_cursor: str | None
    """The `cursor` of the next page, or None on the last."""


def iter_log_entries(id: str, commits: Sequence[Commit], *, has_payloads: bool = True) -> Iterator[LogEntry]:
    document = create_document(id, commits[0][0])
    request = _build_request_payload(document) if has_payloads else UNSET
    for version, commit in enumerate(commits, 1):
        for index, event in enumerate(commit):
            previous_status = document.status
            apply_event(document, event)
            if has_payloads and isinstance(event, RequestRevised):
                request = _build_request_payload(document)
            entry = LogEntry(
                id=format_event_id(id, version, index),
                invoice_id=id,
                created_at=event.at,
                status="SUBMITTED",
                revision=document.current.number,
                request_payload=request,
                generated_xml=None,
                submitted_at=event.at,
            )
            if completed_entry := _add_event_fields(entry, document, event, previous_status):
                yield completed_entry if has_payloads else replace(completed_entry, generated_xml=UNSET)


def _add_event_fields(
    entry: LogEntry, document: Document, event: Event, previous_status: Status
) -> LogEntry | None:
    """Return `entry` with the fields of `event`, or None if `event` is not logged."""
    match event:
        case RequestRetried() | RequestRevised():
            return replace(
                entry,
                action="RETRY",
                previous_status=previous_status,
                by=event.by,
                reason=event.reason or UNSET,
            )
        case DoubtResolved():
            return replace(
                entry,
                action="DECISION",
                previous_status=previous_status,
                by=event.by,
                reason=event.reason,
                booked=event.booked,
            )
        case AttemptFailed():
            entry = replace(entry, status="ERROR", error_message=event.message)
            return _add_exchange_fields(entry, document.current, event.response)
        # The outcome "failed" adds nothing to the entry of the last failed attempt.
        case JobTerminal() if event.outcome != "failed":
            entry = replace(
                entry,
                status=_STATUS_BY_OUTCOME[event.outcome],
                error_message=format_diagnostics(event.errors),
                cleared_at=event.at if event.outcome == "accepted" else None,
            )
            return _add_exchange_fields(entry, document.revisions[event.revision - 1], event.response)
    return None


def _add_exchange_fields(entry: LogEntry, revision: Revision, response: AuthorityResponse | None) -> LogEntry:
    if response:
        body = response.body if isinstance(response.body, dict) else {"text": response.body}
        entry = replace(entry, zatca_response=body | {"http_status": response.status})
    return replace(
        entry,
        revision=revision.number,
        submitted_at=revision.submitted_at or entry.submitted_at,
        generated_xml=(revision.submission.payload or None) if revision.submission else None,
    )


def _build_request_payload(document: Document) -> dict[str, Any] | None:
    """Return the original request, with the mode and environment that were actually used."""
    content = document.current.content
    try:
        request = read_json(content.request)
    except MalformedRequestError:
        return None
    effective_fields = {
        "mode": read_invoice_metadata(content).mode,
        "environment": document.origin.environment,
    }
    return request | effective_fields if isinstance(request, dict) else None
