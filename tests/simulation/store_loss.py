"""Loses one of the cloud's stores, or rolls it back, amid the other faults. Then every sender resends."""

import asyncio
import re
import sqlite3
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from adapters.azure import layout
from adapters.local_queue import LocalQueue
from domain.errors import CommandError
from fiscalflow.runtime import host_checkpoint
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import build_services
from services.maintenance.restore import accept_restored_store
from services.maintenance.table_restore import TableRestore
from tests.simulation.chaos import COSMOS_LOSSES, HOST_LOSSES, TABLE_LOSSES
from tests.simulation.clients import submit_until_acknowledged
from tests.simulation.loop import CURRENT_PROCESS
from tests.simulation.network import AUTHORITIES_URL
from tests.simulation.onboarded import MASTER_KEY
from tests.simulation.shop import POLICY

_COSMOS_CONTAINERS = tuple(container["id"] for container in layout.CONTAINERS)
_MISSING_SETUP = re.compile(r"^(LookupError|IndexError): ", re.MULTILINE)
_SNAPSHOT_DELAYS_SECONDS = (2, 30, 150)
_LOST_INTERVALS_SECONDS = (2, 30, 150, 400, 400)
_TABLE_SETS = (layout.TABLES, layout.TABLES, (layout.INTAKE_TABLE,), (layout.RECORDS_TABLE,))


class HostSnapshot:
    """A copy of the SQLite file. Only the checkpoint tells the operator that it has been put back."""

    def __init__(self, harness):
        self._database = harness.storage.database
        self._settings = Settings.model_construct(
            data=harness.directory, checkpoint_directory=harness.directory
        )
        self._copy = harness.enter_context(closing(sqlite3.connect(":memory:")))
        with closing(sqlite3.connect(self._database.path)) as connection:
            connection.backup(self._copy)

    def lacks_history_pages(self):
        sql = "SELECT count(*) FROM records WHERE kind = 'device-history'"
        with closing(sqlite3.connect(self._database.path)) as connection:
            return self._copy.execute(sql).fetchone() < connection.execute(sql).fetchone()

    def assign_new_id(self):
        """Make the copy another store, as an operator creates one who has no backup."""
        sql = "INSERT OR REPLACE INTO records VALUES ('store', 'id', CAST('replacement' AS BLOB))"
        with self._copy:
            self._copy.execute(sql)

    def restore_copy(self):
        """Replace the store, and return whether the server refuses it until `restored` has run."""
        # The server writes its checkpoint on a thread, which the virtual loop cannot schedule.
        host_checkpoint.reset_checkpoint(self._settings, self._database)
        with closing(sqlite3.connect(self._database.path)) as connection:
            self._copy.backup(connection)
        try:
            host_checkpoint.reject_older_copy(self._settings, self._database)
        except CommandError:
            return True
        return False


class AzureSnapshot:
    """A copy of some containers or tables. The others keep their later state."""

    def __init__(self, storage, names, *, is_empty):
        self._partitions, self._names = storage.partitions, names
        self._copy = {} if is_empty else {key: dict(items) for key, items in self._partitions.items()}

    def restore_copy(self):
        for key, items in self._partitions.items():
            if key[0] in self._names:
                items.clear()
                items.update(self._copy.get(key, {}))


class StoreLossInjector:
    def __init__(self, harness):
        self._harness, self._scheduler, self._storage = harness, harness.scheduler, harness.storage
        self.loss_count = 0
        self.running_event = asyncio.Event()
        """Cleared while the cloud is stopped for a restore."""
        self.running_event.set()
        self.has_lost_streams = False
        self.has_lost_records = False
        self.is_host_behind = False
        """The host lost history pages, and `restored` has not run, as its checkpoint showed no loss."""
        self._empty_host, self._processes = None, []
        self._storage.open_store = partial(self._open_when_running, self._storage.open_store)

    async def inject_losses(self):
        rng, is_host = self._scheduler.rng, self._storage.is_single_worker
        if is_host:
            self._empty_host = HostSnapshot(self._harness)
        else:
            await self._storage.fault_free_store.maintenance.export_records()
        await asyncio.sleep(1)  # The first document is sent then.
        for index in range(rng.choice((1, 1, 1, 2))):
            await self._sleep_randomly(_SNAPSHOT_DELAYS_SECONDS)
            if is_host:
                await self._inject_host_loss(HOST_LOSSES[1] if index else _select_loss(rng, HOST_LOSSES))
            elif self._scheduler.draw_bool(0.4):
                await self._inject_cosmos_loss(_select_loss(rng, COSMOS_LOSSES))
            else:
                await self._inject_table_loss(_select_loss(rng, TABLE_LOSSES))
            await self._send_workload(max_delay_seconds=30)

    async def resend_workload(self):
        """Resend once more after the faults, as a sender that gave up among them would."""
        if self.loss_count:
            await asyncio.sleep(15)  # Every crashed process has restarted by then.
            await self._send_workload(max_delay_seconds=0)
            # Only a heartbeat tells an idle agent what to upload again.
            await asyncio.sleep(POLICY.heartbeat_seconds + POLICY.sync_seconds)

    async def _open_when_running(self, open_store, *arguments):
        await self.running_event.wait()
        self._processes.append(CURRENT_PROCESS.get())
        return await open_store(*arguments)

    async def _send_workload(self, max_delay_seconds):
        await asyncio.gather(
            *(
                submit_until_acknowledged(
                    self._harness, item, self._scheduler.rng.uniform(0, max_delay_seconds)
                )
                for item in self._harness.workload
                if not item.shop  # A shop uploads again by itself.
            )
        )

    async def _inject_host_loss(self, fault):
        snapshot = HostSnapshot(self._harness)
        if fault.endswith("lost"):
            snapshot = self._empty_host
            snapshot.assign_new_id()
        await self._sleep_randomly(_LOST_INTERVALS_SECONDS)
        await self._stop_cloud(fault)
        self._discard_acknowledgements()
        self.is_host_behind |= snapshot.lacks_history_pages()
        if snapshot.restore_copy():
            await self._run_restored()
            self.is_host_behind = False
        self._start_cloud()

    async def _inject_cosmos_loss(self, fault):
        snapshot = AzureSnapshot(self._storage, _COSMOS_CONTAINERS, is_empty=fault.endswith("lost"))
        await self._sleep_randomly(_LOST_INTERVALS_SECONDS)
        await self._stop_cloud(fault)
        self._discard_acknowledgements()
        snapshot.restore_copy()
        self._storage.reconnect()
        # A restore creates another account, which the app refuses until this has run.
        await self._run_restored()
        self._start_cloud()

    async def _inject_table_loss(self, fault):
        """The workers go on, and senders resend, until an operator notices the loss."""
        names = self._scheduler.rng.choice(_TABLE_SETS)
        snapshot = AzureSnapshot(self._storage, names, is_empty=fault.endswith("lost"))
        await self._sleep_randomly(_LOST_INTERVALS_SECONDS)
        if self._scheduler.draw_bool(0.5):
            await self._storage.fault_free_store.maintenance.export_records()
        snapshot.restore_copy()
        errors = self._harness.unexpected_errors
        error_count, self.has_lost_records = (
            len(errors),
            self.has_lost_records or layout.RECORDS_TABLE in names,
        )
        if self._scheduler.draw_bool(0.5):
            await self._send_workload(max_delay_seconds=10)
        await self._stop_cloud(fault)
        if layout.RECORDS_TABLE in names:
            # A failed attempt for want of the document's unit or account is logged with a traceback.
            errors[error_count:] = [
                error for error in errors[error_count:] if not _MISSING_SETUP.search(error)
            ]
        self._storage.reconnect()
        await self._storage.fault_free_store.maintenance.repair_damage()
        await TableRestore(self._build_services()).restore_tables()
        self._start_cloud()

    async def _sleep_randomly(self, max_seconds_choices):
        rng = self._scheduler.rng
        await self._scheduler.sleep_at_least(rng.uniform(0, rng.choice(max_seconds_choices)))

    async def _stop_cloud(self, fault):
        """Stop the workers until every delayed request has arrived, as a restore takes minutes."""
        self._scheduler.record_fault(fault)
        self.loss_count += 1
        self.running_event.clear()
        while self._processes:
            self._processes.pop().kill()
        await asyncio.sleep(max(0, self._scheduler.last_delay_end - self._scheduler.loop.time()) + 1)

    def _start_cloud(self):
        self.running_event.set()

    def _discard_acknowledgements(self):
        self.has_lost_streams = True
        for item in self._harness.workload:
            if not item.shop:
                item.acknowledgements.clear()

    def _build_services(self):
        settings, store = Settings(simulator=AUTHORITIES_URL), self._storage.fault_free_store
        return build_services(
            *(settings, store, LocalQueue(), self._harness.network, MASTER_KEY),
            is_single_worker=False,
            clock=self._scheduler.loop.now,
        )

    async def _run_restored(self):
        """Run `restored`, and give each retired unit a new chain."""
        services, is_azure = self._build_services(), not self._storage.is_single_worker
        result = await accept_restored_store(services, "the operator", has_separate_intake=is_azure)
        for unit in result.retired_units:
            id, created_at = f"{self.loss_count}{unit.id[1:]}", self._scheduler.loop.now()
            await services.accounts.save_unit(replace(unit, id=id, created_at=created_at))
        await self._storage.fault_free_store.maintenance.export_records()


def _select_loss(rng, losses):
    loss, rollback = losses
    return rng.choice((loss, rollback, rollback))
