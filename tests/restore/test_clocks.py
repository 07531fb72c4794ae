"""Tests of clocks that are wrong by hours or days."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone
from email.utils import format_datetime
from unittest.mock import AsyncMock

import pytest

from adapters.transport import HttpResponse, TransportError
from domain.edge_protocol import UPLOAD_PATH
from domain.zatca.fields import RIYADH
from services.maintenance.restore_time import measure_interval
from services.queries.report import build_report
from services.receipts import correct_sale_time
from tests.restore.support import list_booked_numbers, list_error_codes, run_restored
from tests.services.scenario import ALL_DOCUMENTS, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_standard_invoice
from tests.web.api.test_edge_intake import INSTALLATION_ID, make_upload

MONTH_SECONDS = 30 * 24 * 3600


def shift_local_clock(harness, seconds):
    """Move the workers' clock, and leave the authorities' where it is."""
    harness.clock.advance(seconds=seconds)
    harness.authority_offset -= timedelta(seconds=seconds)


@pytest.fixture(autouse=True)
def _separate_clocks(harness, monkeypatch):
    harness.authority_offset = timedelta()
    clock_type, read_time = type(harness.authorities.clock), type(harness.authorities.clock).__call__
    monkeypatch.setattr(clock_type, "__call__", lambda clock: read_time(clock) + harness.authority_offset)


async def test_a_resend_after_a_boot_with_the_old_time_is_in_doubt(harness):
    harness.zatca.inject("lose_answer", status=504)
    invoice = await harness.post_invoice(make_standard_invoice())
    harness.authority_offset += timedelta(hours=25)
    harness.services = harness.create_worker()
    await harness.run_due_work(minutes=1)

    assert list_error_codes(await harness.get_invoice(invoice["id"])) == ["IN_DOUBT"]
    assert list_booked_numbers(harness.zatca) == ["INV-1"]


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_retry_that_a_fast_clock_scheduled_is_due_once_it_is_corrected(harness, is_restarted):
    shift_local_clock(harness, MONTH_SECONDS)
    await harness.run_discovery()
    harness.zatca.inject("lose_answer", status=504)
    invoice = await harness.post_invoice(make_standard_invoice())
    assert invoice["status"] == "FAILED"

    shift_local_clock(harness, -MONTH_SECONDS)
    if is_restarted:
        harness.services = harness.create_worker()
    await harness.run_due_work()
    await harness.assert_finished_once(invoice["id"])


@sqlite_only
async def test_a_fast_clock_does_not_extend_the_resend_window(harness):
    shift_local_clock(harness, MONTH_SECONDS)
    harness.zatca.inject("lose_answer", status=504)
    invoice = await harness.post_invoice(make_standard_invoice())
    shift_local_clock(harness, -MONTH_SECONDS)
    await harness.run_due_work(hours=25)

    assert list_error_codes(await harness.get_invoice(invoice["id"])) == ["IN_DOUBT"]
    assert list_booked_numbers(harness.zatca) == ["INV-1"]


@sqlite_only
async def test_a_fast_clock_does_not_extend_the_window_if_an_outage_lasts_past_its_time(harness, monkeypatch):
    shift_local_clock(harness, 5 * 3600)
    harness.zatca.inject("lose_answer", status=504)
    invoice = await harness.post_invoice(make_standard_invoice())
    shift_local_clock(harness, -5 * 3600)

    async def refuse_connection(*arguments):
        raise TransportError("Connection refused", may_have_arrived=False)

    with monkeypatch.context() as patch:
        patch.setattr(harness.transport, "send_request", refuse_connection)
        harness.services = harness.create_worker()
        await harness.run_due_work(minutes=1)
    await harness.run_due_work(hours=25)

    assert list_booked_numbers(harness.zatca) == ["INV-1"]
    assert list_error_codes(await harness.get_invoice(invoice["id"])) == ["IN_DOUBT"]


def replace_clock_response(harness, monkeypatch, get_headers):
    send_request = harness.transport.send_request

    async def send_test_request(method, *arguments):
        if method == "GET":
            return HttpResponse(404, get_headers(), b"")
        return await send_request(method, *arguments)

    monkeypatch.setattr(harness.transport, "send_request", send_test_request)


def drop_request():
    raise TransportError("Connection reset", may_have_arrived=True)


@sqlite_only
@pytest.mark.parametrize(
    ("get_headers", "is_restarted"),
    [
        (dict, True),
        (lambda: {"date": "Fri, 08 Jan 99999999999999999999 00:00:00 GMT"}, True),
        (lambda: {"date": "Thu, 01 Jan 1970 00:00:00 GMT"}, True),
        (drop_request, False),
    ],
    ids=["missing", "invalid", "past", "dropped"],
)
async def test_an_unusable_date_does_not_stop_a_resend(harness, monkeypatch, get_headers, is_restarted):
    replace_clock_response(harness, monkeypatch, get_headers)
    harness.zatca.inject("lose_answer", status=504)
    invoice = await harness.post_invoice(make_standard_invoice())
    if is_restarted:
        harness.services = harness.create_worker()
    await harness.run_due_work(minutes=1)
    await harness.assert_finished_once(invoice["id"])


@sqlite_only
@pytest.mark.parametrize("fault", ["zone", "cached", "dropped"])
async def test_a_faulty_date_does_not_allow_a_late_resend(harness, monkeypatch, fault):
    harness.zatca.inject("lose_answer", status=504)
    await harness.post_invoice(make_standard_invoice())
    harness.authority_offset += timedelta(hours=25)
    zoned_time = harness.authorities.clock().astimezone(timezone(timedelta(hours=-5)))
    get_headers = {
        "zone": lambda: {"date": format_datetime(zoned_time)},
        "cached": lambda: {"date": format_datetime(harness.clock()), "age": str(25 * 3600)},
        "dropped": drop_request,
    }[fault]
    replace_clock_response(harness, monkeypatch, get_headers)
    harness.services = harness.create_worker()
    await harness.run_due_work(minutes=1)
    assert list_booked_numbers(harness.zatca) == ["INV-1"]


@sqlite_only
async def test_a_fast_clock_does_not_extend_the_window_if_the_date_is_missing(harness, monkeypatch):
    replace_clock_response(harness, monkeypatch, dict)
    await test_a_fast_clock_does_not_extend_the_resend_window(harness)


@pytest.mark.parametrize("offset_days", [-400, 400])
async def test_a_sale_from_a_shop_with_a_wrong_clock_is_reported_on_its_fiscal_date(harness, offset_days):
    await harness.add_atol_account()
    today, shop_time = harness.clock().date(), (harness.clock() + timedelta(days=offset_days)).isoformat()
    upload = make_upload(signer="cloud", sold_at=shop_time)
    batch = {"installation": INSTALLATION_ID, "receipts": [upload], "sent_at": shop_time}
    await harness.send_request("POST", UPLOAD_PATH, batch, await harness.add_device())
    await harness.run_due_work()

    (receipt,) = (await harness.send_request("GET", "/api/v1/receipts"))["receipts"]
    assert (receipt["status"], receipt["warnings"]) == ("CLEARED", [])
    assert {str(row.day) for row in await build_report(harness.store, ALL_DOCUMENTS)} == {str(today)}


@sqlite_only
@pytest.mark.parametrize("sent_at", ["2027-01-08T12:00Z", "2001-01-01T00:00Z", "2027-03-01T00:00Z"])
async def test_a_sale_keeps_its_time_if_the_clock_went_wrong_after_it(sent_at):
    sold_at, now = map(datetime.fromisoformat, ("2027-01-05T10:00+03:00", "2027-01-08T12:00Z"))
    assert correct_sale_time(sold_at, datetime.fromisoformat(sent_at), now) == sold_at


def advance_to_riyadh_hour(harness, hour):
    now = harness.clock().astimezone(RIYADH)
    harness.clock.advance(
        seconds=(now.replace(hour=hour, minute=0) + timedelta(days=1) - now).total_seconds()
    )


def make_dated_invoice(harness, number, lead_hours=0):
    issued_at = harness.authorities.clock() + timedelta(hours=lead_hours)
    return make_standard_invoice(number, invoice_date=issued_at.isoformat(timespec="seconds"))


async def lose_invoice(harness, lost_store, lead_hours=0):
    invoice = make_dated_invoice(harness, "LOST", lead_hours)
    async with lost_store.activate():
        assert (await harness.post_invoice(invoice))["status"] == "CLEARED"
    harness.clock.advance(minutes=10)
    return invoice


@pytest.mark.parametrize("resend_delay_hours", [0, 4])
async def test_a_fast_senders_resend_is_in_doubt_and_its_new_invoice_is_not(
    harness, lost_store, resend_delay_hours
):
    advance_to_riyadh_hour(harness, 8)
    await harness.post_invoice(make_dated_invoice(harness, "BEFORE", 3))
    lost_invoice = await lose_invoice(harness, lost_store, 3)
    await run_restored(harness)
    harness.clock.advance(hours=resend_delay_hours)

    assert list_error_codes(await harness.post_invoice(lost_invoice)) == ["RESTORED"]
    await harness.post_invoice(make_dated_invoice(harness, "NEW", 3))
    assert list_booked_numbers(harness.zatca) == ["BEFORE", "LOST", "NEW"]


@sqlite_only
async def test_a_lead_that_the_backup_lacks_raises_doubt_only_on_the_day_of_the_restore(harness, lost_store):
    advance_to_riyadh_hour(harness, 8)
    lost_invoice = await lose_invoice(harness, lost_store, 3)
    await run_restored(harness)

    assert list_error_codes(await harness.post_invoice(lost_invoice)) == ["RESTORED"]
    await harness.post_invoice(make_dated_invoice(harness, "NEW"))
    advance_to_riyadh_hour(harness, 8)
    await harness.post_invoice(make_dated_invoice(harness, "NEXT-DAY", 3))
    assert list_booked_numbers(harness.zatca) == ["LOST", "NEW", "NEXT-DAY"]


@sqlite_only
async def test_a_rejected_or_old_lead_parks_no_new_invoice(harness):
    advance_to_riyadh_hour(harness, 8)
    await harness.post_invoice(make_dated_invoice(harness, "OLD", 3))
    harness.clock.advance(days=8)
    assert (await harness.post_invoice(make_dated_invoice(harness, "TOMORROW", 20)))["status"] == "REJECTED"
    await harness.post_invoice(make_dated_invoice(harness, "BEFORE"))
    await run_restored(harness)
    assert (await harness.post_invoice(make_dated_invoice(harness, "NEW")))["status"] == "CLEARED"


@sqlite_only
@pytest.mark.parametrize("time_source", ["authority", "checkpoint", "store"])
@pytest.mark.parametrize("is_corrected", [False, True])
async def test_a_slow_clock_at_restored_doubles_no_resend(
    harness, lost_store, monkeypatch, time_source, is_corrected
):
    advance_to_riyadh_hour(harness, 12)
    lost_invoice = await lose_invoice(harness, lost_store)
    if time_source == "store":
        await harness.post_invoice(make_dated_invoice(harness, "STORED"))
    if time_source != "authority":
        replace_clock_response(harness, monkeypatch, dict)
    checkpoint_time = harness.clock() if time_source == "checkpoint" else None
    shift_local_clock(harness, -3 * 3600)
    await run_restored(harness, checkpoint_time=checkpoint_time)
    shift_local_clock(harness, 3 * 3600 * is_corrected)

    assert list_error_codes(await harness.post_invoice(lost_invoice)) == ["RESTORED"]
    if is_corrected or time_source != "store":
        assert (await harness.post_invoice(make_dated_invoice(harness, "NEW")))["status"] == "CLEARED"


@sqlite_only
async def test_times_that_a_fast_clock_stored_park_no_new_invoice(harness):
    shift_local_clock(harness, MONTH_SECONDS)
    await harness.post_invoice(make_dated_invoice(harness, "BEFORE"))
    checkpoint_time = harness.clock()
    shift_local_clock(harness, -MONTH_SECONDS)
    await run_restored(harness, checkpoint_time=checkpoint_time)
    assert (await harness.post_invoice(make_dated_invoice(harness, "NEW")))["status"] == "CLEARED"


@sqlite_only
async def test_a_store_without_invoices_takes_the_time_from_atol(harness, monkeypatch):
    async def fetch_atol_time(environment):
        return harness.clock() + timedelta(hours=3)

    monkeypatch.setattr(harness.services.accounts, "get_account", AsyncMock())
    services = replace(harness.services, simulator=None, authority_clocks={"atol": fetch_atol_time})
    _, limits = await measure_interval(services, [TENANT], None, has_unit=False)
    assert limits.clock_lag == pytest.approx(timedelta(hours=3), abs=timedelta(seconds=5))
