"""Checks, sends and follows the invoices of an uploaded spreadsheet. Each step is idempotent."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.parsing import MalformedRequestError
from domain.workflow.document import Document
from projections.processing_state import DocumentState
from projections.summary import build_summary
from services import actions
from services.actions import Action
from services.documents import IdempotencyConflictError
from services.scan_pacing import wait_for_next_page
from web.api.dry_run import prepare_in_memory
from web.api.invoices import parse_invoice
from web.console.document_access import load_visible_document
from web.console.filters import format_amount, list_diagnostics
from web.console.session import ConsoleSession

UploadState = Literal["ready", "correction", "invalid"] | DocumentState
"""`correction`: it replaces a rejected invoice. A DocumentState means that it is already stored."""

_CORRECTION_REASON = "Corrected in an uploaded spreadsheet"
_CONFLICT = Diagnostic(
    "CONFLICT", "An invoice with this number exists, with different content.", "invoice_number"
)


class UploadEntry(Struct, frozen=True):
    request: str = ""
    id: str = ""
    version: int | None = None
    """For a correction: the version of the rejected invoice that the preview showed."""


class UploadResult(Struct, frozen=True, omit_defaults=True):
    state: UploadState
    id: str | None = None
    """Only if an invoice with its number is stored."""
    version: int | None = None
    label: str = ""
    buyer: str | None = None
    amount: str = ""
    previous_amount: str = ""
    """For a correction: the total of the rejected invoice."""
    errors: list[Diagnostic] = []
    warnings: list[Diagnostic] = []


async def check_entries(session: ConsoleSession, entries: Sequence[UploadEntry]) -> list[UploadResult]:
    """Return what sending each entry would do. Nothing is stored."""
    results = []
    for entry in entries:
        try:
            results.append(await _check_request(session, entry.request))
        except MalformedRequestError as error:
            results.append(UploadResult("invalid", errors=list_diagnostics(error)))
        await wait_for_next_page(session.key.tenant)
    return results


async def send_entries(session: ConsoleSession, entries: Sequence[UploadEntry]) -> list[UploadResult]:
    # Each is stored before the next, so that a note is processed after its original.
    results = []
    for entry in entries:
        try:
            results.append(await _send_entry(session, entry))
        except MalformedRequestError as error:
            results.append(UploadResult("invalid", errors=list_diagnostics(error)))
        except IdempotencyConflictError:
            results.append(UploadResult("invalid", errors=[_CONFLICT]))
    return results


async def load_results(session: ConsoleSession, entries: Sequence[UploadEntry]) -> list[UploadResult]:
    stored_documents = await asyncio.gather(*(load_visible_document(session, entry.id) for entry in entries))
    return [_build_result(session, stored.document) for stored in stored_documents]


async def _check_request(session: ConsoleSession, request_text: str) -> UploadResult:
    id, discovered = await parse_invoice(session, request_text)
    uow = await session.documents.find_document(session.key.tenant, id)
    stored_result = uow and _build_result(session, uow.document)
    if uow and stored_result:
        digests = [revision.content.digest for revision in uow.document.revisions]
        if discovered.content.digest == digests[-1]:
            return stored_result
        if stored_result.state != "rejected":
            # An earlier revision's content is a repeat of the upload that was corrected since.
            is_repeat = discovered.content.digest in digests
            return stored_result if is_repeat else UploadResult("invalid", id, errors=[_CONFLICT])
    result = _build_result(session, await prepare_in_memory(session.documents.context, id, discovered))
    if result.errors or not (uow and stored_result):
        return replace(result, state="invalid" if result.errors else "ready", id=uow.id if uow else None)
    return replace(result, state="correction", version=uow.version, previous_amount=stored_result.amount)


async def _send_entry(session: ConsoleSession, entry: UploadEntry) -> UploadResult:
    id, discovered = await parse_invoice(session, entry.request)
    if entry.version is None:
        await session.documents.enqueue_document(id, discovered)
        return UploadResult("pending", id)
    operator = f"{session.operator_name} ({session.name})" if session.operator_name else session.name
    action = Action("retry", operator, _CORRECTION_REASON, entry.request)
    result = await actions.apply_action(
        session.documents, session.key.tenant, session.key.environment, id, action, entry.version
    )
    if result.outcome == "done":
        return UploadResult("pending", id)
    return UploadResult("invalid", id, errors=[Diagnostic(result.outcome.upper(), result.message)])


def _build_result(session: ConsoleSession, document: Document) -> UploadResult:
    summary = build_summary(session.store.kinds, document, 0)
    presentation, view = summary.describe_document(session.store.kinds), summary.progress
    state = summary.processing_state.state
    failures = [Diagnostic(state.upper(), view.error_message)] if view.error_message else []
    return UploadResult(
        state,
        document.id,
        label=presentation.label,
        buyer=presentation.reference,
        amount=format_amount(summary, presentation),
        errors=view.errors or failures,
        warnings=view.warnings,
    )
