"""The Azure adapters under injected faults that the real services have and the emulators lack."""

import asyncio
import json
import traceback

import pytest
from msgspec.structs import replace
from pydantic import SecretStr

from adapters.azure import calls
from adapters.azure.topic import parse_notification
from domain.errors import ConcurrencyError, ServiceUnavailableError
from fiscalflow.runtime.azure import open_azure_services, open_azure_store
from handlers.ports import Notification, RowStatus
from tests.support.stored import (
    NOW,
    make_commit,
    make_intake_row,
    make_listing,
    make_sign_callback,
    make_summary,
)
from tests.support.stored_values import make_random_text

LOST_RESPONSE_FAULTS = ["response lost", "503 after write"]


@pytest.fixture
def no_retry_delays(monkeypatch):
    monkeypatch.setattr(calls, "RETRY_DELAYS_SECONDS", (0, 0))


def build_cosmos_url(proxy, container):
    return f"{proxy.direct.cosmos_url}/dbs/{proxy.direct.cosmos_database}/colls/{container}/docs"


@pytest.mark.parametrize("fault", LOST_RESPONSE_FAULTS)
async def test_a_retried_row_write_recognises_its_own_first_attempt(proxied_store, proxy, fault):
    intake = proxied_store.intake
    proxy.inject_fault(fault, "$batch")
    latest = await intake.add_row(make_intake_row())
    for status in (RowStatus.IN_PROGRESS, RowStatus.PASS, RowStatus.FAIL, RowStatus.UNPROCESSED):
        proxy.inject_fault(fault, "$batch")
        latest = await intake.replace_row(latest, replace(latest, status=status))
        assert await intake.get_row("shop", "a") == latest
    proxy.inject_fault(fault, "$batch")
    with pytest.raises(ConcurrencyError):
        await intake.add_row(make_intake_row())
    assert proxy.injected_counts[fault] == 6


@pytest.mark.parametrize("fault", LOST_RESPONSE_FAULTS)
async def test_a_retried_append_recognises_its_own_first_attempt_even_on_a_stale_replica(
    proxied_store, proxy, fault
):
    proxy.inject_fault(fault, "/docs")
    proxy.inject_fault("stale", times=2)
    await proxied_store.streams.append_commit("a", 1, make_commit())
    proxy.inject_fault(fault, "/docs")
    with pytest.raises(ConcurrencyError):
        await proxied_store.streams.append_commit("a", 1, make_commit())
    assert not proxy.pending_faults


@pytest.mark.parametrize("fault", LOST_RESPONSE_FAULTS)
async def test_a_chain_entry_is_reused_after_a_lost_response(proxied_store, proxy, fault):
    await proxied_store.chains.get_floor("unit")
    proxy.inject_fault(fault, "/docs")
    proxy.inject_fault("stale", times=2)
    entry = await proxied_store.chains.get_or_append("unit", 0, "a", 1, make_sign_callback("a"))
    assert not proxy.pending_faults
    assert await proxied_store.chains.list_entries("unit", 0, 10) == [entry]


async def test_a_stale_read_gives_an_earlier_stream_and_never_a_gap(proxied_store, proxy):
    commits = [make_commit(f"commit {version}") for version in range(1, 5)]
    for version, events in enumerate(commits, 1):
        await proxied_store.streams.append_commit("a", version, events)
    proxy.inject_fault("stale", times=20)
    loads = [await proxied_store.streams.load_commits("a") for _ in range(20)]
    assert all(loaded == commits[: len(loaded)] for loaded in loads)
    assert {len(loaded) for loaded in loads} == {0, 1, 2, 3}


async def test_an_empty_page_is_not_the_end(proxied_store, proxy):
    store = proxied_store
    added = await store.intake.add_row(make_intake_row())
    await store.streams.append_commit("a", 1, make_commit())
    entry = await store.chains.get_or_append("unit", 0, "a", 1, make_sign_callback("a"))
    await store.projections.put_summary(make_summary())
    for read, expected, path in (
        (store.intake.list_tenants, ["shop"], ""),
        (lambda: store.intake.list_due("shop", NOW, 10), [added], ""),
        (lambda: store.streams.load_commits("a"), [make_commit()], ""),
        (lambda: store.chains.list_entries("unit", 0, 10), [entry], ""),
        (lambda: store.projections.list_page(make_listing()), [make_summary()], "/docs"),
    ):
        proxy.inject_fault("empty page", path, times=2)
        assert await read() == expected
        assert not proxy.pending_faults


@pytest.mark.parametrize("status", ["429", "503"])
async def test_transient_errors_are_retried_for_every_service(proxy, status):
    notification = Notification("a.1.0", "workflow.request.discovered.v1", NOW, "shop", "a", 1)
    async with open_azure_services(proxy.settings) as services:
        store, publisher = services.documents.context.store, services.documents.context.publisher
        for path in ("/records", "$batch", "/bodies", "/docs", "/api/events"):
            proxy.inject_fault(status, path, times=2)
        added = await store.intake.add_row(make_intake_row(command=b"x" * 100_000))
        await store.streams.append_commit("a", 1, make_commit())
        await publisher.publish_notification(notification)
        assert not proxy.pending_faults
        assert await store.intake.get_row("shop", "a") == added

    (event,) = proxy.topic.published
    assert (event["subject"], event["data"]) == ("a", {"tenant": "shop", "document": "a", "version": 1})
    assert parse_notification(event["id"], event["type"], event["time"], event["data"]) == notification


def test_a_foreign_event_is_rejected_with_the_name_of_the_missing_field():
    with pytest.raises(ValueError, match="`document`"):
        parse_notification("1", "other", NOW, {"tenant": "shop", "version": 1})


@pytest.mark.parametrize(
    ("status", "expected_message"), [("503", "returned HTTP 503"), ("429", "429"), ("403", "roles")]
)
async def test_a_persistent_error_raises_unavailable_and_leaks_no_secret(
    proxied_store, proxy, no_retry_delays, status, expected_message
):
    store = proxied_store
    await store.streams.load_commits("a")
    proxy.inject_fault(status, times=1000)
    for operation in (
        store.intake.get_row("shop", "a"),
        store.intake.list_due("shop", NOW, 1),
        store.records.put_record("key", "a", b"x" * 100_000),
        store.streams.append_commit("a", 1, make_commit()),
        store.chains.get_floor("unit"),
        store.projections.get_summary(make_summary()),
    ):
        with pytest.raises(ServiceUnavailableError, match=expected_message) as raised:
            await operation
        traceback_text = "".join(traceback.format_exception(raised.value))
        assert "azure.core" not in traceback_text
        assert proxy.settings.storage_key.get_secret_value() not in traceback_text


async def test_an_unresponsive_service_times_out(azure_settings, monkeypatch):
    monkeypatch.setattr(calls, "CALL_TIMEOUT_SECONDS", 0.2)
    writers = []
    unresponsive_server = await asyncio.start_server(
        lambda reader, writer: writers.append(writer), "127.0.0.1", 0
    )
    url = f"http://127.0.0.1:{unresponsive_server.sockets[0].getsockname()[1]}"
    with pytest.raises(ServiceUnavailableError, match="Cosmos DB did not respond"):
        async with open_azure_store(azure_settings.model_copy(update={"cosmos_url": url})):
            pass
    unresponsive_server.close()
    for writer in writers:
        writer.close()


async def test_a_store_that_was_never_deployed_does_not_look_empty(azure_settings, azure_emulators):
    azure_emulators.tables.delete_table("intake")
    async with open_azure_store(azure_settings.model_copy(update={"cosmos_database": "absent"})) as store:
        for operation in (
            store.intake.get_row("shop", "a"),
            store.intake.list_due("shop", NOW, 1),
            store.intake.add_row(make_intake_row()),
            store.streams.load_commits("a"),
            store.streams.append_commit("a", 1, make_commit()),
        ):
            with pytest.raises(ServiceUnavailableError, match="Deploy the infrastructure"):
                await operation


async def test_a_modified_or_deleted_blob_raises_unavailable(proxied_store, azure_emulators):
    await proxied_store.streams.append_commit("a", 1, make_commit(make_random_text(200_000)))
    bodies = azure_emulators.blobs.get_container_client("bodies")
    (name,) = bodies.list_blob_names()
    bodies.upload_blob(name, b"[]", overwrite=True)
    with pytest.raises(ServiceUnavailableError, match="has been changed"):
        await proxied_store.streams.load_commits("a")
    bodies.delete_blob(name)
    with pytest.raises(ServiceUnavailableError, match="is missing"):
        await proxied_store.streams.load_commits("a")


async def test_a_newer_format_is_rejected_and_does_not_block_other_rows(
    azure_harness, proxy, azure_emulators
):
    store = azure_harness.store
    readable = await store.intake.add_row(make_intake_row("b"))
    await store.intake.add_row(make_intake_row("a"))
    newer = {"PartitionKey": "shop", "RowKey": "open:a", "Format": 99}
    azure_emulators.tables.get_table_client("intake").update_entity(newer)
    for container, item in {
        "streams": {"id": "1", "pk": "a"},
        "chains": {"id": "1", "pk": "unit:0", "counter": 1},
        "projections": {"id": "a", "pk": "shop:SANDBOX:2027-01", "version": 1},
    }.items():
        await azure_harness.session.post(
            build_cosmos_url(proxy, container), data=json.dumps(item | {"format": 99})
        )

    await store.projections.put_summary(make_summary(version=9))
    for read in (
        store.intake.get_row("shop", "a"),
        store.streams.load_commits("a"),
        store.chains.get_floor("unit"),
        store.projections.get_summary(make_summary()),
    ):
        with pytest.raises(ServiceUnavailableError, match=r"has format 99.*Upgrade"):
            await read
    assert await store.intake.list_due("shop", NOW, 10) == [readable]


async def test_a_corrupt_projection_does_not_shorten_a_page_and_can_be_repaired(azure_harness, proxy):
    projections = azure_harness.store.projections
    for id in "abc":
        await projections.put_summary(make_summary(id))
    corrupting_patch = {"operations": [{"op": "set", "path": "/body", "value": "{"}]}
    partition = {"x-ms-documentdb-partitionkey": '["shop:SANDBOX:2027-01"]'}
    await azure_harness.session.patch(
        f"{build_cosmos_url(proxy, 'projections')}/c", json=corrupting_patch, headers=partition
    )

    assert await projections.is_complete()
    assert await projections.list_page(make_listing(limit=2)) == [make_summary("b"), make_summary("a")]
    assert not await projections.is_complete(), "A report would omit the corrupt projection."
    assert await projections.get_summary(make_summary("c")) is None
    await projections.put_summary(make_summary("c"))
    assert await projections.list_page(make_listing(limit=1)) == [make_summary("c")]


@pytest.mark.parametrize("fault", ["404/1002", "410"])
async def test_a_read_from_a_lagging_or_moved_replica_is_retried(proxied_store, proxy, fault):
    await proxied_store.streams.append_commit("a", 1, make_commit())
    await proxied_store.projections.put_summary(make_summary())
    proxy.inject_fault(fault, "/docs", times=2)
    assert await proxied_store.streams.load_commits("a") == [make_commit()]
    proxy.inject_fault(fault, "/docs", times=2)
    assert await proxied_store.projections.get_summary(make_summary()) == make_summary()
    assert not proxy.pending_faults


async def test_an_access_error_includes_the_service_error_code(proxied_store, proxy):
    proxy.inject_fault("403/5301", "/docs")
    with pytest.raises(ServiceUnavailableError, match=r"403 \(5301\)"):
        await proxied_store.streams.append_commit("a", 1, make_commit())
    async with open_azure_store(proxy.direct.model_copy(update={"storage_key": SecretStr("AAAA")})) as store:
        for operation in (
            store.records.get_record("key", "a"),
            store.records.put_record("key", "a", b"x" * 100_000),
        ):
            with pytest.raises(ServiceUnavailableError, match=r"403 \(AuthorizationFailure\)"):
                await operation


async def test_a_full_partition_is_not_reported_as_an_access_error(proxied_store, proxy):
    proxy.inject_fault("403/1014", "/docs")
    with pytest.raises(ServiceUnavailableError, match="full partition"):
        await proxied_store.projections.put_summary(make_summary())
