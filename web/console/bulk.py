"""Applies an action to the documents that match a filter, after showing their count."""

import heapq
from typing import Literal

from fastapi import Depends, HTTPException, Request, Response
from msgspec.structs import replace
from pydantic import Json, NonNegativeInt

from projections.document_kind import DocumentKinds
from projections.summary import Summary
from services import actions
from services.actions import Action, ActionVerb
from services.queries import sale_pages, search
from services.queries.search import DocumentFilter
from web.console.action_forms import AuditedForm, parse_audited_form
from web.console.document_list import FilterQuery
from web.console.rendering import create_router, parse_query, render_page, store_submitted_fields
from web.console.session import WriteSession, store_operator_name

MAX_BULK_DOCUMENTS = 10_000
"""A larger action would exceed Azure's HTTP request timeout. The CLI has no such limit."""
PREVIEW_SIZE = 10

router = create_router()


class _BulkQuery(FilterQuery):
    verb: Literal["retry", "reset", "decide", "dismiss"]


class _BulkForm(AuditedForm, FilterQuery):
    verb: ActionVerb
    versions: Json[dict[str, NonNegativeInt]]


@router.get("/bulk")
async def show_bulk_form(request: Request, session: WriteSession) -> Response:
    bulk_query, store = parse_query(request, _BulkQuery), session.store
    verb: ActionVerb = "booked" if bulk_query.verb == "decide" else bulk_query.verb
    document_filter = replace(_restrict_filter(bulk_query.build_filter(session), verb), excludes_resold=False)
    await sale_pages.index_for_search(store, document_filter)
    # The count, the table and the versions come from one read, so they describe the same documents.
    selected: dict[str, Summary] = {}
    excluded: dict[str, Summary] = {}
    for kind_filter in sale_pages.split_by_kind(store.kinds, document_filter):
        async for summary in search.iter_matches(store, kind_filter):
            is_excluded = verb == "retry" and _needs_its_shop(store.kinds, summary)
            (excluded if is_excluded else selected)[summary.id] = summary
            _check_document_count(len(selected) + len(excluded))
    return render_page(
        request,
        "bulk",
        bulk_query=bulk_query,
        states=document_filter.states,
        document_count=len(selected),
        selected_kinds=sorted({summary.kind for summary in selected.values()}),
        preview=_select_newest(selected),
        excluded_count=len(excluded),
        excluded_preview=_select_newest(excluded),
        versions={id: summary.version for id, summary in selected.items()},
    )


@router.post("/bulk", dependencies=[Depends(store_submitted_fields)])
async def submit_bulk_action(request: Request, session: WriteSession) -> Response:
    """Apply the action. Submitting the form again changes nothing, and shows the same result."""
    form = parse_audited_form(request, session, _BulkForm)
    _check_document_count(len(form.versions))
    document_filter = _restrict_filter(form.build_filter(session), form.verb)
    action = Action(form.verb, form.format_operator(session), form.reason)
    results = [
        result
        async for result in actions.apply_bulk_action(
            session.documents, document_filter, action, form.versions
        )
    ]
    skipped_results = [result for result in results if result.outcome != "done"]
    page = render_page(
        request,
        "bulk_done",
        verb=form.verb,
        done_count=len(results) - len(skipped_results),
        skipped_results=skipped_results,
    )
    return store_operator_name(request, page, form.by)


def _needs_its_shop(kinds: DocumentKinds, summary: Summary) -> bool:
    advice = summary.get_operator_rules(kinds).advice.get(summary.processing_state.state)
    return advice is not None and advice.action == "visit_shop"


def _select_newest(summaries: dict[str, Summary]) -> list[Summary]:
    return heapq.nlargest(PREVIEW_SIZE, summaries.values(), key=lambda summary: summary.position)


def _check_document_count(document_count: int) -> None:
    if document_count > MAX_BULK_DOCUMENTS:
        raise HTTPException(413, f"Over {MAX_BULK_DOCUMENTS:,} match. Narrow the filter, or use the CLI.")


def _restrict_filter(document_filter: DocumentFilter, verb: ActionVerb) -> DocumentFilter:
    try:
        return actions.narrow_filter(document_filter, verb)
    except ValueError as error:
        raise HTTPException(409, str(error)) from None
