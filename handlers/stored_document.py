"""A document as it is stored: its stream, plus the pending command on its intake row."""

from functools import cached_property
from typing import Any, Self

from domain.errors import ConcurrencyError
from domain.workflow.document import Document, create_document, fold_commits
from domain.workflow.events import Commit, RequestDiscovered, decode_commit
from handlers.ports import IntakeRow, Store
from projections.document_kind import DocumentKind, DocumentKinds, build_view
from projections.progress import DocumentView
from projections.summary import Summary, build_summary


class StoredDocument:
    """Decodes and folds lazily, so that `verify` can inspect the row and stream of a corrupt document."""

    def __init__(self, kinds: DocumentKinds, id: str, row: IntakeRow | None, stream: list[Commit]) -> None:
        self._kinds, self.id, self.row, self.stream = kinds, id, row, stream

    @classmethod
    def from_request(cls, kinds: DocumentKinds, row: IntakeRow, request: RequestDiscovered) -> Self:
        """Return the new document of `row`, without decoding `request` from its command."""
        stored = cls(kinds, row.id, row, [])
        stored.pending_command, stored.document = [request], create_document(row.id, request)
        return stored

    @cached_property
    def pending_command(self) -> Commit:
        """The row's command, if it is not in the stream yet. It is durable, so it counts as committed."""
        row = self.row
        return decode_commit(row.command) if row and row.command and row.version == len(self.stream) else []

    @property
    def commits(self) -> list[Commit]:
        return [*self.stream, self.pending_command] if self.pending_command else self.stream

    @cached_property
    def document(self) -> Document:
        return fold_commits(self.id, self.commits)

    @property
    def kind(self) -> DocumentKind[Any]:
        return self._kinds[self.document.origin.kind]

    @cached_property
    def view(self) -> DocumentView:
        return build_view(self._kinds, self.document)

    @cached_property
    def summary(self) -> Summary:
        return build_summary(self._kinds, self.document, len(self.stream))


async def read_stored_document(
    store: Store, id: str, row: IntakeRow | None, min_version: int = 0
) -> StoredDocument:
    """Read the stream of `id`. Raise ConcurrencyError if it is behind `row` or `min_version`.

    The caller reads `row` first, so that only a stale read can be behind it.
    """
    stored = StoredDocument(store.kinds, id, row, await store.streams.load_commits(id))
    expected_version = max(min_version, row.version if row else 0)
    if len(stored.stream) < expected_version or not stored.commits:
        raise ConcurrencyError(f"Version {max(expected_version, 1)} of {id} is not visible yet.")
    return stored
