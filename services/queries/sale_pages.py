"""Reads the console's document lists, which merge several kinds, and the time zone that they are in."""

from collections import Counter
from datetime import UTC, datetime, timedelta, timezone

from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from handlers.ports import Store
from projections.document_kind import DocumentKinds, list_sale_kinds
from projections.summary import Scope, Summary
from services.projection_upgrade import upgrade_scope_for_request
from services.queries import search
from services.queries.search import DocumentFilter

MAX_COUNTED_MATCHES = 100
"""Without running totals for a filter, this many matches are counted beyond the start of a page."""
ZONE_SAMPLE_SIZE = 10
ZONE_CACHE_TTL = timedelta(minutes=10)


class DocumentPage(Struct, frozen=True):
    summaries: list[Summary]
    has_more: bool
    match_count: int
    is_count_exact: bool


def split_by_kind(kinds: DocumentKinds, document_filter: DocumentFilter) -> list[DocumentFilter]:
    """Return one filter for each selected kind. A filter without a kind selects the sales."""
    names = [document_filter.kind] if document_filter.kind else list_sale_kinds(kinds)
    return [replace(document_filter, kind=name) for name in names]


async def index_for_search(store: Store, document_filter: DocumentFilter) -> None:
    if document_filter.search_terms:
        for kind_filter in split_by_kind(store.kinds, document_filter):
            scope = Scope(kind_filter.tenant, kind_filter.environment, kind_filter.kind or "")
            await upgrade_scope_for_request(store, scope)


async def read_page(
    store: Store,
    document_filter: DocumentFilter,
    page_size: int,
    before: str | None,
    skipped_count: int,
    earlier_count: int,
) -> DocumentPage:
    """Return the page that starts `skipped_count` matches after the position `before`.

    `earlier_count` is the number of matches on all earlier pages.
    """
    await index_for_search(store, document_filter)
    filters = split_by_kind(store.kinds, document_filter)
    has_totals = search.has_running_totals(document_filter)
    limit = (page_size if has_totals else max(page_size, MAX_COUNTED_MATCHES)) + 1
    matches: list[Summary] = []
    for kind_filter in filters:
        matches += await search.get_page(store, kind_filter, skipped_count + limit, before)
    matches = sorted(matches, key=lambda summary: summary.position, reverse=True)[skipped_count:][:limit]
    if has_totals:
        match_count = sum([await search.count_matches(store, kind_filter) for kind_filter in filters])
    else:
        match_count = earlier_count + min(len(matches), limit - 1)
    return DocumentPage(
        matches[:page_size], len(matches) > page_size, match_count, has_totals or len(matches) < limit
    )


class TimeZoneCache:
    """A tenant's time zone is the most common one of its latest sales, so it agrees with their dates."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, Environment], tuple[datetime, timezone]] = {}

    async def get_zone(self, store: Store, tenant: str, environment: Environment, now: datetime) -> timezone:
        """Return a zone with a whole number of hours, or UTC if the tenant has no sale."""
        entry = self._entries.get((tenant, environment))
        if entry and abs(now - entry[0]) < ZONE_CACHE_TTL:
            return entry[1]
        offsets: Counter[timedelta] = Counter()
        for kind_filter in split_by_kind(store.kinds, DocumentFilter(tenant, environment)):
            for summary in await search.get_page(store, kind_filter, ZONE_SAMPLE_SIZE):
                if issued_at := summary.describe_document(store.kinds).issued_at:
                    offsets[datetime.fromisoformat(issued_at).utcoffset() or timedelta()] += 1
        if not offsets:
            return UTC
        zone = timezone(timedelta(hours=int(offsets.most_common(1)[0][0] / timedelta(hours=1))))
        self._entries[tenant, environment] = now, zone
        return zone
