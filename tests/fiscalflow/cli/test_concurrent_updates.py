"""Concurrent commands and requests do not overwrite each other's records."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

import pytest
from cryptography.fernet import Fernet
from msgspec.structs import replace

from adapters.zatca.onboarding import onboard_unit
from domain.errors import CommandError, ConcurrencyError
from domain.zatca.unit import Unit, UnitProfile
from domain.zatca.unit_protocol import UnitRegistration
from fiscalflow.cli import tenants, webhooks
from fiscalflow.cli.common import tenant_lookup
from fiscalflow.runtime import data_directory
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import create_zatca_client, utc_now
from fiscalflow.sandbox.tenants import OTP, SELLERS
from services import arrivals, edge_units
from services.accounts import AccountRepository, ApiKey, WebhookConfig, WrongMasterKeyError, list_tenants
from services.maintenance.restore import retire_units
from tests.fiscalflow.cli.test_enrolment import SELLER, create_enrolment, on_sqlite
from tests.support.harness import OTHER_TENANT, TENANT

DEVICE_KEY = ApiKey("hash", TENANT, "SANDBOX", "till-1")


@pytest.fixture
def patch_command_services(harness, monkeypatch):
    """Give each command its own services and cache, as a separate process would have."""

    @asynccontextmanager
    async def open_worker_services(*_, **__):
        yield harness.create_worker()

    for module in (tenants, tenant_lookup):
        monkeypatch.setattr(module, "open_services", open_worker_services)


async def get_endpoints(harness):
    return (await harness.create_worker().accounts.get_account(WebhookConfig, TENANT, "SANDBOX")).endpoints


async def get_units(harness, name):
    return [
        unit
        for unit in await harness.create_worker().accounts.list_units(TENANT, "SANDBOX")
        if unit.name == name
    ]


def add_endpoint(name):
    return webhooks.add_endpoint(TENANT, f"https://example.com/{name}", as_json=True)


async def create_unit_registration(harness):
    unit = Unit(uuid4().hex, TENANT, "SANDBOX", "till-1", SELLER, harness.clock())
    credentials = await onboard_unit(
        create_zatca_client(harness.settings, harness.transport), unit, OTP, harness.clock()
    )
    return UnitRegistration(SELLER.model_dump(mode="json"), credentials.token, credentials.secret)


def register_edge_unit(harness, unit_registration):
    return edge_units.register_unit(
        harness.create_worker().accounts,
        harness.store.records,
        DEVICE_KEY,
        unit_registration,
        harness.clock(),
    )


class InterleavingTransport:
    """Completes `other_command` before the first request to ZATCA."""

    def __init__(self, transport, other_command):
        self._transport, self._pending = transport, [other_command]

    async def send_request(self, *arguments):
        if self._pending:
            await self._pending.pop()
        return await self._transport.send_request(*arguments)


async def test_concurrent_webhook_commands_all_take_effect(harness, patch_command_services):
    await add_endpoint("old")
    (old,) = await get_endpoints(harness)
    await asyncio.gather(*map(add_endpoint, "abc"), webhooks.remove_endpoint(TENANT, old.id))

    assert sorted(endpoint.url.rpartition("/")[2] for endpoint in await get_endpoints(harness)) == list("abc")
    config = await harness.create_worker().accounts.get_account(WebhookConfig, TENANT, "SANDBOX")
    assert config.removed_ids == (old.id,)


@on_sqlite
async def test_a_write_that_conflicts_with_its_own_retry_takes_effect_once(harness, patch_command_services):
    for operation in (
        add_endpoint("a"),
        create_enrolment(harness, name="b").onboard_unit(SELLER, UnitProfile(), OTP),
    ):
        harness.store.records.inject_fault("compare_and_swap", after_effect=True, error=ConcurrencyError)
        await operation

    assert harness.store.records.pending_fault_count == 0
    assert (len(await get_endpoints(harness)), len(await get_units(harness, "b"))) == (1, 1)


@on_sqlite
async def test_the_endpoint_limit_holds_for_concurrent_commands(harness, patch_command_services):
    command_count = webhooks.MAX_ENDPOINTS + 2
    results = await asyncio.gather(*map(add_endpoint, range(command_count)), return_exceptions=True)

    assert [type(result) for result in results if result] == [CommandError] * 2
    assert len(await get_endpoints(harness)) == webhooks.MAX_ENDPOINTS


@on_sqlite
async def test_a_concurrent_create_does_not_rename_a_tenant(harness, patch_command_services):
    await harness.services.accounts.check_master_key()
    creations = (tenants.create_tenant(name, as_json=True) for name in ("Acme", "ACME"))
    results = await asyncio.gather(*creations, return_exceptions=True)

    assert [type(result) for result in results] == [type(None), CommandError]
    assert {tenant.name for tenant in await list_tenants(harness.store.records)} == {"Acme", TENANT}


async def test_concurrent_uploads_record_every_sequence_number(store):
    installation = uuid4()
    await asyncio.gather(
        *(arrivals.record_arrivals(store.records, DEVICE_KEY, installation, [n]) for n in (1, 2, 3))
    )

    assert await store.records.scan_records("arrivals") == [b"[[1,3]]"]


async def test_only_one_of_two_master_keys_passes_the_first_check(store):
    checks = (
        AccountRepository(store.records, Fernet.generate_key(), utc_now).check_master_key() for _ in range(2)
    )
    results = await asyncio.gather(*checks, return_exceptions=True)

    assert {type(result) for result in results} == {type(None), WrongMasterKeyError}


def test_concurrent_first_commands_share_one_master_key_file(tmp_path, monkeypatch):
    barrier, generate_key = threading.Barrier(2, timeout=0.2), Fernet.generate_key

    def generate_key_after_barrier():
        with suppress(threading.BrokenBarrierError):
            barrier.wait()
        return generate_key()

    monkeypatch.setattr(Fernet, "generate_key", generate_key_after_barrier)
    settings = Settings(data=tmp_path)
    with ThreadPoolExecutor(2) as pool:
        keys = set(pool.map(lambda _: data_directory.load_master_key(settings, create=True), range(2)))

    assert (keys, barrier.broken) == ({(tmp_path / "master.key").read_bytes()}, True)


@on_sqlite
async def test_retirement_does_not_use_cached_units(harness):
    accounts = harness.create_worker().accounts
    (cached,) = await accounts.list_units(TENANT, "SANDBOX")
    renewed = await create_enrolment(harness).renew_certificate(OTP)
    changed = replace(cached, credentials=replace(cached.credentials, secret="changed"))
    await harness.create_worker().accounts.save_unit(changed)
    await retire_units(accounts, TENANT)

    assert await get_units(harness, "main") == [replace(unit, retired=True) for unit in (changed, renewed)]


@on_sqlite
async def test_revocation_changes_only_the_revoked_field_of_the_stored_key(harness):
    accounts = harness.services.accounts
    (key,) = await accounts.keys.list_keys()
    await accounts.keys.revoke_key(replace(key, device="stale"))

    assert await accounts.keys.list_keys() == [replace(key, revoked=True)]


@on_sqlite
async def test_onboarding_does_not_replace_a_seller_that_was_onboarded_meanwhile(harness):
    other_command = create_enrolment(harness, name="b").onboard_unit(
        SELLERS[OTHER_TENANT], UnitProfile(), OTP
    )
    transport = InterleavingTransport(harness.transport, other_command)
    with pytest.raises(CommandError, match="--replace"):
        await create_enrolment(harness, transport, "b").onboard_unit(SELLER, UnitProfile(), OTP)

    assert [unit.seller for unit in await get_units(harness, "b")] == [SELLERS[OTHER_TENANT]]


@on_sqlite
async def test_a_renewal_does_not_restore_a_seller_that_was_replaced_meanwhile(harness):
    other_command = create_enrolment(harness).onboard_unit(
        SELLERS[OTHER_TENANT], UnitProfile(), OTP, allow_seller_change=True
    )
    with pytest.raises(CommandError, match="during this renewal"):
        await create_enrolment(
            harness, InterleavingTransport(harness.transport, other_command)
        ).renew_certificate(OTP)

    assert (await get_units(harness, "main"))[-1].seller == SELLERS[OTHER_TENANT]


async def test_an_edge_unit_and_a_cloud_unit_cannot_share_a_name(harness):
    unit_registration = await create_unit_registration(harness)
    registration, addition = (
        register_edge_unit(harness, unit_registration),
        create_enrolment(harness, name="till-1").add_phase1_unit(SELLER),
    )
    results = await asyncio.gather(registration, addition, return_exceptions=True)

    assert await get_units(harness, "till-1") == [result for result in results if isinstance(result, Unit)]
    assert sum(isinstance(result, (CommandError, edge_units.UnitOwnershipError)) for result in results) == 1


async def test_concurrent_edge_unit_registrations_mark_the_earlier_chain_as_replaced(harness):
    first, second = await create_unit_registration(harness), await create_unit_registration(harness)
    await asyncio.gather(
        *(register_edge_unit(harness, unit_registration) for unit_registration in (first, second, first))
    )
    earlier, _ = await get_units(harness, "till-1")

    assert await edge_units.list_replaced_chains(harness.store.records) == [earlier.id]
