"""The cost of one chain as the app scales out, counted on virtual time. `benchmarks/azure.py` reports it."""

import json

import pytest

from tests.adapters.azure.chain_model import measure_chain


@pytest.mark.parametrize("instance_count", [1, 4, 40])
def test_saturated_instances_share_a_chain(instance_count, record_testsuite_property):
    result = measure_chain([None] * instance_count, duration_seconds=10)
    record_testsuite_property(f"chain_saturated_{instance_count}", json.dumps(result))

    assert result["links_per_second"] >= 500
    assert result["writes_per_link"] <= 2
    assert result["reads_per_link"] <= 1


@pytest.mark.parametrize("total_rate", [12, 100])
def test_instances_with_few_waiting_appends_rarely_conflict(total_rate, record_testsuite_property):
    result = measure_chain([total_rate / 40] * 40, duration_seconds=30)
    record_testsuite_property(f"chain_40_at_{total_rate}_per_second", json.dumps(result))

    assert result["writes_per_link"] <= 2
    # Each entry that follows another instance's needs one read, even without a conflict.
    assert result["reads_per_link"] <= 1.5


def test_a_single_instance_never_reads():
    result = measure_chain([5], duration_seconds=30)
    assert (result["writes_per_link"] <= 1, result["reads_per_link"]) == (True, 0)


def test_an_instance_with_a_constant_backlog_does_not_starve_another():
    assert measure_chain([300, 1], duration_seconds=10)["max_seconds"] < 2
