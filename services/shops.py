"""Stores each shop's last heartbeat."""

from contextlib import suppress
from datetime import datetime
from uuid import UUID

import msgspec
from msgspec import Struct

from domain.edge_protocol import Heartbeat
from domain.environment import Environment
from domain.sequence_ranges import Ranges
from handlers.ports import KeyValueStore
from services.accounts import ApiKey, list_tenants
from services.arrivals import find_missing_ranges, format_buffer_key


class ShopRecord(Struct, frozen=True):
    device: str | None
    """The device name of the agent's key."""
    last_seen: datetime
    """When its last heartbeat arrived."""
    heartbeat: Heartbeat
    """That heartbeat."""
    missing: Ranges
    """Ranges of the sequence numbers that the shop has uploaded and the cloud lacks."""

    @property
    def buffer_id(self) -> tuple[str | None, UUID]:
        return self.device, self.heartbeat.installation

    @property
    def shop_name(self) -> str:
        """The name that the registers of one shop share. By default, each device is a shop."""
        return self.heartbeat.shop_name or self.device or ""


async def record_heartbeat(
    records: KeyValueStore, key: ApiKey, heartbeat: Heartbeat, now: datetime
) -> ShopRecord:
    shop = ShopRecord(key.device, now, heartbeat, await find_missing_ranges(records, key, heartbeat))
    await records.put_record(
        "shop", format_buffer_key(key, heartbeat.installation), msgspec.json.encode(shop)
    )
    return shop


async def list_shop_records(
    records: KeyValueStore, tenant: str, environment: Environment
) -> list[ShopRecord]:
    """Return one record per installation. A shop that replaced its disk also has its old record and gaps."""
    return [
        msgspec.json.decode(record, type=ShopRecord)
        for record in await records.scan_records("shop", f"{tenant}:{environment}:")
    ]


async def list_all_shop_records(
    records: KeyValueStore, environment: Environment | None = None
) -> list[ShopRecord]:
    """Skip a damaged record, which its shop's next heartbeat replaces."""
    shops = []
    prefixes = (
        [f"{tenant.id}:{environment}:" for tenant in await list_tenants(records)] if environment else [""]
    )
    for prefix in prefixes:
        for record in await records.scan_records("shop", prefix):
            with suppress(ValueError):
                shops.append(msgspec.json.decode(record, type=ShopRecord))
    return shops
