"""Maps a retry that the state of a document forbids to an HTTP error."""

from fastapi import HTTPException

from domain.workflow import decisions
from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Document, Status


def build_retry_error(document: Document, error: InvalidStateError, location: str) -> HTTPException:
    kind = document.origin.kind
    error_prefix = f"Cannot retry {kind} {document.current.content.number}"
    if isinstance(error, decisions.DocumentDismissedError):
        return HTTPException(
            409, f"{error_prefix}: An operator dismissed it, as another {kind} has replaced it."
        )
    if error.in_doubt:
        decision_hint = f"Record whether it has at {location}/decision."
        return HTTPException(
            409, f"{error_prefix}: It is in doubt, as the authority may have booked it. {decision_hint}"
        )
    if error.status is Status.FAILED:
        return HTTPException(
            400, f"{error_prefix}: Status is FAILED. Only REJECTED {kind}s can be corrected."
        )
    status_hint = f"Only FAILED or REJECTED {kind}s can be retried."
    return HTTPException(400, f"{error_prefix}: Status is {error.status}. {status_hint}")
