"""The routes under /api/v1/receipts, and /api/v1/shops."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import Struct

from domain.parsing import FieldError, MalformedRequestError
from domain.russia import Sale, ShopSettings
from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Document
from handlers.unit_of_work import UnitOfWork
from projections.kinds.receipt import ReceiptView, build_receipt_view
from projections.timeline import Timeline, build_timeline
from services.accounts import AtolAccount
from services.documents import IdempotencyConflictError
from services.operator_commands import retry_document
from services.receipt_aliases import find_aliased_id
from services.receipts import build_online_receipt, derive_receipt_document_id
from services.repeats import create_online_receipt, find_repeated_sale
from services.shops import list_shop_records
from web.api.authentication import ApiPrincipal, ClientPrincipal, authenticate_client
from web.api.document_responses import Decision, build_document_response, record_decision, run_workflow
from web.api.paging import PageQuery, fetch_page
from web.common.bodies import build_body_schema, build_json_response, is_async_preferred, read_body_text
from web.common.retry_errors import build_retry_error
from web.common.routing import DirectRoute
from web.common.schemas import ERROR_RESPONSES, PREFER_HEADER, describe_response, describe_result_responses

MAX_SALE_BYTES = 1024 * 1024

router = APIRouter(prefix="/api/v1", tags=["receipts"], responses=ERROR_RESPONSES)
submit_router = APIRouter(
    prefix=router.prefix, tags=router.tags, responses=ERROR_RESPONSES, route_class=DirectRoute
)

_RESULT_RESPONSES = describe_result_responses(ReceiptView)
_IDEMPOTENCY_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "required": True,
    "description": "A unique key for each sale, such as a UUID. It is compared byte for byte",
    "schema": {"type": "string"},
}


class ReceiptPage(Struct):
    receipts: list[ReceiptView]
    """Newest first."""
    next_cursor: str | None
    """The `cursor` of the next page, or None on the last."""


@submit_router.post(
    "/receipts",
    responses=_RESULT_RESPONSES,
    openapi_extra=build_body_schema(Sale) | {"parameters": [_IDEMPOTENCY_KEY_HEADER, PREFER_HEADER]},
)
async def register_sale(request: Request) -> Response:
    """Sign an online sale with the tenant's cloud register. The same key and sale return one receipt.

    It responds with 200 or 202 as for an invoice, and with 409 if the key was used for another sale. Unless
    the sale is paid in cash, it is marked as an internet payment (tag 1125), which needs a `buyer_contact`.
    """
    principal = await authenticate_client(request)
    key, idempotency_key = principal.key, request.headers.get("idempotency-key")
    if not idempotency_key:
        raise MalformedRequestError(FieldError(("header", "Idempotency-Key"), "Field required", "missing"))
    text = await read_body_text(request, MAX_SALE_BYTES)
    account = await principal.accounts.get_account(AtolAccount, key.tenant, key.environment)
    defaults = account.defaults if account else ShopSettings()
    documents = principal.documents
    try:
        id, discovered, sale = build_online_receipt(
            key, idempotency_key, text, defaults, documents.context.clock()
        )
    except MalformedRequestError as error:
        if existing_uow := await find_repeated_sale(documents, key, idempotency_key, text, error):
            return await _process_receipt(request, principal, existing_uow)
        raise
    if not is_async_preferred(request) and (
        result := await documents.try_process_draft(id, discovered, sale)
    ):
        return build_document_response(principal, result, _build_receipt_url(result.document))
    try:
        uow = await create_online_receipt(documents, key, idempotency_key, discovered)
    except IdempotencyConflictError:
        raise HTTPException(
            409, "This Idempotency-Key was used for another sale, or by a shop's agent."
        ) from None
    return await _process_receipt(request, principal, uow)


@router.get("/receipts", responses=describe_response(ReceiptPage))
async def list_receipts(principal: ClientPrincipal, query: Annotated[PageQuery, Query()]) -> Response:
    """List receipts by time of sale, newest first. CLEARED means signed and confirmed."""
    receipts, cursor = await fetch_page(principal, "receipt", ReceiptView, query, None)
    return build_json_response(ReceiptPage(receipts, cursor))


@router.get("/receipts/{receipt_id}", responses=describe_response(ReceiptView))
async def get_receipt(principal: ClientPrincipal, receipt_id: str) -> Response:
    """Return the receipt of an online sale or of a shop's sale."""
    uow = await _load_receipt(principal, receipt_id)
    return build_json_response(build_receipt_view(uow.document))


@router.get("/receipts/{receipt_id}/events", responses=describe_response(Timeline))
async def get_receipt_timeline(principal: ClientPrincipal, receipt_id: str) -> Response:
    """List the receipt's events, each with a readable summary, oldest first."""
    uow = await _load_receipt(principal, receipt_id)
    return build_json_response(Timeline(build_timeline(uow.id, uow.commits)))


@router.post("/receipts/{receipt_id}/retry", responses=_RESULT_RESPONSES)
async def retry_receipt(request: Request, principal: ClientPrincipal, receipt_id: str) -> Response:
    """Retry a receipt. One that a shop's register signs is only polled at the OFD, never registered."""
    uow = await _load_receipt(principal, receipt_id)
    try:
        await retry_document(principal.documents, uow, principal.name)
    except InvalidStateError as error:
        raise build_retry_error(uow.document, error, _build_receipt_url(uow.document)) from None
    return await _process_receipt(request, principal, uow)


@router.post(
    "/receipts/{receipt_id}/decision", responses=_RESULT_RESPONSES, openapi_extra=build_body_schema(Decision)
)
async def decide_receipt(request: Request, principal: ClientPrincipal, receipt_id: str) -> Response:
    """Record whether the cloud register signed a receipt that is in doubt."""
    uow = await _load_receipt(principal, receipt_id)
    await record_decision(request, principal, uow)
    return await _process_receipt(request, principal, uow)


@router.get("/shops", name="list_shops")
async def get_shops(principal: ClientPrincipal) -> Response:
    """List each shop's last heartbeat, and the sequence numbers of its missing receipts.

    The response is `{"shops": […]}`, with a `ShopRecord` for each.
    """
    records = principal.documents.context.store.records
    return build_json_response(
        {"shops": await list_shop_records(records, principal.key.tenant, principal.key.environment)}
    )


async def _load_receipt(principal: ApiPrincipal, receipt_id: str) -> UnitOfWork:
    id = derive_receipt_document_id(principal.key, receipt_id.lower())
    try:
        return await principal.load_document("receipt", id, receipt_id)
    except HTTPException:
        if aliased_id := await find_aliased_id(principal.documents.context.store.records, id):
            return await principal.load_document("receipt", aliased_id, receipt_id)
        raise


async def _process_receipt(request: Request, principal: ApiPrincipal, uow: UnitOfWork) -> Response:
    result = await run_workflow(request, principal, uow)
    return build_document_response(principal, result, _build_receipt_url(uow.document))


def _build_receipt_url(document: Document) -> str:
    return f"{router.prefix}/receipts/{document.current.content.number}"
