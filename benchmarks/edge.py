"""Measures durable receipts per second through the edge agent's API, against a baseline server.

The baseline commits twice per receipt. Each server is a separate process on SQLite (WAL, FULL), and both
use the same code to serve HTTP and validate a sale.
"""

import asyncio
import json
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import msgspec
from anyio.from_thread import start_blocking_portal
from fastapi import APIRouter, Request, Response

from benchmarks import work
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    LoadResult,
    encode_request,
    find_free_port,
    get_peak_megabytes,
    print_report,
    require,
    run_load,
    run_server,
)
from domain.parsing import parse_request
from domain.russia import ResolvedSale, Sale, ShopSettings, resolve_sale
from edge_agent.register import Register, SerialPort, Signed
from fiscalflow.runtime.http_server import serve_app, wait_for_stop_signal
from fiscalflow.runtime.runner import run_command
from simulators.register import Model, RegisterSimulator, serve_tcp
from web.common.routing import BaseApp, DirectRoute

CONNECTION_COUNT, ROUND_COUNT, RECEIPT_COUNT, SYNCHRONOUS_RECEIPT_COUNT = 32, 5, 5000, 500
REAL_PRINTING_SECONDS = 0.7


def parse_sale(text: str) -> ResolvedSale:
    return resolve_sale(parse_request(Sale, text), ShopSettings())


@contextmanager
def serve_register(simulator: RegisterSimulator) -> Iterator[str]:
    """Serve `simulator` from a thread of this process, and yield its address."""
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(serve_tcp(simulator)) as address,
    ):
        yield address


@contextmanager
def run_agent(directory: Path, register_address: str, *options: str) -> Iterator[tuple[int, int]]:
    """Run the edge agent, and yield its port and process ID."""
    port = find_free_port()
    command = [
        *FISCALFLOW_COMMAND,
        "edge",
        "run",
        "--data",
        directory,
        "--port",
        port,
        "--register-port",
        register_address,
    ]
    with run_server([*command, *options], port) as pid:
        yield port, pid


def post_sales(port: int, sale_count: int, connection_count: int, *, wait: bool = False) -> LoadResult:
    prefer = {} if wait else {"Prefer": "respond-async"}
    sales = (
        encode_request(
            "POST", "/v1/kkt/receipt", work.build_sale(number), {"Idempotency-Key": str(uuid4()), **prefer}
        )
        for number in range(sale_count)
    )
    result = run_load(port, sales, connection_count)
    require(
        not wait or all(json.loads(body)["fiscal_doc"] for body in result.bodies), "a sale was not signed"
    )
    return result


def query_rows(path: Path, sql: str) -> list[Any]:
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


async def serve_baseline(path: str, port: str) -> None:
    """Run the baseline server. It commits on the event loop, which is faster than on a thread."""
    database, router, app = (
        sqlite3.connect(path, isolation_level=None),
        APIRouter(route_class=DirectRoute),
        BaseApp(),
    )
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE receipts (id TEXT PRIMARY KEY, key TEXT UNIQUE, at REAL, status TEXT, sale BLOB);"
        "CREATE TABLE events (receipt TEXT, type TEXT, at REAL)"
    )

    @router.post("/v1/kkt/receipt")
    async def post_receipt(request: Request) -> Response:
        id, body = str(uuid4()), msgspec.json.encode(parse_sale((await request.body()).decode()))
        row = id, request.headers["idempotency-key"], time.time(), body
        database.execute("INSERT INTO receipts VALUES (?, ?, ?, 'pending', ?)", row)
        database.execute("INSERT INTO events VALUES (?, 'receipt_added', ?)", (id, time.time()))
        return Response(msgspec.json.encode({"status": "buffered", "receipt_id": id}))

    app.add_routes(router)
    async with serve_app(app, "127.0.0.1", int(port)):
        await wait_for_stop_signal()


async def measure_register_latency(address: str) -> LoadResult:
    async def ignore_intent(intent: object) -> None:
        pass

    latencies = []
    async with SerialPort(address) as port:
        register = Register(port)
        for sale in [
            parse_sale(json.dumps(work.build_sale(number))) for number in range(SYNCHRONOUS_RECEIPT_COUNT)
        ]:
            started_at = time.perf_counter()
            require(isinstance(await register.sign(sale, ignore_intent), Signed), "the register did not sign")
            latencies.append(time.perf_counter() - started_at)
    return LoadResult(sum(latencies), latencies, [])


def run_benchmark(directory: Path) -> None:
    agent_rates, baseline_rates, baseline_port = [], [], find_free_port()
    baseline_command = [sys.executable, "-m", "benchmarks.edge", directory / "baseline.db", baseline_port]
    with (
        serve_register(RegisterSimulator(Model(printing_s=REAL_PRINTING_SECONDS))) as register_address,
        run_agent(directory / "busy", register_address) as (port, pid),
        run_server(baseline_command, baseline_port),
    ):
        for _ in range(ROUND_COUNT):
            agent_rates.append(post_sales(port, RECEIPT_COUNT, CONNECTION_COUNT).per_second)
            baseline_rates.append(post_sales(baseline_port, RECEIPT_COUNT, CONNECTION_COUNT).per_second)
            print(f"agent {agent_rates[-1]:.0f}/s, baseline {baseline_rates[-1]:.0f}/s")
        megabytes = get_peak_megabytes(pid)
    count_query = (
        "SELECT count(*) FROM receipts UNION SELECT count(*) FROM events WHERE type = 'receipt_added'"
    )
    for path in (directory / "busy/edge.db", directory / "baseline.db"):
        require(
            query_rows(path, count_query) == [(ROUND_COUNT * RECEIPT_COUNT,)], f"{path.name} lacks receipts"
        )

    with serve_register(direct_simulator := RegisterSimulator()) as register_address:
        register_result = asyncio.run(measure_register_latency(register_address))
    with (
        serve_register(agent_simulator := RegisterSimulator()) as register_address,
        run_agent(directory / "waiting", register_address) as (port, _),
    ):
        synchronous_result = post_sales(port, SYNCHRONOUS_RECEIPT_COUNT, 1, wait=True)
    require(
        len(direct_simulator.receipts) == len(agent_simulator.receipts) == SYNCHRONOUS_RECEIPT_COUNT,
        f"a register did not sign {SYNCHRONOUS_RECEIPT_COUNT} receipts",
    )

    print_report(
        {
            "twice_the_baseline": median(agent_rates) / median(baseline_rates) / 2,
            "under_90_mb": 90 / megabytes,
            "waiting_within_25_ms": (register_result.p99_ms + 25) / synchronous_result.p99_ms,
        },
        receipts_per_second=median(agent_rates),
        baseline_per_second=median(baseline_rates),
        megabytes=megabytes,
        waiting_p99_ms=synchronous_result.p99_ms,
        register_alone_p99_ms=register_result.p99_ms,
        load_average=os.getloadavg()[0],
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        run_command(serve_baseline(*sys.argv[1:]))
    else:
        with TemporaryDirectory() as directory_name:
            run_benchmark(Path(directory_name))
