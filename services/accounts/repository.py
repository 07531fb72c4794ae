"""Stores tenants, and each tenant's setup in an environment: its encrypted units and accounts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
from cryptography.fernet import Fernet
from msgspec import Struct
from msgspec.structs import replace

from domain.environment import Environment
from domain.zatca.parties import Seller
from domain.zatca.unit import Unit
from handlers.ports import Clock, KeyValueStore
from services.accounts.account_types import Account, AtolAccount, OfdAccount, WebhookConfig
from services.accounts.encryption import ENCRYPTED_KINDS, MasterCipher
from services.accounts.keys import KeyRepository
from services.records import retry_record_update, update_record

CACHE_TTL = timedelta(seconds=5)
LOCAL_CACHE_TTL = timedelta(milliseconds=50)
"""Shorter than a CLI command's exit time, so on a single host its change is visible when it returns."""


class Tenant(Struct, frozen=True):
    id: str
    name: str


@dataclass(slots=True)
class _TenantSetup:
    """Cache entry for a tenant's units and accounts in one environment, loaded by one scan."""

    read_at: datetime
    records: list[bytes]
    units: list[Unit]
    accounts: dict[type, Any]


# Stored format: these tags prefix record values, and those of accounts also end record keys.
_TAG_BY_TYPE: dict[type, str] = {
    Unit: "Unit",
    AtolAccount: "AtolAccount",
    OfdAccount: "OfdAccount",
    WebhookConfig: "Webhooks",
}
_TYPE_BY_TAG: dict[bytes, Any] = {tag.encode(): setup_type for setup_type, tag in _TAG_BY_TYPE.items()}


async def list_tenants(records: KeyValueStore) -> list[Tenant]:
    return [msgspec.json.decode(record, type=Tenant) for record in await records.scan_records("tenant")]


class AccountRepository:
    def __init__(
        self, records: KeyValueStore, master_key: bytes, clock: Clock, *, is_single_host: bool = False
    ) -> None:
        self._cache_ttl = LOCAL_CACHE_TTL if is_single_host else CACHE_TTL
        self._records = records
        self.cipher = MasterCipher(records, master_key)
        self._clock = clock
        self._setup_cache: dict[tuple[str, str], _TenantSetup] = {}
        # A revocation must apply immediately, so keys are cached only on a single host.
        self.keys = KeyRepository(records, self.cipher, clock, LOCAL_CACHE_TTL if is_single_host else None)

    async def add_tenant(self, tenant: Tenant) -> None:
        await self._records.put_record("tenant", tenant.id, msgspec.json.encode(tenant))

    async def create_tenant(self, tenant: Tenant) -> Tenant:
        """Return the stored tenant, which differs from `tenant` if its ID was already in use."""
        record = await self._records.claim_record("tenant", tenant.id, msgspec.json.encode(tenant))
        return msgspec.json.decode(record, type=Tenant)

    async def get_tenant_name(self, id: str) -> str:
        record = await self._records.get_record("tenant", id)
        return msgspec.json.decode(record, type=Tenant).name if record else id

    async def save_account(self, tenant: str, environment: Environment, account: Account) -> None:
        """Store `account` unconditionally. To change a stored account, use `update_account`."""
        await self._save_setup_value(tenant, environment, _TAG_BY_TYPE[type(account)], account)

    async def update_account[T: Account](
        self,
        account_type: type[T],
        tenant: str,
        environment: Environment,
        update: Callable[[T | None], T],
    ) -> None:
        """Store `update(account)`. `update` must be idempotent, and never receives a cached account."""
        await self._update_setup(tenant, environment, _TAG_BY_TYPE[account_type], update)

    async def get_account[T: Account](
        self, account_type: type[T], tenant: str, environment: Environment
    ) -> T | None:
        account: T | None = (await self._load_setup(tenant, environment)).accounts.get(account_type)
        return account

    async def save_unit(self, unit: Unit) -> None:
        """Store `unit` unconditionally. For concurrent use, see `append_unit` and `retire_unit`."""
        await self._save_setup_value(unit.tenant, unit.environment, unit.record_name, unit)

    async def append_unit(self, unit: Unit, before_write: Callable[[list[Unit]], Awaitable[None]]) -> Unit:
        """Store `unit` as the latest of its name, unless its ID exists. Return the stored unit.

        `before_write` receives the earlier units of that name, oldest first, and may raise to abort. It is
        called again if another unit of that name is stored concurrently.
        """

        async def try_append() -> Unit:
            units = await self.list_units(unit.tenant, unit.environment, bypass_cache=True)
            predecessors = [other for other in units if other.name == unit.name]
            if stored := next((other for other in predecessors if other.id == unit.id), None):
                return stored
            await before_write(predecessors)
            # Units are ordered by created_at, and this clock may be behind the previous writer's.
            lower_bounds = (other.created_at + timedelta(microseconds=1) for other in predecessors)
            created_at = max([unit.created_at, *lower_bounds])
            successor = replace(unit, created_at=created_at, generation=len(predecessors) + 1)
            key = f"{unit.tenant}:{unit.environment}:{successor.record_name}"
            record = _encrypt_setup_value(await self.cipher.load_active_cipher(), successor)
            await self._records.compare_and_swap("setup", key, None, record)
            self._setup_cache.pop((unit.tenant, unit.environment), None)
            return successor

        return await retry_record_update(try_append)

    async def update_seller(self, unit: Unit, seller: Seller) -> None:
        await self._update_setup(
            unit.tenant, unit.environment, unit.record_name, lambda stored: replace(stored, seller=seller)
        )

    async def retire_unit(self, unit: Unit) -> None:
        await self._update_setup(
            unit.tenant, unit.environment, unit.record_name, lambda stored: replace(stored, retired=True)
        )

    async def list_units(
        self, tenant: str, environment: Environment, *, bypass_cache: bool = False
    ) -> list[Unit]:
        """Return the tenant's units in `environment`, oldest first."""
        return (await self._load_setup(tenant, environment, bypass_cache)).units

    async def get_unit(self, tenant: str, environment: Environment, id: str) -> Unit:
        for bypass_cache in (False, True):
            for unit in await self.list_units(tenant, environment, bypass_cache=bypass_cache):
                if unit.id == id:
                    return unit
        raise LookupError(f"Unit {id} was not found for tenant {tenant} in {environment}.")

    async def put_encrypted(self, kind: str, key: str, value: bytes) -> None:
        if kind not in ENCRYPTED_KINDS:
            raise ValueError(f"kind {kind!r} is not in ENCRYPTED_KINDS, so a key rotation would skip it.")
        await self._records.put_record(kind, key, (await self.cipher.load_active_cipher()).encrypt(value))

    async def scan_encrypted(self, kind: str, prefix: str) -> list[bytes]:
        return [
            self.cipher.decrypt_record(record) for record in await self._records.scan_records(kind, prefix)
        ]

    async def check_master_key(self) -> None:
        """Raise WrongMasterKeyError on a mismatch, before data is encrypted with the wrong key."""
        await self.cipher.check_marker()

    async def _save_setup_value(
        self, tenant: str, environment: Environment, name: str, value: Struct
    ) -> None:
        record = _encrypt_setup_value(await self.cipher.load_active_cipher(), value)
        await self._records.put_record("setup", f"{tenant}:{environment}:{name}", record)
        self._setup_cache.pop((tenant, environment), None)

    async def _update_setup(
        self, tenant: str, environment: Environment, name: str, update: Callable[[Any], Struct]
    ) -> None:
        active_cipher = await self.cipher.load_active_cipher()

        def update_encrypted(record: bytes | None) -> bytes | None:
            current = _decode_setup_value(self.cipher.decrypt_record(record)) if record else None
            updated = update(current)
            return None if updated == current else _encrypt_setup_value(active_cipher, updated)

        await update_record(self._records, "setup", f"{tenant}:{environment}:{name}", update_encrypted)
        self._setup_cache.pop((tenant, environment), None)

    async def _load_setup(
        self, tenant: str, environment: Environment, bypass_cache: bool = False
    ) -> _TenantSetup:
        now, setup = self._clock(), self._setup_cache.get((tenant, environment))
        if setup and not bypass_cache and abs(now - setup.read_at) < self._cache_ttl:
            return setup
        records = await self._records.scan_records("setup", f"{tenant}:{environment}:")
        if setup is None or records != setup.records:
            values = [_decode_setup_value(self.cipher.decrypt_record(record)) for record in records]
            units = sorted(
                (value for value in values if isinstance(value, Unit)), key=lambda unit: unit.created_at
            )
            setup = self._setup_cache[tenant, environment] = _TenantSetup(
                now, records, units, {type(value): value for value in values}
            )
        setup.read_at = now
        return setup


def _encrypt_setup_value(cipher: Fernet, value: Struct) -> bytes:
    encoded = msgspec.json.encode(value, enc_hook=lambda seller: seller.model_dump(mode="json"))
    return cipher.encrypt(b"%b %b" % (_TAG_BY_TYPE[type(value)].encode(), encoded))


def _decode_setup_value(record: bytes) -> object:
    tag, _, encoded = record.partition(b" ")
    return msgspec.json.decode(
        encoded, type=_TYPE_BY_TAG[tag], dec_hook=lambda _, value: Seller.model_validate(value)
    )
