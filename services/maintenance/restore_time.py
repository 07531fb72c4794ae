"""Finds the end of a lost interval when a sender's clock is fast, or the clock of `restored` is slow."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from itertools import product
from typing import get_args

from domain.environment import Environment
from domain.workflow.document import Status
from domain.zatca.fields import RIYADH
from handlers.ports import Store
from projections.summary import Listing, Summary
from services.accounts import AtolAccount
from services.container import Services
from services.lost_interval import CLOCK_TOLERANCE, IssueTimeLimits, format_lead_key

SAMPLE_SIZE = 500
SAMPLE_PERIOD = timedelta(days=7)
"""Counted back from a tenant's last arrival, so that a clock that was corrected long ago does not count."""
MIN_LEAD = timedelta(seconds=5)
"""A restore takes longer, so a smaller lead cannot date a lost invoice after it."""
MAX_LEAD = timedelta(days=1)
"""An invoice that is dated after the current day is rejected."""


async def measure_interval(
    services: Services, tenants: Collection[str], checkpoint_time: datetime | None, *, has_unit: bool
) -> tuple[datetime, IssueTimeLimits]:
    """Return the latest arrival time that the store can hold, and the issue times that may be lost.

    `has_unit` is whether the store has a production unit.
    """
    context = services.documents.context
    leads, stored_times, uses_zatca = dict[str, timedelta](), list[datetime](), has_unit
    for tenant, environment in product(tenants, get_args(Environment)):
        invoices = await _list_latest(context.store, tenant, environment, "invoice")
        receipts = await _list_latest(context.store, tenant, environment, "receipt")
        stored_times += map(_get_arrival_time, (*invoices, *receipts))
        uses_zatca |= bool(invoices) and environment == "PRODUCTION"
        if (lead := _measure_lead(invoices)) >= MIN_LEAD:
            leads[format_lead_key(tenant, environment)] = lead

    authority_time = await _fetch_authority_time(services, tenants, uses_zatca=uses_zatca)
    now = context.clock()
    last_arrival = max([now, *stored_times])
    if authority_time and authority_time > now - CLOCK_TOLERANCE:
        # A stored time after this one came from a fast clock, and would park new invoices until then.
        actual_time = max(now, authority_time)
    else:
        actual_time = max(last_arrival, checkpoint_time or now)
    return min(last_arrival, actual_time), IssueTimeLimits(actual_time, actual_time - now, leads)


async def _fetch_authority_time(
    services: Services, tenants: Collection[str], *, uses_zatca: bool
) -> datetime | None:
    """Ask the simulator, or else an authority that the store uses in production."""
    clocks = services.authority_clocks
    if services.simulator:
        return await clocks["zatca"]("SANDBOX")
    if uses_zatca and (zatca_time := await clocks["zatca"]("PRODUCTION")):
        return zatca_time
    for tenant in tenants:
        if await services.accounts.get_account(AtolAccount, tenant, "PRODUCTION"):
            return await clocks["atol"]("PRODUCTION")
    return None


async def _list_latest(store: Store, tenant: str, environment: Environment, kind: str) -> list[Summary]:
    return await store.projections.list_page(Listing(tenant, environment, kind, SAMPLE_SIZE))


def _measure_lead(invoices: list[Summary]) -> timedelta:
    """Return the most by which a recent invoice was dated after its arrival."""
    times = [
        (_get_arrival_time(invoice), datetime.fromisoformat(invoice.position[:19]).replace(tzinfo=RIYADH))
        for invoice in invoices
        if invoice.status != Status.REJECTED
    ]
    last_arrival = max((arrived_at for arrived_at, _ in times), default=datetime.min.replace(tzinfo=UTC))
    leads = (
        issued_at - arrived_at
        for arrived_at, issued_at in times
        if last_arrival - arrived_at <= SAMPLE_PERIOD
    )
    return max((lead for lead in leads if lead < MAX_LEAD), default=timedelta())


def _get_arrival_time(summary: Summary) -> datetime:
    return datetime.fromtimestamp(float(summary.position.split()[1]), UTC)
