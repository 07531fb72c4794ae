"""Tests onboarding and renewal against the simulator, and their effect on invoices."""

import json
from datetime import timedelta

import pytest
from msgspec.structs import replace

from adapters.transport import HttpResponse, TransportError
from adapters.zatca.certifier import ZatcaCertifier
from domain.errors import CommandError
from domain.zatca.signing import FIRST_PIH
from domain.zatca.unit import UnitProfile
from fiscalflow.runtime.wiring import create_zatca_client
from fiscalflow.sandbox.tenants import OTP, SELLERS
from services.onboarding import Enrolment, list_unfinished_attempts
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice

SELLER = SELLERS[TENANT]
on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


class FailingTransport:
    """Records and forwards requests to ZATCA, and fails request number `fail_at_call`."""

    def __init__(self, transport, fail_at_call=None, is_delivered=False):
        self.transport, self.fail_at_call, self.is_delivered = transport, fail_at_call, is_delivered
        self.calls = []

    async def send_request(self, method, url, headers, *arguments):
        self.calls.append((method, url.partition("/zatca")[2], headers.get("OTP")))
        if len(self.calls) != self.fail_at_call:
            return await self.transport.send_request(method, url, headers, *arguments)
        if self.is_delivered:
            await self.transport.send_request(method, url, headers, *arguments)
        raise TransportError("the connection broke", may_have_arrived=True)


def create_enrolment(harness, transport=None, name="main", environment="SANDBOX"):
    """Return an enrolment with an empty cache, as in a new command process."""
    client = create_zatca_client(harness.settings, transport or harness.transport)
    certifier = ZatcaCertifier(client, harness.clock)
    return Enrolment(harness.create_worker().accounts, certifier, harness.clock, TENANT, environment, name)


async def fetch_units(harness):
    return await harness.services.accounts.list_units(TENANT, "SANDBOX", bypass_cache=True)


def get_codes(messages):
    return [message["code"] for message in messages]


@on_sqlite
@pytest.mark.parametrize("is_delivered", [False, True])
async def test_it_resumes_after_each_call_without_an_otp_and_the_old_unit_works_meanwhile(
    harness, is_delivered
):
    for call_number in range(2, 9):
        before = await fetch_units(harness)
        with pytest.raises(CommandError, match="needs no new OTP"):
            await create_enrolment(
                harness, FailingTransport(harness.transport, call_number, is_delivered)
            ).onboard_unit(SELLER, UnitProfile(), OTP)
        assert await fetch_units(harness) == before
        assert (await harness.post_invoice(make_standard_invoice(f"OLD-{call_number}")))[
            "status"
        ] == "CLEARED"

        transport = FailingTransport(harness.transport)
        unit = await create_enrolment(harness, transport).onboard_unit(SELLER, UnitProfile(), None)
        assert not any(otp for _, _, otp in transport.calls)
        assert (await fetch_units(harness))[-1] == unit
        assert (await harness.post_invoice(make_simplified_invoice(f"NEW-{call_number}")))["icv"] == 1
    assert await list_unfinished_attempts(harness.services.accounts, TENANT, "SANDBOX") == []


async def test_it_resumes_when_the_unit_could_not_be_stored(harness):
    harness.store.records.inject_fault("compare_and_swap")
    with pytest.raises(CommandError, match="needs no new OTP"):
        await create_enrolment(harness, name="فرع الرياض").onboard_unit(SELLER, UnitProfile(), OTP)
    transport = FailingTransport(harness.transport)
    await create_enrolment(harness, transport, "فرع الرياض").onboard_unit(SELLER, UnitProfile(), None)

    assert transport.calls == []
    assert (await harness.post_invoice(make_standard_invoice(unit="فرع الرياض")))["status"] == "CLEARED"
    assert (await harness.post_invoice(make_standard_invoice("INV-2", unit="main")))["icv"] == 1
    assert get_codes((await harness.post_invoice(make_standard_invoice("INV-3")))["errors"]) == [
        "UNKNOWN_UNIT"
    ]


@on_sqlite
async def test_an_attempt_is_not_resumed_for_another_seller_or_on_a_restart(harness):
    with pytest.raises(CommandError):
        await create_enrolment(harness, FailingTransport(harness.transport, 2), "b").onboard_unit(
            SELLER, UnitProfile(), OTP
        )
    with pytest.raises(CommandError, match="Give --otp"):
        await create_enrolment(harness, name="b").onboard_unit(SELLERS[OTHER_TENANT], UnitProfile(), None)
    with pytest.raises(CommandError, match="Invalid-OTP"):
        await create_enrolment(harness, name="b").onboard_unit(SELLER, UnitProfile(), "999999", restart=True)

    assert (
        await create_enrolment(harness, name="b").onboard_unit(SELLER, UnitProfile(), None)
    ).expires_at > harness.clock()


@on_sqlite
async def test_an_active_unit_is_replaced_only_on_request(harness):
    other = SELLERS[OTHER_TENANT]
    with pytest.raises(CommandError, match="--replace"):
        await create_enrolment(harness).onboard_unit(other, UnitProfile(), OTP)
    with pytest.raises(CommandError, match="has a certificate"):
        await create_enrolment(harness).add_phase1_unit(SELLER)
    assert len(await fetch_units(harness)) == 1

    harness.clock.advance(seconds=-30)
    await create_enrolment(harness).onboard_unit(other, UnitProfile(), OTP, allow_seller_change=True)
    assert (await fetch_units(harness))[-1].seller == other


@on_sqlite
@pytest.mark.parametrize(
    ("subtype", "allowed", "other"),
    [
        ("standard", make_standard_invoice, make_simplified_invoice),
        ("simplified", make_simplified_invoice, make_standard_invoice),
    ],
)
async def test_a_unit_for_one_subtype_passes_three_checks_and_uses_no_icv_for_the_other(
    harness, subtype, allowed, other
):
    transport = FailingTransport(harness.transport)
    await create_enrolment(harness, transport).onboard_unit(SELLER, UnitProfile((subtype,)), OTP)
    await fetch_units(harness)

    assert [path for _, path, _ in transport.calls].count("/compliance/invoices") == 3
    assert get_codes((await harness.post_invoice(other("A")))["errors"]) == ["UNIT_WRONG_SUBTYPE"]
    cleared = await harness.post_invoice(allowed("B"))
    assert (cleared["status"], cleared["icv"]) == ("CLEARED", 1)


@on_sqlite
async def test_a_phase_1_seller_can_be_onboarded_later(harness):
    await create_enrolment(harness, name="shop").add_phase1_unit(SELLER)
    assert (await harness.post_invoice(make_simplified_invoice("A", unit="shop", mode="PHASE_1")))[
        "status"
    ] == "CLEARED"
    rejected = await harness.post_invoice(make_simplified_invoice("B", unit="shop"))
    assert get_codes(rejected["errors"]) == ["UNIT_NOT_ONBOARDED"]

    await create_enrolment(harness, name="shop").onboard_unit(SELLER, UnitProfile(), OTP)
    assert (await harness.retry_invoice(rejected["id"]))["status"] == "CLEARED"


@on_sqlite
@pytest.mark.parametrize("checks", [None, {"wrapped": False}, {"wrapped": True}])
async def test_a_renewal_starts_a_chain_and_invoices_signed_earlier_are_booked_once(harness, checks):
    harness.zatca.inject("lose_answer")
    harness.zatca.inject("drop")
    earlier = [
        await harness.post_invoice(make_standard_invoice("LOST")),
        await harness.post_invoice(make_simplified_invoice("DROPPED")),
    ]
    if checks:
        harness.zatca.inject("renewal_checks", **checks)
        with pytest.raises(CommandError, match="needs no new OTP"):
            await create_enrolment(harness, FailingTransport(harness.transport, 3)).renew_certificate(OTP)
    transport = FailingTransport(harness.transport)
    renewed = await create_enrolment(harness, transport).renew_certificate(None if checks else OTP)
    await harness.run_due_work(minutes=1)
    await harness.post_invoice(make_standard_invoice("AFTER"))

    assert len(transport.calls) == (7 if checks else 1)
    assert renewed.profile.serial == (await fetch_units(harness))[0].id
    assert [(await harness.get_invoice(invoice["id"]))["status"] for invoice in earlier] == ["CLEARED"] * 2
    assert harness.count_bookings() == {"LOST": 1, "DROPPED": 1, "AFTER": 1}
    first, _, last = harness.zatca.ledger()
    assert (last["icv"], last["pih"], last["certificate"] != first["certificate"]) == (1, FIRST_PIH, True)


@on_sqlite
async def test_after_old_credentials_expire_only_undelivered_invoices_are_signed_again(harness):
    harness.zatca.inject("lose_answer")
    harness.zatca.inject("drop")
    harness.zatca.inject("throttle")
    lost, unknown, unsent = [
        await harness.post_invoice(make_standard_invoice(number)) for number in ("LOST", "UNKNOWN", "UNSENT")
    ]
    await create_enrolment(harness).renew_certificate(OTP)
    old = (await fetch_units(harness))[0]
    await harness.services.accounts.save_unit(
        replace(old, credentials=replace(old.credentials, secret="ended"))
    )

    assert (await harness.retry_invoice(unsent["id"]))["status"] == "REJECTED"
    assert (await harness.retry_invoice(unsent["id"]))["status"] == "CLEARED"
    assert (await harness.retry_invoice(lost["id"]))["status"] == "CLEARED"
    assert (await harness.retry_invoice(unknown["id"]))["status"] == "FAILED"
    await harness.run_due_work(hours=24)
    assert (await harness.get_invoice(unknown["id"]))["in_doubt"]
    assert harness.count_bookings() == {"LOST": 1, "UNSENT": 1}


@on_sqlite
async def test_an_expiring_certificate_warns_and_an_expired_one_uses_no_icv(harness, caplog):
    remaining = (await fetch_units(harness))[0].expires_at - harness.clock()
    harness.clock.advance(seconds=(remaining - timedelta(days=61)).total_seconds())
    assert (await harness.post_invoice(make_standard_invoice("EARLY")))["warnings"] == []

    harness.clock.advance(days=2)
    for number in "AB":
        warned = await harness.post_invoice(make_standard_invoice(number))
        assert (warned["status"], get_codes(warned["warnings"])) == ("CLEARED", ["CERTIFICATE_EXPIRING"])
    assert caplog.text.count("Renew it") == 1

    harness.clock.advance(days=60)
    late = await harness.post_invoice(make_standard_invoice("LATE"))
    assert (get_codes(late["errors"]), late["icv"], len(await harness.get_chain_entries())) == (
        ["CERTIFICATE_EXPIRED"],
        None,
        3,
    )
    with pytest.raises(CommandError, match="unit onboard"):
        await create_enrolment(harness).renew_certificate(OTP)
    await create_enrolment(harness).onboard_unit(SELLER, UnitProfile(), OTP)
    assert (await harness.retry_invoice(late["id"]))["status"] == "CLEARED"


@on_sqlite
async def test_an_unexpected_response_reports_its_cause_and_stores_no_unit(harness):
    foreign_credentials = {
        "binarySecurityToken": (await fetch_units(harness))[0].credentials.token,
        "secret": "s",
        "requestID": 1,
    }
    for status, body, cause in [
        (200, foreign_credentials, "another key"),
        (200, foreign_credentials | {"binarySecurityToken": "////"}, "no readable certificate"),
        (400, {"errors": ["bad \x1b[2J"]}, r"HTTP 400: bad  \[2J"),
        (401, {"errors": ["Basic c2VjcmV0"]}, r"HTTP 401\.$"),
        (503, "<html>", "HTTP 503"),
    ]:

        class StubTransport:
            async def send_request(self, *_, response=HttpResponse(status, {}, json.dumps(body).encode())):  # noqa: B008
                return response

        with pytest.raises(CommandError, match=cause):
            await create_enrolment(harness, StubTransport(), environment="SIMULATION").onboard_unit(
                SELLER, UnitProfile(), OTP
            )
    assert await harness.services.accounts.list_units(TENANT, "SIMULATION") == []
