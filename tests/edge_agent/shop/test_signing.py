"""Tests that the register signs each buffered sale exactly once."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from domain.errors import CommandError
from edge_agent.storage import operator_actions
from simulators.register import RegisterFaultKind
from tests.domain.russia.sales import TEA_ITEM, build_payments, build_sale_item
from tests.edge_agent.shop.harness import CLOSE_RECEIPT_COMMAND, list_cloud_receipts

SALE_FIELDS = {
    "items": [build_sale_item(0, name="Пакет"), TEA_ITEM],
    "payments": build_payments(cash=500),
    "cashier": "Кассир",
}


class SimulatedKill(BaseException):
    pass


class DisconnectingPort:
    """Drops data in `direction` after `disconnect_after` transfers. With `kill`, also kills the agent."""

    def __init__(self, shop, direction, kill):
        self.shop, self.port, self.direction, self.kill = shop, shop.port, direction, kill
        self.transfer_count, self.disconnect_after = 0, None

    async def transfer(self, data, timeout_s):
        self.transfer_count += 1
        if self.disconnect_after is None or self.transfer_count <= self.disconnect_after:
            return await self.port.transfer(data, timeout_s)
        if self.direction == "from the register":
            self.shop.simulator.receive(data)
        if self.kill:
            raise SimulatedKill
        self.shop.advance_clock(seconds=timeout_s)
        return b""


@pytest.mark.parametrize("direction", ["to the register", "from the register"])
@pytest.mark.parametrize("agent_behavior", ["carries on", "restarts", "is killed"])
async def test_the_link_is_cut_at_every_transfer(shop, direction, agent_behavior):
    """Use identical sales that each begin in an expired shift, so that matching by amount would fail."""
    disconnecting_port = shop.port = DisconnectingPort(shop, direction, kill=agent_behavior == "is killed")
    await shop.restart()
    for key in ("first", "undisturbed"):
        shop.advance_clock(hours=25)
        disconnecting_port.transfer_count = 0
        await shop.sign_sale(key, **SALE_FIELDS)
    in_doubt_outcomes = set()

    for disconnect_after in range(disconnecting_port.transfer_count):
        shop.advance_clock(hours=25)
        previous_count, disconnecting_port.transfer_count, disconnecting_port.disconnect_after = (
            len(shop.document_numbers),
            0,
            disconnect_after,
        )
        receipt = await shop.enqueue_sale(f"cut-{disconnect_after}", **SALE_FIELDS)
        with suppress(SimulatedKill):
            await shop.agent.signing_worker.run_cycle()
        if shop.buffer.reload_receipt(receipt).intent:
            in_doubt_outcomes.add(len(shop.document_numbers) > previous_count)
        disconnecting_port.disconnect_after = None
        shop.advance_clock(seconds=5)
        if agent_behavior != "carries on":
            await shop.restart()

        doc = (await shop.sign_sale(f"cut-{disconnect_after}", **SALE_FIELDS))["fiscal_doc"]
        (signed,) = shop.simulator.receipts[previous_count:]
        assert (doc.fiscal_doc_number, doc.fiscal_sign) == (signed.number, str(signed.sign))
        assert signed.lines == shop.simulator.receipts[0].lines
    assert (
        shop.simulator.executed[CLOSE_RECEIPT_COMMAND]
        == len(shop.document_numbers)
        == shop.buffer_status["total_receipts"]
    )
    assert in_doubt_outcomes == {False, True}, "recovery must cover both a signed and an unsigned sale"


@pytest.mark.parametrize(
    "fault_kind", [RegisterFaultKind.ANSWER_LOST, RegisterFaultKind.ACK_LOST, RegisterFaultKind.STRAY_BYTE]
)
@pytest.mark.parametrize("outage_seconds", [0, 100])
async def test_a_repeated_key_after_a_lost_response_returns_the_same_receipt(
    open_shop, fault_kind, outage_seconds
):
    shop = await open_shop(model={"first_document": 409})
    shop.inject_fault(fault_kind, seconds=outage_seconds)
    first = await shop.sign_sale("tea")
    shop.advance_clock(seconds=outage_seconds)
    second = await shop.sign_sale("tea")

    assert first["status"] == ("buffered" if outage_seconds else "printed")
    assert (second["receipt_id"], second["fiscal_doc"].fiscal_doc_number) == (first["receipt_id"], 411)
    assert (shop.document_numbers, shop.alerts) == ([411], {})


async def test_paper_that_ends_after_the_close_leaves_the_sale_signed_and_holds_the_next(shop):
    shop.inject_fault(RegisterFaultKind.PAPER_OUT)
    first, second = await shop.sign_sale(), await shop.sign_sale()
    await shop.agent.register_monitor.run_cycle()
    assert (first["status"], first["paper"], second["status"]) == ("printed", "pending", "buffered")
    assert {"no_paper", "register_stopped"} == shop.alerts.keys()

    shop.advance_clock(minutes=5)
    shop.machine.load_paper()
    await shop.agent.register_monitor.run_cycle()
    assert (shop.get_receipt(first["receipt_id"])["paper"], shop.document_numbers) == ("printed", [3])
    await shop.agent.signing_worker.run_cycle()
    assert (shop.document_numbers, shop.simulator.executed[0xB0], shop.alerts) == ([3, 4], 1, {})


async def test_a_register_disconnected_from_its_ofd_warns_early_and_loses_no_sale(online_shop, harness):
    online_shop.machine.ofd_online = False
    sales = [await online_shop.sign_sale()]
    for days, age_days in ((3, 3), (22, 25), (6, 31)):
        online_shop.advance_clock(days=days)
        sales.append(await online_shop.sign_sale())
        await online_shop.agent.register_monitor.run_cycle()
        await online_shop.run_sync()
        assert f"for {age_days} days" in online_shop.alerts["ofd_overdue"]

    assert [sale["status"] for sale in sales] == ["printed"] * 3 + ["buffered"]
    assert "30 days" in sales[-1]["message"]
    assert [receipt["status"] for receipt in (await list_cloud_receipts(harness)).values()].count(
        "CLEARED"
    ) == 0

    online_shop.machine.ofd_online = True
    await online_shop.agent.signing_worker.run_cycle()
    await online_shop.agent.register_monitor.run_cycle()
    await online_shop.run_sync()
    await harness.run_due_work(hours=1)
    assert [receipt["status"] for receipt in (await list_cloud_receipts(harness)).values()] == ["CLEARED"] * 4
    assert len(online_shop.document_numbers) == 4


async def test_a_register_clock_jump_postpones_the_sale_and_reports_the_cause(shop):
    await shop.sign_sale()
    shop.machine.skew_clock(40 * 60)
    buffered = await shop.sign_sale()
    await shop.agent.register_monitor.run_cycle()
    assert (buffered["status"], shop.agent.register_monitor.status.clock_drift_s) == ("buffered", 2400)
    assert "clock" in buffered["message"]
    assert "40 minutes ahead" in shop.alerts["clock_drift"]
    assert [await shop.agent.signing_worker.run_cycle() for _ in range(8)][-1] >= 30, "each retry uses paper"

    shop.machine.skew_clock(-40 * 60)
    await shop.agent.signing_worker.run_cycle()
    assert shop.document_numbers == [3, 4]


async def test_setting_the_host_clock_back_does_not_reorder_sales(shop):
    first = await shop.enqueue_sale()
    shop.host_skew = timedelta(hours=-1)
    second = await shop.enqueue_sale()
    await shop.restart()
    third = await shop.enqueue_sale()
    await shop.agent.signing_worker.run_cycle()

    assert first.hlc < second.hlc < third.hlc
    assert [shop.buffer.reload_receipt(r).document.fiscal_doc_number for r in (first, second, third)] == [
        3,
        4,
        5,
    ]


async def test_a_refund_with_insufficient_cash_waits_for_later_sales(open_shop):
    shop = await open_shop(model={"opening_cash": 0})
    refund = await shop.sign_sale(type="refund", payments=build_payments(cash=240))
    assert (refund["status"], list(shop.alerts)) == ("buffered", ["refund_waits"])
    assert (await shop.sign_sale(payments=build_payments(cash=240)))["status"] == "printed"

    shop.advance_clock(seconds=61)
    await shop.agent.signing_worker.run_cycle()
    assert (shop.get_receipt(refund["receipt_id"])["status"], shop.alerts) == ("printed", {})


async def test_a_refused_sale_is_uploaded_and_listed_until_it_is_dismissed(open_shop, harness):
    shop = await open_shop(harness, model={"tax_systems": 0x01})
    refused, signed = await shop.sign_sale(tax_system="patent"), await shop.sign_sale()
    await shop.run_sync()
    (listed_receipt,) = operator_actions.iter_unsigned_sales(shop.buffer)
    assert (listed_receipt.id, signed["status"], list(shop.alerts)) == (
        refused["receipt_id"],
        "printed",
        ["sale_refused"],
    )
    assert (await list_cloud_receipts(harness))[listed_receipt.id]["status"] == "REJECTED"

    await operator_actions.dismiss_sale(shop.buffer, listed_receipt.id, "sold again under osn")
    assert (shop.alerts, shop.get_receipt(listed_receipt.id)["status"]) == ({}, "refused")
    with pytest.raises(CommandError, match="may be signed"):
        await operator_actions.dismiss_sale(shop.buffer, signed["receipt_id"], "by mistake")


async def test_a_sale_dismissed_while_its_lines_are_sent_is_not_signed(shop):
    receipt, port = await shop.enqueue_sale(), shop.port

    class DismissingPort:
        async def transfer(self, data, timeout_s):
            if shop.machine.receipt and shop.buffer.reload_receipt(receipt).fiscal == "queued":
                await operator_actions.dismiss_sale(shop.buffer, receipt.id, "the buyer left")
            return await port.transfer(data, timeout_s)

    shop.port = DismissingPort()
    await shop.restart()
    await shop.agent.signing_worker.run_cycle()
    assert (shop.get_receipt(receipt.id)["status"], shop.document_numbers) == ("refused", [])


async def create_sale_needing_operator(shop, fault_kind):
    """Inject `fault_kind` at the close command, replace the fiscal drive and return the receipt ID."""
    await shop.sign_sale()
    shop.inject_fault(fault_kind, seconds=100)
    id = (await shop.sign_sale())["receipt_id"]
    with pytest.raises(CommandError, match="can still report the result"):
        await operator_actions.mark_unsigned(shop.buffer, id, "a guess")
    with pytest.raises(CommandError, match="may be signed"):
        await operator_actions.dismiss_sale(shop.buffer, id, "a guess")
    shop.advance_clock(seconds=100)
    shop.machine.model = replace(shop.machine.model, drive_serial="9999078900000002")
    assert (await shop.sign_sale())["status"] == "printed"
    assert "Check at the OFD whether document 4" in shop.alerts["sale_in_doubt"]
    return id


async def test_an_operator_marks_a_sale_in_doubt_as_signed(shop):
    id = await create_sale_needing_operator(shop, RegisterFaultKind.POWER_CUT_AFTER)
    document = shop.simulator.receipts[1]
    with pytest.raises(CommandError, match="before this sale began"):
        await operator_actions.mark_signed(
            shop.buffer, id, operator_actions.ManualFiscalDocument(3, 1, document.signed_at), "misread"
        )
    await operator_actions.mark_signed(
        shop.buffer,
        id,
        operator_actions.ManualFiscalDocument(4, document.sign, document.signed_at),
        "at the OFD",
    )
    await shop.agent.signing_worker.run_cycle()
    await shop.agent.register_monitor.run_cycle()

    record = shop.get_receipt(id)
    assert f"&fn=9999078900000001&i=4&fp={document.sign}&" in record["fiscal_doc"].qr_code_data
    assert (shop.document_numbers, shop.alerts, record["ofd"]) == ([3, 4, 5], {}, "unknown")
    assert (record["events"][-1].type, record["events"][-1].detail) == (
        "decided_signed",
        "document 4: at the OFD",
    )


async def test_an_operator_marks_a_sale_in_doubt_as_unsigned(shop):
    id = await create_sale_needing_operator(shop, RegisterFaultKind.POWER_CUT_BEFORE)
    await operator_actions.mark_unsigned(shop.buffer, id, "not at the OFD")
    await shop.agent.signing_worker.run_cycle()

    assert (shop.get_receipt(id)["fiscal_doc"].fiscal_doc_number, shop.document_numbers, shop.alerts) == (
        5,
        [3, 4, 5],
        {},
    )
    with pytest.raises(CommandError, match="not in doubt"):
        await operator_actions.mark_unsigned(shop.buffer, id, "again")
