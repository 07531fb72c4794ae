"""The real SQLite store, with injected disk-full errors and crashes during commits."""

import sqlite3
from importlib.resources import files

from adapters.sqlite.database import Database
from adapters.sqlite.store import FORMAT_VERSION, create_sqlite_store
from fiscalflow.runtime.wiring import KINDS
from tests.simulation.chaos import crash_current_process

SCHEMA = files("adapters.sqlite").joinpath("schema.sql").read_text()


async def _commit_inline(commit):
    commit()


def open_fault_free_database(path, schema=SCHEMA, version=FORMAT_VERSION):
    return Database(path, schema, version, _commit_inline)


def open_faulty_database(scheduler, process, path, schema=SCHEMA, version=FORMAT_VERSION):
    async def commit_with_faults(commit):
        await scheduler.simulate_latency()
        process.raise_if_killed()
        fault = scheduler.draw_fault("disk")
        if fault == "crash before a commit":
            crash_current_process()
        if fault == "disk full":
            raise sqlite3.OperationalError("database or disk is full")
        commit()
        if fault == "crash after a commit":
            crash_current_process()
        if fault == "commit applied but reported as failed":
            raise sqlite3.OperationalError("disk I/O error")

    database = Database(path, schema, version, commit_with_faults)
    process.exit_callbacks.append(lambda: abort_database(database))
    return database


def abort_database(database):
    """Close the connections as a process exit does, discarding uncommitted writes."""
    database._reader.close()
    database._writer.close()
    database._write_lock.close()


class SqliteBackend:
    is_single_worker = True

    def __init__(self, scheduler, path):
        self._scheduler, self._path = scheduler, path
        self.database = open_fault_free_database(path)
        self.fault_free_store = create_sqlite_store(self.database, KINDS)

    async def open_store(self, process):
        return create_sqlite_store(open_faulty_database(self._scheduler, process, self._path), KINDS)

    def list_row_keys(self):
        return self.database.read("SELECT Tenant, Id FROM intake ORDER BY Id")

    async def delete_projection(self, id):
        await self.database.execute("DELETE FROM projections WHERE id = ?", (id,))

    def close(self):
        abort_database(self.database)
