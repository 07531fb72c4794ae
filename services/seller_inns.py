"""The INNs under which a tenant's registers sign.

An operator's list is enforced for every device. Without one, a tenant may have shops of several companies, so
each device is bound to the INN of its own first receipt.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

import msgspec

from domain.environment import Environment
from handlers.ports import KeyValueStore
from services.accounts import AccountRepository, AtolAccount

RECORD_KIND = "seller_inns"
CACHE_TTL = timedelta(minutes=1)

_decode_inns = msgspec.json.Decoder(frozenset[str]).decode


async def save_seller_inns(
    records: KeyValueStore, tenant: str, environment: Environment, inns: Iterable[str]
) -> None:
    await records.put_record(RECORD_KIND, _format_key(tenant, environment), _encode_inns(inns))


async def load_seller_inns(
    records: KeyValueStore, accounts: AccountRepository, tenant: str, environment: Environment
) -> frozenset[str]:
    """Return the saved INNs with that of the ATOL Online account, or an empty set if none is saved."""
    if not (record := await records.get_record(RECORD_KIND, _format_key(tenant, environment))):
        return frozenset()
    account = await accounts.get_account(AtolAccount, tenant, environment)
    return _decode_inns(record) | ({account.inn} if account else set())


class SellerInnCache:
    """Saves a store read for each receipt. Only a match is served from the cache."""

    def __init__(self, records: KeyValueStore, accounts: AccountRepository) -> None:
        self._records, self._accounts = records, accounts
        self._entries: dict[str, tuple[datetime, frozenset[str]]] = {}

    async def get_or_bind_inns(
        self, tenant: str, environment: Environment, signed_inn: str, now: datetime, device: str | None
    ) -> frozenset[str]:
        """Return the INNs that `device` may use. Without a list, a new device is bound to `signed_inn`."""
        key = f"{_format_key(tenant, environment)}:{(device or '').encode().hex()}"
        read_at, inns = self._entries.get(key, (now, frozenset()))
        if signed_inn not in inns or abs(now - read_at) >= CACHE_TTL:
            inns = await load_seller_inns(self._records, self._accounts, tenant, environment)
            if not inns and device:
                record = await self._records.claim_record(RECORD_KIND, key, _encode_inns([signed_inn]))
                inns = _decode_inns(record)
            self._entries[key] = now, inns
        return inns or frozenset([signed_inn])


def _format_key(tenant: str, environment: Environment) -> str:
    return f"{tenant}:{environment}"


def _encode_inns(inns: Iterable[str]) -> bytes:
    return msgspec.json.encode(sorted(set(inns)))
