"""Rotation of the master key: on a host with a running server, and on Azure's emulators."""

import asyncio
import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from fiscalflow.runtime.azure import open_azure_store
from fiscalflow.runtime.functions import FunctionWorker
from fiscalflow.runtime.wiring import utc_now
from services.accounts import AccountRepository, OfdAccount, WrongMasterKeyError, rotation
from services.accounts.encryption import MasterKeyFile, parse_master_keys
from tests.support.processes import read_sandbox_tenant, request_json, start_process
from tests.support.samples import make_standard_invoice

pytestmark = pytest.mark.slow

KEY_PATH = Path("data/master.key")


def read_tokens(directory):
    with closing(sqlite3.connect(directory / "fiscalflow.db")) as database:
        return [value for (value,) in database.execute("SELECT value FROM records") if value[:5] == b"gAAAA"]


def test_a_running_server_signs_throughout_a_rotation(cli, monkeypatch):
    monkeypatch.delenv("FISCALFLOW_SIMULATOR")
    with start_process("serve", "--sandbox", "--port", 0) as server, ThreadPoolExecutor(1) as pool:
        api_key, old_key = read_sandbox_tenant(KEY_PATH.parent)["api_key"], KEY_PATH.read_bytes()

        def post_invoices(numbers):
            url = f"{server.url}/api/v1/invoices"
            return {request_json(url, make_standard_invoice(f"A-{n}"), api_key)[1]["status"] for n in numbers}

        concurrent_statuses = pool.submit(post_invoices, range(20))
        result = json.loads(cli("key", "rotate-master", "--json").stdout)
        assert concurrent_statuses.result() | post_invoices(range(20, 40)) == {"CLEARED"}

    new_key, kept_key = parse_master_keys(KEY_PATH.read_bytes())
    assert (kept_key, KEY_PATH.stat().st_mode & 0o777) == (old_key, 0o600)
    tokens = read_tokens(KEY_PATH.parent)
    assert len([Fernet(new_key).decrypt(token) for token in tokens]) == result["records"] + 1 > 2


def test_an_interrupted_rotation_loses_nothing_and_is_resumed(cli, monkeypatch):
    cli("tenant", "create", "Acme")
    cli("account", "ofd", "Acme", input="secret\n")
    update_record = rotation.update_record

    async def update_only_marker(records, kind, *arguments):
        if kind != "store":
            raise OSError("Power failure")
        await update_record(records, kind, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(rotation, "update_record", update_only_marker)
        cli("key", "rotate-master", exits=1)
    cli("unit", "list")
    cli("key", "rotate-master", "--existing-key")

    new_key, _ = parse_master_keys(KEY_PATH.read_bytes())
    assert any(
        b"secret" in text for text in [Fernet(new_key).decrypt(t) for t in read_tokens(KEY_PATH.parent)]
    )


@pytest.mark.skipif(os.name != "posix" or os.geteuid(), reason="Only root can change a file's owner.")
def test_a_rotation_by_root_keeps_the_key_files_owner_and_its_symbolic_link(cli):
    cli("tenant", "create", "Acme")
    target_path = KEY_PATH.rename("secret.key")
    KEY_PATH.symlink_to(target_path.resolve())
    os.chown(target_path, 1234, 1234)
    cli("key", "rotate-master")

    assert (target_path.stat().st_uid, len(parse_master_keys(target_path.read_bytes()))) == (1234, 2)
    assert KEY_PATH.is_symlink()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(Fernet.generate_key(), "is not the one"), (b"", "32 random bytes"), (b"abc", "32 random bytes")],
    ids=["another key", "empty", "truncated"],
)
def test_a_wrong_key_file_is_refused_and_unchanged(cli, content, expected_message):
    cli("tenant", "create", "Acme")
    KEY_PATH.write_bytes(content)

    assert expected_message in cli("key", "rotate-master", exits=1).stderr
    assert KEY_PATH.read_bytes() == content


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_server_follows_the_key_file_and_ends_sessions_under_the_old_key(store, tmp_path):
    (path := tmp_path / "master.key").write_bytes(old_key := Fernet.generate_key())
    server = AccountRepository(store.records, MasterKeyFile.from_path(path), utc_now)
    await server.check_master_key()
    await server.put_encrypted("onboarding", "a", b"grant")
    session = server.keys.open_session(
        await server.keys.authenticate(await server.keys.issue_key("a", "SANDBOX"))
    )
    path.write_bytes(b"damaged")
    assert await server.keys.resume_session(session)

    keys = [Fernet.generate_key(), old_key]
    path.write_bytes(b"\r\n".join(keys))
    await rotation.reencrypt_records(store.records, keys)
    await server.put_encrypted("onboarding", "b", b"later")

    assert await server.keys.resume_session(session) is None
    successor = AccountRepository(store.records, keys[0], utc_now)
    assert await successor.scan_encrypted("onboarding", "") == [b"grant", b"later"]


def test_azure_changes_its_key_only_after_every_instance_has_it(
    cli, azure_settings, azure_environment, monkeypatch
):
    old_key, new_key = azure_environment["FISCALFLOW_MASTER_KEY"], Fernet.generate_key().decode()
    variables = {
        "FISCALFLOW_TOPIC_URL": "http://127.0.0.1/api/events",
        "FISCALFLOW_TOPIC_KEY": "unused",
        "FISCALFLOW_MASTER_KEY": f"{new_key},{old_key}",
    }
    monkeypatch.delenv("FISCALFLOW_SIMULATOR")
    for name, value in (azure_environment | variables).items():
        monkeypatch.setenv(name, value)

    async def read_account(key):
        async with open_azure_store(azure_settings) as store:
            accounts = AccountRepository(store.records, key.encode(), utc_now)
            await accounts.check_master_key()
            return await accounts.get_account(OfdAccount, "a", "SANDBOX")

    async def save_account_on_new_instance():
        worker = FunctionWorker()
        async with worker._exit_stack:
            await (await worker.get_services()).accounts.save_account("a", "SANDBOX", OfdAccount("secret"))

    asyncio.run(read_account(old_key))
    assert "has not loaded" in cli("key", "rotate-master", exits=1).stderr
    asyncio.run(save_account_on_new_instance())
    assert "Run this again then" in cli("key", "rotate-master", exits=1).stderr
    assert asyncio.run(read_account(old_key)) == OfdAccount("secret")

    monkeypatch.setattr(rotation, "ROLLOUT_DURATION", timedelta())
    cli("key", "rotate-master")
    assert asyncio.run(read_account(new_key)) == OfdAccount("secret")
    with pytest.raises(WrongMasterKeyError):
        asyncio.run(read_account(old_key))
