"""An action's version check is atomic with its write, and the CLI acts on the versions that it counted."""

import json
from contextlib import nullcontext

import pytest
import typer

from domain.workflow.decisions import InvalidStateError
from domain.workflow.events import JobTerminal, RequestReset, RequestRetried
from fiscalflow.cli import actions
from fiscalflow.cli.actions import ActionOptions
from fiscalflow.cli.common.filters import FilterOptions
from handlers.ports import RowStatus
from services.actions import Action, apply_action, apply_bulk_action
from services.documents import DocumentService
from tests.services.scenario import (
    ALL_DOCUMENTS,
    create_rejected_invoice,
    create_retrying_invoice,
    sqlite_only,
)
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice

DISMISS = Action("dismiss", "on call", "Replaced")


def run_before_next_command(monkeypatch, callback):
    """Run `callback` after an action's checks and before its write."""
    original_command = DocumentService.execute_command

    async def run_callback_and_command(self, uow, command):
        monkeypatch.setattr(DocumentService, "execute_command", original_command)
        await callback()
        await original_command(self, uow, command)

    monkeypatch.setattr(DocumentService, "execute_command", run_callback_and_command)


async def reject_again(harness, id):
    harness.zatca.inject("reject")
    assert (await harness.retry_invoice(id, make_standard_invoice("WRONG")))["status"] == "REJECTED"


async def test_a_revision_between_the_check_and_the_write_refuses_the_action(harness, monkeypatch):
    id = await create_rejected_invoice(harness)
    run_before_next_command(monkeypatch, lambda: reject_again(harness, id))

    result = await apply_action(harness.create_worker().documents, TENANT, "SANDBOX", id, DISMISS)

    assert (result.outcome, "at revision 2" in result.message) == ("refused", True)
    await harness.run_due_work(minutes=10)
    assert "dismissed" not in await harness.get_event_types(id)


async def test_a_failed_attempt_between_the_check_and_the_write_does_not_refuse_a_retry(harness, monkeypatch):
    harness.zatca.inject("status", status=503, times=2)
    id = (await harness.post_invoice(make_standard_invoice()))["id"]
    run_before_next_command(monkeypatch, lambda: harness.run_due_work(minutes=6))

    result = await apply_action(
        harness.create_worker().documents, TENANT, "SANDBOX", id, Action("retry", "on call", "")
    )

    events = await harness.get_event_types(id)
    assert (result.outcome, events.count("failed"), events.count("retried")) == ("done", 2, 1)


async def test_a_command_is_refused_if_another_commit_replaced_the_pending_one(harness):
    id, documents, now = (
        await create_retrying_invoice(harness),
        harness.create_worker().documents,
        harness.clock(),
    )
    writer = await documents.find_document(TENANT, id)
    reset = [RequestReset(at=now, by="on call", reason="")]
    await writer.write_row(RowStatus.UNPROCESSED, now, reset)
    uow = await documents.find_document(TENANT, id)
    writer.record_events(JobTerminal(at=now, revision=1, outcome="accepted"))
    await writer.commit()

    with pytest.raises(InvalidStateError):
        await documents.execute_command(uow, [RequestRetried(at=now, by="on call")])
    assert "retried" not in await harness.get_event_types(id)


@sqlite_only
async def test_refused_action_refreshes_a_stale_projection(harness):
    id, documents = await create_rejected_invoice(harness), harness.create_worker().documents
    uow = await documents.find_document(TENANT, id)
    # A late duplicate terminal event does not change the view, so the projection is not updated.
    uow.record_events(JobTerminal(at=harness.clock(), revision=1, outcome="rejected"))
    await uow.commit()

    for expected_outcome in ("refused", "done"):
        results = [result async for result in apply_bulk_action(documents, ALL_DOCUMENTS, DISMISS)]
        assert [result.outcome for result in results] == [expected_outcome]


@sqlite_only
async def test_the_cli_skips_documents_that_matched_or_changed_after_the_count(harness, monkeypatch, capsys):
    unchanged_id, revised_id = (
        await create_rejected_invoice(harness, "UNCHANGED"),
        await create_rejected_invoice(harness),
    )
    original_select = actions.select_documents

    async def select_and_change_documents(*arguments):
        selected = await original_select(*arguments)
        harness.clock.advance(seconds=-30)  # The server's clock is set back.
        await reject_again(harness, revised_id)
        await create_rejected_invoice(harness, "LATER")
        return selected

    monkeypatch.setattr(actions, "select_documents", select_and_change_documents)
    monkeypatch.setattr(actions, "open_services", lambda data: nullcontext(harness.create_worker()))
    options = ActionOptions(
        "on call", "Replaced", select_all=True, skip_confirmation=True, dry_run=False, as_json=True
    )
    with pytest.raises(typer.Exit):
        await actions.run_action(None, "dismiss", [], FilterOptions(TENANT, "SANDBOX"), options)

    outcomes = {result["id"]: result["outcome"] for result in json.loads(capsys.readouterr().out)["results"]}
    assert outcomes == {unchanged_id: "done", revised_id: "refused"}
