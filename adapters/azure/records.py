"""The key-value store in Table Storage."""

from azure.core import MatchConditions

from adapters.azure.table import Table
from domain.errors import ConcurrencyError, ServiceUnavailableError
from handlers.ports import RecordVersion


class TableKeyValueStore:
    """Uses one partition for each record kind."""

    def __init__(self, table: Table) -> None:
        self._table = table

    async def get_record(self, kind: str, key: str) -> bytes | None:
        value, _ = await self.get_versioned(kind, key)
        return value

    async def get_versioned(self, kind: str, key: str) -> tuple[bytes | None, RecordVersion | None]:
        row = await self._table.get(kind, key)
        return (await self._table.read_body(row) or b"", row.metadata["etag"]) if row else (None, None)

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        await self._table.put(await self._table.build_columns(kind, key, value))

    async def compare_and_swap(
        self, kind: str, key: str, expected_version: RecordVersion | None, value: bytes
    ) -> None:
        columns = await self._table.build_columns(kind, key, value)
        if expected_version is None:
            await self._table.submit_transaction(("create", columns, {}))
        else:
            condition = {"etag": expected_version, "match_condition": MatchConditions.IfNotModified}
            await self._table.submit_transaction(("update", columns, {"mode": "replace", **condition}))

    async def claim_record(self, kind: str, key: str, value: bytes) -> bytes:
        try:
            await self.compare_and_swap(kind, key, None, value)
        except ConcurrencyError:
            if (stored_value := await self.get_record(kind, key)) is None:
                raise ServiceUnavailableError(
                    f"The {kind} record {key} exists, but could not be read."
                ) from None
            return stored_value
        return value

    async def scan_records(self, kind: str, prefix: str = "") -> list[bytes]:
        return [await self._table.read_body(row) or b"" for row in await self._table.scan(kind, prefix)]

    async def list_record_keys(self, kind: str) -> list[str]:
        return [row["RowKey"] for row in await self._table.scan(kind)]

    async def delete_record(self, kind: str, key: str) -> None:
        await self._table.delete(kind, key)

    async def read_partition(self, kind: str) -> dict[str, bytes]:
        return {
            row["RowKey"]: await self._table.read_body(row) or b"" for row in await self._table.scan(kind)
        }
