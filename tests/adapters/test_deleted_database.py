"""A database refuses writes that would go to a deleted file."""

import shutil

import pytest

from adapters.sqlite.database import Database
from domain.errors import ServiceUnavailableError

SCHEMA = "CREATE TABLE IF NOT EXISTS notes (text)"
INSERT = "INSERT INTO notes VALUES (?)"


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("is_replaced", [True, False])
@pytest.mark.parametrize("name", ["db", "db-wal"])
async def test_writes_fail_until_the_opened_file_is_back(tmp_path, name, is_replaced, is_new):
    if not is_new:
        await Database(tmp_path / "db", SCHEMA, 1).close()
    database = Database(tmp_path / "db", SCHEMA, 1)
    moved_path = (tmp_path / name).rename(tmp_path / "moved")
    if is_replaced:
        shutil.copy(moved_path, tmp_path / name)

    with pytest.raises(ServiceUnavailableError, match=f"{name} was deleted, moved or replaced"):
        await database.execute(INSERT, ("refused",))

    moved_path.replace(tmp_path / name)
    await database.execute(INSERT, ("stored",))
    assert database.read("SELECT text FROM notes") == [("stored",)]
    await database.close()
