"""The dependencies and limits that all workflow steps in one process share."""

from asyncio import Semaphore
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from random import Random
from typing import NamedTuple

from domain.environment import Environment
from domain.timestamp_table import TimestampTable
from domain.workflow.document import Document
from domain.workflow.document_breaker import DocumentBreaker
from domain.workflow.policy import Policy
from handlers.fair_limiter import FairLimiter
from handlers.ports import Clock, Publisher, Route, Store, WebhookDeliveries, WorkflowMetrics
from handlers.write_pacer import WritePacer
from projections.document_kind import DocumentKinds
from projections.summary import Summary, build_summary

MAX_CONCURRENT_CALLS = 1024
MAX_CONCURRENT_SIGNATURES = 24
MAX_CONCURRENT_COMPLETIONS = 32
MAX_LARGE_DOCUMENTS = 32

_create_signing_semaphore = partial(Semaphore, MAX_CONCURRENT_SIGNATURES)


async def _build_summary_inline(kinds: DocumentKinds, document: Document, version: int) -> Summary:
    return build_summary(kinds, document, version)


class PollBreakerKey(NamedTuple):
    """Identifies the breaker for the polls of submissions that have no account."""

    route: str
    tenant: str
    environment: Environment
    kind: str


@dataclass(slots=True, kw_only=True)
class WorkflowContext:
    store: Store
    publisher: Publisher
    routes: Mapping[str, Route]
    webhooks: WebhookDeliveries
    metrics: WorkflowMetrics
    policy: Policy
    clock: Clock
    random: Random
    worker: str
    is_single_host: bool
    """True if all workers run on this host, and so write to SQLite."""
    is_worker_dead: Callable[[str], bool]
    """Takes a worker's ID. True only if that worker is known to have exited, so that its leases are void."""
    call_limiter: FairLimiter = field(default_factory=lambda: FairLimiter(MAX_CONCURRENT_CALLS))
    """Divides concurrent outgoing calls between tenants and their destinations."""
    breakers: dict[str | PollBreakerKey, DocumentBreaker] = field(default_factory=dict)
    outage_times: TimestampTable = field(default_factory=dict[str, float])
    """The state of `breakers` that a host's workers share."""
    signing_semaphores: defaultdict[str, Semaphore] = field(
        default_factory=lambda: defaultdict(_create_signing_semaphore)
    )
    """Limits concurrent signing per chain, so that sends start before a whole burst is signed."""
    completion_semaphores: defaultdict[str, Semaphore] = field(
        default_factory=lambda: defaultdict(partial(Semaphore, MAX_CONCURRENT_COMPLETIONS))
    )
    large_document_limiter: FairLimiter = field(default_factory=lambda: FairLimiter(MAX_LARGE_DOCUMENTS))
    """Bounds the memory of large documents, and keeps a backlog of them from filling the CPU pool's queue."""
    write_pacer: WritePacer = field(default_factory=WritePacer)
    latest_sweep_at: datetime | None = None
    """The highest clock reading of a sweep since deferred rows were last checked. It detects a step back."""
    summary_builder: Callable[[DocumentKinds, Document, int], Awaitable[Summary]] = _build_summary_inline

    def get_completion_limiter(self, tenant: str) -> AbstractAsyncContextManager[object]:
        """Limit concurrent completions, so that new sends interleave. Not on Azure, where calls may hang."""
        return self.completion_semaphores[tenant] if self.is_single_host else nullcontext()

    def get_breaker(self, key: str | PollBreakerKey) -> DocumentBreaker:
        if key not in self.breakers:
            open_duration = timedelta(seconds=self.policy.breaker_open_seconds)
            self.breakers[key] = DocumentBreaker(
                self.policy.breaker_failures, open_duration, self.outage_times, str(key)
            )
        return self.breakers[key]

    def is_breaker_open(self, key: str | PollBreakerKey) -> bool:
        """Return whether it is open or half-open in any worker of a host, or on Azure in this process."""
        return bool(self.outage_times.get(str(key), 0))
