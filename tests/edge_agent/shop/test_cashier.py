"""Tests of the cashier's day through the agent's HTTP API, on both drivers."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest

from edge_agent.cashier import CashierService
from edge_agent.register import RegisterError
from edge_agent.settings import EdgeSettings
from edge_agent.storage.operator_actions import ManualFiscalDocument, mark_signed
from fiscalflow.runtime.edge import serve_agent
from simulators.register import DriveDocumentType, RegisterFaultKind
from tests.domain.russia.sales import MILK_ITEM, build_payments, build_sale_item, build_sale_json
from tests.edge_agent.register.drivers import HARNESS_CLASSES, SimulatedCrash
from tests.edge_agent.register.test_contract import DEPOSIT
from tests.edge_agent.shop.harness import ShopHarness, connect_pos

APPLES = {"name": "Яблоки", "price": "129.90", "quantity": "0.734", "total": "95.35", "vat_rate": 10}
CASH_REFUND = {"type": "refund", "items": [build_sale_item(500)], "payments": build_payments(cash=500)}


class DriverShop(ShopHarness):
    """A shop whose register, clock and link are those of a `DriverHarness`."""

    def __init__(self, directory, link):
        self.link = link
        start_time = link.time
        super().__init__(directory)
        self.time, self.simulator, self.machine = start_time, link.simulator, link.machine

    @property
    def time(self):
        return self.link.time

    @time.setter
    def time(self, value):
        self.link.time = value

    def create_register(self):
        return self.link.create_driver()

    async def run_worker(self, **elapsed):
        self.advance_clock(**elapsed)
        await self.agent.signing_worker.run_cycle()

    def list_document_kinds(self):
        return [document.kind.name for document in self.simulator.documents[1:]]


@pytest.fixture(params=HARNESS_CLASSES)
def driver_name(request):
    return request.param


@pytest.fixture
async def open_shop(tmp_path, driver_name):
    shops = []

    async def open_shop(**model):
        shops.append(shop := DriverShop(tmp_path, HARNESS_CLASSES[driver_name](**model)))
        await shop.restart()
        return shop

    yield open_shop
    for shop in shops:
        await shop.close()


async def post_json(pos, path, key="key", **body):
    return await pos.post(path, data=json.dumps(body), Idempotency_Key=key)


async def test_a_day_from_the_float_to_the_z_report(open_shop):
    shop = await open_shop(opening_cash=0)
    buns = build_sale_item("100.00", price="15.00", quantity=7, discount="5.00")
    async with shop.serve_api() as pos:
        opened = [await post_json(pos, "open_shift", cashier="Кассир") for _ in range(2)]
        deposits = [await post_json(pos, "cash_in", amount=amount) for amount in ("1000", 1000.0, 5)]
        sold = await pos.post_sale("buns", build_sale_json(items=[buns], payments=build_payments(cash=200)))
        weighed = build_sale_json(
            items=[APPLES | {"measure": "kg"}], payments=build_payments(cash=95), discount="0.35"
        )
        assert (await pos.post_sale("apples", weighed))["fiscal_doc"]["total"] == 95
        short = await post_json(pos, "cash_out", "short", amount=5000)
        withdrawn = await post_json(pos, "cash_out", "collection", amount="195.00")
        shift, x_report = await pos.get("/v1/kkt/shift"), await pos.post("x_report")
        z_reports = [await post_json(pos, "z_report", cashier="Старший") for _ in range(2)]
        assert (await pos.post("open_drawer")).status == 200

    assert [(it["was_open"], it["shift"]["fiscal_doc_number"]) for it in opened] == [(False, 2), (True, 2)]
    assert [it.status for it in (*deposits, short)] == [200, 200, 409, 409]
    assert (deposits[1]["cash_in_drawer"], withdrawn["cash_in_drawer"]) == ("1000.00", "1000.00")
    assert (sold["change"], shop.machine.memory.cash_movements) == ("100.00", [1000_00, -195_00])
    assert [(line.price, line.quantity // 10**6) for line in shop.simulator.receipts[0].lines] == [
        (1429, 4),
        (1428, 3),
    ]
    assert (shift["is_open"], shift["cash_in_drawer"], shift["sales"]["cash"]) == (True, "1000.00", "195.00")
    assert x_report["totals"] == json.loads(shift.body)
    assert z_reports[0]["totals"] == z_reports[1]["totals"] == x_report["totals"] | {"is_open": False}
    assert [document.tags for document in shop.simulator.documents[1::3]] == [
        {1021: "Кассир"},
        {1021: "Старший"},
    ]


async def test_an_invalid_body_names_its_field_and_changes_nothing(open_shop):
    shop = await open_shop()
    cases = [("cash_in", "k", {"amount": amount}, "amount") for amount in (0, -1, "1,5", "0.001")]
    cases += [("cash_out", "", {"amount": 1}, "Idempotency-Key"), ("z_report", "", {"casier": "А"}, "casier")]
    cases += [("open_shift", "", {"cashier_inn": "123654789507"}, "cashier_inn")]
    async with shop.serve_api() as pos:
        for path, key, body, field in cases:
            response = await post_json(pos, path, key, **body)
            assert (response.status, response["detail"][0]["loc"][-1]) == (422, field)
    assert shop.list_document_kinds() == []


async def test_marked_goods_are_signed_on_atol_and_refused_on_shtrih(open_shop, driver_name):
    shop = await open_shop()
    async with shop.serve_api() as pos:
        response = await pos.post_sale("milk", build_sale_json(items=[MILK_ITEM]))
    if driver_name == "atol":
        assert response["status"] == "printed"
    else:
        (error,) = response["detail"]
        assert (error["loc"], "TS PIoT" in error["msg"]) == (["body", "items", 0, "marking"], True)


async def test_a_cash_move_survives_a_kill_at_any_exchange(open_shop):
    shop = await open_shop()
    link = shop.link
    for index in range(200):
        link.exchange_count, link.disconnect_after = 0, index
        link.direction, link.should_crash = "from the register", True
        buffered = await CashierService(shop.agent).move_cash(str(index), DEPOSIT, wait=False)
        with suppress(SimulatedCrash):
            await shop.run_worker()
        was_killed, link.disconnect_after = link.exchange_count > index, None
        await shop.restart()
        await shop.run_worker()
        assert shop.agent.signing_worker.cash_queue.reload_move(buffered).state == "recorded"
        assert len(shop.machine.memory.cash_movements) == index + 1
        if not was_killed:
            return
    raise AssertionError("the sweep did not reach the last exchange")


async def test_the_shift_is_not_closed_while_a_cash_move_is_in_doubt(open_shop):
    shop = await open_shop()
    shop.link.cut_power_after("cash_in", 60)
    service = CashierService(shop.agent)
    await service.move_cash("float", DEPOSIT, wait=False)
    await shop.run_worker()
    shop.advance_clock(hours=25)
    with pytest.raises(RegisterError, match="cash move is not resolved"):
        await service.open_shift(None)
    await shop.sign_sale()
    assert (await service.move_cash("float", DEPOSIT, wait=False)).state == "recorded"
    assert shop.machine.memory.cash_movements == [500_00]


async def test_a_refund_above_the_drawer_leaves_the_shift_closed_until_a_deposit(open_shop):
    shop = await open_shop(opening_cash=100_00)
    service = CashierService(shop.agent)
    await service.open_shift(None)
    refund = await shop.sign_sale(**CASH_REFUND)
    async with shop.serve_api() as pos:
        assert (await pos.post("z_report"))["unsigned"] == 1
    for _ in range(3):
        await shop.run_worker(seconds=65)
    assert (shop.list_document_kinds(), shop.machine.cancelled_receipt_count) == (
        ["SHIFT_OPEN", "SHIFT_CLOSE"],
        0,
    )

    await service.move_cash("float", DEPOSIT, wait=False)
    await shop.run_worker()
    assert (shop.get_receipt(refund["receipt_id"])["status"], len(shop.document_numbers), shop.alerts) == (
        "printed",
        1,
        {},
    )


async def test_a_failing_sale_does_not_reopen_a_closed_shift_even_after_a_restart(open_shop):
    shop = await open_shop()
    await shop.sign_sale()
    for _ in range(5):
        shop.link.inject_unknown_error()
    waiting = await shop.sign_sale()
    async with shop.serve_api() as pos:
        await pos.post("z_report")
    await shop.restart()
    await shop.run_worker(minutes=5)
    assert shop.list_document_kinds()[-1] == "SHIFT_CLOSE"
    assert "shift was closed" in shop.alerts["register_stopped"]

    shop.simulator.faults.clear()
    await shop.sign_sale()
    assert (shop.get_receipt(waiting["receipt_id"])["status"], shop.alerts) == ("printed", {})


async def test_a_sale_that_alone_meets_an_unknown_error_is_refused(open_shop):
    shop = await open_shop()
    shop.link.inject_unknown_error()
    failing, other = await shop.sign_sale(), await shop.sign_sale()
    shop.link.inject_unknown_error()
    await shop.run_worker(seconds=61)
    assert (other["status"], shop.get_receipt(failing["receipt_id"])["status"]) == ("printed", "refused")


async def test_a_refused_unit_refuses_that_sale_alone(open_shop):
    shop = await open_shop(refused_units=(255,))
    apples = await shop.sign_sale(items=[APPLES], payments=build_payments(card="95.35"))
    assert (apples["status"], "measure" in apples["message"]) == ("refused", True)
    assert ((await shop.sign_sale())["status"], shop.machine.cancelled_receipt_count <= 1) == (
        "printed",
        True,
    )


async def test_a_receipt_is_reprinted_after_a_power_cut(open_shop):
    shop = await open_shop()
    shop.link.cut_power_after("sale", 15)
    id = (await shop.sign_sale())["receipt_id"]
    await shop.run_worker(seconds=15)
    refused = await shop.enqueue_sale(
        **CASH_REFUND | {"payments": build_payments(cash=10**6), "items": [build_sale_item(10**6)]}
    )
    assert shop.get_receipt(id)["paper"] == "unknown"
    async with shop.serve_api() as pos:
        assert (await pos.post(f"receipt/{id}/reprint"))["paper"] == "reprinted"
        assert [(await pos.post(f"receipt/{other}/reprint")).status for other in (refused.id, "none")] == [
            409,
            404,
        ]
    assert (shop.document_numbers, shop.machine.copied_numbers) == ([3], [3])


async def test_a_z_report_mentions_the_paper(open_shop):
    shop = await open_shop()
    await shop.sign_sale()
    shop.link.end_paper_during("z_report")
    async with shop.serve_api() as pos:
        report = await pos.post("z_report")
    assert (report["status"], report["paper"], "paper" in report["message"]) == ("closed", "pending", True)


@pytest.mark.parametrize(
    ("sold_hour", "delay_hours", "host_skew_hours", "is_correction"),
    [(9, 14, 0, False), (23.5, 0.75, 0, False), (23.5, 1.25, 0, True), (9, 0, 48, False)],
)
async def test_only_a_sale_that_is_late_and_on_a_later_day_becomes_a_correction(
    open_shop, sold_hour, delay_hours, host_skew_hours, is_correction
):
    shop = await open_shop()
    shop.advance_clock(hours=sold_hour - 9)
    receipt = await shop.enqueue_sale("tea")
    shop.host_skew = timedelta(hours=host_skew_hours)
    shop.link.get_time = shop.timing.now  # The driver measures the drift against the host's clock.
    await shop.restart()
    await shop.run_worker(hours=delay_hours)
    (signed,), view = shop.simulator.receipts, await shop.sign_sale("tea")
    assert (view["receipt_id"], bool(view["fiscal_doc"].is_correction)) == (receipt.id, is_correction)
    assert signed.tags == ({1173: "0", 1178: "2027-01-02"} if is_correction else {})


@pytest.mark.parametrize("direction", ["to the register", "from the register"])
async def test_a_sale_in_doubt_overnight_is_a_correction_only_if_it_was_unsigned(open_shop, direction):
    shop = await open_shop()
    link, receipt = shop.link, await shop.enqueue_sale()
    store_intent = shop.agent.signing_worker.queue.store_intent

    async def store_intent_and_disconnect(*arguments):
        await store_intent(*arguments)
        link.disconnect_after, link.direction = link.exchange_count + hasattr(link, "transfer"), direction

    shop.agent.signing_worker.queue.store_intent = store_intent_and_disconnect
    await shop.run_worker()
    link.disconnect_after = None
    await shop.restart()
    await shop.run_worker(hours=20)
    (signed,), doc = shop.simulator.receipts, shop.get_receipt(receipt.id)["fiscal_doc"]
    assert (
        bool(doc.is_correction)
        == (signed.kind is DriveDocumentType.CORRECTION)
        == (direction == "to the register")
    )


async def test_the_agent_is_bound_to_the_inn_of_its_register(open_shop):
    shop = await open_shop()
    await shop.sign_sale()
    waiting = await shop.enqueue_sale()
    shop.link.replace_register(inn="7707083893", drive_serial="9999078900000002")
    await shop.restart()
    await shop.run_worker()
    assert (len(shop.link.simulator.documents), list(shop.alerts)) == (1, ["wrong_register"])

    shop.link.simulator = shop.simulator
    await shop.run_worker()
    assert (shop.get_receipt(waiting.id)["status"], shop.alerts) == ("printed", {})


@pytest.mark.parametrize(
    ("language", "expected_texts"),
    [
        (None, ["Чек пробит и напечатан.", "Сумма", "недостаточно"]),
        ("en", ["Signed and printed.", "An amount", "too little"]),
    ],
)
async def test_a_sandbox_of_each_driver_responds_in_the_configured_language(
    tmp_path, driver_name, language, expected_texts
):
    options = {"language": language} if language else {}
    settings = EdgeSettings(data=tmp_path / "data", port=0, register_driver=driver_name, **options)
    async with serve_agent(settings, sandbox=True) as url, connect_pos(url) as pos:
        sold, invalid = await pos.post_sale(), await post_json(pos, "cash_in", amount=0)
        short = await post_json(pos, "cash_out", amount=10**6)
    assert (sold["status"], invalid["detail"][0]["type"], short["status"]) == (
        "printed",
        "greater_than",
        "refused",
    )
    texts = sold["message"], invalid["detail"][0]["msg"], short["detail"]
    assert [expected in text for expected, text in zip(expected_texts, texts, strict=True)] == [True] * 3, (
        texts
    )


async def test_a_sandbox_is_out_of_paper_while_the_no_paper_file_exists(tmp_path, driver_name):
    settings = EdgeSettings(
        data=tmp_path, port=0, register_driver=driver_name, language="en", watch_seconds=0.05
    )
    no_paper_path = tmp_path / "register" / "no-paper"
    async with serve_agent(settings, sandbox=True) as url, connect_pos(url) as pos:
        no_paper_path.touch()
        buffered = await pos.post_sale()
        no_paper_path.unlink()
        signed = await pos.poll_until(
            f"/v1/kkt/receipt/{buffered['receipt_id']}", lambda receipt: receipt["status"] == "printed"
        )
    assert (buffered["status"], "paper" in buffered["message"]) == ("buffered", True)
    assert (signed["fiscal_doc"]["receipt_number"], signed["paper"]) == (1, "printed")


async def test_a_cash_move_that_cannot_be_resolved_raises_an_alert_until_the_next(open_shop):
    shop = await open_shop()
    service = CashierService(shop.agent)
    shop.link.cut_power_after("cash_in", 60)
    await service.move_cash("first", DEPOSIT, wait=False)
    await shop.run_worker()
    shop.machine.close_shift({})
    await shop.run_worker(seconds=60)
    assert (await service.move_cash("first", DEPOSIT, wait=False)).state == "unknown"
    assert list(shop.alerts) == ["cash_move_unknown"]
    await service.move_cash("second", DEPOSIT, wait=False)
    await shop.run_worker()
    assert (shop.alerts, len(shop.machine.memory.cash_movements)) == ({}, 2)


async def test_reports_work_on_firmware_that_refuses_the_totals(tmp_path):
    shop = ShopHarness(tmp_path)
    await shop.restart()
    await shop.sign_sale()
    for _ in range(2):
        shop.inject_fault(RegisterFaultKind.ERROR_BEFORE, 0x1A, error=0x37)
    async with shop.serve_api() as pos:
        reports = [await pos.post(path) for path in ("x_report", "z_report")]
    await shop.close()
    assert [(report["status"], report["totals"]) for report in reports] == [
        ("printed", None),
        ("closed", None),
    ]


async def test_a_late_sale_that_ffd_1_05_cannot_correct_is_refused_with_the_reason(open_shop):
    shop = await open_shop(ffd="1.05")
    receipt = await shop.enqueue_sale()
    await shop.run_worker(days=1)
    view = shop.get_receipt(receipt.id)
    assert (view["status"], "from an earlier day" in view["message"]) == ("refused", True)
    assert "sale_refused" in shop.alerts

    signed_at = shop.time.replace(tzinfo=None)
    document = ManualFiscalDocument(9, 77, signed_at, 1, "0000000001012345", "1234567894", "9" * 16, 2)
    await mark_signed(shop.buffer, receipt.id, document, "Corrected on the register")
    view = shop.get_receipt(receipt.id)
    assert (view["status"], view["fiscal_doc"].is_correction) == ("printed", True)
    assert "sale_refused" not in shop.alerts
