"""What the invoice and receipt routes share: running the workflow, its response, and manual decisions."""

from typing import Annotated

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StringConstraints

from domain.parsing import parse_request
from domain.workflow.decisions import InvalidStateError, RepeatedDecisionError
from handlers.unit_of_work import UnitOfWork
from projections.document_kind import build_view
from services.documents import WorkflowResult
from services.operator_commands import resolve_doubt
from web.api.authentication import ApiPrincipal
from web.common.bodies import SMALL_BODY_BYTES, build_json_response, is_async_preferred, read_body_text

SingleLineText = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=1000, pattern=r"^[^\x00-\x1f\x7f]+$")
]


class Decision(BaseModel):
    """An operator's decision on a document that is in doubt."""

    model_config = ConfigDict(extra="forbid")

    booked: StrictBool = Field(description="True if the authority booked the document. False resends it.")
    by: SingleLineText = Field(description="The name of the person who decided.")
    reason: SingleLineText = Field(description="The evidence for the decision.")


async def run_workflow(request: Request, principal: ApiPrincipal, uow: UnitOfWork) -> WorkflowResult:
    if is_async_preferred(request):
        return await principal.documents.prepare_document(uow)
    return await principal.documents.wait_for_result(uow)


def build_document_response(principal: ApiPrincipal, result: WorkflowResult, location: str) -> Response:
    document, kinds = result.document, principal.documents.context.store.kinds
    view = result.summary.view if result.summary else build_view(kinds, document)
    response = build_json_response(view, 200 if document.has_result else 202)
    if not document.has_result:
        response.headers["Location"] = location
    return response


async def record_decision(request: Request, principal: ApiPrincipal, uow: UnitOfWork) -> None:
    decision, document = (
        parse_request(Decision, await read_body_text(request, SMALL_BODY_BYTES)),
        uow.document,
    )
    operator = f"{decision.by} ({principal.name})"
    try:
        await resolve_doubt(principal.documents, uow, operator, decision.reason, booked=decision.booked)
    except InvalidStateError:
        document_label = f"{document.origin.kind.capitalize()} {document.current.content.number}"
        raise HTTPException(409, f"{document_label} is not in doubt.") from None
    except RepeatedDecisionError as error:
        raise HTTPException(409, str(error)) from None
