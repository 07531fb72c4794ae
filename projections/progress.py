"""The workflow progress fields that the views of all document kinds share."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.workflow.document import Document, Status

# Text, as msgspec would encode a datetime in UTC with "Z", and stored views have "+00:00".
Timestamp = Annotated[str, Meta(extra_json_schema={"type": "string", "format": "date-time"})]


class DocumentView(Struct, frozen=True, kw_only=True):
    """A document as the API returns it and its projection stores it. Each kind adds its own fields."""

    id: str
    """The document's ID."""
    status: Status
    """CREATED and PROCESSING: wait. CLEARED: fiscalised. REJECTED: correct it and retry. FAILED: no final
    result, so never issue it again under another number.
    """
    success: bool
    """Whether it is CLEARED."""
    environment: Environment
    """The API key's environment."""
    revision: int
    """1, plus one for each retry of a rejection."""
    errors: list[Diagnostic]
    """Why it is not CLEARED."""
    warnings: list[Diagnostic]
    """Findings that did not stop it."""
    error_message: str | None
    """The cause of the last failed attempt, or `errors` as text."""
    in_doubt: bool
    """Whether the authority may have booked this FAILED document, which then needs a decision."""
    next_attempt_at: Timestamp | None
    """When a FAILED document is sent again. If None, it needs a retry or a decision."""
    created_at: Timestamp
    """When it arrived."""
    submitted_at: Timestamp | None
    """When it was sent to the authority."""
    cleared_at: Timestamp | None
    """When it became CLEARED."""


def assemble_view[V: DocumentView](view_type: type[V], document: Document, fields: dict[str, Any]) -> V:
    """Return a `view_type` from the progress of `document`, `fields`, and the current revision's metadata.

    The metadata of a later event overrides that of an earlier one. Keys that `view_type` lacks are ignored.
    """
    current, status, origin = document.current, document.status, document.origin
    submission, terminal_event, failure = current.submission, current.terminal_event, current.failure
    is_cleared = status is Status.CLEARED
    errors = terminal_event.errors if terminal_event else ()
    warnings = list(submission.warnings) if submission else []
    if terminal_event and terminal_event.warnings:
        local_codes = {warning.code for warning in warnings}
        warnings += [warning for warning in terminal_event.warnings if warning.code not in local_codes]
    values = {
        "id": document.id,
        "status": status,
        "success": is_cleared,
        "environment": origin.environment,
        "revision": current.number,
        "errors": errors,
        "warnings": warnings,
        "error_message": failure.message if failure else format_diagnostics(errors) if errors else None,
        "in_doubt": document.in_doubt,
        "next_attempt_at": failure and failure.next_attempt_at and failure.next_attempt_at.isoformat(),
        "created_at": origin.at.isoformat(),
        "submitted_at": current.submitted_at and current.submitted_at.isoformat(),
        "cleared_at": terminal_event.at.isoformat() if terminal_event and is_cleared else None,
        **fields,
        **current.content.metadata,
    }
    if submission:
        values |= submission.metadata
    if terminal_event:
        values |= terminal_event.metadata
    return msgspec.convert(values, view_type)


def format_diagnostics(diagnostics: Iterable[Diagnostic]) -> str | None:
    return "; ".join(f"{d.code}: {d.field + ': ' if d.field else ''}{d.message}" for d in diagnostics) or None
