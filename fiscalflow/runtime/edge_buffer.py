"""Opens the buffer in an edge agent's data directory."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

from adapters.checkpoint_file import CheckpointFile
from adapters.sqlite.database import Database
from domain.device_history import ChainLink
from domain.errors import CommandError
from edge_agent.settings import EdgeSettings
from edge_agent.storage.buffer import BUFFER_FILE, BUFFER_FORMAT_VERSION, Buffer, read_schema
from edge_agent.storage.checkpoint import detect_loss, get_positions
from edge_agent.timing import Timing, get_system_uptime, read_boot_id
from fiscalflow.runtime.directory_lock import lock_directory
from fiscalflow.runtime.runner import load_settings

log = logging.getLogger(__name__)

# The "file format write version" in SQLite's header.
_JOURNAL_MODE_OFFSET, _ROLLBACK_JOURNAL_MODE = 18, b"\x01"


@asynccontextmanager
async def open_locked_buffer(settings: EdgeSettings, *, sandbox: bool) -> AsyncIterator[Buffer]:
    async with AsyncExitStack() as stack:
        stack.enter_context(lock_directory(settings.data, "agent"))
        buffer = await stack.enter_async_context(_open_buffer(settings, sandbox=sandbox))
        if buffer.sandbox and not sandbox:
            raise CommandError(f"{settings.data} holds a sandbox. Add --sandbox, or give another --data.")
        if sandbox and not buffer.sandbox:
            raise CommandError(f"{settings.data} holds a real shop's sales. Give the sandbox another --data.")
        yield buffer


@asynccontextmanager
async def track_checkpoint(
    settings: EdgeSettings, buffer: Buffer, get_chain_head: Callable[[], ChainLink | None]
) -> AsyncIterator[None]:
    """Compare `buffer` with its directory's checkpoint, and then keep the checkpoint current."""
    # The name omits the installation ID, so that the checkpoint of a deleted buffer is found.
    name, is_final = "edge-sandbox" if buffer.sandbox else "edge", False
    checkpoint = CheckpointFile(settings.checkpoint_directory, settings.data, name)
    await detect_loss(buffer, checkpoint.read_positions())
    async with checkpoint.track_positions(lambda: get_positions(buffer, get_chain_head(), is_final=is_final)):
        try:
            yield
        finally:
            is_final = True


@asynccontextmanager
async def open_existing_buffer(data: Path | None) -> AsyncIterator[Buffer]:
    """Open the buffer without its lock, for an operator's command while the agent may be running."""
    settings = load_settings(EdgeSettings, {"data": data})
    if not (settings.data / BUFFER_FILE).exists():
        raise CommandError(f"There is no buffer in {settings.data}. Give the agent's directory with --data.")
    async with _open_buffer(settings) as buffer:
        yield buffer


@asynccontextmanager
async def _open_buffer(settings: EdgeSettings, *, sandbox: bool = False) -> AsyncIterator[Buffer]:
    timing = Timing(
        lambda: datetime.now(UTC).astimezone(settings.time_zone),
        get_uptime=get_system_uptime,
        boot_id=read_boot_id(),
    )
    _set_aside_stale_wal(settings.data / BUFFER_FILE)
    database = Database(settings.data / BUFFER_FILE, read_schema(), BUFFER_FORMAT_VERSION)
    try:
        yield await Buffer.open(database, settings.data, timing, sandbox=sandbox)
    finally:
        await database.close()


def _set_aside_stale_wal(path: Path) -> None:
    """Rename the WAL of a killed agent if a backup was copied over `path`. SQLite would mix the two.

    A backup is in rollback journal mode until it is first opened, so it has no WAL of its own.
    """
    wal_path = path.with_name(f"{path.name}-wal")
    if not (wal_path.exists() and path.exists()):
        return
    with path.open("rb") as file:
        header = file.read(_JOURNAL_MODE_OFFSET + 1)
    if header[_JOURNAL_MODE_OFFSET:] == _ROLLBACK_JOURNAL_MODE:
        log.warning("%s belongs to the buffer that a backup has replaced, and is not used.", wal_path)
        wal_path.replace(f"{wal_path}.stale")
