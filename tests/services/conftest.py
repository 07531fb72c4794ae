"""Fixtures for the service tests."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.stored_values import add_sql_functions


@pytest.fixture
def execute_sql(tmp_path):
    """Return a function that executes SQL directly on the store's file, to simulate edits or corruption."""

    def execute_statement(statement, *parameters):
        with closing(sqlite3.connect(tmp_path / "test.db", isolation_level=None)) as connection:
            add_sql_functions(connection)
            return connection.execute(statement, parameters).fetchall()

    return execute_statement
