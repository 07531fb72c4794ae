"""Tests of an Azure deployment that loses part of Cosmos DB or Table Storage."""

from base64 import b64decode, b64encode
from contextlib import asynccontextmanager

import pytest
from azure.cosmos.aio import CosmosClient
from cryptography.fernet import Fernet

from adapters.azure import layout
from domain.errors import ServiceUnavailableError
from fiscalflow.runtime.azure import open_azure_services
from fiscalflow.runtime.functions import FunctionWorker
from services.queries.report import build_report
from tests.restore.support import (
    assert_changed_id_stops_sale,
    list_booked_numbers,
    list_error_codes,
    run_cli,
    run_procedure,
    write_authority_list,
)
from tests.services.scenario import ALL_DOCUMENTS
from tests.support.azure_fixtures import build_environment_variables
from tests.support.samples import make_standard_invoice
from tests.support.stored_values import replace_stored_text

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(azure_harness, proxy, monkeypatch):
    for name, value in build_environment_variables(proxy.direct).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FISCALFLOW_SIMULATOR", azure_harness.simulator_url)
    monkeypatch.setattr("adapters.azure.chain_checkpoint.STALE_READ_DELAYS_SECONDS", (0,))
    azure_harness.publisher = azure_harness.fake_publisher
    return azure_harness


@pytest.fixture
async def containers(proxy):
    settings = proxy.direct
    async with CosmosClient(
        settings.cosmos_url, settings.cosmos_key.get_secret_value(), enable_endpoint_discovery=False
    ) as client:
        database = client.get_database_client(settings.cosmos_database)
        yield {
            container["id"]: database.get_container_client(container["id"]) for container in layout.CONTAINERS
        }


async def read_items(container):
    return {(item["pk"], item["id"]): item async for item in container.query_items("SELECT * FROM c")}


async def replace_items(container, items):
    for partition, id in (await read_items(container)).keys() - items.keys():
        await container.delete_item(id, partition)
    for item in items.values():
        await container.upsert_item(item)


@asynccontextmanager
async def start_instance(harness, proxy):
    """Serve the API from new clients with empty caches, and stop them cleanly."""
    async with open_azure_services(proxy.direct) as services:
        harness.store = services.documents.context.store
        harness.services = harness.create_worker()
        yield


async def post_new_invoice(harness, number):
    harness.clock.advance(seconds=2)
    return await harness.post_invoice(make_standard_invoice(number, invoice_date=harness.clock().isoformat()))


async def test_a_rolled_back_cosmos_account_signs_nothing_until_it_is_restored(harness, proxy, containers):
    async with start_instance(harness, proxy):
        await harness.post_invoice(make_standard_invoice("BEFORE"))
        harness.zatca.inject("reject", code="BR-KSA-37")
        retried = await harness.post_invoice(make_standard_invoice("RETRIED"))
        backup = {name: await read_items(container) for name, container in containers.items()}
        await harness.retry_invoice(retried["id"])
        lost = await harness.post_invoice(make_standard_invoice("LOST"))
    for name, container in containers.items():
        await replace_items(container, backup[name])

    async with start_instance(harness, proxy):
        response = await harness.post_invoice(make_standard_invoice("BLOCKED"))
        assert response.status == 503
        assert "ICV 4, which Cosmos DB lacks" in response["detail"]
    assert lost["id"] in await run_procedure("Restore Cosmos DB")

    async with start_instance(harness, proxy):
        assert (await post_new_invoice(harness, "NEW"))["status"] == "CLEARED"
        await harness.run_due_work()
        for number in ("RETRIED", "LOST", "BLOCKED"):
            assert list_error_codes(await harness.post_invoice(make_standard_invoice(number))) == ["RESTORED"]
        write_authority_list(harness.zatca)
        assert "booked: 2. Not in it, so to be sent: 1." in await run_procedure("Settle what is in doubt")
        await harness.run_due_work(minutes=2)
        await harness.retry_invoice(
            (await harness.list_invoices("invoice_number=BLOCKED"))["invoices"][0]["id"]
        )
        assert {invoice["status"] for invoice in (await harness.list_invoices())["invoices"]} == {"CLEARED"}
    assert list_booked_numbers(harness.zatca) == ["BEFORE", "BLOCKED", "LOST", "NEW", "RETRIED"]
    await run_cli("verify")


async def test_emptied_tables_are_rebuilt_from_the_export_and_the_streams(harness, proxy, azure_emulators):
    async with start_instance(harness, proxy):
        cleared = await harness.post_invoice(make_standard_invoice("CLEARED"))
        harness.zatca.inject("lose_answer", status=504)
        unfinished = await harness.post_invoice(make_standard_invoice("UNFINISHED"))
        await harness.store.maintenance.export_records()
    for table in layout.TABLES:
        azure_emulators.tables.delete_table(table)
        azure_emulators.tables.create_table(table)

    async with start_instance(harness, proxy):
        await harness.store.maintenance.export_records()  # The timer goes on after the loss.
        assert "tenant record sandbox-1 is missing" in (await run_cli("verify", exit_code=1)).stdout
    await run_procedure("Restore Table Storage")

    async with start_instance(harness, proxy):
        await harness.run_due_work(minutes=1)
        new = await post_new_invoice(harness, "NEW")
        await harness.assert_finished_once(cleared["id"], unfinished["id"], new["id"])


async def test_rolled_back_tables_are_brought_level_with_the_streams(harness, proxy, azure_emulators):
    tables = [azure_emulators.tables.get_table_client(name) for name in layout.TABLES]
    async with start_instance(harness, proxy):
        harness.zatca.inject("reject", code="BR-KSA-37")
        retried = await harness.post_invoice(make_standard_invoice("RETRIED"))
        backups = [list(table.list_entities()) for table in tables]
        later = await harness.post_invoice(make_standard_invoice("LATER"))
        harness.zatca.inject("lose_answer", status=504)
        await harness.retry_invoice(retried["id"])
    for table, backup in zip(tables, backups, strict=True):
        for entity in list(table.list_entities()):
            table.delete_entity(entity)
        for entity in backup:
            table.create_entity(entity)

    assert "Intake rows restored: 2." in (await run_cli("restored", "--tables")).stdout
    await run_procedure("Restore Table Storage")

    async with start_instance(harness, proxy):
        await harness.run_due_work(minutes=1)
        new = await post_new_invoice(harness, "NEW")
        await harness.assert_finished_once(retried["id"], later["id"], new["id"])


async def test_the_app_refuses_another_cosmos_account_until_it_is_restored(harness, proxy, monkeypatch):
    async def open_worker():
        worker = FunctionWorker()
        async with worker._exit_stack:
            await worker.get_services()

    await open_worker()
    await open_worker()
    monkeypatch.setenv("FISCALFLOW_COSMOS_URL", proxy.direct.cosmos_url.replace("127.0.0.1", "localhost"))
    for _ in range(2):
        with pytest.raises(ServiceUnavailableError, match=r"now localhost/.*fiscalflow restored"):
            await open_worker()
        await run_cli("restored", "--tables")
    await run_cli("restored")
    await open_worker()


async def test_a_deleted_projection_does_not_shorten_the_report(harness, containers, monkeypatch):
    monkeypatch.setattr("adapters.azure.projections.PROJECTION_DELAY_SECONDS", 0)
    for number in "AB":
        await harness.post_invoice(make_standard_invoice(number))
    expected = await build_report(harness.store, ALL_DOCUMENTS)
    assert await harness.store.projections.is_complete()

    partition, id = next(iter(await read_items(containers["projections"])))
    await containers["projections"].delete_item(id, partition)
    assert await build_report(harness.store, ALL_DOCUMENTS) == expected


async def test_a_changed_external_id_in_cosmos_stops_the_sale(harness, containers):
    async def replace_text(old, new):
        for item in (await read_items(containers["streams"])).values():
            body = b64encode(replace_stored_text(b64decode(item["body"]), old, new)).decode()
            await containers["streams"].upsert_item(item | {"body": body})

    await assert_changed_id_stops_sale(harness, replace_text)


async def test_secrets_of_a_lost_master_key_are_discarded_from_the_table_and_the_export(harness, monkeypatch):
    await harness.store.maintenance.export_records()
    monkeypatch.setenv("FISCALFLOW_MASTER_KEY", Fernet.generate_key().decode())
    assert "--discard-secrets" in (await run_cli("restored", exit_code=1)).stderr
    assert "Secrets discarded: 1." in (await run_cli("restored", "--discard-secrets")).stderr
    await run_cli("rebuild")
    assert await harness.store.records.list_record_keys("setup") == []
