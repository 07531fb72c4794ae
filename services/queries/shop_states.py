"""Derives each shop's condition from its last heartbeat, and removes closed shops from the lists."""

import asyncio
from collections import defaultdict
from datetime import datetime, timedelta
from typing import Literal, get_args
from uuid import UUID

import msgspec
from msgspec import Struct

from domain.environment import Environment
from handlers.ports import KeyValueStore
from services.shops import ShopRecord, list_shop_records

HEARTBEAT_TIMEOUT = timedelta(minutes=10)
LATE_INTERVAL_COUNT = 2.5
"""A heartbeat is late after this many of the agent's intervals, so a single lost one is tolerated."""

ShopCondition = Literal["unhealthy", "silent", "unknown", "degraded", "healthy"]
"""`unknown`: the heartbeat is late. `silent`: it is late, and older than HEARTBEAT_TIMEOUT."""

SHOP_CONDITIONS: tuple[ShopCondition, ...] = get_args(ShopCondition)

_REMOVAL_KIND = "shop_removal"


class ShopState(Struct, frozen=True):
    shop: ShopRecord
    condition: ShopCondition
    replaced_installations: tuple[ShopRecord, ...] = ()
    """The device's earlier installations. They raise no alert, as their buffers are gone."""

    @property
    def is_late(self) -> bool:
        return self.condition in ("silent", "unknown")

    @property
    def missing_count(self) -> int:
        return count_missing_receipts(self.shop)


class ShopRemoval(Struct, frozen=True):
    """Hides an installation until it sends another heartbeat."""

    device: str | None
    installation: UUID
    last_seen: datetime
    by: str
    reason: str


def count_missing_receipts(shop: ShopRecord) -> int:
    return sum(last - first + 1 for first, last in shop.missing)


async def list_shop_states(
    records: KeyValueStore, tenant: str, environment: Environment, now: datetime
) -> list[ShopState]:
    """Return each shop with its condition, in the order of `SHOP_CONDITIONS` (most severe first)."""
    shop_records, removal_records = await asyncio.gather(
        list_shop_records(records, tenant, environment),
        records.scan_records(_REMOVAL_KIND, f"{tenant}:{environment}:"),
    )
    removals = (msgspec.json.decode(record, type=ShopRemoval) for record in removal_records)
    removed_heartbeats = {(removal.device, removal.installation, removal.last_seen) for removal in removals}
    shops_by_device: defaultdict[str | None, list[ShopRecord]] = defaultdict(list)
    for shop in sorted(shop_records, key=lambda shop: shop.last_seen, reverse=True):
        if (shop.device, shop.heartbeat.installation, shop.last_seen) not in removed_heartbeats:
            shops_by_device[shop.device].append(shop)
    states = []
    for latest, *others in shops_by_device.values():
        replaced = tuple(shop for shop in others if _is_late(shop, now))
        states.append(ShopState(latest, _derive_condition(latest, now), replaced))
        # Two agents that run with one key are both listed.
        states += (ShopState(shop, _derive_condition(shop, now)) for shop in others if shop not in replaced)
    return sorted(
        states,
        key=lambda state: (
            SHOP_CONDITIONS.index(state.condition),
            state.shop.shop_name,
            state.shop.device or "",
        ),
    )


async def remove_installation(
    records: KeyValueStore, tenant: str, environment: Environment, shop: ShopRecord, by: str, reason: str
) -> None:
    """Hide `shop`. Its documents, its key and its record stay."""
    installation = shop.heartbeat.installation
    removal = ShopRemoval(shop.device, installation, shop.last_seen, by, reason)
    key = f"{tenant}:{environment}:{(shop.device or '').encode().hex()}:{installation}"
    await records.put_record(_REMOVAL_KIND, key, msgspec.json.encode(removal))


def _is_late(shop: ShopRecord, now: datetime) -> bool:
    age_seconds = (now - shop.last_seen).total_seconds()
    return age_seconds > shop.heartbeat.interval_seconds * LATE_INTERVAL_COUNT


def _derive_condition(shop: ShopRecord, now: datetime) -> ShopCondition:
    if _is_late(shop, now):
        return "silent" if now - shop.last_seen > HEARTBEAT_TIMEOUT else "unknown"
    has_undelivered = shop.missing or shop.heartbeat.dead_letters
    return "degraded" if has_undelivered and shop.heartbeat.health == "healthy" else shop.heartbeat.health
