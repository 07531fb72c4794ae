"""Tests that the simulation's race of credit notes detects a missing version check and a missing release."""

from unittest.mock import patch

import pytest

from domain.workflow.document import Status
from services.records import retry_record_update
from services.references.repository import StoredOriginalRepository
from tests.simulation import note_race
from tests.simulation.runner import simulate_seed

# About 5% of seeds detect the missing version check.
SEARCH_SEEDS = range(1, 301)

_add_claim, _get_claim_status = StoredOriginalRepository.add_claim, StoredOriginalRepository.get_claim_status


async def add_claim_to_latest_version(repository, original_id, claim):
    async def try_add():
        await repository.list_claims(original_id)
        await _add_claim(repository, original_id, claim)

    await retry_record_update(try_add)


async def get_unreleased_status(repository, claim):
    status = await _get_claim_status(repository, claim)
    return Status.PROCESSING if status is Status.REJECTED else status


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("method", "mutation", "expected_violation"),
    [
        ("add_claim", add_claim_to_latest_version, "over-credited"),
        ("get_claim_status", get_unreleased_status, "wrong balance"),
    ],
)
def test_a_defect_in_the_claims_causes_a_violation(method, mutation, expected_violation):
    with (
        patch.object(note_race, "RACE_PROBABILITY", 1),
        patch.object(StoredOriginalRepository, method, mutation),
    ):
        violations = (simulate_seed(seed).violation for seed in SEARCH_SEEDS)
        assert expected_violation in (violation.kind for violation in violations if violation)
