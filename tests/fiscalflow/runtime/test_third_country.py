"""Adds a toy country through the public wiring alone: a kind, a route and a router."""

import csv
import dataclasses
import io
import tarfile
from datetime import timedelta
from decimal import Decimal

import msgspec
import pytest
from fastapi import APIRouter, Request

from domain.diagnostics import Diagnostic
from domain.workflow.document import derive_document_id
from domain.workflow.events import Content, RequestDiscovered, SubmissionPrepared
from domain.workflow.results import FinalResult
from fiscalflow.runtime.http_server import serve_app
from fiscalflow.runtime.wiring import KINDS, build_services
from handlers.ports import Route
from projections.document_kind import Advice, Detail, DocumentKind, OperatorRules, Presentation
from projections.progress import DocumentView, assemble_view
from projections.turnover import Turnover, TurnoverPart
from services.maintenance.archive import export_archive, verify_archive
from services.maintenance.verify import verify_store
from services.queries.search import DocumentFilter
from tests.support.harness import TENANT
from tests.web.console.browser import ConsoleClient
from web.api.authentication import ClientPrincipal
from web.api.document_responses import build_document_response, run_workflow
from web.api.paging import PageQuery, fetch_page
from web.app import create_api
from web.common.bodies import build_json_response, read_body_text


class TicketRequest(msgspec.Struct):
    number: str
    kiosk: str
    total: Decimal


class TicketView(DocumentView, frozen=True, kw_only=True):
    kiosk: str
    total: str
    stamp: str | None = None


class TicketKind(DocumentKind[TicketView]):
    view_type = TicketView
    authority_name = "Ticket office"
    tax_currency = "XTS"

    def build_view(self, document):
        return assemble_view(TicketView, document, {})

    def calculate_turnover(self, document, view):
        total = Decimal(view.total)
        return Turnover(view.kiosk, "XTS", (TurnoverPart("25%", total, total / 5, Decimal(0)),))

    def describe_document(self, view):
        return Presentation(label="Kiosk ticket", amount=view.total)

    def get_operator_rules(self, view):
        return OperatorRules(
            advice={"rejected": Advice("retry", "Ask the ticket office for a higher limit.")}
        )

    def list_details(self, view, request, location):
        return [Detail("Stamp", view.stamp)]

    def get_qr_text(self, view):
        return view.stamp

    def build_export_files(self, document, view):
        return {"stamp.txt": view.stamp.encode()} if view.stamp else {}


class TicketRoute(Route):
    resend_window = timedelta(days=1)

    def __init__(self):
        self.booked_numbers = []

    async def prepare_submission(self, document, now, append_entry):
        return SubmissionPrepared(at=now, payload=document.current.content.request, account="office")

    async def submit_document(self, document):
        ticket = msgspec.json.decode(document.current.submission.payload, type=TicketRequest)
        if ticket.total > 1000:
            return FinalResult("rejected", (Diagnostic("OVER_LIMIT", "The total exceeds 1000."),))
        self.booked_numbers.append(ticket.number)
        return FinalResult("accepted", metadata={"stamp": f"STAMP-{ticket.number}"})


router = APIRouter(prefix="/api/v1/tickets")


@router.post("")
async def submit_ticket(request: Request, principal: ClientPrincipal):
    text, key, now = await read_body_text(request), principal.key, principal.documents.context.clock()
    ticket = msgspec.json.decode(text, type=TicketRequest)
    id = derive_document_id(key.tenant, key.environment, "ticket", ticket.number)
    metadata = {"kiosk": ticket.kiosk, "total": str(ticket.total)}
    content = Content(text, derive_document_id(text), ticket.number, now, metadata)
    discovered = RequestDiscovered(
        at=now, tenant=key.tenant, environment=key.environment, kind="ticket", route="toy", content=content
    )
    uow = await principal.documents.create_leased_document(id, discovered)
    result = await run_workflow(request, principal, uow)
    return build_document_response(principal, result, f"{router.prefix}/{id}")


@router.get("")
async def list_tickets(principal: ClientPrincipal):
    tickets, _ = await fetch_page(principal, "ticket", TicketView, PageQuery(), None)
    return build_json_response(tickets)


@pytest.fixture
def route():
    return TicketRoute()


@pytest.fixture
async def country(harness, store, route):
    """Yield the harness, with its requests sent to a server that also handles tickets."""
    services = build_services(
        harness.settings,
        dataclasses.replace(store, kinds=KINDS | {"ticket": TicketKind()}),
        harness.publisher,
        harness.transport,
        harness._master_key,
        is_single_worker=False,
        clock=harness.clock,
        extra_routes={"toy": route},
    )

    async def get_services():
        return services

    app = create_api(get_services)
    app.include_router(router)
    async with serve_app(app, "127.0.0.1", 0) as url:
        harness.url, harness.services = url, services
        yield harness
        await services.documents.background_tasks.drain(0)


async def post_ticket(country, number, total):
    body = {"number": number, "kiosk": "pier-7", "total": total}
    return (await country.send_request("POST", "/api/v1/tickets", body)).json


async def test_a_third_countrys_document_is_fiscalised_listed_shown_reported_and_exported(country, route):
    accepted, rejected = (
        await post_ticket(country, "T-1", "125.00"),
        await post_ticket(country, "T-2", "5000.00"),
    )
    assert (accepted["status"], accepted["stamp"], rejected["status"]) == ("CLEARED", "STAMP-T-1", "REJECTED")
    assert await post_ticket(country, "T-1", "125.00") == accepted
    assert route.booked_numbers == ["T-1"]
    assert (await country.send_request("GET", "/api/v1/tickets")).json == [rejected, accepted]

    console = ConsoleClient(country)
    await console.sign_in()
    assert "Tickets" in (await console.get("/console")).text
    assert "T-1 Accepted Kiosk ticket pier-7" in (await console.get("/console/documents?kind=ticket")).text
    assert "Ask the ticket office for a higher limit." in (await console.get("/console/attention")).text
    page = await console.get(f"/console/documents/{accepted['id']}")
    assert "125.00 XTS" in page.text
    assert "STAMP-T-1" in page.text
    assert (await console.get(f"/console/documents/{accepted['id']}/qr.svg")).status == 200
    assert (await console.get("/console/documents?kind=coupon")).status == 422

    report = await country.send_request("GET", "/api/v1/report?kind=ticket&format=csv")
    (row,) = csv.DictReader(io.StringIO(report.body.decode("utf-8-sig")))
    expected = {"place": "pier-7", "accepted_total": "125.00", "accepted_vat": "25.00", "rejected": "1"}
    assert {name: row[name] for name in expected} == expected

    store, archive = country.context.store, io.BytesIO()
    exported = await export_archive(store, [DocumentFilter(TENANT, "SANDBOX")], archive, country.clock())
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        (stamp_name,) = (name for name in tar.getnames() if name.endswith(".stamp.txt"))
        assert tar.extractfile(stamp_name).read() == b"STAMP-T-1"
    verification, trailer = verify_archive(io.BytesIO(archive.getvalue()), store.kinds)
    assert (verification.errors, verification.documents, trailer) == ([], 2, exported)
    assert (await verify_store(store, country.clock())).errors == []
