"""Counts, activity and outages of one tenant's environment. Only projected documents are counted."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from domain.environment import Environment
from handlers.ports import Store
from projections.document_kind import list_sale_kinds
from projections.processing_state import STATES, DocumentState, format_sort_key
from projections.summary import KeyRange, Scope, Summary

OUTAGE_SAMPLE_SIZE = 10
"""While a breaker is open, few documents are sent, so the oldest may not have the latest error."""


class ActivityBucket(Struct, frozen=True):
    """Counts of the sales that arrived in one hour or day. The last four fields sum to `received`."""

    start: datetime
    received: int
    accepted: int
    recovered: int
    """Accepted, but not on the first attempt."""
    pending: int
    failed: int
    """Retrying, failed, in doubt or rejected."""


class Outage(Struct, frozen=True):
    """An account whose documents are waiting because its authority is down or rejects its credentials."""

    account: str
    kind: str
    waiting: int
    oldest: Summary
    """Its view's `error_message` is the cause, and its processing state's location is the unit or shop."""
    refusal: Summary | None
    """A document whose last attempt failed because the authority refused the account."""


def list_scopes(store: Store, tenant: str, environment: Environment, kind: str | None = None) -> list[Scope]:
    return [Scope(tenant, environment, name) for name in store.kinds if kind in (None, name)]


async def count_by_state(
    store: Store, tenant: str, environment: Environment
) -> dict[str, dict[DocumentState, int]]:
    """Return document counts by kind, then by state. Every kind and state is present, even if 0."""
    counts_by_kind = {}
    for scope in list_scopes(store, tenant, environment):
        by_state: Counter[str] = Counter()
        for counter_key, document_count in (await store.projections.count_by_state(scope)).items():
            by_state[counter_key.partition(" ")[0]] += document_count
        counts_by_kind[scope.kind] = {state: by_state[state] for state in STATES}
    return counts_by_kind


async def get_activity(
    store: Store,
    tenant: str,
    environment: Environment,
    now: datetime,
    interval: Literal["hour", "day"] = "hour",
    bucket_count: int = 24,
    zone: tzinfo = UTC,
) -> list[ActivityBucket]:
    """Return `bucket_count` buckets, oldest first, ending with the hour or day of `now`.

    The UTC offset of `zone` must be a whole number of hours.
    """
    last_start, step = now.astimezone(zone).replace(minute=0, second=0, microsecond=0), timedelta(hours=1)
    if interval == "day":
        last_start, step = last_start.replace(hour=0), timedelta(days=1)
    boundaries = [last_start + step * offset for offset in range(1 - bucket_count, 2)]
    hours = [format_sort_key(boundary)[:13] for boundary in boundaries]
    arrivals_by_kind = [
        await store.projections.count_arrivals(Scope(tenant, environment, kind), hours)
        for kind in list_sale_kinds(store.kinds)
    ]
    buckets = []
    for (start, _), *kind_counts in zip(pairwise(boundaries), *arrivals_by_kind, strict=True):
        category_counts = sum(kind_counts, Counter[str]())
        values = (category_counts[name] for name in ("accepted", "recovered", "pending", "failed"))
        buckets.append(ActivityBucket(start, category_counts.total(), *values))
    return buckets


async def find_oldest_open(store: Store, tenant: str, environment: Environment) -> Summary | None:
    """Return the oldest pending or retrying sale, or None."""
    key_range = KeyRange("open_since", 1)
    summary_pages = [
        await store.projections.query_range(Scope(tenant, environment, kind), key_range)
        for kind in list_sale_kinds(store.kinds)
    ]
    return min(
        (summary for summaries in summary_pages for summary in summaries), key=_get_received_at, default=None
    )


async def list_outages(store: Store, tenant: str, environment: Environment) -> list[Outage]:
    """Return the outages, longest first. They are read from projections, as breakers are per process.

    A failed poll changes no projection, so an OFD outage is not listed. See `list_refused_polls`.
    """

    async def load_outage(scope: Scope, account: str, waiting_count: int) -> list[Outage]:
        key_range = KeyRange.from_prefix("outage", f"{account} ", OUTAGE_SAMPLE_SIZE)
        summaries = await store.projections.query_range(scope, key_range)
        refusal = next(
            (summary for summary in summaries if summary.processing_state.is_account_refused), None
        )
        return [Outage(account, scope.kind, waiting_count, oldest, refusal) for oldest in summaries[:1]]

    all_outages: list[Outage] = []
    for scope in list_scopes(store, tenant, environment):
        counters = (await store.projections.count_by_state(scope)).items()
        waiting_by_account = {
            counter_key.partition(" ")[2]: document_count
            for counter_key, document_count in counters
            if " " in counter_key
        }
        for outage in await asyncio.gather(
            *(load_outage(scope, *item) for item in waiting_by_account.items())
        ):
            all_outages += outage
    return sorted(all_outages, key=lambda outage: _get_received_at(outage.oldest))


def _get_received_at(summary: Summary) -> datetime:
    return summary.processing_state.received_at
