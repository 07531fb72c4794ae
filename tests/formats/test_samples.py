"""The current code opens and resumes the samples of each released format, and rejects newer formats."""

import gzip
import io
import json
import sqlite3
from base64 import b64decode
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import override

import aiohttp
import msgspec
import pytest

from adapters.checkpoint_file import CheckpointFile
from adapters.sqlite.positions import DatabasePositions
from adapters.sqlite.store import SCHEMA, create_sqlite_store, open_database
from adapters.transport import HttpResponse
from domain.errors import CommandError, ServiceUnavailableError
from domain.workflow.events import Event, decode_commit, encode_commit
from edge_agent.settings import EdgeSettings
from edge_agent.storage.buffer import read_schema
from edge_agent.storage.recovery_state import read_recovery_state
from fiscalflow.runtime.edge_buffer import open_locked_buffer, track_checkpoint
from fiscalflow.runtime.host_checkpoint import reject_older_copy
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import KINDS
from services.maintenance.archive import verify_archive
from services.maintenance.verify import verify_store
from simulators.authorities import Authorities
from tests.edge_agent.shop.harness import ShopHarness
from tests.edge_agent.zatca_unit.harness import EdgeUnitHarness
from tests.formats.frozen import (
    LATEST_VERSION,
    SAMPLE_VERSIONS,
    compute_stream_digests,
    get_sample_path,
    load_azure_sample,
    load_sqlite_sample,
    read_sample,
)
from tests.services.test_archive import pack_archive, unpack_archive
from tests.support.harness import TENANT, Clock, Harness

NEWER_FORMAT_ERROR = r"has format 99, and this fiscalflow reads \d+\. Upgrade"
SET_NEWER_FORMAT_SQL = "PRAGMA user_version = 99"

azure_only = pytest.mark.parametrize("store", ["azure"], indirect=True)
each_version = pytest.mark.parametrize("version", SAMPLE_VERSIONS)


def create_sample_clock(metadata):
    """Return a clock at 60 s after `made_at`, when the sample's certificates and deadlines are valid."""
    clock = Clock()
    clock.advance(
        seconds=(datetime.fromisoformat(metadata["made_at"]) - datetime.now(UTC)).total_seconds() + 60
    )
    return clock


class SampleHarness(Harness):
    """A harness for the sample's tenant.

    Its transport is a fake that returns REPORTED, as the simulator does not know the sample's unit.
    """

    def __init__(self, store, metadata, authorities, session):
        super().__init__(
            store,
            create_sample_clock(metadata),
            authorities,
            SimpleNamespace(send_request=self._report_invoice),
            session,
        )
        self.metadata, self._master_key, self.sent_bodies = metadata, metadata["master_key"].encode(), []

    @override
    async def add_tenant(self, tenant):
        return self.metadata["api_key"]

    async def _report_invoice(self, method, url, headers, body, timeout_seconds):
        self.sent_bodies.append(json.loads(body))
        return HttpResponse(200, {}, b'{"reportingStatus": "REPORTED"}')


async def assert_sample_resumes(store, metadata):
    ids, hashes = metadata["ids"], metadata["hashes"]
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        harness = SampleHarness(store, metadata, stack.enter_context(closing(Authorities())), session)
        await harness.start(stack)

        verification = await verify_store(store, harness.clock())
        assert (verification.errors, verification.signatures) == ([], metadata.get("signature_count", 2))
        if expected_digests := metadata.get("stream_digests"):
            assert await compute_stream_digests(store) == expected_digests
            assert (await harness.list_invoices("q=فاتورة 805"))["invoices"][0]["id"] == ids["cleared"]
            receipts = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
            assert [receipt["status"] for receipt in receipts] == ["CLEARED"] * 2
        statuses = {
            invoice["invoice_number"]: invoice["status"]
            for invoice in (await harness.list_invoices())["invoices"]
        }
        assert statuses == {"فاتورة-1": "CLEARED", "WRONG": "REJECTED", "DOWN": "FAILED"}
        cleared = await harness.get_invoice(ids["cleared"])
        assert (cleared["icv"], cleared["hash"], cleared["total_amount"]) == (1, hashes[0], "805.00")
        assert "فاتورة-1".encode() in (await harness.get_invoice(ids["cleared"], "/xml")).body
        assert b"total_amount" in (await harness.get_invoice(ids["rejected"])).body

        await harness.run_due_work()
        await harness.run_due_work(hours=2)
        sent_xml_by_hash = {
            body["invoiceHash"]: b64decode(body["invoice"]).decode() for body in harness.sent_bodies
        }
        _, unfinished_entry, new_entry = await harness.get_chain_entries()
        assert (len(harness.sent_bodies), sent_xml_by_hash) == (
            2,
            {hashes[1]: unfinished_entry.payload, new_entry.hash: new_entry.payload},
        )
        assert (new_entry.counter, new_entry.document, hashes[1] in new_entry.payload) == (
            3,
            ids["handed_in"],
            True,
        )
        assert [(await harness.get_intake_row(id)).status for id in ids.values()] == [
            "Pass",
            "Fail",
            "Pass",
            "Pass",
        ]
        assert (await verify_store(store, harness.clock())).errors == []


@each_version
async def test_a_host_resumes_from_its_sample(tmp_path, version):
    database = open_database(load_sqlite_sample("host.sql", tmp_path / "fiscalflow.db", version=version))
    try:
        await assert_sample_resumes(
            create_sqlite_store(database, KINDS), read_sample("about-sqlite.json", version)
        )
    finally:
        await database.close()


@pytest.mark.parametrize(
    ("name", "schema"),
    [("host.sql", SCHEMA), ("shop.sql", read_schema()), ("till.sql", read_schema())],
    ids=["host", "shop", "edge unit"],
)
def test_the_latest_sample_has_the_current_schema(tmp_path, name, schema):
    """A change of the schema needs a new version, or new samples if this version is not yet released."""
    sql = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    path = load_sqlite_sample(name, tmp_path / "sample.db", version=LATEST_VERSION)
    with closing(sqlite3.connect(path)) as sample, closing(sqlite3.connect(":memory:")) as current:
        assert sample.execute(sql).fetchall() == current.executescript(schema).execute(sql).fetchall()


def install_checkpoint_sample(name, settings, store_id):
    path = CheckpointFile(settings.checkpoint_directory, settings.data, store_id).path
    path.write_bytes(get_sample_path(name, 2).read_bytes())


async def test_a_hosts_checkpoint_accepts_its_sample_and_refuses_an_older_copy(tmp_path):
    settings = Settings(data=tmp_path, checkpoint_directory=tmp_path)
    database = open_database(load_sqlite_sample("host.sql", tmp_path / "fiscalflow.db", version=2))
    try:
        install_checkpoint_sample(
            "checkpoint-host.json", settings, DatabasePositions(database).get_store_id()
        )
        reject_older_copy(settings, database)
        await database.execute("DELETE FROM commits WHERE rowid = (SELECT max(rowid) FROM commits)")
        with pytest.raises(CommandError, match="older copy"):
            reject_older_copy(settings, database)
    finally:
        await database.close()


@pytest.mark.parametrize("agent", ["shop", "till"])
@pytest.mark.parametrize("is_lost", [False, True])
async def test_an_agents_checkpoint_detects_the_loss_of_its_sample(tmp_path, agent, is_lost):
    settings = EdgeSettings(data=tmp_path, checkpoint_directory=tmp_path)
    install_checkpoint_sample(f"checkpoint-{agent}.json", settings, "edge-sandbox")
    if not is_lost:
        load_sqlite_sample(f"{agent}.sql", tmp_path / "edge.db", version=2)
    async with (
        open_locked_buffer(settings, sandbox=True) as buffer,
        track_checkpoint(settings, buffer, lambda: None),
    ):
        assert bool(read_recovery_state(buffer.database).loss_detected_at) == is_lost


def test_a_newer_host_is_refused(tmp_path):
    with pytest.raises(CommandError, match=NEWER_FORMAT_ERROR):
        open_database(load_sqlite_sample("host.sql", tmp_path / "fiscalflow.db", SET_NEWER_FORMAT_SQL))


@azure_only
@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_an_azure_store_resumes_from_its_sample(store, azure_emulators, azure_settings, version):
    await load_azure_sample(azure_emulators, azure_settings, version=version)
    await assert_sample_resumes(store, read_sample("about-azure.json", version))


@azure_only
async def test_an_azure_record_is_restored_from_the_exported_sample(store, azure_emulators, azure_settings):
    await load_azure_sample(azure_emulators, azure_settings, version=2)
    expected = await store.records.get_record("tenant", TENANT)
    await store.records.delete_record("tenant", TENANT)
    assert await store.maintenance.repair_damage() == 1
    assert await store.records.get_record("tenant", TENANT) == expected


@azure_only
async def test_newer_rows_and_items_are_refused(store, azure_emulators, azure_settings):
    await load_azure_sample(azure_emulators, azure_settings, {"Format": 99}, {"format": 99})
    id, partition_key = (
        read_sample("about-azure.json")["ids"]["cleared"],
        read_sample("cosmos.json")["chains"][0]["pk"],
    )
    for read_item in (
        lambda: store.intake.get_row(TENANT, id),
        lambda: store.records.get_record("tenant", TENANT),
        lambda: store.streams.load_commits(id),
        lambda: store.chains.list_entries(partition_key.removesuffix(":0"), 0, 1),
    ):
        with pytest.raises(ServiceUnavailableError, match=NEWER_FORMAT_ERROR):
            await read_item()


async def post_deposit(client, amount="500.00"):
    body = json.dumps({"amount": amount})
    return await client.send_request("POST", "/v1/kkt/cash_in", body, Idempotency_Key="deposit")


@each_version
async def test_a_shop_resumes_from_its_sample(tmp_path, version):
    load_sqlite_sample("shop.sql", tmp_path / "edge.db", version=version)
    metadata = read_sample("about-shop.json", version)
    shop = ShopHarness(
        tmp_path, days_ago=(datetime.now(UTC) - create_sample_clock(metadata)()) / timedelta(days=1)
    )
    await shop.restart()
    try:
        signed_receipt = await shop.sign_sale("signed")
        assert [signed_receipt["fiscal_doc"].fiscal_doc_number] == metadata["numbers"]
        assert (await shop.sign_sale("refused", tax_system="patent"))["status"] == "refused"
        assert (await shop.sign_sale("waiting"))["status"] == "printed"
        assert (len(shop.document_numbers), shop.buffer_status["total_receipts"]) == (1, 3)
        if "deposit" in metadata:
            async with shop.serve_api() as client:
                assert (await post_deposit(client, "1.00")).status == 409
                assert (await post_deposit(client)).json["cash_in_drawer"] == metadata["deposit"][
                    "cash_in_drawer"
                ]
    finally:
        await shop.close()


async def test_a_newer_buffer_is_refused(tmp_path):
    load_sqlite_sample("shop.sql", tmp_path / "edge.db", SET_NEWER_FORMAT_SQL)
    with pytest.raises(CommandError, match=NEWER_FORMAT_ERROR):
        await ShopHarness(tmp_path).restart()


@pytest.fixture
async def edge_unit(tmp_path, version):
    load_sqlite_sample("till.sql", tmp_path / "edge.db", version=version)
    (tmp_path / "unit.json").write_text(json.dumps(read_sample("unit.json", version)))
    offline_harness = SimpleNamespace(
        url="http://127.0.0.1",
        transport=None,
        clock=create_sample_clock(read_sample("about-till.json", version)),
    )
    yield (edge_unit := EdgeUnitHarness(offline_harness, tmp_path, "unused"))
    await edge_unit.stop()


@each_version
async def test_an_edge_unit_continues_the_chain_of_its_sample(edge_unit, version):
    metadata = read_sample("about-till.json", version)
    await edge_unit.start()
    first = await edge_unit.get(metadata["sealed"]["id"])
    assert (first["icv"], first["hash"], first["qr"]) == (
        1,
        metadata["sealed"]["hash"],
        metadata["sealed"]["qr"],
    )
    assert (await edge_unit.get(metadata["rejected"]))["status"] == "REJECTED"
    second = await edge_unit.sign_invoice("NEXT", invoice_date=metadata["made_at"])
    assert second["icv"] == 2
    assert first["hash"].encode() in (await edge_unit.get(second["id"], "/xml")).body
    assert len(await edge_unit.list_uploads()) == 2


@pytest.mark.parametrize("version", [1])
async def test_a_newer_unit_file_is_refused(edge_unit):
    (edge_unit.directory / "unit.json").write_text(json.dumps(read_sample("unit.json") | {"format": 99}))
    with pytest.raises(CommandError, match=NEWER_FORMAT_ERROR):
        await edge_unit.start()


@each_version
def test_every_type_of_event_is_read_with_nothing_lost(version):
    events = decode_commit(get_sample_path("events.json", version).read_bytes())
    assert tuple(map(type, events)) == Event.__args__
    assert json.loads(encode_commit(events)) == read_sample("events.json", version)


def test_a_newer_event_is_refused():
    with pytest.raises(msgspec.DecodeError, match=r"know the event workflow\.job\.terminal\.v2\. Upgrade"):
        decode_commit(get_sample_path("events.json", 1).read_bytes().replace(b"terminal.v1", b"terminal.v2"))


@pytest.mark.parametrize(("version", "document_count"), [(1, 4), (2, 6)])
def test_an_export_verifies_and_a_newer_one_is_refused(version, document_count):
    archive = get_sample_path("export.tar.gz", version).read_bytes()
    verification, _ = verify_archive(io.BytesIO(archive), KINDS)
    assert (verification.errors, verification.documents, verification.signatures) == ([], document_count, 2)
    assert b"805.00" in gzip.decompress(archive)
    with pytest.raises(CommandError, match=NEWER_FORMAT_ERROR):
        verify_archive(
            io.BytesIO(
                pack_archive(unpack_archive(archive) | {"manifest.json": b'{"fiscalflow_export": 99}'})
            ),
            KINDS,
        )
