"""Stores and reads each device's history. A page is an immutable record, and indexes have no gaps."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta
from itertools import batched, count, takewhile

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from domain.device_history import (
    ChainLink,
    HistoryAppend,
    HistoryCursor,
    HistoryDownload,
    HistoryEntry,
    InvoiceEntry,
    SaleEntry,
)
from domain.errors import ServiceUnavailableError
from domain.zatca.edge_invoice import get_received_invoices
from domain.zatca.metadata import read_invoice_metadata
from handlers.ports import KeyValueStore
from projections.kinds.reporting_status import build_reporting_status
from services.accounts import AccountRepository, ApiKey
from services.agent_checkpoint import record_unknown_cursor, remove_signature, sign_cursor
from services.device_id_keys import claim_id_key, format_device_key
from services.documents import DocumentService

MAX_DOWNLOAD_ENTRIES = 1000
"""A download ends with the page that reaches this count."""

_RECORD_KIND = "device-history"
_MAX_CONCURRENT_READS = 16
# An invoice is downloaded with its XML.
_INVOICE_WEIGHT = 20
_MAX_UPLOAD_DELAY = timedelta(days=1)


class _Page(Struct, frozen=True):
    at: datetime
    entries: list[HistoryEntry]


class _PageHeader(Struct, frozen=True):
    at: datetime


class DeviceHistory:
    def __init__(self, documents: DocumentService, accounts: AccountRepository, key: ApiKey) -> None:
        self._cipher = accounts.cipher
        self._documents, self._key, self._records = documents, key, documents.context.store.records
        self._prefix = format_device_key(key.tenant, key.environment, key.device)

    async def append_page(self, request: HistoryAppend) -> HistoryCursor | None:
        """Store the entries. Return the new cursor, or None if the device lacks an earlier page."""
        if request.id_key and not request.cursor.index:
            await claim_id_key(self._records, self._prefix, request.id_key)
        page = msgspec.json.encode(_Page(self._documents.context.clock(), request.entries))
        is_cursor_valid = await self._is_cursor_valid(request.cursor)
        index = request.cursor.index if is_cursor_valid else await _find_last_index(self._has_page, 0)
        while True:
            if index != request.cursor.index:
                await self._reject_second_id(request)
            if await self._records.claim_record(_RECORD_KIND, self._format_key(index + 1), page) == page:
                break
            index = await _find_last_index(self._has_page, index + 1)
        is_next_page = is_cursor_valid and index == request.cursor.index
        return await self._sign_cursor(_build_cursor(index + 1, page)) if is_next_page else None

    async def download_entries(self, cursor: HistoryCursor, since: datetime) -> HistoryDownload:
        """Return the entries after `cursor`, skipping the pages that were stored before `since`."""

        async def is_expired(index: int) -> bool:
            page = await self._read_page(index)
            return page is not None and msgspec.json.decode(page, type=_PageHeader).at < since

        start_index = cursor.index if await self._is_cursor_valid(cursor) else 0
        # The last expired page is included, so that the device learns that it has a history.
        index = max(start_index, await _find_last_index(is_expired, start_index) - 1)
        skipped_through = index if index > start_index else 0
        cursor = remove_signature(cursor) if start_index else HistoryCursor()
        entries: list[HistoryEntry] = []
        weight, read_count, is_complete = 0, 1, False
        while weight < MAX_DOWNLOAD_ENTRIES and not is_complete:
            results = await asyncio.gather(*map(self._read_page, range(index + 1, index + 1 + read_count)))
            for page in filter(None, takewhile(bool, results)):
                page_entries = msgspec.json.decode(page, type=_Page).entries
                entries += [await self._attach_invoice(entry) for entry in page_entries]
                weight += sum(_INVOICE_WEIGHT if type(entry) is InvoiceEntry else 1 for entry in page_entries)
                cursor = _build_cursor(index := index + 1, page)
                if weight >= MAX_DOWNLOAD_ENTRIES:
                    break
            else:
                is_complete = not all(results)
            read_count = min(2 * read_count, _MAX_CONCURRENT_READS)
        return HistoryDownload(
            await self._sign_cursor(cursor), entries, is_complete, skipped_through=skipped_through
        )

    async def _reject_second_id(self, request: HistoryAppend) -> None:
        """Raise if a page that the device lacks may give one of its sales another ID.

        A lost buffer's last upload can arrive after its successor has downloaded the history.
        """
        ids = {entry.request_hash: entry.receipt_id for entry in request.entries if type(entry) is SaleEntry}
        if not ids:
            return
        missing = await self.download_entries(
            request.cursor, self._documents.context.clock() - _MAX_UPLOAD_DELAY
        )
        if not missing.is_complete or any(
            ids.get(entry.request_hash, entry.receipt_id) != entry.receipt_id
            for entry in missing.entries
            if type(entry) is SaleEntry
        ):
            raise ServiceUnavailableError(
                "Another buffer of this device has uploaded since the last download."
            )

    async def _attach_invoice(self, entry: HistoryEntry) -> HistoryEntry:
        if not isinstance(entry, InvoiceEntry):
            return entry
        key = self._key
        uow = await self._documents.find_document(key.tenant, str(entry.invoice_id))
        # The device chose `invoice_id`, and may read only its own invoices.
        if (
            uow
            and (uow.document.origin.kind, uow.document.origin.environment) == ("invoice", key.environment)
            and read_invoice_metadata(uow.document.origin.content).edge_unit == key.device
        ):
            for received in get_received_invoices(uow.document).values():
                if received.invoice.hash == entry.link.hash:
                    status = build_reporting_status(uow.document, received.invoice)
                    return replace(entry, invoice=received.invoice, status=status)
        return entry

    async def _is_cursor_valid(self, cursor: HistoryCursor) -> bool:
        if not cursor.index:
            return True
        page = await self._read_page(cursor.index)
        if page is not None and _build_cursor(cursor.index, page) == remove_signature(cursor):
            return True
        await record_unknown_cursor(self._records, self._cipher.load_keys(), self._prefix, cursor)
        return False

    async def _sign_cursor(self, cursor: HistoryCursor) -> HistoryCursor:
        master_key = self._cipher.load_keys()[0]
        return await sign_cursor(self._records, master_key, self._prefix, cursor) if cursor.index else cursor

    async def _has_page(self, index: int) -> bool:
        return await self._read_page(index) is not None

    async def _read_page(self, index: int) -> bytes | None:
        return await self._records.get_record(_RECORD_KIND, self._format_key(index))

    def _format_key(self, index: int) -> str:
        return _format_page_key(self._prefix, index)


async def iter_stored_pages(records: KeyValueStore, device_key: str) -> AsyncIterator[list[HistoryEntry]]:
    """Yield the entries of each page of a device's history, in order."""
    for indexes in batched(count(1), _MAX_CONCURRENT_READS, strict=False):
        keys = (_format_page_key(device_key, index) for index in indexes)
        for page in await asyncio.gather(*(records.get_record(_RECORD_KIND, key) for key in keys)):
            if page is None:
                return
            yield msgspec.json.decode(page, type=_Page).entries


async def store_page(
    records: KeyValueStore, device_key: str, index: int, entries: list[HistoryEntry], now: datetime
) -> None:
    """Store page `index` while no worker is running."""
    page = msgspec.json.encode(_Page(now, entries))
    await records.claim_record(_RECORD_KIND, _format_page_key(device_key, index), page)


def _format_page_key(device_key: str, index: int) -> str:
    return f"{device_key}:{index:012d}"


async def find_chain_head(records: KeyValueStore, unit_id: str, after_icv: int) -> ChainLink | None:
    """Return the last verified link after `after_icv`. It covers invoices that have no history entry."""

    async def has_link(icv: int) -> bool:
        return await records.get_record("icv", f"{unit_id}:{icv}") is not None

    icv = await _find_last_index(has_link, after_icv)
    hash = await records.get_record("icv", f"{unit_id}:{icv}") if icv > after_icv else None
    return ChainLink(unit_id, icv, hash.decode()) if hash else None


async def _find_last_index(predicate: Callable[[int], Awaitable[bool]], start_index: int) -> int:
    """Return the end of the run after `start_index` for which `predicate` holds, by exponential search."""
    index, step = start_index, 1
    while await predicate(index + step):
        index, step = index + step, step * 2
    while step := step // 2:
        if await predicate(index + step):
            index += step
    return index


def _build_cursor(index: int, page: bytes) -> HistoryCursor:
    return HistoryCursor(index, hashlib.sha256(page).hexdigest()[:16])
