"""Encrypts stored secrets with the master key.

After a rotation the master key is a list of Fernet keys, newest first. Any of them decrypts. The active key,
which encrypts, is the one that decrypts the store's marker record.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

from cryptography.fernet import Fernet, InvalidToken

from domain.errors import CommandError
from handlers.ports import KeyValueStore

MARKER_RECORD = ("store", "master-key")
ENCRYPTED_KINDS = ("setup", "onboarding")
"""The record kinds whose values are Fernet tokens. A rotation re-encrypts these."""


class WrongMasterKeyError(CommandError):
    def __init__(self) -> None:
        super().__init__("The master key is not the one that this store's secrets were encrypted with.")


class MasterKeyFile(bytes):
    """The content of a key file, with its `path`, from which a running server loads a rotated key."""

    path: Path

    @classmethod
    def from_path(cls, path: Path) -> Self:
        content = cls(path.read_bytes().strip())
        content.path = path
        return content


def parse_master_keys(master_key: bytes) -> list[bytes]:
    """Return the keys in `master_key`, newest first. Raise ValueError if there is none, or one is invalid."""
    keys = master_key.replace(b",", b" ").split()
    try:
        for key in keys or [b""]:
            Fernet(key)
    except ValueError:
        raise ValueError("must be 32 random bytes in URL-safe base64, or a list of such keys") from None
    return keys


def find_decrypting_key(keys: list[bytes], token: bytes) -> tuple[bytes, bytes]:
    """Return the key that decrypts `token`, and the plaintext."""
    for key in keys:
        with suppress(InvalidToken):
            return key, Fernet(key).decrypt(token)
    raise WrongMasterKeyError


class MasterCipher:
    def __init__(self, records: KeyValueStore, master_key: bytes) -> None:
        self._records = records
        self._path = master_key.path if isinstance(master_key, MasterKeyFile) else None
        self._keys = parse_master_keys(master_key)

    def load_keys(self) -> list[bytes]:
        """Return the keys, newest first. A removed or damaged key file does not stop a running server."""
        if self._path:
            with suppress(OSError, ValueError):
                self._keys = list(dict.fromkeys(parse_master_keys(self._path.read_bytes()) + self._keys))
        return self._keys

    async def load_active_cipher(self) -> Fernet:
        """Return the cipher for new records. Other instances may lack a newer key until it is active."""
        if len(self.load_keys()) > 1 and (marker := await self._records.get_record(*MARKER_RECORD)):
            return Fernet(find_decrypting_key(self.load_keys(), marker)[0])
        return Fernet(self._keys[0])

    def decrypt_record(self, record: bytes) -> bytes:
        with suppress(WrongMasterKeyError):
            return find_decrypting_key(self._keys, record)[1]
        return find_decrypting_key(self.load_keys(), record)[1]

    async def check_marker(self) -> None:
        marker = await self._records.get_record(*MARKER_RECORD)
        self.decrypt_record(
            marker or await self._records.claim_record(*MARKER_RECORD, Fernet(self._keys[0]).encrypt(b""))
        )
