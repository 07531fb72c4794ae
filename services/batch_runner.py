"""Runs a batch's invoices in the process that stored them, and keeps their results for its sender.

Discovery would lease, read and parse each of them again, and the sender's poll would read each stream.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import NamedTuple

import msgspec

from handlers.unit_of_work import UnitOfWork
from handlers.workflow import run_due_steps
from services.accounts import ApiKey
from services.documents import DocumentService

MAX_RUNNING_DOCUMENTS = 2000
"""Of all tenants. Beyond it, a batch is left to discovery."""
MAX_CACHED_VIEWS = 2000
START_CHUNK_SIZE = 25


class LeasedDocument(NamedTuple):
    uow: UnitOfWork
    parsed_request: object
    """This reference keeps the request in the weak parse cache while its document runs."""


class _CachedView(NamedTuple):
    row_etag: str
    content: msgspec.Raw


class BatchRunner:
    def __init__(self) -> None:
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._running_counts: Counter[str] = Counter()
        self._views: OrderedDict[tuple[str, str], _CachedView] = OrderedDict()

    def count_running(self, tenant: str) -> int:
        return self._running_counts[tenant]

    def can_run_batch(self, documents: DocumentService) -> bool:
        """Return False on Azure too, where an instance may stop once it has responded."""
        return documents.context.is_single_host and len(self._tasks) < MAX_RUNNING_DOCUMENTS

    async def start_documents(self, documents: DocumentService, leased: Iterable[LeasedDocument]) -> None:
        for chunk in batched(leased, START_CHUNK_SIZE, strict=False):
            for document in chunk:
                uow = document.uow
                if (task_key := (uow.tenant, uow.id)) not in self._tasks:
                    self._running_counts[uow.tenant] += 1
                    self._tasks[task_key] = documents.background_tasks.start(
                        uow.id, self._run_steps(document)
                    )
            await asyncio.sleep(0)

    async def wait_for_documents(self, tenant: str, ids: Sequence[str], timeout_seconds: float) -> None:
        """Wait for those of `ids` that this process is running."""
        if tasks := [task for id in ids if (task := self._tasks.get((tenant, id)))]:
            await asyncio.wait(tasks, timeout=timeout_seconds)

    async def pop_view(self, documents: DocumentService, key: ApiKey, id: str) -> msgspec.Raw | None:
        """Return the JSON view of a document that finished here, unless it has been reopened since."""
        if (view := self._views.pop((_format_scope(key.tenant, key.environment), id), None)) is None:
            return None
        row = await documents.context.store.intake.get_row(key.tenant, id)
        return view.content if row and row.etag == view.row_etag else None

    async def _run_steps(self, document: LeasedDocument) -> None:
        uow = document.uow
        try:
            await run_due_steps(uow)
        finally:
            del self._tasks[uow.tenant, uow.id]
            self._running_counts[uow.tenant] -= 1
        if uow.summary and uow.row and not uow.row.is_open:
            view = _CachedView(uow.row.etag, msgspec.Raw(msgspec.json.encode(uow.summary.view)))
            self._views[_format_scope(uow.tenant, uow.summary.environment), uow.id] = view
            if len(self._views) > MAX_CACHED_VIEWS:
                self._views.popitem(last=False)


def _format_scope(tenant: str, environment: str) -> str:
    return f"{tenant}:{environment}"
