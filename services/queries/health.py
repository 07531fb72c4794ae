"""Summarises the health of one tenant's environment, for the console's overview and the metrics."""

import asyncio
from collections import Counter
from datetime import datetime, timedelta

from msgspec import Struct

from domain.environment import Environment
from handlers.context import PollBreakerKey, WorkflowContext
from handlers.ports import Store
from projections.processing_state import STUCK_STATES, DocumentState, format_sort_key
from projections.summary import KeyRange, Summary
from services.accounts import AccountRepository
from services.queries import overview
from services.queries.action_items import DEADLINE_WARNING_PERIOD
from services.queries.delays import list_delayed_sales
from services.queries.overview import Outage
from services.queries.refused_polls import RefusedPoll, list_refused_polls
from services.queries.shop_states import ShopCondition, ShopState, list_shop_states

CERTIFICATE_WARNING_PERIOD = timedelta(days=60)
MAX_NEAR_DEADLINE_COUNT = 100


class CertificateExpiry(Struct, frozen=True):
    unit: str
    expires_at: datetime
    near_expiry: bool


class TenantHealth(Struct, frozen=True):
    counts: dict[str, dict[DocumentState, int]]
    near_deadline: int
    """Open documents overdue or due within `DEADLINE_WARNING_PERIOD`, capped at `MAX_NEAR_DEADLINE_COUNT`."""
    oldest_open: Summary | None
    outages: list[Outage]
    shops: list[ShopState]
    certificates: list[CertificateExpiry]
    """The certificates of the active units, earliest expiry first."""
    delayed_sales: list[Summary]
    refused_polls: list[RefusedPoll]

    @property
    def is_near_deadline_capped(self) -> bool:
        return self.near_deadline == MAX_NEAR_DEADLINE_COUNT

    @property
    def stuck(self) -> dict[DocumentState, int]:
        return {
            state: sum(state_counts[state] for state_counts in self.counts.values()) for state in STUCK_STATES
        }

    @property
    def conditions(self) -> Counter[ShopCondition]:
        return Counter(shop_state.condition for shop_state in self.shops)

    @property
    def dead_letter_shop_count(self) -> int:
        return sum(shop_state.shop.heartbeat.dead_letters > 0 for shop_state in self.shops)

    @property
    def refused_account_count(self) -> int:
        return sum(outage.refusal is not None for outage in self.outages) + len(self.refused_polls)

    @property
    def action_item_count(self) -> int:
        document_count = sum(self.stuck.values()) + self.near_deadline
        return self.refused_account_count + document_count + self.dead_letter_shop_count

    @property
    def has_warnings(self) -> bool:
        return bool(
            self.outages
            or self.delayed_sales
            or len(self.shops) > self.conditions["healthy"]
            or any(certificate.near_expiry for certificate in self.certificates)
        )


async def get_health(
    store: Store, accounts: AccountRepository, tenant: str, environment: Environment, now: datetime
) -> TenantHealth:
    fields = await asyncio.gather(
        overview.count_by_state(store, tenant, environment),
        _count_near_deadline(store, tenant, environment, now),
        overview.find_oldest_open(store, tenant, environment),
        overview.list_outages(store, tenant, environment),
        list_shop_states(store.records, tenant, environment, now),
        _list_certificate_expiries(accounts, tenant, environment, now),
    )
    delayed_sales, refused_polls = await asyncio.gather(
        list_delayed_sales(store, tenant, environment, now), list_refused_polls(store, tenant, environment)
    )
    return TenantHealth(*fields, delayed_sales, refused_polls)


def list_failing_confirmation_services(
    context: WorkflowContext, tenant: str, environment: Environment
) -> list[str]:
    """Return the names of the services whose poll breaker is open."""
    return sorted(
        {
            kind.confirmation_service_name
            for kind_name, kind in context.store.kinds.items()
            for route in context.routes
            if context.is_breaker_open(PollBreakerKey(route, tenant, environment, kind_name))
        }
    )


async def _count_near_deadline(store: Store, tenant: str, environment: Environment, now: datetime) -> int:
    key_range = KeyRange(
        "open_due", MAX_NEAR_DEADLINE_COUNT, high=format_sort_key(now + DEADLINE_WARNING_PERIOD)
    )
    summary_pages = [
        await store.projections.query_range(scope, key_range)
        for scope in overview.list_scopes(store, tenant, environment)
    ]
    return min(sum(map(len, summary_pages)), MAX_NEAR_DEADLINE_COUNT)


async def _list_certificate_expiries(
    accounts: AccountRepository, tenant: str, environment: Environment, now: datetime
) -> list[CertificateExpiry]:
    expiry_by_unit = {unit.name: unit.expires_at for unit in await accounts.list_units(tenant, environment)}
    certificates = (
        CertificateExpiry(name, expires_at, expires_at - now < CERTIFICATE_WARNING_PERIOD)
        for name, expires_at in expiry_by_unit.items()
        if expires_at
    )
    return sorted(certificates, key=lambda certificate: certificate.expires_at)
