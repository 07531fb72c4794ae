"""Parses an operator's flags into document filters, and resolves document identifiers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import get_args

from msgspec.structs import replace

from domain.environment import Environment
from domain.errors import CommandError
from fiscalflow.cli.common.tenant_lookup import select_tenants
from fiscalflow.cli.common.validation import validate_line
from handlers.ports import Store
from projections.document_kind import list_sale_kinds
from projections.processing_state import STATES
from projections.search_terms import MAX_QUERY_LENGTH, parse_query
from projections.summary import Summary
from services.document_reader import DECODE_ERRORS
from services.queries.report import CorruptDocumentError
from services.queries.search import DocumentFilter, get_page, load_summary


@dataclass(frozen=True)
class FilterOptions:
    """The unvalidated flags that select documents."""

    tenant: str | None = None
    environment: str | None = None
    kind: str | None = None
    location: str | None = None
    date_from: datetime | None = None
    date_to: datetime | None = None
    states: list[str] | None = None
    number: str | None = None
    search: str | None = None


async def parse_filters(
    store: Store, options: FilterOptions, *, sales_only: bool = False
) -> list[DocumentFilter]:
    """Return one filter for each tenant and environment that `options` selects."""
    tenants = await select_tenants(store.records, options.tenant)
    environments: Sequence[Environment] = get_args(Environment)
    if options.environment is not None:
        environments = [_parse_choice("--environment", options.environment, environments)]
    kinds = list_sale_kinds(store.kinds) if sales_only else list(store.kinds)
    kind = None if options.kind is None else _parse_choice("--kind", options.kind, kinds)
    states = tuple(_parse_choice("--state", state, STATES) for state in options.states or ())
    first_day, last_day = (day.date() if day else None for day in (options.date_from, options.date_to))
    if first_day and last_day and first_day > last_day:
        raise CommandError(f"--from {first_day} is after --to {last_day}.")
    location = options.location and validate_line("--shop or --unit", options.location)
    number = options.number and validate_line("--number", options.number)
    if len(options.search or "") > MAX_QUERY_LENGTH:
        raise CommandError(f"--search must have at most {MAX_QUERY_LENGTH} characters.")
    terms = parse_query(options.search)
    return [
        DocumentFilter(
            tenant.id, environment, kind, states, location, number, first_day, last_day, search_terms=terms
        )
        for tenant in tenants
        for environment in environments
    ]


async def resolve_document(store: Store, filters: Sequence[DocumentFilter], identifier: str) -> Summary:
    """Return the document whose ID is `identifier`, or else the only one with that number."""
    identifier = validate_line("The ID", identifier).strip()
    for tenant in dict.fromkeys(document_filter.tenant for document_filter in filters):
        try:
            summary = await load_summary(store, tenant, identifier.lower())
        except DECODE_ERRORS:
            raise CorruptDocumentError(identifier) from None
        if summary and any(
            (summary.tenant, summary.environment) == (document_filter.tenant, document_filter.environment)
            for document_filter in filters
        ):
            return summary
    matches = [
        match
        for document_filter in filters
        for match in await get_page(store, replace(document_filter, number=identifier))
    ]
    # A webhook delivery has the number of the document that it is about.
    matches = [match for match in matches if match.turnover] or matches
    if not matches:
        raise CommandError(f"No document has the ID or the number {identifier!r}.")
    if len(matches) > 1:
        candidates = ", ".join(f"{match.id} ({match.tenant}, {match.environment})" for match in matches[:10])
        raise CommandError(f"Several documents have the number {identifier!r}. Give one's ID: {candidates}")
    return matches[0]


def _parse_choice[T: str](flag: str, value: str, choices: Sequence[T]) -> T:
    for choice in choices:
        if choice.lower() == value.strip().lower().replace("-", "_"):
            return choice
    raise CommandError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")
