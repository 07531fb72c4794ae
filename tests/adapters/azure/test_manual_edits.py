"""Manual edits of the store, with the Azure SDKs and with `fiscalflow intake reset`."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from azure.cosmos.aio import CosmosClient

from domain.workflow.events import SubmissionPrepared
from tests.support.azure_fixtures import build_environment_variables
from tests.support.harness import TENANT, match_commit_with
from tests.support.processes import CLI_COMMAND
from tests.support.samples import make_standard_invoice
from tests.support.stored import NOW, make_intake_row

REMOVED = object()


@pytest.fixture
def edit_row(azure_emulators):
    table = azure_emulators.tables.get_table_client("intake")

    def update_entity(tenant, key, **columns):
        entity = dict(table.get_entity(tenant, key)) | columns
        table.update_entity(
            {name: value for name, value in entity.items() if value is not REMOVED}, "replace"
        )

    return update_entity


async def run_intake_reset(id, settings):
    command, environment = (
        [*CLI_COMMAND, "intake", "reset", id],
        os.environ | build_environment_variables(settings),
    )
    return await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, text=True)


async def create_stuck_invoice(harness):
    """Return the ID of an invoice that is still leased to a failed worker."""
    harness.store.streams.inject_fault("append_commit", match_commit_with(SubmissionPrepared))
    assert (await harness.post_invoice(make_standard_invoice())).status == 503
    (due_row,) = await harness.store.intake.list_due(TENANT, datetime.max.replace(tzinfo=UTC), 10)
    assert await harness.run_discovery() == 0
    return due_row.id


async def test_a_stuck_row_that_is_set_to_unprocessed_finishes(azure_harness, edit_row):
    id = await create_stuck_invoice(azure_harness)
    edit_row(TENANT, f"open:{id}", Status="Unprocessed", LeaseUntilUtc=REMOVED)
    await azure_harness.run_due_work()
    await azure_harness.run_due_work(minutes=2)
    await azure_harness.assert_finished_once(id)


async def test_only_a_lease_with_a_future_timestamp_defers_a_row(proxied_store, edit_row):
    due_leases = [REMOVED, "", " ", "null", "2027-13-45", 0, 20990101, 2.5, True, b"x", "2027-01-02 09:30"]
    due_leases += ["2027-01-02T12:00:00+03:00", datetime(1601, 1, 1, tzinfo=UTC)]
    future_leases = ["2027-01-02 09:31", " 2027-01-02T09:31:00Z", datetime(2027, 1, 3, tzinfo=UTC)]
    for number, lease in enumerate(due_leases + future_leases):
        await proxied_store.intake.add_row(make_intake_row(str(number)))
        edit_row("shop", f"open:{number}", LeaseUntilUtc=lease)
    due_rows = await proxied_store.intake.list_due("shop", NOW, 50)
    assert sorted(int(due_row.id) for due_row in due_rows) == list(range(len(due_leases)))


async def test_no_status_hides_an_open_row(proxied_store, edit_row):
    await proxied_store.intake.add_row(make_intake_row())
    for status in (REMOVED, "", "unprocessed", "Pass", 7):
        edit_row("shop", "open:a", Status=status)
        assert [due_row.status for due_row in await proxied_store.intake.list_due("shop", NOW, 10)] == [
            "Unprocessed"
        ]


async def test_resetting_a_finished_document_books_nothing_and_restores_its_projection(
    azure_harness, proxy, edit_row
):
    harness, settings = azure_harness, proxy.direct
    invoice = (await harness.post_invoice(make_standard_invoice())).json
    events = await harness.get_event_types(invoice["id"])
    key = settings.cosmos_key.get_secret_value()
    async with CosmosClient(settings.cosmos_url, key, enable_endpoint_discovery=False) as cosmos:
        projections = cosmos.get_database_client(settings.cosmos_database).get_container_client("projections")
        await projections.delete_item(invoice["id"], f"{TENANT}:SANDBOX:{invoice['invoice_date'][:7]}")
    assert (await harness.list_invoices())["invoices"] == []

    edit_row(TENANT, f"doc:{invoice['id']}", Status="Unprocessed")
    process = await run_intake_reset(invoice["id"], settings)
    assert (process.returncode, process.stderr) == (0, "")
    assert await harness.run_discovery() == 1

    assert (await harness.list_invoices())["invoices"] == [invoice]
    assert await harness.get_event_types(invoice["id"]) == [*events, "reset"]
    await harness.assert_finished_once(invoice["id"])


async def test_a_reset_restores_an_open_row_that_was_deleted(azure_harness, proxy, azure_emulators):
    id = await create_stuck_invoice(azure_harness)
    azure_emulators.tables.get_table_client("intake").delete_entity(TENANT, f"open:{id}")
    assert (await run_intake_reset(id, proxy.direct)).returncode == 0
    await azure_harness.run_due_work()
    await azure_harness.run_due_work(minutes=2)
    await azure_harness.assert_finished_once(id)


def test_a_host_never_imports_the_azure_sdks():
    check = "import sys, fiscalflow.runtime.host_api; sys.exit('azure' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
