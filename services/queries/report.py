"""Builds a period's report, and restores missing projections so that no document is omitted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import closing
from datetime import date
from typing import get_args

from domain.environment import Environment
from domain.errors import CommandError
from handlers.ports import RowStatus, Store
from projections.processing_state import OPEN_STATES
from projections.report import ReportBuilder, ReportRow
from projections.summary import Summary
from services import scan
from services.document_reader import DECODE_ERRORS, TruncatedStreamError, load_document
from services.projection_repair import RebuildState, list_open_rows, refresh_projections
from services.queries.search import DocumentFilter, iter_pages
from services.scan import DiskIdSet, DuplicateFilter, ProgressCallback, ignore_progress
from services.scan_pacing import wait_for_next_page

MIN_LISTED_BACKLOG = 100
"""Listing a waiting document takes a tenth of the time of refreshing it, but costs queries of its own."""


class CorruptDocumentError(CommandError):
    """A document cannot be read. The operation fails, as totals that omit a sale would be wrong."""

    def __init__(self, id: str) -> None:
        super().__init__(f"The stored data of document {id} is corrupt. Run `fiscalflow verify`.")


async def build_report(
    store: Store, *filters: DocumentFilter, progress: ProgressCallback = ignore_progress
) -> list[ReportRow]:
    """Return the report's rows. `filters` has one filter for each tenant and environment."""
    tenants = {document_filter.tenant for document_filter in filters}
    if await store.projections.is_complete():
        await _refresh_projections(store, filters)
        rows = await _aggregate_rows(_iter_unique_summaries(store, filters), progress)
        if await store.projections.is_complete():  # The read may have detected corrupt projections.
            return rows
    filters_by_scope = {(scope.tenant, scope.environment): scope for scope in filters}

    def is_selected(summary: Summary) -> bool:
        scope_filter = filters_by_scope.get((summary.tenant, summary.environment))
        return scope_filter is not None and scope_filter.matches(summary, store.kinds)

    pages = (list(filter(is_selected, summaries)) async for summaries in iter_all_summaries(store, tenants))
    return await _aggregate_rows(pages, progress)


async def _aggregate_rows(pages: AsyncIterator[list[Summary]], progress: ProgressCallback) -> list[ReportRow]:
    builder = ReportBuilder(marks_unknown_vat=True)
    async for summaries in pages:
        for summary in summaries:
            builder.add_summary(summary)
        progress("Documents", len(summaries))
    return builder.get_rows()


async def read_with_complete_projections[T](
    store: Store,
    filters: Collection[DocumentFilter],
    read: Callable[[], Awaitable[T]],
    progress: ProgressCallback,
    *,
    is_refreshed: bool = False,
) -> T:
    """Return `read()` once every projection of `filters` is present and current. It may be called twice.

    `is_refreshed` states that the projections of the open documents have just been updated.
    """
    if await store.projections.is_complete():
        if not is_refreshed:
            await _refresh_projections(store, filters)
        result = await read()
        if await store.projections.is_complete():  # The read may have detected corrupt projections.
            return result
    await restore_projections(store, filters, progress)
    return await read()


async def restore_projections(
    store: Store, filters: Collection[DocumentFilter], progress: ProgressCallback
) -> None:
    """Store each missing or stale projection of the tenants of `filters`."""
    async for summaries in iter_all_summaries(store, {period.tenant for period in filters}):
        progress("Repair", len(summaries))


async def iter_all_summaries(store: Store, tenants: Collection[str]) -> AsyncIterator[list[Summary]]:
    """Yield pages with every document of `tenants` once, restoring each missing projection.

    A missing projection cannot be detected within its period, so all periods are compared with the intake
    rows.
    """
    filters = [
        DocumentFilter(tenant, environment) for tenant in tenants for environment in get_args(Environment)
    ]
    await _refresh_projections(store, filters)
    with closing(DiskIdSet()) as listed_ids:
        async for summaries in _iter_unique_summaries(store, filters):
            yield summaries
            listed_ids.add(summary.id for summary in summaries)
        async for keys in scan.iter_row_keys(store):
            tenant_by_id = {id: tenant for tenant, id in keys if tenant in tenants}
            if unlisted_ids := listed_ids.filter_absent(list(tenant_by_id)):
                yield await asyncio.gather(
                    *(_restore_summary(store, tenant_by_id[id], id) for id in unlisted_ids)
                )
            await wait_for_next_page(min(tenants, default=""))


async def _refresh_projections(store: Store, filters: Collection[DocumentFilter]) -> None:
    """Update the projections that may lag and may be in a period of `filters`."""
    for tenant in sorted({document_filter.tenant for document_filter in filters}):
        rows = await list_open_rows(store, tenant)
        # A change of date is first a command on the row, so these have the date of their projection.
        waiting_ids = {
            row.id for row in rows if row.status is RowStatus.UNPROCESSED and row.version and not row.command
        }
        skipped_ids: set[str] = set()
        if len(waiting_ids) >= MIN_LISTED_BACKLOG:
            skipped_ids = waiting_ids & await _list_unrelated_ids(store, tenant, filters)
        ids = [row.id for row in rows if row.id not in skipped_ids]
        if unreadable_ids := (await refresh_projections(store, tenant, ids, RebuildState())).unreadable:
            raise CorruptDocumentError(unreadable_ids[0])


async def _list_unrelated_ids(store: Store, tenant: str, filters: Collection[DocumentFilter]) -> set[str]:
    """Return the unfinished documents of `tenant` that are in no period of `filters`."""
    ids: set[str] = set()
    for environment in get_args(Environment):
        periods = [
            period for period in filters if (period.tenant, period.environment) == (tenant, environment)
        ]
        async for summaries in iter_pages(store, DocumentFilter(tenant, environment, states=OPEN_STATES)):
            ids.update(
                summary.id
                for summary in summaries
                if not (summary.is_outdated or any(_is_in_period(summary, period) for period in periods))
            )
    return ids


def _is_in_period(summary: Summary, period: DocumentFilter) -> bool:
    """Return whether the period includes any day from the tax date of `summary` to its issue date."""
    issue_date = summary.position[:10]
    tax_date = str((summary.turnover and summary.turnover.tax_date) or issue_date)
    return (
        period.kind in (None, summary.kind)
        and issue_date >= str(period.date_from or date.min)
        and tax_date <= str(period.date_to or date.max)
    )


async def _iter_unique_summaries(
    store: Store, filters: Iterable[DocumentFilter]
) -> AsyncIterator[list[Summary]]:
    with closing(DuplicateFilter()) as duplicate_filter:
        for document_filter in filters:
            async for summaries in iter_pages(store, document_filter):
                yield duplicate_filter.filter_unseen(summaries)


async def _restore_summary(store: Store, tenant: str, id: str) -> Summary:
    try:
        if stored_document := await load_document(store, tenant, id):
            await store.projections.put_summary(stored_document.summary)
            return stored_document.summary
    except (*DECODE_ERRORS, TruncatedStreamError):
        pass
    raise CorruptDocumentError(id)
