"""A document's detail page, which truncates long values, and the routes that serve them in full."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, Field, PositiveInt

from domain.workflow.document import Status
from domain.workflow.events import RequestDiscovered, RequestRevised
from handlers.stored_document import StoredDocument
from projections.exchanges import build_exchanges
from projections.request_form import FieldChange, RequestForm
from projections.timeline import build_timeline
from services.actions import ActionVerb
from services.cpu_pool import run_by_size
from services.queries.action_items import build_action_item
from web.common.downloads import build_download_headers
from web.common.qr_image import SVG_MEDIA_TYPE, render_qr_image
from web.console.document_access import (
    DocumentPanel,
    compare_requests,
    load_visible_document,
    parse_request_body,
)
from web.console.filters import format_json
from web.console.rendering import create_router, parse_query, render_page
from web.console.saudi.invoice import load_invoice_panel
from web.console.session import ConsoleSession, ReadSession

EVENTS_PER_PAGE, EXCHANGES_PER_PAGE = 40, 8
LINES_PER_PAGE, REVISIONS_PER_PAGE = 100, 5
MAX_QR_BYTES = 2331

_PANEL_LOADERS = {"invoice": load_invoice_panel}

router = create_router()


@dataclass(frozen=True)
class PageWindow[T]:
    """One page of `all_items`, counted from the end: page 1 holds the latest items."""

    all_items: Sequence[T]
    page_size: int
    page: int

    @property
    def earlier_count(self) -> int:
        return max(0, len(self.all_items) - self.page * self.page_size)

    @property
    def later_count(self) -> int:
        return min(len(self.all_items), (self.page - 1) * self.page_size)

    @property
    def visible_items(self) -> Sequence[T]:
        return self.all_items[self.earlier_count : len(self.all_items) - self.later_count]


class _DocumentPageQuery(BaseModel):
    events: PositiveInt = 1
    exchanges: PositiveInt = 1
    revisions: PositiveInt = 1
    lines: PositiveInt = Field(1, le=10**6)
    done: ActionVerb | None = None
    watch: int = Field(0, ge=0, le=60)
    """The number of automatic reloads that remain while the document is pending."""


class _RequestQuery(BaseModel):
    revision: PositiveInt | None = None


@dataclass(frozen=True)
class RevisionEntry:
    number: int
    event: RequestDiscovered | RequestRevised
    changes: list[FieldChange]


@router.get("/documents/{id}")
async def show_document(request: Request, session: ReadSession, id: str) -> Response:
    query = parse_query(request, _DocumentPageQuery)
    stored_document = await load_visible_document(session, id)
    kind, view, summary = stored_document.kind, stored_document.view, stored_document.summary
    content = stored_document.document.current.content
    breakdown = await run_by_size(
        session.key.tenant, len(content.request), kind.build_breakdown, content.request
    )
    load_panel = _PANEL_LOADERS.get(summary.kind)
    revision_events = PageWindow(_list_revision_events(stored_document), REVISIONS_PER_PAGE, query.revisions)
    return render_page(
        request,
        "document",
        summary=summary,
        view=view,
        rules=kind.get_operator_rules(view),
        action_item=build_action_item(session.store.kinds, summary, session.now),
        issued_at=content.issued_at,
        details=kind.list_details(
            view, parse_request_body(content.request), summary.processing_state.location
        ),
        breakdown=breakdown,
        first_line_index=(query.lines - 1) * LINES_PER_PAGE,
        lines_per_page=LINES_PER_PAGE,
        revision_events=revision_events,
        revisions=await _build_revision_entries(session, kind.correction_form, revision_events),
        events=PageWindow(build_timeline(id, stored_document.commits), EVENTS_PER_PAGE, query.events),
        exchanges=PageWindow(
            build_exchanges(id, stored_document.commits), EXCHANGES_PER_PAGE, query.exchanges
        ),
        has_xml=bool(_get_legal_xml(stored_document)),
        has_qr=bool(_get_qr_text(stored_document)),
        panel=await load_panel(session, stored_document) if load_panel else DocumentPanel(),
        query=query,
    )


def _list_revision_events(stored_document: StoredDocument) -> list[RequestDiscovered | RequestRevised]:
    events = (event for commit in stored_document.commits for event in commit)
    return [event for event in events if isinstance(event, RequestDiscovered | RequestRevised)]


async def _build_revision_entries(
    session: ConsoleSession, form: RequestForm, window: PageWindow[RequestDiscovered | RequestRevised]
) -> list[RevisionEntry]:
    entries = []
    for index, event in enumerate(window.visible_items, window.earlier_count):
        old_text, new_text = window.all_items[max(0, index - 1)].content.request, event.content.request
        changes = (
            await run_by_size(session.key.tenant, len(new_text), compare_requests, form, old_text, new_text)
            if old_text != new_text
            else []
        )
        entries.append(RevisionEntry(index + 1, event, changes))
    return entries


@router.get("/documents/{id}/qr.svg")
async def get_qr_image(session: ReadSession, id: str) -> Response:
    text = _get_qr_text(await load_visible_document(session, id))
    if not text:
        raise HTTPException(404, "This document has no QR.")
    return Response(await asyncio.to_thread(render_qr_image, text, "svg", 4), media_type=SVG_MEDIA_TYPE)


@router.get("/documents/{id}/xml")
async def download_xml(session: ReadSession, id: str) -> Response:
    stored_document = await load_visible_document(session, id)
    xml = _get_legal_xml(stored_document)
    if not xml:
        raise HTTPException(404, "This document has no legal XML.")
    file_name = stored_document.kind.build_legal_file_name(stored_document.document, xml) or f"{id}.xml"
    return Response(xml, headers=build_download_headers(file_name), media_type="application/xml")


@router.get("/documents/{id}/request")
async def get_request_text(request: Request, session: ReadSession, id: str) -> Response:
    """Return the request of the given revision, or of the current one."""
    number = parse_query(request, _RequestQuery).revision
    revisions = (await load_visible_document(session, id)).document.revisions
    if number and number > len(revisions):
        raise HTTPException(404, "There is no such revision.")
    return _build_text_response(revisions[(number or 0) - 1].content.request)


@router.get("/documents/{id}/exchanges/{number:int}/{side}")
async def get_exchange_body(session: ReadSession, id: str, number: int, side: str) -> Response:
    all_exchanges = build_exchanges(id, (await load_visible_document(session, id)).commits)
    exchange = all_exchanges[number - 1] if 0 < number <= len(all_exchanges) else None
    if exchange and side == "request":
        return _build_text_response(exchange.request)
    if exchange and exchange.response and side == "answer":
        return _build_text_response(format_json(exchange.response.body))
    raise HTTPException(404, "There is no such request or response.")


def _build_text_response(text: str) -> Response:
    return Response(text.encode(errors="replace"), media_type="text/plain")


def _get_legal_xml(stored_document: StoredDocument) -> str | None:
    return stored_document.kind.select_legal_xml(stored_document.document, stored_document.view)


def _get_qr_text(stored_document: StoredDocument) -> str | None:
    text = stored_document.kind.get_qr_text(stored_document.view)
    # A rejected invoice may have been signed, but its QR code must not reach a buyer.
    is_renderable = (
        text and len(text.encode()) <= MAX_QR_BYTES and stored_document.view.status is not Status.REJECTED
    )
    return text if is_renderable else None
