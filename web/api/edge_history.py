"""The route from which a restored or new buffer downloads its device's history."""

from contextlib import suppress
from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec.structs import replace

from domain.device_history import HISTORY_PATH, MAX_HISTORY_DAYS, MAX_PAGE_INDEX, HistoryCursor
from services import device_history, device_id_keys, edge_units, shops
from web.api.authentication import DevicePrincipal
from web.common.bodies import build_json_response

router = APIRouter(tags=["edge"])


@router.get(HISTORY_PATH)
async def download_history(
    principal: DevicePrincipal,
    index: Annotated[int, Query(ge=0, le=MAX_PAGE_INDEX, description="The cursor's page")] = 0,
    fingerprint: Annotated[str, Query(max_length=100, description="The cursor's fingerprint")] = "",
    days: Annotated[int, Query(ge=1, le=MAX_HISTORY_DAYS, description="The history's length in days")] = 30,
    unit: Annotated[str | None, Query(pattern="^[0-9a-f]{32}$", description="A Saudi edge unit's ID")] = None,
    icv: Annotated[int, Query(ge=0, le=2**53, description="The last ICV that the edge unit has")] = 0,
) -> Response:
    """Return this device's history of the last `days` after a cursor, and the chain head of its `unit`."""
    context = principal.documents.context
    history = device_history.DeviceHistory(principal.documents, principal.accounts, principal.key)
    download = await history.download_entries(
        HistoryCursor(index, fingerprint), context.clock() - timedelta(days=days)
    )
    if not index:
        id_key = await device_id_keys.find_id_key(context.store.records, principal.key)
        key = principal.key
        installations = [
            shop.heartbeat.installation
            for shop in await shops.list_shop_records(context.store.records, key.tenant, key.environment)
            if shop.device == key.device
        ]
        download = replace(download, id_key=id_key, installations=installations)
    if unit and download.is_complete:
        # A cloud that has lost the unit has no links of it either. The next upload reports that.
        with suppress(edge_units.UnitOwnershipError):
            await edge_units.require_unit_owner(principal.accounts, principal.key, unit)
            chain_head = await device_history.find_chain_head(context.store.records, unit, icv)
            download = replace(download, chain_head=chain_head)
    return build_json_response(download)
