"""Compares every route, page and command on one host with 1,000,000 documents and with 10,000.

Lookups, actions and intake may take 2 times as long. A whole-store job may use 1.5 times the CPU per document
and 1.5 times the memory. An invoice of 5,000 lines may take 1.5 times as long per line as one of 500.
The stores are filled once, and each metric is the median of three runs, except that the large store's jobs
run once by default. Its `export` and `verify ARCHIVE` cover a third of its days in each run.
Each result is printed when it is measured, and a failed stage does not stop the later ones.
A million documents require 15 GB of disk.

Usage: python -m benchmarks.scale [DOCUMENTS [RUNS [RUNS_OF_THE_LARGE_STORES_JOBS]]]
"""

import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import Mock

import typer
from fastapi.routing import iter_route_contexts

from benchmarks.commands import CommandResult, run_whole_store_jobs, time_small_commands
from benchmarks.harness import get_cpu_seconds, print_report, require
from benchmarks.routes import TimingClient
from benchmarks.sites import BenchmarkSandbox
from fiscalflow import cli
from fiscalflow.runtime.host_api import create_host_api
from fiscalflow.runtime.settings import Settings

BASE_STORE_SIZE, SMALL_STORE_SIZE = 2_000, 10_000
"""A job's CPU time on the base store is subtracted, as it includes opening the store and starting workers."""
EXPORT_PARTITION_COUNT = 3
ROUND_COUNT, LARGE_INVOICE_ROUND_COUNT = 21, 3
CLOCK_TICK_SECONDS = 0.01
LINE_COUNTS = (500, 5000)
MAX_LATENCY_RATIO, MAX_UNIT_COST_RATIO, MAX_MEMORY_RATIO = 2, 1.5, 1.5

UNTIMED = {
    "GET /": "A redirect",
    "GET /console/": "A redirect",
    "GET /openapi.json": "It describes the code",
    "GET /console/static/{name}": "A file",
    "GET /console/sign-in": "An empty form",
    "POST /console/sign-out": "It writes one record by its key",
    "GET /console/upload/template": "A fixed file",
    "template": "It writes a fixed file",
    "demo": "It makes a store of its own",
    "simulate": "The simulators have a ledger of their own",
    "edge": "These use a shop's buffer, which `drain` measures full and empty",
}
"""Routes and commands that do not access the store, each with the reason."""

# Metric name -> size -> one value per run.
Samples = defaultdict[str, defaultdict[int, list[float]]]

_STARTED_AT = time.monotonic()


def print_progress(message: str) -> None:
    print(f"{time.monotonic() - _STARTED_AT:6.0f} s: {message}", flush=True)


def create_samples() -> Samples:
    return defaultdict(lambda: defaultdict(list))


def compute_medians(samples: Samples) -> dict[str, dict[int, float]]:
    return {
        name: {size: statistics.median(values) for size, values in samples_by_size.items()}
        for name, samples_by_size in samples.items()
    }


def list_routes_and_commands(directory: Path) -> set[str]:
    """Return the names of all routes and CLI commands."""

    def iter_commands(group: Any, *path: str) -> Iterator[str]:
        if path == ("edge",) or not hasattr(group, "commands"):
            yield " ".join(path)
        else:
            for name, subcommand in group.commands.items():
                yield from iter_commands(subcommand, *path, name)

    app = create_host_api(Mock(), Settings(data=directory), sandbox=True)
    routes = iter_route_contexts(app.routes)
    route_names = {f"{method} {route.path_format}" for route in routes for method in route.methods - {"HEAD"}}
    return route_names | set(iter_commands(typer.main.get_command(cli.app)))


def require_coverage(directory: Path, timed_names: Iterable[str]) -> None:
    covered = {name.partition(": ")[0] for name in timed_names} - {"verify ARCHIVE"} | set(UNTIMED)
    mismatched_names = list_routes_and_commands(directory) ^ covered
    require(
        not mismatched_names,
        f"Neither timed nor in UNTIMED, or listed but nonexistent: {sorted(mismatched_names)}",
    )


class Measurements:
    def __init__(self) -> None:
        self.milliseconds, self.big_invoices = create_samples(), create_samples()
        self.seconds, self.cpu_seconds, self.megabytes = create_samples(), create_samples(), create_samples()
        self.kernel_seconds, self.documents = create_samples(), create_samples()

    def measure_jobs(self, site: BenchmarkSandbox, run_index: int = 0) -> None:
        size = site.document_count

        def record_job(name: str, job: CommandResult) -> None:
            cpu_seconds = job.cpu_seconds - job.import_cpu_seconds
            self._record_job(name, size, job.get_document_count(size), job.seconds, cpu_seconds)
            self.kernel_seconds[name][size].append(job.kernel_seconds)
            self.megabytes[name][size].append(job.megabytes)
            if size > SMALL_STORE_SIZE:
                print_progress(
                    f"    in {job.megabytes:.0f} MB, with {job.kernel_seconds:.1f} s in the kernel"
                )

        partition_count = EXPORT_PARTITION_COUNT if size > SMALL_STORE_SIZE else 1
        jobs = run_whole_store_jobs(
            site.directory, size, run_index % partition_count, partition_count, record_job
        )
        require(jobs["restored"].parsed_output["done"] == size // 100, "`restored` omitted retrying invoices")

    def measure_reports(self, site: BenchmarkSandbox) -> None:
        size = site.document_count
        invoice_count = size // 10 - 3 * size // 100  # Without those retrying, in doubt and rejected.
        with site.serve():
            client = TimingClient(site)
            client.sign_in()
            for name, query, expected_text in (
                ("GET /api/v1/report", "", f'"received":{size * 9 // 10},'),
                ("GET /api/v1/vat-return", "", f'"invoices":{invoice_count},'),
                ("GET /api/v1/sales-register", "format=csv", "INV-"),
                ("GET /console/reports: all", "date_from=2000-01-01", "Total sales"),
                ("GET /console/reports/report", "format=csv", "accepted_total"),
                ("GET /console/reports/vat-return", "format=csv", "Total sales"),
                ("GET /console/reports/sales-register", "format=csv", "INV-"),
            ):
                cpu_seconds_before = get_cpu_seconds(site.pid)
                client.time_request(name, expected_text, query=query)
                cpu_seconds = get_cpu_seconds(site.pid) - cpu_seconds_before
                self._record_job(name, size, size, client.latencies_ms[name][0] / 1000, cpu_seconds)

    def _record_job(self, name: str, size: int, documents: int, seconds: float, cpu_seconds: float) -> None:
        self.documents[name][size].append(documents)
        self.seconds[name][size].append(seconds)
        self.cpu_seconds[name][size].append(cpu_seconds)
        if size > SMALL_STORE_SIZE:
            growth = self._compute_unit_cost(name, size) / self._compute_unit_cost(name, SMALL_STORE_SIZE)
            print_progress(
                f"{name} of {documents:,}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU,"
                f" {growth:.2f}x the small store's for each document"
            )

    def _compute_unit_cost(self, name: str, size: int) -> float:
        """Return the CPU seconds for each document beyond those of the base store."""
        cpu, documents = self.cpu_seconds[name], self.documents[name]
        base_cpu_seconds = statistics.median(cpu[BASE_STORE_SIZE])
        return statistics.median(
            max(cpu_seconds - base_cpu_seconds, CLOCK_TICK_SECONDS) / (document_count - BASE_STORE_SIZE)
            for cpu_seconds, document_count in zip(cpu[size], documents[size], strict=True)
        )

    def measure_latencies(self, sites: list[BenchmarkSandbox], run_index: int, round_count: int) -> None:
        """Alternate between the store sizes, so that background load affects both equally."""
        with ExitStack() as servers:
            for site in sites:
                servers.enter_context(site.serve())
            clients = [TimingClient(site, run_index) for site in sites]
            for step in (TimingClient.time_lookups, TimingClient.time_actions, TimingClient.time_intake):
                for client in clients * round_count:
                    step(client)
            for site, client in zip(sites, clients, strict=True):
                client.time_burst()
                for name, samples in client.latencies_ms.items():
                    self.milliseconds[name][site.document_count].append(statistics.median(samples))
                for name, seconds in (
                    time_small_commands(site, run_index) | {"serve": site.start_seconds}
                ).items():
                    self.milliseconds[name][site.document_count].append(seconds * 1000)
            self._measure_large_invoices(sites[-1])

    def _measure_large_invoices(self, site: BenchmarkSandbox) -> None:
        for line_count in LINE_COUNTS:
            client = TimingClient(site)
            client.sign_in()
            client.latencies_ms.clear()
            for _ in range(LARGE_INVOICE_ROUND_COUNT):
                client.time_large_invoice(line_count)
            for name, samples in client.latencies_ms.items():
                self.big_invoices[name][line_count].append(statistics.median(samples))

    def compute_ratios(self, large_store_size: int) -> dict[str, float]:
        """Return the ratios of the metrics that have been measured on the large store."""
        ratios = {
            name: MAX_LATENCY_RATIO * ms[SMALL_STORE_SIZE] / ms[large_store_size]
            for name, ms in compute_medians(self.milliseconds).items()
            if large_store_size in ms
        }
        for name, cpu in self.cpu_seconds.items():
            if large_store_size in cpu:
                small_unit_cost, large_unit_cost = (
                    self._compute_unit_cost(name, size) for size in (SMALL_STORE_SIZE, large_store_size)
                )
                ratios[f"{name}: linear"] = MAX_UNIT_COST_RATIO * small_unit_cost / large_unit_cost
        for name, peak in compute_medians(self.megabytes).items():
            if large_store_size in peak:
                ratios[f"{name}: memory"] = MAX_MEMORY_RATIO * peak[SMALL_STORE_SIZE] / peak[large_store_size]
        min_line_count, max_line_count = LINE_COUNTS
        for name, ms in compute_medians(self.big_invoices).items():
            ratios[f"{name}: lines"] = (
                MAX_UNIT_COST_RATIO
                * (ms[min_line_count] / min_line_count)
                / (ms[max_line_count] / max_line_count)
            )
        return ratios


def run_preflight(directory: Path) -> None:
    """Detect an untimed or failing route before the long measurement."""
    measurements, site = Measurements(), BenchmarkSandbox(directory, SMALL_STORE_SIZE)
    measurements.measure_jobs(site)
    measurements.measure_reports(site)
    measurements.measure_latencies([site], 0, 1)
    require_coverage(directory, [*measurements.milliseconds, *measurements.cpu_seconds])
    print_progress("every route, page and command is covered")


def main(large_store_size: int = 1_000_000, run_count: int = 3, job_run_count: int = 1) -> None:
    require(
        large_store_size > SMALL_STORE_SIZE and large_store_size % SMALL_STORE_SIZE == 0,
        f"DOCUMENTS ({large_store_size}) must be a multiple of {SMALL_STORE_SIZE:,} and greater than it.",
    )
    require(0 < run_count <= 4, f"RUNS ({run_count}) must be 1 to 4: each run consumes unfinished documents.")
    measurements, failed_stages = Measurements(), []

    @contextmanager
    def run_stage(name: str) -> Iterator[None]:
        try:
            yield
            print_progress(f"done: {name}")
        except Exception:
            print_progress(f"FAILED: {name}\n{traceback.format_exc()}")
            failed_stages.append(name)

    def print_results() -> None:
        ratios = measurements.compute_ratios(large_store_size)
        for name in sorted(ratios, key=ratios.__getitem__)[:10]:
            print(f"{ratios[name]:5.2f} {name}")
        metrics = {name: compute_medians(samples) for name, samples in vars(measurements).items()}
        print_report(ratios, runs=run_count, job_runs=job_run_count, gigabytes=gigabytes, **metrics)
        sys.stdout.flush()

    with TemporaryDirectory(prefix="fiscalflow-scale-") as root:
        run_preflight(Path(root, "preflight"))
        base_site, small_site = (
            BenchmarkSandbox(Path(root, str(size)), size) for size in (BASE_STORE_SIZE, SMALL_STORE_SIZE)
        )
        for site in (base_site, small_site) * run_count:
            measurements.measure_jobs(site)
            measurements.measure_reports(site)
        print_progress("done: the small stores' jobs")
        large_site = BenchmarkSandbox(Path(root, "large"), large_store_size)
        print_progress("done: the large store is filled")
        for run_index in range(job_run_count):
            with run_stage(f"whole-store jobs, run {run_index + 1}"):
                measurements.measure_jobs(large_site, run_index)
            with run_stage(f"reports by HTTP, run {run_index + 1}"):
                measurements.measure_reports(large_site)
        gigabytes = (large_site.directory / "fiscalflow.db").stat().st_size / 1e9
        for run_index in range(run_count):
            print_results()
            with run_stage(f"lookups, actions and intake, run {run_index + 1}"):
                measurements.measure_latencies([small_site, large_site], run_index, ROUND_COUNT)
    print_results()
    require(not failed_stages, f"These stages failed: {failed_stages}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
