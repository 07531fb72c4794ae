"""Tests of the accounting report's totals and CSV output."""

import csv
import io
from datetime import date, timedelta
from decimal import Decimal

import pytest

from domain.errors import CommandError
from projections.report import ReportRow, calculate_total_rows, render_csv
from services.actions import Action, apply_action
from services.document_reader import load_document
from services.maintenance.archive import export_archive
from services.queries.report import build_report
from services.queries.search import DocumentFilter
from tests.services.scenario import (
    ALL_DOCUMENTS,
    SHOP,
    create_retrying_invoice,
    post_invoice,
    run_day_scenario,
    sqlite_only,
    upload_receipts,
)
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import (
    ISSUED_AT,
    make_line_item,
    make_sale,
    make_simplified_invoice,
    make_standard_invoice,
)
from tests.web.api.test_edge_intake import make_fiscal_doc, make_upload

STATES = ("accepted", "rejected", "pending", "in_doubt")


async def post_sale(harness, key, body):
    response = await harness.send_request(
        "POST", "/api/v1/receipts", body, headers={"Idempotency-Key": key, "Prefer": "respond-async"}
    )
    assert response.status == 202, response.body


def build_item(total, vat_rate, **overrides):
    return {"name": "Чай", "price": total, "quantity": 1, "total": total, "vat_rate": vat_rate} | overrides


def build_payments(**amounts):
    return [{"type": kind, "amount": amount} for kind, amount in amounts.items()]


def calculate_net_sum(ledger, field, is_negative):
    return sum(Decimal(booking[field]) * (-1 if is_negative(booking) else 1) for booking in ledger)


async def test_the_totals_equal_the_authorities_ledgers_after_a_run_with_faults(harness):
    await harness.add_atol_account()
    atol = harness.authorities.atol
    for fault in ("lose_answer", "down"):
        atol.inject(fault, on="register")
    await post_sale(
        harness,
        "1",
        make_sale(
            items=[build_item("122.00", 22), build_item("55.00", 10)], payments=build_payments(card="177.00")
        ),
    )
    await post_sale(
        harness,
        "2",
        make_sale(type="refund", items=[build_item("61.00", 22)], payments=build_payments(card="61.00")),
    )
    for _ in range(4):
        await harness.run_due_work(seconds=91)
    ids = await run_day_scenario(harness)
    await harness.enqueue_invoice(make_standard_invoice("ONLY-A-ROW"))

    rows = await build_report(harness.store, ALL_DOCUMENTS)
    for row in rows:
        assert row.received == sum(getattr(row, state) for state in STATES)
        assert row.received_total == sum(getattr(row, f"{state}_total") for state in STATES)
    invoices, _ = calculate_total_rows(rows)
    assert [getattr(invoices, name) for name in ("received", *STATES)] == [8, 4, 1, 2, 1]
    assert (invoices.rejected_total, invoices.pending_total, invoices.in_doubt_total) == (805, 1610, 805)

    await apply_action(
        harness.services.documents, TENANT, "SANDBOX", ids["in_doubt"], Action("booked", "auditor", "Portal")
    )
    await harness.run_due_work(hours=2)
    usd_fields = {"currency": "USD", "exchange_rate": "3.75"}
    # Converted separately, the VAT of these two rates would be 0.01 SAR more than in the signed XML.
    lines = [
        make_line_item(quantity=1, unit_price="100.40"),
        make_line_item(quantity=1, unit_price="1.20", tax_rate=5),
    ]
    await post_invoice(harness, make_standard_invoice("DOLLARS", line_items=lines, **usd_fields))
    credit = {"invoice_type": "381", "original_invoice_number": "DOLLARS", "reason": "Returned"}
    await post_invoice(
        harness,
        make_standard_invoice(
            "BACK", line_items=[make_line_item(quantity=1, unit_price="20")], **credit, **usd_fields
        ),
    )
    rows, ledger = await build_report(harness.store, ALL_DOCUMENTS), harness.zatca.ledger()
    sar, usd, _ = calculate_total_rows(rows)
    assert sar.accepted + usd.accepted == len(ledger) == 9
    for report_field, ledger_field in (("accepted_total", "total"), ("accepted_vat_in_tax_currency", "tax")):
        ledger_sum = calculate_net_sum(ledger, ledger_field, lambda booking: booking["invoice_type"] == "381")
        assert getattr(sar, report_field) + getattr(usd, report_field) == ledger_sum
    assert (usd.accepted_vat, usd.accepted_vat_in_tax_currency) == (Decimal("12.12"), Decimal("45.45"))
    assert sar.accepted_vat == sar.accepted_vat_in_tax_currency
    assert sum(row.accepted_total for row in rows if row.rate == "0%") == 200

    online = [row for row in rows if row.location == "POS-001"]
    assert {row.rate: (row.accepted_net, row.accepted_vat) for row in online} == {
        "22%": (50, 11),
        "10%": (50, 5),
    }
    (total,) = calculate_total_rows(online)
    assert total.accepted == len(atol.ledger()) == 2
    assert total.accepted_total == calculate_net_sum(
        atol.ledger(), "total", lambda booking: "refund" in booking["operation"]
    )


@sqlite_only
async def test_prepayments_count_once_and_currencies_stay_apart(harness):
    await post_invoice(
        harness, make_standard_invoice("ADVANCE", invoice_type="386", line_items=[make_line_item(quantity=1)])
    )
    advance = {"invoice_number": "ADVANCE", "invoice_date": ISSUED_AT, "tax_rate": 15}
    await post_invoice(
        harness,
        make_standard_invoice(
            "FINAL", prepayments=[advance | {"taxable_amount": "350.00", "tax_amount": "52.50"}]
        ),
    )
    await post_invoice(harness, make_standard_invoice("DOLLARS", currency="USD", exchange_rate="3.75"))
    sales = [
        make_sale(
            items=[build_item("122.00", "22/122", payment_method="prepayment")],
            payments=build_payments(card="122.00"),
        ),
        make_sale(
            items=[build_item("244.00", 22)], payments=build_payments(prepayment="122.00", card="122.00")
        ),
        make_sale(
            items=[build_item("110.00", 10, payment_method="credit")],
            payments=build_payments(credit="110.00"),
        ),
        make_sale(
            items=[build_item("110.00", "none", payment_method="credit_payment")],
            payments=build_payments(card="110.00"),
        ),
    ]
    await upload_receipts(
        harness,
        *(
            make_upload(
                number,
                make_fiscal_doc(number, total=body["items"][0]["total"]),
                sale=body,
                ofd_acknowledged=True,
            )
            for number, body in enumerate(sales, 1)
        ),
    )
    await harness.run_due_work()

    rows = await build_report(harness.store, ALL_DOCUMENTS)
    assert [
        (row.currency, row.rate, row.accepted, row.accepted_total, row.accepted_vat, row.counted_earlier)
        for row in rows
    ] == [
        ("SAR", "15%", 2, 805, 105, Decimal("402.50")),
        ("USD", "15%", 1, 805, 105, 0),
        ("RUB", "10%", 1, 110, 10, 0),
        ("RUB", "22%", 2, 244, 44, 122),
        ("RUB", "no VAT", 1, 0, 0, 110),
    ]
    assert [total.currency for total in calculate_total_rows(rows)] == ["SAR", "USD", "RUB"]


@sqlite_only
@pytest.mark.parametrize(("type", "sign"), [("sale", 1), ("refund", -1)])
@pytest.mark.parametrize(
    ("payments", "expected"),
    [
        (
            build_payments(prepayment="1220.00", card="1100.00"),
            {"22%": (1220, 220, 0), "10%": (1100, 100, 0), "not stated": (-1220, None, 1220)},
        ),
        (build_payments(prepayment="2320.00"), {"22%": (0, 0, 1220), "10%": (0, 0, 1100)}),
    ],
)
async def test_partial_prepayment_is_not_allocated_among_rates(harness, type, sign, payments, expected):
    body = make_sale(
        type=type, items=[build_item("1220.00", 22), build_item("1100.00", 10)], payments=payments
    )
    await harness.add_atol_account()
    await post_sale(harness, "1", body)
    for _ in range(2):
        await harness.run_due_work(seconds=91)

    rows = await build_report(harness.store, ALL_DOCUMENTS)
    assert {
        row.rate: (
            sign * row.accepted_total,
            row.accepted_vat and sign * row.accepted_vat,
            sign * row.counted_earlier,
        )
        for row in rows
    } == expected
    assert [row.rate for row in rows if row.accepted] == ["22%"]
    (total,) = calculate_total_rows(rows)
    assert (total.accepted_vat is None) == ("not stated" in expected) == (b"unknown" in render_csv(rows))


@sqlite_only
async def test_the_api_reports_the_callers_sales_by_their_local_day(harness):
    await post_invoice(harness, make_simplified_invoice("RIYADH", invoice_date="2026-03-01T21:30:00Z"))
    await upload_receipts(harness, make_upload(1, sold_at="2026-03-01T23:30:00+12:00"))
    await harness.post_invoice(make_standard_invoice("THEIRS"), key=await harness.add_tenant(OTHER_TENANT))

    async def get_report(query=""):
        return await harness.send_request("GET", f"/api/v1/report?{query}")

    assert [(row["day"], row["place"]) for row in (await get_report())["rows"]] == [
        ("2026-03-02", "main"),
        ("2026-03-01", SHOP),
    ]
    (row,) = csv.DictReader(
        io.StringIO((await get_report("date_to=2026-03-01&format=csv")).body.decode("utf-8-sig"))
    )
    assert (row["place"], row["pending_total"]) == (SHOP, "240.00")
    for invalid_query in ("date_from=2026-03-02&date_to=2026-03-01", "kind=webhook", "shop=x"):
        assert (await get_report(invalid_query)).status == 422


@pytest.mark.parametrize("decimal_comma", [False, True])
def test_no_cell_runs_as_a_formula_whichever_separator_the_spreadsheet_expects(decimal_comma):
    safe_names = ["فرع الرياض", "Тверская, 7", 'ООО "Чай"', "POS-001", "12"]
    unsafe_names = [
        "=1+1",
        "+7",
        "-2+3",
        "@SUM(A1)",
        " =1",
        "\t=1",
        "a;=1",
        "a,=1",
        "a\n=1",
        'a;"=1',
        "＝1",
        "007",
        "1-2",
    ]
    rows = [
        ReportRow("t", "SANDBOX", "receipt", "2027-01-02", location, "RUB", "22%")
        for location in safe_names + unsafe_names
    ]
    rows[0].accepted_total = Decimal("-1234.50")
    csv_bytes = render_csv(rows, decimal_comma=decimal_comma)
    assert csv_bytes.startswith(b"\xef\xbb\xbf")

    def parse_csv(delimiter):
        return list(csv.reader(io.StringIO(csv_bytes.decode("utf-8-sig"), newline=""), delimiter=delimiter))

    heading, *body = parse_csv(";" if decimal_comma else ",")
    locations = [cells[heading.index("place")] for cells in body]
    assert (locations[: len(safe_names)], locations[-2:]) == (safe_names, ["'007", "'1-2"])
    assert body[0][heading.index("accepted_total")] == ("-1234,50" if decimal_comma else "-1234.50")
    for delimiter in ",;\t":
        cells = [cell.lstrip() for cells in parse_csv(delimiter)[2:] for cell in cells]
        assert [cell for cell in cells if cell.startswith(("=", "+", "-", "@", "＝"))] == []


@sqlite_only
async def test_a_report_reads_only_its_period(harness):
    await run_day_scenario(harness)
    read_counts = []
    rows = await build_report(
        harness.store,
        DocumentFilter(TENANT, "SANDBOX", date_to=date(2020, 1, 1)),
        progress=lambda _, count: read_counts.append(count),
    )
    assert (rows, sum(read_counts)) == ([], 0)


@sqlite_only
async def test_a_backlog_outside_the_period_is_not_loaded(harness, monkeypatch):
    monkeypatch.setattr("services.queries.report.MIN_LISTED_BACKLOG", 1)
    id, loaded_ids = await create_retrying_invoice(harness), []
    summary = (await load_document(harness.store, TENANT, id)).summary
    day = date.fromisoformat(summary.position[:10])
    harness.store.streams.inject_fault("load_commits", loaded_ids.append)  # It records, and never matches.
    for period in ({"date_from": day + timedelta(1)}, {"date_to": day - timedelta(1)}, {"kind": "receipt"}):
        assert await build_report(harness.store, DocumentFilter(TENANT, "SANDBOX", **period)) == []
    assert loaded_ids == []

    one_day = DocumentFilter(TENANT, "SANDBOX", date_from=day, date_to=day)
    expected_rows = await build_report(harness.store, one_day)
    assert (loaded_ids, expected_rows[0].pending) == ([id], 1)
    await harness.store.projections.delete_summary(summary)
    assert await build_report(harness.store, one_day) == expected_rows


@sqlite_only
async def test_missing_projection_is_rebuilt_for_a_report(harness):
    ids = await run_day_scenario(harness)
    expected_rows = await build_report(harness.store, ALL_DOCUMENTS)
    deleted_summary = (await load_document(harness.store, TENANT, ids["plain"])).summary
    await harness.store.projections.delete_summary(deleted_summary)
    assert await build_report(harness.store, ALL_DOCUMENTS) == expected_rows


async def test_missing_projection_is_rebuilt_for_an_export(harness):
    ids = await run_day_scenario(harness)
    await harness.store.projections.delete_summary(
        (await load_document(harness.store, TENANT, ids["plain"])).summary
    )
    assert (
        await export_archive(harness.store, [ALL_DOCUMENTS], io.BytesIO(), harness.clock())
    ).documents == 9


@sqlite_only
async def test_corrupt_document_fails_the_report(harness, execute_sql):
    id = await post_invoice(harness, make_standard_invoice())
    expected_rows = await build_report(harness.store, ALL_DOCUMENTS)
    execute_sql("UPDATE projections SET summary = x'ff'")
    assert await build_report(harness.store, ALL_DOCUMENTS) == expected_rows != []
    execute_sql("UPDATE projections SET summary = x'ff'")
    execute_sql("UPDATE commits SET events = x'00'")
    with pytest.raises(CommandError, match=id):
        await build_report(harness.store, ALL_DOCUMENTS)
