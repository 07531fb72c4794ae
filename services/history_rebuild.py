"""Adds the receipts that the streams have to the devices' histories that have lost them."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from domain.device_history import HistoryEntry, SaleEntry
from domain.russia.metadata import read_receipt_inputs, read_receipt_metadata
from domain.workflow.document import Document
from handlers.ports import KeyValueStore
from services.device_history import iter_stored_pages, store_page
from services.device_id_keys import claim_id_key, format_device_key
from services.scan import DiskIdSet

_ENTRIES_PER_PAGE = 100


@dataclass
class _Device:
    first_upload: tuple[datetime, str]
    """Its time and installation ID. A device's ID key is the installation ID of its first buffer."""
    page_count: int = 0
    missing_entries: list[HistoryEntry] = field(default_factory=list)


class HistoryRebuild:
    """It is idempotent. No worker may be running."""

    def __init__(self, records: KeyValueStore, now: datetime) -> None:
        self._records, self._stored_entries, self._now = records, DiskIdSet(), now
        self._devices: dict[str, _Device] = {}
        self._lock = asyncio.Lock()

    def close(self) -> None:
        self._stored_entries.close()

    async def add_receipt(self, document: Document) -> None:
        async with self._lock:
            await self._add_entry(document)

    async def _add_entry(self, document: Document) -> None:
        origin, metadata = document.origin, read_receipt_metadata(document.origin.content)
        if not metadata.installation:
            return
        device_key = format_device_key(origin.tenant, origin.environment, metadata.device)
        upload = origin.at, metadata.installation
        if not (device := self._devices.get(device_key)):
            device = self._devices[device_key] = _Device(upload, await self._index_history(device_key))
        device.first_upload = min(device.first_upload, upload)
        entry = SaleEntry(
            origin.content.number,
            UUID(origin.content.number),
            "cloud" if metadata.signer == "cloud" else "register",
            read_receipt_inputs(document).fiscal_doc,
        )
        if self._stored_entries.filter_absent(
            [_format_entry_key(device_key, entry, is_signed=bool(entry.fiscal_doc))]
        ):
            device.missing_entries.append(entry)
        if len(device.missing_entries) >= _ENTRIES_PER_PAGE:
            await self._store_missing_entries(device_key, device)

    async def flush_devices(self) -> None:
        """Store the remaining entries, and each ID key that was lost."""
        for device_key, device in self._devices.items():
            await claim_id_key(self._records, device_key, UUID(device.first_upload[1]))
            if device.missing_entries:
                await self._store_missing_entries(device_key, device)

    async def _index_history(self, device_key: str) -> int:
        """Add the sales of a device's history to `_stored_entries`, and return its page count."""
        page_count = 0
        async for entries in iter_stored_pages(self._records, device_key):
            page_count += 1
            self._stored_entries.add(
                _format_entry_key(device_key, entry, is_signed=is_signed)
                for entry in entries
                if isinstance(entry, SaleEntry)
                for is_signed in {False, bool(entry.fiscal_doc)}
            )
        return page_count

    async def _store_missing_entries(self, device_key: str, device: _Device) -> None:
        device.page_count += 1
        await store_page(self._records, device_key, device.page_count, device.missing_entries, self._now)
        device.missing_entries = []


def _format_entry_key(device_key: str, entry: SaleEntry, *, is_signed: bool) -> str:
    return f"{device_key}:{entry.receipt_id}:{is_signed}"
