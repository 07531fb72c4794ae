"""python -m tests.simulation.soak: real processes, under kill -9, full disks, hangs and restores.

It needs Linux. A disk is made full by setting a process's file size limit to zero, which fails every write.
"""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, closing, nullcontext, suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

import aiohttp
import psutil

from fiscalflow.sandbox.tenants import SELLERS
from simulators.authorities import Authorities
from simulators.register import Model, RegisterSimulator, serve_tcp
from simulators.server import serve_simulator
from simulators.web_requests import TaskFault, TaskFaultKind, WebRequestsSimulator
from simulators.web_requests.server import serve_web_requests
from tests.simulation import atol_mutant, programs, soak_checks
from tests.simulation.programs import RestartableProcess
from tests.simulation.shop import deliver_to_ofd
from tests.simulation.soak_restores import SoakOperator
from tests.simulation.soak_senders import EDGE_UNIT_TENANT, KINDS, SoakSenders

ATOL_TENANT = 1
"""The index of the tenant whose shop has an ATOL register. The other has a Shtrih register."""
WORKER_COUNT = 3
QUIESCENCE_TIMEOUT_SECONDS = 420
STEADY_STATE_FRACTION = 0.2
"""The final fraction of the run has no kills, as only a long-running process shows a memory leak."""


class SoakTest:
    def __init__(self, directory, seed):
        self.directory, self.rng = directory, Random(seed)
        self.fault_counts = Counter()
        self.acknowledgements = {kind: {} for kind in KINDS}
        """The acknowledging response of each document, by kind and then by (tenant, identity)."""
        self.cash_moves = [[], []]
        """The kopecks of each acknowledged cash move, by tenant."""
        self.errors = []
        self.decided_ids = set()
        """The documents that were recorded as booked after a restore, whose signatures may be lost."""
        self.senders, self.operator = SoakSenders(self), SoakOperator(self)

    async def start_processes(self, stack):
        self.authorities = stack.enter_context(closing(Authorities()))
        simulator = await stack.enter_async_context(serve_simulator(self.authorities))
        self._session = await stack.enter_async_context(
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=20))
        )
        self.server = RestartableProcess(
            self.directory, "server", "serve", "--sandbox", "--workers", str(WORKER_COUNT)
        )
        self.server.environment["FISCALFLOW_SIMULATOR"] = simulator
        stack.push_async_callback(self.server.kill)
        await self.server.start()
        self.tenants = json.loads((self.server.data_directory / "sandbox.json").read_text())["tenants"]
        self.agents, self.registers = [], []
        for number, tenant in enumerate(self.tenants):
            is_atol = number == ATOL_TENANT
            register = (WebRequestsSimulator if is_atol else RegisterSimulator)(
                Model(drive_serial=f"999907890000000{number}"),
                deliver=lambda document: deliver_to_ofd(self.authorities.ofd.receive, document),
            )
            address = await stack.enter_async_context(
                (serve_web_requests if is_atol else serve_tcp)(register)
            )
            flags = ["--register-driver", "atol", "--register-url"] if is_atol else ["--register-port"]
            flags += [address, "--cloud", self.server.url, "--key", tenant["edge_key"]]
            agent = RestartableProcess(self.directory, f"agent-{number}", "edge", "run", *flags)
            stack.push_async_callback(agent.kill)
            await agent.start()
            self.agents.append(agent)
            self.registers.append(register)
        self.edge_unit = await self._start_edge_unit(stack)
        self.programs = [self.server, *self.agents, self.edge_unit]
        stack.callback((decision_task := asyncio.create_task(self.operator.decide_repeatedly())).cancel)
        decision_task.add_done_callback(
            lambda task: task.cancelled() or self.errors.append(repr(task.exception()))
        )

    async def _start_edge_unit(self, stack):
        tenant = self.tenants[EDGE_UNIT_TENANT]["id"]
        key_flags = "--environment", "SANDBOX", "--device", "till-1"
        key = (await self.server.run_command("key", "issue", tenant, *key_flags)).strip()
        seller_path = self.directory / "edge-unit-seller.json"
        seller_path.write_text(json.dumps(SELLERS[tenant].model_dump(mode="json")))
        flags = "--sandbox", "--seller", seller_path, "--cloud", self.server.url, "--key", key
        edge_unit = RestartableProcess(self.directory, "edge-unit", "edge", "run", *flags)
        stack.push_async_callback(edge_unit.kill)
        await edge_unit.start()
        return edge_unit

    async def call_api(self, url, tenant, body=None, headers=None):
        headers = {"X-API-Key": self.tenants[tenant]["api_key"], **(headers or {})}
        try:
            async with self._session.request(
                "POST" if body else "GET", url, json=body, headers=headers
            ) as response:
                return response.status, await response.json()
        except aiohttp.ClientError, TimeoutError:
            return None, None

    async def run_workload(self, seconds):
        sender_task = asyncio.create_task(self.senders.send_until_stopped())
        await self._inject_faults(time.monotonic() + seconds * (1 - STEADY_STATE_FRACTION))
        deadline = time.monotonic() + seconds * STEADY_STATE_FRACTION
        while time.monotonic() < deadline:
            for program in self.programs:
                program.sample_memory()
            await asyncio.sleep(1)
        self.senders.is_stopped = True
        await sender_task

    async def _inject_faults(self, kill_deadline):
        await asyncio.gather(
            self._hang_authorities(kill_deadline),
            self._inject_task_faults(kill_deadline),
            self._kill_workers(kill_deadline),
            self.operator.restore_repeatedly(kill_deadline),
            *(self._restart_repeatedly(program, kill_deadline) for program in self.programs),
        )

    async def _restart_repeatedly(self, program, deadline):
        while time.monotonic() < deadline:
            await asyncio.sleep(self.rng.uniform(0, 22))
            async with program.restart_lock:
                await self._restart_program(program)

    async def _restart_program(self, program):
        if self.rng.random() < 0.3:
            self.fault_counts["full disks"] += 1
            program.set_disk_full(True)
            await asyncio.sleep(self.rng.uniform(1, 6))
            program.set_disk_full(False)
            await asyncio.sleep(self.rng.choice((0, 5)))
        if not program.is_running:
            self.errors.append(f"{program.name} exited unexpectedly")
        await program.kill()
        self.fault_counts["kills"] += 1
        await program.start()

    async def _kill_workers(self, deadline):
        while time.monotonic() < deadline:
            await asyncio.sleep(self.rng.uniform(0, 20))
            async with self.server.restart_lock:  # A worker that dies during the start fails the start.
                if workers := self.server.list_workers():
                    with suppress(psutil.NoSuchProcess):
                        self.rng.choice(workers).kill()
                        self.fault_counts["kills of one worker"] += 1

    async def _hang_authorities(self, deadline):
        while time.monotonic() + 30 < deadline:
            await asyncio.sleep(self.rng.uniform(5, 20))
            authority = self.rng.choice((self.authorities.zatca, self.authorities.atol))
            authority.inject("delay", times=None, seconds=90)
            self.fault_counts["hangs"] += 1
            await asyncio.sleep(self.rng.uniform(2, 10))
            authority.clear_faults()
            authority.inject("lose_answer", times=3)

    async def _inject_task_faults(self, deadline):
        register = self.registers[ATOL_TENANT]
        while time.monotonic() < deadline:
            fault_kind, task_type = (
                self.rng.choice(list(TaskFaultKind)),
                self.rng.choice(("sell", "sell", "cashIn")),
            )
            register.faults[:] = [TaskFault(fault_kind, task_type, seconds=self.rng.choice((0, 0, 2)))]
            await asyncio.sleep(self.rng.uniform(1, 4))
            self.fault_counts["ATOL register faults"] += not register.faults
            register.faults.clear()
            register.machine.load_paper()

    async def check_final_state(self):
        for authority in (self.authorities.zatca, self.authorities.atol):
            authority.clear_faults()
        for _ in range(QUIESCENCE_TIMEOUT_SECONDS // 5):
            listings = await soak_checks.fetch_listings(self)
            statuses = [document["status"] for documents in listings.values() for document in documents]
            if statuses == ["CLEARED"] * sum(map(len, self.acknowledgements.values())):
                break
            await asyncio.sleep(5)
        self.errors += soak_checks.check_ledgers(self, listings)
        self.errors += soak_checks.check_cash_moves(self.cash_moves, self.registers)
        self.errors += soak_checks.check_memory_growth(self.programs)

    async def verify_store(self):
        try:
            print(await self.server.run_command("verify"))
        except RuntimeError as error:
            self.errors.append(str(error))


async def run_soak_test(directory, seconds, seed):
    soak_test = SoakTest(directory, seed)
    async with AsyncExitStack() as stack:
        await soak_test.start_processes(stack)
        await soak_test.run_workload(seconds)
        await soak_test.check_final_state()
    await soak_test.verify_store()
    for program in soak_test.programs:
        print(f"{program.name}: {program.describe_memory()}")
        soak_test.errors += program.find_tracebacks()[:3]
    print(", ".join(f"{count} {name}" for name, count in sorted(soak_test.fault_counts.items())))
    print(
        ", ".join(
            f"{len(acknowledgements):,} {kind} documents"
            for kind, acknowledgements in soak_test.acknowledgements.items()
        )
    )
    print(f"{sum(map(len, soak_test.cash_moves)):,} cash moves")
    print("\n".join(soak_test.errors[:50]) or "Every document was booked once.")
    return bool(soak_test.errors)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=1, help="seeds the random choices, but not the timing")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="an empty directory for the data and logs")
    parser.add_argument("--mutant", action="store_true", help="post a new uuid after silence; must fail")
    options = parser.parse_args()
    mutation = patch.object(programs, "CLI_COMMAND", [sys.executable, "-m", atol_mutant.__name__])
    with TemporaryDirectory() as directory, mutation if options.mutant else nullcontext():
        return asyncio.run(run_soak_test(options.keep or Path(directory), options.minutes * 60, options.seed))


if __name__ == "__main__":
    sys.exit(main())
