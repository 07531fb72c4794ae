"""Copies a host's data directory while its server may be running."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from adapters.sqlite.store import create_sqlite_store, open_database
from adapters.sqlite.write_lock import get_lock_paths
from domain.errors import CommandError
from fiscalflow.runtime import data_directory
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import KINDS
from services.maintenance.restore import set_backup_flag
from services.scan import ProgressCallback

PAGES_PER_STEP = 4096


async def create_backup(
    settings: Settings, target: Path, progress: ProgressCallback, *, with_key: bool
) -> Path:
    """Create `target` as a data directory. The database file is renamed into it only when complete."""
    data_directory.require_database(settings.data)
    source, backup_path = settings.data / data_directory.DATABASE_FILE, target / data_directory.DATABASE_FILE
    temporary_path = backup_path.with_suffix(".part")
    if target.exists() and set(target.iterdir()) - {temporary_path, *get_lock_paths(temporary_path)}:
        raise CommandError(
            f"{target} is not empty. A backup never overwrites files: specify a new directory."
        )
    if with_key:
        data_directory.load_master_key(settings, create=False)  # Fails before the copy if it is missing.
    target.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode=0o600)
    try:
        _copy_database(source, temporary_path, progress)
        database = open_database(temporary_path)
        try:
            await set_backup_flag(create_sqlite_store(database, KINDS).records, True)
        finally:
            await database.close()
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(backup_path)
    finally:
        for path in (temporary_path, *get_lock_paths(temporary_path)):
            path.unlink(missing_ok=True)
    if with_key:
        # Read again, as a rotation during the copy adds a key.
        key = data_directory.load_master_key(settings, create=False)
        data_directory.write_private_file(target / "master.key", key)
        if (sandbox_file := settings.data / "sandbox.json").exists():
            data_directory.write_private_file(target / sandbox_file.name, sandbox_file.read_bytes())
    return backup_path


def _copy_database(source: Path, temporary_path: Path, progress: ProgressCallback) -> None:
    with (
        temporary_path.open("rb") as target_file,
        closing(sqlite3.connect(source, isolation_level=None)) as source_connection,
        closing(sqlite3.connect(temporary_path, isolation_level=None)) as target_connection,
    ):

        def finish_step(*_: int) -> None:
            if sys.platform == "linux":
                # Start writing the copy out and evict it, so that it does not displace the server's pages.
                os.posix_fadvise(target_file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            progress("Pages", PAGES_PER_STEP)

        # One read transaction for all steps: without it, each commit of the server would restart the copy.
        source_connection.execute("BEGIN")
        source_connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
        target_connection.execute("PRAGMA journal_mode = OFF")
        source_connection.backup(target_connection, pages=PAGES_PER_STEP, progress=finish_step)
        # The snapshot has the same pages as the copy, and they are cached.
        if (check_result := source_connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise CommandError(f"The database is damaged, so no backup was kept: {check_result}")
