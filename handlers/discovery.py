"""Discovery: claim the open intake rows that are due, and start or resume their documents."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from enum import Enum, auto
from itertools import batched

from msgspec.structs import replace

from domain.errors import ConcurrencyError, ServiceUnavailableError
from domain.log_context import bind_document_id
from handlers.background_tasks import BackgroundTasks
from handlers.conflicts import retry_on_conflict
from handlers.context import MAX_CONCURRENT_CALLS, WorkflowContext
from handlers.deferred_rows import release_deferred_rows
from handlers.outputs import publish_latest_event, store_projection
from handlers.ports import IntakeRow, RowStatus
from handlers.stored_document import StoredDocument, read_stored_document
from handlers.unit_of_work import UnitOfWork
from handlers.workflow import run_due_steps

log = logging.getLogger(__name__)

BATCH_ROWS = 50
MAX_TENANT_DOCUMENTS = 200
MAX_CONCURRENT_DOCUMENTS = 2 * MAX_CONCURRENT_CALLS
"""Calls that hang therefore cannot fill it."""
MAX_CONCURRENT_TENANTS = 8


class _Claim(Enum):
    WON = auto()
    LOST = auto()
    FAILED = auto()


class Discovery:
    """For an `Unprocessed` row, publishes a notification that any worker can handle.

    An `InProgress` row becomes due if that notification was lost or its worker died. Discovery then runs
    the steps itself, so correctness never depends on a notification.
    """

    def __init__(
        self, context: WorkflowContext, has_capacity: Callable[[str], bool] = lambda tenant: True
    ) -> None:
        """Use `has_capacity(tenant)` to check that workers can process more rows before leases expire."""
        self._context = context
        self._has_capacity = has_capacity
        self._task_counts: Counter[str] = Counter()
        self.background = BackgroundTasks()

    async def sweep(self) -> int:
        """Claim rows round-robin by tenant until none is due or the budget ends. Return the row count."""
        context, claimed_count = self._context, 0
        deadline = context.clock() + timedelta(seconds=context.policy.discovery_budget_seconds)
        tenant_errors: dict[str, ServiceUnavailableError] = {}
        try:
            await release_deferred_rows(context)
        except ServiceUnavailableError as error:
            log.warning("The deferred rows could not be checked: %s", error)
        while context.clock() < deadline:
            busy_tenants = self._list_busy_tenants()
            batches = await self._claim_batches(busy_tenants, tenant_errors)
            claimed_count += sum(outcomes[_Claim.WON] for outcomes in batches)
            # After a full batch more rows may be due, also if another worker has won some of it.
            if all(outcomes[_Claim.WON] + outcomes[_Claim.LOST] < BATCH_ROWS for outcomes in batches):
                if not busy_tenants:
                    break
                if busy_tenants == self._list_busy_tenants():
                    await self.background.wait_for_any_task(context.policy.discovery_period_seconds)
        if tenant_errors:
            raise next(iter(tenant_errors.values()))
        context.metrics.count_sweep()
        return claimed_count

    def _list_busy_tenants(self) -> set[str]:
        return {tenant for tenant, count in self._task_counts.items() if count >= MAX_TENANT_DOCUMENTS}

    async def _claim_batches(
        self, busy_tenants: set[str], tenant_errors: dict[str, ServiceUnavailableError]
    ) -> list[Counter[_Claim]]:
        """Claim one batch per tenant that is not busy. Record a failed read in `tenant_errors`."""

        async def list_due_rows(tenant: str) -> list[IntakeRow]:
            try:
                if tenant not in tenant_errors and self._has_capacity(tenant):
                    return await intake.list_due(tenant, self._context.clock(), BATCH_ROWS)
            except ServiceUnavailableError as error:
                tenant_errors[tenant] = error
            return []

        intake, batches = self._context.store.intake, []
        tenants = [tenant for tenant in await intake.list_tenants() if tenant not in busy_tenants]
        for tenant_batch in batched(tenants, MAX_CONCURRENT_TENANTS, strict=False):
            for rows in await asyncio.gather(*map(list_due_rows, tenant_batch)):
                await self.background.wait_for_capacity(MAX_CONCURRENT_DOCUMENTS)
                batches.append(Counter(await asyncio.gather(*map(self._claim_row, rows))))
        return batches

    async def _claim_row(self, row: IntakeRow) -> _Claim:
        """Extend the lease of `row` before loading it, so that a poison row cannot block other rows."""
        context = self._context
        leased_row = replace(
            row, status=RowStatus.IN_PROGRESS, lease_until=context.clock() + context.policy.lease
        )
        try:
            with bind_document_id(row.id):
                leased_row = await context.store.intake.replace_row(row, leased_row)
        except ConcurrencyError:
            return _Claim.LOST
        except ServiceUnavailableError as error:
            log.error("Document %s could not be claimed: %s", row.id, error)
            return _Claim.FAILED
        coroutine = (
            self._publish_document(leased_row)
            if row.status is RowStatus.UNPROCESSED
            else self._recover_document(leased_row)
        )
        self._task_counts[row.tenant] += 1
        self.background.start(row.id, coroutine).add_done_callback(
            lambda _: self._task_counts.subtract([row.tenant])
        )
        return _Claim.WON

    async def _publish_document(self, row: IntakeRow) -> None:
        if row.version == 0 and row.command:
            # A new document has no stream to read.
            uow = UnitOfWork(
                self._context, row.tenant, StoredDocument(self._context.store.kinds, row.id, row, [])
            )
        else:
            uow = await self._load_document(row)
        await run_due_steps(uow, [])

    async def _recover_document(self, row: IntakeRow) -> None:
        uow = await self._load_document(row)
        if uow.stream and not uow.pending_events and not uow.document.current.completed:
            await store_projection(uow)
            try:
                await publish_latest_event(uow)
            except ServiceUnavailableError as error:
                log.warning("Document %s continues after a failed publish: %s", row.id, error)
        await run_due_steps(uow)

    async def _load_document(self, row: IntakeRow) -> UnitOfWork:
        stored = await retry_on_conflict(lambda: read_stored_document(self._context.store, row.id, row))
        return UnitOfWork(self._context, row.tenant, stored)
