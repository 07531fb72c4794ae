"""Tests how rows form invoices, and the error report and template that are written back."""

import csv
import io
import json
from datetime import date

import openpyxl
import pytest

from adapters.spreadsheets.columns import COLUMNS
from adapters.spreadsheets.reader import InvoiceSpreadsheet
from adapters.spreadsheets.template import render_template
from domain.diagnostics import Diagnostic
from domain.zatca.request import InvoiceRequest, parse_invoice_request
from tests.adapters.spreadsheets.support import HEADER, make_csv, make_rows, make_xlsx, read_results

CONTINUATION = {"invoice_number": None, "invoice_date": None}


def count_lines(content):
    """Return each invoice's line count, or None if it is refused."""
    return [
        None if isinstance(result, str) else len(result["line_items"]) for result in read_results(content)
    ]


def render_report(content, file_format):
    spreadsheet = InvoiceSpreadsheet(content)
    errors = {index: invoice.errors for index, invoice in enumerate(spreadsheet) if invoice.errors}
    return spreadsheet.render_error_report(errors, file_format)


def test_every_request_field_has_a_column():
    assert {column.list_field or column.path[0] for column in COLUMNS.values()} >= set(
        InvoiceRequest.model_fields
    )


def test_identical_charges_in_rows_of_their_own_all_count():
    charge = {"charge_amount": 25, "charge_reason": "Delivery", "charge_tax_rate": 15}
    charge_row = charge | dict.fromkeys(["item_name", "quantity", "unit_price", "tax_rate"])
    (request,) = read_results(make_xlsx(make_rows({}, charge_row, charge_row)))

    assert request["charges"] == [{"amount": "25", "reason": "Delivery", "tax_rate": "15"}] * 2


def test_nested_fields_are_built_from_their_columns():
    charge = {"charge_amount": 25, "charge_reason": "Delivery", "charge_tax_rate": 15}
    prepayment = {
        "prepayment_invoice_number": "ADV-1",
        "prepayment_invoice_date": "2026-12-01",
        "prepayment_taxable_amount": 100,
        "prepayment_tax_amount": 15,
        "prepayment_tax_rate": "15%",
    }
    rows = make_rows(
        charge
        | {"buyer_city": "Riyadh", "line_charge_amount": 0, "exchange_rate": 1, "prepayment_tax_amount": 0},
        charge | {"buyer_id_scheme": "crn", "buyer_id": 4030928471, "subtype": "Standard", "sku": 12},
        prepayment | dict.fromkeys(["item_name", "quantity", "unit_price", "tax_rate"]),
        {"discount": 30, "discount_tax_rate": 15, "line_charge_amount": 5, "line_charge_reason": "Packing"},
    )
    line = {"name": "Chair", "quantity": "2", "unit_price": "350", "tax_rate": "15"}
    (request,) = read_results(make_xlsx(rows))

    assert request == {
        "invoice_number": "A-1",
        "invoice_date": "2027-01-03T00:00:00",
        "subtype": "standard",
        "buyer_address": {"city": "Riyadh"},
        "buyer_id": {"scheme": "CRN", "value": "4030928471"},
        "discount": {"amount": "30", "tax_rate": "15"},
        "line_items": [line, line | {"sku": "12"}, line | {"charge": {"amount": "5", "reason": "Packing"}}],
        "charges": [{"amount": "25", "reason": "Delivery", "tax_rate": "15"}],
        "prepayments": [
            {
                "invoice_number": "ADV-1",
                "invoice_date": "2026-12-01T00:00:00",
                "taxable_amount": "100",
                "tax_amount": "15",
                "tax_rate": "15",
            }
        ],
    }
    assert parse_invoice_request(json.dumps(request)).discount_amount == 30


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{}, {"invoice_number": "B"}, {"invoice_number": "\u200fA-1 "}], [2, 1]),
        ([{}, {"invoice_type": 388}], [2]),
        ([{"invoice_type": 388}, {"invoice_type": 381}], [1, 1]),
        ([{}, {"invoice_type": 381, "invoice_date": "2027-01-04"}], [1, 1]),
        ([{"invoice_type": 381}, {"invoice_date": None}, CONTINUATION], [3]),
        ([{"discount": 5}, {}], [2]),
        ([{"discount": 5, "line_discount": None}, {"discount": 5}], [2]),
        ([{}, {"item_name": "Total", "invoice_date": None}], [2]),
        ([{}, {"invoice_number": None, "invoice_date": "2027-01-04"}], [1, None]),
    ],
)
def test_rows_are_grouped_by_number_and_type(rows, expected):
    assert count_lines(make_csv(make_rows(*rows))) == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{}, {"quantity": None}], "Cell D3: A value is required."),
        ([{"buyer_name": "One"}, {"buyer_name": "Two"}], "Cell G3: 'Two' differs from 'One'"),
        ([{"discount": 5}, {"discount": 5}], "Cell G3: The discount is in several rows."),
        ([{}, {"invoice_number": None}, {"invoice_number": "B"}], "Cell A3: The cell is empty."),
        ([{}, {"invoice_number": "#N/A"}], "Row 3 of the submitted file has an error"),
        ([{}, CONTINUATION | {"item_name": "Total"}], "Cell A3: The cell is empty."),
        ([{"invoice_type": 381}, {}], "Cell G3: The cell is empty, and a row with the same number"),
        ([{"invoice_type": 381}, {"invoice_type": 318}], "Cell G3: '318' is not one of"),
        ([CONTINUATION, {}], "Cell A2: The cell is empty."),
    ],
)
def test_no_invoice_is_built_from_part_of_its_rows(rows, cause):
    content = make_csv(make_rows(*rows))
    results = read_results(content)

    assert [type(result) for result in results] == [str] * len(results)
    assert cause in " ".join(results)
    assert count_lines(render_report(content, "csv")) == [None] * len(results)


@pytest.mark.parametrize("row", ["A-1,2027-01-03,Desk,1,1,5,15", "A-1,2027-01-03,Desk,1,1,5,15,"])
@pytest.mark.parametrize("header", [f"{HEADER},note", f"{HEADER},"])
def test_a_row_that_an_unquoted_delimiter_shifts_blocks_its_invoice(header, row):
    if header.endswith("note") and not row.endswith(","):
        row += ",Urgent"
    content = f"{header}\nA-1,2027-01-03,Chair,2,350,15,\nB,2027-01-04,Lamp,1,9,15,\n{row}\n".encode()

    assert count_lines(content) == [None, 1, None]
    assert "Row 4: The row has more cells than the header." in read_results(content)[2]
    assert count_lines(render_report(content, "csv")) == [None, None]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [("OLD-9", ["CN-1", "ADV-1", "A-1", "A-2"]), ("OLD-9, A-1", ["ADV-1", "A-1", "A-2", "CN-1"])],
)
def test_an_original_is_sent_before_its_note(reference, expected):
    rows = make_rows(
        {"invoice_number": "CN-1", "invoice_type": 381, "original_invoice_number": reference},
        {"invoice_number": "ADV-1", "invoice_type": 386},
        {},
        {"invoice_number": "A-2"},
    )

    assert [request["invoice_number"] for request in read_results(make_csv(rows))] == expected


def test_merged_cells_apply_to_each_row_except_amounts():
    def merge_cells(sheet):
        for letter in "ABFG":
            sheet.merge_cells(f"{letter}2:{letter}3")

    (request,) = read_results(make_xlsx(make_rows({"line_discount": 10}, {}), merge_cells))

    assert [(line["tax_rate"], line.get("discount")) for line in request["line_items"]] == [
        ("15", "10"),
        ("15", None),
    ]


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("line_items.1.tax_rate", ("tax_rate", "Cell F4")),
        ("line_items.1", (None, "Row 4")),
        ("line_items.1.exemption_code", ("exemption_code", "Row 4")),
        ("buyer_address.postal_code", ("buyer_postal_code", "Cell G4")),
        ("discount", ("discount", "Row 2")),
        ("line_items.9.name", (None, "Row 2")),
        (None, (None, "Row 2")),
    ],
)
def test_a_server_diagnostic_is_located_at_its_cell(field, expected):
    spreadsheet = InvoiceSpreadsheet(
        make_csv(make_rows({}, {"invoice_number": "B"}, {"buyer_postal_code": 1}))
    )
    (located,) = spreadsheet.format_errors(
        [spreadsheet.build_invoice(0).locate_diagnostic(Diagnostic("X", "Bad", field))]
    )

    assert (located.field, located.message.removesuffix(": Bad")) == expected


def test_a_csv_report_has_no_formula_and_preserves_text():
    name = "=HYPERLINK(1);@x"
    rows = make_rows(
        {"item_name": name, "payable_rounding": "-0.01"}, {"quantity": "two"}, {"invoice_number": "B"}
    )
    report = render_report(make_csv(rows, ";"), "csv")
    header, first, second = csv.reader(io.StringIO(report.decode("utf-8-sig")), delimiter=";")

    assert (header[-1], first[2], first[6]) == ("error", "'=HYPERLINK(1);'@x", "-0.01")
    assert second[-1] == "quantity: 'two' is not a number. (cell_invalid)"
    assert render_report(report, "csv") == report
    assert read_results(report.replace(b";two;", b";2;"))[0]["line_items"][0]["name"] == name


def test_an_xlsx_report_has_no_formula_and_preserves_cell_types():
    def set_text(sheet):
        sheet["C2"].data_type = "s"

    cells = {"invoice_number": 7, "invoice_date": date(2027, 3, 4), "item_name": "=1+1", "quantity": "two"}
    report = render_report(
        make_xlsx(make_rows(cells | {"tax_rate": 0.15}), set_text, A2="000", F2="0%"), "xlsx"
    )
    workbook = openpyxl.load_workbook(io.BytesIO(report))
    workbook.active["D2"] = 2
    workbook.save(corrected := io.BytesIO())

    assert read_results(corrected.getvalue()) == [
        {
            "invoice_number": "007",
            "invoice_date": "2027-03-04T00:00:00",
            "line_items": [{"name": "=1+1", "quantity": "2", "unit_price": "350", "tax_rate": "15"}],
        }
    ]


def test_both_templates_have_every_column_and_the_same_sandbox_invoices():
    csv_template, xlsx_template = (render_template(name, date(2027, 1, 3)) for name in ("csv", "xlsx"))
    requests = read_results(csv_template)

    assert sorted(csv_template.decode("utf-8-sig").split()[0].split(",")) == sorted(COLUMNS)
    assert read_results(xlsx_template) == requests
    assert [request["environment"] for request in requests] == ["SANDBOX"] * 4
