"""Writes a document's row, commit and outputs in one transaction, so that a receipt needs only three."""

import sqlite3
from collections.abc import Sequence

from msgspec.structs import replace

from adapters.sqlite import intake
from adapters.sqlite.database import Database
from adapters.sqlite.projections import UPSERT_SQL, SqliteProjectionStore
from adapters.sqlite.streams import INSERT_COMMIT_SQL, SqliteEventStore
from domain.errors import ConcurrencyError, DocumentExistsError
from domain.workflow.events import Commit
from handlers.ports import IntakeRow
from projections.summary import Summary


class SqliteTransactions:
    """Builds every statement's values before the write, which runs under the lock that all workers share."""

    def __init__(
        self, database: Database, streams: SqliteEventStore, projections: SqliteProjectionStore
    ) -> None:
        self._database, self._streams, self._projections = database, streams, projections

    async def create_document(self, row: IntakeRow, commit: Commit) -> IntakeRow:
        row_values, commit_values = (
            intake.build_insert_values(row),
            self._streams.build_row(row.id, 1, commit),
        )

        def insert_document(connection: sqlite3.Connection) -> None:
            if not (
                connection.execute(intake.INSERT_SQL, row_values).rowcount
                and connection.execute(INSERT_COMMIT_SQL, commit_values).rowcount
            ):
                raise DocumentExistsError(row.id)

        await self._database.write(insert_document)
        return replace(row, etag=intake.FIRST_ETAG)

    async def update_document(
        self,
        old: IntakeRow,
        new: IntakeRow,
        commit: Commit,
        summary: Summary,
        deliveries: Sequence[IntakeRow],
    ) -> IntakeRow:
        row_values = intake.build_update_values(old, new)
        commit_values = self._streams.build_row(new.id, new.version, commit)
        summary_values = self._projections.build_row(summary)
        delivery_values = [intake.build_insert_values(delivery) for delivery in deliveries]

        def update_document(connection: sqlite3.Connection) -> None:
            if not (
                connection.execute(INSERT_COMMIT_SQL, commit_values).rowcount
                and connection.execute(intake.UPDATE_SQL, row_values).rowcount
            ):
                raise ConcurrencyError(f"Version {new.version} of {new.id} exists, or its row has changed.")
            connection.execute(UPSERT_SQL, summary_values)
            for values in delivery_values:
                connection.execute(intake.INSERT_SQL, values)

        await self._database.write(update_document)
        await self._projections.record_write()
        return replace(new, etag=intake.get_next_etag(old))
