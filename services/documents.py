"""The application service that creates, reads, reopens and waits for documents."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from domain.errors import ConcurrencyError, DocumentExistsError, ServiceUnavailableError
from domain.log_context import bind_document_id
from domain.parsing import LARGE_REQUEST_LENGTH
from domain.workflow.decisions import InvalidStateError, Step
from domain.workflow.document import Document, Status
from domain.workflow.events import Commit, Event, RequestDiscovered, encode_commit
from handlers.background_tasks import BackgroundTasks
from handlers.conflicts import retry_on_conflict
from handlers.context import WorkflowContext
from handlers.outputs import store_outputs, store_projection_if_changed
from handlers.ports import IntakeRow, RowStatus
from handlers.steps import reopen_row
from handlers.stored_document import StoredDocument
from handlers.unit_of_work import UnitOfWork
from handlers.workflow import run_due_steps
from projections.summary import Summary
from services.document_reader import load_document

INITIAL_POLL_DELAY_SECONDS = 0.02
DRAFT_TIMEOUT_SECONDS = 10
"""How long after `verdict_wait_seconds` a request still waits for its draft to be stored."""


class IdempotencyConflictError(Exception):
    """A document with the same ID exists and has a different content digest."""


class CommandConflictError(InvalidStateError):
    """Another commit was appended after the command was decided."""


class WorkflowResult(Struct, frozen=True):
    document: Document
    unexpected_error: Exception | None
    """An exception from the document's route, which was handled as a failed attempt."""
    summary: Summary | None
    """The projection of `document`, if the workflow has built it."""


def build_intake_row(id: str, request: RequestDiscovered, *inputs: Event) -> IntakeRow:
    command, digest = encode_commit([request, *inputs]), request.content.digest
    return IntakeRow(request.tenant, id, digest, RowStatus.UNPROCESSED, request.at, 0, command)


class DocumentService:
    def __init__(self, context: WorkflowContext) -> None:
        self.context = context
        self.background_tasks = BackgroundTasks()

    async def create_leased_document(self, id: str, request: RequestDiscovered) -> UnitOfWork:
        """Store a document leased to the caller, or return the existing one if the request is a duplicate."""
        row = self._build_leased_row(id, request, encode_commit([request]))
        with bind_document_id(id), suppress(ConcurrencyError):
            return self._open_new_document(await self.context.store.intake.add_row(row), request)
        return await self._load_duplicate(row)

    async def try_process_draft(
        self, id: str, request: RequestDiscovered, parsed_request: object = None
    ) -> WorkflowResult | None:
        """Do `create_leased_document` and `wait_for_result` in one write fewer. Return None if `id` exists.

        The draft is prepared before it is stored, so its route must write nothing before its first commit.
        A store without transactions also gives None, as does a large request, which may have to queue.
        """
        store = self.context.store
        if not store.transactions or len(request.content.request) > LARGE_REQUEST_LENGTH:
            return None
        # A repeat's draft would use the probe of an open circuit breaker, and then send nothing.
        if await store.intake.get_row(request.tenant, id):
            return None
        uow = self._open_new_document(self._build_leased_row(id, request, None), request)
        uow.document.current.parsed_request = parsed_request
        with suppress(DocumentExistsError):
            return await self.wait_for_result(uow)
        return None

    def _build_leased_row(self, id: str, request: RequestDiscovered, command: bytes | None) -> IntakeRow:
        digest, lease_until = request.content.digest, request.at + self.context.policy.lease
        return IntakeRow(request.tenant, id, digest, RowStatus.IN_PROGRESS, lease_until, 0, command)

    def _open_new_document(self, row: IntakeRow, request: RequestDiscovered) -> UnitOfWork:
        stored = StoredDocument.from_request(self.context.store.kinds, row, request)
        return UnitOfWork(self.context, row.tenant, stored)

    async def enqueue_document(
        self, id: str, request: RequestDiscovered, *inputs: Event
    ) -> UnitOfWork | None:
        """Store a document for discovery. Return the existing one for a duplicate request, otherwise None."""
        row = build_intake_row(id, request, *inputs)
        with bind_document_id(id), suppress(ConcurrencyError):
            await self.context.store.intake.add_row(row)
            return None
        return await self._load_duplicate(row)

    async def _load_duplicate(self, row: IntakeRow) -> UnitOfWork:
        uow = await self.find_document(row.tenant, row.id)
        if uow is None:
            raise ServiceUnavailableError(
                f"The intake row of document {row.id} exists but could not be read."
            )
        if all(revision.content.digest != row.digest for revision in uow.document.revisions):
            raise IdempotencyConflictError
        return uow

    async def find_document(self, tenant: str, id: str) -> UnitOfWork | None:
        """Load a tenant's document, including the pending command on its intake row, which is durable."""
        with bind_document_id(id):
            stored = await load_document(self.context.store, tenant, id)
        return UnitOfWork(self.context, tenant, stored) if stored else None

    async def read_document(self, tenant: str, id: str) -> UnitOfWork | None:
        """Load a document like `find_document`, and repair its projection if it is missing or stale."""
        uow = await self.find_document(tenant, id)
        if uow:
            projections = self.context.store.projections
            summary = await self.context.summary_builder(self.context.store.kinds, uow.document, uow.version)
            uow.summary = summary
            # The repair is best-effort: a full disk must not fail a read.
            with suppress(ServiceUnavailableError):
                stored = await projections.get_summary(summary)
                if stored is None or replace(stored, version=summary.version) != summary:
                    await projections.put_summary(summary)
        return uow

    async def execute_command(self, uow: UnitOfWork, command: Commit) -> None:
        """Commit an operator's `command`. Raise CommandConflictError if the stream changes first."""
        expected_version, expected_pending = len(uow.commits), list(uow.pending_events)
        is_command_on_row = False

        async def try_commit() -> None:
            nonlocal is_command_on_row
            await uow.commit()
            # `command` was decided on the pending commit, which another commit may have replaced.
            if uow.version == expected_version and expected_pending in ([], uow.stream[-1]):
                await reopen_row(uow, command)
                is_command_on_row = True
                await uow.commit()
            # Any worker that read the row may have committed the command already.
            elif not is_command_on_row or uow.stream[expected_version][: len(command)] != command:
                is_cleared = uow.document.status is Status.CLEARED
                raise CommandConflictError(Status.CLEARED if is_cleared else Status.PROCESSING)

        with bind_document_id(uow.id):
            await retry_on_conflict(try_commit, before_retry=uow.reload)

    async def release_document(self, uow: UnitOfWork) -> None:
        """Release a document whose command is committed, so that discovery runs its next steps."""
        with suppress(ConcurrencyError):  # A worker has already leased it.
            await store_outputs(uow)
            await uow.write_row(RowStatus.UNPROCESSED, self.context.clock())

    async def append_input(self, uow: UnitOfWork, decide: Callable[[Document], Commit]) -> None:
        """Commit the input events that `decide` returns, if any, and make the document due for discovery."""

        async def try_append() -> None:
            if events := decide(uow.document):
                await uow.commit()
                await store_outputs(uow)
                await uow.write_row(RowStatus.UNPROCESSED, self.context.clock(), events)
                uow.record_events(*events)
            # While the command is only on the row, another commit could take its stream version.
            if uow.stream and uow.pending_events:
                await uow.commit()
                await store_projection_if_changed(uow)

        with bind_document_id(uow.id):
            await retry_on_conflict(try_append, before_retry=uow.reload)

    async def prepare_document(self, uow: UnitOfWork) -> WorkflowResult:
        """Run the steps that call no authority. Workers run the remaining steps."""
        unexpected_error = None
        try:
            unexpected_error = await run_due_steps(uow, (Step.PREPARE, Step.COMPLETE))
        except ServiceUnavailableError:
            if uow.pending_events or not uow.document.current.submission:
                raise
        return WorkflowResult(uow.document, unexpected_error, uow.summary)

    async def wait_for_result(self, uow: UnitOfWork) -> WorkflowResult:
        """Run the workflow, and return when the document has a result or the wait times out."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.context.policy.verdict_wait_seconds
        workflow_task = self.background_tasks.start(uow.id, run_due_steps(uow))
        await asyncio.wait([workflow_task], timeout=self.context.policy.verdict_wait_seconds)
        while uow.is_draft:  # No response may acknowledge it yet.
            if workflow_task.done():
                raise workflow_task.exception() or RuntimeError(f"Draft {uow.id} was not stored.")
            if loop.time() >= deadline + DRAFT_TIMEOUT_SECONDS:
                raise ServiceUnavailableError(f"The store is busy, and has not yet stored document {uow.id}.")
            await asyncio.wait([workflow_task], timeout=INITIAL_POLL_DELAY_SECONDS)
        error = workflow_task.exception() if workflow_task.done() else None
        has_finished = workflow_task.done() and not error
        unexpected_error = workflow_task.result() if has_finished else None
        if has_finished and uow.document.has_result:
            return WorkflowResult(uow.document, unexpected_error, uow.summary)

        # Another worker holds the lease, or `workflow_task` is slow or has failed, so poll the store.
        delay_seconds = INITIAL_POLL_DELAY_SECONDS
        while True:
            latest = await self.read_document(uow.tenant, uow.id) or uow
            document = latest.document
            if error and not document.has_result:
                raise error
            if document.has_result or loop.time() >= deadline:
                return WorkflowResult(document, unexpected_error, latest.summary)
            await asyncio.sleep(min(delay_seconds, deadline - loop.time()))
            delay_seconds *= 1.5
