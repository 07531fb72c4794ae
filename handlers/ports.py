"""Protocols for storage, publishing, metrics and routes. Every write is durable by the time it returns."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, field

from domain.workflow.document import Document
from domain.workflow.events import Commit, Metadata, SubmissionPrepared
from domain.workflow.results import AttemptFailure, AwaitsInput, FinalResult, PollResult, RouteResult

if TYPE_CHECKING:
    # Only annotations need these, so importing the ports stays light.
    from projections.document_kind import DocumentKinds
    from projections.summary import KeyRange, Listing, Scope, Summary

Clock = Callable[[], datetime]


class RowStatus(StrEnum):
    UNPROCESSED = "Unprocessed"
    IN_PROGRESS = "InProgress"
    PASS = "Pass"
    FAIL = "Fail"


class IntakeRow(Struct, frozen=True):
    tenant: str
    id: str
    digest: str
    status: RowStatus
    lease_until: datetime | None
    """When the row is next due for discovery. None means now."""
    version: int
    """The stream is known to have reached this version."""
    command: bytes | None
    """An encoded commit that belongs right after `version`. A new row's command is its request."""
    etag: str = ""

    @property
    def is_open(self) -> bool:
        return self.status in (RowStatus.UNPROCESSED, RowStatus.IN_PROGRESS)


class IntakeStore(Protocol):
    async def add_row(self, row: IntakeRow) -> IntakeRow:
        """Insert `row` and return it with its ETag. Raise ConcurrencyError if its ID exists in any status."""

    async def get_row(self, tenant: str, id: str) -> IntakeRow | None: ...

    async def replace_row(self, old: IntakeRow, new: IntakeRow) -> IntakeRow:
        """Store `new` and return it with its ETag. Raise ConcurrencyError if the ETag of `old` is stale."""

    async def list_tenants(self) -> list[str]:
        """Return every tenant that has an open row, and possibly others."""

    async def list_due(self, tenant: str, now: datetime, limit: int) -> list[IntakeRow]:
        """Return open rows with an empty or expired lease. Closed rows must not add to the cost."""

    async def list_deferred(self, tenant: str, after: datetime) -> list[IntakeRow]:
        """Return the open rows whose lease ends later than `after`."""

    async def delete_row(self, row: IntakeRow) -> None:
        """Delete a row whose stream is lost, so that its request can be submitted again."""

    async def scan_keys(self, after: tuple[str, str], limit: int) -> list[tuple[str, str]]:
        """Return a page of (tenant, ID) keys in store order. Start with `after=("", "")`; [] is the end."""


class EventStore(Protocol):
    async def load_commits(self, id: str) -> list[Commit]:
        """Return the commits from version 1, without gaps. A stale read may omit the latest.

        Raise CorruptStreamError if a commit fails its checksum.
        """

    async def append_commit(self, id: str, version: int, commit: Commit) -> None:
        """Store `commit` as `version`. Raise ConcurrencyError if that version exists."""

    async def list_ids(self, after: str, limit: int) -> list[str]:
        """Return up to `limit` stream IDs greater than `after`, in ascending order."""

    async def find_corrupt_versions(self, id: str) -> list[int]:
        """Return the versions that fail their checksum, or are missing below a later version."""


class ChainEntry(Struct, frozen=True):
    counter: int
    document: str
    revision: int
    hash: str
    payload: str
    metadata: Metadata = field(name="facts")


SignCallback = Callable[[int, str | None], ChainEntry]
"""Builds the chain entry for a counter and the previous entry's hash. It may be called more than once."""


class ChainStore(Protocol):
    async def get_floor(self, chain: str) -> int:
        """Return a counter that is known to exist, as high as can be determined cheaply; 0 if none."""

    async def get_or_append(
        self, chain: str, floor: int, document: str, revision: int, sign: SignCallback
    ) -> ChainEntry:
        """Return the revision's entry above `floor`. If there is none, append one built by `sign`."""

    async def list_entries(self, chain: str, after: int, limit: int) -> list[ChainEntry]: ...


class StoredProjection(Struct, frozen=True):
    key: str
    id: str
    summary: Summary | None
    """None if it cannot be decoded, or does not match the keys that it is stored under."""


class ProjectionStore(Protocol):
    async def get_summary(self, summary: Summary) -> Summary | None:
        """Return the stored projection with the ID and partition of `summary`, or None."""

    async def put_summary(self, summary: Summary, likely_stored: bool = False) -> None:
        """Store `summary` unless a later version is stored. A correct `likely_stored` may save a call."""

    async def list_page(self, listing: Listing) -> list[Summary]: ...

    async def query_range(self, scope: Scope, key_range: KeyRange) -> list[Summary]:
        """Return the summaries in `key_range`, in ascending order of its key."""

    async def list_outdated_ids(self, scope: Scope, limit: int) -> list[str]:
        """Return the IDs of projections below `PROJECTION_FORMAT`. Current ones must not add to the cost."""

    async def count_by_state(self, scope: Scope) -> Counter[str]:
        """Return the document count for each `IndexKeys.counter_key`."""

    async def count_arrivals(self, scope: Scope, hours: Sequence[str]) -> list[Counter[str]]:
        """Return the document count by `IndexKeys.result_category` for each consecutive pair of `hours`."""

    async def scan_projections(self, after: str, limit: int) -> list[StoredProjection]:
        """Return a page of projections in key order. Start with `after=""`; [] is the end."""

    async def delete_by_key(self, key: str) -> None: ...

    async def delete_summary(self, summary: Summary) -> None:
        """Delete the stored projection with the ID and partition of `summary`."""

    async def is_complete(self) -> bool:
        """Return False if a cheap, best-effort check finds a closed document without a projection."""

    async def has_every_projection(self) -> bool:
        """Return True only if the ID of every closed intake row was found among the projections."""

    async def check_counters(self, repair: bool) -> int:
        """Return how many counters and search entries differ from the projections; fix them if `repair`."""


RecordVersion = str | bytes
"""Opaque to callers: an ETag on Azure, and the stored value itself on SQLite."""


class KeyValueStore(Protocol):
    """Small settings, such as tenants, keys and units. Keys are ASCII letters, digits and `-_.:`."""

    async def get_record(self, kind: str, key: str) -> bytes | None: ...

    async def get_versioned(self, kind: str, key: str) -> tuple[bytes | None, RecordVersion | None]:
        """Return the value and its version, or (None, None) if there is no record."""

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        """Overwrite unconditionally. If `value` depends on the stored value, use `update_record`."""

    async def compare_and_swap(
        self, kind: str, key: str, expected_version: RecordVersion | None, value: bytes
    ) -> None:
        """Store `value` if the version is `expected_version` (None: absent), or raise ConcurrencyError."""

    async def claim_record(self, kind: str, key: str, value: bytes) -> bytes:
        """Atomically store `value` if the key is absent. Return the value that is stored."""

    async def scan_records(self, kind: str, prefix: str = "") -> list[bytes]:
        """Return the values of the keys that start with `prefix`, in key order."""

    async def list_record_keys(self, kind: str) -> list[str]:
        """Return the keys of `kind`, in ascending order."""

    async def delete_record(self, kind: str, key: str) -> None: ...


class StoreMaintenance(Protocol):
    """Checks and repairs what lies below the other ports: a file's pages, or records that were deleted."""

    async def list_damage(self) -> list[str]:
        """Check the whole store, and return a message for each error."""

    async def get_known_damage(self) -> str:
        """Return a message about the damage that this process has found, or "". It reads nothing."""

    async def repair_damage(self) -> int:
        """Return the number of errors that were repaired. Projections may need a rebuild afterwards."""

    async def export_records(self, *, overwrite: bool = False) -> None:
        """Update the copy that `repair_damage` reads. It keeps deleted records unless `overwrite` is set."""


class DocumentTransactions(Protocol):
    """Applies several writes of one document atomically, in one durable commit."""

    async def create_document(self, row: IntakeRow, commit: Commit) -> IntakeRow:
        """Do `add_row`, and `append_commit` for version 1. Raise DocumentExistsError if either exists."""

    async def update_document(
        self,
        old: IntakeRow,
        new: IntakeRow,
        commit: Commit,
        summary: Summary,
        deliveries: Sequence[IntakeRow],
    ) -> IntakeRow:
        """Do `append_commit` for `new.version`, `put_summary` and `replace_row`; add absent `deliveries`."""


@dataclass(frozen=True, slots=True)
class Store:
    intake: IntakeStore
    streams: EventStore
    chains: ChainStore
    projections: ProjectionStore
    records: KeyValueStore
    maintenance: StoreMaintenance
    kinds: DocumentKinds
    """The kinds of the stored documents, through which they are projected and read."""
    transactions: DocumentTransactions | None = None
    """None if rows and streams are in separate services, as on Azure."""


class Notification(Struct, frozen=True):
    """A reference to a stored event. It carries no state, so a late or duplicate one is harmless."""

    id: str
    type: str
    at: datetime
    tenant: str
    document: str
    version: int


class Publisher(Protocol):
    async def publish_notification(self, notification: Notification) -> None: ...


class WebhookDeliveries(Protocol):
    async def build_delivery_rows(
        self, document: Document, commits: Sequence[Commit], after_version: int
    ) -> list[IntakeRow]:
        """Return a row with a stable ID for each endpoint and each webhook event after `after_version`."""


class WorkflowMetrics(Protocol):
    def count_commit(self, document: Document, commit: Commit) -> None:
        """Called only after a successful append, so that no event counts twice."""

    def count_sweep(self) -> None: ...


AppendEntry = Callable[[str, SignCallback], Awaitable[ChainEntry]]


class Route(Protocol):
    """The operations that are specific to one authority."""

    @property
    def resend_window(self) -> timedelta | None:
        """How long after a send the authority still deduplicates the same payload. None means no limit."""

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult | AwaitsInput | AttemptFailure:
        """Build the payload. A pinned revision must be signed: a delayed worker may have its chain entry."""

    async def submit_document(self, document: Document) -> RouteResult: ...


class JobRoute(Route, Protocol):
    """A route that may return PendingJob from `submit`. Other routes get the status by resending."""

    async def poll_job(self, document: Document, job: str) -> PollResult: ...
