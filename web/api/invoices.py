"""The routes under /api/v1/invoices."""

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from msgspec import Raw, Struct
from pydantic import BaseModel, BeforeValidator, Field

from domain.parsing import MalformedRequestError
from domain.workflow.decisions import InvalidStateError
from domain.workflow.document import Status
from domain.workflow.events import RequestDiscovered
from domain.zatca.fields import normalize_invoice_number
from domain.zatca.file_names import build_file_stem
from domain.zatca.references import may_have_references
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from handlers.unit_of_work import UnitOfWork
from projections.kinds.invoice import select_legal_xml
from projections.kinds.invoice_log import Logs, iter_log_entries
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from projections.timeline import Timeline, build_timeline
from services.cpu_pool import MAX_INLINE_LENGTH, run_by_size
from services.documents import IdempotencyConflictError
from services.invoice_series import resolve_invoice_id
from services.invoices import build_invoice_event
from services.operator_commands import RevisionNotAllowedError, UnreadableRequestError, retry_document
from services.references.balance import InvoiceBalanceView, load_balance_view
from services.repeats import find_repeated_invoice
from web.api.authentication import ApiPrincipal, ClientPrincipal, authenticate_client
from web.api.document_responses import Decision, build_document_response, record_decision, run_workflow
from web.api.paging import PageQuery, fetch_page
from web.common.bodies import (
    build_body_schema,
    build_json_response,
    encode_json,
    is_async_preferred,
    read_body_text,
)
from web.common.downloads import build_download_headers
from web.common.retry_errors import build_retry_error
from web.common.routing import DirectRoute
from web.common.schemas import ERROR_RESPONSES, PREFER_HEADER, describe_response, describe_result_responses

router = APIRouter(prefix="/api/v1/invoices", tags=["invoices"], responses=ERROR_RESPONSES)
submit_router = APIRouter(
    prefix=router.prefix, tags=router.tags, responses=ERROR_RESPONSES, route_class=DirectRoute
)

MAX_LOG_PAGE_BYTES = 4 * 1024 * 1024
"""Each entry repeats the request and the XML, and a long outage adds hundreds of entries."""

_RESULT_RESPONSES = describe_result_responses(InvoiceView)
_PREFER_PARAMETERS = {"parameters": [PREFER_HEADER]}


class InvoicePage(Struct):
    invoices: list[InvoiceView]
    """Newest first."""
    next_cursor: str | None
    """The `cursor` of the next page, or None on the last."""


class InvoiceQuery(PageQuery):
    invoice_number: Annotated[str | None, BeforeValidator(normalize_invoice_number)] = Field(
        None, max_length=1000, description="Only invoices with exactly this number"
    )


class LogQuery(BaseModel):
    limit: int = Field(
        1000, ge=1, le=1000, description="The most entries on a page, which also ends at about 4 MiB"
    )
    cursor: str | None = Field(
        None, pattern=r"^[0-9]{0,9}$", description="`next_cursor` of the previous page"
    )
    payloads: bool = Field(True, description="False leaves out `request_payload` and `generated_xml`")


@submit_router.post(
    "", responses=_RESULT_RESPONSES, openapi_extra=build_body_schema(InvoiceRequest) | _PREFER_PARAMETERS
)
async def submit_invoice(request: Request) -> Response:
    """Submit an invoice. Resending the same invoice is always safe, and returns its current state.

    - 200: It is CLEARED, REJECTED or FAILED. A 200 is not success: read `status`.
    - 202: It is stored, and still PROCESSING after `verdict_wait_seconds`. Poll the `Location`.
    - 409: Its type and number exist with other content.

    After a timeout, send the same body again, with the same `invoice_date`. The body of an earlier, rejected
    revision also returns the current state, so the response's totals may differ from that body's.
    """
    principal = await authenticate_client(request)
    text = await read_body_text(request)
    try:
        # This reference keeps the request in the weak parse cache until the response is built.
        _cached_request = parse_invoice_request(text) if len(text) <= MAX_INLINE_LENGTH else None
        id, discovered = await parse_invoice(principal, text)
    except MalformedRequestError as error:
        if error.is_json_error:
            raise
        if existing_uow := await find_repeated_invoice(principal.documents, principal.key, text, error):
            return await _process_invoice(request, principal, existing_uow)
        raise
    # A note claims its amount on the original before its first commit, so it must be stored first.
    can_be_draft = not (is_async_preferred(request) or may_have_references(discovered.content))
    if can_be_draft and (result := await principal.documents.try_process_draft(id, discovered)):
        return build_document_response(principal, result, _build_invoice_url(id))
    try:
        uow = await principal.documents.create_leased_document(id, discovered)
    except IdempotencyConflictError:
        raise HTTPException(409, format_conflict_message(id, discovered.content.number)) from None
    return await _process_invoice(request, principal, uow)


@router.get("", responses=describe_response(InvoicePage))
async def list_invoices(principal: ClientPrincipal, query: Annotated[InvoiceQuery, Query()]) -> Response:
    """List invoices by time of issue, newest first."""
    invoices, cursor = await fetch_page(principal, "invoice", InvoiceView, query, query.invoice_number)
    return build_json_response(InvoicePage(invoices, cursor))


@router.get("/{invoice_id}", responses=describe_response(InvoiceBalanceView))
async def get_invoice(principal: ClientPrincipal, invoice_id: str) -> Response:
    """Return an invoice, with its notes and its balance. `invoice_id` is its `id`, not its number."""
    uow = await principal.load_document("invoice", invoice_id)
    return build_json_response(await load_balance_view(uow.context.store, uow.document))


@router.get(
    "/{invoice_id}/xml",
    name="get_legal_xml",
    response_class=Response,
    responses={200: {"content": {"application/xml": {}}}},
)
async def download_legal_xml(principal: ClientPrincipal, invoice_id: str) -> Response:
    """Return ZATCA's cleared copy of a standard invoice, or the signed XML of a simplified invoice.

    It responds with 409 if there is none.
    """
    document = (await principal.load_document("invoice", invoice_id)).document
    view = build_invoice_view(document)
    if xml := select_legal_xml(document, view):
        content = document.current.content
        headers = build_download_headers(f"{build_file_stem(xml, content.issued_at, content.number)}.xml")
        return Response(xml, headers=headers, media_type="application/xml")
    if view.mode == "PHASE_1":
        cause = "a Phase 1 invoice has only a QR"
    elif document.status is Status.CLEARED:
        cause = "ZATCA's cleared copy was not received. Request it from ZATCA"
    else:
        cause = f"its status is {document.status}. Try again once it is CLEARED"
    raise HTTPException(409, f"Invoice {document.current.content.number} has no legal XML: {cause}.")


@router.get("/{invoice_id}/logs", responses=describe_response(Logs))
async def get_logs(
    principal: ClientPrincipal, invoice_id: str, query: Annotated[LogQuery, Query()]
) -> Response:
    """List each retry, decision and result, oldest first. A page may end before `limit` if it is large."""
    uow = await principal.load_document("invoice", invoice_id)
    start_index, byte_count, next_cursor = int(query.cursor or 0), 0, None
    entries: list[Raw] = []
    for entry in islice(
        iter_log_entries(uow.id, uow.commits, has_payloads=query.payloads), start_index, None
    ):
        if len(entries) == query.limit or byte_count >= MAX_LOG_PAGE_BYTES:
            next_cursor = str(start_index + len(entries))
            break
        entries.append(Raw(encode_json(entry)))
        byte_count += len(entries[-1])
    return build_json_response({"logs": entries, "next_cursor": next_cursor})


@router.get("/{invoice_id}/events", responses=describe_response(Timeline))
async def get_timeline(principal: ClientPrincipal, invoice_id: str) -> Response:
    """List the invoice's events, each with a readable summary, oldest first."""
    uow = await principal.load_document("invoice", invoice_id)
    return build_json_response(Timeline(build_timeline(uow.id, uow.commits)))


@router.post(
    "/{invoice_id}/retry",
    responses=_RESULT_RESPONSES,
    openapi_extra=build_body_schema(InvoiceRequest, required=False) | _PREFER_PARAMETERS,
)
async def retry_invoice(request: Request, principal: ClientPrincipal, invoice_id: str) -> Response:
    """Resend a FAILED invoice unchanged, or revise a REJECTED one, from the body if there is one.

    A revision gets a new UUID and the next ICV. The body is a whole corrected request, with the same number
    and type. It keeps the invoice's mode and environment, and its time of issue if it was ever signed. To
    correct a CLEARED invoice, send a credit or debit note.

    - 200, 202: As for a new invoice.
    - 400: It is neither FAILED nor REJECTED, as after another retry, so read it again. Or a FAILED invoice
      that may be booked is given other content, or the stored request cannot be read.
    - 409: It is in doubt or dismissed, or only its Saudi edge unit can correct it.
    - 500: An unexpected error. The invoice is FAILED, with the cause in `error_message`.
    """
    text = (await read_body_text(request)).strip()
    uow = await principal.load_document("invoice", invoice_id)
    document, number = uow.document, uow.document.current.content.number
    try:
        await retry_document(
            principal.documents,
            uow,
            principal.name,
            corrected_request=None if text in ("", "{}", "null") else text,
            require_readable_request=True,
        )
    except UnreadableRequestError:
        message = f"Cannot retry invoice {number}: Original request payload not found in audit logs."
        raise HTTPException(400, message) from None
    except RevisionNotAllowedError as error:
        raise HTTPException(409, f"Cannot retry invoice {number}: {error}") from None
    except InvalidStateError as error:
        raise build_retry_error(document, error, _build_invoice_url(uow.id)) from None

    result = await run_workflow(request, principal, uow)
    if result.unexpected_error:
        raise HTTPException(500, f"Retry of invoice {number} failed: {result.unexpected_error}")
    return build_document_response(principal, result, _build_invoice_url(uow.id))


@router.post(
    "/{invoice_id}/decision",
    responses=_RESULT_RESPONSES,
    openapi_extra=build_body_schema(Decision) | _PREFER_PARAMETERS,
)
async def decide_doubt(request: Request, principal: ClientPrincipal, invoice_id: str) -> Response:
    """Record whether ZATCA booked an invoice that is in doubt, and resume processing.

    It responds with 409 if the invoice is not in doubt.
    """
    uow = await principal.load_document("invoice", invoice_id)
    await record_decision(request, principal, uow)
    return await _process_invoice(request, principal, uow)


async def parse_invoice(principal: ApiPrincipal, text: str) -> tuple[str, RequestDiscovered]:
    """Return the ID and first event of the invoice in `text`. A large one is parsed in the CPU pool."""
    key, now = principal.key, principal.documents.context.clock()
    id, discovered = await run_by_size(key.tenant, len(text), build_invoice_event, key, text, now)
    return await resolve_invoice_id(principal.documents, principal.accounts, key, id, discovered), discovered


def format_conflict_message(id: str, number: str) -> str:
    hint = f"If it was rejected, correct it at {router.prefix}/{id}/retry."
    return f"Invoice {number} exists with other content. {hint}"


async def _process_invoice(request: Request, principal: ApiPrincipal, uow: UnitOfWork) -> Response:
    result = await run_workflow(request, principal, uow)
    return build_document_response(principal, result, _build_invoice_url(uow.id))


def _build_invoice_url(id: str) -> str:
    return f"{router.prefix}/{id}"
