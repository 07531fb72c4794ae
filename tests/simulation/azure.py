"""In-memory fakes of the Cosmos DB and Table Storage SDK clients, for use under the real adapters."""

import asyncio
import operator
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from random import Random
from types import SimpleNamespace

from azure.core.exceptions import HttpResponseError, ServiceResponseError
from azure.data.tables import TableEntity

from adapters.azure import layout
from adapters.azure.chains import CosmosChainStore
from adapters.azure.container import CosmosContainer
from adapters.azure.store import create_azure_store
from fiscalflow.runtime.wiring import KINDS
from tests.simulation.chaos import crash_current_process

ENTRIES_PER_PARTITION = 3
REPLICA_LAG_SECONDS = 30

_QUERY_PATTERN = re.compile(r"SELECT (?:TOP (\d+) )?(.+?) FROM c WHERE (.+?)(?: ORDER BY (.+?))?\s*")
_OPERATORS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class FakeHttpError(HttpResponseError):
    def __init__(self, status):
        Exception.__init__(self, status)
        self.status_code = status


class AzureBackend:
    is_single_worker = False

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.partitions = defaultdict(dict)
        self.history, self.blobs = {}, {}
        self.etags = count(1)
        self.fault_free_store = _build_store(_FakeAccount(self, None))

    async def open_store(self, process):
        return _build_store(_FakeAccount(self, process))

    def reconnect(self):
        """Replace the fault-free store with one whose caches are empty."""
        self.fault_free_store = _build_store(_FakeAccount(self, None))

    def list_row_keys(self):
        return sorted(
            (tenant, key.removeprefix("doc:"))
            for (name, tenant), rows in self.partitions.items()
            for key in rows
            if name == layout.INTAKE_TABLE and key.startswith("doc:")
        )

    async def delete_projection(self, id):
        for (name, _), items in self.partitions.items():
            if name == layout.PROJECTIONS["id"]:
                items.pop(id, None)

    def close(self):
        pass


def _build_store(account):
    chains = CosmosContainer(account.get_container_client(layout.CHAINS["id"]), None)
    return replace(
        create_azure_store(account, account, account, KINDS),
        chains=CosmosChainStore(chains, ENTRIES_PER_PARTITION, Random(account.azure.scheduler.loop.time())),
    )


class _FakeAccount:
    """One process's connection. If `process` is None, it has no latency and no faults."""

    def __init__(self, azure, process):
        self.azure, self._scheduler, self._process = azure, azure.scheduler, process

    def get_table_client(self, name):
        return _FakeTable(self, name)

    def get_container_client(self, name):
        return _FakeContainer(self, name)

    async def inject_fault(self, injection_point="azure read"):
        """Draw a fault. Raise it if it is throttling, otherwise return it for the caller to apply."""
        if not self._process:
            return None
        self._process.raise_if_killed()
        fault = self._scheduler.draw_fault(injection_point)
        if fault == "Azure throttles":
            raise FakeHttpError(429)
        return fault

    async def execute_write(self, apply_write):
        if self._process:
            await self._scheduler.simulate_latency()
        fault = await self.inject_fault("azure write")
        if fault == "Azure's write applied late":
            self._scheduler.loop.call_later(
                self._scheduler.draw_delay_seconds(), _apply_without_response, apply_write
            )
            raise ServiceResponseError("timed out")
        if fault == "Azure's response lost":
            _apply_without_response(apply_write)
            raise ServiceResponseError("reset")
        result = apply_write()
        if fault:
            crash_current_process()
        return result


def _apply_without_response(apply_write):
    with suppress(FakeHttpError):
        apply_write()


class _FakeContainer:
    def __init__(self, account, id):
        self.id, self._account, self._azure = id, account, account.azure

    async def create_item(self, item, **options):
        def apply_write():
            stored = self._azure.partitions[self.id, item["pk"]].get(item["id"])
            if stored == item and self.id == layout.STREAMS["id"]:
                self._azure.scheduler.branch_counts["Azure: an append meets its own first try"] += 1
            if stored:
                raise FakeHttpError(409)
            self._put_item(item, None)

        await self._account.execute_write(apply_write)

    async def patch_item(self, id, partition, changes, filter_predicate, **options):
        def apply_write():
            if not (stored := self._azure.partitions[self.id, partition].get(id)):
                raise FakeHttpError(404)
            if not _matches_conditions(
                stored, _parse_conditions(filter_predicate.removeprefix("FROM c WHERE ")), {}
            ):
                raise FakeHttpError(412)
            self._put_item(stored | {patch["path"][1:]: patch["value"] for patch in changes}, stored)

        await self._account.execute_write(apply_write)

    async def delete_item(self, id, partition):
        self._azure.partitions[self.id, partition].pop(id, None)

    async def upload_blob(self, name, body, overwrite):
        self._azure.blobs[name] = body

    async def download_blob(self, name):
        if name not in self._azure.blobs:
            raise FakeHttpError(404)
        return SimpleNamespace(readall=partial(asyncio.sleep, 0, self._azure.blobs[name]))

    async def read_item(self, id, partition):
        if item := (await self._read_replica(partition)).get(id):
            return item
        raise FakeHttpError(404)

    async def query_items(self, sql, parameters, partition_key=None, **options):
        top, select, where, order = _QUERY_PATTERN.fullmatch(sql).groups()
        values = {parameter["name"]: parameter["value"] for parameter in parameters}
        if partition_key is None:
            partitions = (items for (id, _), items in self._azure.partitions.items() if id == self.id)
            items = [item for partition in partitions for item in partition.values()]
        else:
            items = (await self._read_replica(partition_key)).values()
        matches = [item for item in items if _matches_conditions(item, _parse_conditions(where), values)]
        if select == "VALUE COUNT(1)":
            yield len(matches)
            return
        if order:
            fields = re.findall(r"c\.(\w+)", order)
            matches.sort(key=operator.itemgetter(*fields), reverse=order.endswith("DESC"))
        for item in matches[: top and int(top)]:
            yield item

    def _put_item(self, item, previous_item):
        self._azure.partitions[self.id, item["pk"]][item["id"]] = item
        self._azure.history[self.id, item["pk"], item["id"]] = (
            self._azure.scheduler.loop.time(),
            previous_item,
        )

    async def _read_replica(self, partition):
        """Return a partition's items. A stale read may omit any recent write, regardless of write order."""
        is_stale, scheduler = await self._account.inject_fault(), self._azure.scheduler
        items = self._azure.partitions[self.id, partition]
        if not is_stale:
            return items
        await asyncio.sleep(0)
        visible_items = {}
        for id, item in items.items():
            written_at, previous_item = self._azure.history[self.id, partition, id]
            is_lagging = scheduler.loop.time() - written_at < REPLICA_LAG_SECONDS and scheduler.draw_bool(0.6)
            if visible_item := previous_item if is_lagging else item:
                visible_items[id] = visible_item
        return visible_items


@cache
def _parse_conditions(where):
    parts = (re.fullmatch(r"c\.(\w+) (\S+) (\S+)", part.strip()).groups() for part in where.split(" AND "))
    return [(field, _OPERATORS[symbol], value) for field, symbol, value in parts]


def _matches_conditions(item, conditions, values):
    return all(
        item.get(field) is not None and compare(item[field], values[value] if values else int(value))
        for field, compare, value in conditions
    )


class _FakeTable:
    """Table Storage is strongly consistent, so its reads are never stale."""

    def __init__(self, account, name):
        self.table_name, self._account, self._azure = name, account, account.azure

    async def get_entity(self, partition, key):
        await self._account.inject_fault("table read")
        if row := self._azure.partitions[self.table_name, partition].get(key):
            return row
        raise FakeHttpError(404)

    async def upsert_entity(self, columns, mode):
        await self.submit_transaction([("upsert", columns, {})])

    async def delete_entity(self, partition, key):
        self._azure.partitions[self.table_name, partition].pop(key, None)

    async def submit_transaction(self, operations):
        rows = self._azure.partitions[self.table_name, operations[0][1]["PartitionKey"]]

        def apply_write():
            for operation, columns, options in operations:
                stored = rows.get(columns["RowKey"])
                if operation == "create" and stored:
                    raise FakeHttpError(409)
                if operation in ("update", "delete") and not stored:
                    raise FakeHttpError(404)
                if "etag" in options and options["etag"] != stored.metadata["etag"]:
                    raise FakeHttpError(412)
            return [self._apply_operation(rows, operation, columns) for operation, columns, _ in operations]

        return await self._account.execute_write(apply_write)

    def _apply_operation(self, rows, operation, columns):
        if operation == "delete":
            del rows[columns["RowKey"]]
            return {}
        row = rows[columns["RowKey"]] = TableEntity(columns)
        row._metadata = {"etag": str(next(self._azure.etags))}
        return row.metadata

    def query_entities(self, filter, parameters, **options):
        return _SinglePageIterator(self._iter_range(**parameters))

    async def _iter_range(self, partition, start, end):
        await self._account.inject_fault("table read")
        rows = self._azure.partitions[self.table_name, partition]
        for row in [rows[key] for key in sorted(rows) if start <= key < end]:
            yield row


class _SinglePageIterator:
    continuation_token = None

    def __init__(self, rows):
        self._rows = rows

    def by_page(self, token):
        return self

    async def __anext__(self):
        return self._rows
