"""Counts the bytes of a store on the Azure emulators, which report no sizes themselves.

Cosmos DB: each item as compact UTF-8 JSON, and SYSTEM_PROPERTY_BYTES. Its index is an estimate from the
deployed indexing policy: every value in full, once for each index that has it, and INDEX_ENTRY_BYTES.
Table Storage: Microsoft's formula for an entity, in which text is UTF-16. Blobs: name and content.
"""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
from azure.cosmos import CosmosClient

from adapters.azure import layout
from simulators.azure_emulators import Emulators

SYSTEM_PROPERTY_BYTES = 100
"""`_rid`, `_etag` and `_ts` as JSON. The other system properties are derived from these."""
INDEX_ENTRY_BYTES = 8


def count_stored_bytes(emulators: Emulators) -> Counter[str]:
    sizes = Counter[str]()
    for table in layout.TABLES:
        sizes["tables"] += sum(
            map(_count_entity_bytes, emulators.tables.get_table_client(table).list_entities())
        )
    for blob in emulators.blobs.get_container_client(layout.BLOB_CONTAINER).list_blobs():
        sizes["blobs"] += 2 * len(blob.name) + blob.size
    with CosmosClient(emulators.cosmos_url, emulators.key, enable_endpoint_discovery=False) as client:
        (database,) = map(client.get_database_client, client.list_databases())
        for container in layout.CONTAINERS:
            for item in database.get_container_client(container["id"]).read_all_items():
                fields = {name: value for name, value in item.items() if not name.startswith("_")}
                sizes[container["id"]] += len(msgspec.json.encode(fields)) + SYSTEM_PROPERTY_BYTES
                sizes["estimated_index"] += _estimate_index_bytes(fields, container["indexingPolicy"])
    return sizes


def _count_entity_bytes(entity: Mapping[str, Any]) -> int:
    columns = dict(entity)
    key_length = len(columns.pop("PartitionKey")) + len(columns.pop("RowKey"))
    return 4 + 2 * key_length + sum(8 + 2 * len(name) + _count_value_bytes(columns[name]) for name in columns)


def _count_value_bytes(value: object) -> int:
    match value:
        case str():
            return 4 + 2 * len(value)
        case bytes():
            return 4 + len(value)
        case datetime():
            return 8
    return 4


def _estimate_index_bytes(item: Mapping[str, Any], policy: Mapping[str, Any]) -> int:
    paths = ["/id", *(index["path"] for index in policy["includedPaths"])]
    entries = [value for path in paths for value in _list_indexed_values(item, path)]
    entries += (
        b"".join(value for field in index for value in _list_indexed_values(item, field["path"]))
        for index in policy["compositeIndexes"]
    )
    return sum(len(entry) + INDEX_ENTRY_BYTES for entry in entries)


def _list_indexed_values(item: Mapping[str, Any], path: str) -> list[bytes]:
    value: Any = item
    for name in path.strip("/?[]").split("/"):
        value = value and value.get(name)
    return [str(element).encode() for element in (value if isinstance(value, list) else [value]) if element]
