"""Reads a period's Saudi invoices for its VAT return and its sales register."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, closing
from datetime import date
from typing import Literal, NamedTuple

from msgspec.structs import astuple, replace

from handlers.ports import Store
from projections.kinds.sales_register import RegisterRow, build_register_row
from projections.kinds.vat_return import VatReturn, VatReturnBuilder, is_in_return
from projections.summary import KeyRange, Scope, Summary
from services.projection_upgrade import upgrade_scope
from services.queries.report import CorruptDocumentError, read_with_complete_projections
from services.queries.search import DocumentFilter
from services.scan import DuplicateFilter, ProgressCallback, ignore_progress
from services.scan_pacing import wait_for_next_page
from services.table_files import SpooledTable

KIND = "invoice"
PAGE_SIZE = 100


class PeriodCursor(NamedTuple):
    """The last invoice read. Those issued in the period come first, then those issued after it."""

    key: Literal["position", "backdated"] = "position"
    value: str = ""


def build_scope(period: DocumentFilter) -> Scope:
    return Scope(period.tenant, period.environment, KIND)


async def build_vat_return(
    store: Store, period: DocumentFilter, progress: ProgressCallback = ignore_progress
) -> VatReturn:
    async def read_return() -> VatReturn:
        builder = VatReturnBuilder(period.date_from, period.date_to)
        async for summaries in _iter_unique_invoices(store, period, progress):
            for summary in summaries:
                builder.add_summary(summary)
        return builder.build_return()

    return await _read_complete_periods(store, [period], read_return, progress)


async def write_register_rows(
    store: Store, period: DocumentFilter, table: SpooledTable, progress: ProgressCallback = ignore_progress
) -> int:
    """Write the register's rows to `table`, and return their number."""

    async def write_rows() -> int:
        table.clear_rows()
        row_count = 0
        async for summaries in _iter_unique_invoices(store, period, progress):
            counted = [summary for summary in summaries if is_in_return(summary, period.date_from)]
            table.append_rows([astuple(build_register_row(summary)) for summary in counted])
            row_count += len(counted)
        return row_count

    return await _read_complete_periods(store, [period], write_rows, progress)


async def get_register_page(
    store: Store, period: DocumentFilter, limit: int, after: PeriodCursor | None
) -> tuple[list[RegisterRow], PeriodCursor | None]:
    """Return up to `limit` rows, and the cursor of the next page if there is one."""

    async def read_page() -> tuple[list[RegisterRow], PeriodCursor | None]:
        rows, cursor = list[RegisterRow](), None
        async with aclosing(_iter_invoices(store, period, after or PeriodCursor())) as pages:
            async for page in pages:
                for summary, summary_cursor in page:
                    if is_in_return(summary, period.date_from):
                        if len(rows) == limit:
                            return rows, cursor
                        rows.append(build_register_row(summary))
                        cursor = summary_cursor
        return rows, None

    return await _read_complete_periods(store, [period], read_page, ignore_progress, is_refreshed=bool(after))


async def select_active_periods(store: Store, periods: Sequence[DocumentFilter]) -> list[DocumentFilter]:
    """Return the `periods` in which any invoice, in any state, was issued or supplied."""

    async def has_invoices(period: DocumentFilter) -> bool:
        async with aclosing(_iter_invoices(store, period, PeriodCursor())) as pages:
            async for page in pages:
                if page:
                    return True
        return False

    async def list_active_periods() -> list[DocumentFilter]:
        return [period for period in periods if await has_invoices(period)]

    return await _read_complete_periods(store, periods, list_active_periods, ignore_progress)


async def _read_complete_periods[T](
    store: Store,
    periods: Sequence[DocumentFilter],
    read: Callable[[], Awaitable[T]],
    progress: ProgressCallback,
    *,
    is_refreshed: bool = False,
) -> T:
    """Return `read()` once every projection is present and current, as a total must omit no invoice.

    `is_refreshed` states that the projections of the tenant's open documents have just been updated.
    """
    for period in periods:
        if corrupt_ids := await upgrade_scope(store, build_scope(period), progress):
            raise CorruptDocumentError(min(corrupt_ids))
    filters = [replace(period, kind=KIND) for period in periods]
    return await read_with_complete_projections(store, filters, read, progress, is_refreshed=is_refreshed)


async def _iter_unique_invoices(
    store: Store, period: DocumentFilter, progress: ProgressCallback
) -> AsyncIterator[list[Summary]]:
    with closing(DuplicateFilter()) as duplicate_filter:
        async for page in _iter_invoices(store, period, PeriodCursor()):
            yield duplicate_filter.filter_unseen(summary for summary, _ in page)
            progress("Invoices", len(page))


async def _iter_invoices(
    store: Store, period: DocumentFilter, after: PeriodCursor
) -> AsyncGenerator[list[tuple[Summary, PeriodCursor]]]:
    """Yield pages of the invoices that were issued in `period`, or later for a supply in it."""
    scope = build_scope(period)
    start, end = str(period.date_from or date.min), f"{period.date_to or date.max}U"
    cursors = [after]
    if after.key == "position" and period.date_to:
        cursors.append(PeriodCursor("backdated"))
    for key, last_value in cursors:
        # A key ends with an ID, so this is the lowest value above it.
        low = max(start, f"{last_value} ")
        while summaries := await store.projections.query_range(scope, KeyRange(key, PAGE_SIZE, low, end)):
            values = [
                summary.position if key == "position" else summary.keys.backdated or ""
                for summary in summaries
            ]
            yield [
                (summary, PeriodCursor(key, value))
                for summary, value in zip(summaries, values, strict=True)
                if period.location in (None, summary.processing_state.location)
                and (key == "position" or summary.position > end)
            ]
            low = f"{values[-1]} "
            await wait_for_next_page(period.tenant)
