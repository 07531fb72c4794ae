"""One SQLite file with group commit: writes that arrive during a commit go into the next one.

Statements run on the event loop, where they take microseconds; only slow commits run on a thread. A thread
that also ran the statements would wait for the GIL after each one.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from adapters.sqlite.write_lock import ReleaseSignal, WriteLock
from domain.errors import CommandError, ServiceUnavailableError

Write = Callable[[sqlite3.Connection], Any]
Offload = Callable[[Callable[[], None]], Awaitable[None]]

LOCK_TIMEOUT_SECONDS = 10
LOCK_POLL_SECONDS = 0.002
FAST_COMMIT_SECONDS = 0.0005


class UnsupportedFormatError(CommandError):
    pass


class _AdaptiveOffload:
    """Runs a commit on a thread only if the last was slow: the handoff costs as much as a fast commit."""

    def __init__(self) -> None:
        self._last_commit_seconds = FAST_COMMIT_SECONDS
        # In the default executor, a commit would queue behind other jobs while it holds the write lock.
        self._executor = ThreadPoolExecutor(1, "commit")

    async def __call__(self, commit: Callable[[], None]) -> None:
        if self._last_commit_seconds < FAST_COMMIT_SECONDS:
            self._time_commit(commit)
        else:
            await asyncio.get_running_loop().run_in_executor(self._executor, self._time_commit, commit)

    def _time_commit(self, commit: Callable[[], None]) -> None:
        started_at = perf_counter()
        try:
            commit()
        finally:
            self._last_commit_seconds = perf_counter() - started_at


class Database:
    def __init__(self, path: Path, schema: str, version: int, offload: Offload | None = None) -> None:
        self.path = path
        self.page_error = ""
        """SQLite's message about a damaged page that a statement or an integrity check has found."""
        self.corrupt_ids: set[str] = set()
        """The documents that failed a checksum when they were last read."""
        self._offload = offload or _AdaptiveOffload()
        self._queue: list[tuple[Write, asyncio.Future[Any]]] = []
        self._committer: asyncio.Task[None] | None = None
        path.touch(mode=0o600)
        self._writer = _connect(path)
        try:
            _initialize_database(self._writer, path, schema, version)
            self._write_lock = WriteLock(path)
        except BaseException:
            self._writer.close()
            raise
        # Reads use a separate connection, so they never see uncommitted writes.
        self._reader = _connect(path)

    def set_release_signal(self, release_signal: ReleaseSignal) -> None:
        """Take turns with a host's other workers through `release_signal`, which is faster than polling."""
        self._write_lock.release_signal = release_signal

    def read(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        try:
            return self._reader.execute(sql, parameters).fetchall()
        except sqlite3.OperationalError as error:
            raise ServiceUnavailableError(f"The database could not be read: {error}") from error
        except sqlite3.DatabaseError as error:
            raise self._translate_corruption(error) from error

    def write[T](self, write: Callable[[sqlite3.Connection], T]) -> Awaitable[T]:
        """Run `write` and return its result once durable. If it raises, only its own changes roll back."""
        return self._enqueue_write(partial(_run_in_savepoint, write))

    async def execute(self, sql: str, parameters: Sequence[object] = ()) -> int:
        """Run one statement, and return the number of changed rows once they are durable."""
        # A single statement is atomic, so it needs no savepoint.
        return await self._enqueue_write(lambda connection: connection.execute(sql, parameters).rowcount)

    async def run_exclusively(self, operation: Callable[[], None]) -> None:
        """Run `operation`, which writes through its own connection, on a thread while holding the lock."""
        try:
            await self._begin_transaction()
            self._writer.rollback()
            await asyncio.to_thread(operation)
        finally:
            self._write_lock.release()

    async def close(self) -> None:
        if self._committer:
            await self._committer
        self._reader.close()
        self._writer.close()
        self._write_lock.close()

    def _enqueue_write[T](self, write: Callable[[sqlite3.Connection], T]) -> Awaitable[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append((write, future))
        if self._committer is None:
            self._committer = asyncio.create_task(self._commit_all())
        return future

    async def _commit_all(self) -> None:
        try:
            while self._queue:
                await self._commit_group()
                # Yield, so that the callers that were just resumed can join the next group.
                await asyncio.sleep(0)
        finally:
            self._committer = None

    async def _commit_group(self) -> None:
        group: list[tuple[Write, asyncio.Future[Any]]] = []
        try:
            try:
                await self._begin_transaction()
            finally:
                group, self._queue = self._queue, []
            outcomes = [self._run_write(write) for write, _ in group]
            await self._offload(self._commit_and_unlock)
        except (sqlite3.Error, OSError) as error:
            outcomes = [(None, _to_unavailable(error)) for _ in group]
            self._writer.rollback()
        finally:
            self._write_lock.release()
        for (_, future), (result, failure) in zip(group, outcomes, strict=True):
            if future.cancelled():
                continue
            if failure:
                future.set_exception(failure)
            else:
                future.set_result(result)

    def _commit_and_unlock(self) -> None:
        """Unlock on the commit's thread, as a busy event loop takes milliseconds to learn of the commit."""
        self._writer.commit()
        self._write_lock.unlock()

    def _run_write(self, write: Write) -> tuple[Any, BaseException | None]:
        try:
            return write(self._writer), None
        except BaseException as error:
            if not self._writer.in_transaction:
                # The group's earlier writes were rolled back too, for example on a full disk.
                raise sqlite3.OperationalError(str(error)) from error
            return None, _to_unavailable(error) if isinstance(
                error, sqlite3.OperationalError
            ) else self._translate_corruption(error)

    def _translate_corruption(self, error: BaseException) -> BaseException:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_CORRUPT:
            return error
        self.page_error = str(error)
        return ServiceUnavailableError(f"The database is damaged: {error}. Run `fiscalflow verify`.")

    async def _begin_transaction(self) -> None:
        """Acquire the write lock without blocking the event loop, and begin a transaction."""
        clock, release_signal = asyncio.get_running_loop().time, self._write_lock.release_signal
        wait_for_release = release_signal.wait_for_release if release_signal else asyncio.sleep
        waited_seconds = 0.0
        while waited_seconds < LOCK_TIMEOUT_SECONDS:
            try:
                if self._write_lock.try_acquire():
                    self._writer.execute("BEGIN IMMEDIATE")
                    return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            started_at = clock()
            await wait_for_release(LOCK_POLL_SECONDS)
            # The cap keeps a suspension of this process from counting against the lock's holder.
            waited_seconds += min(clock() - started_at, 10 * LOCK_POLL_SECONDS)
        raise sqlite3.OperationalError("another process holds its write lock")


def _run_in_savepoint[T](write: Callable[[sqlite3.Connection], T], connection: sqlite3.Connection) -> T:
    connection.execute("SAVEPOINT write")
    try:
        result = write(connection)
        connection.execute("RELEASE write")
    except BaseException:
        try:
            connection.execute("ROLLBACK TO write")
            connection.execute("RELEASE write")
        except sqlite3.Error:
            connection.rollback()  # Fails the whole group, which must not commit a partial write.
        raise
    return result


def _to_unavailable(error: Exception) -> ServiceUnavailableError:
    return ServiceUnavailableError(f"The database could not be written: {error}")


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)


def _initialize_database(connection: sqlite3.Connection, path: Path, schema: str, version: int) -> None:
    (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
    if stored_version > version:
        raise UnsupportedFormatError(
            f"{path} has format {stored_version}, and this fiscalflow reads {version}. Upgrade fiscalflow."
        )
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
    # Index pages are rewritten often, and a longer WAL checkpoints each of them less often.
    connection.execute("PRAGMA wal_autocheckpoint = 8000")
    connection.execute("PRAGMA cache_size = -8000")
    # A statement with triggers keeps an undo log, which would otherwise spill to a temporary file.
    connection.execute("PRAGMA temp_store = MEMORY")
    if stored_version == 0:
        connection.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
    connection.execute("PRAGMA busy_timeout = 0")
