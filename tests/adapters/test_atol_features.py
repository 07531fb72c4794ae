"""Marked goods, corrections, discounts, business buyers and agents' lines at ATOL Online."""

import json
from base64 import b64decode

import pytest

from tests.adapters.test_atol import call_receipt_endpoint, list_registrations, post_sale
from tests.domain.russia.sales import (
    AGENT_ITEM,
    CORRECTION,
    MILK_CODE,
    MILK_ITEM,
    TOBACCO_CODE,
    build_payments,
    build_sale_item,
)
from tests.services.scenario import sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import make_sale

pytestmark = sqlite_only

BUNS_ITEM = build_sale_item("100.00", price="15.00", quantity=7, discount="5.00")
UNPERMITTED_MILK_ITEM = MILK_ITEM | {"marking": {"code": MILK_CODE}}


@pytest.fixture
async def atol(harness):
    await harness.add_atol_account()
    harness.settings.verdict_wait_seconds = 0.3
    return harness.authorities.atol


async def register_sale(harness, key="order-17", **fields):
    response = await post_sale(harness, make_sale(buyer_contact="a@example.com") | fields, key)
    return await call_receipt_endpoint(harness, response)


async def load_payload(harness, receipt):
    uow = await harness.services.documents.find_document(TENANT, receipt["id"])
    return json.loads(uow.document.current.submission.payload)


def list_diagnostics(receipt, severity):
    return [(diagnostic["code"], diagnostic["field"]) for diagnostic in receipt[severity]]


async def test_a_marked_item_is_sent_with_its_separator_and_permission(harness, atol):
    receipt = await register_sale(harness, items=[MILK_ITEM])
    payload = await load_payload(harness, receipt)
    (item,) = payload["receipt"]["items"]

    assert (receipt["status"], receipt["warnings"]) == ("CLEARED", [])
    assert b64decode(item["mark_code"]["gs1m"]) == b"0104600000000008215aB'c<\x1d93dGVz"
    assert (item["payment_object"], item["planned_status"], payload["receipt"]["timezone"]) == (33, 1, 2)
    assert item["sectoral_item_props"] == [
        {
            "federal_id": "030",
            "date": "21.11.2023",
            "number": "1944",
            "value": "UUID=2ce10bdb-6510-4d37-be04-dd473b98c728&Time=1798880400000",
        }
    ]
    assert (payload["use_tspiot"], "permissive_mode" in payload) == (True, False)


async def test_parts_of_a_pack_and_other_code_formats_are_signed(harness, atol):
    half_pack = build_sale_item(60, marking={"code": MILK_CODE, "fraction": "1/2"})
    tobacco = build_sale_item(60, marking={"code": TOBACCO_CODE}, payment_object=2)
    fur = build_sale_item(60, marking={"code": "RU-430302-AAA0277031"})
    receipt = await register_sale(harness, items=[half_pack, half_pack, tobacco, fur])
    items = (await load_payload(harness, receipt))["receipt"]["items"]

    assert (receipt["status"], receipt["warnings"]) == ("CLEARED", [])
    assert (items[0]["mark_quantity"], items[0]["planned_status"]) == ({"numerator": 1, "denominator": 2}, 2)
    assert (items[2]["mark_code"], items[2]["payment_object"]) == ({"short": TOBACCO_CODE}, 31)
    assert items[3]["mark_code"] == {"fur": "RU-430302-AAA0277031"}


async def test_a_sold_code_is_refused_by_its_request_line_until_it_is_returned(harness, atol):
    await register_sale(harness, "first", items=[UNPERMITTED_MILK_ITEM])
    tobacco = build_sale_item(60, marking={"code": TOBACCO_CODE})
    refused = await register_sale(
        harness, items=[BUNS_ITEM, UNPERMITTED_MILK_ITEM, tobacco], payments=build_payments(card=400)
    )
    assert (refused["status"], len(atol.ledger())) == ("REJECTED", 1)
    assert list_diagnostics(refused, "errors")[:-1] == [("MARKING_REFUSED", "items.1.marking.code")]
    assert "Молоко was refused: Товар уже продан" in refused["error_message"]

    await register_sale(harness, "refund", type="refund", items=[UNPERMITTED_MILK_ITEM])
    await call_receipt_endpoint(harness, refused, "/retry")
    assert [booking["operation"] for booking in atol.ledger()] == ["sell", "sell_refund", "sell"]


async def test_a_code_that_the_register_refuses_rejects_the_sale(harness, atol):
    unsigned_item = build_sale_item(140, marking={"code": MILK_CODE.replace("93", "91")})
    receipt = await register_sale(harness, items=[BUNS_ITEM, unsigned_item])

    assert (receipt["status"], receipt["in_doubt"], atol.ledger()) == ("REJECTED", False, [])
    assert list_diagnostics(receipt, "errors")[0] == ("MARKING_REFUSED", "items.1.marking.code")


async def test_a_code_that_is_signed_with_a_negative_result_gives_a_warning(harness, atol):
    await register_sale(harness, "first", items=[MILK_ITEM])
    receipt = await register_sale(harness, items=[MILK_ITEM])
    assert list_diagnostics(receipt, "warnings") == [("MARKING_CHECK_FAILED", "items.0.marking.code")]


async def test_a_marking_check_that_times_out_is_repeated(harness, atol):
    atol.inject("driver_fail", code=421)
    receipt = await register_sale(harness, items=[MILK_ITEM])
    assert (receipt["status"], receipt["revision"], len(atol.ledger())) == ("CLEARED", 2, 1)


async def test_a_group_without_the_marking_module_still_signs_other_sales(harness, atol):
    atol.inject("error", code=42)
    marked_receipt = await register_sale(harness, "marked", items=[MILK_ITEM])
    assert (marked_receipt["status"], (await register_sale(harness))["status"]) == ("REJECTED", "CLEARED")


async def test_discounts_are_signed_as_prices_and_the_response_has_the_change(harness, atol):
    apples = build_sale_item("95.35", price="129.90", quantity="0.734", measure="kg")
    buns_receipt = await register_sale(harness, "buns", items=[BUNS_ITEM], payments=build_payments(cash=200))
    apples_receipt = await register_sale(
        harness, items=[apples], discount="0.35", payments=build_payments(cash=95)
    )
    items = (await load_payload(harness, buns_receipt))["receipt"]["items"]

    assert [(item["quantity"], item["price"]) for item in items] == [(4, 14.29), (3, 14.28)]
    assert (buns_receipt["change"], apples_receipt["change"]) == ("100.00", "0.00")
    assert [booking["total"] for booking in atol.ledger()] == ["100.00", "95.00"]


async def test_a_business_buyer_and_a_supplier_are_sent(harness, atol):
    receipt = await register_sale(
        harness,
        items=[AGENT_ITEM | {"agent_type": "other"}],
        buyer_name="ИП Иванов",
        buyer_inn="123654789507",
    )
    body = (await load_payload(harness, receipt))["receipt"]

    assert (receipt["status"], receipt["buyer_inn"]) == ("CLEARED", "123654789507")
    assert body["client"] == {"email": "a@example.com", "name": "ИП Иванов", "inn": "123654789507"}
    assert body["items"][0]["agent_info"] == {"type": "another"}
    assert body["items"][0]["supplier_info"] == {
        "inn": "1234567894",
        "name": 'ООО "Ферма"',
        "phones": ["+79001234567"],
    }


@pytest.mark.parametrize(
    ("sale_type", "operation"),
    [("sale_correction", "sell_correction"), ("refund_correction", "sell_refund_correction")],
)
async def test_a_correction_is_signed_once_with_its_basis(harness, atol, sale_type, operation):
    atol.inject("lose_answer")
    correction = CORRECTION | {
        "type": "instruction",
        "base_number": "12-34",
        "original_fiscal_sign": 2840555001,
    }
    receipt = await register_sale(harness, type=sale_type, correction=correction)
    await harness.run_due_work(seconds=10)
    receipt = await call_receipt_endpoint(harness, receipt)
    body = (await load_payload(harness, receipt))["correction"]

    assert [booking["operation"] for booking in atol.ledger()] == [operation]
    assert (receipt["fiscal_doc"]["is_correction"], receipt["warnings"]) == (True, [])
    assert body["correction_info"] == {
        "type": "instruction",
        "base_date": "02.01.2026",
        "base_number": "12-34",
    }
    assert body["additional_check_props"] == "2840555001"


async def test_a_correction_of_a_future_day_is_rejected(harness, atol):
    sale = make_sale(type="sale_correction", correction=CORRECTION | {"base_date": "2099-01-01"})
    response = await post_sale(harness, sale)
    assert (response.status, response["detail"][0]["loc"]) == (422, ["body", "correction", "base_date"])


async def test_a_sale_that_first_reaches_atol_on_a_later_day_is_a_correction(harness, atol):
    await harness.stop_authorities()
    receipt = await register_sale(harness)
    await harness.restart_authorities()
    atol.inject("lose_answer")
    await harness.run_due_work(days=1)
    await harness.run_due_work(days=1)
    receipt = await call_receipt_endpoint(harness, receipt)

    assert [booking["operation"] for booking in atol.ledger()] == ["sell_correction"]
    assert (receipt["type"], receipt["fiscal_doc"]["is_correction"]) == ("sale", True)
    assert receipt["warnings"][0]["code"] == "SIGNED_AS_CORRECTION"
    assert receipt["sold_at"][:10] in receipt["warnings"][0]["message"]


async def test_a_sale_that_may_have_arrived_in_time_is_resent_unchanged(harness, atol):
    atol.inject("lose_answer")
    receipt = await register_sale(harness)
    await harness.run_due_work(days=1)
    receipt = await call_receipt_endpoint(harness, receipt)

    assert ([booking["operation"] for booking in atol.ledger()], receipt["warnings"]) == (["sell"], [])
    assert "is_correction" not in receipt["fiscal_doc"]
    assert len(list_registrations(atol)) > 1


@pytest.mark.parametrize(
    ("payment_type", "expected"), [("card", [("NO_BUYER_CONTACT", "buyer_contact")]), ("cash", [])]
)
async def test_an_online_payment_without_a_contact_is_signed_with_a_warning(
    harness, atol, payment_type, expected
):
    receipt = await register_sale(harness, buyer_contact=None, payments=build_payments(**{payment_type: 240}))
    assert (receipt["status"], list_diagnostics(receipt, "warnings")) == ("CLEARED", expected)
