"""The routes that serve an invoice's QR code as an image."""

import asyncio

from fastapi import APIRouter, HTTPException, Response

from domain.workflow.document import Status
from projections.kinds.invoice_view import build_invoice_view
from web.api.authentication import ApiPrincipal, ClientPrincipal
from web.common.qr_image import PNG_MEDIA_TYPE, SVG_MEDIA_TYPE, QrScale, render_qr_image
from web.common.schemas import ERROR_RESPONSES

router = APIRouter(prefix="/api/v1/invoices", tags=["invoices"], responses=ERROR_RESPONSES)


@router.get(
    "/{invoice_id}/qr.png", response_class=Response, responses={200: {"content": {PNG_MEDIA_TYPE: {}}}}
)
async def get_qr_png(principal: ClientPrincipal, invoice_id: str, scale: QrScale = 4) -> Response:
    """Return the invoice's QR code as a PNG image, or 409 if it has none or is REJECTED."""
    return Response(await _render_invoice_qr(principal, invoice_id, "png", scale), media_type=PNG_MEDIA_TYPE)


@router.get(
    "/{invoice_id}/qr.svg", response_class=Response, responses={200: {"content": {SVG_MEDIA_TYPE: {}}}}
)
async def get_qr_svg(principal: ClientPrincipal, invoice_id: str, scale: QrScale = 4) -> Response:
    """Return the invoice's QR code as an SVG image, or 409 if it has none or is REJECTED."""
    return Response(await _render_invoice_qr(principal, invoice_id, "svg", scale), media_type=SVG_MEDIA_TYPE)


async def _render_invoice_qr(
    principal: ApiPrincipal, invoice_id: str, image_format: str, scale: int
) -> bytes:
    document = (await principal.load_document("invoice", invoice_id)).document
    qr_text = build_invoice_view(document).qr
    # A rejected invoice may have been signed, but its QR code must not reach a buyer.
    if not qr_text or document.status is Status.REJECTED:
        cause = f"its status is {document.status}. Try again once it is CLEARED"
        if document.status is Status.CLEARED:
            cause = "ZATCA's cleared copy was not received. Request it from ZATCA"
        raise HTTPException(409, f"Invoice {document.current.content.number} has no QR: {cause}.")
    return await asyncio.to_thread(render_qr_image, qr_text, image_format, scale)
