"""A send's result survives a write conflict, and an intake row never gets ahead of its outputs."""

import pytest

from domain.errors import ConcurrencyError
from domain.workflow.events import AttemptFailed, JobTerminal
from tests.support.harness import FaultInjector, match_commit_with
from tests.support.samples import make_standard_invoice

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.mark.parametrize("is_applied", [False, True])
async def test_a_final_result_is_recorded_once_after_a_conflict(harness, is_applied):
    harness.store.streams.inject_fault(
        "append_commit", match_commit_with(JobTerminal), after_effect=is_applied, error=ConcurrencyError
    )
    id = (await harness.post_invoice(make_standard_invoice()))["id"]

    assert (harness.store.streams.pending_fault_count, len(harness.zatca.calls())) == (0, 1)
    assert (await harness.get_event_types(id)).count("terminal") == 1
    await harness.assert_finished_once(id)


@pytest.mark.parametrize("is_applied", [False, True])
async def test_a_failed_attempt_is_recorded_once_after_a_conflict(harness, is_applied):
    harness.zatca.inject("status", status=503)
    harness.store.streams.inject_fault(
        "append_commit", match_commit_with(AttemptFailed), after_effect=is_applied, error=ConcurrencyError
    )
    invoice = await harness.post_invoice(make_standard_invoice())

    assert (harness.store.streams.pending_fault_count, invoice["status"]) == (0, "FAILED")
    assert (await harness.get_event_types(invoice["id"])).count("failed") == 1


@pytest.mark.parametrize(("port", "method"), [("projections", "put_summary"), (None, "build_delivery_rows")])
async def test_a_waiting_row_keeps_its_version_until_its_outputs_are_stored(harness, port, method):
    harness.context.webhooks = FaultInjector(harness.context.webhooks)
    injector = getattr(harness.store, port) if port else harness.context.webhooks
    injector.inject_fault(method)
    if harness.store.transactions:  # The separate writes follow a failed transaction.
        injector.inject_fault(method)
    harness.zatca.inject("status", status=503)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]

    assert (injector.pending_fault_count, (await harness.get_intake_row(id)).version) == (0, 0)
    await harness.run_due_work(seconds=91)
    await harness.assert_finished_once(id)
