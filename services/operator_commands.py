"""The commands of an operator on one loaded document. The API, the console and the CLI all call them.

Each commits its events and leaves the intake row leased: the caller runs the steps or releases the row.
Each raises InvalidStateError if the document's state forbids the command.
"""

from domain.workflow import decisions
from domain.workflow.decisions import InvalidStateError
from domain.workflow.events import RejectionDismissed, RequestRevised
from handlers.unit_of_work import UnitOfWork
from projections.document_kind import get_operator_rules
from services.cpu_pool import run_by_size
from services.documents import DocumentService


class UnreadableRequestError(Exception):
    """The stored request of a document cannot be parsed."""


class RevisionNotAllowedError(Exception):
    """The document's kind does not let the cloud revise it."""


async def retry_document(
    documents: DocumentService,
    uow: UnitOfWork,
    by: str,
    *,
    reason: str = "",
    corrected_request: str | None = None,
    require_readable_request: bool = False,
) -> None:
    """Resend a failed document, or revise a rejected one from `corrected_request` or its stored request.

    Raises MalformedRequestError for an invalid `corrected_request`, and RevisionNotAllowedError if only its
    sender can revise it. Without a correction, `require_readable_request` may raise
    UnreadableRequestError.
    """
    document, now = uow.document, documents.context.clock()
    kinds = documents.context.store.kinds
    kind = kinds[document.origin.kind]
    # Decided first, so that a wrong state is reported before an invalid correction.
    command = decisions.decide_retry_events(document, by, now, reason=reason)
    if corrected_request is not None:
        content = await run_by_size(
            uow.tenant, len(corrected_request), kind.build_correction, document, corrected_request
        )
        command = decisions.decide_retry_events(document, by, now, content, reason)
    elif require_readable_request and not await run_by_size(
        uow.tenant, len(document.current.content.request), kind.is_request_readable, document
    ):
        raise UnreadableRequestError
    is_revision = any(isinstance(event, RequestRevised) for event in command)
    if is_revision and (revision_error := get_operator_rules(kinds, document).revision_error):
        raise RevisionNotAllowedError(revision_error)
    await documents.execute_command(uow, command)


async def resolve_doubt(
    documents: DocumentService, uow: UnitOfWork, by: str, reason: str, *, booked: bool
) -> None:
    """Record whether the authority booked a document that is in doubt. May raise RepeatedDecisionError."""
    command = decisions.resolve_doubt(uow.document, by, reason, booked, documents.context.clock())
    await documents.execute_command(uow, command)


async def dismiss_rejection(documents: DocumentService, uow: UnitOfWork, by: str, reason: str) -> None:
    """Permanently close a document. The caller has checked that it is rejected."""
    dismissal = RejectionDismissed(at=documents.context.clock(), by=by, reason=reason)
    await documents.execute_command(uow, [dismissal])


async def settle_overdue_document(
    documents: DocumentService, uow: UnitOfWork, by: str, reason: str, *, booked: bool
) -> None:
    """Accept or abandon a document that awaits its sender. The caller has checked that it is overdue."""
    if uow.document.current.terminal_event:
        raise InvalidStateError(uow.document.status)
    decide_events = decisions.decide_booking_events if booked else decisions.decide_abandon_events
    await documents.execute_command(uow, decide_events(uow.document, by, reason, documents.context.clock()))
