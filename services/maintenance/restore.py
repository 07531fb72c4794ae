"""Prepares a restored backup for use. Sends made after the backup are unknown, not failed."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime
from itertools import batched, starmap
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.environment import Environment
from domain.workflow import decisions
from domain.workflow.document import Status
from domain.workflow.events import RequestCompleted, RequestRetried, RequestRevised, encode_commit
from domain.workflow.results import FinalResult
from domain.zatca.unit import Unit
from handlers.ports import KeyValueStore, RowStatus, Store
from handlers.stored_document import StoredDocument
from projections.processing_state import OPEN_STATES
from projections.summary import Summary
from services import scan
from services.accounts import AccountRepository, list_tenants
from services.accounts.encryption import ENCRYPTED_KINDS, MARKER_RECORD
from services.actions import MAX_CONCURRENT_ACTIONS, ActionResult
from services.agent_checkpoint import clear_behind_mark
from services.arrivals import SequenceIndex, request_reupload, request_reupload_except
from services.container import Services
from services.document_reader import load_document
from services.documents import DocumentService
from services.lost_interval import LOST_INTERVAL_CODE, IssueTimeLimits, record_lost_interval
from services.maintenance.cosmos_account import clear_account
from services.maintenance.restore_time import measure_interval
from services.maintenance.restored_rejections import mark_rejections
from services.queries.report import iter_all_summaries

CHAIN_HEAD_KIND = "chain-head"
"""The records that hold the checkpoint of each chain on Azure."""


class RestoreResult(Struct, frozen=True):
    in_doubt: list[ActionResult]
    retired_units: list[Unit]
    lost_ids: list[str]
    """The documents that had an intake row, but no stream."""
    limits: IssueTimeLimits


async def accept_restored_store(
    services: Services, by: str, *, has_separate_intake: bool, checkpoint_time: datetime | None = None
) -> RestoreResult:
    """Make a store that was rolled back safe to use. It is idempotent, and no worker may be running.

    `has_separate_intake` means that the intake rows were not restored with the streams, so may be ahead.
    """
    documents, store = services.documents, services.documents.context.store
    tenants = [tenant.id for tenant in await list_tenants(store.records)]
    # First, so that no interruption can leave a unit signing after its checkpoint is cleared.
    retired_units = [unit for tenant in tenants for unit in await retire_units(services.accounts, tenant)]
    has_unit = any(unit.environment == "PRODUCTION" for unit in retired_units)
    end, limits = await measure_interval(services, tenants, checkpoint_time, has_unit=has_unit)
    await record_lost_interval(store.records, end, limits)
    in_doubt, lost_ids = await _rewind_rows(documents, by) if has_separate_intake else ([], [])
    if not has_separate_intake:
        await request_reupload(store.records, await _index_unsettled_receipts(store, tenants))
    for tenant in tenants:
        in_doubt += [result async for result in mark_unfinished_in_doubt(documents, tenant, by)]
        if not has_separate_intake:  # Otherwise each row has shown whether its rejection was retried.
            await mark_rejections(documents, tenant, by)
    for chain in await store.records.list_record_keys(CHAIN_HEAD_KIND):
        await store.records.put_record(CHAIN_HEAD_KIND, chain, b"")
    await clear_behind_mark(store.records)
    if has_separate_intake:
        await clear_account(store.records)
    await set_backup_flag(store.records, False)
    return RestoreResult(in_doubt, retired_units, lost_ids, limits)


async def discard_secrets(store: Store) -> int:
    """Delete the records that only a lost master key can decrypt, and return their number."""
    keys = [(kind, key) for kind in ENCRYPTED_KINDS for key in await store.records.list_record_keys(kind)]
    # The marker goes last, so that an interrupted run still refuses another key.
    for kind, key in (*keys, MARKER_RECORD):
        await store.records.delete_record(kind, key)
    await store.maintenance.export_records(overwrite=True)
    return len(keys)


async def set_backup_flag(records: KeyValueStore, is_set: bool) -> None:
    """Set or clear the backup flag. It is stored in the database, so a copy of that file alone keeps it."""
    await records.put_record("store", "backup", b"1" if is_set else b"")


async def is_backup(records: KeyValueStore) -> bool:
    return bool(await records.get_record("store", "backup"))


async def mark_unfinished_in_doubt(
    documents: DocumentService, tenant: str, by: str
) -> AsyncIterator[ActionResult]:
    """Mark as in doubt each sale that could be sent without a new request. No worker may be running."""
    in_doubt_result = _build_in_doubt_result(f"{by} restored a backup in which it was unfinished.")
    unfinished_ids = [
        summary.id
        async for summaries in iter_all_summaries(documents.context.store, [tenant])
        for summary in summaries
        if summary.processing_state.state in (*OPEN_STATES, "failed")
        and _is_sent_by_cloud(documents, summary)
    ]
    for ids in batched(unfinished_ids, MAX_CONCURRENT_ACTIONS, strict=False):
        batch = (_mark_in_doubt(documents, tenant, id, in_doubt_result, by) for id in ids)
        for result in filter(None, await asyncio.gather(*batch)):
            yield result


async def retire_units(accounts: AccountRepository, tenant: str) -> list[Unit]:
    """Retire every cloud-signed unit, and return the latest unit of each name.

    Replaced units are included, as an invoice may still be pinned to one. Edge units are skipped: their
    chains are stored in the shop and are unaffected by the restore.
    """
    latest_units = {}
    for environment in get_args(Environment):
        for unit in await accounts.list_units(tenant, environment, bypass_cache=True):
            if unit.credentials and unit.device is None:
                await accounts.retire_unit(unit)
                latest_units[environment, unit.name] = unit
    return list(latest_units.values())


async def _index_unsettled_receipts(store: Store, tenants: list[str]) -> SequenceIndex:
    """Return the receipts of which a shop may have uploaded a later state, such as the signature."""
    index = SequenceIndex()
    async for summaries in iter_all_summaries(store, tenants):
        for summary in summaries:
            is_unsettled = summary.kind == "receipt" and summary.status != Status.CLEARED
            if is_unsettled and (stored := await load_document(store, summary.tenant, summary.id)):
                index.add_document(stored.document)
    return index


async def _rewind_rows(documents: DocumentService, by: str) -> tuple[list[ActionResult], list[str]]:
    """Set each row that is ahead of its stream back to it. Return those now in doubt, and the deleted IDs."""
    store, in_doubt, lost_ids = documents.context.store, list[ActionResult](), list[str]()
    settled_receipts = SequenceIndex()

    async def rewind_row(tenant: str, id: str) -> None:
        row, stream = await store.intake.get_row(tenant, id), await store.streams.load_commits(id)
        stored = StoredDocument(store.kinds, id, None, stream)
        if stream and stored.document.status is Status.CLEARED:
            settled_receipts.add_document(stored.document)
        # A row that `restored --tables` has recreated has version 0 and no command.
        if row is None or (row.version <= len(stream) and (stream or row.command)):
            return
        if not stream:
            await store.intake.delete_row(row)
            lost_ids.append(id)
            return
        current, now, command = stored.document.current, documents.context.clock(), None
        is_rejected = current.terminal_event and current.terminal_event.outcome == "rejected"
        if is_rejected and row.status is not RowStatus.FAIL and _is_sent_by_cloud(documents, stored.summary):
            # The row shows that it was retried. One write stores that, so an interruption cannot lose it.
            result = _build_in_doubt_result(f"It was retried after the backup that {by} restored.")
            command = encode_commit(
                [
                    RequestRevised(at=now, by=by, content=current.content, reason="To park it"),
                    decisions.build_terminal_event(current.number + 1, result, now),
                    RequestCompleted(at=now, outcome="in_doubt"),
                ]
            )
            in_doubt.append(ActionResult(id, "done", current.content.number))
        rewound_row = replace(
            row, status=RowStatus.UNPROCESSED, lease_until=None, version=len(stream), command=command
        )
        await store.intake.replace_row(row, rewound_row)

    async for keys in scan.iter_row_keys(store):
        for batch in batched(keys, MAX_CONCURRENT_ACTIONS, strict=False):
            await asyncio.gather(*starmap(rewind_row, batch))
    # The arrivals were not restored either, so they include uploads that the streams have lost.
    await request_reupload_except(store.records, settled_receipts)
    return in_doubt, sorted(lost_ids)


def _build_in_doubt_result(cause: str) -> FinalResult:
    return FinalResult(
        "in_doubt", (Diagnostic(LOST_INTERVAL_CODE, f"{cause} It may have been booked since."),)
    )


def _is_sent_by_cloud(documents: DocumentService, summary: Summary) -> bool:
    kinds = documents.context.store.kinds
    return summary.turnover is not None and summary.get_operator_rules(kinds).is_sent_by_cloud


async def _mark_in_doubt(
    documents: DocumentService, tenant: str, id: str, in_doubt_result: FinalResult, by: str
) -> ActionResult | None:
    uow, now = await documents.find_document(tenant, id), documents.context.clock()
    if uow is None:
        return None
    current = uow.document.current
    if current.terminal_event and current.terminal_event.outcome != "failed":
        return None
    # The first terminal event wins, so a "failed" one must be cleared by a retry first.
    reopen_events = [RequestRetried(at=now, by=by, reason="To park it")] if current.terminal_event else []
    in_doubt_events = (
        decisions.build_terminal_event(current.number, in_doubt_result, now),
        RequestCompleted(at=now, outcome="in_doubt"),
    )
    await documents.execute_command(uow, [*reopen_events, *in_doubt_events])
    await documents.release_document(uow)
    return ActionResult(id, "done", current.content.number)
