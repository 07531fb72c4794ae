"""Shared benchmark support: server processes, a low-overhead load generator and result output."""

import asyncio
import fcntl
import json
import os
import re
import socket
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httptools
import uvloop

PROJECT_ROOT = Path(__file__).parents[1]
PEERS_VENV = PROJECT_ROOT / ".venv-peers"
FISCALFLOW_COMMAND = (sys.executable, "-m", "fiscalflow")

START_TIMEOUT_SECONDS = 60
LOAD_TIMEOUT_SECONDS = 600

_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


def isolate_network() -> None:
    """Re-execute in a loopback-only network namespace. Restate's update check cannot be disabled."""
    if not os.environ.get("BENCHMARK_ISOLATED"):
        command = ["unshare", "--net", "--map-root-user", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {"BENCHMARK_ISOLATED": "1"})
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def run_server(command: Sequence[object], port: int, **variables: object) -> Iterator[int]:
    """Run `command` until the context exits. Yield its process ID once it listens on `port`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FISCALFLOW_")}
    environment |= {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(
        list(map(str, command)), cwd=PROJECT_ROOT, env=environment, stdout=subprocess.DEVNULL
    ) as child:
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_listening(port):
                require(child.poll() is None and time.monotonic() < deadline, f"{command} did not start")
                time.sleep(0.02)
            yield child.pid
        finally:
            child.terminate()
            try:
                child.wait(30)
            except subprocess.TimeoutExpired:
                child.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _read_process_files(name: str, pids: Iterable[int]) -> Iterator[str]:
    """Yield the /proc file `name` of each process and of all its descendants."""
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # A child has just exited.
            yield Path(f"/proc/{pid}/{name}").read_text()
            for path in Path(f"/proc/{pid}/task").glob("*/children"):
                yield from _read_process_files(name, map(int, path.read_text().split()))


def get_peak_megabytes(*pids: int) -> float:
    """Sum the peak resident sizes of all processes. A page that several share counts for each."""
    statuses = "".join(_read_process_files("status", pids))
    return sum(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses))) / 1024


def get_cpu_seconds(*pids: int) -> float:
    """Sum the user and system time of all processes, including children that have exited."""
    stats = _read_process_files("stat", pids)
    tick_count = sum(int(field) for stat in stats for field in stat.rpartition(")")[2].split()[11:15])
    return tick_count / os.sysconf("SC_CLK_TCK")


def encode_request(
    method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> bytes:
    content = b"" if body is None else json.dumps(body, ensure_ascii=False).encode()
    fields = {
        "Host": "127.0.0.1",
        "Content-Type": "application/json",
        "Content-Length": len(content),
        **(headers or {}),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + content


@dataclass
class LoadResult:
    seconds: float
    latencies: list[float]
    bodies: list[bytes]

    @property
    def per_second(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def p50_ms(self) -> float:
        return statistics.median(self.latencies) * 1000

    @property
    def p99_ms(self) -> float:
        return statistics.quantiles(self.latencies, n=100)[98] * 1000


class _ResponseCollector:
    def __init__(self) -> None:
        self.body, self.is_complete = b"", False

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        self.is_complete = True


def run_load(port: int, requests: Iterable[bytes], concurrency: int) -> LoadResult:
    """Send `requests` over `concurrency` connections, without pipelining. Each must return 2xx."""
    pending_requests, result = iter(list(requests)), LoadResult(0, [], [])

    async def run_connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for message in pending_requests:
            response, started_at = _ResponseCollector(), time.perf_counter()
            parser = httptools.HttpResponseParser(response)
            writer.write(message)
            while not response.is_complete:
                chunk = await reader.read(1 << 18)
                require(chunk, "the server closed the connection")
                parser.feed_data(chunk)
            if parser.get_status_code() >= 300:
                raise RuntimeError(f"HTTP {parser.get_status_code()}: {response.body[:500]!r}")
            result.latencies.append(time.perf_counter() - started_at)
            result.bodies.append(response.body)
        writer.close()

    async def run_all_connections() -> None:
        started_at = time.perf_counter()
        await asyncio.wait_for(
            asyncio.gather(*(run_connection() for _ in range(concurrency))), LOAD_TIMEOUT_SECONDS
        )
        result.seconds = time.perf_counter() - started_at

    uvloop.run(run_all_connections())
    return result


def fetch_json(
    port: int, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Any:
    return json.loads(run_load(port, [encode_request(method, path, body, headers)], 1).bodies[0])


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def print_report(ratios: Mapping[str, float], **measurements: object) -> None:
    """Print the benchmark's final JSON line. A ratio of 1 or more means that its target is met."""
    rounded = json.loads(
        json.dumps({"ratios": ratios, **measurements}), parse_float=lambda text: round(float(text), 3)
    )
    print(json.dumps(rounded))
