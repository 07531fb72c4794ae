"""Rotates the master key of a host or of an Azure deployment."""

import os
from pathlib import Path

from cryptography.fernet import Fernet
from filelock import FileLock, Timeout

from domain.errors import CommandError
from fiscalflow.runtime.data_directory import load_master_key, write_private_file
from fiscalflow.runtime.settings import Settings
from services.accounts.encryption import parse_master_keys
from services.accounts.rotation import check_key_rollout, reencrypt_records
from services.container import Services


async def rotate_host_key(services: Services, settings: Settings, *, add_key: bool) -> int:
    """Add a key to the key file if `add_key`, then re-encrypt. Return the number of encrypted records."""
    await services.accounts.check_master_key()
    path = load_master_key(settings, create=False).path.resolve()
    try:
        with FileLock(settings.data / "master-key-rotation.lock", timeout=0):
            keys = parse_master_keys(path.read_bytes())
            if add_key:
                keys.insert(0, Fernet.generate_key())
                # The key is durable before any record needs it. The old ones still open old backups.
                write_private_file(path, b"\n".join(keys) + b"\n", _get_owner(path))
            return await reencrypt_records(services.documents.context.store.records, keys)
    except Timeout:
        raise CommandError("Another command is rotating the master key.") from None


async def rotate_azure_key(services: Services) -> int:
    """Re-encrypt with the key that infra/deploy.py added. Return the number of encrypted records."""
    context, keys = services.documents.context, services.accounts.cipher.load_keys()
    await check_key_rollout(context.store.records, keys, context.clock())
    return await reencrypt_records(context.store.records, keys)


def _get_owner(path: Path) -> tuple[int, int] | None:
    """Return the user and group of `path` under sudo, as the server could not read a file of root's."""
    stat = path.stat()
    return (stat.st_uid, stat.st_gid) if os.name == "posix" and stat.st_uid != os.geteuid() else None
