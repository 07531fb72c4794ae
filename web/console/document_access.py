"""Loads a document for a session, and reads its stored requests."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastapi import HTTPException

from domain.parsing import MalformedRequestError, read_json
from handlers.stored_document import StoredDocument
from projections.document_kind import Detail
from projections.request_form import FieldChange, RequestForm
from services.document_reader import load_document
from services.queries.search import is_document_id
from web.console.session import ConsoleSession


class Download(NamedTuple):
    label: str
    path: str
    """Relative to the document's page."""


class RelatedDocument(NamedTuple):
    id: str
    number: str
    label: str
    amount: str


@dataclass(frozen=True)
class DocumentPanel:
    """The parts of a document's page that need a country's services, which its DocumentKind cannot call."""

    downloads: list[Download] = field(default_factory=list)
    related_documents: list[RelatedDocument] = field(default_factory=list)
    balance: Detail | None = None


async def load_visible_document(session: ConsoleSession, id: str) -> StoredDocument:
    """Load the document `id`, or raise 404, also if it has another tenant or environment."""
    stored_document = (
        await load_document(session.store, session.key.tenant, id) if is_document_id(id) else None
    )
    if stored_document is None or stored_document.document.origin.environment != session.key.environment:
        raise HTTPException(404, "No document has this ID.")
    return stored_document


def parse_request_body(request_text: str) -> dict[str, Any]:
    """Return the JSON object in `request_text`, or an empty one if it is unreadable."""
    try:
        request_body = read_json(request_text)
    except MalformedRequestError:
        return {}
    return request_body if isinstance(request_body, dict) else {}


def compare_requests(form: RequestForm, old_text: str, new_text: str) -> list[FieldChange]:
    old_values, new_values = (form.flatten_request(parse_request_body(text)) for text in (old_text, new_text))
    return form.list_changes(old_values, new_values)
