"""Starts fiscalflow and its peers as their users would, and measures them with the same load."""

import json
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import work
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    PEERS_VENV,
    encode_request,
    fetch_json,
    find_free_port,
    get_cpu_seconds,
    get_peak_megabytes,
    require,
    run_load,
    run_server,
)

CONCURRENCY = 64


@dataclass
class Engine:
    port: int
    pids: list[int]
    build_receipt_request: Callable[[int], bytes]
    headers: dict[str, str]


@contextmanager
def run_stub(delay_seconds: float = 0) -> Iterator[int]:
    port = find_free_port()
    with run_server([sys.executable, "-m", "benchmarks.stub", port, delay_seconds], port):
        yield port


@contextmanager
def run_fiscalflow(directory: Path, stub_port: int, options: Sequence[object] = ()) -> Iterator[Engine]:
    port = find_free_port()
    serve_command = [*FISCALFLOW_COMMAND, "serve", "--sandbox", "--data", directory, "--port", port, *options]
    with run_server(serve_command, port):
        pass  # The units get their certificates from the simulator, as the stub issues none.
    with run_server([*serve_command, "--simulator", f"http://127.0.0.1:{stub_port}"], port) as pid:
        auth_headers = {
            "X-API-Key": json.loads((directory / "sandbox.json").read_bytes())["tenants"][0]["api_key"]
        }

        def build_receipt_request(number: int) -> bytes:
            return encode_request(
                "POST",
                "/api/v1/receipts",
                work.build_sale(number),
                auth_headers | {"Idempotency-Key": f"order-{number}"},
            )

        yield Engine(port, [pid], build_receipt_request, auth_headers)
        with closing(sqlite3.connect(directory / "fiscalflow.db")) as database:
            (unfinished_count,) = database.execute(
                "SELECT count(*) FROM intake WHERE Status != 'Pass'"
            ).fetchone()
        require(unfinished_count == 0, f"{unfinished_count} documents did not complete")


@contextmanager
def run_bare_server(directory: Path, stub_port: int) -> Iterator[Engine]:
    port = find_free_port()
    command = [sys.executable, "-m", "benchmarks.bare_server", directory / "bare.db", port, stub_port]
    with run_server(command, port) as pid:
        yield Engine(
            port,
            [pid],
            lambda number: encode_request("POST", f"/receipts/order-{number}", work.build_sale(number)),
            {},
        )


@contextmanager
def run_restate(directory: Path, stub_port: int) -> Iterator[Engine]:
    app_port, node_port, admin_port, ingress_port = (find_free_port() for _ in range(4))
    config = directory / "restate.toml"
    config.write_text(
        f'base-dir = "{directory}"\ndisable-telemetry = true\ndefault-num-partitions = 2\nlog-filter '
        '= "off"\n'
        'listen-mode = "tcp"\nbind-ip = "127.0.0.1"\nadvertised-host = "127.0.0.1"\nbind-port = '
        f"{node_port}\n"
        f'[admin]\nbind-address = "127.0.0.1:{admin_port}"\n[ingress]\nbind-address = '
        f'"127.0.0.1:{ingress_port}"\n'
    )
    binary = next(PEERS_VENV.glob("node_modules/@restatedev/restate-server-*/bin/restate-server"))
    granian = [PEERS_VENV / "bin/granian", "--interface", "asgi", "--http", 2, "--loop", "uvloop", "--no-log"]
    granian += ["--host", "127.0.0.1", "--port", app_port, "benchmarks.peers.on_restate:app"]
    with (
        run_server(granian, app_port, STUB_PORT=stub_port) as service_pid,
        run_server([binary, "-c", config], ingress_port) as server_pid,
    ):
        fetch_json(admin_port, "POST", "/deployments", {"uri": f"http://127.0.0.1:{app_port}"})
        yield Engine(
            ingress_port,
            [service_pid, server_pid],
            lambda number: encode_request("POST", f"/Receipt/order-{number}/run", work.build_sale(number)),
            {},
        )


@contextmanager
def run_dbos(directory: Path, stub_port: int) -> Iterator[Engine]:
    port = find_free_port()
    command = [PEERS_VENV / "bin/python", "-m", "benchmarks.peers.on_dbos", directory / "dbos.sqlite", port]
    with run_server(command, port, STUB_PORT=stub_port) as pid:
        yield Engine(
            port,
            [pid],
            lambda number: encode_request("POST", f"/receipts/order-{number}", work.build_sale(number)),
            {},
        )


def measure_receipts(
    run_engine: Callable[[Path, int], AbstractContextManager[Engine]], receipt_count: int
) -> dict[str, float]:
    """Warm up, send `receipt_count` receipts at `CONCURRENCY`, then a twentieth as many sequentially."""
    warmup_count, total_count = receipt_count // 10, receipt_count + receipt_count // 10 + receipt_count // 20
    with (
        TemporaryDirectory() as directory,
        run_stub() as stub_port,
        run_engine(Path(directory), stub_port) as engine,
    ):
        requests = [engine.build_receipt_request(number) for number in range(total_count)]
        run_load(engine.port, requests[:warmup_count], CONCURRENCY)
        cpu_before = get_cpu_seconds(*engine.pids)
        concurrent_result = run_load(
            engine.port, requests[warmup_count : warmup_count + receipt_count], CONCURRENCY
        )
        cpu_seconds_used = get_cpu_seconds(*engine.pids) - cpu_before
        sequential_result = run_load(engine.port, requests[warmup_count + receipt_count :], 1)
        require(
            all(b"2840555946" in body for body in concurrent_result.bodies + sequential_result.bodies),
            "a response has no fiscal sign",
        )
        stub_counts = fetch_json(stub_port, "GET", "/counts")
        require(
            stub_counts == {"registered": total_count, "reported": total_count},
            f"the stub counted {stub_counts} for {total_count} receipts",
        )
        return {
            "per_second": concurrent_result.per_second,
            "p50_ms": sequential_result.p50_ms,
            "cpu_ms_each": cpu_seconds_used / receipt_count * 1000,
            "megabytes": get_peak_megabytes(*engine.pids),
        }
