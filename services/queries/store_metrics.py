"""Prometheus gauges that are read from the store, and so are consistent across restarts and instances.

The gauges with a `tenant` label are read from the store, so their cost grows with tenants and shops.
"""

import asyncio
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import override

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from projections.processing_state import OPEN_STATES, STUCK_STATES
from services.container import Services
from services.queries.health import TenantHealth, get_health
from services.queries.shop_states import SHOP_CONDITIONS

_GAUGES = {
    "documents": ("Documents that are open or need an operator", "kind", "state"),
    "documents_near_deadline": ("Open documents overdue or due within four hours, capped at 100",),
    "oldest_open_age_seconds": ("Age of the oldest pending or retrying sale",),
    "outage_documents": ("Documents blocked by an authority outage or a rejected account", "kind"),
    "outage_age_seconds": ("Age of the oldest document blocked by an outage", "kind"),
    "certificate_days_left": ("Days until the earliest unit certificate expires",),
    "shops": (
        "Shops by condition: healthy, degraded, unhealthy, unknown once a heartbeat is"
        " late, silent after ten minutes, or replaced by a new installation",
        "condition",
    ),
    "shop_backlog_receipts": ("Receipts queued for upload in the shops",),
    "shop_dead_letters": ("Receipts in the shops' dead-letter queues",),
    "shop_missing_receipts": ("Receipts that shops have uploaded and the cloud has not stored",),
}

GaugeSample = tuple[str, float, *tuple[str, ...]]


class StoreMetricsCollector(Collector):
    def __init__(self) -> None:
        self._samples: list[tuple[list[str], GaugeSample]] = []
        self.on_refresh: Callable[[], None] = lambda: None

    async def refresh(self, services: Services) -> None:
        context, accounts = services.documents.context, services.accounts
        samples = []
        for tenant, environment in sorted(
            {(key.tenant, key.environment) for key in await accounts.keys.list_keys()}
        ):
            now = context.clock()
            tenant_health = await get_health(context.store, accounts, tenant, environment, now)
            samples += [([tenant, environment], sample) for sample in _iter_samples(tenant_health, now)]
            await asyncio.sleep(0)
        self._samples = samples
        self.on_refresh()

    @override
    def collect(self) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(
                f"fiscalflow_{name}", help_text, labels=["tenant", "environment", *labels]
            )
            for name, (help_text, *labels) in _GAUGES.items()
        }
        for scope_labels, (name, value, *labels) in self._samples:
            families[name].add_metric([*scope_labels, *labels], value)
        yield from families.values()


def _iter_samples(tenant_health: TenantHealth, now: datetime) -> Iterator[GaugeSample]:
    for kind, counts in tenant_health.counts.items():
        for state in OPEN_STATES + STUCK_STATES:
            yield "documents", counts[state], kind, state
        outages = [outage for outage in tenant_health.outages if outage.kind == kind]
        since = min((outage.oldest.processing_state.received_at for outage in outages), default=now)
        yield "outage_documents", sum(outage.waiting for outage in outages), kind
        yield "outage_age_seconds", (now - since).total_seconds(), kind
    yield "documents_near_deadline", tenant_health.near_deadline
    since = tenant_health.oldest_open.processing_state.received_at if tenant_health.oldest_open else now
    yield "oldest_open_age_seconds", (now - since).total_seconds()
    if tenant_health.certificates:
        yield (
            "certificate_days_left",
            (tenant_health.certificates[0].expires_at - now).total_seconds() / 86400,
        )
    if tenant_health.shops:
        for condition in SHOP_CONDITIONS:
            yield "shops", tenant_health.conditions[condition], condition
        yield "shops", sum(len(state.replaced_installations) for state in tenant_health.shops), "replaced"
        yield (
            "shop_backlog_receipts",
            sum(shop_state.shop.heartbeat.backlog for shop_state in tenant_health.shops),
        )
        yield (
            "shop_dead_letters",
            sum(shop_state.shop.heartbeat.dead_letters for shop_state in tenant_health.shops),
        )
        yield "shop_missing_receipts", sum(shop_state.missing_count for shop_state in tenant_health.shops)
