"""Access to one Table Storage table, in which each row has a format version and at most one body."""

from collections.abc import Mapping
from typing import Any

from azure.data.tables import TableEntity
from azure.data.tables.aio import TableClient

from adapters.azure.bodies import BlobStore
from adapters.azure.calls import EntityNotFoundError, call_azure, check_format
from adapters.azure.layout import FORMAT_VERSION

MAX_INLINE_BYTES = 48_000
"""A property holds 64 KiB, and this much fits even as base64."""

PAGE_ROWS = 250

Columns = dict[str, Any]
Operation = tuple[str, Columns, Mapping[str, Any]]


class Table:
    def __init__(self, client: TableClient, blobs: BlobStore) -> None:
        self._client = client
        self._blobs = blobs
        self._name = f"The table {client.table_name}"

    async def build_columns(self, partition: str, key: str, body: bytes | None = None) -> Columns:
        columns: Columns = {"PartitionKey": partition, "RowKey": key, "Format": FORMAT_VERSION}
        if body is not None and len(body) > MAX_INLINE_BYTES:
            columns["Blob"] = await self._blobs.put(body)
        elif body is not None:
            columns["Body"] = body
        return columns

    async def read_body(self, row: TableEntity) -> bytes | None:
        check_format(row.get("Format", FORMAT_VERSION), f"The row {row['RowKey']}")
        return await self._blobs.get(row["Blob"]) if "Blob" in row else row.get("Body")

    async def get(self, partition: str, key: str) -> TableEntity | None:
        try:
            return await call_azure(self._name, lambda: self._client.get_entity(partition, key))
        except EntityNotFoundError:
            return None

    async def put(self, columns: Columns) -> None:
        await call_azure(self._name, lambda: self._client.upsert_entity(columns, mode="replace"))

    async def delete(self, partition: str, key: str) -> None:
        await call_azure(self._name, lambda: self._client.delete_entity(partition, key))

    async def submit_transaction(self, *operations: Operation) -> list[str]:
        """Apply `operations` atomically in one partition. Return an ETag for each row that remains."""
        responses = await call_azure(self._name, lambda: self._client.submit_transaction(operations))
        return [response.get("etag", "") for response in responses]

    async def read_page(
        self, partition: str, start: str, end: str, token: Any = None
    ) -> tuple[list[TableEntity], Any]:
        """Return the rows in [`start`, `end`) and a continuation token. An empty page may have a token."""

        async def fetch_page() -> tuple[list[TableEntity], Any]:
            pages: Any = self._client.query_entities(
                "PartitionKey eq @partition and RowKey ge @start and RowKey lt @end",
                parameters={"partition": partition, "start": start, "end": end},
                results_per_page=PAGE_ROWS,
            ).by_page(token)
            return [row async for row in await anext(pages)], pages.continuation_token

        return await call_azure(self._name, fetch_page)

    async def scan(self, partition: str, prefix: str = "") -> list[TableEntity]:
        rows, token = await self.read_page(partition, prefix, prefix + "~")
        while token:
            page_rows, token = await self.read_page(partition, prefix, prefix + "~", token)
            rows += page_rows
        return rows
