"""Group commit and inter-process write locking in the SQLite database."""

import asyncio
import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest.mock import patch

import pytest

from adapters.sqlite.database import Database, UnsupportedFormatError, _AdaptiveOffload
from adapters.sqlite.write_lock import ReleaseSignal, get_lock_paths
from domain.errors import ServiceUnavailableError

SCHEMA = "CREATE TABLE IF NOT EXISTS notes (text UNIQUE)"
INSERT = "INSERT INTO notes VALUES (?)"


class BlockingOffload:
    """Blocks each commit until the test sets `commit_released`."""

    def __init__(self):
        self.commit_count, self.commit_started, self.commit_released = 0, asyncio.Event(), asyncio.Event()

    async def __call__(self, commit):
        self.commit_started.set()
        await self.commit_released.wait()
        self.commit_count += 1
        commit()


@pytest.fixture
async def database(tmp_path):
    database = Database(tmp_path / "db", SCHEMA, 1)
    yield database
    await database.close()


async def test_writes_are_acknowledged_and_visible_only_after_commit_and_queued_writes_share_one(tmp_path):
    offload = BlockingOffload()
    database = Database(tmp_path / "db", SCHEMA, 1, offload)
    writes = [asyncio.create_task(database.execute(INSERT, ["first"]))]
    await offload.commit_started.wait()
    writes += [asyncio.create_task(database.execute(INSERT, [number])) for number in range(50)]
    await asyncio.sleep(0.01)
    assert (any(write.done() for write in writes), database.read("SELECT * FROM notes")) == (False, [])

    offload.commit_released.set()
    await asyncio.gather(*writes)
    assert (offload.commit_count, len(database.read("SELECT * FROM notes"))) == (2, 51)
    await database.close()


async def test_the_writer_is_in_wal_and_syncs_fully(database):
    def read_pragmas(connection):
        return [
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")
        ]

    assert await database.write(read_pragmas) == ["wal", 2]


async def test_one_failing_write_does_not_fail_its_group(database):
    results = await asyncio.gather(
        *(database.execute(INSERT, [text]) for text in "aab"), return_exceptions=True
    )

    assert [type(result) for result in results] == [int, sqlite3.IntegrityError, int]
    assert database.read("SELECT * FROM notes") == [("a",), ("b",)]


async def test_a_full_disk_fails_the_whole_group_and_the_next_one_works(database):
    await database.execute("PRAGMA max_page_count = 10")
    writes = [database.execute(INSERT, [text]) for text in ("small", "large" * 100_000)]

    assert [type(result) for result in await asyncio.gather(*writes, return_exceptions=True)] == [
        ServiceUnavailableError
    ] * 2
    await database.execute(INSERT, ["later"])
    assert database.read("SELECT * FROM notes") == [("later",)]


async def test_another_processs_lock_is_waited_for_without_stopping_the_loop(database, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        write = asyncio.create_task(database.execute(INSERT, ["ours"]))
        await asyncio.sleep(0.05)
        assert not write.done()
        other.execute("COMMIT")

    assert await write == 1


@pytest.mark.parametrize("fails", [False, True])
async def test_no_other_writer_starts_until_a_commits_checkpoint_is_over(database, tmp_path, fails):
    committed, checkpoint_finished = threading.Event(), threading.Event()

    class SlowConnection(sqlite3.Connection):
        def commit(self):
            super().commit()
            committed.set()
            checkpoint_finished.wait(10)
            if fails:
                raise sqlite3.OperationalError("disk I/O error")

    with patch("sqlite3.connect", partial(sqlite3.connect, factory=SlowConnection)):
        other = Database(tmp_path / "db", SCHEMA, 1)
    first_write = asyncio.create_task(other.execute(INSERT, ["theirs"]))
    await asyncio.to_thread(committed.wait, 10)
    second_write = asyncio.create_task(database.execute(INSERT, ["ours"]))
    await asyncio.sleep(0.05)
    assert database.read("SELECT * FROM notes") == [("theirs",)]

    checkpoint_finished.set()
    await asyncio.gather(first_write, return_exceptions=True)
    assert await second_write == 1
    await other.close()


@pytest.fixture
def release_signal():
    descriptors = os.pipe()
    yield ReleaseSignal(*descriptors)
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.mark.skipif(os.name != "posix", reason="needs a selectable pipe")
async def test_a_worker_is_woken_when_another_releases_the_lock(
    database, tmp_path, release_signal, monkeypatch
):
    monkeypatch.setattr("adapters.sqlite.database.LOCK_POLL_SECONDS", 60)
    offload = BlockingOffload()
    other = Database(tmp_path / "db", SCHEMA, 1, offload)
    for worker in (database, other):
        worker.set_release_signal(release_signal)
    writes = [asyncio.create_task(other.execute(INSERT, ["theirs"]))]
    await offload.commit_started.wait()
    writes.append(asyncio.create_task(database.execute(INSERT, ["ours"])))
    await asyncio.sleep(0.01)

    offload.commit_released.set()
    assert await asyncio.wait_for(asyncio.gather(*writes), 10) == [1, 1]
    await other.close()


@pytest.mark.parametrize("is_worker", [False, True] if os.name == "posix" else [False])
async def test_a_waiting_writer_precedes_the_next_commit_of_a_busy_writer(
    database, tmp_path, request, is_worker
):
    if is_worker:
        database.set_release_signal(request.getfixturevalue("release_signal"))
    offload = BlockingOffload()
    busy_database = Database(tmp_path / "db", SCHEMA, 1, offload)
    writes = [asyncio.create_task(busy_database.execute(INSERT, ["first"]))]
    await offload.commit_started.wait()
    writes += [
        asyncio.create_task(writer.execute(INSERT, [text]))
        for writer, text in ((busy_database, "last"), (database, "waited"))
    ]
    await asyncio.sleep(0.01)

    offload.commit_released.set()
    await asyncio.gather(*writes)
    assert database.read("SELECT * FROM notes ORDER BY rowid") == [("first",), ("waited",), ("last",)]
    await busy_database.close()


async def test_a_lock_that_fails_fails_its_group_and_the_next_one_works(database):
    lock_patch = patch(
        "adapters.sqlite.write_lock.lock_descriptor", side_effect=OSError("No locks available")
    )
    with lock_patch, pytest.raises(ServiceUnavailableError, match="No locks"):
        await database.execute(INSERT, ["lost"])

    assert await database.execute(INSERT, ["later"]) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")
async def test_the_lock_files_get_the_databases_owner_and_mode(tmp_path):
    path = tmp_path / "db"
    path.touch()
    path.chmod(0o660)
    os.chown(path, os.geteuid() or 4321, -1)
    await Database(path, SCHEMA, 1).close()

    assert {(file.stat().st_uid, file.stat().st_mode) for file in get_lock_paths(path)} == {
        (path.stat().st_uid, path.stat().st_mode)
    }


async def test_a_newer_format_is_refused(tmp_path):
    await Database(tmp_path / "db", SCHEMA, 2).close()

    with pytest.raises(UnsupportedFormatError, match="format 2"):
        Database(tmp_path / "db", SCHEMA, 1)


async def test_a_commit_runs_on_a_thread_unless_the_previous_commit_was_fast(monkeypatch):
    clock, was_offloaded, main_thread, offload = [0], [], threading.current_thread(), _AdaptiveOffload()
    monkeypatch.setattr("adapters.sqlite.database.perf_counter", lambda: clock[0])

    def commit(seconds):
        was_offloaded.append(threading.current_thread() is not main_thread)
        clock[0] += seconds

    for seconds in (0, 0, 1, 1, 0, 0):
        await offload(partial(commit, seconds))
    assert was_offloaded == [True, False, False, True, True, False]


async def test_a_commit_does_not_wait_for_the_default_executor_while_it_holds_the_lock(database):
    loop, job_released = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    job = loop.run_in_executor(None, job_released.wait)
    try:
        assert await asyncio.wait_for(database.execute(INSERT, ["first"]), 10) == 1
    finally:
        job_released.set()
        await job
