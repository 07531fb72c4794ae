"""The list of documents, with its search and filters."""

from collections.abc import Iterable
from datetime import date
from typing import Any, Self

from fastapi import Request, Response
from pydantic import BaseModel, Field, model_validator
from pydantic_core import PydanticCustomError

from projections.processing_state import STATES, DocumentState
from projections.search_terms import MAX_QUERY_LENGTH
from projections.search_terms import parse_query as parse_search_terms
from services.queries import sale_pages, search
from services.queries.search import DocumentFilter
from services.queries.shop_states import list_shop_states
from web.api.kind_parameter import validate_kind
from web.console import paging
from web.console.paging import ShortText
from web.console.rendering import build_redirect, create_router, parse_query, render_page
from web.console.session import ConsoleSession, ReadSession

router = create_router()


class PeriodQuery(BaseModel):
    location: ShortText | None = Field(None, alias="place")
    date_from: date | None = None
    date_to: date | None = None

    @model_validator(mode="after")
    def _validate_date_range(self) -> Self:
        if (self.date_from or date.min) > (self.date_to or date.max):
            raise PydanticCustomError("date_order", "The start date is after the end date.")
        return self


class FilterQuery(PeriodQuery):
    """The parameters that select the documents of a list or a bulk action."""

    q: ShortText | None = Field(None, max_length=MAX_QUERY_LENGTH)
    kind: str | None = None
    state: DocumentState | None = None

    @property
    def query_parameters(self) -> dict[str, Any]:
        return self.model_dump(
            mode="json", include=set(FilterQuery.model_fields), by_alias=True, exclude_none=True
        )

    def build_filter(self, session: ConsoleSession) -> DocumentFilter:
        kind = validate_kind(self.kind, session.store.kinds)
        # Only sales have search terms. Another document has the number of the sale that it is about.
        is_sale = kind is None or bool(session.store.kinds[kind].tax_currency)
        return DocumentFilter(
            session.key.tenant,
            session.key.environment,
            kind,
            (self.state,) if self.state else (),
            self.location,
            self.q.strip() if self.q and not is_sale else None,
            self.date_from,
            self.date_to,
            search_terms=parse_search_terms(self.q) if is_sale else None,
        )


class _DocumentListQuery(FilterQuery, paging.PageQuery):
    start: ShortText | None = None


@router.get("/documents")
async def show_documents(request: Request, session: ReadSession) -> Response:
    listing = parse_query(request, _DocumentListQuery)
    summary = await search.load_summary(session.store, session.key.tenant, (listing.q or "").strip().lower())
    if summary and summary.environment == session.key.environment:
        return build_redirect(f"/console/documents/{summary.id}")
    page = await sale_pages.read_page(
        session.store,
        listing.build_filter(session),
        paging.PAGE_SIZE,
        listing.cursor or listing.start,
        listing.skipped_count,
        listing.earlier_count,
    )
    # A position ends with an ID, so this is the lowest value above the first one.
    start = f"{page.summaries[0].position} " if listing.page == 1 and page.summaries else listing.start
    next_cursor = page.summaries[-1].position if page.has_more else None
    listed_locations = (summary.processing_state.location for summary in page.summaries)
    return render_page(
        request,
        "documents",
        page=page,
        listing=listing,
        states=STATES,
        locations=await list_locations(session, [listing.location, *listed_locations]),
        pager=listing.build_pager("/documents", listing.query_parameters, next_cursor, start),
    )


async def list_locations(session: ConsoleSession, extra_names: Iterable[str | None]) -> list[str]:
    """Return the names of the tenant's shops and units. An online shop is known only from its sales."""
    tenant, environment = session.key.tenant, session.key.environment
    shop_states = await list_shop_states(session.store.records, tenant, environment, session.now)
    names = {*extra_names, *(state.shop.device for state in shop_states)}
    names.update(unit.name for unit in await session.accounts.list_units(tenant, environment))
    return sorted(filter(None, names), key=str.casefold)
