"""Exports the irreplaceable records to a blob, as Table Storage has no backup, and restores them."""

import msgspec

from adapters.azure.bodies import BlobStore
from adapters.azure.calls import check_format
from adapters.azure.layout import FORMAT_VERSION
from adapters.azure.records import TableKeyValueStore

EXPORT_BLOB_NAME = "records.json"

EXPORTED_KINDS = (
    "store",
    "tenant",
    "key",
    "setup",
    "onboarding",
    "unit-owner",
    "replaced-chain",
    "branding",
    "seller_inns",
    "shop_removal",
    "ended_sessions",
    "arrivals",
    "device-id-key",
    "chain-head",
    "intake-partition",
    "projection-partition",
)
"""The other kinds grow with the documents, so are too large for one blob."""


class _Export(msgspec.Struct):
    format: int
    records: dict[str, dict[str, bytes]]
    """The values by kind and key. Secrets are encrypted, as they are in the table."""


class AzureMaintenance:
    def __init__(self, records: TableKeyValueStore, blobs: BlobStore) -> None:
        self._records, self._blobs = records, blobs

    async def list_damage(self) -> list[str]:
        return [f"The {kind} record {key} is missing." for kind, key, _ in await self._list_missing_records()]

    async def get_known_damage(self) -> str:
        """Return "": an instance sees few documents, so on Azure damage is reported by the error log."""
        return ""

    async def repair_damage(self) -> int:
        missing_records = await self._list_missing_records()
        for kind, key, value in missing_records:
            await self._records.claim_record(kind, key, value)
        return len(missing_records)

    async def export_records(self, *, overwrite: bool = False) -> None:
        # The export keeps what the table lacks, or the first export after a loss would destroy it.
        previous = {} if overwrite else await self._read_export()
        records = {
            kind: previous.get(kind, {}) | await self._records.read_partition(kind) for kind in EXPORTED_KINDS
        }
        if records != previous:
            await self._blobs.put_named(
                EXPORT_BLOB_NAME, msgspec.json.encode(_Export(FORMAT_VERSION, records))
            )

    async def _list_missing_records(self) -> list[tuple[str, str, bytes]]:
        missing_records = []
        for kind, values in (await self._read_export()).items():
            stored_keys = set(await self._records.list_record_keys(kind))
            missing_records += [(kind, key, value) for key, value in values.items() if key not in stored_keys]
        return missing_records

    async def _read_export(self) -> dict[str, dict[str, bytes]]:
        if (body := await self._blobs.get_named(EXPORT_BLOB_NAME)) is None:
            return {}
        export = msgspec.json.decode(body, type=_Export)
        check_format(export.format, f"The blob {EXPORT_BLOB_NAME}")
        return export.records
