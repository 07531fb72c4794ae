"""Copies an edge agent's data directory while the agent may be running."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from domain.errors import CommandError
from edge_agent.settings import UNIT_FILE
from edge_agent.storage.buffer import BUFFER_FILE, BUFFER_FORMAT_VERSION
from edge_agent.storage.migration import apply_format_2


def create_edge_backup(data_directory: Path, target: Path, *, with_key: bool) -> int:
    """Create `target` as a data directory, and return its receipt count. The buffer is renamed in last."""
    if not (source := data_directory / BUFFER_FILE).exists():
        raise CommandError(f"There is no buffer in {data_directory}. Give the agent's directory with --data.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CommandError(f"{target} is not empty. A backup never overwrites files: give a new directory.")
    temporary_path, unit_path = target / f"{BUFFER_FILE}.part", target / UNIT_FILE
    try:
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary_path.touch(mode=0o600)
        receipt_count = _copy_buffer(source, temporary_path)
        if with_key and (data_directory / UNIT_FILE).exists():
            unit_path.touch(mode=0o600)
            shutil.copyfile(data_directory / UNIT_FILE, unit_path)
        for path in list(target.iterdir()):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(target / BUFFER_FILE)
    except (OSError, sqlite3.Error) as error:
        if target.is_dir():
            temporary_path.unlink(missing_ok=True)
            unit_path.unlink(missing_ok=True)
        raise CommandError(
            f"{source} could not be copied to {target}, so no backup was kept: {error}"
        ) from None
    return receipt_count


def _copy_buffer(source: Path, target: Path) -> int:
    with (
        closing(sqlite3.connect(source, isolation_level=None)) as source_connection,
        closing(sqlite3.connect(target, isolation_level=None)) as connection,
    ):
        source_connection.backup(connection)
        if (check_result := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(check_result)
        if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > BUFFER_FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"it has format {version}. Upgrade fiscalflow.")
        # Only the copy is upgraded: an agent of the earlier release may be running on `source`.
        apply_format_2(connection)
        connection.execute("UPDATE recovery SET is_backup = 1")
        # This lets the agent recognise a WAL that the replaced buffer has left beside a restored copy.
        connection.execute("PRAGMA journal_mode = DELETE")
        return int(connection.execute("SELECT count(*) FROM receipts").fetchone()[0])
