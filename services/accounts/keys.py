"""API keys, and the console sessions that are opened with them."""

import hashlib
import secrets
from datetime import datetime, timedelta

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from handlers.ports import Clock, KeyValueStore
from services.accounts.encryption import MasterCipher
from services.records import update_record

SESSION_TTL = timedelta(hours=12)


class ApiKey(Struct, frozen=True):
    hash: str
    tenant: str
    environment: Environment
    device: str | None = None
    """If set, the key is valid only for the edge routes and for this device's documents."""
    read_only: bool = False
    revoked: bool = False
    issued_at: datetime | None = None

    @property
    def id(self) -> str:
        """The non-secret identifier of the key in logs and events."""
        return self.hash[:12]


class KeyRepository:
    """A revocation applies after at most `cache_ttl`. With None, every request reads its key."""

    def __init__(
        self, records: KeyValueStore, cipher: MasterCipher, clock: Clock, cache_ttl: timedelta | None
    ) -> None:
        self._records = records
        self._cipher = cipher
        self._clock = clock
        self._cache_ttl = cache_ttl
        self._key_cache: dict[str, tuple[datetime, ApiKey]] = {}

    async def issue_key(
        self, tenant: str, environment: Environment, *, device: str | None = None, read_only: bool = False
    ) -> str:
        """Store the hash of a new API key and return its secret, which is never stored."""
        secret = f"ff_{environment.lower()}_{secrets.token_urlsafe(32)}"
        key_hash = _hash_secret(secret)
        key = ApiKey(key_hash, tenant, environment, device, read_only, issued_at=self._clock())
        await self._records.put_record("key", key_hash, msgspec.json.encode(key))
        return secret

    async def revoke_key(self, key: ApiKey) -> None:
        def set_revoked(record: bytes | None) -> bytes:
            stored = msgspec.json.decode(record, type=ApiKey) if record else key
            return msgspec.json.encode(replace(stored, revoked=True))

        await update_record(self._records, "key", key.hash, set_revoked)
        self._key_cache.pop(key.hash, None)

    async def list_keys(self) -> list[ApiKey]:
        return [
            msgspec.json.decode(record, type=ApiKey) for record in await self._records.scan_records("key")
        ]

    async def authenticate(self, secret: str) -> ApiKey | None:
        return await self._get_valid_key(_hash_secret(secret))

    def open_session(self, key: ApiKey) -> str:
        """Return an encrypted console session token that contains the hash of `key`, not its secret."""
        now = int(self._clock().timestamp())
        return self._load_session_cipher().encrypt_at_time(f"session {key.hash}".encode(), now).decode()

    async def resume_session(self, token: str) -> ApiKey | None:
        ttl_seconds, now = int(SESSION_TTL.total_seconds()), int(self._clock().timestamp())
        try:
            plaintext = self._load_session_cipher().decrypt_at_time(token.encode(), ttl_seconds, now)
        except InvalidToken:
            return None
        purpose, _, key_hash = plaintext.partition(b" ")
        return await self._get_valid_key(key_hash.decode()) if purpose == b"session" else None

    def _load_session_cipher(self) -> Fernet:
        """Use only the newest master key, so that a leaked older one cannot forge a session."""
        return Fernet(self._cipher.load_keys()[0])

    async def _get_valid_key(self, key_hash: str) -> ApiKey | None:
        """Return the key for `key_hash`, or None if it is unknown or revoked."""
        now = self._clock()
        cached = self._key_cache.get(key_hash)
        if cached and self._cache_ttl and abs(now - cached[0]) < self._cache_ttl:
            return cached[1]
        record = await self._records.get_record("key", key_hash)
        key = msgspec.json.decode(record, type=ApiKey) if record else None
        if key is None or key.revoked:
            return None
        if self._cache_ttl:
            self._key_cache[key_hash] = now, key
        return key


def _hash_secret(secret: str) -> str:
    # A key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
