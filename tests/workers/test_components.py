"""The default worker count, shared memory, competing sweeps, and summed metrics."""

import os

import pytest
from prometheus_client import CollectorRegistry, Histogram

from domain.errors import ConcurrencyError
from fiscalflow.runtime.metrics_route import sum_metrics
from fiscalflow.runtime.shared_state import BUCKET_COUNT, BUCKET_ENTRIES, SharedState
from fiscalflow.runtime.workers import count
from handlers.discovery import BATCH_ROWS
from tests.support.samples import make_simplified_invoice

GIBIBYTE = 1024**3


@pytest.mark.skipif(os.name != "posix", reason="needs sysconf")
@pytest.mark.parametrize(
    ("core_count", "files", "expected"),
    [
        (1, {}, 1),
        (3, {"system/unit/cpu.max": "max 100000", "system/unit/memory.max": "max"}, 3),
        (64, {}, 4),
        (64, {"system/unit/cpu.max": "200000 100000"}, 2),
        (64, {"cpu.max": "25000 100000"}, 1),
        (64, {"system/memory.max": GIBIBYTE // 2}, 2),
    ],
)
def test_the_default_count_follows_the_cores_and_the_cgroup(
    monkeypatch, tmp_path, core_count, files, expected
):
    (tmp_path / "system/unit").mkdir(parents=True)
    for name, content in (files | {"membership": "0::/system/unit"}).items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(count, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(count, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.process_cpu_count", lambda: core_count)
    monkeypatch.setattr("sys.platform", "linux")

    assert (count.resolve_worker_count(None), count.resolve_worker_count(7)) == (expected, 7)


def test_a_full_table_keeps_the_newest_timestamps():
    table, key_count = SharedState(2).request_times, 2 * BUCKET_COUNT * BUCKET_ENTRIES
    for number in range(1, key_count + 1):
        table[f"key-{number}"] = number

    newest_numbers = range(key_count - 1000, key_count + 1)
    assert [table.get(f"key-{number}", -1) for number in newest_numbers] == list(newest_numbers)
    assert table.get("key-1", -1) == -1


def test_only_registered_workers_are_alive():
    shared_state, first_id, second_id = SharedState(2), "00000000000040aa", "ffffffffffff4fff"
    shared_state.register_worker(0, first_id)
    shared_state.register_worker(1, second_id)
    assert [shared_state.is_worker_dead(id) for id in (first_id, second_id, "earlier")] == [
        False,
        False,
        True,
    ]

    assert [shared_state.unregister_worker(1) for _ in range(2)] == [True, False]
    assert [shared_state.is_worker_dead(id) for id in (first_id, second_id)] == [False, True]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_sweep_continues_after_another_worker_wins_part_of_its_batch(harness):
    for number in range(BATCH_ROWS + 1):
        await harness.enqueue_invoice(make_simplified_invoice(f"INV-{number}"))

    harness.store.intake.inject_fault("replace_row", error=ConcurrencyError)
    assert await harness.run_discovery() == BATCH_ROWS + 1


def test_summed_histograms_equal_one_process_that_observed_everything():
    def collect_observations(*observations):
        histogram = Histogram("latency", "", ["route"], buckets=(1, 2), registry=CollectorRegistry())
        for route, seconds in observations:
            histogram.labels(route).observe(seconds)
        return histogram.collect()

    first, second = [("a", 0.5), ("b", 3)], [("c", 1), ("a", 1.5)]
    summed = sum_metrics([*collect_observations(*first), *collect_observations(*second)])
    assert summed == collect_observations(*first, *second)
