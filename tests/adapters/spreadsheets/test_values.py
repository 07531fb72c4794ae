"""Tests how single cells are read."""

from datetime import date, datetime, time

import pytest

from tests.adapters.spreadsheets.support import make_csv, make_rows, make_xlsx, read_results, read_value


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        *(
            ("unit_price", cell, "1350.5")
            for cell in (
                *("1,350.50", "1.350,50", "1350,5", "1\xa0350,50", "1'350.50", "1.3505E+03", "+1350.50"),
                *("١٬٣٥٠٫٥٠", "\u200f۱۳۵۰.۵", "１３５０.５", "SAR 1,350.50", "1,350.50 ر.س"),
            )
        ),
        ("unit_price", "1,350,000", "1350000"),
        ("unit_price", "1.00499999999999999999", "1.00499999999999999999"),
        ("quantity", "0,125", "0.125"),
        ("quantity", "1.250", "1.25"),
        ("quantity", "١٫٢٥٠", "1.25"),
        ("quantity", "100", "100"),
        *(("payable_rounding", cell, "-0.05") for cell in ("-0.05", "(0.05)", "0.05-", "−.05")),
        ("payable_rounding", " - ", None),
        *(("tax_rate", cell, "15") for cell in ("15%", "15.00 %", "٪١٥", "0.15")),
        *(
            ("invoice_date", cell, "2027-01-31T00:00:00")
            for cell in (
                *("2027-01-31", "2027/1/31", "31/01/2027", "1/31/2027", "31.01.2027 0:00", "20270131"),
                *("31 Jan 2027", "31-Jan-27", "January 31, 2027", "٣١/٠١/٢٠٢٧", "31 يناير 2027"),
                "1/31/2027 12:00 AM",
            )
        ),
        ("invoice_date", "03/03/2027 2:30 pm", "2027-03-03T14:30:00"),
        ("invoice_date", "2027/01/31 02:30 م", "2027-01-31T14:30:00"),
        ("invoice_date", "2027-01-31T00:00:00.5Z", "2027-01-31T00:00:00Z"),
        ("supply_date", "2027-01-02 00:00:00", "2027-01-02"),
        ("prices_include_tax", "TRUE", True),
        ("prices_include_tax", "لا", False),
        ("invoice_type", "Credit Note", "381"),
        ("invoice_type", "٣٨١", "381"),
        ("exemption_code", "vatex-sa-32(BIS)", "VATEX-SA-32(bis)"),
        ("invoice_number", '="007"', "007"),
        ("invoice_number", "1001.0", "1001"),
        ("invoice_number", "2027.001", "2027.001"),
        ("buyer_tax_number", "399,999,999,800,003", "399999999800003"),
        ("note", "Cafe\u0301\xa0one\r\ntwo", "Café one\ntwo"),
    ],
)
def test_a_csv_cell_is_read_as_it_was_meant(name, cell, expected):
    assert read_value(make_csv(make_rows({name: cell})), name) == expected


@pytest.mark.parametrize(
    ("name", "cell", "cause"),
    [
        ("invoice_date", "03/04/2027", "can be 2027-04-03 or 2027-03-04"),
        ("invoice_date", "31/01/27", "has a two-digit year"),
        ("invoice_date", "1448/07/25", "is a Hijri date"),
        ("invoice_date", "05/07/1448", "is a Hijri date"),
        ("invoice_date", "46390", "is a serial number"),
        ("invoice_date", "2027-02-30", "is not a date"),
        ("invoice_date", "2027-02-03 24:00", "has an invalid time"),
        ("unit_price", "1,350", "can be 1350 or 1.35"),
        *(
            ("unit_price", cell, "is not a number")
            for cell in ("1,35,0", "12 5", "$5", "NaN", "10²", "1e999", "1 SAR 2", ".", "SAR")
        ),
        ("line_discount", "10%", "is a percentage"),
        ("note", "#REF!", "is a spreadsheet error"),
        ("item_name", "???? ?????", "is text that was lost in saving"),
        ("buyer_tax_number", "4E+14", "is a number that may have lost digits"),
        ("export", "maybe", "is not true or false"),
        ("tax_category", "X", "is not one of S, Z, E, O"),
    ],
)
def test_an_invalid_or_ambiguous_cell_is_named(name, cell, cause):
    rows = make_rows({name: cell})

    assert f"Cell {'ABCDEFG'[rows[0].index(name)]}2: '{cell}' {cause}" in read_results(make_csv(rows))[0]


@pytest.mark.parametrize(
    ("delimiter", "quantity", "price", "options", "expected"),
    [
        (",", "1,250", "3.50", {}, "1250"),
        (";", "1,250", "3,50", {}, "1.25"),
        (";", "1.250", "3,50", {}, "1250"),
        (";", "1.250", "3.50", {}, "1.25"),
        (";", "1.250", "3", {}, "Cell D2"),
        (",", "1.250", "3,50", {}, "Cell D2"),
        (";", "1,250", "3", {"decimal_separator": ","}, "1.25"),
        (";", "1,250", "3", {"decimal_separator": "."}, "1250"),
        (";", "1,250", "3.50", {"decimal_separator": ","}, "Cell E2"),
    ],
)
def test_the_other_numbers_or_the_option_decide_the_separator(delimiter, quantity, price, options, expected):
    content = make_csv(make_rows({"quantity": quantity, "unit_price": price}), delimiter)

    assert read_value(content, "quantity", **options).partition(":")[0] == expected


@pytest.mark.parametrize(
    ("cell", "date_order", "expected"),
    [
        ("03/04/2027", "dmy", "2027-04-03T00:00:00"),
        ("3/4/27", "mdy", "2027-03-04T00:00:00"),
        ("1/31/2027", "dmy", "Cell B2: '1/31/2027' is not a date: there is no day 1 of month 31."),
    ],
)
def test_the_date_order_option_is_applied_strictly(cell, date_order, expected):
    content = make_csv(make_rows({"invoice_date": cell}))

    assert read_value(content, "invoice_date", date_order=date_order) == expected


@pytest.mark.parametrize(
    ("name", "cell", "number_format", "expected"),
    [
        ("buyer_tax_number", 399999999800003, "General", "399999999800003"),
        ("invoice_number", 7, "General", "7"),
        ("invoice_number", 7, "0000", "0007"),
        ("invoice_number", 12345, '"INV-"000', "INV-12345"),
        ("invoice_number", 27001, r"00\-000", "27-001"),
        ("invoice_type", 381, "General", "381"),
        ("quantity", 7, '0 "pcs"', "7"),
        ("unit_price", 0.1 * 3, "0.00", "0.3"),
        ("unit_price", 1.125, "General", "1.125"),
        ("tax_rate", 0.15, "0%", "15"),
        ("tax_rate", 15, '0"%"', "15"),
        ("invoice_date", date(2027, 3, 4), "dd/mm/yyyy", "2027-03-04T00:00:00"),
        ("invoice_date", 46389.4166666, "yyyy-mm-dd hh:mm", "2027-01-02T10:00:00"),
        ("supply_date", datetime.fromisoformat("2027-01-02"), "yyyy-mm-dd hh:mm", "2027-01-02"),
        ("summary", True, "General", True),
    ],
)
def test_an_xlsx_cell_is_read_as_it_is_shown(name, cell, number_format, expected):
    rows = make_rows({name: cell})
    content = make_xlsx(rows, **{f"{'ABCDEFG'[rows[0].index(name)]}2": number_format})

    assert read_value(content, name) == expected


@pytest.mark.parametrize(
    ("name", "cell", "number_format", "cause"),
    [
        ("line_discount", 0.1, "0%", "Cell G2: '10%' is a percentage"),
        ("line_discount", 0.125, "0.0%", "Cell G2: '12.5%' is a percentage"),
        ("line_discount", "=E2/10", "0%", "Cell G2: '#UNCALCULATED!' stands for a formula"),
        ("line_discount", "#DIV/0!", "General", "Cell G2: '#DIV/0!' is a spreadsheet error"),
        ("line_discount", True, "General", "Cell G2: 'True' is not a number"),
        ("purchase_order", 1234567890123456789, "0", "may have lost digits"),
        ("purchase_order", 2027.1, "General", "may have lost digits"),
        ("purchase_order", date(2027, 1, 2), "d-mmm", "was converted to a date"),
    ],
)
def test_an_xlsx_cell_that_would_be_misread_is_named(name, cell, number_format, cause):
    assert cause in read_results(make_xlsx(make_rows({name: cell}), G2=number_format))[0]


def test_a_time_column_is_joined_to_the_date():
    rows = make_rows(
        {"Time": time(14, 30)},
        {"invoice_number": "A-2", "invoice_date": "2027-01-03 09:00", "Time": "2:30 PM"},
    )
    joined, conflicting = read_results(make_xlsx(rows))

    assert joined["invoice_date"] == "2027-01-03T14:30:00"
    assert conflicting == "Cell G3: 14:30:00 differs from 09:00:00 in invoice_date."


def test_a_riyal_amount_is_refused_on_an_invoice_in_another_currency():
    content = make_csv(make_rows({"unit_price": "SAR 350", "currency": "usd"}))

    assert read_results(content) == ["Cell E2: 'SAR 350' is in riyals, but the currency is USD."]
