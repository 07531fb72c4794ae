"""Opens the database and the master key in a host's data directory."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock

from adapters.sqlite.database import Database
from adapters.sqlite.store import open_database
from domain.errors import CommandError
from fiscalflow.runtime.settings import Settings
from services.accounts.encryption import MasterKeyFile, parse_master_keys

DATABASE_FILE = Settings.database_file


class MissingMasterKeyError(CommandError):
    """The key file does not exist."""


def require_database(directory: Path) -> None:
    if not (directory / DATABASE_FILE).exists():
        raise CommandError(
            f"There is no fiscalflow data in {directory}. Give the server's directory with --data."
        )


@asynccontextmanager
async def open_host_database(directory: Path, *, create: bool = False) -> AsyncIterator[Database]:
    if not create:
        require_database(directory)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = open_database(directory / DATABASE_FILE)
    try:
        yield database
    finally:
        await database.close()


def load_master_key(settings: Settings, *, create: bool) -> MasterKeyFile:
    path = settings.master_key_file or settings.data / "master.key"
    if not path.exists():
        if not create:
            raise MissingMasterKeyError(
                f"The master key {path} is missing. Restore it: the units' keys are encrypted with it."
            )
        # A second process must not overwrite a key that the first is already encrypting with.
        with FileLock(f"{path}.lock"):
            if not path.exists():
                write_private_file(path, Fernet.generate_key())
    master_key = MasterKeyFile.from_path(path)
    try:
        parse_master_keys(master_key)
    except ValueError as error:
        raise CommandError(f"The master key {path} is damaged: it {error}. Restore it.") from None
    return master_key


def write_private_file(path: Path, content: bytes, owner: tuple[int, int] | None = None) -> None:
    """Write `content` to `path` atomically and durably, with mode 0600. `owner` is a user and group ID."""
    temporary_path = path.with_suffix(".tmp")
    with open(temporary_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if owner:
            os.fchown(file.fileno(), *owner)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    if os.name == "posix":
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory_descriptor)
        os.close(directory_descriptor)
