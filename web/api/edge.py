"""The routes that edge agents call with a device key."""

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from domain import edge_protocol
from domain.edge_protocol import (
    BufferOwner,
    Heartbeat,
    HeartbeatResult,
    UploadBatch,
)
from domain.parsing import decode_struct
from services import edge_units, shops, uploads
from web.api.authentication import ApiPrincipal, DevicePrincipal
from web.common.bodies import read_body_text

router = APIRouter(tags=["edge"])


@router.post(edge_protocol.UPLOAD_PATH)
async def upload_receipts(request: Request, principal: DevicePrincipal) -> Response:
    """Store a batch of receipts, and return one result per receipt. Each upload is idempotent."""
    batch = decode_struct(await read_body_text(request, edge_protocol.MAX_BATCH_BYTES), UploadBatch)
    _check_owner(principal, batch.owner)
    return _encode_response(
        await uploads.store_batch(principal.documents, principal.accounts, principal.key, batch)
    )


@router.post(edge_protocol.HEARTBEAT_PATH, name="heartbeat")
async def receive_heartbeat(request: Request, principal: DevicePrincipal) -> Response:
    """Record a shop's health, and return the sequence numbers of its receipts that are missing."""
    context, heartbeat = principal.documents.context, decode_struct(await read_body_text(request), Heartbeat)
    _check_owner(principal, heartbeat.owner)
    shop = await shops.record_heartbeat(context.store.records, principal.key, heartbeat, context.clock())
    is_forked = bool(
        heartbeat.head and await edge_units.is_chain_head_stale(context.store.records, heartbeat.head)
    )
    return _encode_response(HeartbeatResult(shop.last_seen, shop.missing, is_forked))


@router.get(edge_protocol.OWNER_PATH)
async def get_owner(principal: DevicePrincipal) -> Response:
    """Return the key's tenant, environment and device, which an agent stores and sends from then on."""
    return _encode_response(_get_key_owner(principal))


def _get_key_owner(principal: ApiPrincipal) -> BufferOwner:
    return BufferOwner(principal.key.tenant, principal.key.environment, principal.key.device or "")


def _check_owner(principal: ApiPrincipal, owner: BufferOwner | None) -> None:
    if owner and owner != (key_owner := _get_key_owner(principal)):
        raise HTTPException(
            edge_protocol.WRONG_OWNER_STATUS,
            f"This buffer belongs to {owner}, and the key is for {key_owner}. "
            "Give the agent a key for the buffer's owner, or start it with an empty --data directory.",
        )


def _encode_response(content: msgspec.Struct) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
