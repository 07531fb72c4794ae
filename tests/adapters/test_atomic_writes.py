"""A SQLite write that raises is rolled back, and the other writes of its group commit."""

import asyncio
import sqlite3

import pytest

from adapters.sqlite.database import Database
from domain.errors import ServiceUnavailableError

INSERT = "INSERT INTO notes VALUES (?)"


class NotAnException(BaseException):
    pass


@pytest.fixture
async def database(tmp_path):
    database = Database(tmp_path / "db", "CREATE TABLE notes (text UNIQUE)", 1)
    yield database
    await database.close()


async def commit_between_two_inserts(database, write):
    def insert_note(text):
        return database.write(lambda connection: connection.execute(INSERT, [text]).rowcount)

    async with asyncio.timeout(5):
        group = (insert_note("before"), database.write(write), insert_note("after"))
        return [type(result) for result in await asyncio.gather(*group, return_exceptions=True)]


@pytest.mark.parametrize("error_type", [ValueError, NotAnException, asyncio.CancelledError])
async def test_a_write_that_raises_after_its_first_statement_is_rolled_back(database, error_type):
    def write(connection):
        connection.execute(INSERT, ["partial"])
        raise error_type

    assert await commit_between_two_inserts(database, write) == [int, error_type, int]
    assert database.read("SELECT text FROM notes ORDER BY rowid") == [("before",), ("after",)]


@pytest.mark.parametrize(
    ("sql", "rows", "error_type"),
    [
        (INSERT, [["second"], ["before"]], sqlite3.IntegrityError),
        (INSERT, [[2**64]], OverflowError),
        ("INSERT INTO missing VALUES (?)", [[1]], ServiceUnavailableError),
    ],
)
async def test_a_write_is_rolled_back_if_a_later_statement_fails(database, sql, rows, error_type):
    def write(connection):
        connection.execute(INSERT, ["partial"])
        connection.executemany(sql, rows)

    assert await commit_between_two_inserts(database, write) == [int, error_type, int]
    assert database.read("SELECT text FROM notes ORDER BY rowid") == [("before",), ("after",)]


async def test_no_write_is_acknowledged_if_an_error_aborts_the_transaction(database):
    def write(connection):
        connection.execute("INSERT OR ROLLBACK INTO notes VALUES ('before')")

    assert await commit_between_two_inserts(database, write) == [ServiceUnavailableError] * 3
    await database.execute(INSERT, ["later"])
    assert database.read("SELECT text FROM notes") == [("later",)]
