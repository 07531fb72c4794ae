"""Intake rows in SQLite."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from adapters.compression.codec import compress_value, decompress_value
from adapters.sqlite.database import Database
from domain.errors import ConcurrencyError
from handlers.ports import IntakeRow, RowStatus

_COLUMNS = "Tenant, Id, Digest, Status, LeaseUntilUtc, Version, Command, ETag"
_SELECT_SQL = f"SELECT {_COLUMNS.replace('Command', 'CAST(Command AS BLOB)')} FROM intake"
_OPEN_CONDITION = "Status IN ('Unprocessed', 'InProgress')"

FIRST_ETAG = "1"
INSERT_SQL = (
    f"INSERT INTO intake ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, {FIRST_ETAG}) ON CONFLICT DO NOTHING"
)
UPDATE_SQL = (
    "UPDATE intake SET Status = ?, LeaseUntilUtc = ?, Version = ?, Command = ?, ETag = ETag + 1"
    " WHERE Id = ? AND ETag = ?"
)


class SqliteIntakeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add_row(self, row: IntakeRow) -> IntakeRow:
        if not await self._database.execute(INSERT_SQL, build_insert_values(row)):
            raise ConcurrencyError(f"The intake row of {row.id} already exists.")
        return replace(row, etag=FIRST_ETAG)

    async def get_row(self, tenant: str, id: str) -> IntakeRow | None:
        rows = self._database.read(f"{_SELECT_SQL} WHERE Id = ? AND Tenant = ?", (id, tenant))
        return _parse_row(*rows[0]) if rows else None

    async def replace_row(self, old: IntakeRow, new: IntakeRow) -> IntakeRow:
        if not await self._database.execute(UPDATE_SQL, build_update_values(old, new)):
            raise ConcurrencyError(f"The intake row of {old.id} no longer has ETag {old.etag}.")
        return replace(new, etag=get_next_etag(old))

    async def list_tenants(self) -> list[str]:
        # A skip scan over the index; DISTINCT would read the entire backlog.
        tenants, last_tenant = [], ""
        sql = f"SELECT min(Tenant) FROM intake WHERE {_OPEN_CONDITION} AND Tenant > ?"
        while last_tenant := self._database.read(sql, (last_tenant,))[0][0]:
            tenants.append(last_tenant)
        return tenants

    async def list_due(self, tenant: str, now: datetime, limit: int) -> list[IntakeRow]:
        rows = self._database.read(
            f"{_SELECT_SQL} WHERE {_OPEN_CONDITION} AND Tenant = ? AND "
            "coalesce(LeaseUntilUtc, '') <= ?"
            " ORDER BY coalesce(LeaseUntilUtc, '') LIMIT ?",
            (tenant, _format_time(now), limit),
        )
        return [_parse_row(*columns) for columns in rows]

    async def list_deferred(self, tenant: str, after: datetime) -> list[IntakeRow]:
        rows = self._database.read(
            f"{_SELECT_SQL} WHERE {_OPEN_CONDITION} AND Tenant = ? AND coalesce(LeaseUntilUtc, '') > ?",
            (tenant, _format_time(after)),
        )
        return [_parse_row(*columns) for columns in rows]

    async def delete_row(self, row: IntakeRow) -> None:
        await self._database.execute("DELETE FROM intake WHERE Id = ?", (row.id,))

    async def scan_keys(self, after: tuple[str, str], limit: int) -> list[tuple[str, str]]:
        # In arrival order, so that a rebuild appends to the projections' indexes.
        sql = (
            "SELECT Tenant, Id FROM intake WHERE rowid > coalesce((SELECT rowid FROM intake WHERE Id = ?), 0)"
            " ORDER BY rowid LIMIT ?"
        )
        return self._database.read(sql, (after[1], limit))

    async def clear_leases(self) -> None:
        """Make all InProgress rows due, after a worker has exited. A live send keeps its stream's lease."""
        await self._database.execute(
            "UPDATE intake SET LeaseUntilUtc = NULL, "
            f"ETag = ETag + 1 WHERE {_OPEN_CONDITION} AND Status = 'InProgress'"
        )


def build_insert_values(row: IntakeRow) -> tuple[object, ...]:
    return (
        row.tenant,
        row.id,
        row.digest,
        row.status.value,
        _format_time(row.lease_until),
        row.version,
        _compress_command(row),
    )


def build_update_values(old: IntakeRow, new: IntakeRow) -> tuple[object, ...]:
    lease, command = _format_time(new.lease_until), _compress_command(new)
    return new.status.value, lease, new.version, command, old.id, int(old.etag)


def get_next_etag(row: IntakeRow) -> str:
    return str(int(row.etag) + 1)


def _compress_command(row: IntakeRow) -> bytes | None:
    """SQLite does not reuse the space that a command leaves in its page, so a smaller one wastes less."""
    return row.command and compress_value(row.command)


def _format_time(timestamp: datetime | None) -> str | None:
    return timestamp.astimezone(UTC).isoformat(timespec="microseconds") if timestamp else None


def _parse_row(tenant: str, id: str, digest: str, status: str, lease: str | None, *rest: Any) -> IntakeRow:
    version, command, etag = rest
    lease_until = None
    with suppress(ValueError):  # An invalid, manually edited timestamp means "due now".
        lease_until = datetime.fromisoformat(lease or "").replace(tzinfo=UTC)
    if command:
        # A damaged command must fail when its document is loaded, and not stop the listing of other rows.
        with suppress(ValueError):
            command = decompress_value(command)
    return IntakeRow(tenant, id, digest, RowStatus(status), lease_until, version, command, str(etag))
