"""Tests that CI's seeds pass, replay deterministically and detect each mutant."""

import os
import subprocess
import sys

import pytest

from tests.simulation.branches import BRANCHES
from tests.simulation.chaos import FAULTS
from tests.simulation.mutants import MUTANTS
from tests.simulation.runner import CI_SEEDS, format_replay_command, simulate_seed
from tests.support.paths import PROJECT_ROOT

# A change to the product shifts the random sequence, so a test may need seeds beyond `CI_SEEDS`.
# An event that occurs in 2% of seeds is missed by all of these once in 180,000 changes.
SEARCH_SEEDS = range(1, 601)


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_seeds_violate_no_invariant_and_cover_every_fault_and_recovery():
    expected_names, reached_names = FAULTS | set(BRANCHES), set()
    for seed in SEARCH_SEEDS:
        if seed not in CI_SEEDS and reached_names >= expected_names:
            break
        result = simulate_seed(seed)
        assert not result.violation, f"{result.violation}\nReplay: {format_replay_command(seed)}"
        reached_names.update(result.fault_counts, result.branch_counts)

    assert reached_names == expected_names


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.slow
def test_mutant_causes_its_expected_violation(name):
    mutant = MUTANTS[name]
    with mutant.apply_patch():
        violations = (simulate_seed(seed).violation for seed in SEARCH_SEEDS)
        assert mutant.expected_violation in (violation.kind for violation in violations if violation)


def collect_traces(seeds):
    return [repr(simulate_seed(seed).trace) for seed in seeds]


@pytest.mark.slow
def test_a_seed_replays_in_another_process_whatever_ran_before_it():
    seeds = range(1, 21)
    script = f"from {__name__} import collect_traces; print(*collect_traces(reversed({seeds!r})), sep='\\n')"
    replayed = subprocess.run(
        [sys.executable, "-c", script],
        cwd=PROJECT_ROOT,
        env=os.environ | {"PYTHONHASHSEED": "7", "PYTHONUTF8": "1"},
        capture_output=True,
        check=True,
    )

    local_traces, subprocess_traces = collect_traces(seeds), replayed.stdout.decode().splitlines()[::-1]
    assert [
        seed
        for seed, expected, actual in zip(seeds, local_traces, subprocess_traces, strict=True)
        if expected != actual
    ] == []
    assert len(set(local_traces)) == len(seeds)
