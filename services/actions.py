"""Operator actions on documents. Each action is an event that records its actor and reason.

No action runs a step: the event is committed and the intake row is made due for discovery.
"""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime
from itertools import batched
from typing import Literal

from msgspec import DecodeError, Struct
from msgspec.structs import replace

from domain.environment import Environment
from domain.errors import ConcurrencyError, ServiceUnavailableError
from domain.workflow import decisions
from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Document
from domain.workflow.events import (
    DoubtResolved,
    Event,
    InputReceived,
    JobTerminal,
    RejectionDismissed,
    RequestReset,
    RequestRetried,
    RequestRevised,
)
from handlers.conflicts import retry_on_conflict
from handlers.outputs import store_projection
from handlers.ports import Store
from handlers.unit_of_work import UnitOfWork
from projections.document_kind import DocumentKinds, get_operator_rules
from projections.processing_state import OPEN_STATES, STATES, DocumentState
from projections.summary import Summary, build_summary
from services import operator_commands
from services.documents import CommandConflictError, DocumentService
from services.queries.action_items import build_action_item
from services.queries.search import DocumentFilter, is_document_id, iter_matches

MAX_CONCURRENT_ACTIONS = 50

ActionVerb = Literal["retry", "reset", "booked", "not_booked", "dismiss"]

SelectedVersions = dict[str, int]
"""Document IDs, each with the stream version at which it was listed."""

# Delivery attempts and polls are excluded: a retrying document appends them continuously.
_CONFLICTING_EVENTS = (
    InputReceived,
    JobTerminal,
    RequestRetried,
    RequestRevised,
    DoubtResolved,
    RejectionDismissed,
)

APPLICABLE_STATES: dict[ActionVerb, tuple[DocumentState, ...]] = {
    "retry": ("retrying", "failed", "rejected"),
    "reset": STATES,
    "booked": ("in_doubt",),
    "not_booked": ("in_doubt",),
    "dismiss": ("rejected",),
}

# Used if a filter has no states. Rejected documents are retried only if the filter names that state.
_DEFAULT_STATES = APPLICABLE_STATES | {"retry": ("retrying", "failed"), "reset": OPEN_STATES}

_PRECONDITION_MESSAGES: dict[ActionVerb, str] = {
    "retry": "Only a failed or rejected document can be retried.",
    "reset": "",
    "booked": "Only a document in doubt, or a register's overdue receipt that is named, needs a decision.",
    "not_booked": "Only a document that is in doubt needs a decision.",
    "dismiss": "Only a rejected document, or a register's overdue receipt that is named, can be dismissed.",
}


class Action(Struct, frozen=True):
    """An operator's command.

    `retry` resends a failed document, and revises a rejected one from its stored request. `reset` makes the
    workflow process the document again, and changes no state. `booked` and `not_booked` resolve a document
    that is in doubt. `dismiss` permanently closes a rejection that another document replaces. `booked` and
    `dismiss` also settle a register's overdue receipt, whose shop may have lost its disk.
    """

    verb: ActionVerb
    by: str
    reason: str
    corrected_request: str | None = None
    """The new request, for `retry` on one rejected invoice. If it is invalid, the action raises."""


class ActionResult(Struct, frozen=True):
    id: str
    outcome: Literal["done", "refused", "not_found", "unavailable"]
    number: str = ""
    message: str = ""
    """The reason, if `outcome` is not "done"."""


def narrow_filter(document_filter: DocumentFilter, verb: ActionVerb) -> DocumentFilter:
    """Restrict `document_filter` to the states that `verb` applies to.

    Callers show `count_matches` of the result before they apply the action. Raises ValueError, with a message
    for the operator, if `verb` applies to none of the filter's states.
    """
    states = tuple(
        state for state in document_filter.states or _DEFAULT_STATES[verb] if state in APPLICABLE_STATES[verb]
    )
    if not states:
        raise ValueError(_PRECONDITION_MESSAGES[verb])
    return replace(document_filter, states=states, excludes_resold=verb == "retry")


def is_applicable(kinds: DocumentKinds, verb: ActionVerb, summary: Summary, now: datetime) -> bool:
    if summary.processing_state.state in APPLICABLE_STATES[verb]:
        return True
    action_item = build_action_item(kinds, summary, now)
    return verb in ("booked", "dismiss") and action_item is not None and action_item.can_be_settled


async def apply_action(
    documents: DocumentService,
    tenant: str,
    environment: Environment,
    id: str,
    action: Action,
    expected_version: int | None = None,
) -> ActionResult:
    """Apply `action` to one document.

    `expected_version` is the stream version that the operator saw; None means the current version.
    """
    return await _apply_checked_action(
        documents, DocumentFilter(tenant, environment), id, action, expected_version
    )


async def select_documents(
    store: Store, document_filter: DocumentFilter, verb: ActionVerb
) -> SelectedVersions:
    """Return the documents that `verb` would affect. Uses no timestamp, as clocks may be skewed."""
    return {
        summary.id: summary.version
        async for summary in iter_matches(store, narrow_filter(document_filter, verb))
    }


async def apply_bulk_action(
    documents: DocumentService,
    document_filter: DocumentFilter,
    action: Action,
    selected: SelectedVersions | None = None,
) -> AsyncIterator[ActionResult]:
    """Apply `action` to `selected`, or to all applicable matches if it is None, continuing after refusals."""
    document_filter = narrow_filter(document_filter, action.verb)
    # Select before applying: a retried document that fails immediately must not match a second time.
    if selected is None:
        selected = await select_documents(documents.context.store, document_filter, action.verb)
    for ids in batched(selected, MAX_CONCURRENT_ACTIONS, strict=False):
        batch = (_apply_checked_action(documents, document_filter, id, action, selected[id]) for id in ids)
        for result in await asyncio.gather(*batch):
            yield result


async def _apply_checked_action(
    documents: DocumentService,
    document_filter: DocumentFilter,
    id: str,
    action: Action,
    expected_version: int | None,
) -> ActionResult:
    kinds, number = documents.context.store.kinds, ""

    async def attempt_action() -> ActionResult:
        """Write only at the version that was checked. After a write conflict, all checks run again."""
        nonlocal number, expected_version
        uow = await documents.find_document(document_filter.tenant, id) if is_document_id(id) else None
        if uow is None or uow.document.origin.environment != document_filter.environment:
            return ActionResult(id, "not_found", message="No document has this ID.")
        summary = build_summary(kinds, uow.document, uow.version)
        number, state = summary.number, summary.processing_state.state
        if expected_version is None:
            expected_version = len(uow.commits)
        # A reset changes no state, and must stay possible from the stale projection that it repairs.
        if action.verb != "reset" and _has_changed_since(uow, expected_version):
            if not uow.pending_events:
                # Otherwise a stale projection would list the same outdated version again.
                await store_projection(uow)
            if any(_is_recorded_as(action, event) for event in _list_later_events(uow, expected_version)):
                return ActionResult(id, "done", number)  # The same form was submitted twice.
            return ActionResult(id, "refused", number, _describe_change(uow.document, state))
        if not is_applicable(kinds, action.verb, summary, documents.context.clock()):
            return ActionResult(
                id,
                "refused",
                number,
                f"It is {state.replace('_', ' ')}. {_PRECONDITION_MESSAGES[action.verb]}",
            )
        if not document_filter.matches(summary, kinds):
            return ActionResult(id, "refused", number, "The document no longer matches the filter.")
        await _commit_action(documents, uow, action)
        return ActionResult(id, "done", number)

    try:
        return await retry_on_conflict(attempt_action)
    except InvalidStateError:
        return ActionResult(id, "refused", number, "The document was changed concurrently. Reload it.")
    except (decisions.RepeatedDecisionError, operator_commands.RevisionNotAllowedError) as error:
        return ActionResult(id, "refused", number, str(error))
    except ServiceUnavailableError as error:
        return ActionResult(id, "unavailable", number, str(error))
    except DecodeError:
        return ActionResult(id, "refused", number, "The stored document is corrupt. Run `fiscalflow verify`.")


def _list_later_events(uow: UnitOfWork, version: int) -> list[Event]:
    # Version 0 shows the first commit, which is then still on the intake row.
    return [event for commit in uow.commits[max(version, 1) :] for event in commit]


def _has_changed_since(uow: UnitOfWork, version: int) -> bool:
    return version > len(uow.commits) or any(
        isinstance(event, _CONFLICTING_EVENTS) for event in _list_later_events(uow, version)
    )


def _is_recorded_as(action: Action, event: Event) -> bool:
    match event:
        case RequestRevised():
            is_same_verb = action.verb == "retry" and action.corrected_request in (
                None,
                event.content.request,
            )
        case RequestRetried():
            is_same_verb = action.verb == "retry" and action.corrected_request is None
        case DoubtResolved():
            is_same_verb = action.verb == ("booked" if event.booked else "not_booked")
        case RejectionDismissed():
            is_same_verb = action.verb == "dismiss"
        case _:
            return False
    return is_same_verb and (event.by, event.reason) == (action.by, action.reason)


def _describe_change(document: Document, state: DocumentState) -> str:
    return (
        "The document has changed since it was shown, so the action was not applied."
        f" It is now {state.replace('_', ' ')}, at revision {document.current.number}."
    )


async def _commit_action(documents: DocumentService, uow: UnitOfWork, action: Action) -> None:
    if action.verb == "reset":
        # A reset is valid in any state, so after a conflict with a worker it is appended again.
        reset = RequestReset(at=documents.context.clock(), by=action.by, reason=action.reason)
        await documents.append_input(
            uow, lambda _: [] if any(reset in commit for commit in uow.commits) else [reset]
        )
        return
    try:
        await _execute_operator_command(documents, uow, action)
    except CommandConflictError as error:
        raise ConcurrencyError(f"Another commit was appended to {uow.id} before the action.") from error
    await documents.release_document(uow)


async def _execute_operator_command(documents: DocumentService, uow: UnitOfWork, action: Action) -> None:
    by, reason, booked = action.by, action.reason, action.verb == "booked"
    if action.verb == "retry":
        await operator_commands.retry_document(
            documents, uow, by, reason=reason, corrected_request=action.corrected_request
        )
    elif (
        not uow.document.current.completed
        and get_operator_rules(documents.context.store.kinds, uow.document).can_be_settled
    ):
        await operator_commands.settle_overdue_document(documents, uow, by, reason, booked=booked)
    elif action.verb == "dismiss":
        await operator_commands.dismiss_rejection(documents, uow, by, reason)
    else:
        await operator_commands.resolve_doubt(documents, uow, by, reason, booked=booked)
