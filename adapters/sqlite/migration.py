"""Upgrades the schema of a host's database. `services.projection_upgrade` then rebuilds the projections."""

import sqlite3
from contextlib import closing
from pathlib import Path

from domain.errors import CommandError

LOCK_TIMEOUT_SECONDS = 600
"""Another process may be upgrading the same file, which reads every projection."""

_FORMAT_2_COLUMNS = ("format INTEGER NOT NULL DEFAULT 1", "search_key INTEGER", "backdated TEXT")


def upgrade_schema(path: Path, schema: str) -> None:
    """Upgrade format 1 to 2 in one transaction. `schema` creates only the objects that are missing."""
    if not path.exists():
        return
    with closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS, autocommit=True)) as connection:
        if _read_version(connection) != 1:
            return
        try:
            connection.execute("BEGIN IMMEDIATE")
            if _read_version(connection) == 1:
                for column in _FORMAT_2_COLUMNS:
                    connection.execute(f"ALTER TABLE projections ADD COLUMN {column}")
                connection.executescript(f"{schema}; PRAGMA user_version = 2")
            connection.execute("COMMIT")
        except sqlite3.OperationalError as error:
            raise CommandError(
                f"{path} could not be upgraded to format 2, and is unchanged: {error}"
            ) from None


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
