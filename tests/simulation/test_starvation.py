"""Shows that the simulation's starvation check fails if one tenant can take a whole quota."""

import pytest

from domain.quota import Quota
from tests.simulation.runner import simulate_seed
from tests.simulation.test_seeds import SEARCH_SEEDS


def acquire_without_shares(quota, keys, amount=1):
    if is_acquired := quota._free >= amount:
        quota._free -= amount
    return is_acquired


def release_without_shares(quota, keys, amount=1):
    quota._free += amount


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_a_quota_without_shares_starves_the_other_tenant(monkeypatch):
    monkeypatch.setattr(Quota, "try_acquire", acquire_without_shares)
    monkeypatch.setattr(Quota, "release", release_without_shares)
    violations = (simulate_seed(seed).violation for seed in SEARCH_SEEDS)
    assert "starved" in (violation.kind for violation in violations if violation)
