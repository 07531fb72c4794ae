"""Rebuilds projections and intake rows from the event streams. It commits no event and calls no authority."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, suppress

import msgspec

from domain.errors import ConcurrencyError
from domain.workflow.document import Status, apply_event, create_document
from handlers.ports import IntakeRow, RowStatus, Store, StoredProjection
from handlers.stored_document import StoredDocument
from projections.summary import Summary, build_summary
from services import scan
from services.document_reader import (
    load_document,
    load_document_by_stream,
)
from services.projection_repair import (
    RebuildState,
    is_equivalent,
    record_if_unreadable,
    refresh_open_projections,
    repair_projection,
)
from services.references.backfill import restart_backfill
from services.scan import DiskIdSet, ProgressCallback, ignore_progress

PAGES_PER_CHECKPOINT = 10

# Release 0.1.0 stored "checkpoint", whose projection keys have another format.
_CHECKPOINT_RECORD = ("rebuild", "checkpoint-2")


async def rebuild_all_projections(
    store: Store, *, resume: bool = False, progress: ProgressCallback = ignore_progress
) -> RebuildState:
    """Rebuild every projection. Safe while a server runs, as a projection's version never decreases."""
    repaired_count = await store.maintenance.repair_damage()
    checkpoint = (
        await store.records.get_record(*_CHECKPOINT_RECORD) if resume and not repaired_count else None
    )
    state = msgspec.json.decode(checkpoint, type=RebuildState) if checkpoint else RebuildState()
    state.repaired += repaired_count
    page_count = 0

    async def record_progress(stage: str, item_count: int) -> None:
        nonlocal page_count
        progress(stage, item_count)
        if page_count % PAGES_PER_CHECKPOINT == 0:
            await store.records.put_record(*_CHECKPOINT_RECORD, msgspec.json.encode(state))
        page_count += 1

    async def restore_projections(ids: list[str]) -> None:
        await asyncio.gather(
            *(record_if_unreadable(state, id, _restore_projection(store, id, state)) for id in ids)
        )

    with closing(DiskIdSet()) as checked_ids, closing(DiskIdSet()) as row_ids:
        if state.after_projection is not None:
            async for page in scan.iter_projections(store, state.after_projection):
                await asyncio.gather(
                    *(
                        record_if_unreadable(
                            state, projection.id, _replace_if_invalid(store, projection, state)
                        )
                        for projection in page
                    )
                )
                checked_ids.add(projection.id for projection in page)
                state.after_projection = page[-1].key
                await record_progress("Projections", len(page))
            state.after_projection = None
        # By row first: SQLite scans rows in arrival order, so its indexes grow at their ends.
        row_count = 0
        async for keys in scan.iter_row_keys(store):
            ids, row_count = [id for _, id in keys], row_count + len(keys)
            row_ids.add(ids)
            if row_count > state.row_count:
                await restore_projections(checked_ids.filter_absent(ids))
                state.row_count = row_count
                await record_progress("Intake rows", len(keys))
        async for ids in scan.iter_stream_ids(store, state.after_stream):
            await restore_projections(checked_ids.filter_absent(row_ids.filter_absent(ids)))
            state.documents, state.after_stream = state.documents + len(ids), ids[-1]
            await record_progress("Streams", len(ids))
    for tenant in await store.intake.list_tenants():
        await refresh_open_projections(store, tenant, state)
    await store.projections.check_counters(True)
    await restart_backfill(store.records)  # It reads projections, so it may have missed a note.
    await store.records.put_record(*_CHECKPOINT_RECORD, b"")
    return state


async def rebuild_projection(store: Store, tenant: str, id: str, state: RebuildState) -> None:
    if stored_document := await load_document(store, tenant, id):
        state.documents += 1
        # Delete first: a stored version above the stream's would block every later write.
        await store.projections.delete_summary(stored_document.summary)
        await repair_projection(store, await load_document(store, tenant, id), state)


async def check_projection(
    store: Store, stored: StoredProjection, stored_document: StoredDocument | None
) -> str | None:
    """Return an error message if `stored` does not match `stored_document`, otherwise None.

    `stored_document` must be read after `stored`. The mismatch may be transient while a worker is writing.
    """
    summary = stored.summary
    if summary is None:
        return "Its projection is damaged."
    if stored_document is None:
        row = await store.intake.get_row(summary.tenant, stored.id)
        if row is None:
            return "A projection is stored for it, but there is no such document."
        stored_document = StoredDocument(store.kinds, stored.id, row, [])
        if not stored_document.commits:
            raise LookupError(stored.id)
    if summary.version > len(stored_document.stream):
        return (
            f"Its projection claims version {summary.version}, "
            f"but its stream has {len(stored_document.stream)}."
        )
    if summary.is_outdated:
        # The upgrade replaces it, but only where the current one is stored. A revision may have moved it.
        positions = (past.position for past in _iter_past_summaries(store, stored_document))
        return (
            None if summary.position in positions else "Its projection differs from its stream in: position."
        )
    if is_equivalent(summary, stored_document.summary):
        return None
    if (
        stored_document.row
        and stored_document.row.is_open
        and any(
            is_equivalent(summary, past_summary)
            for past_summary in _iter_past_summaries(store, stored_document)
        )
    ):
        return None
    mismatched_fields = (
        field.encode_name
        for field in msgspec.structs.fields(Summary)
        if field.name != "version"
        and getattr(summary, field.name) != getattr(stored_document.summary, field.name)
    )
    return f"Its projection differs from its stream in: {', '.join(mismatched_fields)}."


def _iter_past_summaries(store: Store, stored_document: StoredDocument) -> Iterator[Summary]:
    document = create_document(stored_document.id, stored_document.commits[0][0])
    for commit in stored_document.commits:
        for event in commit:
            apply_event(document, event)
            yield build_summary(store.kinds, document, 0)


async def _replace_if_invalid(store: Store, stored: StoredProjection, state: RebuildState) -> None:
    stored_document = await _load_and_restore_row(store, stored.id, state) if stored.summary else None
    if stored.summary is None or await check_projection(store, stored, stored_document):
        # The stream is read after the deletion, which restores any concurrent write that was deleted.
        await store.projections.delete_by_key(stored.key)
        state.removed += 1
        await _restore_projection(store, stored.id, state)
    elif stored.summary.is_outdated:
        await _restore_projection(store, stored.id, state)


async def _load_and_restore_row(store: Store, id: str, state: RebuildState) -> StoredDocument | None:
    """Load a document by its stream, and recreate its intake row if that is missing."""
    stored = await load_document_by_stream(store, id)
    if stored is None or stored.row:
        return stored
    origin = stored.document.origin
    # Version 0 makes the workflow store an unfinished document's outputs again, which is idempotent.
    status, version = RowStatus.UNPROCESSED, 0
    if stored.document.current.completed:
        status = RowStatus.PASS if stored.document.status is Status.CLEARED else RowStatus.FAIL
        version = len(stored.stream)
    with suppress(ConcurrencyError):  # The sender has submitted it again.
        await store.intake.add_row(
            IntakeRow(origin.tenant, id, origin.content.digest, status, None, version, None)
        )
        state.repaired += 1
    return await load_document_by_stream(store, id)


async def _restore_projection(store: Store, id: str, state: RebuildState) -> None:
    stored_document = await _load_and_restore_row(store, id, state)
    if stored_document and stored_document.row and stored_document.row.version > len(stored_document.stream):
        stored_document = await load_document(store, stored_document.row.tenant, id)
    await repair_projection(store, stored_document, state)
