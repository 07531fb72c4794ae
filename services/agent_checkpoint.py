"""A host's second checkpoint: the cursors that its edge agents hold into their histories.

A snapshot of a whole machine takes the checkpoint file back with the store, but not the agents. The host
signs each cursor, so one that names a page which the store lacks proves a rollback, and cannot be forged.
"""

import hmac
import logging
from datetime import datetime, timedelta
from time import monotonic

from domain.device_history import HistoryCursor
from handlers.ports import Clock, KeyValueStore
from services.lost_interval import AWAITED_AGENTS_RECORD, TEST_AGENTS_ONLY, read_interval_end
from services.shops import ShopRecord, list_all_shop_records

log = logging.getLogger(__name__)

MIN_DOWNTIME = timedelta(minutes=2)
"""After a shorter one, a start is taken as a restart, and nothing waits."""
AGENT_TIMEOUT = timedelta(seconds=90)
"""An online agent has sent a heartbeat and an upload by then, whatever the state of its circuit breaker."""

_BEHIND_RECORD = ("store", "behind")
"""Holds the restore time in the cursor that proved the store to be behind."""
_SUPERSEDED_RECORD = ("store", "superseded-restore")
"""The same after `restored`, whose clock may give a time before that one."""


async def sign_cursor(
    records: KeyValueStore, master_key: bytes, device_key: str, cursor: HistoryCursor
) -> HistoryCursor:
    """Append the time of the last restore and a MAC to the fingerprint, which an agent only stores."""
    message = f"{cursor.fingerprint}:{await _read_restore_time(records)}"
    mac = _compute_mac(master_key, device_key, cursor.index, message)
    return HistoryCursor(cursor.index, f"{message}:{mac}")


def remove_signature(cursor: HistoryCursor) -> HistoryCursor:
    return HistoryCursor(cursor.index, cursor.fingerprint.partition(":")[0])


async def record_unknown_cursor(
    records: KeyValueStore, master_keys: list[bytes], device_key: str, cursor: HistoryCursor
) -> None:
    """Mark the store as behind if it has issued `cursor`, whose page it lacks, since its last restore."""
    message, _, mac = cursor.fingerprint.rpartition(":")
    expected_macs = (_compute_mac(key, device_key, cursor.index, message) for key in master_keys)
    if not any(hmac.compare_digest(mac.encode(), expected.encode()) for expected in expected_macs):
        return
    restore_time = message.rpartition(":")[2].encode()
    is_superseded = restore_time == await records.get_record(*_SUPERSEDED_RECORD)
    if not is_superseded and int(restore_time) >= await _read_restore_time(records):
        log.error("An edge agent has made an upload that the store lacks. See docs/how-to/restore-a-host.md.")
        await records.put_record(*_BEHIND_RECORD, restore_time)


async def is_behind_agents(records: KeyValueStore) -> bool:
    return bool(await records.get_record(*_BEHIND_RECORD))


async def clear_behind_mark(records: KeyValueStore) -> None:
    if restore_time := await records.get_record(*_BEHIND_RECORD):
        await records.put_record(*_SUPERSEDED_RECORD, restore_time)
    for record in (_BEHIND_RECORD, AWAITED_AGENTS_RECORD):
        await records.put_record(*record, b"")


class AgentWait:
    """Keeps a host from signing and sending, after a long downtime, until its agents have reported.

    Each must report: one that made no upload in a lost interval confirms an older copy too. Production
    documents wait only for production agents.
    """

    def __init__(self, records: KeyValueStore, clock: Clock) -> None:
        self._records, self._clock = records, clock
        self._awaited_shops: list[ShopRecord] = []
        self._production_shops: list[ShopRecord] = []
        self._deadline: float | None = None

    async def start(self, checkpoint_time: datetime | None) -> None:
        """Await the agents that were online when the store was last in use.

        `checkpoint_time` is that of the checkpoint file's last write. A store that was moved has none.
        """
        shops, now = await list_all_shop_records(self._records), self._clock()
        was_waiting = bool(await self._records.get_record(*AWAITED_AGENTS_RECORD))
        last_used_at = max([checkpoint_time or now, *(shop.last_seen for shop in shops)])
        if was_waiting or now - last_used_at > MIN_DOWNTIME:
            self._awaited_shops = [shop for shop in shops if last_used_at - shop.last_seen < MIN_DOWNTIME]
        production_ids = {shop.buffer_id for shop in await list_all_shop_records(self._records, "PRODUCTION")}
        self._production_shops = [shop for shop in self._awaited_shops if shop.buffer_id in production_ids]
        if self._awaited_shops:
            log.warning("Nothing is signed until the edge agents confirm that the store is current.")
        if was_waiting or self._awaited_shops:
            # The time of day is often set just after a boot.
            self._deadline = monotonic() + AGENT_TIMEOUT.total_seconds()
            value = b"1" if self._production_shops else TEST_AGENTS_ONLY
            await self._records.put_record(*AWAITED_AGENTS_RECORD, value)

    async def end_if_confirmed(self) -> None:
        """End the wait if every awaited agent has sent a heartbeat without a new gap, or at the timeout."""
        if self._deadline is None:
            return
        shops = {shop.buffer_id: shop for shop in await list_all_shop_records(self._records)}

        def is_confirmed(awaited: ShopRecord) -> bool:
            current = shops.get(awaited.buffer_id, awaited)
            return current.last_seen != awaited.last_seen and set(current.missing) <= set(awaited.missing)

        if monotonic() >= self._deadline or all(map(is_confirmed, self._awaited_shops)):
            await self._records.put_record(*AWAITED_AGENTS_RECORD, b"")
            self._deadline = None
        elif self._production_shops and all(map(is_confirmed, self._production_shops)):
            await self._records.put_record(*AWAITED_AGENTS_RECORD, TEST_AGENTS_ONLY)
            self._production_shops = []


async def _read_restore_time(records: KeyValueStore) -> int:
    """Return the time of the last restore in Unix milliseconds, or 0 if there has been none."""
    end = await read_interval_end(records)
    return round(end.timestamp() * 1000) if end else 0


def _compute_mac(master_key: bytes, device_key: str, index: int, message: str) -> str:
    return hmac.digest(master_key, f"history cursor:{device_key}:{index}:{message}".encode(), "sha256")[
        :16
    ].hex()
