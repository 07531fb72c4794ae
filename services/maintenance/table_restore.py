"""Brings a Table Storage that was emptied or rolled back level with the streams in Cosmos DB."""

import asyncio
from contextlib import closing, suppress
from datetime import timedelta
from itertools import batched

from msgspec.structs import replace

from domain.errors import ConcurrencyError
from domain.workflow.document import Status
from domain.workflow.events import Event
from handlers.ports import IntakeRow, RowStatus
from handlers.stored_document import StoredDocument
from services import scan
from services.accounts import list_tenants
from services.actions import MAX_CONCURRENT_ACTIONS
from services.arrivals import SequenceIndex, request_reupload_except
from services.container import Services
from services.document_reader import load_document_by_stream
from services.edge_units import restore_chain_links
from services.history_rebuild import HistoryRebuild
from services.invoice_series import restore_content_claim
from services.projection_repair import RebuildState, record_if_unreadable
from services.references.backfill import restart_backfill

RECENT_PERIOD = timedelta(days=7)
"""Of a document that changed within it, the webhooks are enqueued again and the shop repeats its upload."""

_INTAKE_PARTITION_KIND = "intake-partition"


class TableRestore:
    """It is idempotent, and no worker may be running. It raises no doubt, as the streams are whole."""

    def __init__(self, services: Services) -> None:
        self._accounts, self._store = services.accounts, services.documents.context.store
        self._webhooks = services.documents.context.webhooks
        self._now = services.documents.context.clock()
        self._state, self._settled_receipts = RebuildState(), SequenceIndex()
        self._projected_months: set[tuple[str, str, str]] = set()

    async def restore_tables(self) -> RebuildState:
        """Restore what the streams determine. Call `repair_damage` first, for the exported records."""
        records, state = self._store.records, self._state
        for tenant in await list_tenants(records):
            await records.put_record(_INTAKE_PARTITION_KIND, tenant.id, tenant.id.encode())
        with (
            closing(HistoryRebuild(records, self._now)) as histories,
            closing(scan.DiskIdSet()) as stream_ids,
        ):
            async for ids in scan.iter_stream_ids(self._store):
                for batch in batched(ids, MAX_CONCURRENT_ACTIONS, strict=False):
                    await asyncio.gather(
                        *(
                            record_if_unreadable(state, id, self._restore_document(id, histories))
                            for id in batch
                        )
                    )
                state.documents += len(ids)
                stream_ids.add(ids)
            async for keys in scan.iter_row_keys(self._store):
                tenant_by_id = {id: tenant for tenant, id in keys}
                for id in stream_ids.filter_absent(list(tenant_by_id)):
                    await record_if_unreadable(
                        state, id, self._add_pending_receipt(tenant_by_id[id], id, histories)
                    )
            await histories.flush_devices()
        # An upload restores a sale that existed only in its row, and its entry in the device's history.
        await request_reupload_except(records, self._settled_receipts)
        await restart_backfill(records)
        return state

    async def _restore_document(self, id: str, histories: HistoryRebuild) -> None:
        if not (stored := await load_document_by_stream(self._store, id)):
            return
        document, origin = stored.document, stored.document.origin
        await self._restore_row(stored)
        if stored.row and self._is_recent(document.last_event):
            await self._restore_deliveries(stored)
        if document.status is Status.CLEARED and not self._is_recent(document.last_event):
            self._settled_receipts.add_document(document)
        # Listings read only the months that a write has registered in Table Storage.
        if (month := (origin.tenant, origin.environment, stored.summary.position[:7])) not in (
            self._projected_months
        ):
            self._projected_months.add(month)
            await self._store.projections.put_summary(stored.summary, True)
        if origin.kind == "invoice":
            await restore_chain_links(self._store.records, document)
            await restore_content_claim(self._store.records, self._accounts, document)
        elif origin.kind == "receipt":
            await histories.add_receipt(document)

    async def _add_pending_receipt(self, tenant: str, id: str, histories: HistoryRebuild) -> None:
        """Add a receipt that has no stream yet, as its request is still in its row's command."""
        row = await self._store.intake.get_row(tenant, id)
        stored = StoredDocument(self._store.kinds, id, row, [])
        if stored.commits and stored.document.origin.kind == "receipt":
            await histories.add_receipt(stored.document)

    async def _restore_row(self, stored: StoredDocument) -> None:
        document, row, intake = stored.document, stored.row, self._store.intake
        if row is None:
            # From version 0, the workflow stores the document's outputs again, which is idempotent.
            origin = document.origin
            row = IntakeRow(
                origin.tenant, stored.id, origin.content.digest, RowStatus.UNPROCESSED, None, 0, None
            )
            if document.current.completed and not self._is_recent(document.last_event):
                status = RowStatus.PASS if document.status is Status.CLEARED else RowStatus.FAIL
                row = replace(row, status=status, version=len(stored.stream))
            await intake.add_row(row)
        elif not row.is_open and row.version < len(stored.stream):
            await intake.replace_row(row, replace(row, status=RowStatus.UNPROCESSED, lease_until=None))
        else:
            return
        self._state.repaired += 1

    async def _restore_deliveries(self, stored: StoredDocument) -> None:
        """Enqueue the webhooks that a surviving row has passed while their endpoint's record was lost."""
        for delivery in await self._webhooks.build_delivery_rows(stored.document, stored.stream, 0):
            # `_restore_row` adds the row of a delivery that has a stream.
            if not await self._store.streams.load_commits(delivery.id):
                with suppress(ConcurrencyError):
                    await self._store.intake.add_row(delivery)

    def _is_recent(self, event: Event) -> bool:
        return self._now - event.at < RECENT_PERIOD
