"""Times each CLI command in a subprocess and validates its output."""

import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import history, work
from benchmarks.harness import FISCALFLOW_COMMAND, PROJECT_ROOT, get_peak_megabytes, require
from benchmarks.sites import BenchmarkSandbox
from fiscalflow.sandbox.tenants import ATOL_ACCOUNT, OTP


@dataclass
class CommandResult:
    stdout: str
    seconds: float
    cpu_seconds: float
    kernel_seconds: float
    """The part of `cpu_seconds` that was spent in the kernel."""
    megabytes: float
    import_cpu_seconds: float
    """The part of `cpu_seconds` that the main imports took, if that was measured."""

    @property
    def parsed_output(self) -> Any:
        return json.loads(self.stdout)

    def get_document_count(self, default: int) -> int:
        return int(self.parsed_output.get("documents", default)) if self.stdout.startswith("{") else default


def run_command(
    *arguments: object, as_json: bool = True, times_imports: bool = False, **variables: str
) -> CommandResult:
    """Run a CLI command. Peak memory is sampled, because a child's rusage starts at its parent's."""
    command = (sys.executable, "-m", "benchmarks.timed_command") if times_imports else FISCALFLOW_COMMAND
    program = [*command, *map(str, arguments), *["--json"] * as_json]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FISCALFLOW_")}
    started_at, usage_before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_memory_megabytes, pipe = 0.0, subprocess.PIPE
    with (
        subprocess.Popen(
            program, cwd=PROJECT_ROOT, env=environment | variables, stdout=pipe, stderr=pipe
        ) as child,
        ThreadPoolExecutor(1) as reader,
    ):
        output = reader.submit(child.communicate)
        while wait([output], 0.05).not_done:
            with suppress(OSError, IndexError):  # The process has just exited.
                peak_memory_megabytes = max(peak_memory_megabytes, get_peak_megabytes(child.pid))
    stdout, stderr = (stream.decode() for stream in output.result())
    require(child.returncode == 0, f"{arguments} failed: {stdout[:1000]} {stderr[-1000:]}")
    seconds, usage = time.perf_counter() - started_at, resource.getrusage(resource.RUSAGE_CHILDREN)
    kernel_seconds = usage.ru_stime - usage_before.ru_stime
    cpu_seconds = usage.ru_utime - usage_before.ru_utime + kernel_seconds
    import_cpu_seconds = float(stderr.partition("\n")[0]) if times_imports else 0
    return CommandResult(
        stdout, seconds, cpu_seconds, kernel_seconds, peak_memory_megabytes, import_cpu_seconds
    )


def run_whole_store_jobs(
    directory: Path,
    document_count: int,
    partition_index: int = 0,
    partition_count: int = 1,
    record_job: Callable[[str, CommandResult], None] = lambda name, job: None,
) -> dict[str, CommandResult]:
    """Run the whole-store commands, which change only the projections. Call `record_job` after each.

    The export covers partition `partition_index` of the store's days, out of `partition_count`.
    """
    jobs: dict[str, CommandResult] = {}

    def run_job(name: str, *arguments: object, as_json: bool = True) -> None:
        jobs[name] = run_command(name.split()[0], *arguments, as_json=as_json, times_imports=True)
        record_job(name, jobs[name])

    archive, backup_directory, data_option = (
        directory.with_suffix(".tar.gz"),
        directory.with_suffix(".backup"),
        ("--data", directory),
    )
    register = directory.with_suffix(".xlsx")
    _drop_projections(directory)
    tenant_option = ("--tenant", BenchmarkSandbox.tenant)
    for name in ("rebuild", "report", "verify"):
        run_job(name, *data_option)
    run_job("vat-return", *data_option, *tenant_option)
    run_job("sales-register", *data_option, *tenant_option, "--output", register, as_json=False)
    run_job("backup", backup_directory, "--with-key", *data_option)
    run_job("restored", "--by", "benchmark", "--data", backup_directory)
    authority_list = backup_directory / "zatca.csv"
    authority_list.write_text("invoice_number\n")
    run_job(
        *("reconcile", authority_list, "--data", backup_directory, *tenant_option),
        *("--environment", "SANDBOX", "--by", "benchmark", "--reason", "Benchmark", "--yes"),
    )
    require(
        jobs["reconcile"].parsed_output["done"] == jobs["restored"].parsed_output["done"],
        "`reconcile` omitted invoices that are in doubt",
    )
    rows = jobs["report"].parsed_output["rows"]
    all_days = sorted({row["day"] for row in rows})
    days = all_days[
        len(all_days) * partition_index // partition_count : len(all_days)
        * (partition_index + 1)
        // partition_count
    ]
    run_job("export", archive, *data_option, *(["--from", days[0], "--to", days[-1]] if days else []))
    run_job("verify ARCHIVE", archive)

    reported_counts = {
        jobs["rebuild"].parsed_output["written"],
        jobs["verify"].parsed_output["documents"],
        _count_received(rows),
    }
    require(
        reported_counts == {document_count},
        f"the jobs processed {reported_counts} documents, expected {document_count}",
    )
    exported_rows = [row for row in rows if row["day"] in days]
    for name, expected_rows in {
        "verify": rows,
        "export": exported_rows,
        "verify ARCHIVE": exported_rows,
    }.items():
        require(
            jobs[name].parsed_output["documents"] == _count_received(expected_rows),
            f"`{name}` omitted documents",
        )
        signature_count = _count_received([row for row in expected_rows if row["kind"] == "invoice"])
        require(
            name == "export" or jobs[name].parsed_output["signatures"] == signature_count,
            f"`{name}` omitted signatures",
        )
    require(
        jobs["backup"].parsed_output["bytes"] >= document_count * 1000,
        "the backup has under 1000 bytes per document",
    )
    accepted_count = sum(row["accepted"] for row in rows if row["kind"] == "invoice")
    require(jobs["vat-return"].parsed_output["invoices"] == accepted_count, "`vat-return` omitted invoices")
    require(
        f"Wrote {accepted_count:,} rows" in jobs["sales-register"].stdout, "`sales-register` omitted invoices"
    )
    register.unlink()
    archive.unlink()
    shutil.rmtree(backup_directory)
    return jobs


def _count_received(rows: list[dict[str, Any]]) -> int:
    return sum(row["received"] for row in rows)


def _drop_projections(directory: Path) -> None:
    """Recreate the projections table. Deleting its rows would take a third as long as the rebuild."""
    with closing(sqlite3.connect(directory / "fiscalflow.db")) as database:
        schema_query = (
            "SELECT sql FROM sqlite_master WHERE tbl_name = 'projections' AND sql IS NOT NULL ORDER BY rowid"
        )
        create_statements = ";".join(sql for (sql,) in database.execute(schema_query))
        database.executescript(f"PRAGMA secure_delete = OFF; DROP TABLE projections; {create_statements}")


def time_small_commands(site: BenchmarkSandbox, run_index: int) -> dict[str, float]:
    """Return the seconds taken by each constant-time command while the server is running."""
    seconds_by_name = {}

    def time_command(
        name: str, *arguments: object, expected_text: str, directory: Path = site.directory, **options: Any
    ) -> CommandResult:
        result = run_command(*name.partition(":")[0].split(), *arguments, "--data", directory, **options)
        require(expected_text in result.stdout, f"`{name}` printed {result.stdout[:500]}")
        seconds_by_name[name] = result.seconds
        return result

    def next_invoice_number(remainder: int) -> str:
        return f"INV-{site.next_unused_number(remainder)}"

    time_command("status", expected_text="in_doubt")
    time_command("list", expected_text="accepted")
    time_command("list: attention", "--attention", expected_text="cause")
    time_command("list: one shop's", "--shop", "shop-7", expected_text="shop-7")
    time_command("list: in doubt", "--state", "in_doubt", expected_text="in_doubt")
    time_command("list: search", "--search", "noor trad", expected_text="Al Noor")
    time_command(
        "pdf",
        next_invoice_number(history.ACCEPTED),
        "--output",
        site.directory.with_suffix(".pdf"),
        expected_text="Wrote",
        as_json=False,
    )
    time_command("show", next_invoice_number(history.ACCEPTED), expected_text="CLEARED")
    time_command("rebuild: one", next_invoice_number(history.ACCEPTED), expected_text='"written": 1')

    audit_options, done_text = ("--by", "benchmark", "--reason", "Timing"), '"done": 1'
    time_command("retry", next_invoice_number(history.RETRYING), *audit_options, expected_text=done_text)
    matched_count = time_command(
        "retry: count", "--all", "--dry-run", *audit_options, expected_text="matched"
    ).parsed_output["matched"]
    require(
        matched_count > site.document_count / 200, f"`retry --dry-run` matched only {matched_count} documents"
    )
    time_command("dismiss", next_invoice_number(history.REJECTED), *audit_options, expected_text=done_text)
    time_command(
        "decide", next_invoice_number(history.IN_DOUBT), "--booked", *audit_options, expected_text=done_text
    )
    time_command(
        "intake reset", next_invoice_number(history.ACCEPTED), *audit_options, expected_text=done_text
    )

    time_command("tenant list", expected_text=site.tenant)
    time_command("tenant branding", site.other_tenant, "--footer", "Thank you", expected_text="Thank you")
    key_id = time_command("key issue", site.tenant, expected_text="key").parsed_output["id"]
    time_command("key list", expected_text=key_id)
    time_command("key revoke", key_id, expected_text="revoked")
    webhook_id = time_command(
        "webhook add", site.other_tenant, "https://127.0.0.1/hook", expected_text="secret"
    ).parsed_output["id"]
    time_command("webhook list", site.other_tenant, expected_text=webhook_id)
    time_command("webhook remove", site.other_tenant, webhook_id, expected_text="removed", as_json=False)

    atol = {
        "--login": ATOL_ACCOUNT.login,
        "--group": site.other_tenant,
        "--inn": ATOL_ACCOUNT.inn,
        "--email": ATOL_ACCOUNT.email,
    }
    flags = [argument for pair in atol.items() for argument in pair] + [
        "--payment-address",
        ATOL_ACCOUNT.payment_address,
    ]
    time_command(
        "account atol",
        site.other_tenant,
        *flags,
        expected_text="ATOL",
        FISCALFLOW_ATOL_PASSWORD=ATOL_ACCOUNT.password,
    )
    time_command("account ofd", site.other_tenant, expected_text="OFD", FISCALFLOW_OFD_API_KEY="benchmark")
    time_command("account inn", site.other_tenant, ATOL_ACCOUNT.inn, expected_text=ATOL_ACCOUNT.inn)
    seller, zatca = (
        ("--seller", PROJECT_ROOT / "examples/seller.json"),
        ("--otp", OTP, "--simulator", site.simulator_url),
    )
    time_command(
        "unit add", site.other_tenant, "--name", f"plain-{run_index}", *seller, expected_text="phase 1"
    )
    time_command(
        "unit onboard",
        site.other_tenant,
        "--name",
        f"sealing-{run_index}",
        *seller,
        *zatca,
        expected_text="active",
    )
    time_command(
        "unit renew", site.other_tenant, "--name", f"sealing-{run_index}", *zatca, expected_text="active"
    )
    time_command(
        "unit update", site.other_tenant, "--name", f"sealing-{run_index}", *seller, expected_text="active"
    )
    time_command("key rotate-master", expected_text="records")
    time_command("unit list", expected_text=f"sealing-{run_index}")
    with site.disable_sandbox_flag():
        time_command("tenant create", f"Tenant {run_index}", expected_text="tenant-")

    input_path = site.directory.with_suffix(".jsonl")
    input_path.write_text(
        "".join(json.dumps(work.build_invoice(site.next_number())) + "\n" for _ in range(100))
    )
    submitted = run_command(
        "submit", input_path, "--url", f"http://127.0.0.1:{site.port}", FISCALFLOW_API_KEY=site.key
    )
    require(submitted.stdout.count('"CLEARED"') == 100, "`submit` did not clear 100 invoices")
    return seconds_by_name | {"submit": submitted.seconds}
