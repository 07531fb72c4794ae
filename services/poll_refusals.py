"""Stores that a confirmation service, such as the OFD, refuses an account.

A failed poll appends no event, so without this record only the polling process would know of it.
"""

from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from domain.environment import Environment
from domain.workflow.document import Document
from domain.workflow.results import AttemptFailure, FailureKind, RouteResult
from handlers.ports import Clock, KeyValueStore

RECORD_KIND = "poll_refusal"
SYNC_INTERVAL = timedelta(minutes=1)
"""While its polls have the same result, a process accesses an account's record once in this interval."""


class PollRefusal(Struct, frozen=True):
    document_id: str
    """The document whose poll was refused."""
    message: str


class PollRefusalRecorder:
    def __init__(self, records: KeyValueStore, clock: Clock) -> None:
        self._records, self._clock = records, clock
        self._last_syncs: dict[str, tuple[bool, datetime]] = {}

    async def record_result(self, document: Document, result: RouteResult) -> None:
        """Store a refusal, or delete the stored one after a successful poll."""
        failure = result if isinstance(result, AttemptFailure) else None
        if failure and failure.kind is not FailureKind.ACCOUNT:
            return
        origin, now, is_refused = document.origin, self._clock(), failure is not None
        key = f"{_format_key_prefix(origin.tenant, origin.environment)}{origin.route}"
        was_refused, synced_at = self._last_syncs.get(key, (None, now))
        if was_refused == is_refused and abs(now - synced_at) < SYNC_INTERVAL:
            return
        self._last_syncs[key] = is_refused, now
        if failure:
            record = msgspec.json.encode(PollRefusal(document.id, failure.message))
            await self._records.put_record(RECORD_KIND, key, record)
        elif await self._records.get_record(RECORD_KIND, key):
            await self._records.delete_record(RECORD_KIND, key)


async def list_poll_refusals(
    records: KeyValueStore, tenant: str, environment: Environment
) -> list[PollRefusal]:
    return [
        msgspec.json.decode(record, type=PollRefusal)
        for record in await records.scan_records(RECORD_KIND, _format_key_prefix(tenant, environment))
    ]


def _format_key_prefix(tenant: str, environment: Environment) -> str:
    return f"{tenant}:{environment}:"
