"""The resources that a deployment must create. The adapters create none, so the app needs no such role."""

from collections.abc import Mapping, Sequence
from typing import Any

from projections.processing_state import IndexKeys

FORMAT_VERSION = 2
"""Stored in every row and item."""

INTAKE_TABLE = "intake"
RECORDS_TABLE = "records"
TABLES = (INTAKE_TABLE, RECORDS_TABLE)

BLOB_CONTAINER = "bodies"

PARTITION_KEY = "/pk"


_RANGE_KEYS = ("tally", "open_since", "open_due", "stuck_due", "outage", "backdated")
PROJECTION_ORDERS = {
    "ascending": [
        ("pk", "id"),
        ("pk", "kind", "position"),
        *(("pk", "kind", f"keys/{key}") for key in _RANGE_KEYS),
    ],
    "descending": [
        ("pk", "kind", "position"),
        *(("pk", "kind", field, "position") for field in ("number", "keys/state", "keys/place", "status")),
    ],
}
"""The composite indexes: a query's equality filters, then its sort key. ORDER BY must list all of them."""


def _build_container_definition(
    name: str, *indexed_fields: str, sort_orders: Mapping[str, Sequence[Sequence[str]]] | None = None
) -> dict[str, Any]:
    """Return a Cosmos DB container definition. Each index adds to the cost of every write."""
    return {
        "id": name,
        "partitionKey": {"paths": [PARTITION_KEY], "kind": "Hash", "version": 2},
        "indexingPolicy": {
            "indexingMode": "consistent",
            "automatic": True,
            "includedPaths": [{"path": f"/{field}/?"} for field in ("pk", *indexed_fields)],
            "excludedPaths": [{"path": "/*"}],
            "compositeIndexes": [
                [{"path": f"/{field}", "order": order} for field in fields]
                for order, indexes in (sort_orders or {}).items()
                for fields in indexes
            ],
        },
    }


STREAMS = _build_container_definition("streams")
CHAINS = _build_container_definition("chains", "counter")
_KEY_PATHS = (f"keys/{name}" for name in (*IndexKeys.__struct_encode_fields__, "terms/[]"))
PROJECTIONS = _build_container_definition(
    "projections",
    "format",
    "kind",
    "status",
    "number",
    "position",
    *_KEY_PATHS,
    sort_orders=PROJECTION_ORDERS,
)
CONTAINERS = (STREAMS, CHAINS, PROJECTIONS)
