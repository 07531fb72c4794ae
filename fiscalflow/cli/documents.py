"""`fiscalflow list` and `show`."""

__lazy_modules__ = [
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "handlers.ports",
    "msgspec",
    "projections.exchanges",
    "projections.summary",
    "projections.timeline",
    "services.document_reader",
    "services.projection_upgrade",
    "services.queries.action_items",
    "services.queries.overview",
    "services.queries.search",
    "services.references.balance",
]

import logging
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
import typer

from domain.errors import CommandError
from fiscalflow.cli.common.filters import FilterOptions, parse_filters, resolve_document
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    DataOption,
    DateFromOption,
    DateToOption,
    EnvironmentFilterOption,
    JsonOption,
    KindOption,
    LocationOption,
    StatesOption,
    TenantOption,
)
from fiscalflow.cli.common.progress import show_progress
from fiscalflow.cli.common.store_factory import get_server_time, open_store
from fiscalflow.cli.common.terminal import print_json, print_line, print_rows, print_stderr
from handlers.ports import Store
from projections.exchanges import build_exchanges
from projections.summary import Summary
from projections.timeline import build_timeline
from services.document_reader import load_document
from services.projection_upgrade import upgrade_scope
from services.queries.action_items import ActionItem, build_action_item, list_action_items
from services.queries.overview import list_scopes
from services.queries.search import DocumentFilter, get_page
from services.references.balance import load_balance_view

MAX_CELL_LENGTH = 100

app = AsyncTyper(log_level=logging.ERROR)


@app.async_command("list")
async def list_documents(
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: KindOption = None,
    states: StatesOption = None,
    location: LocationOption = None,
    number: Annotated[
        str | None, typer.Option(metavar="TEXT", help="An invoice number or a receipt ID.")
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="Words of the number or the buyer's name, a VAT number or a total."
        ),
    ] = None,
    date_from: DateFromOption = None,
    date_to: DateToOption = None,
    attention: Annotated[
        bool, typer.Option("--attention", help="List only what needs an operator, by deadline.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most rows to print.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List documents, newest first.

    With --attention it lists each problem by deadline, with its cause and the next action:

    \b
    - account_refused: An authority refuses the account. Listed first.
    - rejected, failed, in_doubt: Due at a simplified invoice's reporting limit, or else a day after arrival.
    - reporting_limit: A simplified invoice is due 24 hours after its issue. Listed 4 hours ahead.
    - resend_deadline: A resend stops being safe, and the document becomes in doubt. Listed 4 hours ahead.
    - overdue: Any other open document is due a day after arrival. Listed 4 hours ahead.
    - dead_letters: A shop's heartbeat reports dead letters.
    """
    options = FilterOptions(tenant, environment, kind, location, date_from, date_to, states, number, search)
    async with open_store(data) as store:
        filters = await parse_filters(store, options)
        if not attention:
            if search:
                await _upgrade_projections(store, filters)
            rows = await _list_document_rows(store, filters, limit + 1)
        elif options == FilterOptions(tenant, environment):
            rows = await _list_action_item_rows(store, filters, await get_server_time(data), limit + 1)
        else:
            raise CommandError("--attention takes no filter but --tenant and --environment.")
    print_rows(
        rows[:limit] if as_json else [_truncate_row(row) for row in rows[:limit]],
        as_json=as_json,
        empty_message="Nothing needs attention." if attention else "No documents.",
    )
    if attention and rows and not as_json:
        print_stderr("`fiscalflow show ID` prints the full cause and the next action.")
    if len(rows) > limit:
        print_stderr(f"These are the first {limit:,}. Raise --limit for more.")


@app.async_command("show")
async def show_document(
    identifier: Annotated[
        str, typer.Argument(metavar="ID", help="An ID, an invoice number or a receipt ID.")
    ],
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a document's state, its history and each response from the authority.

    With --json it also gives the bytes of each request.
    """
    async with open_store(data) as store:
        filters = await parse_filters(store, FilterOptions(tenant, environment))
        indexed_summary = await resolve_document(store, filters, identifier)
        stored = await load_document(store, indexed_summary.tenant, indexed_summary.id)
        if stored is None or stored.row is None:
            raise CommandError(f"{indexed_summary.id} is listed, but is not stored. Run `fiscalflow verify`.")
        summary = stored.summary
        view = await load_balance_view(store, stored.document) if summary.kind == "invoice" else stored.view
    action_item = build_action_item(store.kinds, summary, await get_server_time(data))
    fields = {
        "tenant": summary.tenant,
        "kind": summary.kind,
        "state": summary.processing_state.state,
    } | msgspec.to_builtins(view)
    fields |= {"intake": stored.row.status.value, "due_at": summary.processing_state.due_at}
    fields |= {"cause": action_item.cause, "next_action": action_item.advice} if action_item else {}
    events, calls = build_timeline(stored.id, stored.commits), build_exchanges(stored.id, stored.commits)
    if as_json:
        print_json(msgspec.to_builtins(fields | {"events": events, "exchanges": calls}))
        return
    width = max(map(len, fields))
    for label, value in fields.items():
        if value not in (None, "", []):
            print_line(f"{label:{width}}  {_format_value(value)}")
    print_line("")
    print_rows(
        [{"utc": _format_value(event.at), "event": event.summary} for event in events],
        as_json=False,
        empty_message="",
    )
    for call in calls:
        print_line("")
        request_label = (
            f"Delivery {call.delivery}, {len(call.request.encode()):,} bytes" if call.delivery else "Poll"
        )
        print_line(f"{request_label}: {call.outcome}. {call.message or ''}".rstrip())
        if call.response:
            print_line(f"  HTTP {call.response.status} {_format_value(call.response.body)}")


async def _upgrade_projections(store: Store, filters: list[DocumentFilter]) -> None:
    with show_progress() as progress:
        for selected in filters:
            for scope in list_scopes(store, selected.tenant, selected.environment, selected.kind):
                await upgrade_scope(store, scope, progress)


async def _list_document_rows(
    store: Store, filters: list[DocumentFilter], limit: int
) -> list[dict[str, Any]]:
    summaries = [
        summary for document_filter in filters for summary in await get_page(store, document_filter, limit)
    ]
    summaries.sort(key=lambda summary: summary.position, reverse=True)
    return [_build_document_row(summary) for summary in summaries[:limit]]


async def _list_action_item_rows(
    store: Store, filters: list[DocumentFilter], now: datetime, limit: int
) -> list[dict[str, Any]]:
    matches = [
        (action_item, document_filter)
        for document_filter in filters
        for action_item in await list_action_items(
            store, document_filter.tenant, document_filter.environment, now, limit
        )
    ]
    return [
        _build_action_item_row(*match) for match in sorted(matches, key=lambda match: match[0].cursor)[:limit]
    ]


def _build_action_item_row(action_item: ActionItem, document_filter: DocumentFilter) -> dict[str, Any]:
    document = action_item.document
    return {
        "id": document and document.id,
        "tenant": document_filter.tenant,
        "environment": document_filter.environment,
        "due_at": action_item.due_at.astimezone(UTC).isoformat(timespec="seconds"),
        "problem": action_item.problem,
        "action": action_item.action,
        "place": action_item.location or None,
        "number": document and document.number,
        "cause": action_item.cause,
        "advice": action_item.advice,
    }


def _build_document_row(summary: Summary) -> dict[str, Any]:
    turnover = summary.turnover
    return {
        "id": summary.id,
        "tenant": summary.tenant,
        "environment": summary.environment,
        "kind": summary.kind,
        "issued": summary.position[:19],
        "state": summary.processing_state.state,
        "total": turnover and str(sum(part.total + part.counted_earlier for part in turnover.parts)),
        "currency": turnover and turnover.currency,
        "place": summary.processing_state.location or None,
        "number": summary.number,
        "buyer": summary.view.get("buyer_name"),
        "error": summary.progress.error_message,
    }


def _truncate_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: f"{value[:MAX_CELL_LENGTH]}…"
        if name in ("buyer", "error", "cause") and len(value or "") > MAX_CELL_LENGTH
        else value
        for name, value in row.items()
        if name != "advice"
    }


def _format_value(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat(" ", "milliseconds")[:23]
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
