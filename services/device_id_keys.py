"""Stores the key from which a device derives its receipts' IDs, and returns it to a new buffer."""

from uuid import UUID

from handlers.ports import KeyValueStore
from services.accounts import ApiKey
from services.shops import list_shop_records

_RECORD_KIND = "device-id-key"


async def claim_id_key(records: KeyValueStore, device_key: str, id_key: UUID) -> None:
    """Store `id_key`, unless the device has one."""
    await records.claim_record(_RECORD_KIND, device_key, str(id_key).encode())


async def find_id_key(records: KeyValueStore, key: ApiKey) -> UUID | None:
    if record := await records.get_record(
        _RECORD_KIND, format_device_key(key.tenant, key.environment, key.device)
    ):
        return UUID(record.decode())
    # An agent of release 0.1.0 sends no `unsigned`, and derives IDs from its installation.
    shops = [
        shop
        for shop in await list_shop_records(records, key.tenant, key.environment)
        if shop.device == key.device and shop.heartbeat.unsigned is None
    ]
    return max(shops, key=lambda shop: shop.last_seen).heartbeat.installation if shops else None


def format_device_key(tenant: str, environment: str, device: str | None) -> str:
    return f"{tenant}:{environment}:{(device or '').encode().hex()}"
