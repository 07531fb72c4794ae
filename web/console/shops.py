"""The list of shops, and the form that removes a closed shop or a replaced installation from it."""

from uuid import UUID

from fastapi import Depends, HTTPException, Request, Response
from pydantic import BaseModel, Field, PositiveInt

from services.queries.shop_states import (
    ShopState,
    count_missing_receipts,
    list_shop_states,
    remove_installation,
)
from web.console import paging
from web.console.action_forms import AuditedForm, parse_audited_form
from web.console.filters import build_url
from web.console.paging import Pager, ShortText
from web.console.rendering import (
    build_redirect,
    create_router,
    parse_query,
    render_page,
    store_submitted_fields,
)
from web.console.session import ReadSession, WriteSession, store_operator_name

router = create_router()


class _ShopQuery(BaseModel):
    name: ShortText = ""
    page: PositiveInt = Field(1, le=10**6)
    removed: bool = False


class _RemovalForm(AuditedForm):
    device: str = ""
    installation: UUID


@router.get("/shops")
async def show_shops(request: Request, session: ReadSession) -> Response:
    query = parse_query(request, _ShopQuery)
    all_states = await list_shop_states(
        session.store.records, session.key.tenant, session.key.environment, session.now
    )
    name = query.name.strip().casefold()
    # A shop's registers stay together, at the position of its most severe one.
    states_by_shop: dict[str, list[ShopState]] = {}
    for state in all_states:
        states_by_shop.setdefault(state.shop.shop_name, []).append(state)
    matching_states = [
        state
        for shop_name, states in states_by_shop.items()
        for state in states
        if name in shop_name.casefold() or name in (state.shop.device or "").casefold()
    ]
    end_index = query.page * paging.PAGE_SIZE
    previous_url, next_url = (
        build_url("/shops", name=query.name, page=query.page + step) for step in (-1, 1)
    )
    return render_page(
        request,
        "shops",
        shop_count=len(states_by_shop),
        visible_states=matching_states[end_index - paging.PAGE_SIZE : end_index],
        count_missing_receipts=count_missing_receipts,
        pager=Pager(
            query.page,
            None,
            previous_url if query.page > 1 else None,
            next_url if len(matching_states) > end_index else None,
        ),
        query=query,
    )


@router.post("/shops/remove", dependencies=[Depends(store_submitted_fields)])
async def submit_removal(request: Request, session: WriteSession) -> Response:
    form = parse_audited_form(request, session, _RemovalForm)
    scope = (session.store.records, session.key.tenant, session.key.environment)
    for state in await list_shop_states(*scope, session.now):
        if (state.shop.device or "") != form.device:
            continue
        if state.shop.heartbeat.installation != form.installation:
            shops = [
                old for old in state.replaced_installations if old.heartbeat.installation == form.installation
            ]
        elif state.is_late:
            shops = [*state.replaced_installations, state.shop]
        else:
            raise HTTPException(409, "This shop is sending heartbeats, so it was not removed.")
        for shop in shops:
            await remove_installation(*scope, shop, form.format_operator(session), form.reason)
    return store_operator_name(request, build_redirect(build_url("/shops", removed=1)), form.by)
