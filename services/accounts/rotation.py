"""Moves a store's secrets to the newest master key, while servers use them."""

from datetime import datetime, timedelta
from hashlib import sha256

from cryptography.fernet import Fernet

from domain.errors import CommandError
from handlers.ports import KeyValueStore
from services.accounts.encryption import ENCRYPTED_KINDS, MARKER_RECORD, find_decrypting_key
from services.records import update_record

ROLLOUT_DURATION = timedelta(minutes=15)
"""Time for a rolling update to replace every instance. A draining one ends within functionTimeout."""


async def reencrypt_records(records: KeyValueStore, keys: list[bytes]) -> int:
    """Activate `keys[0]` and re-encrypt every secret with it. Return the number of encrypted records.

    This is idempotent. A record that a delayed writer stores under an older key stays readable.
    """

    def reencrypt_token(token: bytes | None) -> bytes | None:
        if token is None:
            return None
        key, plaintext = find_decrypting_key(keys, token)
        return None if key == keys[0] else Fernet(keys[0]).encrypt(plaintext)

    await update_record(records, *MARKER_RECORD, reencrypt_token)
    record_keys = [(kind, key) for kind in ENCRYPTED_KINDS for key in await records.list_record_keys(kind)]
    for kind, key in record_keys:
        await update_record(records, kind, key, reencrypt_token)
    return len(record_keys)


async def record_key_rollout(records: KeyValueStore, keys: list[bytes], now: datetime) -> None:
    """Record when an instance of the app first had the newest of `keys`."""
    if len(keys) > 1:
        await records.claim_record("store", _get_rollout_key(keys), now.isoformat().encode())


async def check_key_rollout(records: KeyValueStore, keys: list[bytes], now: datetime) -> None:
    """Raise CommandError unless every instance of the app can be expected to have the newest of `keys`."""
    if (record := await records.get_record("store", _get_rollout_key(keys))) is None:
        raise CommandError(
            "The app has not loaded a new master key that is first in FISCALFLOW_MASTER_KEY. Run"
            " `infra/deploy.py --add-master-key`, then read the variable from the vault again."
        )
    if now < (end_time := datetime.fromisoformat(record.decode()) + ROLLOUT_DURATION):
        raise CommandError(
            f"Some instances may lack the new master key until {end_time:%H:%M:%S} UTC. Run this again then."
        )


def _get_rollout_key(keys: list[bytes]) -> str:
    return f"master-key-rollout:{sha256(keys[0]).hexdigest()}"
