"""Tests the tenant, key, account and unit commands."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from fiscalflow.cli import keys
from fiscalflow.cli.common.store_factory import open_services
from services.accounts import AccountRepository, AtolAccount, OfdAccount, Tenant
from tests.support.paths import PROJECT_ROOT

SELLER_FILE = PROJECT_ROOT / "examples/seller.json"
ATOL_FLAGS = [
    "--login",
    "shop",
    "--group",
    "g1",
    "--email",
    "a@example.com",
    "--payment-address",
    "example.com",
]


def run_with_services(operation):
    async def run_operation():
        async with open_services(None, create=True) as services:
            return await operation(services)

    return asyncio.run(run_operation())


def get_stored_account(account_class, tenant):
    return run_with_services(lambda services: services.accounts.get_account(account_class, tenant, "SANDBOX"))


@pytest.mark.parametrize("store", ["sqlite", "azure"])
def test_a_tenant_is_set_up_on_either_store(cli, store, request, monkeypatch):
    if store == "azure":
        variables = request.getfixturevalue("azure_environment")
        # No command here publishes, so the topic can be any URL that the test owns.
        topic = {"FISCALFLOW_TOPIC_URL": request.getfixturevalue("simulator"), "FISCALFLOW_TOPIC_KEY": "k"}
        for name, value in (variables | topic).items():
            monkeypatch.setenv(name, value)

    def run_json_command(*arguments, **options):
        return json.loads(cli(*arguments, "--json", **options).stdout)

    tenant = run_json_command("tenant", "create", "شركة المثال")
    assert re.fullmatch("[a-z0-9-]+", tenant["id"])
    assert run_json_command("tenant", "list") == [tenant]
    assert Path("data").exists() == (store == "sqlite")

    key = run_json_command(
        "key", "issue", "شركة  المثال ", "--environment", "simulation", "--device", "shop-1"
    )
    secret = key.pop("key")
    assert run_json_command("key", "list", tenant["id"]) == [key]
    assert run_with_services(lambda services: services.accounts.keys.authenticate(secret)).device == "shop-1"
    assert secret not in cli("key", "revoke", secret, exits=1).output
    cli("key", "revoke", key["id"])
    assert run_with_services(lambda services: services.accounts.keys.authenticate(secret)) is None

    run_json_command("unit", "onboard", tenant["id"], "--seller", SELLER_FILE, "--otp", "123345")
    run_json_command("unit", "renew", tenant["id"], "--otp", "123345")
    run_json_command("unit", "add", tenant["id"], "--seller", SELLER_FILE, "--name", "kiosk")
    assert [
        (unit["name"], unit["status"], bool(unit["expires_at"])) for unit in run_json_command("unit", "list")
    ] == [
        ("main", "replaced", True),
        ("main", "active", True),
        ("kiosk", "phase 1", False),
    ]

    run_json_command(
        "account",
        "atol",
        tenant["id"],
        *ATOL_FLAGS,
        "--inn",
        "1234 567894",
        "--registers",
        2,
        input="пароль\r\n",
    )
    monkeypatch.setenv("FISCALFLOW_OFD_API_KEY", "ofd-key")
    run_json_command("account", "ofd", tenant["id"])
    atol = get_stored_account(AtolAccount, tenant["id"])
    assert (atol.password, atol.inn, atol.reports_per_second) == ("пароль", "1234567894", 2)
    assert get_stored_account(OfdAccount, tenant["id"]).api_key == "ofd-key"


def test_each_invalid_input_reports_its_cause(cli):
    assert "no fiscalflow data" in cli("tenant", "list", exits=1).stderr
    cli("tenant", "create", "Acme")
    Path("short.json").write_text(SELLER_FILE.read_text().replace("399999999900003", "3999"))
    Path("group.json").write_text(SELLER_FILE.read_text().replace("399999999900003", "399999999910003"))
    Path("ansi.json").write_text(SELLER_FILE.read_text(), encoding="cp1256")
    onboard = ["unit", "onboard", "Acme", "--seller"]

    for arguments, cause in [
        (["tenant", "create", " ACME\u200f"], "exists already"),
        (["tenant", "create", " "], "1 to 200 characters"),
        (["tenant", "create", "a\x1b[2J"], "no control character"),
        (["key", "issue", "Acne"], "No tenant has the ID or name 'Acne'"),
        (["key", "issue", "Acme", "--device", "a", "--read-only"], "cannot be read-only"),
        (["account", "atol", "Acme", *ATOL_FLAGS, "--inn", "1234567890"], "--inn: An INN has"),
        (
            ["account", "atol", "Acme", *ATOL_FLAGS, "--inn", "1234567894", "--tax-system", "x"],
            "--tax-system",
        ),
        (["account", "ofd", "Acme"], "FISCALFLOW_OFD_API_KEY"),
        ([*onboard, "short.json"], "vat_number: A VAT number has 15 digits"),
        ([*onboard, "ansi.json"], "Save it as UTF-8"),
        ([*onboard, "none.json"], "none.json"),
        ([*onboard, "group.json", "--otp", "123345"], "10-digit TIN"),
        ([*onboard, SELLER_FILE], "Give --otp"),
        ([*onboard, SELLER_FILE, "--otp", "12\n345"], "six digits"),
        ([*onboard, SELLER_FILE, "--otp", "000000"], "Invalid-OTP"),
        (
            [*onboard, SELLER_FILE, "--otp", "123345", "--environment", "PRODUCTION"],
            "A simulator is configured",
        ),
        (["unit", "renew", "Acme", "--otp", "123345"], "No unit named 'main'"),
    ]:
        assert cause in cli(*arguments, exits=1).stderr
    assert json.loads(cli("unit", "list", "--json").stdout) == []
    cli(*onboard, "group.json", "--otp", "123345", "--member-tin", "3999999991")


def test_names_are_not_interpreted_as_markup_or_escapes(cli):
    cli("tenant", "create", "[/bold] :smile: [link=x]A")
    run_with_services(lambda services: services.accounts.add_tenant(Tenant("b", "B\x1b[2J\x9b")))

    table = cli("tenant", "list").stdout
    assert "[/bold] :smile: [link=x]A" in table
    assert r"B\x1b[2J\x9b" in table


def test_a_busy_server_rejects_a_key_as_soon_as_revoke_returns(cli):
    cli("tenant", "create", "Acme")
    key = json.loads(cli("key", "issue", "Acme", "--json").stdout)

    async def revoke_while_authenticating(services):
        context = services.documents.context
        server = AccountRepository(
            context.store.records, Fernet.generate_key(), context.clock, is_single_host=True
        )
        revoke_task = asyncio.create_task(keys.revoke_key(key["id"]))
        while not revoke_task.done():
            await server.keys.authenticate(key["key"])
            await asyncio.sleep(0)
        await revoke_task
        return await server.keys.authenticate(key["key"])

    assert run_with_services(revoke_while_authenticating) is None


def test_a_restore_retires_active_and_replaced_units(cli):
    tenant = cli("tenant", "create", "Acme").stdout.strip()
    cli("unit", "onboard", tenant, "--seller", SELLER_FILE, "--otp", "123345")
    cli("unit", "renew", tenant, "--otp", "123345")

    assert cli("restored").stderr.count("fiscalflow unit onboard") == 1
    units = run_with_services(lambda services: services.accounts.list_units(tenant, "SANDBOX"))
    assert [unit.retired for unit in units] == [True, True]
    rows = json.loads(cli("unit", "list", "--json").stdout)
    assert [unit["status"] for unit in rows] == ["replaced", "retired"]


def test_a_sandbox_store_rejects_new_tenants_and_production_keys(cli):
    cli("tenant", "create", "Acme")
    run_with_services(
        lambda services: services.documents.context.store.records.put_record("store", "sandbox", b"")
    )

    assert "holds a sandbox" in cli("tenant", "create", "Real", exits=1).stderr
    assert "holds a sandbox" in cli("key", "issue", "Acme", "--environment", "PRODUCTION", exits=1).stderr
    cli("key", "issue", "Acme")


def test_nothing_is_written_under_the_wrong_master_key(cli):
    cli("tenant", "create", "Acme")
    Path("data/master.key").write_bytes(Fernet.generate_key())

    assert "master key" in cli("account", "ofd", "Acme", input="key", exits=1).stderr
    assert "master key" in cli("serve", "--port", 0, exits=1).stderr
