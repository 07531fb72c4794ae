"""Tests file layouts, headers and limits."""

import io
import re
import zipfile

import pytest
import xlsxwriter

from adapters.spreadsheets import table, xlsx_reader
from adapters.spreadsheets.reader import InvoiceSpreadsheet
from adapters.spreadsheets.table import SpreadsheetError
from tests.adapters.spreadsheets.support import HEADER, make_csv, make_rows, make_xlsx, read_results

ROW = "A-1,2027-01-03,قهوة,2,350,15"
CLEAN = f"{HEADER}\n{ROW}\n"
EXPECTED = [
    {
        "invoice_number": "A-1",
        "invoice_date": "2027-01-03T00:00:00",
        "line_items": [{"name": "قهوة", "quantity": "2", "unit_price": "350", "tax_rate": "15"}],
    }
]
ROWS = make_rows({"item_name": "قهوة"})


def rewrite_member(content, name, rewrite):
    output = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for member in source.namelist():
            target.writestr(member, rewrite(source.read(member)) if member == name else source.read(member))
    return output.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        f"Sales, January, Riyadh\n\nCustomer,All,Date,Today\n{HEADER}\n,,,,,\n \n{ROW}\n,,,,,,,,\n",
        f"{HEADER},\n{ROW},\n",
        f"{HEADER},Salesperson\n{ROW},Branch 2\n,,,,,,Printed on Monday\n",
        f"{HEADER}\n{HEADER}\n{ROW}\nTotal,,,2,350,15\n,,الإجمالي,2,350,\n,,,,0,15\n",
        f"INVOICE NO., Invoice Date ,ItemName,Qty,Unit-Price *,VAT %\n{ROW}",
        f"رقم الفاتورة,تاريخ الفاتورة,اسم الصنف,الكمية,سعر الوحدة,نسبة الضريبة\n{ROW}",
    ],
)
def test_every_csv_layout_gives_the_same_request(content):
    assert read_results(content) == EXPECTED


def test_an_offset_table_is_found_and_its_cells_are_named_correctly():
    def add_notes_sheet(sheet):
        sheet.parent.create_sheet("Notes", 0).append(["Prepared for January"])

    rows = [
        [],
        [None, "Sales"],
        *([None, *row] for row in make_rows({"item_name": "قهوة"}, {"invoice_number": "B", "quantity": "x"})),
    ]

    assert read_results(make_xlsx(rows, add_notes_sheet)) == [*EXPECTED, "Cell E5: 'x' is not a number."]


def test_several_invoice_sheets_need_a_choice_unless_hidden():
    def make_workbook(state):
        def copy_sheet(sheet):
            copy = sheet.parent.copy_worksheet(sheet)
            copy.title, copy["A2"], copy.sheet_state = "February", "B-1", state

        return make_xlsx(ROWS, copy_sheet)

    assert read_results(make_workbook("hidden")) == EXPECTED
    assert read_results(make_workbook("visible"), sheet_name="february")[0]["invoice_number"] == "B-1"
    with pytest.raises(SpreadsheetError, match="'Sheet' and 'February' both"):
        read_results(make_workbook("visible"))
    with pytest.raises(SpreadsheetError, match="The sheets are: Sheet, February"):
        read_results(make_workbook("visible"), sheet_name="March")


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda xml: re.sub(rb' r="\w+"', b"", xml),
        lambda xml: re.sub(rb'<c (r="\w+")([^>]*)>', rb"<c\2 \1>", xml),
        lambda xml: re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x="),
    ],
    ids=["no references", "attribute order", "namespace prefix"],
)
def test_number_formats_are_found_in_the_markup_of_other_writers(rewrite):
    content = make_xlsx(make_rows({"line_discount": 0.1}), G2="0%")

    assert read_results(rewrite_member(content, "xl/worksheets/sheet1.xml", rewrite)) == [
        "Cell G2: '10%' is a percentage. Give an amount."
    ]


def test_a_formula_gives_its_stored_result_but_not_a_placeholder():
    with xlsxwriter.Workbook(output := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(make_rows({"line_discount": None}, {"invoice_number": "A-2"})):
            sheet.write_row(index, 0, row)
        sheet.write_formula("G2", "=E2/10", value=35)
        sheet.write_formula("G3", "=E3/10")
    calculated, uncalculated = read_results(output.getvalue())
    saved_by_excel = rewrite_member(
        output.getvalue(), "xl/workbook.xml", lambda xml: xml.replace(b'fullCalcOnLoad="1"', b"")
    )

    assert calculated["line_items"][0]["discount"] == "35"
    assert "Cell G3: '#UNCALCULATED!'" in uncalculated
    assert read_results(saved_by_excel)[1]["line_items"][0]["discount"] == "0"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (CLEAN.encode("cp1256"), "not UTF-8"),
        ("a,b\n1,2\n", "No header"),
        (CLEAN.replace("tax_rate", "remarks"), "lacks these columns: tax_rate"),
        (f"{HEADER},discont\n{ROW},5", "'discont' in cell G1 is not a column, but resembles discount"),
        (f"{HEADER},Discount %\n{ROW},5", "'Discount %' in cell G1 is not a column"),
        (f"{HEADER},ClientVAT\n{ROW},5", "may affect the tax"),
        (f"{HEADER},Quantity\n{ROW},5", "cell D1 and 'Quantity' in cell G1 both give quantity"),
        (f'{HEADER}\nA-1,2027-01-03,"Chair,2,350,15\n{ROW}', "Row 2 is not valid CSV"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "password or the old xls format"),
        (make_xlsx(ROWS)[:2000], "damaged"),
        (rewrite_member(make_xlsx(ROWS), "xl/workbook.xml", lambda xml: xml[:50]), "damaged"),
        (make_xlsx(ROWS, lambda sheet: sheet.cell(400_000, 200, "x")), "row 400,000 and column 200"),
        (make_xlsx(ROWS, lambda sheet: sheet.cell(1_048_576, 1, "x")), "row 1,048,576"),
        (HEADER + "," * 20_000 + "\n" * 1_000, "limits are"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_an_unreadable_file_is_refused_with_its_cause(content, cause):
    with pytest.raises(SpreadsheetError, match=re.escape(cause)):
        read_results(content)


def test_a_formatted_empty_cell_does_not_count_towards_the_limits():
    assert read_results(make_xlsx(ROWS, XFD1048576="0%")) == EXPECTED


def test_a_zip_bomb_is_refused_whatever_size_it_declares(monkeypatch):
    monkeypatch.setattr(xlsx_reader, "MAX_UNCOMPRESSED_BYTES", 1 << 20)
    size = 2 << 20
    bomb = rewrite_member(make_xlsx(ROWS), "xl/theme/theme1.xml", lambda xml: xml.ljust(size))

    with pytest.raises(SpreadsheetError, match="expands to more than 1 MiB"):
        read_results(bomb)
    with pytest.raises(SpreadsheetError, match="wrong checksum"):
        read_results(bomb.replace(size.to_bytes(4, "little"), (100).to_bytes(4, "little")))


def test_the_row_limit_applies_to_csv(monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 2)

    assert read_results(CLEAN) == EXPECTED
    with pytest.raises(SpreadsheetError, match="row 3"):
        read_results(CLEAN + ROW)


def test_ignored_content_is_listed():
    rows = make_rows(
        {"Branch": "Olaya", "Description": "Blue"},
        {"invoice_number": "Total", "invoice_date": "", "item_name": ""},
    )

    assert InvoiceSpreadsheet(make_csv(rows)).list_notices() == [
        "Ignored columns: Branch, Description.",
        "Ignored rows of totals: 3.",
    ]
    assert read_results(f"{HEADER},VAT amount\n{ROW},105", ignored_columns=("vat_amount",)) == EXPECTED
