"""Refuses a host's database that is behind its checkpoint, and keeps the checkpoint current."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from adapters.checkpoint_file import WRITE_INTERVAL_SECONDS, CheckpointFile, is_writable
from adapters.sqlite.database import Database
from adapters.sqlite.positions import DatabasePositions
from adapters.sqlite.revocations import REVOKED_KEY_PREFIX, get_revocation_positions, is_key_valid
from adapters.sqlite.store import SqliteKeyValueStore
from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import utc_now
from handlers.ports import KeyValueStore
from services.agent_checkpoint import AgentWait, is_behind_agents

_SANDBOX_PREFIX = "sandbox-"
_FORMAT_1_STORE_ID = "format-1"


def reject_older_copy(settings: Settings, database: Database, *, sandbox: bool = False) -> None:
    """Raise CommandError if `database` is behind its checkpoint, or is an empty replacement of a store."""
    positions = DatabasePositions(database)
    checkpoint = _get_checkpoint_file(settings, positions, sandbox=sandbox)
    if not (sandbox or checkpoint.path.exists() or positions.get_table_positions()):
        for predecessor in checkpoint.list_predecessors():
            if (
                not predecessor.path.name.startswith(_SANDBOX_PREFIX)
                and "intake" in predecessor.read_positions()
                and not positions.is_accepted_after(predecessor.get_modified_time())
            ):
                raise CommandError(
                    f"{settings.data} has no documents, but the checkpoint {predecessor.path} shows that"
                    " it had some. Mount its disk, or restore it: see docs/how-to/restore-a-host.md."
                    " If that store was only a trial, delete the checkpoint."
                )

    def get_fingerprint(name: str, counter: int) -> str | None:
        if name.startswith(REVOKED_KEY_PREFIX):
            return None if is_key_valid(database, name.removeprefix(REVOKED_KEY_PREFIX)) else ""
        return positions.get_fingerprint(name, counter)

    for candidate in _list_checkpoints(checkpoint, positions):
        lost_sequences = candidate.list_lost_sequences(get_fingerprint)
        if lost_sequences and not positions.is_accepted_after(candidate.get_modified_time()):
            raise _build_older_copy_error(settings, f"what its checkpoint {candidate.path} records")


@asynccontextmanager
async def track_checkpoint(settings: Settings, database: Database, *, sandbox: bool) -> AsyncIterator[None]:
    """Reject an older copy of `database`, or else keep its checkpoint current until the context exits."""
    reject_older_copy(settings, database, sandbox=sandbox)
    positions = DatabasePositions(database)
    checkpoint = _get_checkpoint_file(settings, positions, sandbox=sandbox)
    if not (sandbox or is_writable(checkpoint.path.parent)):
        raise CommandError(
            f"{checkpoint.path.parent} is not writable, so an older copy of {settings.data} would not be"
            " detected. Set FISCALFLOW_CHECKPOINT_DIRECTORY to a writable directory outside it."
        )
    records = SqliteKeyValueStore(database)
    agent_wait = AgentWait(records, utc_now)
    await _reject_if_behind_agents(settings, records)
    with suppress(ServiceUnavailableError):  # On a full disk, reads still work.
        await agent_wait.start(_get_checkpoint_time(checkpoint))
        await positions.record_start()
    try:
        async with (
            checkpoint.track_positions(
                lambda: positions.get_running_positions() | get_revocation_positions(database)
            ),
            _watch_agents(settings, records, agent_wait),
        ):
            yield
    finally:
        # The tables' positions are now exact, so a copy from before a run without sales stays current.
        with suppress(ServiceUnavailableError):
            checkpoint.write_positions(positions.get_table_positions() | get_revocation_positions(database))


@asynccontextmanager
async def _watch_agents(
    settings: Settings, records: KeyValueStore, agent_wait: AgentWait
) -> AsyncIterator[None]:
    """Cancel the body and raise CommandError once an edge agent proves that the store is an older copy."""

    async def poll_records(cancel_scope: asyncio.Timeout) -> None:
        while True:
            await asyncio.sleep(WRITE_INTERVAL_SECONDS)
            with suppress(ServiceUnavailableError):
                if await is_behind_agents(records):
                    return cancel_scope.reschedule(0)
                await agent_wait.end_if_confirmed()

    try:
        async with asyncio.timeout(None) as cancel_scope:
            poll_task = asyncio.create_task(poll_records(cancel_scope))
            try:
                yield
            finally:
                poll_task.cancel()
    except TimeoutError:
        await _reject_if_behind_agents(settings, records)
        raise


async def _reject_if_behind_agents(settings: Settings, records: KeyValueStore) -> None:
    if await is_behind_agents(records):
        raise _build_older_copy_error(settings, "an upload that an edge agent has made")


def _build_older_copy_error(settings: Settings, lost_item: str) -> CommandError:
    return CommandError(
        f"{settings.data} holds an older copy of its database: it lacks {lost_item}. Put the newest copy back"
        f" or, if that is lost, run `fiscalflow restored --data {settings.data}`."
        " See docs/how-to/restore-a-host.md."
    )


def _get_checkpoint_time(checkpoint: CheckpointFile) -> datetime | None:
    with suppress(OSError):
        return datetime.fromtimestamp(checkpoint.get_modified_time(), UTC)
    return None


def find_last_checkpoint_time(settings: Settings, database: Database) -> datetime | None:
    """Return the last write to a checkpoint of `database`, or of a store that it has replaced."""
    positions = DatabasePositions(database)
    checkpoint = _get_checkpoint_file(settings, positions)
    checkpoints = (*_list_checkpoints(checkpoint, positions), *checkpoint.list_predecessors())
    return max(filter(None, map(_get_checkpoint_time, checkpoints)), default=None)


async def accept_database(settings: Settings, database: Database) -> None:
    """Accept `database` as current. Call it only after the lost interval is recorded.

    The database records that too, as the server may run as another user, with another checkpoint directory.
    """
    await DatabasePositions(database).record_acceptance()
    reset_checkpoint(settings, database)


def reset_checkpoint(settings: Settings, database: Database) -> None:
    positions = DatabasePositions(database)
    _get_checkpoint_file(settings, positions).write_positions(
        positions.get_table_positions() | get_revocation_positions(database)
    )


def list_revoked_hashes(settings: Settings, database: Database) -> set[str]:
    """Return the hashes of the API keys that the checkpoints record as revoked."""
    positions = DatabasePositions(database)
    names: set[str] = set()
    for checkpoint in _list_checkpoints(_get_checkpoint_file(settings, positions), positions):
        with suppress(CommandError):  # `restored` replaces a damaged checkpoint.
            names.update(checkpoint.read_positions())
    return {name.removeprefix(REVOKED_KEY_PREFIX) for name in names if name.startswith(REVOKED_KEY_PREFIX)}


def _list_checkpoints(checkpoint: CheckpointFile, positions: DatabasePositions) -> list[CheckpointFile]:
    # Copies of a sandbox are independent, and all stores of format 1 have the same ID.
    is_unique = not (positions.is_sandbox() or positions.get_store_id() == _FORMAT_1_STORE_ID)
    return [checkpoint, *(checkpoint.list_other_directories() if is_unique else ())]


def _get_checkpoint_file(
    settings: Settings, positions: DatabasePositions, *, sandbox: bool = False
) -> CheckpointFile:
    """`sandbox` is needed at a sandbox's first start, before its database is marked as one."""
    prefix = _SANDBOX_PREFIX if sandbox or positions.is_sandbox() else ""
    return CheckpointFile(settings.checkpoint_directory, settings.data, prefix + positions.get_store_id())
