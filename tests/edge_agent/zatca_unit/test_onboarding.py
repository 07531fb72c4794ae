"""Tests onboarding: where an edge unit's private key is stored, and which devices may use the unit."""

import asyncio
import logging
import stat

import pytest
from msgspec.structs import replace

from domain.errors import CommandError
from domain.zatca.unit import UnitProfile
from domain.zatca.unit_protocol import UNIT_PATH
from fiscalflow.runtime.zatca_unit import onboard_edge_unit
from fiscalflow.sandbox.tenants import OTP, SELLERS
from tests.edge_agent.shop.harness import ShopHarness
from tests.edge_agent.zatca_unit.harness import SELLER, EdgeUnitHarness, list_codes, sqlite_only
from tests.fiscalflow.cli.test_enrolment import create_enrolment
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_simplified_invoice


def build_registration(credentials):
    return {
        "seller": SELLER.model_dump(mode="json"),
        "token": credentials.token,
        "secret": credentials.secret,
    }


@sqlite_only
async def test_the_private_key_is_in_one_private_file_and_nowhere_else(
    open_edge_unit, harness, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    sent_requests, request = [], type(harness.transport).send_request

    async def record_request(self, *call):
        sent_requests.append(repr(call))
        return await request(self, *call)

    monkeypatch.setattr(type(harness.transport), "send_request", record_request)
    edge_unit = await open_edge_unit()
    await edge_unit.sign_invoice()
    await edge_unit.run_sync()
    credentials = edge_unit.signing_service.unit.credentials
    key, files = credentials.private_key.splitlines()[1], [p for p in tmp_path.rglob("*") if p.is_file()]

    assert [path for path in files if key.encode() in path.read_bytes()] == [
        edge_unit.directory / "unit.json"
    ]
    assert stat.S_IMODE((edge_unit.directory / "unit.json").stat().st_mode) == 0o600
    assert any(credentials.secret in call for call in sent_requests)
    assert not any(key in text for text in (*sent_requests, caplog.text))
    assert credentials.secret not in caplog.text
    registered_unit = (await harness.services.accounts.list_units(TENANT, "SANDBOX"))[-1]
    assert (registered_unit.device, registered_unit.credentials) == (
        "till-1",
        replace(credentials, private_key=""),
    )


@sqlite_only
async def test_the_cloud_never_signs_with_an_edge_unit_nor_selects_it_by_default(edge_unit, harness):
    named, unnamed = (
        await harness.post_invoice(make_simplified_invoice(unit="till-1")),
        await harness.post_invoice(make_simplified_invoice("INV-2")),
    )
    assert (list_codes(named["errors"]), named["icv"]) == (["UNIT_AT_TILL"], None)
    assert (unnamed["status"], unnamed["unit"]) == ("CLEARED", "main")

    enrolment = create_enrolment(harness, name="till-1")
    for takeover in (enrolment.onboard_unit(SELLER, UnitProfile(), OTP), enrolment.renew_certificate(OTP)):
        with pytest.raises(CommandError, match="is an edge unit's"):
            await takeover


@sqlite_only
async def test_a_tenant_with_only_an_edge_unit_has_no_unit_in_the_cloud(harness, tmp_path):
    accounts = harness.services.accounts
    await EdgeUnitHarness(
        harness, tmp_path / "till", await accounts.keys.issue_key("kiosk", "SANDBOX", device="a")
    ).onboard()
    response = await harness.post_invoice(
        make_simplified_invoice(), key=await accounts.keys.issue_key("kiosk", "SANDBOX")
    )
    assert list_codes(response["errors"]) == ["NO_UNIT"]


async def test_no_other_device_can_upload_for_a_unit_or_take_it_over(edge_unit, harness):
    await edge_unit.sign_invoice()
    (upload,), (cloud_unit, _) = (
        await edge_unit.list_uploads(),
        await harness.services.accounts.list_units(TENANT, "SANDBOX"),
    )
    other_device_key, other_tenant_key = (
        await harness.add_device("till-2"),
        await harness.add_device("till-1", OTHER_TENANT),
    )

    results = [
        *await edge_unit.send_uploads(upload, key=other_device_key),
        *await edge_unit.send_uploads(upload, key=other_tenant_key),
    ]
    results += await edge_unit.send_uploads(upload | {"sale": upload["sale"] | {"unit": cloud_unit.id}})
    assert [result["result"] for result in results] == ["refused"] * 3
    for credentials, key, status in [
        (edge_unit.signing_service.unit.credentials, other_device_key, 409),
        (cloud_unit.credentials, other_device_key, 409),
        (replace(cloud_unit.credentials, token="not a token"), other_device_key, 422),
        (edge_unit.signing_service.unit.credentials, harness.api_key, 403),
        (edge_unit.signing_service.unit.credentials, edge_unit.key, 200),
    ]:
        assert (
            await harness.send_request("POST", UNIT_PATH, build_registration(credentials), key)
        ).status == status
    assert len(await harness.services.accounts.list_units(TENANT, "SANDBOX", bypass_cache=True)) == 2
    assert await harness.run_discovery() == 0


async def test_two_devices_that_race_for_one_certificate_get_one_unit(edge_unit, harness):
    keys = [await harness.add_device(name, OTHER_TENANT) for name in "ab"]
    body = build_registration(edge_unit.signing_service.unit.credentials)
    responses = await asyncio.gather(*(harness.send_request("POST", UNIT_PATH, body, key) for key in keys))
    assert sorted(response.status for response in responses) == [200, 409]


@sqlite_only
async def test_onboarding_resumes_without_a_new_otp_and_preserves_the_active_unit(edge_unit, harness):
    original_invoice = await edge_unit.sign_invoice()
    await edge_unit.stop()
    unit_file_bytes = (edge_unit.directory / "unit.json").read_bytes()
    harness.store.records.inject_fault("claim_record")
    with pytest.raises(CommandError, match="without --otp to resume"):
        await edge_unit.onboard()
    with pytest.raises(CommandError, match=f"attempt is for .*{SELLER.vat_number}.\n.*without --otp"):
        await edge_unit.onboard(otp=None, seller=SELLERS[OTHER_TENANT])
    assert (edge_unit.directory / "unit.json").read_bytes() == unit_file_bytes

    resumed = await edge_unit.onboard(otp=None, seller=None)
    assert resumed == await edge_unit.onboard(otp=None, seller=None)
    assert not (edge_unit.directory / "onboarding.json").exists()
    await edge_unit.start()
    assert (await edge_unit.sign_invoice(), (await edge_unit.sign_invoice("INV-2"))["icv"]) == (
        original_invoice,
        1,
    )
    await edge_unit.run_sync()
    assert (harness.count_bookings(), await edge_unit.get_alerts()) == ({"INV-1": 1, "INV-2": 1}, {})


@sqlite_only
async def test_each_onboarding_error_names_its_cause(edge_unit, harness, tmp_path):
    with pytest.raises(CommandError, match="Another agent is using"):
        await edge_unit.onboard()
    await edge_unit.stop()
    new_unit = EdgeUnitHarness(harness, tmp_path / "fresh", edge_unit.key)
    (russian_shop := ShopHarness(tmp_path / "russian")).directory.mkdir()
    await russian_shop.restart()
    await russian_shop.enqueue_sale()
    await russian_shop.close()
    for attempt, message in [
        (
            EdgeUnitHarness(harness, russian_shop.directory, edge_unit.key).onboard(),
            "holds a Russian shop's sales",
        ),
        (onboard_edge_unit(new_unit.settings, SELLER, OTP, sandbox=False), "simulated. Add --sandbox"),
        (new_unit.onboard(otp="12345"), "six digits"),
        (new_unit.onboard(otp=None), "Give --seller and --otp"),
        (
            EdgeUnitHarness(harness, tmp_path / "fresh", harness.api_key).onboard(),
            "refuses this device's key",
        ),
        (
            EdgeUnitHarness(harness, tmp_path / "fresh", await harness.add_device("main")).onboard(),
            "has a unit named",
        ),
        (
            EdgeUnitHarness(harness, edge_unit.directory, await harness.add_device("till-2")).onboard(),
            "This edge unit is 'till-1'",
        ),
    ]:
        with pytest.raises(CommandError, match=message):
            await attempt
    for content, message in [(b'{"format": 2}', "has format 2"), (b'{"form', "is damaged")]:
        (edge_unit.directory / "unit.json").write_bytes(content)
        with pytest.raises(CommandError, match=message):
            await edge_unit.start()
        await edge_unit.stop()
