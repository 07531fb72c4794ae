"""Injects faults at every step of signing, and checks that exactly one complete receipt is signed."""

import random
from contextlib import suppress

import pytest

from edge_agent.register import InDoubt, Postponed, Signed
from simulators.register import DriveDocumentType, RegisterFaultKind
from tests.domain.russia.sales import TEA_ITEM, build_payments, build_resolved_sale, build_sale_item
from tests.edge_agent.register.harness import CLOSE_COMMAND, RegisterHarness

# The free line comes first because losing it does not change the total.
TWO_ITEM_SALE = build_resolved_sale(
    items=[build_sale_item(0, name="Пакет"), TEA_ITEM], payments=build_payments(cash=500), cashier="Кассир"
)


class SimulatedCrash(BaseException):
    pass


class DisconnectingPort:
    """Drops all data in `direction` after `disconnect_after` transfers, and can crash the driver."""

    def __init__(self, harness, disconnect_after=None, direction=None, should_crash=False):
        self.harness, self.port = harness, harness.port
        self.disconnect_after, self.direction, self.should_crash = disconnect_after, direction, should_crash
        self.transfer_count = 0
        harness.port = self
        harness.restart_driver()

    async def transfer(self, data, timeout_s):
        self.transfer_count += 1
        if self.disconnect_after is None or self.transfer_count <= self.disconnect_after:
            return await self.port.transfer(data, timeout_s)
        if self.direction == "from the register":
            self.harness.simulator.receive(data)
        if self.should_crash:
            raise SimulatedCrash
        await self.harness.sleep(timeout_s)
        return b""


async def create_expired_shift_harness():
    """Return a harness that has signed the same sale before, so that matching by amount alone fails."""
    harness = RegisterHarness(printing_s=0.01)
    await harness.sign_sale(TWO_ITEM_SALE)
    harness.advance_time(hours=25)
    return harness


async def retry_until_signed(harness, should_restart):
    for _ in range(40):
        if should_restart:
            harness.restart_driver()
        outcome = await harness.try_sign(TWO_ITEM_SALE)
        if isinstance(outcome, Signed):
            return outcome
        if isinstance(outcome, Postponed):
            assert len(harness.document_numbers) == 1, "the outcome is Postponed, but the sale was signed"
        else:
            assert isinstance(outcome, InDoubt)
            assert not outcome.needs_person
        harness.advance_time(seconds=30)
        harness.machine.load_paper()
    raise AssertionError(outcome)


def assert_signed_once(harness, outcome):
    kinds = [document.kind for document in harness.simulator.documents[3:]]
    assert kinds == [DriveDocumentType.SHIFT_CLOSE, DriveDocumentType.SHIFT_OPEN, DriveDocumentType.RECEIPT]
    first, second = harness.simulator.receipts
    assert (second.lines, second.tags, second.payments) == (first.lines, first.tags, first.payments)
    doc = outcome.doc
    assert (doc.fiscal_doc_number, doc.fiscal_sign) == (second.number, str(second.sign))
    assert (doc.shift_number, doc.receipt_number, doc.fiscal_datetime) == (2, 1, second.signed_at)


@pytest.mark.parametrize("direction", ["to the register", "from the register"])
@pytest.mark.parametrize("driver_behaviour", ["continues", "times out and restarts", "is killed"])
@pytest.mark.parametrize("power_cut", [False, True])
async def test_a_disconnect_at_any_transfer_signs_once(direction, driver_behaviour, power_cut):
    baseline = await create_expired_shift_harness()
    counting_port = DisconnectingPort(baseline)
    await baseline.sign_sale(TWO_ITEM_SALE)
    signed_before_recovery = set()
    for disconnect_after in range(counting_port.transfer_count):
        harness = await create_expired_shift_harness()
        port, outcome = (
            DisconnectingPort(
                harness, disconnect_after, direction, should_crash=driver_behaviour == "is killed"
            ),
            None,
        )
        with suppress(SimulatedCrash):
            outcome = await harness.try_sign(TWO_ITEM_SALE)
        port.disconnect_after = None
        if power_cut:
            harness.simulator.power_cut()
        if not isinstance(outcome, Signed):
            if harness.stored_intent:
                signed_before_recovery.add(len(harness.document_numbers) == 2)
            outcome = await retry_until_signed(harness, should_restart=driver_behaviour != "continues")
        assert_signed_once(harness, outcome)
        assert harness.simulator.executed[CLOSE_COMMAND] == 2
    assert signed_before_recovery == {False, True}, "recovery must cover both a signed and an unsigned close"


@pytest.mark.parametrize("fault_kind", RegisterFaultKind)
@pytest.mark.parametrize("outage_s", [0, 200])
async def test_each_fault_at_any_command_signs_once(fault_kind, outage_s):
    baseline = await create_expired_shift_harness()
    initial_count = baseline.simulator.executed.total()
    await baseline.sign_sale(TWO_ITEM_SALE)
    for skip in range(baseline.simulator.executed.total() - initial_count):
        harness = await create_expired_shift_harness()
        harness.inject_fault(fault_kind, None, skip=skip, seconds=outage_s)
        assert_signed_once(harness, await retry_until_signed(harness, should_restart=bool(outage_s)))
        assert not harness.simulator.faults


async def test_random_fault_sequences_sign_once():
    for seed in range(150):
        rng = random.Random(seed)
        harness = await create_expired_shift_harness()
        for _ in range(8):
            harness.inject_fault(
                rng.choice(list(RegisterFaultKind)),
                rng.choice([None, None, CLOSE_COMMAND, 0xFF01, 0xFF0A, 0xFF46, 0x88]),
                skip=rng.choice([0, 0, 1, 2, 11]),
                seconds=rng.choice([0, 0, 0.5, 3, 45]),
                keeps_receipt=rng.random() < 0.5,
            )
        assert_signed_once(harness, await retry_until_signed(harness, should_restart=seed % 2))


class DelayingPort:
    """Delivers the register's output in order but in chunks, sometimes after the driver's timeout."""

    def __init__(self, harness, rng):
        self.harness, self.rng, self.buffered, self.stall_count = harness, rng, b"", 0
        harness.port = self

    async def transfer(self, data, timeout_s):
        self.buffered += self.harness.simulator.receive(data)
        self.stall_count = (
            self.rng.randint(1, 6) if self.rng.random() < 0.01 else max(0, self.stall_count - 1)
        )
        if self.stall_count or not self.buffered or not timeout_s:
            await self.harness.sleep(timeout_s)
            return b""
        size = self.rng.randint(1, 40)
        chunk, self.buffered = self.buffered[:size], self.buffered[size:]
        return chunk


async def test_a_late_response_is_not_matched_to_a_later_request():
    for seed in range(200):
        harness = await create_expired_shift_harness()
        DelayingPort(harness, random.Random(seed))
        assert_signed_once(harness, await retry_until_signed(harness, should_restart=True))


async def test_nothing_is_signed_until_the_intent_is_stored():
    async def raise_disk_full(intent):
        raise OSError("no space left")

    harness = RegisterHarness()
    with pytest.raises(OSError, match="no space"):
        await harness.register.sign(TWO_ITEM_SALE, raise_disk_full)
    assert not harness.simulator.executed[CLOSE_COMMAND]
    await harness.sign_sale()
    assert [len(receipt.lines) for receipt in harness.simulator.receipts] == [1]
