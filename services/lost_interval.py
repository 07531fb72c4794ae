"""The lost interval: the time before a restore in which documents may have been booked without a trace.

Document codes:
- `RESTORED`: In doubt: the store was restored, and the lost data may have included its booking.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import cast

import msgspec
from msgspec import Struct

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.workflow.decisions import MAX_CLOCK_SKEW
from domain.workflow.document import Document
from domain.workflow.events import SubmissionPrepared
from domain.workflow.results import (
    AttemptFailure,
    AwaitsInput,
    FailureKind,
    FinalResult,
    PollResult,
    RouteResult,
)
from domain.zatca.fields import RIYADH
from handlers.ports import AppendEntry, ChainEntry, Clock, JobRoute, KeyValueStore, Route, SignCallback

CACHE_TTL = timedelta(minutes=5)
"""`restored` runs while the service is stopped. The limit only covers an instance that was left running."""

CLOCK_TOLERANCE = timedelta(minutes=5)
"""Two clocks that differ by less are taken to agree."""

LOST_INTERVAL_CODE = "RESTORED"

AWAITED_AGENTS_RECORD = ("store", "awaited-agents")
"""Not empty while a host that has just started waits for its edge agents: see `agent_checkpoint`."""
TEST_AGENTS_ONLY = b"test"
"""The value of that record if no production agent is awaited, so production documents do not wait."""

_RECORD = ("store", "lost-until")
_LIMITS_RECORD = ("store", "lost-issue-times")
_DOUBT_KIND = "restored-doubt"
_AGENT_POLL_DELAY = timedelta(seconds=2)
_AWAITING_AGENTS_FAILURE = AttemptFailure(
    FailureKind.OUTAGE, "Not sent: the edge agents have yet to confirm that the store is current.", False
)


class IssueTimeLimits(Struct, frozen=True):
    """Bounds the issue times of lost documents, which come from the senders' clocks."""

    actual_time: datetime
    """When `restored` ran, corrected if its clock was slow."""
    clock_lag: timedelta = timedelta()
    """The size of that correction."""
    leads: dict[str, timedelta] = {}
    """How far after their arrival invoices in the backup were dated, by `format_lead_key`."""

    @property
    def day_end(self) -> datetime:
        """An invoice with a later issue time would have been rejected before the restore."""
        return datetime.combine(self.actual_time.astimezone(RIYADH), time.max, RIYADH)

    def may_be_lost(self, document: Document) -> bool:
        origin, issued_at = document.origin, document.origin.content.issued_at
        lead = self.leads.get(format_lead_key(origin.tenant, origin.environment), timedelta())
        # A sender that is further ahead than the backup shows may have been so in the interval too.
        has_unknown_lead = issued_at - origin.at > lead + self.clock_lag + CLOCK_TOLERANCE
        return issued_at <= self.day_end and (has_unknown_lead or issued_at <= self.actual_time + lead)


def format_lead_key(tenant: str, environment: Environment) -> str:
    return f"{tenant}:{environment}"


async def record_lost_interval(
    records: KeyValueStore, end: datetime, limits: IssueTimeLimits | None = None
) -> None:
    """Store the interval's end. Its start is irrelevant: a sender may submit an invoice of any age."""
    await records.put_record(*_LIMITS_RECORD, msgspec.json.encode(limits or IssueTimeLimits(end)))
    await records.put_record(*_RECORD, end.isoformat().encode())


async def read_interval_end(records: KeyValueStore) -> datetime | None:
    """Return the time of the latest restore, or None if there has been none."""
    record = await records.get_record(*_RECORD)
    return datetime.fromisoformat(record.decode()) if record else None


class LostInterval:
    def __init__(self, records: KeyValueStore, clock: Clock) -> None:
        self._records, self.clock = records, clock
        self._end: datetime | None = None
        self._limits: IssueTimeLimits | None = None
        self._read_at: datetime | None = None
        self._awaited_agents: bytes | None = b"1"

    async def is_awaiting_agents(self, environment: Environment) -> bool:
        """The wait begins only before a worker starts, so the record is not read again once it is empty."""
        if self._awaited_agents:
            self._awaited_agents = await self._records.get_record(*AWAITED_AGENTS_RECORD)
        if self._awaited_agents == TEST_AGENTS_ONLY:
            return environment != "PRODUCTION"
        return bool(self._awaited_agents)

    async def get_end(self) -> datetime | None:
        now = self.clock()
        if self._read_at is None or abs(now - self._read_at) > CACHE_TTL:
            end = await read_interval_end(self._records)
            record = await self._records.get_record(*_LIMITS_RECORD) if end else None
            self._limits = msgspec.json.decode(record, type=IssueTimeLimits) if record else None
            self._end, self._read_at = end, now
        return self._end

    async def is_unresolved(self, document: Document, *, may_be_resend: bool) -> bool:
        """Return whether `document` may have been sent in the interval, and no operator has decided since.

        Without `may_be_resend`, only a document that the restored store already had counts.
        """
        if (end := await self.get_end()) is None:
            return False
        limits = self._limits or IssueTimeLimits(end)
        if document.origin.at > end and not (may_be_resend and limits.may_be_lost(document)):
            return False
        # A decision that is dated in the future was made on a fast clock, and may precede the restore.
        if any(end <= decision.at <= self.clock() + MAX_CLOCK_SKEW for decision in document.decisions):
            return False
        # On a slow clock, only the count shows that a decision has followed the doubt.
        count = await self._records.get_record(_DOUBT_KIND, self._format_doubt_key(document))
        return count is None or len(document.decisions) <= int(count)

    async def record_doubt(self, document: Document) -> None:
        """Store the number of decisions that precede the doubt, if their times could mislead."""
        if document.decisions:
            count = str(len(document.decisions)).encode()
            await self._records.claim_record(_DOUBT_KIND, self._format_doubt_key(document), count)

    def _format_doubt_key(self, document: Document) -> str:
        return f"{document.id}:{self._end:%Y%m%d%H%M%S%f}"


def get_earliest_time(document: Document) -> datetime:
    """Return the earliest time at which a lost store can have had `document`."""
    return min(document.origin.at, document.origin.content.issued_at)


class _SigningPreventedError(Exception):
    pass


@dataclass(frozen=True)
class LostIntervalRoute:
    """Marks a document as in doubt instead of sending it, if the authority might book it a second time."""

    route: Route
    interval: LostInterval
    is_deduplicated: bool = False
    """Whether a resubmitted request gives the same send, which the authority detects for `resend_window`."""
    has_known_result: Callable[[Document], bool] = lambda document: False
    """Whether the sender has reported the authority's result, so that the route sends nothing."""

    @property
    def resend_window(self) -> timedelta | None:
        return self.route.resend_window

    async def prepare_submission(
        self, document: Document, now: datetime, append_entry: AppendEntry
    ) -> SubmissionPrepared | FinalResult | AwaitsInput | AttemptFailure:
        if await self.interval.is_awaiting_agents(document.origin.environment):
            return AwaitsInput(_AGENT_POLL_DELAY)
        # With deduplication, the risk is a retry of a stored document, which the lost store may have revised.
        if not await self._is_at_risk(document, may_be_resend=not self.is_deduplicated):
            return await self.route.prepare_submission(document, now, append_entry)

        async def prevent_signing(chain: str, sign: SignCallback) -> ChainEntry:
            raise _SigningPreventedError

        # The route still runs up to the signature, as a credit note must claim its amount in either case.
        try:
            result = await self.route.prepare_submission(document, now, prevent_signing)
        except _SigningPreventedError:
            return await self._record_doubt(document)
        # A rejection would be misleading too: the lost store may have accepted the document.
        return (
            result if isinstance(result, AwaitsInput | AttemptFailure) else await self._record_doubt(document)
        )

    async def submit_document(self, document: Document) -> RouteResult:
        if await self.interval.is_awaiting_agents(document.origin.environment):
            return _AWAITING_AGENTS_FAILURE
        earliest_time = get_earliest_time(document)
        is_expired = self.resend_window and self.interval.clock() > earliest_time + self.resend_window
        if is_expired and self.is_deduplicated and await self._is_at_risk(document, may_be_resend=True):
            return await self._record_doubt(document)
        return await self.route.submit_document(document)

    async def poll_job(self, document: Document, job: str) -> PollResult:
        return await cast(JobRoute, self.route).poll_job(document, job)

    async def _is_at_risk(self, document: Document, *, may_be_resend: bool) -> bool:
        is_unresolved = await self.interval.is_unresolved(document, may_be_resend=may_be_resend)
        return is_unresolved and not self.has_known_result(document)

    async def _record_doubt(self, document: Document) -> FinalResult:
        await self.interval.record_doubt(document)
        message = (
            f"It may predate the restore of {await self.interval.get_end():%Y-%m-%d %H:%M} UTC, so the lost"
            " store may have had it booked. Ask the authority, then record the decision."
        )
        return FinalResult("in_doubt", (Diagnostic(LOST_INTERVAL_CODE, message),))
