"""Finds damaged pages in a SQLite file, and rebuilds the indexes and derived tables that have them."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

MAX_REPORTED_ERRORS = 10
LOCK_TIMEOUT_SECONDS = 60

_SOURCE_TABLES = ("intake", "commits", "links", "records")
"""Everything else in the file is derived from these."""


def open_connection(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False)


def list_integrity_errors(connection: sqlite3.Connection, pragma: str) -> list[str]:
    """Run `pragma`, which is an integrity_check or a quick_check, and return its messages."""
    try:
        rows = connection.execute(f"PRAGMA {pragma}").fetchall()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_CORRUPT:
            raise
        return [str(error)]
    lines = (line for (message,) in rows for line in message.splitlines())
    return [line for line in lines if line != "ok" and not line.startswith("***")][:MAX_REPORTED_ERRORS]


def check_file(path: Path) -> list[str]:
    with closing(open_connection(path)) as connection:
        return list_integrity_errors(connection, "integrity_check")


def repair_file(path: Path, schema: str) -> None:
    """Rebuild the source tables' indexes, and empty the derived tables if damaged. Hold the write lock.

    Nothing is changed if a source table is damaged. Raise sqlite3.DatabaseError in that case.
    """
    with closing(open_connection(path)) as connection:
        # Before the transaction, which would become read-only on meeting a damaged page.
        sql = f"SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN {_SOURCE_TABLES}"
        has_derived_damage = any(
            list_integrity_errors(connection, f"integrity_check({table})")
            for (table,) in connection.execute(sql).fetchall()
        )
        connection.execute("BEGIN IMMEDIATE")
        _rebuild_indexes(connection, _SOURCE_TABLES)
        for table in _SOURCE_TABLES:
            if errors := list_integrity_errors(connection, f"integrity_check({table})"):
                raise sqlite3.DatabaseError(f"the table {table} is damaged: {errors[0]}")
        if has_derived_damage:
            _edit_schema(connection, f"DELETE FROM sqlite_schema WHERE tbl_name NOT IN {_SOURCE_TABLES}")
            connection.executescript(schema)
        connection.execute("COMMIT")
        connection.execute("VACUUM")  # Drops the pages that no tree refers to any more.


def _rebuild_indexes(connection: sqlite3.Connection, tables: Sequence[str]) -> None:
    """REINDEX and DROP INDEX read the damaged tree, so each index first gets an empty one."""
    sql = f"SELECT name FROM sqlite_schema WHERE type = 'index' AND tbl_name IN {tuple(tables)}"
    for (index,) in connection.execute(sql).fetchall():
        connection.execute("CREATE TABLE empty_tree (key PRIMARY KEY) WITHOUT ROWID")
        _edit_schema(
            connection,
            "UPDATE sqlite_schema SET rootpage = (SELECT rootpage FROM sqlite_schema"
            f" WHERE name = 'empty_tree') WHERE name = '{index}';"
            " DELETE FROM sqlite_schema WHERE name = 'empty_tree'",
        )
        connection.execute(f"REINDEX {index}")


def _edit_schema(connection: sqlite3.Connection, script: str) -> None:
    connection.executescript(f"PRAGMA writable_schema = ON; {script}; PRAGMA writable_schema = RESET")
