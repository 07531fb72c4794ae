"""Keyset pagination for document listings."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import date

from pydantic import BaseModel, ConfigDict, Field, field_validator

from domain.environment import Environment
from domain.workflow.document import Status
from projections.progress import DocumentView
from projections.search_terms import MAX_QUERY_LENGTH, parse_query
from projections.summary import Listing, Scope
from services.projection_upgrade import upgrade_scope_for_request, upgrade_summaries
from web.api.authentication import ApiPrincipal

_POSITION_PATTERN = re.compile(rb"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9a-f:. -]+")


class PageQuery(BaseModel):
    # Ignoring a misspelt filter would return an unfiltered list.
    model_config = ConfigDict(extra="forbid")

    q: str | None = Field(
        None,
        max_length=MAX_QUERY_LENGTH,
        description="Words that must all match the number, the buyer, the total or an identifier."
        " Letter case, diacritics and leading zeros are ignored",
    )
    status: Status | None = Field(None, description="Only documents with this status")
    environment: Environment | None = Field(
        None, description="Another environment than the key's gives an empty list"
    )
    date_from: date | None = Field(
        None, description="The first day of issue, in the document's own time zone"
    )
    date_to: date | None = Field(None, description="The last day of issue, inclusive")
    limit: int = Field(50, ge=1, le=1000, description="The page size")
    cursor: str | None = Field(None, max_length=200, description="`next_cursor` of the previous page")

    @field_validator("cursor")
    @classmethod
    def _validate_cursor(cls, cursor: str | None) -> str | None:
        if cursor and not _POSITION_PATTERN.fullmatch(urlsafe_b64decode(cursor + "==")):
            raise ValueError("cursor must be the next_cursor of a previous page")
        return cursor


async def fetch_page[V: DocumentView](
    principal: ApiPrincipal, kind: str, view_type: type[V], query: PageQuery, number: str | None
) -> tuple[list[V], str | None]:
    if query.environment not in (None, principal.key.environment):
        return [], None
    before_position = urlsafe_b64decode(query.cursor + "==").decode() if query.cursor else None
    key, limit = principal.key, query.limit
    listing = Listing(
        key.tenant,
        key.environment,
        kind,
        limit + 1,
        query.status,
        number,
        query.date_from,
        query.date_to,
        before_position,
        search_terms=parse_query(query.q),
    )
    store = principal.documents.context.store
    if listing.search_terms:
        await upgrade_scope_for_request(store, Scope(key.tenant, key.environment, kind))
    summaries = await upgrade_summaries(store, await store.projections.list_page(listing))
    cursor = (
        urlsafe_b64encode(summaries[limit - 1].position.encode()).decode() if len(summaries) > limit else None
    )
    return [summary.read_view(view_type) for summary in summaries[:limit]], cursor and cursor.rstrip("=")
