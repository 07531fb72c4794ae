"""Deletes a shop's buffer or replaces it with an older copy, after which its POS resends every sale."""

import sqlite3
from contextlib import closing

from edge_agent.storage.checkpoint import detect_loss, get_positions
from edge_agent.storage.sign_queue import SignQueue
from tests.simulation.clients import submit_until_acknowledged
from tests.simulation.loop import start_detached_task


class BufferLossInjector:
    def __init__(self, harness, shop, path):
        self._harness, self._shop, self._path = harness, shop, path
        self._backup_path = path.with_suffix(".backup")
        self._backup_checkpoint = None
        self.has_lost_buffer = False

    async def inject_fault(self):
        scheduler, shop = self._harness.scheduler, self._shop
        if not self._backup_path.exists() or scheduler.draw_bool(0.2):
            self._copy_buffer()
        if not (shop.can_lose_buffer() and (fault := scheduler.draw_fault(shop.buffer_name))):
            return
        is_snapshot = fault.endswith("checkpoint") and self._backup_checkpoint
        checkpoint = self._backup_checkpoint if is_snapshot else self._read_checkpoint()
        shop.kill_agent()
        shop.close()
        for suffix in ("", "-wal", "-shm"):
            self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)
        if "rolled back" in fault:
            self._backup_path.copy(self._path)
        self.has_lost_buffer = True
        await shop.reopen_buffer(lambda buffer: detect_loss(buffer, checkpoint))
        for workload_item in self._harness.workload:
            if workload_item.shop is shop:
                # A sale that was never uploaded gets another ID in a new buffer.
                workload_item.acknowledgements.clear()
                start_detached_task(self._resend_until_acknowledged(workload_item))

    async def _resend_until_acknowledged(self, workload_item):
        while not workload_item.acknowledgements:
            delay_seconds = self._harness.scheduler.rng.uniform(0, 20)
            await submit_until_acknowledged(self._harness, workload_item, delay_seconds)

    def _read_checkpoint(self):
        return get_positions(self._shop.buffer, self._shop.get_chain_head())

    def _copy_buffer(self):
        # A snapshot from before the first contact with the register equals a new device on a used register.
        is_new_device = self._shop.registers and not SignQueue(self._shop.buffer).get_position()
        self._backup_checkpoint = None if is_new_device else self._read_checkpoint()
        self._backup_path.unlink(missing_ok=True)
        with (
            closing(sqlite3.connect(self._path)) as source,
            closing(sqlite3.connect(self._backup_path)) as target,
        ):
            source.backup(target)
