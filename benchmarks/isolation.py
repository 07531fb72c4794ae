"""Measures a quiet tenant's latency beside each noisy neighbour, and the cost of requests near the limits.

Usage: python -m benchmarks.isolation [SCENARIO ...]
"""

import asyncio
import itertools
import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import aiohttp
import uvloop

from benchmarks import work
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    encode_request,
    fetch_json,
    find_free_port,
    get_cpu_seconds,
    get_peak_megabytes,
    print_report,
    require,
    run_server,
)
from benchmarks.slow_stub import WEBHOOK_PATH
from fiscalflow.runtime.descriptors import raise_descriptor_limit

SAMPLE_COUNT = 150
SAMPLE_INTERVAL_SECONDS = 0.033
NOISY_CLIENT_COUNT = 4
BACKLOG_SIZE = 600
REPORT_INVOICE_COUNT = 10_000
INVOICES_PATH = "/api/v1/invoices"
ASYNC_HEADERS = {"Prefer": "respond-async"}

Figures = dict[str, float]
_invoice_numbers = itertools.count()


class Tenant:
    def __init__(self, session: aiohttp.ClientSession, api_key: str) -> None:
        self._session, self.headers = session, {"X-API-Key": api_key}

    async def request_json(self, path: str, body: bytes | None = None, headers: Any = None) -> Any:
        method, all_headers = "POST" if body else "GET", self.headers | (headers or {})
        async with self._session.request(method, path, data=body, headers=all_headers) as response:
            content = await response.read()
            require(response.status < 300, f"HTTP {response.status}: {content[:300]!r}")
            return json.loads(content)

    async def clear_invoice(self, body: bytes, headers: Any = None) -> None:
        invoice = await self.request_json(INVOICES_PATH, body, headers)
        delay_seconds = 0.005
        while invoice["status"] == "PROCESSING":
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, 0.1)
            invoice = await self.request_json(f"{INVOICES_PATH}/{invoice['id']}")
        require(invoice["status"] == "CLEARED", f"an invoice is {invoice['status']}: {invoice['errors']}")

    async def enqueue_invoices(self, invoice_count: int, buyer: dict[str, Any]) -> None:
        for numbers in itertools.batched(
            itertools.islice(_invoice_numbers, invoice_count), 300, strict=False
        ):
            batch = [work.build_invoice(number) | buyer for number in numbers]
            await self.request_json(f"{INVOICES_PATH}/batch", json.dumps(batch).encode())


class Host:
    def __init__(
        self, directory: Path, session: aiohttp.ClientSession, port: int, stub_port: int, pid: int
    ) -> None:
        self.directory, self.port, self.stub_port, self.pid = directory, port, stub_port, pid
        tenants = json.loads((directory / "sandbox.json").read_bytes())["tenants"]
        self.noisy, self.quiet = (Tenant(session, tenant["api_key"]) for tenant in tenants)

    async def measure_latency(self, headers: Any = None, sample_count: int = SAMPLE_COUNT) -> Figures:
        """Time the quiet tenant's invoices until CLEARED. A fixed schedule samples a stall in proportion."""
        encode_invoice = create_invoice_encoder(5)

        async def time_invoice(index: int) -> float:
            await asyncio.sleep(index * SAMPLE_INTERVAL_SECONDS)
            started_at = perf_counter()
            await self.quiet.clear_invoice(encode_invoice(), headers)
            return (perf_counter() - started_at) * 1000

        latencies = await asyncio.gather(*map(time_invoice, range(sample_count)))
        p95_ms = statistics.quantiles(latencies, n=20)[-1]
        return {"p50_ms": statistics.median(latencies), "p95_ms": p95_ms, "max_ms": max(latencies)}

    async def clear_noisy_invoices(self, invoice_count: int) -> None:
        """Enqueue `invoice_count` standard invoices, and wait until the stub has cleared them."""

        async def count_cleared() -> int:
            return int((await asyncio.to_thread(fetch_json, self.stub_port, "GET", "/counts"))["cleared"])

        expected_count = await count_cleared() + invoice_count
        await self.noisy.enqueue_invoices(invoice_count, work.BUYER)
        while await count_cleared() < expected_count:
            await asyncio.sleep(0.2)

    async def measure_beside_clients(self, send_request: Callable[[], Awaitable[object]]) -> Figures:
        """Measure the latency while `NOISY_CLIENT_COUNT` clients repeat `send_request`."""
        await send_request()
        measurement, request_count = asyncio.create_task(self.measure_latency()), 0

        async def repeat_request() -> None:
            nonlocal request_count
            while not measurement.done():
                await send_request()
                request_count += 1

        await asyncio.gather(*(repeat_request() for _ in range(NOISY_CLIENT_COUNT)))
        return await measurement | {"noisy_requests": request_count}

    @asynccontextmanager
    async def open_connections(self, count: int, data: bytes) -> AsyncIterator[list[asyncio.StreamReader]]:
        with ExitStack() as stack:
            readers = []
            for _ in range(count):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
                stack.callback(writer.transport.abort)
                writer.write(data)
                await writer.drain()
                readers.append(reader)
            yield readers

    async def measure_refusal(self, request: bytes, expected_status: int) -> Figures:
        initial_megabytes, started_at = get_peak_megabytes(self.pid), perf_counter()
        async with self.open_connections(1, request) as [reader]:
            status_line = await reader.readline()
        require(int(status_line.split()[1]) == expected_status, f"the response was {status_line!r}")
        return {
            "seconds": perf_counter() - started_at,
            "megabytes": get_peak_megabytes(self.pid) - initial_megabytes,
        }

    def encode_post(self, body: bytes, content_length: int) -> bytes:
        return (
            encode_request(
                "POST", INVOICES_PATH, None, self.noisy.headers | {"Content-Length": str(content_length)}
            )
            + body
        )


def create_invoice_encoder(line_count: int) -> Callable[[], bytes]:
    """Return a function that encodes a standard invoice with a new number, reusing its lines."""
    template = json.dumps(work.build_invoice(0, line_count) | work.BUYER, ensure_ascii=False).encode()
    return lambda: template.replace(b"INV-0", b"INV-%d" % next(_invoice_numbers), 1)


async def measure_idle_connections(host: Host) -> tuple[Figures, Figures]:
    alone = await host.measure_latency()
    async with host.open_connections(550, b""), host.open_connections(550, b"POST /api/v1/inv"):
        beside = await host.measure_latency()
    return compare_medians(alone, beside, 5)


async def measure_hanging_calls(host: Host) -> tuple[Figures, Figures]:
    await host.noisy.enqueue_invoices(BACKLOG_SIZE, {})  # The stub never answers a simplified invoice.
    beside = await host.measure_latency(ASYNC_HEADERS)
    return {"under_2_seconds": 2000 / beside["max_ms"]}, beside


async def measure_slow_webhooks(host: Host) -> tuple[Figures, Figures]:
    alone = await host.measure_latency(ASYNC_HEADERS)
    url = f"http://127.0.0.1:{host.stub_port}{WEBHOOK_PATH}"
    command = [*FISCALFLOW_COMMAND, "webhook", "add", "sandbox-1", url, "--data", str(host.directory)]
    subprocess.run(command, check=True, capture_output=True)
    await host.clear_noisy_invoices(BACKLOG_SIZE)
    beside = await host.measure_latency(ASYNC_HEADERS)
    deliveries = (await host.noisy.request_json("/api/v1/webhooks/deliveries"))["deliveries"]
    require(deliveries, "no webhook was enqueued")
    ratios, figures = compare_medians(alone, beside, 2)
    return ratios | {"under_2_seconds": 2000 / beside["max_ms"]}, figures


async def measure_large_invoices(host: Host) -> tuple[Figures, Figures]:
    alone, encode_invoice = await host.measure_latency(), create_invoice_encoder(10_000)
    beside = await host.measure_beside_clients(lambda: host.noisy.clear_invoice(encode_invoice()))
    return compare_medians(alone, beside, 5)


async def measure_reports(host: Host) -> tuple[Figures, Figures]:
    await host.clear_noisy_invoices(REPORT_INVOICE_COUNT)
    alone = await host.measure_latency()
    beside = await host.measure_beside_clients(lambda: host.noisy.request_json("/api/v1/report"))
    return compare_medians(alone, beside, 5)


async def measure_stalled_bodies(host: Host) -> tuple[Figures, Figures]:
    alone, initial_megabytes = await host.measure_latency(), get_peak_megabytes(host.pid)
    async with host.open_connections(100, host.encode_post(b" " * (10 * 2**20 - 1), 10 * 2**20)):
        beside = await host.measure_latency()
    growth_megabytes = get_peak_megabytes(host.pid) - initial_megabytes
    ratios, figures = compare_medians(alone, beside, 5)
    return ratios | {"under_10_bodies": 100 / growth_megabytes}, figures | {"megabytes": growth_megabytes}


async def measure_long_header(host: Host) -> tuple[Figures, Figures]:
    figures = await host.measure_refusal(encode_request("GET", "/health", None, {"X": "x" * 69_000_000}), 431)
    return {"under_1_second": 1 / figures["seconds"]}, figures


async def measure_nested_arrays(host: Host) -> tuple[Figures, Figures]:
    body = b"[%b0]" % ((b"[" * 20 + b"]" * 20 + b",") * 255_000)
    figures = await host.measure_refusal(host.encode_post(body, len(body)), 422)
    return {
        "under_1_second": 1 / figures["seconds"],
        "under_10_bodies": 100 / max(1, figures["megabytes"]),
    }, figures


async def measure_linearity(host: Host) -> tuple[Figures, Figures]:
    """Compare the CPU time and memory for each line of 1,000-line and 10,000-line invoices."""
    await host.noisy.clear_invoice(create_invoice_encoder(400)())  # Starts a worker process.
    initial_megabytes, figures = get_peak_megabytes(host.pid), {}
    for line_count in (1_000, 10_000):
        encode_invoice, initial_seconds = create_invoice_encoder(line_count), get_cpu_seconds(host.pid)
        for _ in range(30_000 // line_count):
            await host.noisy.clear_invoice(encode_invoice())
        figures[f"cpu_us_per_line_{line_count}"] = (
            (get_cpu_seconds(host.pid) - initial_seconds) / 30_000 * 1e6
        )
        figures[f"kb_per_line_{line_count}"] = (
            (get_peak_megabytes(host.pid) - initial_megabytes) * 1024 / line_count
        )
    ratios = {
        f"{name}_within_1.5x": 1.5 * figures[f"{name}_1000"] / figures[f"{name}_10000"]
        for name in ("cpu_us_per_line", "kb_per_line")
    }
    return ratios, figures


def compare_medians(alone: Figures, beside: Figures, max_factor: int) -> tuple[Figures, Figures]:
    ratio = max_factor * alone["p50_ms"] / beside["p50_ms"]
    return {f"within_{max_factor}x": ratio}, {"alone_p50_ms": alone["p50_ms"], **beside}


SCENARIOS = {
    "long_header": measure_long_header,
    "nested_arrays": measure_nested_arrays,
    "idle_connections": measure_idle_connections,
    "stalled_bodies": measure_stalled_bodies,
    "hanging_calls": measure_hanging_calls,
    "slow_webhooks": measure_slow_webhooks,
    "large_invoices": measure_large_invoices,
    "reports": measure_reports,
    "linearity": measure_linearity,
}


def build_serve_command(directory: Path, port: int) -> list[object]:
    return [*FISCALFLOW_COMMAND, "serve", "--sandbox", "--data", directory, "--port", port]


async def run_scenario(name: str, directory: Path) -> tuple[Figures, Figures]:
    port, stub_port = find_free_port(), find_free_port()
    command = [*build_serve_command(directory, port), "--simulator", f"http://127.0.0.1:{stub_port}"]
    # The stub stops first, which ends the hanging calls that the host's shutdown would wait for.
    with (
        run_server(command, port, FISCALFLOW_WEBHOOK_NETWORKS="127.0.0.1/32") as pid,
        run_server([sys.executable, "-m", "benchmarks.slow_stub", stub_port], stub_port),
    ):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
            host = Host(directory, session, port, stub_port, pid)
            await host.measure_latency(sample_count=10)  # Warms up.
            return await SCENARIOS[name](host)


def main(*names: str) -> None:
    raise_descriptor_limit()
    ratios, measurements = {}, {}
    with TemporaryDirectory() as root:
        template_directory, port = Path(root, "template"), find_free_port()
        with run_server(build_serve_command(template_directory, port), port):
            pass  # The units get their certificates from the simulator, as the stub issues none.
        for name in names or SCENARIOS:
            directory = shutil.copytree(template_directory, Path(root, name))
            scenario_ratios, measurements[name] = uvloop.run(run_scenario(name, directory))
            ratios |= {f"{name}_{target}": ratio for target, ratio in scenario_ratios.items()}
    print_report(ratios, **measurements)


if __name__ == "__main__":
    main(*sys.argv[1:])
