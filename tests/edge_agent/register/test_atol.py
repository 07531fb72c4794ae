"""Tests of what is particular to ATOL Web Requests: its queue, its task IDs and marked goods."""

import asyncio
import random

import pytest
from atol import WebClient
from atol.errors import TaskError

from adapters.transport import HttpTransport
from edge_agent.register import AtolRegister, Cause, InDoubt, Refused, RegisterError, WebRequestsAddress
from simulators.web_requests import TaskFaultKind, WebRequestsSimulator
from simulators.web_requests.server import serve_web_requests
from tests.domain.russia.sales import (
    MILK_CODE,
    MILK_ITEM,
    PERMISSION,
    TOBACCO_CODE,
    build_payments,
    build_resolved_sale,
    build_sale_item,
)
from tests.edge_agent.register.drivers import AtolHarness
from tests.edge_agent.register.harness import TEA_SALE
from tests.edge_agent.register.test_contract import (
    DEPOSIT,
    assert_done_once,
    create_used_harness,
    retry_until_done,
    try_operation,
)

MILK_SALE = build_resolved_sale(items=[MILK_ITEM])


async def assert_done_once_after_delays(harness, subject, should_restart):
    outcome = await retry_until_done(harness, subject, should_restart)
    harness.simulator.faults.clear()
    harness.machine.load_paper()
    harness.advance_time(minutes=5)
    await harness.register.status()  # Lets a delayed request arrive.
    assert_done_once(harness, outcome)


@pytest.mark.parametrize("subject", [MILK_SALE, DEPOSIT], ids=["sale", "cash"])
@pytest.mark.parametrize("fault_kind", TaskFaultKind)
async def test_each_fault_at_any_request_has_one_effect(subject, fault_kind):
    baseline = await create_used_harness(AtolHarness, subject)
    await try_operation(baseline, subject)
    for skip in range(baseline.exchange_count // 2):
        for seconds in (0, 45):
            harness = await create_used_harness(AtolHarness, subject)
            harness.inject_fault(fault_kind, None, skip=skip, seconds=seconds)
            if fault_kind is TaskFaultKind.SLOW:
                harness.sleep = lambda _, harness=harness: AtolHarness.sleep(harness, 5)
                harness.restart_driver()
            await assert_done_once_after_delays(harness, subject, should_restart=bool(seconds))


async def test_random_fault_sequences_have_one_effect():
    for seed in range(100):
        rng, subject = random.Random(seed), (TEA_SALE, DEPOSIT)[seed % 2]
        harness = await create_used_harness(AtolHarness, subject)
        for _ in range(6):
            harness.inject_fault(
                rng.choice(list(TaskFaultKind)),
                rng.choice([None, "sell", "cashIn", "getFnDocument", "getFnStatus"]),
                skip=rng.choice([0, 0, 1, 2]),
                seconds=rng.choice([0, 0, 0.5, 7]),
            )
        await assert_done_once_after_delays(harness, subject, should_restart=seed % 3)


async def test_a_request_that_arrives_after_its_404_cannot_sign():
    harness = AtolHarness()
    harness.inject_fault(TaskFaultKind.REQUEST_DELAYED, seconds=30)
    await harness.sign_sale()
    harness.advance_time(minutes=1)
    await harness.register.status()
    assert (len(harness.simulator.receipts), harness.simulator.executed["sell"]) == (1, 1)


async def test_a_blocked_queue_keeps_the_sale_in_doubt_and_collects_no_queries():
    harness = AtolHarness()
    harness.inject_fault(TaskFaultKind.LINK_LOST_AFTER, seconds=600)
    for _ in range(3):
        outcome = await harness.try_sign()
        assert (type(outcome), outcome.cause) == (InDoubt, Cause.LINK)
        with pytest.raises(RegisterError, match="cannot reach the register"):
            await harness.register.status()
    query_count = harness.simulator.executed["getFnInfo"]
    harness.advance_time(minutes=10)
    assert (await harness.sign_sale()).fiscal_sign == str(harness.simulator.receipts[0].sign)
    assert (harness.simulator.executed["sell"], harness.simulator.executed["getFnInfo"]) == (
        1,
        query_count + 1,
    )


async def test_a_marked_line_keeps_its_separator_and_permission():
    harness = AtolHarness()
    await harness.sign_sale(MILK_SALE)
    (line,) = harness.simulator.receipts[0].lines
    permission = f"UUID={PERMISSION['request_id']}&Time={PERMISSION['timestamp']}"
    assert (line.payment_object, "\x1d" in line.tags[2000]) == (33, True)
    assert line.tags == {
        2000: MILK_CODE,
        2003: "1",
        1262: "030",
        1263: "2023.11.21",
        1264: "1944",
        1265: permission,
    }


@pytest.mark.parametrize(
    ("sale_type", "fraction", "expected_status"),
    [("sale", "1/2", "2"), ("refund", None, "3"), ("refund", "1/2", "4")],
)
async def test_part_sales_and_refunds_have_their_status(sale_type, fraction, expected_status):
    harness, item = AtolHarness(), MILK_ITEM | {"marking": {"code": MILK_CODE, "fraction": fraction}}
    await harness.sign_sale(build_resolved_sale(type=sale_type, items=[item]))
    tags = harness.simulator.receipts[0].lines[0].tags
    assert (tags[2003], tags.get(1291)) == (expected_status, fraction)


async def test_a_rejected_code_refuses_the_sale_and_names_its_line_in_the_request():
    harness = AtolHarness()
    harness.simulator.runner.rejected_codes.add(MILK_CODE)
    split_item = build_sale_item("100.00", price="15.00", quantity=7, discount="5.00")
    tobacco = MILK_ITEM | {"marking": {"code": TOBACCO_CODE}}
    sale = build_resolved_sale(items=[split_item, tobacco, MILK_ITEM], payments=build_payments(card=580))
    outcome = await harness.try_sign(sale)
    assert (type(outcome), outcome.message.partition(":")[0]) == (Refused, "items.2.marking")
    assert not harness.simulator.executed["sell"]


async def test_a_code_that_cannot_be_checked_online_is_sold():
    harness = AtolHarness()
    harness.simulator.runner.is_marking_online = False
    assert (await harness.sign_sale(MILK_SALE)).fiscal_doc_number == 3


async def test_the_driver_signs_over_http_with_credentials_and_a_device_id():
    async def discard_intent(intent):
        pass

    simulator, transport = WebRequestsSimulator(credentials="кассир:secret", device_id="2"), HttpTransport()
    async with serve_web_requests(simulator) as url:
        addresses = [WebRequestsAddress(url, "2", "a:b"), WebRequestsAddress(url, "3", "кассир:secret")]
        addresses.append(WebRequestsAddress(url, "2", "кассир:secret"))
        denied, absent, signed = [
            await AtolRegister(transport, it).sign(MILK_SALE, discard_intent) for it in addresses
        ]
    await transport.aclose()
    assert "register_credentials" in denied.message
    assert "register_device_id" in absent.message
    assert signed.doc.fiscal_sign == str(simulator.receipts[0].sign)


async def test_an_independent_client_runs_a_shift_on_the_simulator(monkeypatch):
    def run_shift(url):
        client = WebClient(f"{url}/api/v2/requests", get_status_delay=0.001, log_fn=lambda *_: None)
        client.open_shift(operator={"name": "Кассир"})
        with pytest.raises(TaskError, match="'code': 83"):
            client.open_shift()
        position = {"type": "position", "name": "Чай", "price": 0.1, "quantity": 3, "amount": 0.3}
        sold = client.sell([position | {"tax": {"type": "vat10"}}], [{"type": "cash", "sum": 1}])
        results = sold + client.cash_in(50.5) + client.cash_out(0.5) + client.close_shift()
        return [task["result"] for task in results + client.get_shift_status()]

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    simulator = WebRequestsSimulator()
    async with serve_web_requests(simulator) as url:
        sold, _, withdrawn, closed, shift = await asyncio.to_thread(run_shift, url)
    assert (sold["fiscalParams"]["total"], withdrawn["counters"]["cashSum"]) == (0.3, 100_050.3)
    assert (closed["fiscalParams"]["receiptsCount"], shift["shiftStatus"]["state"]) == (1, "closed")
    assert simulator.receipts[0].payments == {"cash": 30}


async def test_a_summary_with_an_inexact_total_does_not_prove_the_sale_unsigned():
    harness = AtolHarness()
    harness.simulator.runner.keeps_only_summaries = True
    harness.inject_fault(TaskFaultKind.RESTART_AFTER)
    sale = build_resolved_sale(items=[build_sale_item("99.90")], payments=build_payments(cash=100))
    assert (str((await harness.sign_sale(sale)).total), len(harness.simulator.receipts)) == ("99.90", 1)
