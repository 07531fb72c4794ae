"""The route that lists a tenant's webhook deliveries."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from projections.kinds.webhook import DeliveryView
from services.webhooks import KIND
from web.api.authentication import ClientPrincipal
from web.api.paging import PageQuery, fetch_page
from web.common.bodies import build_json_response

router = APIRouter(prefix="/api/v1/webhooks", tags=["webhooks"])


@router.get("/deliveries")
async def list_deliveries(principal: ClientPrincipal, query: Annotated[PageQuery, Query()]) -> Response:
    """List deliveries, newest first. CLEARED is delivered, FAILED is retried, REJECTED is abandoned.

    The response is `{"deliveries": […], "next_cursor": …}`, with a `Delivery` for each.
    """
    deliveries, cursor = await fetch_page(principal, KIND, DeliveryView, query, None)
    return build_json_response({"deliveries": deliveries, "next_cursor": cursor})
