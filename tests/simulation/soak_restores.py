"""The soak test's operator, who restores the host, the shops and the edge unit, and decides doubts."""

import asyncio
import json
import shutil
import time
from contextlib import suppress
from itertools import cycle

from domain.errors import CommandError, ServiceUnavailableError
from edge_agent.storage import operator_actions
from edge_agent.storage.buffer import BUFFER_FILE
from edge_agent.storage.receipt import UploadState
from fiscalflow.runtime.edge_buffer import open_existing_buffer
from fiscalflow.sandbox.tenants import OTP, SELLERS
from tests.simulation import soak_checks
from tests.simulation.shop import record_ledger_decisions

MAX_LOST_SALES = 20
"""A resend is held only if its receipt is among the drive's last 50 documents."""
RESEND_PERIOD_SECONDS = 60
"""Senders repeat what was acknowledged from this long before the backup."""
SETTLE_TIMEOUT_SECONDS = 180


class SoakOperator:
    def __init__(self, soak):
        self._soak, self._rng = soak, soak.rng
        self._decision_count = 0

    async def restore_repeatedly(self, deadline):
        """Restore one program at a time: for two losses at once, see docs/explanation/guarantees.md."""
        soak = self._soak
        for program in cycle((soak.agents[0], soak.server, soak.edge_unit, soak.agents[1])):
            await asyncio.sleep(self._rng.uniform(0, 10))
            if time.monotonic() > deadline:
                return
            backup_directory, start_time = soak.directory / "backup", time.monotonic() - RESEND_PERIOD_SECONDS
            command = ("backup",) if program is soak.server else ("edge", "backup")
            await program.run_command(*command, backup_directory)
            await asyncio.sleep(self._rng.uniform(1, 15))
            async with soak.server.restart_lock:
                restore = self._restore_host if program is soak.server else self._restore_agent
                await restore(program, backup_directory)
                program.restore_count += 1
                await soak.senders.resend_requests(program, start_time)
                await _wait_until(self._has_every_upload, "the uploads after a restore")
                if program in soak.agents:
                    # A new buffer's first responses have provisional IDs, which the cloud does not know.
                    await soak.senders.resend_requests(program, start_time)

    async def decide_repeatedly(self):
        while True:
            await asyncio.sleep(3)
            for agent, register in zip(self._soak.agents, self._soak.registers, strict=True):
                if agent.restore_count:
                    async with agent.restore_lock:
                        await self._decide_held_sales(agent, register)
            for tenant in range(len(self._soak.tenants)) if self._soak.server.restore_count else ():
                async with self._soak.server.restore_lock:
                    await self._decide_doubts(tenant)

    async def _restore_host(self, server, backup_directory):
        """Follow the documented procedure."""
        async with server.restore_lock:
            await server.kill()
            for name in ("master.key", "sandbox.json"):
                shutil.copy(server.data_directory / name, backup_directory)
            _replace_directory(server.data_directory, backup_directory)
            await server.run_command("restored", "--by", "the operator")
            for tenant, seller in SELLERS.items():
                seller_path = self._soak.directory / "seller.json"
                seller_path.write_text(json.dumps(seller.model_dump(mode="json")))
                flags = "--environment", "SANDBOX", "--name", "main", "--seller", seller_path, "--otp", OTP
                await server.run_command("unit", "onboard", tenant, *flags)
            await server.start()
        self._soak.fault_counts["host restores"] += 1

    async def _restore_agent(self, agent, backup_directory):
        async def has_small_backlog():
            return await _count_backlog(agent) <= MAX_LOST_SALES

        is_lost = (agent.restore_count + (agent is self._soak.agents[1])) % 2
        async with agent.restart_lock:
            await _wait_until(has_small_backlog, f"the backlog of {agent.name}")
            async with agent.restore_lock:
                await agent.kill()
                _replace_directory(agent.data_directory, backup_directory)
                if is_lost:
                    (agent.data_directory / BUFFER_FILE).unlink()
                await agent.start()
        owner = "edge unit" if agent is self._soak.edge_unit else "shop"
        self._soak.fault_counts[f"{owner} {'buffers lost' if is_lost else 'restores'}"] += 1

    async def _has_every_upload(self):
        """Return whether every agent has just reported no gap, and hardly any backlog."""
        soak, shops = self._soak, []
        for tenant in range(len(soak.tenants)):
            _, body = await soak.call_api(f"{soak.server.url}/api/v1/shops", tenant)
            shops += (body or {}).get("shops", [])
        return len(soak.programs) - 1 == sum(
            soak_checks.get_age_seconds(shop["last_seen"]) < 3
            and not shop["missing"]
            and shop["heartbeat"]["last_sequence"] - shop["heartbeat"]["synced_through"] <= MAX_LOST_SALES
            for shop in shops
        )

    async def _decide_held_sales(self, agent, register):
        with suppress(CommandError, ServiceUnavailableError):
            async with open_existing_buffer(agent.data_directory) as buffer:
                await operator_actions.retry_all_dead_letters(buffer)
                self._soak.fault_counts["held sales decided"] += await record_ledger_decisions(
                    buffer, [register]
                )

    async def _decide_doubts(self, tenant):
        soak = self._soak
        for kind, id_field in (("invoices", "id"), ("receipts", "receipt_id")):
            _, page = await soak.call_api(f"{soak.server.url}/api/v1/{kind}?status=FAILED&limit=1000", tenant)
            in_doubt = [document for document in (page or {}).get(kind, []) if document["in_doubt"]]
            ledgers = soak_checks.read_ledgers(soak, tenant) if in_doubt else {}
            for document in in_doubt:
                self._decision_count += 1
                identity = document["invoice_number"] if kind == "invoices" else document["total"]
                ledger = ledgers["invoice" if kind == "invoices" else "online"]
                decision = {
                    "booked": identity in dict(ledger),
                    "by": "the operator",
                    "reason": f"check {self._decision_count}",
                }
                url = f"{soak.server.url}/api/v1/{kind}/{document[id_field]}/decision"
                status, _ = await soak.call_api(url, tenant, decision, {"Prefer": "respond-async"})
                soak.fault_counts["doubts decided"] += status in (200, 202)
                if decision["booked"]:
                    soak.decided_ids.add(document[id_field])


async def _count_backlog(agent):
    async with open_existing_buffer(agent.data_directory) as buffer:
        return buffer.get_total_counts()[UploadState.PENDING]


def _replace_directory(directory, source):
    shutil.rmtree(directory)
    source.rename(directory)


async def _wait_until(predicate, subject):
    deadline = time.monotonic() + SETTLE_TIMEOUT_SECONDS
    while not await predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {SETTLE_TIMEOUT_SECONDS} s for {subject}.")
        await asyncio.sleep(0.5)
