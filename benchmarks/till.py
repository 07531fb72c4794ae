"""Measures five-line simplified invoices: signed offline by an edge unit, then uploaded and reported."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import work
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    PROJECT_ROOT,
    encode_request,
    fetch_json,
    find_free_port,
    get_cpu_seconds,
    get_peak_megabytes,
    print_report,
    require,
    run_load,
    run_server,
)

INVOICE_COUNT = 2000
REPORTING_TIMEOUT_SECONDS = 300


def measure_edge_unit(directory: Path) -> dict[str, float]:
    cloud_port, port = find_free_port(), find_free_port()
    offline_command = (
        *FISCALFLOW_COMMAND,
        "edge",
        "run",
        "--sandbox",
        "--data",
        directory / "till",
        "--port",
        port,
    )
    requests = [
        encode_request("POST", "/api/v1/invoices", work.build_invoice(number))
        for number in range(INVOICE_COUNT)
    ]
    with run_server(
        (*FISCALFLOW_COMMAND, "serve", "--sandbox", "--data", directory, "--port", cloud_port), cloud_port
    ):
        key = json.loads((directory / "sandbox.json").read_text())["tenants"][0]["edge_key"]
        online_command = (*offline_command, "--cloud", f"http://127.0.0.1:{cloud_port}", "--key", key)
        with run_server((*online_command, "--seller", PROJECT_ROOT / "examples" / "seller.json"), port):
            pass
        with run_server(offline_command, port) as pid:
            cpu_before, signing_result = get_cpu_seconds(pid), run_load(port, requests, 1)
            cpu_seconds_used, megabytes = get_cpu_seconds(pid) - cpu_before, get_peak_megabytes(pid)
        icvs = [json.loads(body)["icv"] for body in signing_result.bodies]
        require(icvs == list(range(1, INVOICE_COUNT + 1)), f"the signed ICVs are not 1 to {INVOICE_COUNT}")
        with run_server(online_command, port) as pid:
            started_at = time.monotonic()
            while fetch_json(port, "GET", "/v1/health")["components"]["unit"]["unreported"]:
                require(
                    time.monotonic() - started_at < REPORTING_TIMEOUT_SECONDS,
                    "timed out waiting for reporting",
                )
                time.sleep(0.1)
            seconds, reporting_megabytes = time.monotonic() - started_at, get_peak_megabytes(pid)
    return {
        "p50_ms": signing_result.p50_ms,
        "p99_ms": signing_result.p99_ms,
        "cpu_ms_each": cpu_seconds_used / INVOICE_COUNT * 1000,
        "sealing_megabytes": megabytes,
        "reporting_megabytes": reporting_megabytes,
        "reported_per_second": INVOICE_COUNT / seconds,
    }


if __name__ == "__main__":
    with TemporaryDirectory() as directory_name:
        figures = measure_edge_unit(Path(directory_name))
    peak_megabytes = max(figures["sealing_megabytes"], figures["reporting_megabytes"])
    print_report({"under_90_mb": 90 / peak_megabytes}, **figures)
