"""The form that applies an action to one document.

It requires an operator name and a reason, which the resulting event stores. It also carries the ID of the API
key that rendered it, and the document's expected version.
"""

from fastapi import Depends, Request, Response
from pydantic import BaseModel, NonNegativeInt

from domain.parsing import validate_request
from services import actions
from services.actions import Action, ActionVerb
from web.api.document_responses import SingleLineText
from web.console.filters import build_url
from web.console.rendering import build_redirect, create_router, render_page, store_submitted_fields
from web.console.session import ConsoleSession, WriteSession, require_same_key, store_operator_name

MAX_RELOADS = 30

_STATUS_BY_OUTCOME = {"refused": 409, "not_found": 404, "unavailable": 503}

router = create_router()


class AuditedForm(BaseModel):
    key_id: str
    by: SingleLineText
    reason: SingleLineText

    def format_operator(self, session: ConsoleSession) -> str:
        return f"{self.by} ({session.name})"


class _DocumentForm(AuditedForm):
    verb: ActionVerb
    version: NonNegativeInt
    corrected: str | None = None


def parse_audited_form[Form: AuditedForm](
    request: Request, session: ConsoleSession, model: type[Form]
) -> Form:
    form = validate_request(model, request.state.submitted)
    require_same_key(session, form.key_id)
    return form


@router.post("/documents/{id}", dependencies=[Depends(store_submitted_fields)])
async def submit_action(request: Request, session: WriteSession, id: str) -> Response:
    form = parse_audited_form(request, session, _DocumentForm)
    action = Action(form.verb, form.format_operator(session), form.reason, form.corrected)
    result = await actions.apply_action(
        session.documents, session.key.tenant, session.key.environment, id, action, form.version
    )
    if result.outcome != "done":
        document_id = None if result.outcome == "not_found" else id
        status = _STATUS_BY_OUTCOME[result.outcome]
        return render_page(request, "error", status, message=result.message, document_id=document_id)
    redirect = build_redirect(build_url(f"/documents/{id}", done=form.verb, watch=MAX_RELOADS))
    return store_operator_name(request, redirect, form.by)
