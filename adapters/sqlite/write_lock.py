"""A fair inter-process write lock that is held until a commit's checkpoint has finished.

SQLite releases its own lock before the checkpoint, and before 3.51.3 a concurrent write can lose commits.
"""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor, unlock_descriptor

from adapters.sqlite.suspension import SUSPENSION_GUARD

_PIPE_CAPACITY_BYTES = 65_536


class ReleaseSignal:
    """A pipe through which a host's workers wake each other when one releases the write lock."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self._read_descriptor, self._write_descriptor = read_descriptor, write_descriptor
        os.set_blocking(read_descriptor, False)
        os.set_blocking(write_descriptor, False)

    def notify_waiters(self) -> None:
        with suppress(BlockingIOError):  # A full pipe is readable already.
            os.write(self._write_descriptor, b"r")

    async def wait_for_release(self, timeout_seconds: float) -> None:
        """Return after a release that no worker has yet consumed, or after `timeout_seconds`."""
        loop, released = asyncio.get_running_loop(), asyncio.Event()
        timer = loop.call_later(timeout_seconds, released.set)
        loop.add_reader(self._read_descriptor, released.set)
        try:
            await released.wait()
        finally:
            loop.remove_reader(self._read_descriptor)
            timer.cancel()
        with suppress(BlockingIOError):
            os.read(self._read_descriptor, _PIPE_CAPACITY_BYTES)


class WriteLock:
    def __init__(self, database_path: Path) -> None:
        self._lock, self._queue_lock = (
            _FileLock(path, database_path.stat()) for path in get_lock_paths(database_path)
        )
        files = (database_path.absolute(), database_path.absolute().with_name(f"{database_path.name}-wal"))
        self._opened_files = {path: path.stat() for path in files if path.exists()}
        self._defers_suspension = False
        self.release_signal: ReleaseSignal | None = None

    def try_acquire(self) -> bool:
        """Acquire without blocking. The first waiter goes next, so a busy writer cannot starve it."""
        self._reject_replaced_files()
        if not self._defers_suspension:  # A waiter's position in the queue blocks other writers too.
            self._defers_suspension = True
            SUSPENSION_GUARD.add_lock()
        if self._lock.is_held or (self._queue_lock.try_acquire() and self._lock.try_acquire()):
            self._queue_lock.release()
        return self._lock.is_held

    def unlock(self) -> None:
        """Let other processes write. Any thread may call it, and the main thread must still `release`."""
        if self._lock.is_held:
            self._lock.release()
            if self.release_signal:
                self.release_signal.notify_waiters()

    def release(self) -> None:
        """Release the lock and the queue position. Also call it after abandoning `try_acquire`."""
        self.unlock()
        self._queue_lock.release()
        if self._defers_suspension:
            self._defers_suspension = False
            SUSPENSION_GUARD.remove_lock()

    def close(self) -> None:
        self.release()
        self._lock.file.close()
        self._queue_lock.file.close()

    def _reject_replaced_files(self) -> None:
        """SQLite keeps committing to a deleted file, and those commits are lost when the process exits."""
        for path, opened_stat in self._opened_files.items():
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), opened_stat):
                    continue
            raise OSError(f"{path} was deleted, moved or replaced while it was open")


def get_lock_paths(database_path: Path) -> tuple[Path, Path]:
    return database_path.with_suffix(".lock"), database_path.with_suffix(".next.lock")


class _FileLock:
    def __init__(self, path: Path, database_stat: os.stat_result) -> None:
        with suppress(FileExistsError), path.open("xb") as new_file:
            # Every user who can write the database needs this file, even if root created it.
            if sys.platform != "win32":
                with suppress(PermissionError):
                    os.fchmod(new_file.fileno(), database_stat.st_mode & 0o666)
                    os.fchown(new_file.fileno(), database_stat.st_uid, database_stat.st_gid)
        self.file, self.is_held = path.open("rb"), False

    def try_acquire(self) -> bool:
        self.is_held = self.is_held or lock_descriptor(self.file.fileno(), blocking=False)
        return self.is_held

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            unlock_descriptor(self.file.fileno())
