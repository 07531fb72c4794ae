"""The console and `fiscalflow status` report refused accounts, delays and the tenant's own time."""

import asyncio
from datetime import timedelta, timezone

import pytest

from fiscalflow.cli import status
from services.accounts import OfdAccount
from services.queries.health import get_health
from services.queries.search import DocumentFilter
from simulators import ofd
from tests.support.harness import TENANT
from tests.support.samples import make_sale, make_standard_invoice
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload
from tests.web.console import scenarios
from tests.web.console.browser import ConsoleClient

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


async def get_status_text(harness):
    health = await get_health(harness.store, harness.services.accounts, TENANT, "SANDBOX", harness.clock())
    return "\n".join(status._format_status(status._build_status(DocumentFilter(TENANT, "SANDBOX"), health)))


async def test_a_refused_account_is_the_first_item_until_it_works_again(harness, console):
    await scenarios.create_rejected_invoice(harness, make_standard_invoice("REJECTED"))
    harness.zatca.inject("status", status=401, times=2)
    await harness.post_invoice(make_standard_invoice())

    for _ in range(2):
        assert (await console.get("/console")).text.startswith("2 items need attention 1 account refused")
        first_item = (await console.get("/console/attention")).tree.find_class("concerns")[0][0]
        assert "ZATCA refused the unit's credentials" in first_item.text_content()
        assert "Account refused: 1 invoice(s) wait" in await get_status_text(harness)
        await harness.run_due_work(hours=5)

    assert (await console.get("/console")).text.startswith("1 item needs attention 1 rejected")


@sqlite_only
async def test_a_wrong_atol_password_needs_attention(harness, console):
    await harness.add_atol_account()
    harness.authorities.atol.inject("status", status=401, on="token", times=None)
    await harness.send_request("POST", "/api/v1/receipts", make_sale(), headers={"Idempotency-Key": "1"})

    assert "Cloud register Account refused" in (await console.get("/console")).text
    assert "Needs attention: 1." in await get_status_text(harness)


async def test_a_wrong_ofd_key_is_the_first_item_in_every_process_until_it_is_fixed(harness, console):
    await scenarios.create_rejected_invoice(harness, make_standard_invoice())
    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount("wrong-key"))
    await ShopClient(harness, await harness.add_device()).send_uploads(make_upload(1, make_fiscal_doc()))
    await harness.run_due_work()
    harness.services = harness.create_worker()

    assert (await console.get("/console")).text.startswith("2 items need attention 1 account refused")
    first_item = (await console.get("/console/attention")).tree.find_class("concerns")[0][0]
    assert "the OFD refused the account's credentials" in first_item.text_content()
    assert "Account refused: receipts wait for the OFD" in await get_status_text(harness)

    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount(ofd.API_KEY))
    await harness.run_due_work(minutes=10)
    assert (await console.get("/console")).text.startswith("1 item needs attention 1 rejected")


@sqlite_only
async def test_a_silent_shop_is_a_warning_in_status_and_on_the_attention_page(harness, console):
    await scenarios.send_heartbeat(harness, await harness.add_device(), backlog=12)
    assert (await get_status_text(harness)).endswith("No action is needed.")
    harness.clock.advance(hours=10)

    assert (await get_status_text(harness)).endswith("Operating with warnings.")
    assert "The overview has warnings" in (await console.get("/console/attention")).text


@sqlite_only
async def test_an_authority_that_does_not_respond_is_a_warning_before_the_call_times_out(harness, console):
    assert (await console.get("/console")).text.startswith("No issues")
    harness.zatca.inject("delay", seconds=1)
    request = asyncio.create_task(harness.post_invoice(make_standard_invoice()))
    async with asyncio.timeout(30):
        while not any("clearance" in str(call) for call in harness.zatca.calls()):
            await asyncio.sleep(0.005)
    harness.clock.advance(seconds=35)

    assert (await console.get("/console")).text.startswith("Operating with warnings ZATCA is delayed")
    assert "Delayed: invoice INV-1" in await get_status_text(harness)
    await request
    assert (await console.get("/console")).text.startswith("No issues")


@sqlite_only
async def test_the_chart_uses_the_days_of_the_tenants_time_zone(harness, console):
    zone = timezone(timedelta(hours=10))
    # 15:00 UTC, which is already the next day in Vladivostok.
    harness.clock.advance(hours=(15 - harness.clock().hour) % 24)
    sold_at = harness.clock().astimezone(zone)
    await scenarios.upload_receipt(harness, await harness.add_device(), sold_at=sold_at.isoformat())
    await console.sign_in()

    overview = await console.get("/console?by=day")
    assert "Sales by day of arrival, UTC+10" in overview.text
    assert overview.tree.xpath("//svg//title")[-1].text.startswith(f"{sold_at:%b %d}: 1 received")
    assert f"{sold_at:%Y-%m-%d %H:%M}" in (await console.get("/console/documents")).text


async def test_signing_out_ends_the_session_for_a_copy_of_its_cookie(harness, console):
    other_session, copy = ConsoleClient(harness), ConsoleClient(harness)
    await other_session.sign_in()
    copy.cookie = console.cookie
    assert (await copy.get("/console")).status == 200

    await console.post("/console/sign-out")
    harness.services = harness.create_worker()
    assert (await copy.get("/console")).status == 303
    assert (await other_session.get("/console")).status == 200
