"""python -m tests.simulation: runs a range of seeds, and reports the faults, losses and recoveries."""

import argparse
import gc
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from tests.simulation.branches import BRANCHES
from tests.simulation.chaos import FAULTS, LOSSES
from tests.simulation.mutants import MUTANTS
from tests.simulation.runner import CI_SEEDS, format_replay_command, simulate_seed

SEEDS_PER_PROGRESS_LINE = 250


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=CI_SEEDS[0])
    parser.add_argument("--seeds", type=int, default=len(CI_SEEDS))
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--mutant", choices=MUTANTS, help="patch this defect into the product")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    run = partial(run_seed, mutant=options.mutant, keeps_trace=len(seeds) == 1)
    with ExitStack() as stack:
        if options.jobs > 1:
            pool = stack.enter_context(ProcessPoolExecutor(options.jobs, initializer=_tune_collector))
            return report_results(seeds, pool.map(run, seeds), options.mutant)
        _tune_collector()
        return report_results(seeds, map(run, seeds), options.mutant)


def run_seed(seed, mutant, keeps_trace):
    """Return the seed's result and its seconds of CPU."""
    start_seconds = time.process_time()
    with MUTANTS[mutant].apply_patch() if mutant else nullcontext():
        result = simulate_seed(seed)
    return result if keeps_trace else replace(result, trace=[]), time.process_time() - start_seconds


def report_results(seeds, results, mutant):
    fault_counts, branch_counts, totals, failed_seeds = Counter(), Counter(), Counter(), []
    for seed, (result, cpu_seconds) in zip(seeds, results, strict=True):
        fault_counts.update(result.fault_counts)
        branch_counts.update(result.branch_counts)
        totals.update(seeds=1, documents=result.document_count, cpu_seconds=cpu_seconds)
        for seconds, *details in result.trace:
            print(f"{seconds:12.3f}", *details)
        if result.violation:
            failed_seeds.append(seed)
            print(
                f"Seed {seed}: {result.violation}\n  Replay: {format_replay_command(seed, mutant)}",
                flush=True,
            )
        if totals["seeds"] % SEEDS_PER_PROGRESS_LINE == 0:
            print(f"{totals['seeds']:,} of {len(seeds):,} seeds, {len(failed_seeds)} violations", flush=True)
    if len(seeds) > 1:
        _print_table("Faults", sorted(FAULTS - set(LOSSES)), fault_counts)
        _print_table("Recoveries", BRANCHES, branch_counts)
        _print_table("Lost state", LOSSES, fault_counts)
    print(
        f"\n{totals['seeds']:,} seeds, {totals['documents']:,} documents, {fault_counts.total():,} faults, "
        f"{len(failed_seeds)} violations, {totals['cpu_seconds']:.0f} s of CPU"
    )
    if failed_seeds:
        print("Failed seeds:", *failed_seeds)
    return bool(failed_seeds)


def _tune_collector():
    gc.freeze()
    gc.set_threshold(20_000)


def _print_table(title, names, counts):
    print(f"\n{title}")
    for name in names:
        print(f"{counts[name]:12,}  {name}")


if __name__ == "__main__":
    sys.exit(main())
