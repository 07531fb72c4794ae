"""How reports count corrections, settled prepayments, agents' lines and other companies' receipts."""

import io
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest

from projections.report import calculate_total_rows
from services.accounts import OfdAccount
from services.maintenance.archive import export_archive, verify_archive
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from services.seller_inns import save_seller_inns
from tests.adapters.test_atol import post_sale
from tests.domain.russia.sales import AGENT_ITEM, CORRECTION, TEA_ITEM, build_payments, build_sale_item
from tests.services.scenario import ALL_DOCUMENTS, sqlite_only
from tests.support.harness import TENANT
from tests.support.samples import ISSUED_AT, make_sale
from tests.web.api.test_edge_intake import ShopClient, make_fiscal_doc, make_upload

pytestmark = sqlite_only

OTHER_INN = "123654789507"
GOODS = [build_sale_item(1220), build_sale_item(1100, vat_rate=10)]


@pytest.fixture
async def shop(harness):
    return ShopClient(harness, await harness.add_device())


async def upload_signed_sale(shop, number, fiscal_doc_fields=None, **fields):
    sale = make_sale(**fields)
    total = sum(Decimal(payment["amount"]) for payment in sale["payments"])
    fiscal_doc = make_fiscal_doc(number, total=f"{total:.2f}", **fiscal_doc_fields or {})
    upload = make_upload(number, fiscal_doc, sale=sale, ofd_acknowledged=True)
    assert await shop.send_and_get_outcomes(upload) == ["stored"]
    await shop.harness.run_due_work()
    return await shop.get_receipt(number)


def build_prepayment_fields(amounts_by_rate):
    items = [
        build_sale_item(amount, vat_rate=rate, payment_method="prepayment")
        for rate, amount in amounts_by_rate.items()
    ]
    return {"items": items, "payments": build_payments(card=sum(amounts_by_rate.values()))}


def build_settlement_fields(items, prepaid, receipt_id):
    payments = build_payments(prepayment=prepaid, card=sum(item["total"] for item in items) - prepaid)
    return {"items": items, "payments": payments, "prepayment_receipts": [receipt_id]}


async def sum_accepted_by_rate(harness, document_filter=ALL_DOCUMENTS):
    rows = await build_report(harness.store, document_filter)
    return {row.rate: (row.accepted_total, row.accepted_vat) for row in rows}


def list_warning_codes(receipt):
    return [warning["code"] for warning in receipt["warnings"]]


@pytest.mark.parametrize(
    ("prepayment", "items", "prepaid", "expected"),
    [
        pytest.param({"22/122": 1220}, GOODS, 1220, {"22%": (1220, 220), "10%": (1100, 100)}, id="one rate"),
        pytest.param(
            {"22/122": 610, "10/110": 110},
            GOODS,
            720,
            {"22%": (1220, 220), "10%": (1100, 100)},
            id="two rates",
        ),
        pytest.param({"20/120": 600}, GOODS[:1], 600, {"22%": (1220, 220), "20%": (0, 0)}, id="another rate"),
        pytest.param(
            {"22/122": 1220, "10/110": 550},
            GOODS[:1],
            1220,
            {"22%": (1220, 220), "10%": (550, 50)},
            id="partial delivery",
        ),
    ],
)
async def test_a_settled_prepayment_is_subtracted_at_its_own_rates(
    harness, shop, prepayment, items, prepaid, expected
):
    first = await upload_signed_sale(shop, 1, **build_prepayment_fields(prepayment))
    second = await upload_signed_sale(shop, 2, **build_settlement_fields(items, prepaid, first["receipt_id"]))
    assert (await sum_accepted_by_rate(harness), second["warnings"]) == (expected, [])


async def test_an_online_sale_settles_a_prepayment(harness):
    await harness.add_atol_account()
    first = await post_sale(harness, make_sale(**build_prepayment_fields({"22/122": 610})), "prepayment")
    await post_sale(harness, make_sale(**build_settlement_fields(GOODS, 610, first["receipt_id"])))
    assert await sum_accepted_by_rate(harness) == {"22%": (1220, 220), "10%": (1100, 100)}


async def test_a_sale_waits_for_the_upload_of_its_prepayment(harness, shop):
    await upload_signed_sale(shop, 2, **build_settlement_fields(GOODS, 610, str(UUID(int=1))))
    await upload_signed_sale(shop, 1, **build_prepayment_fields({"22/122": 610}))
    await harness.run_due_work(hours=7)
    assert await sum_accepted_by_rate(harness) == {"22%": (1220, 220), "10%": (1100, 100)}


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_receipt_that_is_no_prepayment_leaves_the_rate_unknown(harness, shop, is_stored):
    if is_stored:
        await upload_signed_sale(shop, 1)
    await upload_signed_sale(shop, 2, **build_settlement_fields(GOODS, 610, str(UUID(int=1))))
    await harness.run_due_work(hours=25)

    assert list_warning_codes(await shop.get_receipt(2)) == [
        "PREPAYMENT_NOT_FOUND",
        "PREPAYMENT_RATE_UNKNOWN",
    ]
    assert (await sum_accepted_by_rate(harness))["not stated"] == (-610, None)
    (total_row,) = calculate_total_rows(await build_report(harness.store, ALL_DOCUMENTS))
    assert total_row.accepted_vat is None


async def test_an_export_with_a_correction_and_a_settled_prepayment_verifies(harness, shop):
    await upload_signed_sale(shop, 1, **build_prepayment_fields({"22/122": 610}))
    await upload_signed_sale(shop, 2, **build_settlement_fields(GOODS, 610, str(UUID(int=1))))
    await upload_signed_sale(shop, 3, {"is_correction": True}, type="sale_correction", correction=CORRECTION)
    archive = io.BytesIO()
    await export_archive(harness.store, [ALL_DOCUMENTS], archive, harness.clock())

    verification, _ = verify_archive(io.BytesIO(archive.getvalue()), harness.store.kinds)
    assert (verification.errors, verification.documents) == ([], 3)


async def test_an_agents_line_adds_no_vat(harness, shop):
    await upload_signed_sale(shop, 1, items=[TEA_ITEM, AGENT_ITEM], payments=build_payments(card=480))
    assert await sum_accepted_by_rate(harness) == {"22%": (240, Decimal("43.28")), "agent": (240, 0)}


async def test_corrections_count_on_the_day_that_they_correct(harness, shop):
    flag, correction = {"is_correction": True}, CORRECTION | {"base_date": "2026-01-31"}
    wrong_items, right_items = [build_sale_item(110)], [build_sale_item(110, vat_rate=10)]
    fields = {"correction": correction, "payments": build_payments(card=110)}
    await upload_signed_sale(shop, 1, flag, type="refund_correction", items=wrong_items, **fields)
    await upload_signed_sale(shop, 2, flag, type="sale_correction", items=right_items, **fields)
    late_receipt = await upload_signed_sale(shop, 3, flag)

    january = DocumentFilter(TENANT, "SANDBOX", date_to=date(2026, 1, 31))
    assert await sum_accepted_by_rate(harness, january) == {
        "22%": (-110, Decimal("-19.84")),
        "10%": (110, 10),
    }
    rows = await build_report(harness.store, ALL_DOCUMENTS)
    assert [(row.day, row.accepted_total) for row in rows][2:] == [(ISSUED_AT[:10], 240)]
    assert list_warning_codes(late_receipt) == ["SIGNED_AS_CORRECTION"]


@pytest.mark.parametrize(
    ("ofd_type", "expected_status"), [("RECEIPT_CORRECTION", "CLEARED"), ("TICKET", "REJECTED")]
)
async def test_the_ofd_must_have_a_correction_as_a_correction(harness, shop, ofd_type, expected_status):
    await harness.services.accounts.save_account(TENANT, "SANDBOX", OfdAccount("sandbox-ofd-key"))
    harness.authorities.ofd.receive(make_fiscal_doc() | {"type": ofd_type, "operation": 2})
    receipt = await upload_signed_sale(
        shop, 1, {"is_correction": True}, type="refund_correction", correction=CORRECTION
    )
    assert receipt["status"] == expected_status


@pytest.mark.parametrize("has_atol_account", [False, True])
async def test_shops_of_several_inns_are_counted_by_default(harness, shop, has_atol_account):
    if has_atol_account:
        await harness.add_atol_account()
    other_shop = ShopClient(harness, await harness.add_device("shop-2"))
    receipts = [
        await upload_signed_sale(shop, 1),
        await upload_signed_sale(other_shop, 2, {"inn": OTHER_INN}),
    ]
    assert [receipt["status"] for receipt in receipts] == ["CLEARED", "CLEARED"]
    rows = await build_report(harness.store, ALL_DOCUMENTS)
    assert [row.accepted_total for row in rows] == [240, 240]


@pytest.mark.parametrize("has_list", [False, True])
async def test_a_receipt_under_another_inn_is_not_counted_until_the_inn_is_added(harness, shop, has_list):
    if has_list:
        await save_seller_inns(harness.store.records, TENANT, "SANDBOX", ["1234567894"])
    else:
        await upload_signed_sale(shop, 1)
    receipt = await upload_signed_sale(shop, 2, {"inn": OTHER_INN})
    assert (receipt["status"], receipt["errors"][0]["code"]) == ("REJECTED", "SIGNED_INN_DIFFERS")
    assert (await sum_accepted_by_rate(harness))["22%"][0] == (0 if has_list else 240)

    await save_seller_inns(harness.store.records, TENANT, "SANDBOX", ["1234567894", OTHER_INN])
    await harness.send_request("POST", f"/api/v1/receipts/{receipt['receipt_id']}/retry")
    await harness.run_due_work()
    assert (await shop.get_receipt(2))["status"] == "CLEARED"
