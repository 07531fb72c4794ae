"""Marks the rejections in a restored store, as the lost one may have had them corrected and booked.

They are not put in doubt: a decision would book the amounts from before the correction.

Document codes:
- `REJECTED_IN_BACKUP`: It was rejected when a restored backup was taken, and may have been booked since.
  Repeat its correction or retry, which is then in doubt.
"""

import asyncio
from itertools import batched
from typing import get_args

from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.workflow.document import Document
from domain.workflow.events import RequestCompleted, RequestRevised
from services.actions import MAX_CONCURRENT_ACTIONS
from services.documents import DocumentService
from services.queries.search import DocumentFilter, iter_matches

_MARK = Diagnostic(
    "REJECTED_IN_BACKUP",
    "It may have been corrected and booked after the backup that was restored."
    " Do not replace it: repeat its correction or retry.",
)


def is_marked_rejection(document: Document) -> bool:
    terminal_event = document.current.terminal_event
    return terminal_event is not None and _MARK in terminal_event.errors


async def mark_rejections(documents: DocumentService, tenant: str, by: str) -> None:
    """Mark each open rejection, except a shop's, whose agent uploads its later state again."""
    store, ids = documents.context.store, list[str]()
    for environment in get_args(Environment):
        async for summary in iter_matches(store, DocumentFilter(tenant, environment, states=("rejected",))):
            rules = summary.get_operator_rules(store.kinds)
            if (
                summary.turnover
                and rules.is_sent_by_cloud
                and not (rules.may_be_sold_again or rules.revision_error)
            ):
                ids.append(summary.id)
    for batch in batched(ids, MAX_CONCURRENT_ACTIONS, strict=False):
        await asyncio.gather(*(_mark_rejection(documents, tenant, id, by) for id in batch))


async def _mark_rejection(documents: DocumentService, tenant: str, id: str, by: str) -> None:
    uow, now = await documents.find_document(tenant, id), documents.context.clock()
    if uow is None or is_marked_rejection(uow.document):
        return
    current = uow.document.current
    if (rejection := current.terminal_event) and rejection.outcome == "rejected":
        # A revision keeps its first terminal event, so the mark needs a new one.
        await documents.execute_command(
            uow,
            [
                RequestRevised(at=now, by=by, content=current.content, reason="To mark it after a restore"),
                replace(
                    rejection,
                    at=now,
                    revision=current.number + 1,
                    errors=(*rejection.errors, _MARK),
                    response=None,
                ),
                RequestCompleted(at=now, outcome="rejected"),
            ],
        )
        await documents.release_document(uow)
