"""Combines the console's routers, and serves static files and unknown paths."""

from fastapi import APIRouter, Depends, HTTPException, Response

from web.console import (
    action_forms,
    bulk,
    correction,
    document,
    document_list,
    overview,
    reports,
    session,
    shops,
)
from web.console.rendering import CONSOLE_DIRECTORY, build_redirect, create_router
from web.console.saudi import invoice, upload, vat_return

_STATIC_MEDIA_TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "upload.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}

_fallback_router = create_router()


@_fallback_router.get("/static/{name}")
async def get_static_file(name: str) -> Response:
    if name not in _STATIC_MEDIA_TYPES:
        raise HTTPException(404, "There is no such page.")
    cache_headers = {"Cache-Control": "max-age=31536000, immutable"}
    return Response(
        (CONSOLE_DIRECTORY / "static" / name).read_bytes(),
        headers=cache_headers,
        media_type=_STATIC_MEDIA_TYPES[name],
    )


@_fallback_router.get("/")
async def redirect_to_overview() -> Response:
    return build_redirect("/console")


@_fallback_router.get("/{path:path}", dependencies=[Depends(session.require_session)])
async def handle_unknown_path() -> Response:
    raise HTTPException(404, "There is no such page.")


router = APIRouter(include_in_schema=False)
for _module in (
    session,
    overview,
    document_list,
    document,
    action_forms,
    correction,
    bulk,
    shops,
    reports,
    invoice,
    upload,
    vat_return,
):
    router.include_router(_module.router)
router.include_router(_fallback_router)


@router.get("/")
async def redirect_to_console() -> Response:
    return build_redirect("/console")
