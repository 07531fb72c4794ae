"""Tests of the register driver against the simulator."""

import asyncio
from datetime import timedelta

import msgspec
import pytest

from domain.parsing import MalformedRequestError
from domain.russia import Vat
from edge_agent.register import (
    Cause,
    Outcome,
    Postponed,
    PrintState,
    Refused,
    RegisterError,
    RegisterSettings,
    ShiftState,
)
from edge_agent.register.shtrih import receipt
from simulators.register import DriveDocumentType, RegisterFaultKind
from tests.domain.russia.sales import (
    MILK_ITEM,
    TEA_ITEM,
    build_payments,
    build_resolved_sale,
    build_sale_item,
)
from tests.edge_agent.register.harness import CLOSE_COMMAND, RegisterHarness


def build_cash_sale(*items, **fields):
    return build_resolved_sale(items=items, payments=build_payments(cash=50_000), **fields)


async def read_warnings(harness):
    return {warning.code: warning.message for warning in (await harness.register.status()).warnings}


async def test_a_signed_outcome_has_every_fiscal_doc_field():
    harness = RegisterHarness()
    outcome = await harness.try_sign()
    sign = harness.simulator.receipts[0].sign
    assert msgspec.to_builtins(outcome.doc) == {
        "fiscal_doc_number": 3,
        "fiscal_sign": str(sign),
        "fiscal_datetime": "2027-01-02T09:00:00",
        "fn_number": "9999078900000001",
        "kkt_number": "0000000000017798",
        "rn_kkt": "0000000001012345",
        "inn": "1234567894",
        "ofd_name": "Тестовый ОФД",
        "shift_number": 1,
        "receipt_number": 1,
        "total": "240.00",
        "qr_code_data": f"t=20270102T0900&s=240.00&fn=9999078900000001&i=3&fp={sign}&n=1",
    }
    assert msgspec.json.decode(msgspec.json.encode(outcome), type=Outcome) == outcome


async def test_a_refund_with_every_kind_of_payment_and_detail():
    harness = RegisterHarness()
    await harness.sign_sale(
        build_resolved_sale(
            type="refund",
            tax_system="patent",
            items=[TEA_ITEM | {"payment_method": "advance", "payment_object": 4}, build_sale_item(0)],
            payments=build_payments(cash=100, card=101, prepayment=20, credit=30, counter_provision=40),
            cashier="Ёлкина А.\n",
            cashier_inn="123654789507",
            buyer_contact="+79001234567",
        )
    )
    (signed,) = harness.simulator.receipts
    assert (signed.operation, signed.tax_system) == (2, 0x20)
    assert [(item.total, item.method, item.payment_object) for item in signed.lines] == [
        (24000, 3, 4),
        (0, 4, 1),
    ]
    assert list(signed.payments.values()) == [4900, 10100, 2000, 3000, 4000]
    assert signed.tags == {1021: "Ёлкина А.", 1203: "123654789507", 1008: "+79001234567"}


async def test_weighed_and_discounted_goods_as_split_by_the_pos():
    harness = RegisterHarness()
    await harness.sign_sale(
        build_cash_sale(
            build_sale_item("160.82", price="17.48", quantity=9.2, measure="kg"),
            build_sale_item("475.18", price="17.47", quantity=27.2, measure="kg"),
            build_sale_item("5.03", price="10.05", quantity=0.5),
            build_sale_item("193.34", price="96.67", quantity=2),
            build_sale_item("96.66"),
        )
    )
    assert [(item.quantity, item.total, item.measure) for item in harness.simulator.receipts[0].lines] == [
        (9_200_000, 16082, 11),
        (27_200_000, 47518, 11),
        (500_000, 503, 255),
        (2_000_000, 19334, 0),
        (1_000_000, 9666, 0),
    ]


async def test_every_line_is_both_printed_and_stored():
    harness = RegisterHarness()
    await harness.sign_sale(
        build_cash_sale(
            *(build_sale_item(1, name=name) for name in ["Сыр «Горный» — 45% ☕", "//скидка", "ё" * 200])
        )
    )
    lines = harness.simulator.receipts[0].lines
    assert [item.name for item in lines] == ['Сыр "Горный" - 45%', "/ /скидка", "ё" * 128]
    assert all(item.on_paper for item in lines)


@pytest.mark.parametrize(("name", "count"), [("я", 400), ("я" * 128, 143)])
async def test_the_largest_sale_that_is_accepted_fits_the_register(name, count):
    with pytest.raises(MalformedRequestError):
        build_cash_sale(*[build_sale_item(1, name=name)] * (count + 1))
    assert (
        await RegisterHarness().sign_sale(build_cash_sale(*[build_sale_item(1, name=name)] * count))
    ).total == count


@pytest.mark.parametrize("close_command", ["FF45", "FF76", "FF78"])
async def test_every_vat_rate_is_signed_as_itself(close_command):
    harness = RegisterHarness({"close_command": close_command})
    await harness.sign_sale(
        build_cash_sale(*(build_sale_item(100 + rate.percent, vat_rate=rate) for rate in Vat))
    )
    signed = [(item.vat_rate, item.vat) for item in harness.simulator.receipts[0].lines]
    assert signed == [(rate, rate.percent * 100) for rate in Vat]
    assert harness.simulator.executed[int(close_command, 16)] == 1


@pytest.mark.parametrize(
    ("model", "settings", "rate", "expected_message"),
    [
        ({"new_vat_rates": "refused"}, {}, 22, "does not know VAT rate 22"),
        ({"new_vat_rates": "signed_as_no_vat"}, {}, 5, "does not know VAT rate 5"),
        ({"new_vat_rates": "refused"}, {"check_vat_tables": False}, 22, "items.1, with VAT rate 22"),
        ({}, {"vat_bytes": {"22": 0x90}}, 22, "items.1, with VAT rate 22"),
        ({"replaces_vat_20": True}, {}, 20, "would sign VAT rate 20 as 22"),
    ],
)
async def test_a_rate_that_the_firmware_does_not_support_is_refused(model, settings, rate, expected_message):
    harness = RegisterHarness(settings, **model)
    outcome = await harness.try_sign(
        build_cash_sale(build_sale_item(110, vat_rate=10), build_sale_item(122, vat_rate=rate))
    )
    assert isinstance(outcome, Refused)
    assert expected_message in outcome.message
    assert (harness.document_numbers, harness.machine.receipt) == ([], None)
    await harness.sign_sale(build_cash_sale(build_sale_item(110, vat_rate=10)))


async def test_a_tax_system_that_the_register_lacks_is_refused():
    assert await RegisterHarness(tax_systems=0x02).try_sign() == Refused(
        "The register is not registered for the tax system osn."
    )


async def test_a_close_refused_for_its_content_leaves_nothing_open():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.ERROR_BEFORE, error=0x4D)
    assert await harness.try_sign() == Refused(
        "payments: The cashless payments exceed the total (error 4Dh).", 0x4D
    )
    assert (harness.document_numbers, harness.machine.receipt) == ([], None)


@pytest.mark.parametrize(
    ("model", "settings", "cause", "expected_message"),
    [
        ({}, {"password": 31}, Cause.SETUP, "password"),
        ({"ffd": "1.05"}, {}, Cause.SETUP, "set ffd"),
        ({"new_vat_rates": "refused"}, {"close_command": "FF78"}, Cause.SETUP, "close command"),
        ({"drive_life_days": -1}, {}, Cause.DRIVE, "expired"),
        ({"opening_cash": 0}, {}, Cause.CASH, "too little cash"),
    ],
)
async def test_a_recoverable_error_postpones_the_sale(model, settings, cause, expected_message):
    harness = RegisterHarness(settings, **model)
    outcome = await harness.try_sign(build_cash_sale(build_sale_item(110, vat_rate=10), type="refund"))
    assert (type(outcome), outcome.cause, harness.document_numbers) == (Postponed, cause, [])
    assert expected_message in outcome.message


async def test_a_register_with_ffd_1_05_signs():
    assert (await RegisterHarness({"ffd": "1.05"}, ffd="1.05").sign_sale()).fiscal_doc_number == 3


async def test_an_unknown_error_keeps_its_code_and_firmware_text():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.ERROR_BEFORE, 0x8D, error=0xEE)
    message = "The register reports an error (error EEh). Firmware text: Ошибка 238"
    assert await harness.try_sign() == Postponed(Cause.UNKNOWN, message, 0xEE)


async def test_a_register_that_is_off_postpones_the_sale_within_the_pos_timeout():
    harness = RegisterHarness()
    harness.simulator.plugged_in = False
    outcome = await harness.try_sign()
    assert (type(outcome), outcome.cause) == (Postponed, Cause.LINK)
    assert harness.slept_s < 10
    with pytest.raises(RegisterError, match="power, cable"):
        await harness.register.status()


async def test_a_slow_shift_opening_does_not_time_out():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.SLOW, 0xE0, seconds=100)
    await harness.sign_sale()
    assert harness.simulator.executed[0xE0] == 1


async def test_a_shift_that_expires_inside_a_receipt():
    harness = RegisterHarness()
    await harness.sign_sale()
    harness.advance_time(hours=23, minutes=59, seconds=59)
    harness.inject_fault(RegisterFaultKind.SLOW, 0xFF46, seconds=2)
    doc = await harness.sign_sale()
    assert (doc.shift_number, doc.receipt_number, harness.document_numbers) == (2, 1, [3, 6])
    assert (harness.machine.cancelled_receipt_count, harness.simulator.executed[CLOSE_COMMAND]) == (1, 3)


async def test_an_expired_shift_with_a_receipt_left_open():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.REPLY_LOST, 0xFF46, seconds=60)
    assert isinstance(await harness.try_sign(), Postponed)
    assert harness.machine.receipt
    harness.advance_time(hours=25)
    assert ((await harness.sign_sale()).shift_number, harness.document_numbers) == (2, [5])


async def test_thirty_days_without_the_ofd():
    harness = RegisterHarness()
    harness.machine.ofd_online = False
    doc = await harness.sign_sale()
    assert await read_warnings(harness) == {}
    for days, extra_days in [(3, 3), (25, 22)]:
        harness.advance_time(days=extra_days)
        assert f"for {days} days" in (await read_warnings(harness))["ofd_overdue"]
        await harness.sign_sale()
    status = await harness.register.status()
    assert (status.unsent_count, status.oldest_unsent_age_s // 86400) == (9, 25)
    harness.advance_time(days=6)
    outcome = await harness.try_sign()
    assert (type(outcome), outcome.cause, len(harness.document_numbers)) == (Postponed, Cause.DRIVE, 3)
    assert "OFD for 30 days" in outcome.message
    assert await harness.register.acknowledged(doc.fn_number, doc.fiscal_doc_number) is False
    harness.machine.ofd_online = True
    await harness.sign_sale()
    assert await harness.register.acknowledged(doc.fn_number, doc.fiscal_doc_number) is True
    assert await harness.register.acknowledged("another drive", doc.fiscal_doc_number) is None
    assert await harness.register.acknowledged(doc.fn_number, 999) is None
    assert await read_warnings(harness) == {}


async def test_a_register_clock_jump_postpones_the_sale():
    harness = RegisterHarness()
    await harness.sign_sale()
    harness.machine.skew_clock(2400)
    outcome = await harness.try_sign()
    assert (type(outcome), outcome.cause, harness.document_numbers) == (Postponed, Cause.CLOCK, [3])
    assert "clock is over 5 minutes off" in outcome.message
    assert (await harness.register.status()).clock_drift_s == 2400
    assert "40 minutes ahead" in (await read_warnings(harness))["clock_drift"]
    harness.machine.skew_clock(-2400)
    await harness.sign_sale()


async def test_the_host_clock_does_not_affect_the_receipt_time():
    harness = RegisterHarness()
    harness.advance_time(hours=3, minutes=30, seconds=59)
    harness.inject_fault(RegisterFaultKind.SLOW, seconds=3)
    first = await harness.sign_sale()
    assert (f"{first.fiscal_datetime:%H:%M}", f"{harness.time:%H:%M:%S}") == ("12:30", "12:31:02")
    assert first.qr_code_data.startswith("t=20270102T1230&")
    harness.host_skew = timedelta(hours=-1)
    assert (await harness.sign_sale()).fiscal_datetime > first.fiscal_datetime
    assert (await harness.register.status()).clock_drift_s == 3600


async def test_status_warns_before_the_drive_expires():
    harness = RegisterHarness(drive_life_days=31)
    await harness.sign_sale()
    assert await read_warnings(harness) == {}
    harness.advance_time(days=1)
    status = await harness.register.status()
    assert (status.drive_days_left, status.shift, status.last_document) == (30, ShiftState.EXPIRED, 3)
    assert "2027-02-02" in (await read_warnings(harness))["drive_expiry"]


@pytest.mark.parametrize(
    "fault_kind",
    [RegisterFaultKind.REQUEST_LOST, RegisterFaultKind.POWER_CUT_AFTER, RegisterFaultKind.ANSWER_LOST],
)
async def test_a_z_report_is_made_once(fault_kind):
    harness = RegisterHarness(printing_s=1)
    assert await harness.register.z_report() is None
    await harness.sign_sale()
    harness.inject_fault(fault_kind, 0x41)
    report = await harness.register.z_report()
    assert (report.shift_number, report.receipts, report.fiscal_doc_number) == (1, 1, 4)
    assert await harness.register.z_report() == report
    assert [document.kind for document in harness.simulator.documents[3:]] == [DriveDocumentType.SHIFT_CLOSE]
    assert (await harness.register.status()).shift is ShiftState.CLOSED


async def test_an_x_report_is_not_retried_after_a_lost_response():
    harness = RegisterHarness()
    await harness.register.x_report()
    harness.inject_fault(RegisterFaultKind.POWER_CUT_AFTER, 0x40)
    with pytest.raises(RegisterError, match="response was lost"):
        await harness.register.x_report()
    assert harness.machine.x_report_count == 2


async def test_a_command_refused_while_printing_is_sent_again():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.ERROR_BEFORE, 0xFF46, error=0x50)
    await harness.sign_sale()
    assert (len(harness.simulator.receipts[0].lines), harness.machine.cancelled_receipt_count) == (1, 0)


@pytest.mark.parametrize(
    ("printing_s", "expected_print_state"),
    [(0, PrintState.PRINTED), (0.7, PrintState.PRINTED), (9, PrintState.PENDING)],
)
async def test_the_driver_waits_for_nothing_but_the_printer(printing_s, expected_print_state):
    harness = RegisterHarness(printing_s=printing_s)
    await harness.sign_sale()
    harness.advance_time(minutes=1)
    harness.slept_s = 0
    assert (await harness.try_sign()).paper is expected_print_state
    assert harness.slept_s == pytest.approx(min(printing_s, 3), abs=0.021 if printing_s else 0)


async def test_concurrent_calls_are_serialized():
    async def yield_to_event_loop(intent):
        await asyncio.sleep(0)

    harness = RegisterHarness()
    sales = [build_cash_sale(build_sale_item(total)) for total in (1, 2, 3)]
    await asyncio.gather(
        *(harness.register.sign(sale, yield_to_event_loop) for sale in sales), harness.register.x_report()
    )
    assert [signed.total for signed in harness.simulator.receipts] == [100, 200, 300]
    assert not harness.machine.cancelled_receipt_count


def test_the_unit_tag_can_precede_its_item():
    content_commands = receipt.iter_content_commands(
        build_resolved_sale(), RegisterSettings(unit_before_item=True)
    )
    assert [command.code for _, command in content_commands] == [0xFF4D, 0xFF46]


def test_the_close_command_includes_vat_amounts():
    items = [
        build_sale_item(120, vat_rate=20),
        build_sale_item(7, vat_rate=0),
        build_sale_item(9, vat_rate="none"),
        build_sale_item(122, vat_rate=22),
    ]
    fields = receipt.build_close_command(
        build_cash_sale(*items), RegisterSettings(close_command="FF78")
    ).data[81:-1]
    taxes = [int.from_bytes(fields[start : start + 5], "little") for start in range(0, 60, 5)]
    assert taxes == [2000, 0, 700, 900, 0, 0, 0, 0, 0, 0, 2200, 0]


async def test_a_wrong_ffd_setting_cancels_one_slip_however_often_it_is_retried():
    harness = RegisterHarness(ffd="1.05")
    assert [(await harness.try_sign()).cause for _ in range(4)] == [Cause.SETUP] * 4
    assert (harness.simulator.executed[0x8D], harness.machine.cancelled_receipt_count) == (1, 1)


async def test_marked_goods_and_an_overlong_tag_are_refused_without_a_command():
    harness = RegisterHarness()
    marked = await harness.try_sign(build_resolved_sale(items=[MILK_ITEM]))
    overlong = await harness.try_sign(build_resolved_sale(buyer_name="я" * 250, buyer_inn="1234567894"))
    assert [outcome.message.partition(":")[0] for outcome in (marked, overlong)] == [
        "items.0.marking",
        "buyer_name",
    ]
    assert not harness.simulator.executed


async def test_an_ordinary_sale_never_writes_a_table():
    harness = RegisterHarness()
    harness.machine.skip_printing = 1
    await harness.sign_sale()
    assert not harness.simulator.executed[0x1E]
