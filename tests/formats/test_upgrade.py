"""The projections of format 1 are rebuilt with no manual step, also after an interruption."""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, closing

import aiohttp
import pytest

from adapters.sqlite.migration import upgrade_schema
from adapters.sqlite.positions import DatabasePositions
from adapters.sqlite.store import create_sqlite_store, open_database
from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.runtime.azure import open_azure_store
from fiscalflow.runtime.wiring import KINDS
from projections.summary import Scope
from services import projection_upgrade
from services.maintenance.rebuild import rebuild_all_projections
from services.maintenance.verify import verify_store
from simulators.authorities import Authorities
from tests.formats.frozen import compute_stream_digests, load_azure_sample, load_sqlite_sample, read_sample
from tests.formats.test_samples import SampleHarness
from tests.support.harness import TENANT

SCOPE = Scope(TENANT, "SANDBOX", "invoice")

sqlite_only = pytest.mark.parametrize("sample", ["sqlite"], indirect=True)


@pytest.fixture(params=["sqlite", "azure"])
async def sample(request, tmp_path):
    """Yield a running harness on the frozen sample of format 1."""
    async with AsyncExitStack() as stack:
        if request.param == "azure":
            settings = request.getfixturevalue("azure_settings")
            await load_azure_sample(request.getfixturevalue("azure_emulators"), settings)
            store = await stack.enter_async_context(open_azure_store(settings))
        else:
            database = open_database(load_sqlite_sample("host.sql", tmp_path / "test.db"))
            stack.push_async_callback(database.close)
            store = create_sqlite_store(database, KINDS)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        metadata = read_sample(f"about-{request.param}.json")
        harness = SampleHarness(store, metadata, stack.enter_context(closing(Authorities())), session)
        await harness.start(stack)
        yield harness


async def count_outdated(harness):
    return len(await harness.store.projections.list_outdated_ids(SCOPE, 10))


async def list_verification_errors(harness):
    return (await verify_store(harness.store, harness.clock())).errors


async def test_an_interrupted_upgrade_is_resumed_by_a_search(sample, monkeypatch):
    monkeypatch.setattr(projection_upgrade, "LOAD_BATCH_SIZE", 1)
    assert await count_outdated(sample) == 3
    assert (await sample.list_invoices("status=CLEARED"))["invoices"][0]["buyer_name"] == "Sample Stores"

    written = []
    sample.store.projections.inject_fault(
        "put_summary", lambda *arguments: written.append(arguments) or written[1:]
    )
    with pytest.raises(ServiceUnavailableError):
        await projection_upgrade.upgrade_scope(sample.store, SCOPE)
    assert (await count_outdated(sample), await list_verification_errors(sample)) == (2, [])

    (invoice,) = (await sample.list_invoices("q=فاتورة 805 sam"))["invoices"]
    assert invoice["id"] == sample.metadata["ids"]["cleared"]
    assert (await count_outdated(sample), await list_verification_errors(sample)) == (0, [])


@sqlite_only
async def test_the_first_vat_return_includes_the_old_invoices(sample):
    vat_return = (await sample.send_request("GET", "/api/v1/vat-return")).json
    assert (vat_return["boxes"][0]["amount"], vat_return["boxes"][0]["vat"]) == ("700.00", "105.00")
    assert (vat_return["pending"]["invoices"], vat_return["rejected"]["invoices"]) == (2, 1)


@sqlite_only
@pytest.mark.parametrize("upgrade", [projection_upgrade.upgrade_store, rebuild_all_projections])
async def test_a_server_or_a_rebuild_upgrades_the_whole_store(sample, upgrade):
    await upgrade(sample.store)
    assert (await count_outdated(sample), await list_verification_errors(sample)) == (0, [])


@sqlite_only
async def test_a_request_is_refused_until_a_long_upgrade_ends(sample, monkeypatch):
    async def wait_forever(tenant):
        await asyncio.Event().wait()

    monkeypatch.setattr(projection_upgrade, "REQUEST_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(projection_upgrade, "wait_for_next_page", wait_forever)
    response = await sample.list_invoices("q=sample")
    assert (response.status, "still being indexed" in response["detail"]) == (503, True)


@sqlite_only
async def test_a_corrupt_stream_fails_the_return_but_not_a_search(sample, tmp_path):
    id = sample.metadata["ids"]["rejected"]
    with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
        connection.execute("UPDATE commits SET events = x'ff' WHERE document = ?", (id,))
    assert len((await sample.list_invoices("q=فاتورة"))["invoices"]) == 1
    response = await sample.send_request("GET", "/api/v1/vat-return")
    assert (response.status, id in response["detail"]) == (500, True)


async def test_a_failed_schema_upgrade_changes_nothing_and_the_next_gives_the_current_schema(tmp_path):
    def read_schema(path):
        with closing(sqlite3.connect(path)) as connection:
            return (
                connection.execute("PRAGMA user_version").fetchall(),
                connection.execute(
                    "SELECT name, iif(type = 'table', '', sql) FROM sqlite_schema ORDER BY 1"
                ).fetchall(),
                connection.execute("PRAGMA table_info(projections)").fetchall(),
            )

    path = load_sqlite_sample("host.sql", tmp_path / "old.db")
    original_schema = read_schema(path)
    with pytest.raises(CommandError, match="could not be upgraded"):
        upgrade_schema(path, "CREATE TABLE added (a); SELECT * FROM missing")
    assert read_schema(path) == original_schema

    for name in ("old.db", "new.db"):
        await open_database(tmp_path / name).close()
    assert read_schema(path) == read_schema(tmp_path / "new.db")


async def test_an_upgraded_file_can_be_compacted(tmp_path):
    path = load_sqlite_sample("host.sql", tmp_path / "test.db")

    async def read_state():
        database = open_database(path)
        try:
            store = create_sqlite_store(database, KINDS)
            await projection_upgrade.upgrade_store(store)
            return await compute_stream_digests(store), DatabasePositions(database).get_table_positions()
        finally:
            await database.close()

    expected, original_size = await read_state(), path.stat().st_size
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.executescript("PRAGMA journal_mode=DELETE; PRAGMA page_size=2048; VACUUM")
    assert await read_state() == expected
    assert path.stat().st_size < original_size
