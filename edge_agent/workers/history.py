"""Keeps the buffer level with its device's history in the cloud."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial

from domain.device_history import MAX_HISTORY_DAYS, HistoryAppend, HistoryCursor
from domain.edge_protocol import BufferOwner
from domain.zatca.unit_protocol import ChainHead
from edge_agent.cloud_client import CloudClient, RouteNotFoundError
from edge_agent.storage.buffer import Buffer
from edge_agent.storage.history import AppendProgress, HistoryStore
from edge_agent.storage.receipt import BufferedReceipt
from edge_agent.storage.recovery_state import read_recovery_state


class HistorySync:
    def __init__(self, buffer: Buffer, cloud: CloudClient, keep_days: int) -> None:
        self.is_current = False
        """Nothing is uploaded while this is False: a resent sale must get its first ID before that."""
        self.first_attempt_event = asyncio.Event()
        """Set unless the first download of a running agent is in progress."""
        self.first_attempt_event.set()
        self.get_chain_head: Callable[[], ChainHead | None] = lambda: None
        self.on_download: Callable[[], None] = lambda: None
        self._buffer, self._cloud, self._keep_days = buffer, cloud, keep_days
        self._store, self._has_route = HistoryStore(buffer), False

    async def download_missing(self, owner: BufferOwner) -> None:
        try:
            while not self.is_current:
                download = await self._cloud.download_history(
                    self._get_cursor(), self._keep_days, self.get_chain_head()
                )
                predecessor = read_recovery_state(self._buffer.database).predecessor
                id_key = (predecessor.id_key if predecessor.owner == owner else None) or download.id_key
                if download.entries or id_key:
                    await self._buffer.bind_owner(owner)
                if id_key:
                    await self._store.adopt_id_key(id_key)
                await self._store.import_entries(download, owner)
                self.is_current = download.is_complete
            self._has_route = True
        except RouteNotFoundError:
            # An earlier release of the cloud stores no history.
            self.is_current, self._has_route = True, False
        self.on_download()

    @property
    def has_skipped_pages(self) -> bool:
        """False for an edge unit: the cloud recognises its resend by the invoice's ID."""
        is_skipped = read_recovery_state(self._buffer.database).encoded_skipped_pages
        return bool(is_skipped and self.is_current and self._has_route and not self._buffer.has_invoices())

    async def download_skipped(self) -> None:
        """Download the next pages that precede `keep_days`, as a key never expires in an intact buffer."""
        if pages := read_recovery_state(self._buffer.database).skipped_pages:
            download = await self._cloud.download_history(pages.cursor, MAX_HISTORY_DAYS, None)
            await self._store.import_skipped_entries(download, pages.last_index)

    async def fix_id_key(self) -> None:
        """Call before each upload: an ID that the cloud may have must never change."""
        await self._store.adopt_id_key(self._buffer.id_key)

    def build_append(self, receipts: list[BufferedReceipt]) -> tuple[HistoryAppend | None, AppendProgress]:
        """Return the page for an upload of `receipts`, and what else it contains."""
        state, cash_entries = read_recovery_state(self._buffer.database), self._store.build_cash_entries()
        backfill = self._store.build_backfill_entries(state.backfill_through if self._has_route else 0)
        entries = [*backfill.values(), *self._store.build_receipt_entries(receipts), *cash_entries.values()]
        return (
            HistoryAppend(state.cursor, entries, self._buffer.id_key) if entries else None,
            AppendProgress(tuple(cash_entries), min(backfill) - 1 if backfill else None),
        )

    def build_append_update(
        self, cursor: HistoryCursor | None, progress: AppendProgress
    ) -> Callable[[sqlite3.Connection], None]:
        """Return the write that records a stored page. Without `cursor`, earlier pages are missing here."""
        self.is_current = cursor is not None
        return partial(self._store.record_append, cursor, progress)

    def _get_cursor(self) -> HistoryCursor:
        return read_recovery_state(self._buffer.database).cursor
