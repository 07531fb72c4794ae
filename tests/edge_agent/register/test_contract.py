"""The behaviour that both register drivers share."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest

from domain.russia import Measure, PaymentMethod, Vat
from edge_agent.register import (
    Cashier,
    CashMove,
    CashMoved,
    Cause,
    DrivePosition,
    InDoubt,
    Postponed,
    PrintState,
    Refused,
    RegisterError,
    Signed,
)
from simulators.register import DriveDocumentType
from tests.domain.russia.sales import (
    AGENT_ITEM,
    TEA_ITEM,
    build_payments,
    build_resolved_sale,
    build_sale_item,
)
from tests.edge_agent.register.drivers import HARNESS_CLASSES, SimulatedCrash
from tests.edge_agent.register.harness import TEA_SALE

CASHIER = Cashier("Кассир", "123654789507")
ORDER = {
    "type": "instruction",
    "base_date": "2027-01-01",
    "base_number": "15/1",
    "original_fiscal_sign": "77",
}
CORRECTION_SALE = build_resolved_sale(type="sale_correction", correction=ORDER)
CASH_REFUND = build_resolved_sale(type="refund", payments=build_payments(cash=240))
DEPOSIT, WITHDRAWAL = CashMove("cash_in", Decimal("500.00")), CashMove("cash_out", Decimal("120.50"))
OPERATIONS = {"sale": TEA_SALE, "correction": CORRECTION_SALE, "cash_in": DEPOSIT, "cash_out": WITHDRAWAL}


@pytest.fixture(params=HARNESS_CLASSES)
def create_harness(request):
    return HARNESS_CLASSES[request.param]


@pytest.fixture
def harness(create_harness):
    return create_harness()


def build_cash_sale(items, **fields):
    return build_resolved_sale(items=items, payments=build_payments(cash=50_000), **fields)


async def try_operation(harness, subject):
    return await (harness.try_move_cash if isinstance(subject, CashMove) else harness.try_sign)(subject)


def count_effects(harness):
    return len(harness.simulator.receipts) + len(harness.machine.memory.cash_movements)


async def create_used_harness(create_harness, subject):
    """Return a harness that has done the same once before, so that matching by amount alone fails."""
    harness = create_harness()
    await try_operation(harness, subject)
    harness.exchange_count = 0
    return harness


async def retry_until_done(harness, subject, should_restart):
    for _ in range(20):
        if should_restart:
            harness.restart_driver()
        outcome = await try_operation(harness, subject)
        if isinstance(outcome, Signed | CashMoved):
            return outcome
        if isinstance(outcome, Postponed):
            assert count_effects(harness) == 1, "the outcome is Postponed, but the register recorded it"
        else:
            assert (type(outcome), outcome.needs_person) == (InDoubt, False), outcome
        harness.advance_time(seconds=30)
        harness.machine.load_paper()
    raise AssertionError(outcome)


def assert_done_once(harness, outcome):
    assert count_effects(harness) == 2
    if isinstance(outcome, CashMoved):
        assert outcome.cash_in_drawer * 100 == harness.machine.cash_in_drawer
        return
    (first, second), doc = harness.simulator.receipts, outcome.doc
    assert (second.kind, second.lines, second.tags) == (first.kind, first.lines, first.tags)
    assert (doc.fiscal_doc_number, doc.fiscal_sign) == (second.number, str(second.sign))
    assert (doc.shift_number, doc.receipt_number) == (second.shift, second.receipt_number)
    assert bool(doc.is_correction) == (second.kind is DriveDocumentType.CORRECTION)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("direction", ["to the register", "from the register"])
@pytest.mark.parametrize(
    ("is_killed", "loses_state", "shift_hours"),
    [
        (True, True, 0),
        (False, False, 0),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(True, False, 25), (False, True, 25)]),
    ],
)
async def test_a_link_cut_at_any_exchange_has_one_effect(
    create_harness, operation, direction, is_killed, loses_state, shift_hours
):
    subject = OPERATIONS[operation]
    baseline = await create_used_harness(create_harness, subject)
    baseline.advance_time(hours=shift_hours)
    await try_operation(baseline, subject)
    done_before_recovery = set()
    for disconnect_after in range(baseline.exchange_count):
        harness, outcome = await create_used_harness(create_harness, subject), None
        harness.advance_time(hours=shift_hours)
        harness.disconnect_after, harness.direction = disconnect_after, direction
        harness.should_crash = is_killed
        with suppress(SimulatedCrash):
            outcome = await try_operation(harness, subject)
        harness.disconnect_after = None
        if loses_state:
            harness.lose_volatile_state()
        if not isinstance(outcome, Signed | CashMoved):
            if harness.stored_intent:
                done_before_recovery.add(count_effects(harness) == 2)
            outcome = await retry_until_done(harness, subject, should_restart=is_killed)
        assert_done_once(harness, outcome)
    assert (direction == "from the register") in done_before_recovery, "the sweep missed the signing exchange"


async def test_a_signed_document_has_the_registers_numbers(harness):
    outcome = await harness.try_sign()
    doc, sign = outcome.doc, harness.simulator.receipts[0].sign
    assert doc.qr_code_data == f"t=20270102T0900&s=240.00&fn=9999078900000001&i=3&fp={sign}&n=1"
    assert (doc.inn, doc.rn_kkt, doc.kkt_number) == ("1234567894", "0000000001012345", "0000000000017798")
    assert (doc.ofd_name, bool(doc.is_correction), outcome.paper) == ("Тестовый ОФД", False, "printed")


async def test_every_rate_unit_method_and_object_is_signed_as_itself(harness):
    methods = [method for method in PaymentMethod if method is not PaymentMethod.CREDIT_PAYMENT]
    cases = {"vat_rate": list(Vat), "measure": list(Measure), "payment_method": methods}
    for field, values in (cases | {"payment_object": [*range(1, 28), 30, 32]}).items():
        await harness.sign_sale(build_cash_sale([build_sale_item(1, **{field: value}) for value in values]))
        signed = [
            getattr(line, field.replace("payment_method", "method"))
            for line in harness.simulator.receipts[-1].lines
        ]
        assert signed == [getattr(value, "code", value) for value in values]


async def test_a_refund_carries_every_payment_type_and_party(harness):
    sale = build_resolved_sale(
        type="refund",
        tax_system="usn_income_outcome",
        items=[AGENT_ITEM],
        payments=build_payments(cash=100, card=101, prepayment=20, credit=30, counter_provision=40),
        cashier=CASHIER.name,
        cashier_inn=CASHIER.inn,
        buyer_name="ООО «Ромашка»",
        buyer_inn="1234567894",
    )
    await harness.sign_sale(sale)
    (signed,) = harness.simulator.receipts
    assert (signed.operation, signed.tax_system) == (2, 0x04)
    assert list(signed.payments.values()) == [4900, 10100, 2000, 3000, 4000]
    assert signed.tags == {1021: "Кассир", 1203: CASHIER.inn, 1227: 'ООО "Ромашка"', 1228: "1234567894"}
    assert signed.lines[0].tags == {1222: "32", 1226: "1234567894", 1225: 'ООО "Ферма"', 1171: "+79001234567"}


@pytest.mark.parametrize(("sale_type", "operation"), [("sale_correction", 1), ("refund_correction", 2)])
async def test_a_correction_carries_its_basis(harness, sale_type, operation):
    doc = await harness.sign_sale(build_resolved_sale(type=sale_type, correction=ORDER))
    (signed,) = harness.simulator.receipts
    assert (signed.kind, signed.operation, doc.is_correction) == (
        DriveDocumentType.CORRECTION,
        operation,
        True,
    )
    assert signed.tags == {1173: "1", 1178: "2027-01-01", 1179: "15/1", 1192: "77"}


async def test_only_the_paperless_receipt_is_kept_off_the_paper(harness):
    paperless = build_resolved_sale(print=False, buyer_contact="buyer@example.com")
    papers = [(await harness.try_sign(sale)).paper for sale in (paperless, TEA_SALE)]
    assert (papers, harness.machine.unprinted_numbers) == (["skipped", "printed"], [3])


async def test_a_paperless_receipt_that_is_abandoned_does_not_suppress_the_next(harness):
    async def crash_before_signing(intent):
        raise SimulatedCrash

    with pytest.raises(SimulatedCrash):
        await harness.register.sign(
            build_resolved_sale(print=False, buyer_contact="a@b.ru"), crash_before_signing
        )
    await harness.sign_sale()
    assert harness.machine.unprinted_numbers == []


async def test_a_shift_is_opened_and_closed_once_by_its_cashier(harness):
    opened = await harness.register.open_shift(CASHIER)
    await harness.sign_sale()
    assert await harness.register.open_shift(Cashier("Другой")) == opened
    harness.cut_power_after("z_report", 0)
    closed = await harness.register.z_report(Cashier("Старший кассир"))
    assert await harness.register.z_report() == closed
    _, opening, _, closing = harness.simulator.documents
    assert (opening.tags, closing.tags) == ({1021: "Кассир", 1203: CASHIER.inn}, {1021: "Старший кассир"})
    assert (opened.fiscal_sign, closed.fiscal_sign) == (str(opening.sign), str(closing.sign))
    assert (closed.shift_number, closed.receipts) == (1, 1)


async def test_a_z_report_without_paper_says_so(harness):
    await harness.sign_sale()
    harness.end_paper_during("z_report")
    assert (await harness.register.z_report()).paper is PrintState.PENDING
    harness.machine.load_paper()
    assert (await harness.register.z_report()).paper is PrintState.PRINTED


async def test_the_totals_cover_one_shift(create_harness):
    harness = create_harness(opening_cash=0)
    for subject in (DEPOSIT, WITHDRAWAL, CASH_REFUND, TEA_SALE, CORRECTION_SALE):
        await try_operation(harness, subject)
    await harness.sign_sale(build_resolved_sale(payments=build_payments(cash=500, prepayment=40)))
    totals = await harness.register.read_totals()
    assert [str(amount) for amount in (totals.cash_in_drawer, totals.cash_in, totals.cash_out)] == [
        "339.50",
        "500.00",
        "120.50",
    ]
    assert totals.sales == {"cash": 200, "card": 480, "prepayment": 40, "credit": 0, "counter_provision": 0}
    assert (totals.refunds["cash"], totals.is_open, totals.shift_number) == (240, True, 1)
    await harness.register.z_report()
    totals = await harness.register.read_totals()
    assert (totals.is_open, totals.cash_in, totals.cash_in_drawer) == (False, 0, Decimal("339.50"))


async def test_a_short_drawer_opens_no_shift_and_uses_no_paper(create_harness):
    harness = create_harness(opening_cash=100_00)
    withdrawal, refund = await harness.try_move_cash(WITHDRAWAL), await harness.try_sign(CASH_REFUND)
    assert withdrawal == Refused("The drawer has too little cash: 100.00 of 120.50. Record a cash deposit.")
    assert (type(refund), refund.cause) == (Postponed, Cause.CASH)
    assert (len(harness.simulator.documents), harness.machine.cancelled_receipt_count) == (1, 0)


async def test_a_cash_move_needs_an_operator_if_another_program_closed_its_shift(harness):
    harness.cut_power_after("cash_in", 60)
    assert isinstance(await harness.try_move_cash(DEPOSIT), InDoubt)
    harness.advance_time(seconds=60)
    harness.machine.close_shift({})
    outcome = await harness.try_move_cash(DEPOSIT)
    assert (outcome.needs_person, harness.machine.memory.cash_movements) == (True, [500_00])
    assert "was 100000.00 before this move, and is 100500.00 now" in outcome.message


async def test_another_companys_register_is_left_untouched(harness):
    doc = await harness.sign_sale()
    register = harness.register
    register.required_inn = doc.inn
    harness.replace_register(inn="7707083893", drive_serial="9999078900000002")
    assert [(await try_operation(harness, it)).cause for it in (TEA_SALE, DEPOSIT)] == [Cause.OWNER] * 2
    calls = ("status", "open_shift", "z_report", "x_report", "read_totals", "open_drawer")
    for name in calls:
        with pytest.raises(RegisterError, match="INN 7707083893, and this agent to INN 1234567894"):
            await getattr(register, name)()
    assert (len(harness.simulator.documents), harness.machine.drawer_open_count) == (1, 0)


async def test_a_receipt_recovered_after_a_power_cut_has_unknown_paper(harness):
    harness.cut_power_after("sale", 60)
    assert isinstance(await harness.try_sign(), InDoubt)
    harness.advance_time(seconds=60)
    assert (await harness.try_sign()).paper is PrintState.UNKNOWN


async def test_copies_and_the_drawer_sign_nothing(harness):
    first, second = await harness.sign_sale(), await harness.sign_sale()
    for doc in (second, first):
        await harness.register.print_copy(TEA_SALE, doc)
    await harness.register.open_drawer()
    machine = harness.machine
    assert machine.copied_numbers == [4, 3] or f"ФД 3 ФП {first.fiscal_sign}" in machine.printed_lines
    assert (machine.copied_numbers[0], machine.drawer_open_count, len(harness.simulator.documents)) == (
        4,
        1,
        4,
    )


async def test_a_printout_resumes_when_paper_is_loaded(harness):
    harness.end_paper_during("sale")
    assert (await harness.try_sign()).paper is PrintState.PENDING
    assert (await harness.try_sign()).cause is Cause.PAPER
    harness.machine.load_paper()
    assert ((await harness.register.status()).has_paper, harness.machine.submode) == (True, 0)


async def test_the_status_and_acknowledgements_follow_the_ofd(harness):
    first = await harness.sign_sale()
    await harness.register.status()
    harness.machine.ofd_online = False
    second = await harness.sign_sale()
    harness.advance_time(days=3)
    status = await harness.register.status()
    assert (status.unsent_count, status.shift, status.clock_drift_s) == (1, "expired", 0)
    assert [warning.code for warning in status.warnings] == ["ofd_overdue"]
    queries = [(doc.fn_number, doc.fiscal_doc_number) for doc in (first, second)] + [("other", 3)]
    assert [await harness.register.acknowledged(*query) for query in queries] == [True, False, None]


async def test_the_archive_returns_receipts_and_corrections(harness):
    docs = [await harness.sign_sale(), await harness.sign_sale(CORRECTION_SALE)]
    scan = await harness.register.archive_after(DrivePosition(docs[0].fn_number, 1, 0, 0), 10)
    assert ([doc for _, doc in scan.receipts], scan.incomplete_reason) == (docs, None)
    assert (await harness.register.archive_within(timedelta(minutes=1))).incomplete_reason


async def test_an_unregistered_tax_system_is_refused_before_a_shift_is_opened(create_harness):
    harness = create_harness(tax_systems=0x01)
    assert isinstance(await harness.try_sign(build_resolved_sale(tax_system="patent")), Refused)
    assert len(harness.simulator.documents) == 1


async def test_a_correction_is_refused_under_ffd_1_05(create_harness):
    harness = create_harness(ffd="1.05")
    outcome = await harness.try_sign(
        build_resolved_sale(items=[TEA_ITEM], type="sale_correction", correction=ORDER)
    )
    assert (type(outcome), outcome.message.partition(":")[0]) == (Refused, "type")
