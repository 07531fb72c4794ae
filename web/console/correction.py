"""Corrects a rejected document in two steps: a form, then a review of the changes and the new total.

Neither step stores anything. The review's form is submitted to `action_forms`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Depends, HTTPException, Request, Response
from msgspec.structs import replace
from pydantic import BaseModel

from domain.diagnostics import Diagnostic
from domain.parsing import MalformedRequestError, validate_request
from handlers.stored_document import StoredDocument
from projections.document_kind import DocumentKind
from projections.request_form import FormSection, FormValues, RequestForm
from services.cpu_pool import run_by_size
from web.api.dry_run import prepare_in_memory
from web.console.document_access import compare_requests, load_visible_document, parse_request_body
from web.console.filters import list_diagnostics
from web.console.rendering import create_router, render_fragment, render_page, store_submitted_fields
from web.console.session import ConsoleSession, WriteSession, require_same_key

MAX_EDITABLE_CHARACTERS = 100_000
MAX_LIST_ITEMS = 2_000
"""More than a request of MAX_EDITABLE_CHARACTERS can have."""

_GROUP_COST_CHARACTERS = 1_000
"""Rendering one group of fields takes about as long as processing a request of this length."""
_VALUE_PREFIX, _REMOVAL_PREFIX = "field.", "remove."

router = create_router()


class _CorrectionForm(BaseModel):
    key_id: str
    version: int
    add: str | None = None
    """The path of the list that gets a blank item."""
    corrected: str | None = None
    """The reviewed request, if the operator returns from the review to the form."""


@dataclass(frozen=True)
class FormState:
    form: RequestForm
    values: FormValues
    errors: Sequence[Diagnostic]
    extended_list: str | None = None

    def list_prefixes(self, section: FormSection) -> list[str]:
        """Return the path prefix of each group of fields that `section` shows."""
        if not section.list_path:
            return [""]
        item_count = len(self.form.list_item_indexes(section, self.values))
        item_count += section.list_path == self.extended_list
        return [f"{section.list_path}.{index}." for index in range(item_count)]

    def list_messages(self, path: str) -> list[str]:
        """Return the errors of the field at `path`. A missing object's error applies to its blank fields."""
        return [
            error.message
            for error in self.errors
            if error.field
            and (
                self.form.resolve_path(error.field) == path
                or (path.rpartition(".")[0] == error.field and not self._has_values(error.field))
            )
        ]

    def is_expanded(self, section: FormSection, prefix: str) -> bool:
        """Return whether an editable extra field of a group has a value or an error."""
        paths = (prefix + field.path for field in section.extra_fields if field.control != "fixed")
        return any(path in self.values or self.list_messages(path) for path in paths)

    def _has_values(self, object_path: str) -> bool:
        return any(path.startswith(f"{object_path}.") for path in self.values)


@router.get("/documents/{id}/correct")
async def show_correction_form(request: Request, session: WriteSession, id: str) -> Response:
    stored_document = await _load_correctable_document(session, id)
    form, request_text = (
        stored_document.kind.correction_form,
        stored_document.document.current.content.request,
    )
    state = FormState(
        form, form.flatten_request(parse_request_body(request_text)), stored_document.view.errors
    )
    return await _render_form(request, stored_document, state, 200)


@router.post("/documents/{id}/correct", dependencies=[Depends(store_submitted_fields)])
async def review_correction(request: Request, session: WriteSession, id: str) -> Response:
    submission = validate_request(_CorrectionForm, request.state.submitted)
    require_same_key(session, submission.key_id)
    stored_document = await _load_correctable_document(session, id)
    kind, document, tenant = stored_document.kind, stored_document.document, session.key.tenant
    form = kind.correction_form
    if submission.corrected is not None:
        values = form.flatten_request(parse_request_body(submission.corrected))
    else:
        values = _read_values(form, request.state.submitted)
    if any(len(form.list_item_indexes(section, values)) > MAX_LIST_ITEMS for section in form.sections):
        raise HTTPException(413, f"A list in the form has more than {MAX_LIST_ITEMS:,} items.")
    if submission.add or submission.corrected is not None:
        return await _render_form(request, stored_document, FormState(form, values, (), submission.add), 200)

    old_text, new_text = (
        document.current.content.request,
        msgspec.json.encode(form.build_request(values)).decode(),
    )
    errors, warnings = await _validate_correction(session, stored_document, new_text)
    if errors:
        return await _render_form(request, stored_document, FormState(form, values, errors), 422)
    old_breakdown, new_breakdown = [
        await run_by_size(tenant, len(text), kind.build_breakdown, text) for text in (old_text, new_text)
    ]
    return render_page(
        request,
        "correction_review",
        summary=stored_document.summary,
        # The changes are against the current revision, so the review also shows what another operator did.
        is_form_stale=submission.version != stored_document.summary.version,
        corrected=new_text,
        changes=await run_by_size(tenant, len(new_text), compare_requests, form, old_text, new_text),
        old_breakdown=old_breakdown,
        new_breakdown=new_breakdown,
        warnings=warnings,
    )


async def _load_correctable_document(session: ConsoleSession, id: str) -> StoredDocument:
    stored_document = await load_visible_document(session, id)
    summary = stored_document.summary
    rules = summary.get_operator_rules(session.store.kinds)
    label = summary.describe_document(session.store.kinds).label.lower()
    if not rules.can_be_corrected:
        raise HTTPException(409, rules.revision_error or f"This {label} cannot be corrected here.")
    if (state := summary.processing_state.state) != "rejected":
        raise HTTPException(
            409, f"Only a rejected {label} can be corrected. It is {state.replace('_', ' ')}."
        )
    if len(stored_document.document.current.content.request) > MAX_EDITABLE_CHARACTERS:
        raise HTTPException(
            409,
            f"This {label} is too long to edit here. Upload it in a spreadsheet, or use the API.",
        )
    return stored_document


def _read_values(form: RequestForm, fields: dict[str, str]) -> FormValues:
    removed_prefixes = tuple(
        name.removeprefix(_REMOVAL_PREFIX) for name in fields if name.startswith(_REMOVAL_PREFIX)
    )
    values = {
        name.removeprefix(_VALUE_PREFIX): value.replace("\r\n", "\n")
        for name, value in fields.items()
        if name.startswith(_VALUE_PREFIX)
    }
    return form.renumber_items(
        {path: value for path, value in values.items() if not path.startswith(removed_prefixes)}
    )


async def _validate_correction(
    session: ConsoleSession, stored_document: StoredDocument, request_text: str
) -> tuple[list[Diagnostic], list[Diagnostic]]:
    """Return the errors and the warnings of the local checks that sending would run."""
    kind: DocumentKind[Any] = stored_document.kind
    document = stored_document.document
    try:
        content = await run_by_size(
            session.key.tenant, len(request_text), kind.build_correction, document, request_text
        )
    except MalformedRequestError as error:
        return list_diagnostics(error), []
    discovered = replace(document.origin, at=session.now, content=content)
    view = kind.build_view(await prepare_in_memory(session.documents.context, document.id, discovered))
    return view.errors, view.warnings


async def _render_form(
    request: Request, stored_document: StoredDocument, state: FormState, status: int
) -> Response:
    summary, variables = stored_document.summary, {"state": state, "document_id": stored_document.id}
    length = (
        sum(len(state.list_prefixes(section)) for section in state.form.sections) * _GROUP_COST_CHARACTERS
    )
    fields_html = await run_by_size(summary.tenant, length, render_fragment, "correction_fields", variables)
    return render_page(request, "correct", status, summary=summary, state=state, fields_html=fields_html)
