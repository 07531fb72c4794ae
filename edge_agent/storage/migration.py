"""The buffer's schema, and its upgrade from an earlier format."""

import sqlite3
from importlib.resources import files

from adapters.sqlite.database import Database

BUFFER_FORMAT_VERSION = 2


def read_schema() -> str:
    return f"{_read_script('schema.sql')};\n{_read_script('format_2.sql')}"


async def migrate_buffer(database: Database) -> None:
    """Upgrade a format 1 buffer in one transaction, so that a crash leaves it in either format."""
    if database.read("PRAGMA user_version")[0][0] == 1:
        await database.write(apply_format_2)


def apply_format_2(connection: sqlite3.Connection) -> None:
    # Another process may have upgraded it since the check.
    if connection.execute("PRAGMA user_version").fetchone()[0] != 1:
        return
    # `executescript` would commit the enclosing transaction.
    statement = ""
    for line in f"{_read_script('format_2.sql')};".splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            connection.execute(statement)
            statement = ""
    connection.execute("PRAGMA user_version = 2")


def _read_script(name: str) -> str:
    return files("edge_agent.storage").joinpath(name).read_text()
