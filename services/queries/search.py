"""Finds documents by ID, by number or by filter."""

import math
import re
from collections.abc import AsyncIterator
from datetime import date, datetime

from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from handlers.ports import Store
from projections.document_kind import DocumentKinds
from projections.processing_state import STATES, STUCK_STATES, DocumentState
from projections.search_terms import expand_terms
from projections.summary import Listing, Summary
from services.document_reader import load_document
from services.projection_upgrade import upgrade_summaries
from services.queries.overview import count_by_state, list_scopes
from services.scan_pacing import wait_for_next_page

PAGE_SIZE = 200

is_document_id = re.compile(r"[0-9a-f-]{36}").fullmatch


class DocumentFilter(Struct, frozen=True):
    """Selects documents of one tenant and environment. An unset field matches every document."""

    tenant: str
    environment: Environment
    kind: str | None = None
    states: tuple[DocumentState, ...] = ()
    location: str | None = None
    """The name of a shop or unit."""
    number: str | None = None
    date_from: date | None = None
    date_to: date | None = None
    as_of: datetime | None = None
    """Excludes documents that arrived, or got their final result, after this time.

    Pass the same value to `count_matches` and to the following action, so that it affects only counted
    documents.
    """
    excludes_resold: bool = False
    """Excludes the sales that a shop may have sold again."""
    search_terms: tuple[str, ...] | None = None
    """See `Listing`. Only current projections have terms, so call `upgrade_scope` first."""

    def matches(self, summary: Summary, kinds: DocumentKinds) -> bool:
        processing_state = summary.processing_state
        return (
            (summary.tenant, summary.environment) == (self.tenant, self.environment)
            and self.kind in (None, summary.kind)
            and (not self.states or processing_state.state in self.states)
            and self.location in (None, processing_state.location)
            and self.number in (None, summary.number)
            and str(self.date_from or date.min) <= summary.position[:10] <= str(self.date_to or date.max)
            and self._matches_terms(summary)
            and not self.is_excluded(summary, kinds)
        )

    def _matches_terms(self, summary: Summary) -> bool:
        terms = self.search_terms
        return terms is None or (bool(terms) and set(terms) <= set(expand_terms(summary.search_terms)))

    def is_excluded(self, summary: Summary, kinds: DocumentKinds) -> bool:
        """Apply the conditions that a store query cannot evaluate: `as_of` and `excludes_resold`."""
        is_later = self.as_of is not None and summary.processing_state.since > self.as_of
        return is_later or (
            self.excludes_resold
            and summary.processing_state.state in ("rejected", "failed")
            and summary.get_operator_rules(kinds).may_be_sold_again
        )


async def load_summary(store: Store, tenant: str, id: str) -> Summary | None:
    """Build the document's summary from its stream, not its projection. Return None if it does not exist."""
    stored_document = await load_document(store, tenant, id) if is_document_id(id) else None
    return stored_document.summary if stored_document else None


async def get_page(
    store: Store, document_filter: DocumentFilter, limit: int = 50, before: str | None = None
) -> list[Summary]:
    """Return up to `limit` matches by descending issue time.

    For the next page, pass the last summary's `position` as `before`.
    """
    matches: list[Summary] = []
    for listing in _build_listings(store, document_filter, limit, before):
        max_count = len(matches) + limit
        async for summaries in _iter_listing_pages(store, document_filter, listing):
            matches += summaries
            if len(matches) >= max_count:
                break
    matches.sort(key=lambda summary: summary.position, reverse=True)
    return await upgrade_summaries(store, matches[:limit])


async def iter_pages(store: Store, document_filter: DocumentFilter) -> AsyncIterator[list[Summary]]:
    """Yield pages of all matches, grouped by kind and state, with days in descending order."""
    for listing in _build_listings(store, document_filter, PAGE_SIZE, None):
        async for summaries in _iter_listing_pages(store, document_filter, listing):
            yield summaries


async def iter_matches(store: Store, document_filter: DocumentFilter) -> AsyncIterator[Summary]:
    async for summaries in iter_pages(store, document_filter):
        for summary in summaries:
            yield summary


def has_running_totals(document_filter: DocumentFilter) -> bool:
    """Return whether `document_filter` selects only by kind and state, which the store counts."""
    return document_filter == DocumentFilter(
        document_filter.tenant,
        document_filter.environment,
        document_filter.kind,
        document_filter.states,
        excludes_resold=document_filter.excludes_resold,
    )


async def count_matches(store: Store, document_filter: DocumentFilter, max_count: float = math.inf) -> int:
    """Count the matches, from the running totals if the filter has only a kind and states.

    Otherwise matches are read until there are at least `max_count`.
    """
    tenant_scope = (document_filter.tenant, document_filter.environment)
    totals = await count_by_state(store, *tenant_scope) if has_running_totals(document_filter) else None
    match_count = 0
    for scope in list_scopes(store, *tenant_scope, document_filter.kind):
        for state in dict.fromkeys(document_filter.states or STATES):
            if totals and not (
                document_filter.excludes_resold
                and store.kinds[scope.kind].has_resales
                and state in STUCK_STATES
            ):
                match_count += totals[scope.kind][state]
                continue
            async for summaries in iter_pages(
                store, replace(document_filter, kind=scope.kind, states=(state,))
            ):
                if (match_count := match_count + len(summaries)) >= max_count:
                    return match_count
    return match_count


def _build_listings(
    store: Store, document_filter: DocumentFilter, limit: int, before: str | None
) -> list[Listing]:
    period = (document_filter.date_from, document_filter.date_to, before)
    return [
        Listing(
            scope.tenant,
            scope.environment,
            scope.kind,
            limit,
            None,
            document_filter.number,
            *period,
            state,
            document_filter.location,
            document_filter.search_terms,
        )
        for scope in list_scopes(
            store, document_filter.tenant, document_filter.environment, document_filter.kind
        )
        for state in dict.fromkeys(document_filter.states) or [None]
    ]


async def _iter_listing_pages(
    store: Store, document_filter: DocumentFilter, listing: Listing
) -> AsyncIterator[list[Summary]]:
    while True:
        matches = await store.projections.list_page(listing)
        yield [summary for summary in matches if not document_filter.is_excluded(summary, store.kinds)]
        if len(matches) < listing.limit:
            return
        listing = replace(listing, before=matches[-1].position)
        await wait_for_next_page(listing.tenant)
