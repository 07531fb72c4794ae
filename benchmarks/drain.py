"""Measures the upload of 30 days of offline receipts from an edge agent to a single-host cloud.

The offline period uses a simulated clock, with the agent's buffer and workers in this process. The upload
runs in real time, between `fiscalflow edge run` and `fiscalflow serve`.

Usage: python -m benchmarks.drain [RECEIPT_COUNT]
"""

import asyncio
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import override

from adapters.sqlite.database import Database
from adapters.transport import HttpResponse, TransportError
from benchmarks import work
from benchmarks.edge import post_sales, query_rows, run_agent, serve_register
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    LoadResult,
    fetch_json,
    find_free_port,
    get_peak_megabytes,
    print_report,
    require,
    run_server,
)
from domain.parsing import parse_request
from domain.russia import ResolvedSale, Sale, ShopSettings
from edge_agent.agent import Agent
from edge_agent.cloud_client import CloudClient
from edge_agent.policy import EdgePolicy
from edge_agent.register import Intent, Outcome, Register, Signed
from edge_agent.register.archive import ArchivedDocument
from edge_agent.register.outcomes import StoreIntent
from edge_agent.storage.buffer import BUFFER_FILE, BUFFER_FORMAT_VERSION, Buffer, read_schema
from edge_agent.timing import Timing
from simulators.register import DriveDocumentType, MemoryPort, RegisterSimulator

OFFLINE_HOURS, SAMPLE_COUNT = 30 * 24, 200


class OffsetClock:
    """A clock that runs `hours_ago` hours behind real time, initially 30 days."""

    def __init__(self) -> None:
        self.hours_ago = OFFLINE_HOURS

    def __call__(self) -> datetime:
        return datetime.now().astimezone() - timedelta(hours=self.hours_ago)


class OfflineTransport:
    async def send_request(self, *_: object) -> HttpResponse:
        raise TransportError("could not connect", may_have_arrived=False)


class DirectRegister(Register):
    """Uses the slow serial protocol only for each hour's first sale, and signs the rest directly."""

    def __init__(self, simulator: RegisterSimulator, clock: OffsetClock) -> None:
        super().__init__(MemoryPort(simulator), now=clock)
        self._machine, self._clock = simulator.machine, clock
        self._first_outcome_by_hour: dict[int, Outcome] = {}

    @override
    async def sign(self, sale: ResolvedSale, remember: StoreIntent, earlier: Intent | None = None) -> Outcome:
        hour, last_document = self._clock.hours_ago, self._machine.last_document
        if (
            not isinstance(first_outcome := self._first_outcome_by_hour.get(hour), Signed)
            or self._machine.is_shift_expired
        ):
            self._first_outcome_by_hour[hour] = await super().sign(sale, remember, earlier)
            return self._first_outcome_by_hour[hour]
        shift_position = {"shift": last_document.shift, "receipt_number": last_document.receipt_number + 1}
        stored_document = self._machine.sign_document(
            DriveDocumentType.RECEIPT, operation=1, total=int(sale.total * 100), **shift_position
        )
        identity = await self._drive.load_identity(stored_document.drive_serial, stored_document.shift)
        document = ArchivedDocument(
            stored_document.kind,
            False,
            stored_document.signed_at,
            stored_document.number,
            stored_document.sign,
            1,
            stored_document.total,
        )
        return Signed(
            identity.build_fiscal_doc(
                document, sale.type, stored_document.shift, stored_document.receipt_number
            ),
            first_outcome.paper,
        )

    @override
    async def acknowledged(self, fn_number: str, fiscal_doc_number: int) -> bool:
        return fiscal_doc_number <= self._machine.memory.acknowledged_count


async def commit_inline(commit: Callable[[], None]) -> None:
    commit()


async def sell_offline(
    directory: Path, receipt_count: int, simulator: RegisterSimulator, clock: OffsetClock
) -> None:
    directory.mkdir()
    database = Database(directory / BUFFER_FILE, read_schema(), BUFFER_FORMAT_VERSION, commit_inline)
    database._writer.execute("PRAGMA synchronous = OFF")  # Setup needs no durability.
    buffer = await Buffer.open(database, directory, Timing(clock), sandbox=False)
    register, cloud = DirectRegister(simulator, clock), CloudClient(OfflineTransport(), "", "", 10)
    edge_agent = Agent(buffer, ShopSettings(), EdgePolicy(), register, cloud)
    for hour in range(OFFLINE_HOURS):
        numbers = range(receipt_count * hour // OFFLINE_HOURS, receipt_count * (hour + 1) // OFFLINE_HOURS)
        sales = {str(number): parse_request(Sale, json.dumps(work.build_sale(number))) for number in numbers}
        await asyncio.gather(*(edge_agent.submit_sale(key, sale, wait=False) for key, sale in sales.items()))
        await edge_agent.signing_worker.run_cycle()
        await edge_agent.register_monitor.run_cycle()
        if hour % 24 == 0:
            await edge_agent.sync_worker.run_cycle()
            await edge_agent.prune_buffer()
        clock.hours_ago -= 1
    await database.close()


def measure_sales(directory: Path, register_address: str) -> tuple[LoadResult, float]:
    with run_agent(directory, register_address) as (port, pid):
        return post_sales(port, SAMPLE_COUNT, 1, wait=True), get_peak_megabytes(pid)


def measure_drain(port: int) -> tuple[float, dict[str, int]]:
    """Return the receipts per second from the first response until the buffer is empty, and the status."""
    status = fetch_json(port, "GET", "/v1/kkt/buffer/status")
    started_at, pending_count = time.perf_counter(), status["pending"]
    while (status := fetch_json(port, "GET", "/v1/kkt/buffer/status"))["pending"]:
        time.sleep(0.1)
    return pending_count / (time.perf_counter() - started_at), status


def list_cloud_signatures(port: int, key: str, receipt_count: int) -> list[tuple[str, int]]:
    """Return (receipt ID, document number) pairs. Listing lags the upload, so poll while it grows."""
    previous_count = -1
    while True:
        signatures, cursor = [], ""
        while cursor is not None:
            page = fetch_json(
                port, "GET", f"/api/v1/receipts?limit=1000&cursor={cursor}", None, {"X-API-Key": key}
            )
            signatures += [
                (receipt["receipt_id"], receipt["fiscal_doc"]["fiscal_doc_number"])
                for receipt in page["receipts"]
            ]
            cursor = page["next_cursor"]
        if len(signatures) >= receipt_count or len(signatures) == previous_count:
            return signatures
        previous_count = len(signatures)
        time.sleep(10)


def run_benchmark(directory: Path, receipt_count: int) -> None:
    clock, shop_directory, total_count, cloud_port = (
        OffsetClock(),
        directory / "shop",
        receipt_count + SAMPLE_COUNT,
        find_free_port(),
    )
    simulator = RegisterSimulator(now=clock)
    asyncio.run(sell_offline(shop_directory, receipt_count, simulator, clock))
    buffer_bytes = (shop_directory / BUFFER_FILE).stat().st_size
    print(f"{receipt_count:,} receipts are signed and buffered", flush=True)

    with serve_register(RegisterSimulator()) as register_address:
        empty_result, empty_megabytes = measure_sales(directory / "empty", register_address)
    with serve_register(simulator) as register_address:
        full_result, _ = measure_sales(shop_directory, register_address)
        with run_server(
            [*FISCALFLOW_COMMAND, "serve", "--sandbox", "--data", directory / "cloud", "--port", cloud_port],
            cloud_port,
        ):
            keys = json.loads((directory / "cloud/sandbox.json").read_text())["tenants"][0]
            cloud_options = "--cloud", f"http://127.0.0.1:{cloud_port}", f"--key={keys['edge_key']}"
            with run_agent(shop_directory, register_address, *cloud_options) as (port, pid):
                per_second, status = measure_drain(port)
                megabytes = get_peak_megabytes(pid)
            print(f"Uploaded at {per_second:.0f}/s. Verifying the receipts in the cloud", flush=True)
            cloud_signatures = list_cloud_signatures(cloud_port, keys["api_key"], total_count)

    require(
        (status["synced"], status["dlq_size"]) == (total_count, 0),
        f"expected {total_count} synced, got {status}",
    )
    ids = [
        id for (id,) in query_rows(shop_directory / BUFFER_FILE, "SELECT id FROM receipts ORDER BY sequence")
    ]
    register_signatures = zip(ids, (receipt.number for receipt in simulator.receipts), strict=True)
    require(
        sorted(cloud_signatures) == sorted(register_signatures),
        "the cloud's receipts do not match the register's",
    )

    print_report(
        {
            "2000_per_second": per_second / 2000,
            "under_80_mb": 80 / megabytes,
            "selling_within_a_quarter": 1.25 * empty_result.p50_ms / full_result.p50_ms,
        },
        receipts=total_count,
        receipts_per_second=per_second,
        dead_letters=status["dlq_size"],
        selling_empty_ms={"p50": empty_result.p50_ms, "p99": empty_result.p99_ms},
        selling_full_ms={"p50": full_result.p50_ms, "p99": full_result.p99_ms},
        megabytes=megabytes,
        megabytes_empty=empty_megabytes,
        buffer_bytes_per_receipt=buffer_bytes // receipt_count,
        load_average=os.getloadavg()[0],
    )


if __name__ == "__main__":
    logging.disable()  # Suppress the alerts of the offline period.
    with TemporaryDirectory() as directory_name:
        run_benchmark(Path(directory_name), int(sys.argv[1]) if sys.argv[1:] else 100_000)
