"""Intake rows in Table Storage, with a partition for each tenant.

`doc:<id>` always exists. It makes a second `add` fail, and holds the row once that is closed. `open:<id>`
holds the row while it is open, so discovery reads only that key range. One transaction moves a row between
the two. The key prefix determines whether a row is open, so a manual edit cannot hide it.
"""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from secrets import token_hex

from azure.core import MatchConditions
from azure.data.tables import TableEntity
from msgspec.structs import replace

from adapters.azure.partitions import PartitionRegistry
from adapters.azure.table import Columns, Operation, Table
from domain.errors import ConcurrencyError, ServiceUnavailableError
from handlers.ports import IntakeRow, RowStatus

log = logging.getLogger(__name__)

OPEN_PREFIX, DOCUMENT_PREFIX = "open:", "doc:"


class TableIntakeStore:
    """A row's `etag` is its key's prefix followed by the table's ETag."""

    def __init__(self, table: Table, tenants: PartitionRegistry) -> None:
        self._table = table
        self._tenants = tenants
        self._resume_keys: dict[str, str] = {}

    async def add_row(self, row: IntakeRow) -> IntakeRow:
        await self._tenants.register_partition(row.tenant)
        columns = await self._build_columns(row)
        stub: list[Operation] = [("create", await self._build_stub(row), {})] if row.is_open else []
        return await self._write_row(row, *stub, ("create", columns, {}))

    async def get_row(self, tenant: str, id: str) -> IntakeRow | None:
        # Two point reads, because a filter with `or` would scan the partition.
        previous_etag = None
        while not (entity := await self._table.get(tenant, OPEN_PREFIX + id)):
            entity = await self._table.get(tenant, DOCUMENT_PREFIX + id)
            # A stub means that the row was reopened between the reads or, if unchanged, deleted manually.
            if entity is None or "Status" in entity or entity.metadata["etag"] == previous_etag:
                break
            previous_etag = entity.metadata["etag"]
        return await self._parse_row(entity) if entity else None

    async def replace_row(self, old: IntakeRow, new: IntakeRow) -> IntakeRow:
        columns, (prefix, _, etag) = await self._build_columns(new), old.etag.partition(":")
        was_open = f"{prefix}:" == OPEN_PREFIX
        if_match = {"etag": etag, "match_condition": MatchConditions.IfNotModified}
        overwrite = {"mode": "replace"}
        if was_open == new.is_open:
            return await self._write_row(new, ("update", columns, overwrite | if_match))
        if was_open:
            keys = {"PartitionKey": old.tenant, "RowKey": OPEN_PREFIX + old.id}
            return await self._write_row(new, ("delete", keys, if_match), ("upsert", columns, overwrite))
        stub = await self._build_stub(new)
        return await self._write_row(new, ("update", stub, overwrite | if_match), ("create", columns, {}))

    async def list_tenants(self) -> list[str]:
        return await self._tenants.list_names()

    async def list_due(self, tenant: str, now: datetime, limit: int) -> list[IntakeRow]:
        """Return due rows. Leases are compared here, as a server filter skips a missing or mistyped value."""
        rows: list[IntakeRow] = []
        async with aclosing(self._iter_open_rows(tenant)) as open_rows:
            async for entity in open_rows:
                if len(rows) == limit:
                    self._resume_keys[tenant] = entity["RowKey"]
                    break
                if (_parse_lease(entity) or now) <= now:
                    try:
                        rows.append(await self._parse_row(entity))
                    except (ServiceUnavailableError, LookupError, TypeError, ValueError) as error:
                        log.error("The intake row %s cannot be read: %r", entity["RowKey"], error)
        return rows

    async def list_deferred(self, tenant: str, after: datetime) -> list[IntakeRow]:
        rows = []
        async for entity in self._iter_open_rows(tenant):
            if (_parse_lease(entity) or after) > after:
                with suppress(LookupError, TypeError, ValueError):  # list_due reports it.
                    rows.append(await self._parse_row(entity))
        return rows

    async def delete_row(self, row: IntakeRow) -> None:
        for prefix in (OPEN_PREFIX, DOCUMENT_PREFIX):
            await self._table.delete(row.tenant, prefix + row.id)

    async def scan_keys(self, after: tuple[str, str], limit: int) -> list[tuple[str, str]]:
        for tenant in await self.list_tenants():
            start = DOCUMENT_PREFIX + (after[1] + " " if tenant == after[0] else "")
            token, has_more = None, tenant >= after[0]
            while has_more:
                rows, token = await self._table.read_page(tenant, start, DOCUMENT_PREFIX + "~", token)
                if rows:
                    return [(tenant, row["RowKey"].removeprefix(DOCUMENT_PREFIX)) for row in rows[:limit]]
                has_more = bool(token)
        return []

    async def _iter_open_rows(self, tenant: str) -> AsyncGenerator[TableEntity]:
        """Yield each open row once, wrapping from the resume key, so batches do not reread a backlog."""
        start = self._resume_keys.pop(tenant, OPEN_PREFIX)
        for low, high in ((start, OPEN_PREFIX + "~"), (OPEN_PREFIX, start)):
            token, has_more = None, low < high
            while has_more:
                rows, token = await self._table.read_page(tenant, low, high, token)
                has_more = bool(token)
                for row in rows:
                    yield row

    async def _write_row(self, row: IntakeRow, *operations: Operation) -> IntakeRow:
        """Submit `operations` as one transaction. The last one must write `row`."""
        columns = operations[-1][1]
        try:
            etag = (await self._table.submit_transaction(*operations))[-1]
        except ConcurrencyError:
            stored = await self._table.get(row.tenant, columns["RowKey"])
            if not stored or stored.get("Writer") != columns["Writer"]:
                raise ConcurrencyError(f"Write conflict on the intake row of {row.id}.") from None
            etag = str(stored.metadata["etag"])
        return replace(row, etag=_get_key_prefix(row) + etag)

    async def _build_columns(self, row: IntakeRow) -> Columns:
        return await self._table.build_columns(row.tenant, _get_key_prefix(row) + row.id, row.command) | {
            "Digest": row.digest,
            "Version": row.version,
            "Status": row.status.value,
            "Writer": token_hex(8),
            **({"LeaseUntilUtc": row.lease_until} if row.lease_until else {}),
        }

    async def _build_stub(self, row: IntakeRow) -> Columns:
        columns = await self._table.build_columns(row.tenant, DOCUMENT_PREFIX + row.id)
        return columns | {"Digest": row.digest, "Version": row.version}

    async def _parse_row(self, entity: TableEntity) -> IntakeRow:
        command = await self._table.read_body(entity)
        prefix, _, id = entity["RowKey"].partition(":")
        valid_statuses = (
            (RowStatus.IN_PROGRESS,) if f"{prefix}:" == OPEN_PREFIX else (RowStatus.PASS, RowStatus.FAIL)
        )
        # Any other status is a manual edit, and requeues the row.
        status = (
            RowStatus(entity["Status"]) if entity.get("Status") in valid_statuses else RowStatus.UNPROCESSED
        )
        etag = f"{prefix}:{entity.metadata['etag']}"
        return IntakeRow(
            entity["PartitionKey"],
            id,
            entity["Digest"],
            status,
            _parse_lease(entity),
            int(entity["Version"]),
            command,
            etag,
        )


def _get_key_prefix(row: IntakeRow) -> str:
    return OPEN_PREFIX if row.is_open else DOCUMENT_PREFIX


def _parse_lease(entity: TableEntity) -> datetime | None:
    """Parse the lease, which a manual edit may have made a string. An invalid value means "due now"."""
    lease = entity.get("LeaseUntilUtc")
    if isinstance(lease, datetime | str):
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(str(lease).strip())
            return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return None
