"""Reads request bodies and encodes responses.

Routes parse their own bodies, which keeps numbers exact and is faster than FastAPI's parsing.
"""

from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from pydantic import BaseModel

from domain.errors import QuotaExceededError
from domain.parsing import decode_body
from web.common.reservations import try_reserve

MAX_BODY_BYTES = 10 * 1024 * 1024
SMALL_BODY_BYTES = 64 * 1024
"""A body up to this size needs no quota, so stalled uploads never block an ordinary sale."""

encode_json = msgspec.json.Encoder(decimal_format="number").encode


async def read_body_text(request: Request, max_bytes: int = MAX_BODY_BYTES) -> str:
    return decode_body(await read_body_bytes(request, max_bytes))


async def read_body_bytes(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Read the body. A large one counts against the app's body quota until the response is sent."""
    chunks, byte_count, admitted_bytes = [], 0, min(SMALL_BODY_BYTES, max_bytes)
    if (declared_bytes := int(request.headers.get("content-length", 0))) > admitted_bytes:
        admitted_bytes = _admit_body(request, admitted_bytes, declared_bytes, max_bytes)
    async for chunk in request.stream():
        if (byte_count := byte_count + len(chunk)) > admitted_bytes:
            # A chunked body has no declared size. Doubling keeps the number of reservations small.
            estimated_bytes = max(byte_count, min(2 * admitted_bytes, max_bytes))
            admitted_bytes = _admit_body(request, admitted_bytes, estimated_bytes, max_bytes)
        chunks.append(chunk)
    return b"".join(chunks)


def _admit_body(request: Request, admitted_bytes: int, byte_count: int, max_bytes: int) -> int:
    """Reserve the growth from `admitted_bytes` to `byte_count` and return `byte_count`, or raise."""
    if byte_count > max_bytes:
        raise HTTPException(413, f"The body is larger than the limit of {max_bytes:,} bytes.")
    quota = request.app.state.body_quota
    if not try_reserve(request.scope, quota, byte_count - admitted_bytes):
        raise QuotaExceededError(
            f"Large bodies in progress are at this client's share of the limit of {quota.capacity:,} bytes."
        )
    return byte_count


def build_json_response(content: object, status: int = 200) -> Response:
    return Response(encode_json(content), status, media_type="application/json")


def build_body_schema(model: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    """Return an `openapi_extra` that refers to `model`, whose schema `add_body_schemas` must add."""
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": required, "content": {"application/json": {"schema": schema}}}}


def add_body_schemas(document: dict[str, Any], *models: type[BaseModel]) -> dict[str, Any]:
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for model in models:
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas.update(schema.pop("$defs", {}), **{model.__name__: schema})
    return document


def is_async_preferred(request: Request) -> bool:
    return any("respond-async" in value.lower() for value in request.headers.getlist("prefer"))
