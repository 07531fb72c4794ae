"""`fiscalflow retry`, `dismiss`, `decide` and `intake reset`, by identifier or by filter."""

__lazy_modules__ = [
    "fiscalflow.cli.common.action_results",
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.progress",
    "fiscalflow.cli.common.store_factory",
    "handlers.ports",
    "msgspec.structs",
    "services.actions",
    "services.documents",
    "services.projection_repair",
    "services.queries.search",
]

import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from domain.errors import CommandError
from fiscalflow.cli.common.action_results import format_document_count, print_results
from fiscalflow.cli.common.filters import FilterOptions, parse_filters, resolve_document
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import (
    ActorOption,
    DataOption,
    DateFromOption,
    DateToOption,
    EnvironmentFilterOption,
    IdsArgument,
    JsonOption,
    KindOption,
    LocationOption,
    StatesOption,
    TenantOption,
)
from fiscalflow.cli.common.progress import show_progress
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.cli.common.terminal import print_line, print_stderr
from fiscalflow.cli.common.validation import resolve_actor, validate_line
from handlers.ports import Store
from services.actions import (
    Action,
    ActionResult,
    ActionVerb,
    apply_action,
    apply_bulk_action,
    is_applicable,
    narrow_filter,
    select_documents,
)
from services.documents import DocumentService
from services.projection_repair import refresh_open_projections
from services.queries.search import DocumentFilter, count_matches

_PAST_PARTICIPLES: dict[ActionVerb, str] = {
    "retry": "retried",
    "reset": "reset",
    "booked": "recorded as booked",
    "not_booked": "recorded as not booked, and sent again",
    "dismiss": "dismissed",
}

AllOption = Annotated[
    bool,
    typer.Option(
        "--all",
        help="Select every document that this applies to. As with a filter, the command shows"
        " the count and asks, and skips a document that has changed since.",
    ),
]
ReasonOption = Annotated[
    str, typer.Option(metavar="TEXT", help="The reason, stored in the document's history.")
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before acting on a filter.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Count the documents without changing them.")]

app = AsyncTyper(log_level=logging.ERROR)
intake_app = AsyncTyper("intake", help="Manage intake rows.", log_level=logging.ERROR)
app.add_typer(intake_app)


@dataclass(frozen=True)
class ActionOptions:
    """The actor, reason, confirmation and output options of an action."""

    by: str | None
    reason: str
    select_all: bool
    skip_confirmation: bool
    dry_run: bool
    as_json: bool


def _add_action_command(group: AsyncTyper, verb: ActionVerb, help: str) -> None:
    @group.async_command(verb, help)
    async def run_action_command(
        identifiers: IdsArgument = None,
        data: DataOption = None,
        tenant: TenantOption = None,
        environment: EnvironmentFilterOption = None,
        kind: KindOption = None,
        states: StatesOption = None,
        location: LocationOption = None,
        date_from: DateFromOption = None,
        date_to: DateToOption = None,
        select_all: AllOption = False,
        by: ActorOption = None,
        reason: ReasonOption = "",
        yes: YesOption = False,
        dry_run: DryRunOption = False,
        as_json: JsonOption = False,
    ) -> None:
        filter_options = FilterOptions(tenant, environment, kind, location, date_from, date_to, states)
        options = ActionOptions(by, reason, select_all, yes, dry_run, as_json)
        await run_action(data, verb, identifiers, filter_options, options)


_add_action_command(
    app,
    "retry",
    "Send failed documents again now, or revise rejected ones.\n\nA failed document's"
    " stored bytes are resent, and a rejected one is revised from its stored request. A"
    " filter without --state selects retrying and failed documents. It skips a shop's"
    " sale that the cloud register refused or gave up on, which the cashier has probably"
    " sold again: give its ID. The server does the sending, at its next discovery.",
)
_add_action_command(
    app,
    "dismiss",
    "Remove rejected documents from the attention list.\n\nUse it when another document"
    " replaces them: they can never be retried. It needs --reason. By ID, it also"
    " dismisses an overdue receipt whose shop has lost its disk, if the OFD does not"
    " have it.",
)
_add_action_command(
    intake_app,
    "reset",
    "Queue documents for reprocessing. None is fiscalised twice.\n\nIt changes no state"
    " and no due time, and does not disturb a send in progress. A filter without --state"
    " selects pending and retrying documents.",
)


@app.async_command("decide")
async def decide_booking(
    booked: Annotated[
        bool,
        typer.Option(
            "--booked/--not-booked",
            help="--booked accepts the document and sends nothing. --not-booked sends it again, so"
            " it is booked twice if the authority had it after all.",
        ),
    ],
    reason: ReasonOption,
    identifiers: IdsArgument = None,
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    kind: KindOption = None,
    location: LocationOption = None,
    date_from: DateFromOption = None,
    date_to: DateToOption = None,
    select_all: AllOption = False,
    by: ActorOption = None,
    yes: YesOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Record whether the authority booked documents that are in doubt.

    Ask the authority first. By ID, --booked also settles an overdue receipt whose shop has lost its disk, if
    the OFD has it. If a document is in doubt a second time, the same --by and --reason are refused.
    """
    filter_options = FilterOptions(tenant, environment, kind, location, date_from, date_to)
    options = ActionOptions(by, reason, select_all, yes, dry_run, as_json)
    await run_action(data, "booked" if booked else "not_booked", identifiers, filter_options, options)


async def run_action(
    data: Path | None,
    verb: ActionVerb,
    identifiers: list[str] | None,
    filter_options: FilterOptions,
    options: ActionOptions,
) -> None:
    action = Action(verb, resolve_actor(options.by), validate_line("--reason", options.reason).strip())
    if not action.reason and verb in ("booked", "not_booked", "dismiss"):
        raise CommandError("--reason is required. It is stored in the document's history.")
    if not (identifiers or options.select_all) and filter_options == FilterOptions():
        raise CommandError("Name the documents, or give a filter such as --shop, or --all.")
    async with open_services(data) as services:
        documents = services.documents
        filters = await parse_filters(documents.context.store, filter_options)
        if identifiers:
            match_count, results = await _apply_by_identifier(
                documents, filters, action, identifiers, dry_run=options.dry_run
            )
        else:
            match_count, results = await _apply_by_filter(documents, filters, action, options)
    if options.dry_run and not options.as_json:
        print_line(f"{format_document_count(match_count)} would be {_PAST_PARTICIPLES[verb]}.")
    else:
        print_results(match_count, results, _PAST_PARTICIPLES[verb], as_json=options.as_json)


async def _apply_by_identifier(
    documents: DocumentService,
    filters: list[DocumentFilter],
    action: Action,
    identifiers: list[str],
    *,
    dry_run: bool,
) -> tuple[int, list[ActionResult]]:
    # Resolve every identifier first, so that an invalid one changes no document.
    summaries = {
        summary.id: summary
        for summary in [
            await resolve_document(documents.context.store, filters, identifier) for identifier in identifiers
        ]
    }
    for summary in summaries.values():
        if not any(
            document_filter.matches(summary, documents.context.store.kinds) for document_filter in filters
        ):
            raise CommandError(f"{summary.id} is outside the filter that was given with it.")
    if dry_run:
        return sum(
            is_applicable(documents.context.store.kinds, action.verb, summary, documents.context.clock())
            for summary in summaries.values()
        ), []
    return len(summaries), [
        await apply_action(documents, summary.tenant, summary.environment, summary.id, action)
        for summary in summaries.values()
    ]


async def _apply_by_filter(
    documents: DocumentService, filters: list[DocumentFilter], action: Action, options: ActionOptions
) -> tuple[int, list[ActionResult]]:
    store = documents.context.store
    try:
        filters = [narrow_filter(document_filter, action.verb) for document_filter in filters]
    except ValueError as error:
        raise CommandError(str(error)) from None
    if action.verb == "reset":
        # A stuck document may have an intake row but no projection, so listings would miss it.
        for tenant in dict.fromkeys(document_filter.tenant for document_filter in filters):
            await refresh_open_projections(store, tenant)
    if options.dry_run:
        match_count = await _count_all_matches(store, filters)
        await _print_resold_count(store, filters, match_count)
        return match_count, []

    selected = {
        document_filter: await select_documents(store, document_filter, action.verb)
        for document_filter in filters
    }
    match_count = sum(map(len, selected.values()))
    await _print_resold_count(store, filters, match_count)
    if not match_count:
        return 0, []
    _confirm_action(action.verb, match_count, skip_prompt=options.skip_confirmation)
    results = []
    with show_progress(match_count) as progress:
        for document_filter, versions in selected.items():
            async for result in apply_bulk_action(documents, document_filter, action, versions):
                results.append(result)
                progress("Documents", 1)
    return match_count, results


async def _count_all_matches(store: Store, filters: list[DocumentFilter]) -> int:
    return sum([await count_matches(store, document_filter) for document_filter in filters])


async def _print_resold_count(store: Store, filters: list[DocumentFilter], match_count: int) -> None:
    """Print the number of documents that `filters` exclude only because of `excludes_resold`."""
    filters_with_resold = [
        replace(document_filter, excludes_resold=False)
        for document_filter in filters
        if document_filter.excludes_resold
    ]
    resold_count = await _count_all_matches(store, filters_with_resold) - match_count
    if resold_count > 0:
        print_stderr(
            f"Left out: {format_document_count(resold_count)} that a shop may have sold again. "
            "Ask the shop, and name each."
        )


def _confirm_action(verb: ActionVerb, match_count: int, *, skip_prompt: bool) -> None:
    subject, past_participle = format_document_count(match_count), _PAST_PARTICIPLES[verb]
    if skip_prompt:
        print_stderr(f"{subject} will be {past_participle}.")
    elif sys.stdin.isatty():
        typer.confirm(f"{subject} will be {past_participle}. Continue?", abort=True, err=True)
    else:
        raise CommandError(f"{subject} would be {past_participle}. Add --yes to continue.")
