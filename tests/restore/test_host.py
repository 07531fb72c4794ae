"""Tests of a host whose data directory is replaced by an older copy or a backup."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from unittest.mock import AsyncMock

import pytest

from adapters.authority_clock import AuthorityClock
from adapters.checkpoint_file import get_default_checkpoint_directory
from domain.errors import CommandError
from fiscalflow.runtime.host import run_host
from fiscalflow.runtime.settings import Settings
from fiscalflow.sandbox.tenants import OTP
from tests.restore.support import (
    assert_changed_id_stops_sale,
    get_invoice_time,
    list_booked_numbers,
    list_error_codes,
    run_cli,
    run_procedure,
    write_authority_list,
)
from tests.services.scenario import sqlite_only
from tests.support.harness import TENANT
from tests.support.processes import read_sandbox_tenant, start_process
from tests.support.samples import ISSUED_AT, make_standard_invoice
from tests.support.stored import make_intake_row
from tests.support.stored_values import add_sql_functions

pytestmark = pytest.mark.slow


async def assert_refused(host):
    with pytest.raises(CommandError, match=r"older copy.*fiscalflow restored"):
        async with host.serve():
            pass


def is_cleared(status, invoice):
    return invoice["status"] == "CLEARED"


async def test_an_older_copy_is_refused_but_a_restart_or_a_move_is_not(host, tmp_path):
    async with host.serve():
        await host.post_invoice("A")
    shutil.copytree(host.data, "older")
    async with host.serve():
        pass
    host.replace_data("older")  # Nothing was sold since the copy.
    async with host.serve():
        await host.post_invoice("B")
    shutil.copytree(host.data, "newest")

    host.replace_data("older")
    await assert_refused(host)

    host.replace_data("newest")
    async with host.serve():
        await host.post_invoice("C", ISSUED_AT)
    host.data = host.data.rename(tmp_path / "moved")
    async with host.serve():
        await host.post_invoice("D", ISSUED_AT)
    assert [int(booking["icv"]) for booking in host.zatca.ledger()] == [1, 2, 3, 4]


async def test_an_older_copy_is_refused_at_another_path_too(tmp_path):
    async def serve_once(name, document_id):
        async with run_host(Settings(data=tmp_path / name), sandbox=False) as services:
            row = make_intake_row(document_id, lease_until=datetime.now(UTC) + timedelta(minutes=1))
            await services.documents.context.store.intake.add_row(row)

    await serve_once("data", "d1")
    shutil.copytree("data", "older")
    await serve_once("data", "d2")
    shutil.move("data", "moved")
    await serve_once("moved", "d3")

    with pytest.raises(CommandError, match="older copy"):
        await serve_once("older", "d4")
    await run_cli("restored", "--data", "older")
    await serve_once("older", "d4")


async def test_restored_refuses_the_tables_option_on_a_host():
    assert "is for Azure" in (await run_cli("restored", "--tables", exit_code=1)).stderr


async def test_a_host_refuses_to_serve_without_a_writable_checkpoint_directory(tmp_path):
    (tmp_path / "file").touch()
    settings = Settings(data=tmp_path / "data", checkpoint_directory=tmp_path / "file" / "state")
    with pytest.raises(CommandError, match=r"not writable.*FISCALFLOW_CHECKPOINT_DIRECTORY"):
        async with run_host(settings, sandbox=False):
            pass


async def test_a_key_that_was_revoked_after_the_backup_stays_revoked(host):
    async with host.serve():
        pass
    shutil.copytree(host.data, "older")
    key_id = sha256(read_sandbox_tenant(host.data)["edge_key"].encode()).hexdigest()[:12]
    async with host.serve():
        await run_cli("key", "revoke", key_id)
    host.replace_data("older")

    await assert_refused(host)
    assert f"{key_id} was revoked after the backup" in (await run_cli("restored")).stderr
    async with host.serve():
        headers = {"X-API-Key": read_sandbox_tenant(host.data)["edge_key"]}
        assert (await host.send_request("/api/v1/edge/owner", headers=headers))[0] == 401
        assert (await host.send_request("/api/v1/invoices"))[0] == 200


async def test_a_note_is_checked_against_an_original_that_was_decided_as_booked(host):
    async def post_note(number):
        fields = {"invoice_type": "381", "original_invoice_number": "LOST", "reason": "Returned"}
        request = make_standard_invoice(number, invoice_date=get_invoice_time(), **fields)
        return (await host.send_request("/api/v1/invoices", request))[1]

    async with host.serve():
        pass
    await run_cli("restored")
    unit_flags = "--name", "main", "--seller", "seller.json", "--otp", OTP, "--environment", "SANDBOX"
    await run_cli("unit", "onboard", TENANT, *unit_flags)
    async with host.serve():
        path = f"/api/v1/invoices/{(await host.post_invoice('LOST', ISSUED_AT))['id']}"
        await run_cli("decide", "LOST", "--booked", "--reason", "In the portal")
        await host.wait_for_response(path, is_cleared)
        assert [(await post_note(number))["status"] for number in ("N-1", "N-2")] == ["CLEARED", "REJECTED"]


async def test_restored_under_another_user_is_accepted_once(host, tmp_path, monkeypatch):
    async with host.serve():
        pass
    shutil.copytree(host.data, "older")
    async with host.serve():
        await host.post_invoice("A")
    host.replace_data("older")
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "other-user"))
        await run_cli("restored")
    shutil.copytree(host.data, "accepted")
    async with host.serve():
        assert list_error_codes(await host.post_invoice("A", ISSUED_AT)) == ["RESTORED"]
    host.replace_data("accepted")
    await assert_refused(host)


async def test_a_copy_is_refused_if_the_server_was_killed_before_its_next_checkpoint(host):
    async with host.serve():
        pass
    shutil.copytree(host.data, "older")
    simulator = os.environ["FISCALFLOW_SIMULATOR"]

    def start_and_kill():
        with start_process("serve", "--sandbox", "--data", host.data, "--port", 0, simulator=simulator):
            pass

    await asyncio.to_thread(start_and_kill)
    shutil.copytree(host.data, "killed")
    host.replace_data("older")
    await assert_refused(host)
    host.replace_data("killed")
    async with host.serve():
        assert (await host.post_invoice("A", ISSUED_AT))["status"] == "CLEARED"


async def test_the_documented_restore_books_each_resent_invoice_once(host):
    async with host.serve():
        await host.post_invoice("BEFORE", ISSUED_AT)
        await run_cli("backup", "backup", "--data", host.data)
        await host.post_invoice("LOST", ISSUED_AT)
    host.data.rename("broken")

    await run_procedure("Restore a host", DATA=host.data, BACKUP="backup", KEY="broken/master.key")
    shutil.copy("broken/sandbox.json", host.data)
    async with host.serve():
        assert (await host.post_invoice("BEFORE", ISSUED_AT))["status"] == "CLEARED"
        parked = [await host.post_invoice(number, ISSUED_AT) for number in ("LOST", "UNSENT")]
        assert list(map(list_error_codes, parked)) == [["RESTORED"]] * 2
        assert (await host.post_invoice("NEW"))["status"] == "CLEARED"
        write_authority_list(host.zatca)
        output = await run_procedure("Settle what is in doubt")
        assert "booked: 1. Not in it, so to be sent: 1." in output
        assert "not in the store" not in output
        for invoice in parked:
            await host.wait_for_response(f"/api/v1/invoices/{invoice['id']}", is_cleared)
    assert list_booked_numbers(host.zatca) == ["BEFORE", "LOST", "NEW", "UNSENT"]
    await run_cli("verify")


async def test_a_backup_without_its_master_key_is_restored_by_discarding_secrets(host):
    async with host.serve():
        await host.post_invoice("BEFORE")
        host.zatca.inject("throttle", retry_after=3600)
        unfinished = await host.post_invoice("UNFINISHED")
    assert "none is discarded" in (await run_cli("restored", "--discard-secrets")).stderr
    (host.data / "master.key").unlink()

    assert "--discard-secrets" in (await run_cli("restored", exit_code=1)).stderr
    assert "Secrets discarded: 4." in (await run_cli("restored", "--discard-secrets")).stderr
    await run_cli("decide", "UNFINISHED", "--not-booked", "--reason", "Not in the portal")
    async with host.serve():  # A sandbox onboards its missing units.
        path = f"/api/v1/invoices/{unfinished['id']}"
        # ZATCA refuses the discarded unit's signature, so a retry signs it again.
        await host.wait_for_response(path, lambda _, invoice: invoice["status"] == "REJECTED")
        await run_cli("retry", "UNFINISHED")
        await host.wait_for_response(path, is_cleared)
        assert (await host.post_invoice("NEW"))["status"] == "CLEARED"
    assert list_booked_numbers(host.zatca) == ["BEFORE", "NEW", "UNFINISHED"]
    await run_cli("verify")


async def test_reconcile_leaves_a_similar_number_in_doubt_and_refuses_an_unclear_file(host, tmp_path):
    async with host.serve():
        pass
    await run_cli("restored")
    async with host.serve():
        await host.post_invoice("007", ISSUED_AT)
    command = ("reconcile", "list.csv", "--tenant", TENANT, "--environment", "SANDBOX", "--reason", "List")
    for text, expected_message in [
        ("\ufeffDate;Invoice Number\r\n2027-01-02;7\r\n", "similar number 7"),
        ("Reference\n007\n", "No column has the title"),
        ("invoice_number\n1.23457E+11\n", "has rounded"),
        ("invoice_number\n8\n", "to be sent: 1. Add --yes"),
        ("invoice_number\n8\n9\n", "not in the store's SANDBOX environment: 2."),
    ]:
        (tmp_path / "list.csv").write_text(text)
        assert expected_message in (await run_cli(*command, exit_code=1)).output


async def test_reconcile_names_a_rejection_that_was_booked_after_the_backup(host):
    async with host.serve():
        host.zatca.inject("reject", times=2)
        path = f"/api/v1/invoices/{(await host.post_invoice('RETRIED', ISSUED_AT))['id']}"
        await host.post_invoice("STILL-REJECTED", ISSUED_AT)
        await run_cli("backup", "backup", "--with-key")
        await run_cli("retry", "RETRIED")
        await host.wait_for_response(path, is_cleared)
    shutil.copy(host.data / "sandbox.json", "backup")
    host.replace_data("backup")
    await run_cli("restored")
    write_authority_list(host.zatca)
    command = ("reconcile", "zatca.csv", "--tenant", TENANT, "--environment", "SANDBOX", "--reason", "List")

    async with host.serve():
        output = (await run_cli(*command)).stderr
        assert "rejected in the backup: 1." in output
        assert "  RETRIED\n" in output
        await run_cli("retry", "RETRIED")
        await host.wait_for_response(path, lambda _, invoice: invoice["in_doubt"])
        assert "rejected" not in (await run_cli(*command, "--yes")).stderr
        await host.wait_for_response(path, is_cleared)
    assert list_booked_numbers(host.zatca) == ["RETRIED"]


async def test_a_server_accepts_no_invoice_after_its_database_is_deleted(host):
    async with host.serve():
        (host.data / "fiscalflow.db").unlink()
        assert (await host.send_request("/api/v1/invoices", make_standard_invoice("A")))[0] == 503
        status, health = await host.send_request("/health")
        assert status == 503
        assert "fiscalflow.db was deleted" in health["detail"]
    assert host.zatca.ledger() == []


def zero_root_page(path, name):
    with closing(sqlite3.connect(path)) as connection:
        ((page, size),) = connection.execute(
            "SELECT rootpage, page_size FROM sqlite_schema, pragma_page_size WHERE name = ?", (name,)
        )
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(bytes(size))


@pytest.mark.parametrize("name", ["by_position", "projections", "search_data", "sqlite_autoindex_commits_1"])
async def test_a_zeroed_page_of_derived_data_is_reported_and_rebuilt(host, name):
    async with host.serve():
        await host.post_invoice("A")
    zero_root_page(host.data / "fiscalflow.db", name)

    assert "fiscalflow rebuild" in (await run_cli("verify", exit_code=1)).stdout
    async with host.serve():
        health = await host.wait_for_response("/health", lambda status, _: status == 503)
        assert "damaged" in health["detail"]
        await run_procedure("Repair a damaged file", DATA=host.data)
        await host.wait_for_response("/health", lambda status, _: status == 200)
        await host.post_invoice("B")
        _, listing = await host.send_request("/api/v1/invoices")
        assert [invoice["invoice_number"] for invoice in listing["invoices"]] == ["B", "A"]
    async with host.serve():  # The repair keeps the rows that the checkpoint names.
        pass


async def test_rebuild_refuses_a_zeroed_page_of_streams(host):
    async with host.serve():
        await host.post_invoice("A")
    zero_root_page(host.data / "fiscalflow.db", "commits")
    assert "Restore a backup" in (await run_cli("rebuild", exit_code=1)).stderr


async def test_a_damaged_commit_shows_in_health_while_other_invoices_are_cleared(host):
    async with host.serve():
        path = f"/api/v1/invoices/{(await host.post_invoice('A'))['id']}"
        with closing(sqlite3.connect(host.data / "fiscalflow.db", autocommit=True)) as connection:
            add_sql_functions(connection)
            connection.execute("UPDATE commits SET events = replace_text(events, 'Office', 'Nffice')")
        assert (await host.send_request(path))[0] == 503
        assert "damaged stream: 1" in (await host.send_request("/health"))[1]["detail"]
        assert (await host.post_invoice("B"))["status"] == "CLEARED"


@sqlite_only
async def test_a_changed_external_id_stops_the_sale(harness, tmp_path):
    async def replace_text(old, new):
        with closing(sqlite3.connect(tmp_path / "test.db", autocommit=True)) as connection:
            add_sql_functions(connection)
            connection.execute("UPDATE commits SET events = replace_text(events, ?, ?)", (old, new))

    await assert_changed_id_stops_sale(harness, replace_text)


async def test_an_empty_directory_instead_of_a_real_store_is_refused_until_restored(host):
    async with host.serve():
        await host.post_invoice("IN-SANDBOX")
    shutil.rmtree(host.data)
    settings = Settings(data=host.data)
    async with run_host(settings, sandbox=False) as services:
        row = make_intake_row("d1", lease_until=datetime.now(UTC) + timedelta(minutes=1))
        await services.documents.context.store.intake.add_row(row)
    shutil.rmtree(host.data)

    with pytest.raises(CommandError, match="has no documents, but the checkpoint"):
        async with run_host(settings, sandbox=False):
            pass
    await run_cli("tenant", "create", "shop")
    await run_cli("restored")
    async with run_host(settings, sandbox=False):
        pass


async def test_restored_takes_the_time_from_the_checkpoint_if_no_authority_responds(
    host, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    async with host.serve():
        pass
    assert "seems slow" not in (await run_cli("restored")).stderr
    for path in get_default_checkpoint_directory().glob("*.json"):
        os.utime(path, (time.time() + 3600,) * 2)
    monkeypatch.setattr(AuthorityClock, "try_fetch_time", AsyncMock(return_value=None))
    assert "clock seems slow" in (await run_cli("restored")).stderr
