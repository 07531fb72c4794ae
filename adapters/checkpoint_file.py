"""A store's checkpoint: a small file outside its data directory that records how far the store has advanced.

A store cannot detect from its own content that an older copy has replaced it. Its checkpoint can.
"""

import asyncio
import logging
import os
import stat
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec import Struct

from domain.errors import CommandError, ServiceUnavailableError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
WRITE_INTERVAL_SECONDS = 0.5
FALLBACK_STATE_HOME = Path("/var/lib/fiscalflow-checkpoints")
SHARED_DIRECTORY = Path("/var/tmp")
"""Any user can write to it, and it survives a reboot."""


class Position(Struct, frozen=True):
    """The last item of an append-only sequence, such as a table or a chain."""

    counter: int
    fingerprint: str = ""
    """Identifies the item, so that a copy that has since reached `counter` with other items is detected."""


type Positions = Mapping[str, Position]
"""The position of each sequence, by name."""


class _Header(Struct, frozen=True):
    format: int = FORMAT_VERSION


class _Checkpoint(_Header, frozen=True, kw_only=True):
    data_directory: str
    """For an operator who looks for a directory's file. It is not read."""
    positions: dict[str, Position]


def get_default_checkpoint_directory() -> Path:
    # For a user without a home directory, `expanduser` returns its argument, which is a relative path.
    home_state = os.path.expanduser("~/.local/state")  # noqa: PTH111
    candidates = map(Path, (os.environ.get("XDG_STATE_HOME", ""), home_state))
    directory = next(filter(Path.is_absolute, candidates), FALLBACK_STATE_HOME) / "fiscalflow"
    return directory if is_writable(directory) else _create_private_directory() or directory


def is_writable(directory: Path) -> bool:
    """Return whether this user may write to `directory`, or create it. A full disk does not count."""
    existing = next(filter(Path.exists, (directory.absolute(), *directory.absolute().parents)))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def _create_private_directory() -> Path | None:
    """Return this user's directory in `SHARED_DIRECTORY`, or None if another user could write to it."""
    if sys.platform == "win32":
        return None
    directory = SHARED_DIRECTORY / f"fiscalflow-{os.getuid()}"
    with suppress(OSError):
        directory.mkdir(mode=0o700, exist_ok=True)
        status = directory.lstat()
        if (status.st_uid, status.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700):
            log.warning("The state directory is not writable, so checkpoints are kept in %s.", directory)
            return directory
    return None


class CheckpointFile:
    """Named by `store_id` and `data_directory`, so a store that is moved starts a new checkpoint."""

    def __init__(self, checkpoint_directory: Path | None, data_directory: Path, store_id: str) -> None:
        self._data_directory = data_directory.resolve()
        self._directory_hash = sha256(os.fsencode(self._data_directory)).hexdigest()[:16]
        directory = checkpoint_directory or get_default_checkpoint_directory()
        self.path = directory / f"{store_id}-{self._directory_hash}.json"
        self._written_positions: Positions | None = None
        self._is_failing = False

    def read_positions(self) -> Positions:
        """Return the stored positions, which are empty if there is no checkpoint."""
        try:
            content = self.path.read_bytes()
            if (version := msgspec.json.decode(content, type=_Header).format) > FORMAT_VERSION:
                raise CommandError(
                    f"The checkpoint {self.path} has format {version}, and this fiscalflow reads"
                    f" {FORMAT_VERSION}. Upgrade fiscalflow."
                )
            return msgspec.json.decode(content, type=_Checkpoint).positions
        except FileNotFoundError, NotADirectoryError:
            return {}
        except PermissionError as error:
            # Usual in a container whose HOME belongs to another user, and under systemd's ProtectHome.
            log.warning("The checkpoint %s cannot be read, and is ignored: %s", self.path, error)
            return {}
        except (OSError, msgspec.DecodeError) as error:
            raise CommandError(
                f"The checkpoint {self.path} cannot be read: {error}."
                f" Delete it if {self._data_directory} has not been replaced by an older copy."
            ) from None

    def get_modified_time(self) -> float:
        """Return the time of the last write, in seconds since the epoch. The file must exist."""
        return self.path.stat().st_mtime

    def list_predecessors(self) -> list[CheckpointFile]:
        """Return the checkpoints of the other stores that have been in the same data directory."""
        suffix = f"-{self._directory_hash}.json"
        return [
            CheckpointFile(path.parent, self._data_directory, path.name.removesuffix(suffix))
            for path in sorted(self.path.parent.glob(f"*{suffix}"))
            if path != self.path
        ]

    def list_other_directories(self) -> list[CheckpointFile]:
        """Return the checkpoints that the same store has left from other data directories."""
        checkpoints = []
        store_id = self.path.name.removesuffix(f"-{self._directory_hash}.json")
        for path in sorted(set(self.path.parent.glob(f"{store_id}-*.json")) - {self.path}):
            checkpoints.append(CheckpointFile(path.parent, self._data_directory, store_id))
            checkpoints[-1].path = path
        return checkpoints

    def list_lost_sequences(self, get_fingerprint: Callable[[str, int], str | None]) -> list[str]:
        """Return the names of the sequences in which the store lacks the checkpoint's item.

        `get_fingerprint(name, counter)` returns the fingerprint of the store's item, or None if it has none.
        """
        return [
            name
            for name, position in self.read_positions().items()
            if get_fingerprint(name, position.counter) != position.fingerprint
        ]

    def write_positions(self, positions: Positions) -> None:
        """Replace the file atomically if `positions` changed. A failure is logged, and never stops sales."""
        if positions == self._written_positions:
            return
        temporary_path = self.path.with_suffix(".tmp")
        checkpoint = _Checkpoint(
            data_directory=ascii(str(self._data_directory))[1:-1], positions=dict(positions)
        )
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                file.write(msgspec.json.encode(checkpoint))
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path)
        except OSError as error:
            if not self._is_failing:
                log.error(
                    "The checkpoint %s cannot be written, so an older copy of %s would not be detected: %s."
                    " Set checkpoint_directory to a writable directory.",
                    self.path,
                    self._data_directory,
                    error,
                )
            self._is_failing = True
        else:
            self._written_positions, self._is_failing = positions, False

    @asynccontextmanager
    async def track_positions(self, get_positions: Callable[[], Positions]) -> AsyncIterator[None]:
        """Write `get_positions()` on entry, periodically on a thread, and on exit.

        It must return only durable positions, or a crash would leave the store behind its checkpoint.
        """
        stop_event = asyncio.Event()

        async def write_current_positions() -> None:
            try:
                positions = get_positions()
            except ServiceUnavailableError:
                return  # The store reports its own failure.
            if positions != self._written_positions:
                await asyncio.to_thread(self.write_positions, positions)

        async def write_until_stopped() -> None:
            # The task is never cancelled: its thread would go on, and race with the last write.
            stop_task = asyncio.create_task(stop_event.wait())
            while not stop_task.done():
                await asyncio.wait([stop_task], timeout=WRITE_INTERVAL_SECONDS)
                await write_current_positions()

        await write_current_positions()
        writer_task = asyncio.create_task(write_until_stopped())
        try:
            yield
        finally:
            stop_event.set()
            await asyncio.shield(writer_task)
