"""Tests that a restored edge unit continues its chain, and that an invoice sent two ways is booked once."""

import asyncio
import shutil

import pytest

from adapters.transport import TransportError
from domain.errors import CommandError
from edge_agent.storage.checkpoint import detect_loss, get_positions
from fiscalflow.runtime.edge import serve_agent
from fiscalflow.runtime.edge_backup import create_edge_backup
from services.maintenance.verify import verify_store
from tests.edge_agent.shop.test_commands import run_edge_command
from tests.edge_agent.zatca_unit.harness import list_codes, sqlite_only
from tests.support.samples import make_simplified_invoice


async def replace_buffer(edge_unit, backup_directory, *, has_checkpoint=False):
    """Restart with the buffer of `backup_directory`, or with none."""
    head = edge_unit.signing_service.chain.get_head(edge_unit.signing_service.unit.id)
    checkpoint = get_positions(edge_unit.buffer, head) if has_checkpoint else {}
    await edge_unit.stop()
    (edge_unit.directory / "edge.db").unlink()
    if backup_directory:
        shutil.copy(backup_directory / "edge.db", edge_unit.directory)
    await edge_unit.start()
    await detect_loss(edge_unit.buffer, checkpoint)


@pytest.mark.parametrize("has_backup", [False, True])
async def test_a_restored_unit_catches_up_and_answers_a_resend(edge_unit, harness, tmp_path, has_backup):
    await edge_unit.sign_invoice("INV-1")
    create_edge_backup(edge_unit.directory, tmp_path / "backup", with_key=True)
    id = (await edge_unit.sign_invoice("INV-2"))["id"]
    await edge_unit.run_sync()
    first, xml = await edge_unit.get(id), (await edge_unit.get(id, "/xml")).body
    await edge_unit.sign_invoice("INV-3")
    await edge_unit.agent.sync_worker.run_cycle()

    await replace_buffer(edge_unit, tmp_path / "backup" if has_backup else None)
    async with edge_unit.agent.run_workers():
        assert (await edge_unit.post(make_simplified_invoice("INV-2"))).json == first.json
        assert (await edge_unit.sign_invoice("INV-4"))["icv"] == 4
    await edge_unit.run_sync()
    verification = await verify_store(harness.store, harness.clock())
    assert harness.count_bookings() == {f"INV-{number}": 1 for number in range(1, 5)}
    assert (verification.errors, verification.notes, await edge_unit.get_alerts()) == ([], [], {})
    assert (await edge_unit.get(id, "/xml")).body == xml


@sqlite_only
async def test_a_restored_unit_refuses_offline_and_then_continues_after_its_checkpoint(
    edge_unit, tmp_path, monkeypatch
):
    async def refuse_connection(*arguments):
        raise TransportError("could not connect", may_have_arrived=False)

    await edge_unit.sign_invoice("INV-1")
    await edge_unit.stop()
    shutil.copytree(edge_unit.directory, tmp_path / "copy")
    await edge_unit.start()
    await edge_unit.sign_invoice("NEVER-UPLOADED")
    await replace_buffer(edge_unit, tmp_path / "copy", has_checkpoint=True)
    with monkeypatch.context() as patch:
        patch.setattr(edge_unit.transport, "send_request", refuse_connection)
        await edge_unit.run_sync()
        refusal = await edge_unit.post(make_simplified_invoice("INV-3"))
        assert (refusal.status, refusal["detail"]) == (503, (await edge_unit.get_alerts())["chain_behind"])
        await edge_unit.sign_invoice("INV-1")
    await edge_unit.run_sync()
    assert (await edge_unit.sign_invoice("INV-3"))["icv"] == 3


@sqlite_only
async def test_an_upload_that_arrives_after_the_restore_is_booked_once_with_no_fork_alert(edge_unit, harness):
    first = await edge_unit.sign_invoice("INV-1")
    delayed_uploads = await edge_unit.list_uploads()
    await replace_buffer(edge_unit, None, has_checkpoint=True)
    await edge_unit.run_sync()
    repeated = await edge_unit.sign_invoice("INV-1")
    await edge_unit.send_uploads(*delayed_uploads)
    await edge_unit.sign_invoice("INV-2")
    await edge_unit.run_sync()

    invoice = await edge_unit.get(first["id"])
    assert (repeated["icv"], invoice["hash"]) == (2, first["hash"])
    assert (invoice["status"], list_codes(invoice["warnings"])) == ("CLEARED", ["SEALED_TWICE"])
    assert (harness.count_bookings(), await edge_unit.get_alerts()) == ({"INV-1": 1, "INV-2": 1}, {})
    assert (await verify_store(harness.store, harness.clock())).errors == []


@sqlite_only
async def test_a_backup_omits_the_private_key_and_is_restored_by_onboarding(edge_unit, harness, tmp_path):
    await edge_unit.sign_invoice("INV-1")
    for name, *flags in [("default",), ("complete", "--with-key")]:
        await run_edge_command("backup", tmp_path / name, "--data", edge_unit.directory, *flags)
        assert (tmp_path / name / "unit.json").exists() == bool(flags)
    id = (await edge_unit.sign_invoice("INV-2"))["id"]
    await edge_unit.run_sync()
    expected = (await edge_unit.get(id)).json
    await edge_unit.stop()
    shutil.rmtree(edge_unit.directory)
    shutil.copytree(tmp_path / "default", edge_unit.directory)
    with pytest.raises(CommandError, match=r"no unit\.json"):
        async with serve_agent(edge_unit.settings, sandbox=True):
            pass

    await edge_unit.repeat_onboarding()
    await edge_unit.run_sync()
    assert (await edge_unit.post(make_simplified_invoice("INV-2"))).json == expected
    assert (await edge_unit.sign_invoice("INV-3"))["icv"] == 1
    await edge_unit.run_sync()
    assert harness.count_bookings() == {"INV-1": 1, "INV-2": 1, "INV-3": 1}


@sqlite_only
async def test_a_lost_unit_continues_after_invoices_that_an_earlier_release_uploaded(edge_unit, harness):
    for number in range(3):
        await edge_unit.sign_invoice(f"OLD-{number}")
    await edge_unit.send_uploads(*await edge_unit.list_uploads())
    await harness.run_due_work()
    await replace_buffer(edge_unit, None)
    await edge_unit.run_sync()
    assert (await edge_unit.sign_invoice("NEW"))["icv"] == 4
    await edge_unit.run_sync()
    assert (await verify_store(harness.store, harness.clock())).errors == []


@sqlite_only
async def test_a_lost_unit_recovers_a_corrected_invoice(edge_unit, harness):
    harness.zatca.inject("reject")
    id = (await edge_unit.sign_invoice())["id"]
    await edge_unit.run_sync()
    await edge_unit.retry_invoice(id, make_simplified_invoice(note="Corrected"))
    await edge_unit.run_sync()
    expected = (await edge_unit.get(id)).json
    await replace_buffer(edge_unit, None)
    await edge_unit.run_sync()
    assert ((await edge_unit.get(id)).json, await edge_unit.get_alerts()) == (expected, {})


async def test_an_invoice_sent_to_the_unit_and_then_to_the_cloud_is_booked_once(edge_unit, harness):
    first = await edge_unit.sign_invoice()
    await edge_unit.run_sync()
    repeated = await harness.post_invoice(make_simplified_invoice())
    assert (repeated["id"], repeated["hash"], repeated["status"]) == (first["id"], first["hash"], "CLEARED")
    assert harness.count_bookings() == {"INV-1": 1}


async def test_an_invoice_that_the_cloud_issued_before_its_upload_is_parked(edge_unit, harness):
    id = (await edge_unit.sign_invoice())["id"]
    issued = await harness.post_invoice(make_simplified_invoice())
    await edge_unit.run_sync()
    parked = await harness.get_invoice(id)
    assert (parked["twin_of"], list_codes(parked["errors"])) == (issued["id"], ["NUMBER_REUSED"])
    assert harness.count_bookings() == {"INV-1": 1}


async def test_an_upload_that_races_with_the_same_invoice_is_booked_once(edge_unit, harness):
    await edge_unit.sign_invoice()
    uploads = await edge_unit.list_uploads()
    await asyncio.gather(edge_unit.send_uploads(*uploads), harness.post_invoice(make_simplified_invoice()))
    await edge_unit.run_sync()
    assert harness.count_bookings() == {"INV-1": 1}
