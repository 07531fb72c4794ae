"""Makes due the intake rows that were scheduled by a clock that was ahead, and has since been corrected."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import batched

from msgspec.structs import replace

from domain.errors import ConcurrencyError
from domain.workflow.decisions import MAX_CLOCK_SKEW
from handlers.context import WorkflowContext
from handlers.ports import IntakeRow

MAX_CONCURRENT_WRITES = 50


async def release_deferred_rows(context: WorkflowContext) -> None:
    """Clear each lease beyond the longest backoff, at the first sweep and after the clock has stepped back.

    That is harmless for a row that is rightly deferred: the workflow derives its due time again.
    """
    now, latest_sweep_at, intake = context.clock(), context.latest_sweep_at, context.store.intake
    if latest_sweep_at and now > latest_sweep_at - MAX_CLOCK_SKEW:
        context.latest_sweep_at = max(now, latest_sweep_at)
        return

    async def clear_lease(row: IntakeRow) -> None:
        with suppress(ConcurrencyError):  # A worker has just scheduled it again.
            await intake.replace_row(row, replace(row, lease_until=None))

    max_delay = max(timedelta(seconds=context.policy.backoff_max_seconds), context.policy.lease)
    for tenant in await intake.list_tenants():
        rows = await intake.list_deferred(tenant, now + max_delay + MAX_CLOCK_SKEW)
        for batch in batched(rows, MAX_CONCURRENT_WRITES, strict=False):
            await asyncio.gather(*map(clear_lease, batch))
    context.latest_sweep_at = now
