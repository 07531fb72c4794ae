"""The VAT return and the sales register, through the API and the command line."""

import asyncio
import csv
import io
import json
import tempfile
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

import openpyxl
import pytest
from typer.testing import CliRunner

from fiscalflow.cli import app
from services import table_files
from services.queries import month_end
from tests.services import seeded_month
from tests.services.seeded_month import FIRST_DAY, LAST_DAY, PERIOD_QUERY, make_line
from tests.support.harness import OTHER_TENANT, TENANT
from tests.support.samples import make_simplified_invoice, make_standard_invoice

sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

PERIOD_FLAGS = ("--from", FIRST_DAY, "--to", LAST_DAY)


def make_march_invoice(number, *lines, day="2026-03-10", **changes):
    lines = list(lines) or [make_line(None, "100")]
    return make_standard_invoice(number, invoice_date=f"{day}T10:00:00+03:00", line_items=lines, **changes)


async def clear_invoices(harness, *requests, **options):
    for request in requests:
        response = await harness.post_invoice(request, **options)
        assert response.json.get("status") == "CLEARED", (request, response.json)


async def get_report(harness, name, query=PERIOD_QUERY, **options):
    response = await harness.send_request("GET", f"/api/v1/{name}?{query}", **options)
    assert response.status == 200, response.body
    return response


async def list_register_rows(harness, query):
    rows, cursor = [], ""
    while cursor is not None:
        page = await get_report(harness, "sales-register", f"{query}&cursor={cursor}")
        rows, cursor = rows + page["invoices"], page["next_cursor"]
    return rows


def read_amounts(entry):
    return [Fraction(entry[name]) for name in ("amount", "adjustment", "vat")]


def read_csv(content, delimiter=","):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig")), delimiter=delimiter))


async def test_a_seeded_month_equals_an_independent_calculation_and_the_ledger(harness, monkeypatch):
    monkeypatch.setattr(month_end, "PAGE_SIZE", 7)
    requests = seeded_month.generate_month(seed=3, sale_count=36)
    await clear_invoices(harness, *requests)
    counted = [r for r in requests if FIRST_DAY <= seeded_month.get_expected_tax_date(r) <= LAST_DAY]
    assert {request.get("invoice_type", "388") for request in counted} == {"388", "381", "383", "386"}

    vat_return = (await get_report(harness, "vat-return")).json
    boxes = {box["box"]: read_amounts(box) for box in vat_return["boxes"]}
    assert boxes | {None: read_amounts(vat_return["out_of_scope"])} == seeded_month.calculate_expected_boxes(
        counted
    )
    assert all(amount > 0 for amount, _, _ in boxes.values())
    assert vat_return["issued_after_period"]["invoices"] > 0 < len(vat_return["issued_for_earlier_periods"])

    # The ledger has each XML's VAT in riyals, before prepayments. ZATCA never sees a Phase 1 invoice.
    booked_vat = {booking["invoice_number"]: Fraction(booking["tax"]) for booking in harness.zatca.ledger()}
    ledger_vat = 0
    for request in counted:
        if request.get("mode") == "PHASE_1":
            vat = seeded_month.calculate_expected_amounts(request)[1]
        else:
            prepaid_vat = sum(
                Fraction(prepayment["tax_amount"]) for prepayment in request.get("prepayments", [])
            )
            vat = booked_vat[request["invoice_number"]]
            vat -= seeded_month.round_half_up(prepaid_vat * Fraction(request.get("exchange_rate", 1)))
        ledger_vat += -vat if request.get("invoice_type") == "381" else vat
    assert boxes[6][2] == ledger_vat

    rows = await list_register_rows(harness, f"{PERIOD_QUERY}&limit=4")
    assert sorted(row["invoice_number"] for row in rows) == sorted(r["invoice_number"] for r in counted)
    assert vat_return["invoices"] == len(rows)
    for box in range(1, 6):
        assert sum(Fraction(row[f"box_{box}"]) for row in rows) == boxes[box][0] - boxes[box][1]
    assert sum(Fraction(row["vat_in_sar"]) for row in rows) == boxes[6][2]
    csv_rows = read_csv((await get_report(harness, "sales-register", f"{PERIOD_QUERY}&format=csv")).body)
    assert [(row["id"], row["total_in_sar"]) for row in csv_rows] == [
        (row["id"], row["total_in_sar"]) for row in rows
    ]

    periods = ("date_to=2026-02-28", PERIOD_QUERY, "date_from=2026-04-01", "")
    *parts, whole = [(await get_report(harness, "vat-return", query))["boxes"][5] for query in periods]
    assert [sum(column) for column in zip(*map(read_amounts, parts), strict=True)] == read_amounts(whole)


@sqlite_only
async def test_a_document_discount_and_rounding_are_divided_among_exemption_codes(harness):
    medicine, metals = make_line("VATEX-SA-35", "300"), make_line("VATEX-SA-36", "100")
    cents = [make_line(code, "0.01") for code in ("VATEX-SA-29", "VATEX-SA-30")]
    await clear_invoices(
        harness,
        make_march_invoice("DISCOUNT", medicine, metals, make_line(None, "600"), discount="100"),
        make_march_invoice("ROUNDING", *cents, currency="USD", exchange_rate="3.75"),
    )
    boxes = (await get_report(harness, "vat-return"))["boxes"]
    assert [box["amount"] for box in boxes] == ["540.00", "0.00", "360.00", "0.00", "0.08", "900.08"]
    assert [(code["code"], code["amount"]) for code in boxes[2]["codes"]] == [
        ("VATEX-SA-35", "270.00"),
        ("VATEX-SA-36", "90.00"),
    ]


@sqlite_only
async def test_the_return_states_what_it_omits(harness):
    await clear_invoices(
        harness,
        make_march_invoice("FOR-FEBRUARY", supply_date="2026-02-27"),
        make_march_invoice("FROM-APRIL", make_line(None, "200"), day="2026-04-02", supply_date="2026-03-31"),
        make_march_invoice(
            "NOTE",
            make_line(None, "10"),
            invoice_type="381",
            supply_date="2026-02-27",
            original_invoice_number="FOR-FEBRUARY",
            reason="Returned",
        ),
    )
    await clear_invoices(harness, make_march_invoice("THEIRS"), key=await harness.add_tenant(OTHER_TENANT))
    harness.zatca.inject("reject")
    await harness.post_invoice(make_march_invoice("REJECTED", make_line(None, "400")))
    await harness.enqueue_invoice(
        make_march_invoice("WAITING", make_line(None, "800"), day="2026-04-02", supply_date="2026-03-31")
    )

    vat_return = (await get_report(harness, "vat-return")).json
    assert read_amounts(vat_return["boxes"][5]) == [200, 10, Fraction("28.5")]
    groups = ("pending", "in_doubt", "rejected", "issued_after_period")
    assert [(vat_return[name]["invoices"], vat_return[name]["vat"]) for name in groups] == [
        (1, "120.00"),
        (0, "0.00"),
        (1, "60.00"),
        (1, "30.00"),
    ]
    assert vat_return["issued_for_earlier_periods"] == [
        {"month": "2026-02", "invoices": 1, "amount": "100.00", "adjustment": "0.00", "vat": "15.00"}
    ]
    assert (await get_report(harness, "vat-return", f"{PERIOD_QUERY}&place=other"))["invoices"] == 0
    rows = read_csv(
        (await get_report(harness, "vat-return", f"{PERIOD_QUERY}&format=csv&decimal_comma=true")).body, ";"
    )
    assert [(row["name"], row["vat"]) for row in rows[5:]] == [
        ("Total sales", "28,50"),
        ("Included above: issued after the period", "30,00"),
        ("Not included: pending", "120,00"),
        ("Not included: rejected", "60,00"),
        ("Not included: issued late for 2026-02", "15,00"),
    ]


@sqlite_only
@pytest.mark.parametrize("statement", ["DELETE FROM projections", "UPDATE projections SET summary = x'ff'"])
async def test_a_missing_or_corrupt_projection_is_restored(harness, execute_sql, statement):
    await clear_invoices(harness, make_march_invoice("A"), make_march_invoice("B"))
    execute_sql(f"{statement} WHERE number = 'A'")
    assert (await get_report(harness, "vat-return"))["boxes"][0]["vat"] == "30.00"
    execute_sql(f"{statement} WHERE number = 'B'")
    assert len(await list_register_rows(harness, PERIOD_QUERY)) == 2


@sqlite_only
async def test_files_keep_text_as_text(harness, monkeypatch, tmp_path):
    monkeypatch.setattr(table_files, "MAX_ROWS_PER_SHEET", 2)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    names = ["=1+1", "<r><t>شركة</t></r>", "https://example.com/"]
    await clear_invoices(
        harness, *(make_march_invoice(f"00{n}", buyer_name=name) for n, name in enumerate(names))
    )

    response = await get_report(harness, "sales-register", "format=xlsx")
    assert response.headers["Content-Disposition"] == 'attachment; filename="sales-register.xlsx"'
    sheets = [list(sheet.rows) for sheet in openpyxl.load_workbook(io.BytesIO(response.body))]
    rows = [
        {title.value: cell for title, cell in zip(header, row, strict=True)}
        for header, *body in sheets
        for row in body
    ]
    assert [len(sheet) for sheet in sheets] == [3, 2]
    assert [
        (row["buyer_name"].value, row["buyer_name"].data_type, row["buyer_name"].hyperlink) for row in rows
    ] == [(name, "s", None) for name in names]
    assert [rows[0][name].value for name in ("invoice_number", "buyer_tax_number", "total_in_sar")] == [
        "000",
        "399999999800003",
        115,
    ]
    assert rows[0]["issue_date"].value == datetime.fromisoformat("2026-03-10")
    first_row = read_csv((await get_report(harness, "sales-register", "format=csv")).body)[0]
    assert (first_row["buyer_name"], first_row["invoice_number"]) == ("'=1+1", "'000")
    async with asyncio.timeout(10):
        while list(temporary_directory.iterdir()):
            await asyncio.sleep(0.01)


@sqlite_only
async def test_invalid_queries_are_refused(harness):
    for path in (
        "vat-return?date_from=2026-03-02&date_to=2026-03-01",
        "vat-return?month=3",
        "sales-register?format=pdf",
        "sales-register?cursor=YQ",
        "sales-register?cursor=é",
        "sales-register?limit=1001",
    ):
        assert (await harness.send_request("GET", f"/api/v1/{path}")).status == 422, path


@sqlite_only
async def test_the_commands_give_the_apis_results(harness, tmp_path, monkeypatch):
    monkeypatch.setattr("fiscalflow.runtime.runner.configure_logging", lambda level: None)
    # The commands run on a thread, which cannot install a signal handler.
    monkeypatch.setattr("adapters.sqlite.suspension.SUSPENSION_GUARD.install_handler", lambda: None)
    (tmp_path / "fiscalflow.db").symlink_to(tmp_path / "test.db")

    async def run_cli(*arguments, exit_code=0):
        arguments = [*map(str, arguments), "--data", str(tmp_path)]
        result = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    other_key = await harness.add_tenant(OTHER_TENANT)
    assert "No invoices." in (await run_cli("sales-register")).stdout
    await clear_invoices(
        harness, make_march_invoice("A-1"), make_march_invoice("B-2", supply_date="2026-02-01")
    )
    await clear_invoices(harness, make_simplified_invoice("THEIRS"), key=other_key)
    for name in ("vat-return", "sales-register"):
        assert (
            json.loads((await run_cli(name, *PERIOD_FLAGS, "--json")).stdout)
            == (await get_report(harness, name)).json
        )
        expected_csv = (await get_report(harness, name, f"{PERIOD_QUERY}&format=csv")).body
        assert (await run_cli(name, *PERIOD_FLAGS, "--csv")).stdout_bytes == expected_csv
        await run_cli(name, *PERIOD_FLAGS, "--output", tmp_path / "march.XLSX")
        with (tmp_path / "march.XLSX").open("rb") as file:
            assert Decimal(15) in list(openpyxl.load_workbook(file).active.values)[1]

    printed = await run_cli("vat-return", *PERIOD_FLAGS)
    assert printed.stdout.splitlines()[2].split() == [
        "1",
        "Standard-rated",
        "sales",
        "100.00",
        "0.00",
        "15.00",
    ]
    assert "supplies in 2026-02: 1, with VAT of 15.00" in printed.stderr
    assert "Sample Stores" in (await run_cli("sales-register", "--tenant", TENANT)).stdout
    (listed,) = json.loads((await run_cli("list", "--search", "sam 2", "--json")).stdout)
    assert (listed["number"], listed["buyer"]) == ("B-2", "Sample Stores")
    note = {"invoice_type": "381", "original_invoice_number": "A-1", "reason": "Returned"}
    await clear_invoices(harness, make_march_invoice("NOTE", make_line(None, "20"), **note))
    shown = json.loads((await run_cli("show", "A-1", "--json")).stdout)
    assert (shown["buyer_name"], shown["balance"]) == ("Sample Stores", "92.00")
    for flags, message in {
        (): "Select one --tenant and --environment",
        ("--kind", "receipt"): "--kind must be invoice",
        ("--csv", "--json"): "not both",
        ("--csv", "-o", "a.xlsx"): "do not apply",
        ("-o", tmp_path / "missing" / "a.csv"): "does not exist",
    }.items():
        assert message in (await run_cli("vat-return", *flags, exit_code=1)).stderr
