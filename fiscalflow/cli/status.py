"""`fiscalflow status`, the text equivalent of the console's overview page."""

__lazy_modules__ = [
    "fiscalflow.cli.common.filters",
    "fiscalflow.cli.common.store_factory",
    "msgspec",
    "services.queries.health",
    "services.queries.overview",
    "services.queries.search",
]

import logging
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from fiscalflow.cli.common.filters import FilterOptions, parse_filters
from fiscalflow.cli.common.groups import AsyncTyper
from fiscalflow.cli.common.options import DataOption, EnvironmentFilterOption, JsonOption, TenantOption
from fiscalflow.cli.common.store_factory import open_services
from fiscalflow.cli.common.terminal import print_json, print_line
from services.queries.health import TenantHealth, get_health
from services.queries.overview import Outage
from services.queries.search import DocumentFilter

app = AsyncTyper(log_level=logging.ERROR)


@dataclass
class TenantStatus:
    tenant: str
    environment: str
    documents: dict[str, int]
    """Document count by state."""
    shops: dict[str, int]
    """Shop count by condition."""
    oldest_open_since: datetime | None
    outages: list[str]
    refused_accounts: list[str]
    """The `outages` that need an operator, and the accounts whose polls are refused."""
    delays: list[str]
    expiring: list[str]
    needs_attention: int
    has_warnings: bool


@app.async_command("status")
async def show_status(
    data: DataOption = None,
    tenant: TenantOption = None,
    environment: EnvironmentFilterOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the current status: documents by state, outages, shops and certificates.

    It also lists each refused account and each delay, and needs the master key.
    """
    statuses = []
    async with open_services(data) as services:
        store, now = services.documents.context.store, services.documents.context.clock()
        for scope in await parse_filters(store, FilterOptions(tenant, environment)):
            health = await get_health(store, services.accounts, scope.tenant, scope.environment, now)
            status = _build_status(scope, health)
            if status.documents or status.shops or status.expiring:
                statuses.append(status)
    if as_json:
        print_json(msgspec.to_builtins(statuses))
    else:
        lines = [line for status in statuses for line in _format_status(status)]
        for line in lines or ["There are no documents yet."]:
            print_line(line)


def _build_status(scope: DocumentFilter, tenant_health: TenantHealth) -> TenantStatus:
    counts_by_state: Counter[str] = Counter()
    for state_counts in tenant_health.counts.values():
        counts_by_state.update(state_counts)
    outages = [_format_outage(outage) for outage in tenant_health.outages]
    refused_accounts = [_format_outage(outage) for outage in tenant_health.outages if outage.refusal]
    refused_accounts += [
        f"{poll.summary.kind}s wait for the {poll.service_name}: {poll.message}"
        for poll in tenant_health.refused_polls
    ]
    delays = [
        f"{summary.kind} {summary.number} has been pending since "
        f"{_format_utc(summary.processing_state.received_at)}"
        for summary in tenant_health.delayed_sales
    ]
    expiring = [
        f"{item.unit}, on {item.expires_at:%Y-%m-%d}"
        for item in tenant_health.certificates
        if item.near_expiry
    ]
    return TenantStatus(
        tenant=scope.tenant,
        environment=scope.environment,
        documents=dict(+counts_by_state),
        shops={str(name): shop_count for name, shop_count in tenant_health.conditions.items()},
        oldest_open_since=tenant_health.oldest_open.processing_state.received_at
        if tenant_health.oldest_open
        else None,
        outages=outages,
        refused_accounts=refused_accounts,
        delays=delays,
        expiring=expiring,
        needs_attention=tenant_health.action_item_count,
        has_warnings=tenant_health.has_warnings,
    )


def _format_outage(outage: Outage) -> str:
    oldest_state = outage.oldest.processing_state
    return (
        f"{outage.waiting:,} {outage.kind}(s) wait, the oldest from {_format_utc(oldest_state.received_at)}"
        f" at {oldest_state.location or 'no shop or unit'}: "
        f"{(outage.refusal or outage.oldest).progress.error_message}"
    )


def _format_status(status: TenantStatus) -> list[str]:
    lines = [f"{status.tenant}, {status.environment}"]
    for label, counts in (("Documents", status.documents), ("Shops", status.shops)):
        if counts:
            lines.append(f"  {label}: {', '.join(f'{n:,} {name}' for name, n in counts.items())}")
    if status.oldest_open_since:
        lines.append(f"  The oldest open sale arrived at {_format_utc(status.oldest_open_since)}.")
    lines += [f"  Account refused: {outage}" for outage in status.refused_accounts]
    lines += [
        f"  Outage: {outage} They resume automatically when it ends."
        for outage in status.outages
        if outage not in status.refused_accounts
    ]
    lines += [f"  Delayed: {delay}." for delay in status.delays]
    lines += [f"  A certificate expires: {unit}. Run `fiscalflow unit renew`." for unit in status.expiring]
    if status.needs_attention:
        return [*lines, f"  Needs attention: {status.needs_attention:,}. See `fiscalflow list --attention`."]
    return [*lines, "  Operating with warnings." if status.has_warnings else "  No action is needed."]


def _format_utc(timestamp: datetime) -> str:
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
