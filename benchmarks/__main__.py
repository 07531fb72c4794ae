"""Runs one benchmark, or all but `scale`, and prints the median of each metric over the runs.

Usage: python -m benchmarks RUNS [NAME]
"""

import json
import statistics
import subprocess
import sys
import time
from typing import Any

BENCHMARK_NAMES = (
    "workflow",
    "seal",
    "invoice",
    "edge",
    "drain",
    "till",
    "azure",
    "pdf",
    "spreadsheet",
    "isolation",
    "untuned",
    "size",
)
NAMED_ONLY = ("scale",)
"""The million-document run takes most of an hour."""


def compute_medians(results: list[Any]) -> Any:
    if isinstance(results[0], dict):
        return {name: compute_medians([result[name] for result in results]) for name in results[0]}
    return statistics.median(results) if isinstance(results[0], int | float) else results[0]


def measure_benchmark(name: str, run_count: int) -> Any:
    """Return the medians of `run_count` runs. `scale` repeats internally, to fill its stores once."""
    return (
        run_benchmark(name, "1000000", str(run_count))
        if name == "scale"
        else compute_medians([run_benchmark(name) for _ in range(run_count)])
    )


def run_benchmark(name: str, *arguments: str) -> Any:
    command, started_at, line = [sys.executable, "-m", f"benchmarks.{name}", *arguments], time.monotonic(), ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"{name}: {line}", end="", flush=True)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    print(f"{name}: took {time.monotonic() - started_at:.0f} s", flush=True)
    return json.loads(line)


def main(run_count: str, *names: str) -> None:
    known_names = (*BENCHMARK_NAMES, *NAMED_ONLY)
    if unknown_names := set(names) - set(known_names):
        sys.exit(f"Unknown benchmark {unknown_names.pop()}. Choose from: {', '.join(known_names)}")
    results, failed_names = {}, []
    for name in names or BENCHMARK_NAMES:
        try:
            results[name] = measure_benchmark(name, int(run_count))
        except subprocess.CalledProcessError:
            failed_names.append(name)
    ratios = {
        f"{name}.{target}": ratio
        for name, result in results.items()
        for target, ratio in result["ratios"].items()
    }
    print(json.dumps(results.get(names[0]) if len(names) == 1 else {"ratios": ratios, **results}))
    if failed_names:
        sys.exit(f"These benchmarks failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
