"""The unit of work for one document: load it, record and commit events, and write its intake row."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import cast

from msgspec.structs import replace

from domain.errors import ConcurrencyError, DocumentExistsError
from domain.workflow.document import apply_event
from domain.workflow.events import Commit, Event, encode_commit
from handlers.context import WorkflowContext
from handlers.ports import DocumentTransactions, IntakeRow, Route, RowStatus
from handlers.stored_document import StoredDocument, read_stored_document
from projections.summary import Summary


class UnitOfWork:
    """`document` includes `pending_events`, so expose it only once they are durable."""

    def __init__(self, context: WorkflowContext, tenant: str, stored: StoredDocument) -> None:
        self.context, self.tenant, self.id = context, tenant, stored.id
        self._set_state(stored)

    def _set_state(self, stored: StoredDocument) -> None:
        self.document = stored.document
        self.stream = stored.stream
        self.pending_events = stored.pending_command
        self.row = stored.row
        self.loaded_version = len(stored.stream)
        self.summary: Summary | None = None
        """The projection of `document`, if one was built since its last event. A response reuses its view."""

    @property
    def version(self) -> int:
        return len(self.stream)

    @property
    def is_draft(self) -> bool:
        """True while nothing is stored. The row is then stored with the first commit."""
        return self.row is not None and not self.row.etag

    @property
    def commits(self) -> list[Commit]:
        """The stream, plus `pending_events` if there are any."""
        return [*self.stream, self.pending_events] if self.pending_events else self.stream

    @property
    def route(self) -> Route:
        return self.context.routes[self.document.origin.route]

    async def reload(self) -> None:
        """Discard the uncommitted events, and read the row and the stream again."""
        if self.is_draft:  # A stored document with its ID may have other content.
            raise DocumentExistsError(self.id)
        store = self.context.store
        row = await store.intake.get_row(self.tenant, self.id)
        self._set_state(await read_stored_document(store, self.id, row))

    def record_events(self, *events: Event) -> None:
        for event in events:
            apply_event(self.document, event)
        self.pending_events += events
        self.summary = None

    async def commit(self) -> None:
        """Append `pending_events` to the stream. Raise ConcurrencyError if another writer appended first."""
        if events := self.pending_events:
            async with self.pace_write():
                if self.row and self.is_draft:
                    self.row = await self._transactions.create_document(self.row, events)
                else:
                    await self.context.store.streams.append_commit(self.id, self.version + 1, events)
            self._mark_committed()

    async def commit_with_row(
        self,
        old_row: IntakeRow,
        status: RowStatus,
        lease_until: datetime | None,
        summary: Summary,
        deliveries: Sequence[IntakeRow],
    ) -> None:
        """Append `pending_events`, store their outputs and write the row, or else change nothing."""
        new_row = replace(
            old_row, status=status, lease_until=lease_until, version=self.version + 1, command=None
        )
        async with self.pace_write():
            self.row = await self._transactions.update_document(
                old_row, new_row, self.pending_events, summary, deliveries
            )
        self.summary = summary
        self._mark_committed()

    @property
    def _transactions(self) -> DocumentTransactions:
        return cast(DocumentTransactions, self.context.store.transactions)

    def _mark_committed(self) -> None:
        events, self.pending_events = self.pending_events, []
        self.stream.append(events)
        self.context.metrics.count_commit(self.document, events)

    def pace_write(self) -> AbstractAsyncContextManager[None]:
        """Return a context for a write that may contain the payload. Azure's stores write concurrently."""
        request_length = len(self.document.current.content.request) if self.context.is_single_host else 0
        return self.context.write_pacer.pace_write(self.tenant, request_length)

    async def get_row(self) -> IntakeRow:
        """Return the intake row, reading it if the document was loaded without it."""
        self.row = self.row or await self.context.store.intake.get_row(self.tenant, self.id)
        if self.row is None:
            raise ConcurrencyError(f"Document {self.id} has no intake row.")
        if self.row.version + (self.row.command is not None) > self.version:
            raise ConcurrencyError(
                f"The intake row of {self.id} is ahead of the {self.version} loaded commits."
            )
        return self.row

    async def write_row(
        self, status: RowStatus, lease_until: datetime | None, command: Commit | None = None
    ) -> None:
        """Write the intake row at the stream's version.

        Call `outputs.store_outputs` first: the row's version asserts that they are stored.
        """
        old_row = await self.get_row()
        new_row = replace(
            old_row,
            status=status,
            lease_until=lease_until,
            version=self.version,
            command=encode_commit(command) if command else None,
        )
        if new_row != old_row:
            self.row = await self.context.store.intake.replace_row(old_row, new_row)
