"""The overview, and the list of everything that needs attention."""

import asyncio
from typing import Literal

from fastapi import Request, Response
from pydantic import BaseModel

from projections.document_kind import list_sale_kinds
from projections.processing_state import STATES
from services.queries.action_items import list_action_items
from services.queries.health import get_health, list_failing_confirmation_services
from services.queries.overview import get_activity
from web.console import paging
from web.console.chart import Chart
from web.console.rendering import create_router, parse_query, render_page
from web.console.session import ReadSession

MAX_URGENT_ITEMS = 5

router = create_router()


class _OverviewQuery(BaseModel):
    by: Literal["hour", "day"] = "hour"
    live: bool = False


@router.get("")
async def show_overview(request: Request, session: ReadSession) -> Response:
    query, context = parse_query(request, _OverviewQuery), session.documents.context
    tenant, environment = session.key.tenant, session.key.environment
    scope = (tenant, environment, session.now)
    tenant_health, urgent_items, buckets = await asyncio.gather(
        get_health(session.store, session.accounts, *scope),
        list_action_items(session.store, *scope, MAX_URGENT_ITEMS),
        get_activity(session.store, *scope, query.by, 24 if query.by == "hour" else 30, session.zone),
    )
    refused_services = {poll.service_name for poll in tenant_health.refused_polls}
    failing_services = list_failing_confirmation_services(context, tenant, environment)
    return render_page(
        request,
        "overview",
        health=tenant_health,
        urgent_items=urgent_items,
        chart=Chart(buckets),
        is_breaker_open=context.is_breaker_open,
        failing_services=[name for name in failing_services if name not in refused_services],
        states=STATES,
        visible_kinds=[
            name
            for name, kind in session.store.kinds.items()
            if kind.tax_currency or any(tenant_health.counts[name].values())
        ],
        query=query,
    )


@router.get("/attention")
async def show_action_items(request: Request, session: ReadSession) -> Response:
    query = parse_query(request, paging.PageQuery)
    scope, skipped_count = (session.key.tenant, session.key.environment, session.now), query.skipped_count
    tenant_health, action_items = await asyncio.gather(
        get_health(session.store, session.accounts, *scope),
        list_action_items(session.store, *scope, skipped_count + paging.PAGE_SIZE + 1, query.cursor or ""),
    )
    visible_items = action_items[skipped_count:][: paging.PAGE_SIZE]
    has_more = len(action_items) > skipped_count + paging.PAGE_SIZE
    sale_counts = [tenant_health.counts[kind] for kind in list_sale_kinds(session.store.kinds)]
    return render_page(
        request,
        "attention",
        health=tenant_health,
        sale_counts=sale_counts,
        action_items=visible_items,
        pager=query.build_pager("/attention", {}, visible_items[-1].cursor if has_more else None),
    )
