"""Access to one Cosmos DB container, in which each item has a format version and one body.

A body is the base64 of a compressed value. In format 1 it is JSON in a string.
"""

from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from azure.cosmos.aio import ContainerProxy

from adapters.azure.bodies import BlobStore
from adapters.azure.calls import BadRequestError, EntityNotFoundError, call_azure, check_format
from adapters.azure.layout import FORMAT_VERSION
from domain.errors import ServiceUnavailableError

MAX_INLINE_BYTES = 128 * 1024
PAGE_ITEMS = 1000

STALE_READ_DELAYS_SECONDS = (0, 0.005, 0.02, 0.05, 0.1, 0.3, 1)
"""The delay before each read of an item that is known to exist, but that a replica may not have yet."""

Item = dict[str, Any]


class CosmosContainer:
    def __init__(self, proxy: ContainerProxy, blobs: BlobStore) -> None:
        self._proxy = proxy
        self._blobs = blobs
        self._name = f"The Cosmos DB container {proxy.id}"

    async def build_item(
        self, partition: str, id: str, body: bytes, max_inline_bytes: int | None = None
    ) -> Item:
        item = {"id": id, "pk": partition, "format": FORMAT_VERSION}
        if len(body) > (max_inline_bytes or MAX_INLINE_BYTES):
            return item | {"blob": await self._blobs.put(body)}
        return item | {"body": b64encode(body).decode()}

    async def read_body(self, item: Item) -> bytes:
        """Return the body that `build_item` was given. Raise ValueError if its base64 is invalid."""
        if item.get("blob"):
            return await self._blobs.get(item["blob"])
        text = item.get("body") or ""
        return text.encode() if text.startswith(("[", "{")) else b64decode(text, validate=True)

    async def create(self, item: Item) -> None:
        await self._call_container(lambda: self._proxy.create_item(item, no_response=True))

    async def update(self, item: Item, condition: str) -> None:
        """Set the fields of `item` if the stored item meets `condition`, or raise ConcurrencyError."""
        item = {"body": None, "blob": None} | item  # The stored item may have the other one.
        fields = (field for field in item if field not in ("id", "pk"))
        changes = [{"op": "set", "path": f"/{field}", "value": item[field]} for field in fields]
        where = f"FROM c WHERE c.format <= {FORMAT_VERSION} AND {condition}"
        await call_azure(
            self._name,
            lambda: self._proxy.patch_item(
                item["id"], item["pk"], changes, filter_predicate=where, no_response=True
            ),
        )

    async def get(self, partition: str, id: str) -> Item | None:
        try:
            return self._check_item_format(
                await call_azure(self._name, lambda: self._proxy.read_item(id, partition))
            )
        except EntityNotFoundError:
            return None

    async def query(self, partition: str, select: str, clauses: str = "", **values: object) -> list[Item]:
        """Query `partition`. `clauses` continues the WHERE clause; `select` must include `format`.

        `clauses` must have an equality filter on each ORDER BY field but the last.
        """
        sql = f"SELECT {select} FROM c WHERE c.pk = @pk {clauses}"
        try:
            items = await self._execute_query(partition, sql, values)
        except BadRequestError:
            # After an upgrade, a composite index is unusable until it is built. The last field's own index
            # gives the same order, for more request units.
            unordered_sql, _, sort_fields = sql.partition("ORDER BY ")
            if "," not in sort_fields:
                raise
            last_field = sort_fields.rpartition(", ")[2]
            items = await self._execute_query(partition, f"{unordered_sql}ORDER BY {last_field}", values)
        return [self._check_item_format(item) for item in items]

    async def _execute_query(self, partition: str, sql: str, values: dict[str, object]) -> list[Any]:
        parameters = [
            {"name": f"@{name}", "value": value} for name, value in (values | {"pk": partition}).items()
        ]

        async def fetch_items() -> list[Item]:
            items = self._proxy.query_items(
                sql, parameters=parameters, partition_key=partition, max_item_count=PAGE_ITEMS
            )
            return [item async for item in items]

        return await self._call_container(fetch_items)

    async def count(self, partition: str, clauses: str, **values: object) -> int:
        return sum(
            await self._execute_query(
                partition, f"SELECT VALUE COUNT(1) FROM c WHERE c.pk = @pk {clauses}", values
            )
        )

    async def query_all_partitions(self, value: str, condition: str) -> list[Any]:
        """Select `value` where `condition` holds. This is a cross-partition query, for reports only."""

        async def fetch_values() -> list[Any]:
            sql = f"SELECT VALUE {value} FROM c WHERE {condition}"
            return [result async for result in self._proxy.query_items(sql)]

        return await self._call_container(fetch_values)

    async def list_partitions(self, after: str, limit: int) -> list[str]:
        """Return sorted partition keys. This is a cross-partition query, for operator commands only."""
        sql = f"SELECT TOP {limit} c.pk FROM c WHERE c.pk > @after ORDER BY c.pk"

        async def fetch_keys() -> list[str]:
            items = self._proxy.query_items(sql, parameters=[{"name": "@after", "value": after}])
            return [item["pk"] async for item in items]

        return list(dict.fromkeys(await self._call_container(fetch_keys)))

    async def delete(self, partition: str, id: str) -> None:
        with suppress(EntityNotFoundError):
            await call_azure(self._name, lambda: self._proxy.delete_item(id, partition))

    async def _call_container[T](self, request: Callable[[], Awaitable[T]]) -> T:
        """Call a `request` that addresses no item, for which a 404 means that the container is missing."""
        try:
            return await call_azure(self._name, request)
        except EntityNotFoundError:
            raise ServiceUnavailableError(
                f"{self._name} does not exist. Deploy the infrastructure first."
            ) from None

    def _check_item_format(self, item: Item) -> Item:
        check_format(item["format"], f"An item in {self._proxy.id}")
        return item
