"""The dry-run route, which runs the real prepare step in memory and stores nothing."""

from dataclasses import replace
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Meta, Struct

from domain.diagnostics import Diagnostic
from domain.parsing import MalformedRequestError
from domain.workflow import decisions
from domain.workflow.document import Document, apply_event, create_document
from domain.workflow.events import RequestDiscovered, SubmissionPrepared
from domain.workflow.results import FinalResult
from domain.zatca.request import InvoiceRequest
from handlers.context import WorkflowContext
from handlers.ports import ChainEntry, Route, SignCallback
from projections.kinds.invoice_view import InvoiceView, build_invoice_view
from services.cpu_pool import run_by_size
from services.invoices import build_invoice_event
from services.lost_interval import LostIntervalRoute
from services.references.route import ReferenceCheckingRoute
from services.repeats import find_repeated_invoice
from web.api.authentication import ClientPrincipal
from web.api.invoices import format_conflict_message
from web.common.bodies import build_body_schema, build_json_response, read_body_text
from web.common.schemas import ERROR_RESPONSES, describe_response

router = APIRouter(prefix="/api/v1/invoices", tags=["invoices"], responses=ERROR_RESPONSES)


class DryRun(Struct):
    valid: Annotated[bool, Meta(description="True if `errors` is empty")]
    exists: Annotated[
        bool, Meta(description="True if it was submitted before. The other fields show its state")
    ]
    id: str
    """The ID that the invoice has, or would get."""
    invoice_number: str
    """The request's number."""
    invoice_type: str
    """The request's type."""
    subtype: str
    """`standard` or `simplified`."""
    unit: str | None
    """The signing unit's name."""
    total_tax_exclusive: str | None
    """The total without VAT."""
    total_tax_amount: str | None
    """The VAT."""
    total_amount: str | None
    """The total with VAT."""
    payable_amount: str | None
    """The amount due."""
    errors: list[Diagnostic]
    """Why it would be REJECTED."""
    warnings: list[Diagnostic]
    """The warnings that it would have."""


@router.post(
    "/validate", responses=describe_response(DryRun), openapi_extra=build_body_schema(InvoiceRequest)
)
async def validate_invoice(request: Request, principal: ClientPrincipal) -> Response:
    """Return the errors, warnings and totals of local validation. Nothing is stored, signed or sent.

    It gives the 409 or the 422 that submitting the invoice would give.
    """
    context, text = principal.documents.context, await read_body_text(request)
    try:
        id, discovered = await run_by_size(
            principal.key.tenant, len(text), build_invoice_event, principal.key, text, context.clock()
        )
    except MalformedRequestError as error:
        if uow := await find_repeated_invoice(principal.documents, principal.key, text, error):
            return _build_response(build_invoice_view(uow.document), exists=True)
        raise
    uow = await principal.documents.find_document(principal.key.tenant, id)
    if uow and all(
        revision.content.digest != discovered.content.digest for revision in uow.document.revisions
    ):
        raise HTTPException(409, format_conflict_message(id, discovered.content.number))
    if uow and (uow.document.current.submission or uow.document.current.terminal_event):
        view = build_invoice_view(uow.document)
    else:
        view = build_invoice_view(await prepare_in_memory(context, id, discovered))
    return _build_response(view, exists=uow is not None)


def _build_response(view: InvoiceView, *, exists: bool) -> Response:
    fields = msgspec.structs.asdict(view) | {"valid": not view.errors, "exists": exists}
    return build_json_response(msgspec.convert(fields, DryRun))


def build_read_only_route(route: Route) -> Route:
    """Return a copy of `route` whose reference check claims no amount of the original invoice."""
    match route:
        case LostIntervalRoute():
            return replace(route, route=build_read_only_route(route.route))
        case ReferenceCheckingRoute():
            return replace(route, is_dry_run=True)
    return route


async def prepare_in_memory(context: WorkflowContext, id: str, discovered: RequestDiscovered) -> Document:
    async def append_placeholder_entry(chain_id: str, sign: SignCallback) -> ChainEntry:
        return ChainEntry(0, id, 1, "", "", {})

    document, now = create_document(id, discovered), discovered.at
    route = build_read_only_route(context.routes[discovered.route])
    match await route.prepare_submission(document, now, append_placeholder_entry):
        case FinalResult() as final_result:
            apply_event(document, decisions.build_terminal_event(1, final_result, now))
        case SubmissionPrepared() as prepared:
            apply_event(document, prepared)
    return document
