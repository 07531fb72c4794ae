"""Keeps the age of each waiting sale when the host's clock is set.

A computer without a clock battery boots in the past, and is corrected once it is online. The sales that it
accepted meanwhile would otherwise seem late, and be signed as corrections of a day on which nothing was sold.
"""

import asyncio
import logging
import sqlite3
from datetime import datetime, timedelta
from functools import partial

from adapters.sqlite.database import Database
from edge_agent.timing import Timing

log = logging.getLogger(__name__)

_MIN_STEP_SECONDS = 300


class ClockStepMonitor:
    """Covers the sales of the current boot, or without a boot ID those after `last_sequence`."""

    def __init__(self, database: Database, timing: Timing, last_sequence: int) -> None:
        self._database, self._timing, self._last_sequence = database, timing, last_sequence
        self._boot_time = self._get_boot_time()
        for row in database.read(
            "SELECT boot_time, after_sequence FROM boot WHERE id = ?", (timing.boot_id,)
        ):
            self._boot_time, self._last_sequence = row
        self._lock = asyncio.Lock()

    def record_boot(self, connection: sqlite3.Connection) -> None:
        """Store which clock dates the sales of this boot. Call it in the transaction that adds a sale."""
        connection.execute(
            "UPDATE boot SET id = ?1, boot_time = ?2, after_sequence = ?3 WHERE id IS NOT ?1",
            (self._timing.boot_id, self._boot_time, self._last_sequence),
        )

    async def apply_step(self) -> None:
        """Shift `sold_at` by any step of the clock since the last call. Call it before using either."""
        if abs(self._get_boot_time() - self._boot_time) < _MIN_STEP_SECONDS:
            return
        async with self._lock:
            if abs(step_seconds := self._get_boot_time() - self._boot_time) >= _MIN_STEP_SECONDS:
                log.warning("The clock was set by %+.0f s, as are the times of waiting sales.", step_seconds)
                await self._database.write(partial(self._shift_sales, timedelta(seconds=step_seconds)))
                self._boot_time += step_seconds

    def _get_boot_time(self) -> float:
        timing = self._timing
        return timing.get_unix_time() - timing.get_uptime() if timing.get_uptime else 0

    def _shift_sales(self, step: timedelta, connection: sqlite3.Connection) -> None:
        connection.execute(
            "UPDATE boot SET boot_time = ? WHERE id = ?",
            (self._boot_time + step.total_seconds(), self._timing.boot_id),
        )
        rows = connection.execute(
            "SELECT sold_at, sequence FROM receipts WHERE sequence > ? AND signer != 'till' "
            "AND (synced_at IS NULL OR fiscal IN ('queued', 'in_doubt'))",
            (self._last_sequence,),
        ).fetchall()
        connection.executemany(
            "UPDATE receipts SET sold_at = ? WHERE sequence = ?",
            (((datetime.fromisoformat(sold_at) + step).isoformat(), sequence) for sold_at, sequence in rows),
        )
