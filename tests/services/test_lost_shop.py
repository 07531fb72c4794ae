"""Tests of settling a register's receipt whose shop sends no further uploads."""

import pytest

from services.maintenance.verify import verify_store
from services.queries import action_items, search
from tests.services.scenario import ALL_DOCUMENTS, sqlite_only, upload_receipts
from tests.services.test_actions import run_action
from tests.support.harness import TENANT
from tests.web.api.test_edge_intake import make_fiscal_doc, make_upload

pytestmark = sqlite_only


async def get_only_summary(harness):
    (summary,) = await search.get_page(harness.store, ALL_DOCUMENTS)
    return summary


@pytest.mark.parametrize("signature", [None, make_fiscal_doc()])
@pytest.mark.parametrize(("verb", "state"), [("booked", "accepted"), ("dismiss", "dismissed")])
async def test_overdue_register_receipt_can_be_settled_without_a_send(harness, signature, verb, state):
    await harness.add_atol_account()
    await upload_receipts(harness, make_upload(1, signature))
    await harness.run_due_work()
    id = (await get_only_summary(harness)).id
    assert (await run_action(harness, verb, id)).outcome == "refused"

    await harness.run_due_work(days=1)
    outcomes = [
        (await run_action(harness, attempted_verb, id)).outcome
        for attempted_verb in ("not_booked", "retry", verb, verb)
    ]
    assert outcomes == ["refused", "refused", "done", "refused"]
    await harness.run_due_work()
    assert (
        (await get_only_summary(harness)).processing_state.state,
        (await harness.get_intake_row(id)).is_open,
    ) == (state, False)
    assert await action_items.list_action_items(harness.store, TENANT, "SANDBOX", harness.clock()) == []
    assert harness.authorities.atol.calls() == harness.authorities.ofd.calls() == []
    assert (await verify_store(harness.store, harness.clock())).errors == []

    await upload_receipts(harness, make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work()
    assert (await get_only_summary(harness)).processing_state.state == "accepted"


async def test_overdue_cloud_signed_receipt_cannot_be_settled(harness):
    await harness.add_atol_account()
    harness.authorities.atol.inject("slow", polls=1000)
    await upload_receipts(harness, make_upload(signer="cloud"))
    await harness.run_due_work()
    await harness.run_due_work(days=1)
    pending_summary = await get_only_summary(harness)

    assert pending_summary.processing_state.state == "pending"
    assert [
        (await run_action(harness, verb, pending_summary.id)).outcome for verb in ("booked", "dismiss")
    ] == ["refused"] * 2
