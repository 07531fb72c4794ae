"""The edge unit's implementation of the cloud's invoice routes. They wait for the network only at startup.

A Saudi edge unit takes the agent's token, not an API key. An invoice is identified by its type, its number
and its edge unit, and has the same `id` in the cloud.
"""

import asyncio
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response

from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Status
from domain.zatca.file_names import build_file_stem
from domain.zatca.request import InvoiceRequest
from edge_agent.agent import Agent
from edge_agent.storage.invoice_chain import LocalInvoice
from edge_agent.zatca_unit.signing import ChainBehindError, InvoiceContentConflictError, InvoiceSigningService
from projections.kinds.invoice_view import InvoiceView
from web.common import qr_image
from web.common.bodies import build_body_schema, build_json_response, read_body_text
from web.common.downloads import build_download_headers
from web.common.response_models import derive_model
from web.common.retry_errors import build_retry_error
from web.common.routing import BaseApp, DirectRoute

router = APIRouter(prefix="/api/v1/invoices", tags=["invoices"])
signing_router = APIRouter(prefix=router.prefix, tags=router.tags, route_class=DirectRoute)

MAX_BODY_BYTES = 1024 * 1024

_INVOICE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": derive_model(InvoiceView), "description": "CLEARED, REJECTED or FAILED"},
    202: {"model": derive_model(InvoiceView), "description": "Signed, with its QR, and not yet reported"},
}


def add_invoice_routes(app: BaseApp, edge_unit: InvoiceSigningService) -> None:
    app.state.edge_unit = edge_unit
    app.add_exception_handler(ChainBehindError, _handle_chain_behind)
    app.add_routes(signing_router)
    app.add_routes(router)
    app.state.body_models.append(InvoiceRequest)


@signing_router.post(
    "", name="seal_invoice", responses=_INVOICE_RESPONSES, openapi_extra=build_body_schema(InvoiceRequest)
)
async def sign_invoice(request: Request) -> Response:
    """Sign a simplified invoice. Repeating the request is safe.

    - 202: It is signed and on disk, with `qr`, `icv` and `hash`, and is PROCESSING until it is reported.
    - 200: It is REJECTED, and uses no ICV. A repeat also gets 200 once the cloud has a result.
    - 409: Its type and number exist with other content.
    - 422: It is standard, Phase 1 or over 1,000 lines. Send it to the cloud.
    - 503: The disk is full, or a restored unit has not downloaded its chain yet.
    """
    text = await read_body_text(request, MAX_BODY_BYTES)
    await _get_agent(request).wait_for_history()
    try:
        return _build_invoice_response(
            await _get_agent(request).alerts.track_write_errors(_get_edge_unit(request).submit_invoice(text))
        )
    except InvoiceContentConflictError as error:
        raise HTTPException(409, str(error)) from None


@router.get("/{invoice_id}", responses={200: {"model": derive_model(InvoiceView)}})
async def get_invoice(request: Request, invoice_id: str) -> Response:
    """Return an invoice, with the last status that the cloud gave. It is CLEARED once it is reported."""
    return build_json_response(_load_invoice(request, invoice_id).view)


@router.get(
    "/{invoice_id}/xml", response_class=Response, responses={200: {"content": {"application/xml": {}}}}
)
async def get_xml(request: Request, invoice_id: str) -> Response:
    """Return the signed XML. It is 409 if the invoice is REJECTED, and 410 once it is pruned."""
    invoice = _load_issued_invoice(request, invoice_id, "legal XML")
    if invoice.other_signature:
        raise HTTPException(
            410, "Another copy of this edge unit signed this invoice first. The cloud has its XML."
        )
    sequence, number = invoice.sequence, invoice.document.current.content.number
    if not (sequence and (edge_invoice := _get_edge_unit(request).chain.load_edge_invoice(sequence))):
        raise HTTPException(410, "This invoice's XML has been pruned here. The cloud has it.")
    file_name = f"{build_file_stem(edge_invoice.xml, edge_invoice.issued_at, number)}.xml"
    return Response(edge_invoice.xml, media_type="application/xml", headers=build_download_headers(file_name))


@router.get("/{invoice_id}/qr.{kind}", response_class=Response)
async def get_qr(
    request: Request, invoice_id: str, kind: Literal["png", "svg"], scale: qr_image.QrScale = 4
) -> Response:
    """Return the QR code as a `png` or `svg` image, or 409 if the invoice is REJECTED."""
    image = await asyncio.to_thread(
        qr_image.render_qr_image, _load_issued_invoice(request, invoice_id, "QR").view.qr or "", kind, scale
    )
    return Response(image, media_type=qr_image.PNG_MEDIA_TYPE if kind == "png" else qr_image.SVG_MEDIA_TYPE)


@router.post(
    "/{invoice_id}/retry",
    responses=_INVOICE_RESPONSES,
    openapi_extra=build_body_schema(InvoiceRequest, required=False),
)
async def correct_invoice(request: Request, invoice_id: str) -> Response:
    """Sign a new revision of a REJECTED invoice, from the request body if there is one."""
    text = (await read_body_text(request, MAX_BODY_BYTES)).strip()
    await _get_agent(request).wait_for_history()
    invoice = _load_invoice(request, invoice_id)
    correction = _get_edge_unit(request).correct_invoice(
        invoice, None if text in ("", "{}", "null") else text
    )
    try:
        return _build_invoice_response(await _get_agent(request).alerts.track_write_errors(correction))
    except InvalidStateError as error:
        if error.status is not Status.FAILED:
            raise build_retry_error(invoice.document, error, "") from None
        message_prefix = f"Cannot retry invoice {invoice.document.current.content.number} here"
        raise HTTPException(409, f"{message_prefix}: The cloud holds it. Retry or decide it there.") from None


async def _handle_chain_behind(_: Request, error: Exception) -> Response:
    return build_json_response({"detail": str(error)}, 503)


def _build_invoice_response(invoice: LocalInvoice) -> Response:
    view = invoice.view
    if view.status not in (Status.CREATED, Status.PROCESSING):
        return build_json_response(view)
    response = build_json_response(view, 202)
    response.headers["Location"] = f"{router.prefix}/{view.id}"
    return response


def _load_invoice(request: Request, id: str) -> LocalInvoice:
    if not (invoice := _get_edge_unit(request).chain.find_invoice(id)):
        raise HTTPException(404, f"Invoice {id} not found")
    return invoice


def _load_issued_invoice(request: Request, id: str, artifact_name: str) -> LocalInvoice:
    invoice = _load_invoice(request, id)
    if (view := invoice.view).status == Status.REJECTED:
        raise HTTPException(
            409, f"Invoice {view.invoice_number} has no {artifact_name}: its status is REJECTED."
        )
    return invoice


def _get_agent(request: Request) -> Agent:
    agent: Agent = request.app.state.agent
    return agent


def _get_edge_unit(request: Request) -> InvoiceSigningService:
    edge_unit: InvoiceSigningService = request.app.state.edge_unit
    return edge_unit
