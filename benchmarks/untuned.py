"""Measures startup, a bulk load and the whole-store commands, on five-line standard invoices.

`submit` must clear as many a second as single POSTs do. `verify` and `export` must take half the time that
release 0.1.0 takes in the same run, on a store that it has filled with the same invoices.

Usage: python -m benchmarks.untuned [INVOICES]
"""

import json
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import engines, work
from benchmarks.commands import CommandResult, run_command, run_whole_store_jobs
from benchmarks.harness import (
    FISCALFLOW_COMMAND,
    PROJECT_ROOT,
    encode_request,
    fetch_json,
    get_cpu_seconds,
    print_report,
    require,
    run_load,
)
from benchmarks.release import extract_release, select_release

DEFAULT_INVOICE_COUNT = 30_000
MAX_HELP_SECONDS = 0.3
MIN_SPEEDUP = 2

type Invoices = list[dict[str, Any]]


def measure_median_seconds(*program: object, run_count: int) -> float:
    durations = []
    for _ in range(run_count):
        started_at = time.perf_counter()
        subprocess.run(list(map(str, program)), cwd=PROJECT_ROOT, stdout=subprocess.DEVNULL, check=True)
        durations.append(time.perf_counter() - started_at)
    return statistics.median(durations)


def post_invoices(engine: engines.Engine, invoices: Invoices) -> float:
    requests = [encode_request("POST", "/api/v1/invoices", invoice, engine.headers) for invoice in invoices]
    result = run_load(engine.port, requests, engines.CONCURRENCY)
    require(all(b'"CLEARED"' in body for body in result.bodies), "a POST did not clear its invoice")
    return result.seconds


def submit_invoices(engine: engines.Engine, invoices: Invoices) -> float:
    with TemporaryDirectory() as directory:
        path = Path(directory, "invoices.jsonl")
        path.write_text("".join(json.dumps(invoice) + "\n" for invoice in invoices))
        url, key = f"http://127.0.0.1:{engine.port}", engine.headers["X-API-Key"]
        result = run_command("submit", path, "--url", url, FISCALFLOW_API_KEY=key)
    require(result.stdout.count('"CLEARED"') == len(invoices), "`submit` did not clear every invoice")
    return result.seconds


def measure_load(
    data_directory: Path,
    send_invoices: Callable[[engines.Engine, Invoices], float],
    invoices: Invoices,
    select_version: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> dict[str, float]:
    """Load `invoices` into a new store. `send_invoices` returns the seconds until all were cleared."""
    with (
        engines.run_stub() as stub_port,
        select_version(),
        engines.run_fiscalflow(data_directory, stub_port) as engine,
    ):
        cpu_seconds_before = get_cpu_seconds(*engine.pids)
        seconds = send_invoices(engine, invoices)
        cpu_seconds = get_cpu_seconds(*engine.pids) - cpu_seconds_before
        require(
            fetch_json(stub_port, "GET", "/counts") == {"cleared": len(invoices)},
            f"the stub did not clear {len(invoices)} invoices",
        )
    return {"per_second": len(invoices) / seconds, "server_cpu_ms_each": cpu_seconds / len(invoices) * 1000}


def run_release_jobs(root: Path, invoices: Invoices) -> dict[str, CommandResult]:
    data_directory, select_version = root / "release-data", partial(select_release, root / "release")
    extract_release(root / "release")
    measure_load(data_directory, post_invoices, invoices, select_version)
    with select_version():
        jobs = {
            "verify": run_command("verify", "--data", data_directory),
            "export": run_command("export", root / "release.tar.gz", "--data", data_directory),
        }
    with closing(sqlite3.connect(data_directory / "fiscalflow.db")) as database:
        require(database.execute("PRAGMA user_version").fetchone() == (1,), "the release was not imported")
    require(
        all(job.parsed_output["documents"] == len(invoices) for job in jobs.values()),
        "the release omitted invoices",
    )
    return jobs


def main(invoice_count: int) -> None:
    seconds_by_name = {
        "help": measure_median_seconds(*FISCALFLOW_COMMAND, "--help", run_count=9),
        "function_app_import": measure_median_seconds(
            sys.executable, "-c", "import function_app", run_count=3
        ),
    }
    invoices = [work.build_invoice(number) | work.BUYER for number in range(invoice_count)]
    with TemporaryDirectory() as root:
        single_posts = measure_load(Path(root, "posted"), post_invoices, invoices)
        submit = measure_load(Path(root, "submitted"), submit_invoices, invoices)
        jobs = run_whole_store_jobs(Path(root, "submitted"), invoice_count)
        release_jobs = run_release_jobs(Path(root), invoices)
    ratios = {
        "help": MAX_HELP_SECONDS / seconds_by_name["help"],
        "submit": submit["per_second"] / single_posts["per_second"],
    }
    for name, release_job in release_jobs.items():
        ratios[name] = release_job.seconds / jobs[name].seconds / MIN_SPEEDUP
        jobs[f"{name} of the release"] = release_job
    print_report(
        ratios,
        invoices=invoice_count,
        single_posts=single_posts,
        submit=submit,
        seconds=seconds_by_name | {name: job.seconds for name, job in jobs.items()},
        cpu_seconds={name: job.cpu_seconds for name, job in jobs.items()},
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_INVOICE_COUNT)
