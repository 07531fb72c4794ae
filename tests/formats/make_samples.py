"""Generates the format samples. It runs only explicitly: `pytest tests/formats/make_samples.py`.

Never regenerate the samples of a released format. For a new format, add to SAMPLE_VERSIONS in frozen.py.
Every key, secret and certificate in them is generated here, against simulators, and is valid nowhere else.
"""

import json
from pathlib import Path

import msgspec

from adapters.checkpoint_file import CheckpointFile
from adapters.sqlite.positions import DatabasePositions
from adapters.sqlite.store import open_database
from domain.workflow.events import AttemptFailed, Event, JobSubmitted, get_event_type
from edge_agent.storage.checkpoint import get_positions
from tests.adapters.test_atol import post_sale
from tests.edge_agent.shop.harness import ShopHarness
from tests.edge_agent.zatca_unit.harness import EdgeUnitHarness
from tests.formats.frozen import (
    LATEST_VERSION,
    compute_stream_digests,
    dump_azure,
    dump_sqlite,
    get_sample_path,
    write_sample,
)
from tests.formats.test_samples import post_deposit
from tests.services import scenario
from tests.services.test_actions import run_action
from tests.services.test_archive import export_to_bytes
from tests.support.harness import OTHER_TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice
from tests.web.api.test_edge_intake import make_fiscal_doc, make_upload

KEYS_NOTE = "The keys were made for this sample, against a simulator. They open nothing else."


def write_checkpoint_sample(name, positions, directory):
    checkpoint = CheckpointFile(directory, Path("/var/lib/fiscalflow"), "sample")
    checkpoint.write_positions(positions)
    write_sample(name, json.loads(checkpoint.path.read_bytes()))


async def add_finished_documents(harness):
    """Add receipts of both routes, and another tenant's invoice with its credit note."""
    await harness.add_atol_account()
    await post_sale(harness)
    await scenario.upload_receipts(harness, make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work()
    key = await harness.add_tenant(OTHER_TENANT)
    note = {"invoice_type": "381", "original_invoice_number": "ORIGINAL", "reason": "Returned"}
    for invoice in (make_standard_invoice("ORIGINAL"), make_standard_invoice("CREDIT", **note)):
        assert (await harness.post_invoice(invoice, key=key))["status"] == "CLEARED"


async def test_write_host_samples(harness, request, tmp_path, monkeypatch):
    # Low limits move the body of one row and one item to a blob, although the sample is small.
    monkeypatch.setattr("adapters.azure.table.MAX_INLINE_BYTES", 2000)
    monkeypatch.setattr("adapters.azure.container.MAX_INLINE_BYTES", 1200)
    await add_finished_documents(harness)
    ids = {
        "cleared": await scenario.post_invoice(harness, make_standard_invoice("فاتورة-1")),
        "rejected": await scenario.create_rejected_invoice(harness),
        "unfinished": await scenario.create_retrying_invoice(harness),
        "handed_in": await harness.enqueue_invoice(make_simplified_invoice("NEW")),
    }
    await harness.services.documents.background_tasks.drain()
    store = request.node.callspec.params["store"]
    keys = {"api_key": harness.api_key, "master_key": harness._master_key.decode()}
    hashes = [entry.hash for entry in await harness.get_chain_entries()]
    metadata = {
        "note": KEYS_NOTE,
        **keys,
        "made_at": harness.clock().isoformat(),
        "ids": ids,
        "hashes": hashes,
        "signature_count": 4,
        "stream_digests": await compute_stream_digests(harness.store),
    }
    write_sample(f"about-{store}.json", metadata)
    if store == "azure":
        await harness.store.maintenance.export_records()
        await dump_azure(*map(request.getfixturevalue, ("azure_emulators", "azure_settings")))
    else:
        dump_sqlite(tmp_path / "test.db", "host.sql")
        database = open_database(tmp_path / "test.db")
        write_checkpoint_sample(
            "checkpoint-host.json", DatabasePositions(database).get_table_positions(), tmp_path
        )
        await database.close()
        get_sample_path("export.tar.gz", LATEST_VERSION).write_bytes((await export_to_bytes(harness))[1])


@scenario.sqlite_only
async def test_write_event_samples(harness):
    await scenario.upload_receipts(harness, make_upload(1))
    await harness.run_due_work()
    await scenario.upload_receipts(harness, make_upload(1, make_fiscal_doc(), ofd_acknowledged=True))
    await harness.run_due_work(minutes=1)
    rejected_id = await scenario.create_rejected_invoice(harness)
    await harness.retry_invoice(rejected_id, make_standard_invoice("WRONG", total_amount="2.00"))
    actions = {
        "dismiss": rejected_id,
        "booked": await scenario.create_in_doubt_invoice(harness),
        "retry": await scenario.create_retrying_invoice(harness),
    }
    for verb, id in (*actions.items(), ("reset", rejected_id)):
        assert (await run_action(harness, verb, id)).outcome == "done"
        await harness.run_due_work()
    streams = [
        await harness.store.streams.load_commits(id) for id in await harness.store.streams.list_ids("", 100)
    ]
    events = [event for stream in streams for commit in stream for event in commit]
    short_events = sorted(
        (encoded_event for encoded_event in map(msgspec.json.encode, events) if len(encoded_event) < 1500),
        key=len,
    )
    longest_by_type = {event["type"]: event for event in map(json.loads, short_events)}
    longest_by_type[get_event_type(AttemptFailed)]["is_account_error"] = True
    longest_by_type[get_event_type(JobSubmitted)]["is_duplicate"] = True
    write_sample("events.json", [longest_by_type[get_event_type(type)] for type in Event.__args__])


async def test_write_shop_samples(tmp_path):
    shop = ShopHarness(tmp_path, model={"tax_systems": 0x01})
    await shop.restart()
    await shop.sign_sale("signed")
    await shop.sign_sale("refused", tax_system="patent")
    async with shop.serve_api() as client:
        deposit = (await post_deposit(client)).json
    await shop.enqueue_sale("waiting")
    write_checkpoint_sample("checkpoint-shop.json", get_positions(shop.buffer, None), tmp_path)
    await shop.close()
    dump_sqlite(tmp_path / "edge.db", "shop.sql")
    write_sample(
        "about-shop.json",
        {"made_at": shop.time.isoformat(), "numbers": shop.document_numbers, "deposit": deposit},
    )


@scenario.sqlite_only
async def test_write_edge_unit_samples(harness, tmp_path):
    edge_unit = EdgeUnitHarness(harness, tmp_path / "till", await harness.add_device("till-1"))
    await edge_unit.onboard()
    await edge_unit.start()
    signed_invoice = await edge_unit.sign_invoice("SEALED")
    rejected_invoice = await edge_unit.post(make_simplified_invoice("WRONG", total_amount="1.00"))
    service = edge_unit.signing_service
    positions = get_positions(edge_unit.buffer, service.chain.get_head(service.unit.id))
    write_checkpoint_sample("checkpoint-till.json", positions, tmp_path)
    await edge_unit.stop()
    dump_sqlite(edge_unit.directory / "edge.db", "till.sql")
    write_sample(
        "unit.json", {"note": KEYS_NOTE} | json.loads((edge_unit.directory / "unit.json").read_bytes())
    )
    write_sample(
        "about-till.json",
        {
            "made_at": harness.clock().isoformat(),
            "sealed": signed_invoice,
            "rejected": rejected_invoice["id"],
        },
    )
