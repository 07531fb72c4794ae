"""Tests of the driver's recovery after the response to a close command is lost."""

import pytest

from edge_agent.register import Cause, InDoubt, PrintState, Signed
from simulators.register import RegisterFaultKind
from tests.domain.russia.sales import build_payments, build_resolved_sale, build_sale_item
from tests.edge_agent.register.harness import CLOSE_COMMAND, TEA_SALE, RegisterHarness


async def interrupt_close(harness, fault_kind):
    harness.inject_fault(fault_kind, seconds=60)
    outcome = await harness.try_sign()
    assert (type(outcome), outcome.needs_person) == (InDoubt, False)
    harness.advance_time(seconds=60)
    harness.restart_driver()


async def sign_as_another_program(harness, sale=TEA_SALE):
    async def discard_intent(intent):
        pass

    assert isinstance(await harness.register.sign(sale, discard_intent), Signed)


@pytest.mark.parametrize(
    "fault_kind",
    [
        RegisterFaultKind.REPLY_LOST,
        RegisterFaultKind.ANSWER_LOST,
        RegisterFaultKind.ACK_LOST,
        RegisterFaultKind.STRAY_BYTE,
        RegisterFaultKind.POWER_CUT_AFTER,
    ],
)
async def test_a_lost_response_is_recovered_within_the_pos_timeout(fault_kind):
    harness = RegisterHarness(first_document=409)
    harness.inject_fault(fault_kind)
    assert (await harness.sign_sale()).fiscal_doc_number == 411
    assert (harness.document_numbers, harness.simulator.executed[CLOSE_COMMAND]) == ([411], 1)
    assert harness.slept_s < 3


@pytest.mark.parametrize(
    "fault_kind", [RegisterFaultKind.POWER_CUT_BEFORE, RegisterFaultKind.POWER_CUT_AFTER]
)
async def test_an_earlier_receipt_for_the_same_amount_is_not_matched(fault_kind):
    harness = RegisterHarness(first_document=50)
    await harness.sign_sale()
    await interrupt_close(harness, fault_kind)
    assert (await harness.sign_sale()).fiscal_doc_number == 53
    assert harness.document_numbers == [52, 53]


@pytest.mark.parametrize(
    ("fault_kind", "number", "shift"),
    [(RegisterFaultKind.POWER_CUT_BEFORE, 5, 2), (RegisterFaultKind.POWER_CUT_AFTER, 3, 1)],
)
async def test_an_intervening_z_report_does_not_affect_recovery(fault_kind, number, shift):
    harness = RegisterHarness()
    await interrupt_close(harness, fault_kind)
    await harness.register.z_report()
    doc = await harness.sign_sale()
    assert (harness.document_numbers, doc.fiscal_doc_number, doc.shift_number) == ([number], number, shift)


async def test_another_programs_different_receipt_is_not_matched():
    harness = RegisterHarness()
    await interrupt_close(harness, RegisterFaultKind.POWER_CUT_BEFORE)
    await sign_as_another_program(harness, build_resolved_sale(type="refund"))
    await sign_as_another_program(
        harness, build_resolved_sale(items=[build_sale_item(1)], payments=build_payments(cash=1))
    )
    assert (await harness.sign_sale()).fiscal_doc_number == 5


@pytest.mark.parametrize(
    ("fault_kind", "minutes"),
    [(RegisterFaultKind.POWER_CUT_AFTER, 0), (RegisterFaultKind.POWER_CUT_BEFORE, 30)],
)
async def test_another_programs_equal_receipt_needs_an_operator(fault_kind, minutes):
    harness = RegisterHarness()
    await interrupt_close(harness, fault_kind)
    harness.advance_time(minutes=minutes)
    await sign_as_another_program(harness)
    numbers_before = harness.document_numbers
    outcome = await harness.try_sign()
    assert outcome.needs_person
    assert "document 3 of drive 9999078900000001" in outcome.message
    assert harness.document_numbers == numbers_before


@pytest.mark.parametrize("replacement", [{"drive_serial": "9999078900000002"}, {}, {"first_document": 900}])
async def test_a_replaced_or_implausible_drive_needs_an_operator(replacement):
    harness, replacement_harness = RegisterHarness(), RegisterHarness(**replacement)
    await interrupt_close(harness, RegisterFaultKind.POWER_CUT_AFTER)
    replacement_harness.stored_intent = harness.stored_intent
    assert (await replacement_harness.try_sign()).needs_person
    assert not replacement_harness.document_numbers


async def test_a_close_that_reports_a_jam_may_still_have_signed():
    harness = RegisterHarness()
    harness.inject_fault(RegisterFaultKind.ERROR_AFTER, error=0x71)
    assert (await harness.sign_sale()).fiscal_doc_number == 3
    assert harness.document_numbers == [3]


async def test_paper_out_after_the_close_only_delays_printing():
    harness = RegisterHarness(first_document=86)
    harness.inject_fault(RegisterFaultKind.PAPER_OUT)
    outcome = await harness.try_sign()
    assert (outcome.doc.fiscal_doc_number, outcome.paper) == (88, PrintState.PENDING)
    assert (await harness.try_sign()).cause is Cause.PAPER
    assert not (await harness.register.status()).has_paper
    assert not harness.simulator.executed[0xB0]
    harness.advance_time(minutes=5)
    harness.machine.load_paper()
    assert (await harness.register.status()).has_paper
    assert (harness.simulator.executed[0xB0], harness.document_numbers) == (1, [88])
    assert (await harness.try_sign()).paper is PrintState.PRINTED
    assert (harness.simulator.executed[0xB0], harness.document_numbers) == (1, [88, 89])


async def test_a_delayed_close_cannot_execute_after_the_intent_is_resolved():
    harness = RegisterHarness()
    original_transfer, delayed_frames = harness.port.transfer, []

    async def delay_close_until_cancel(data, timeout_s):
        if data[2:4] == b"\xff\x45" and not delayed_frames:
            delayed_frames.append(data)
            data = b""
        elif data[2:3] == b"\x88":
            harness.simulator.receive(delayed_frames[0] + b"\x06")
        return await original_transfer(data, timeout_s)

    harness.port.transfer = delay_close_until_cancel
    await harness.sign_sale()
    assert (harness.document_numbers, harness.simulator.executed[CLOSE_COMMAND]) == ([3], 1)
