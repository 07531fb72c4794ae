"""Rewrites missing or stale projections from their streams, for reports and for `rebuild`."""

import asyncio
from collections.abc import Awaitable
from datetime import UTC, datetime
from itertools import batched

from msgspec import Struct
from msgspec.structs import replace

from handlers.ports import IntakeRow, Store
from handlers.stored_document import StoredDocument
from projections.summary import Summary
from services.document_reader import (
    DECODE_ERRORS,
    TruncatedStreamError,
    load_document,
)
from services.scan_pacing import wait_for_next_page

MAX_REPORTED_IDS = 100
LOAD_BATCH_SIZE = 16
"""The documents loaded at once. On SQLite, a batch holds the event loop for about 4 ms."""

_MAX_DATETIME = datetime.max.replace(tzinfo=UTC)
_NO_LIMIT = 2**62


class RebuildState(Struct):
    """The result of a rebuild, and the stored checkpoint of one in progress."""

    documents: int = 0
    written: int = 0
    removed: int = 0
    repaired: int = 0
    """The number of structural errors, missing records and missing intake rows that were repaired."""
    unreadable: list[str] = []
    """IDs of documents with corrupt streams, up to `MAX_REPORTED_IDS`."""
    after_projection: str | None = ""
    """The key of the last checked projection, or None when all are checked."""
    row_count: int = 0
    """The number of intake rows, in store order, whose projections are restored."""
    after_stream: str = ""


async def list_open_rows(store: Store, tenant: str) -> list[IntakeRow]:
    return await store.intake.list_due(tenant, _MAX_DATETIME, _NO_LIMIT)


async def refresh_open_projections(
    store: Store, tenant: str, state: RebuildState | None = None
) -> RebuildState:
    """Update the projections of the open documents of `tenant`, the only ones that can lag."""
    ids = [row.id for row in await list_open_rows(store, tenant)]
    return await refresh_projections(store, tenant, ids, state or RebuildState())


async def refresh_projections(
    store: Store, tenant: str, ids: list[str], result: RebuildState
) -> RebuildState:
    async def refresh_projection(id: str) -> None:
        await repair_projection(store, await load_document(store, tenant, id), result)

    for page in batched(ids, LOAD_BATCH_SIZE, strict=False):
        await asyncio.gather(*(record_if_unreadable(result, id, refresh_projection(id)) for id in page))
        await wait_for_next_page(tenant)
    return result


def is_equivalent(stored: Summary, expected: Summary) -> bool:
    """Compare all fields but `version`, which may lag: a projection is written only if it changes."""
    return replace(stored, version=expected.version) == expected


async def repair_projection(
    store: Store, stored_document: StoredDocument | None, state: RebuildState
) -> None:
    if stored_document is None:
        return
    stored = await store.projections.get_summary(stored_document.summary)
    if stored is None or not is_equivalent(stored, stored_document.summary):
        await store.projections.put_summary(stored_document.summary, stored is not None)
        state.written += 1


async def record_if_unreadable(state: RebuildState, id: str, operation: Awaitable[None]) -> None:
    """Await `operation`, and record `id` if the document is corrupt, so that the rebuild continues."""
    try:
        await operation
    except (*DECODE_ERRORS, TruncatedStreamError):
        if id not in state.unreadable and len(state.unreadable) < MAX_REPORTED_IDS:
            state.unreadable.append(id)
