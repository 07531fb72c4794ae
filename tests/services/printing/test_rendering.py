"""What a printed invoice shows, as an independent PDF reader finds it."""

import sys
import unicodedata
from decimal import Decimal
from itertools import batched
from random import Random

import pypdfium2
import pytest

from domain.zatca.codes import EXEMPTIONS
from domain.zatca.parties import MAX_SELLER_NAME_BYTES
from services.printing.branding import Branding
from services.printing.content import read_invoice_content
from services.printing.errors import NotPrintableError
from services.printing.labels import ARABIC_EXEMPTION_REASONS
from services.printing.rendering import MAX_LINES, PrintJob, render_pdf
from services.printing.text import prepare_text
from tests.domain.zatca.invoices import (
    NOTE_FIELDS,
    build_charge,
    build_line,
    build_request,
    find_texts,
    sign_invoice,
)
from tests.services.printing.samples import COMPLETE_REQUEST, LAYOUTS, REQUESTS, SELLER, render_request
from tests.support.pdf import extract_attachments, extract_text, list_page_sizes_mm, scan_qr
from tests.support.samples import BUYER
from tests.support.shared_data import require_shared_path

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def list_character_boxes(page):
    text_page = page.get_textpage()
    characters = (
        (chr(pypdfium2.raw.FPDFText_GetUnicode(text_page, index)), text_page.get_charbox(index))
        for index in range(text_page.count_chars())
    )
    return [(character, box) for character, box in characters if character.isalnum()]


def render_names(names, **options):
    return render_request(build_request(*(build_line(name=f"x{name}x") for name in names)), **options)


@each_layout
def test_every_field_and_amount_is_printed(layout):
    text = extract_text(render_request(COMPLETE_REQUEST, layout=layout))
    expected_texts = [
        *("INV-2027/0142", "2026-11-03", "2026-11-29", "2999-02-07", "PO-7731", "CT-88", "Summary invoice"),
        COMPLETE_REQUEST.invoice_date.strftime("%Y-%m-%d %H:%M:%S"),
        *("Example Trading", "399999999900003", "1010528374", "3918", "2322 King Fahd Road, Olaya"),
        *("Sample Stores", "Second buyer name", "399999999800003", "Riyadh 12222, Saudi Arabia"),
        *("Standing desk", "DK-160", "1,200.00", "301.00", "4,499.00", "674.85", "5,173.85"),
        *("17.125", "2.5", "MTR", "Cutting", "7.00", "49.81", "7.47", "57.28"),
        *("4,675.81", "-41.00", "Delivery", "152.00", "4,659.81", "127.00", "4,786.81", "698.97", "5,485.78"),
        *("ADV-1", "2020-01-05", "220.00", "33.00", "-253.00", "0.07", "USD", "5,232.85", "2,621.14", "3.75"),
        *("Medicines and medical equipment; Qualifying metals", "VATEX-SA-35"),
        *("SA0380000000608010167519", "Bank account", "Leave at the gate"),
    ]
    assert [expected for expected in expected_texts if expected not in text] == []
    assert "Test document" not in text


def test_each_exemption_of_a_subtotal_has_its_reason_in_arabic():
    content = read_invoice_content(sign_invoice(COMPLETE_REQUEST).xml.encode())
    assert "الأدوية والمعدات الطبية؛ المعادن المؤهلة" in "".join(row.reason for row in content.tax_subtotals)
    assert ARABIC_EXEMPTION_REASONS.keys() == EXEMPTIONS.keys()


@pytest.mark.parametrize("title", REQUESTS)
def test_each_kind_has_its_title_qr_and_xml(title):
    signed = sign_invoice(REQUESTS[title], SELLER)
    pdf = render_request(REQUESTS[title], layout="receipt" if "Simplified" in title else "a4")
    text = extract_text(pdf)
    assert (title in text, "Simplified" in text) == (True, "Simplified" in title)
    assert [value in text for value in NOTE_FIELDS.values()] == ["Note" in title] * 2
    assert (scan_qr(pdf), extract_attachments(pdf)) == (signed.qr, {"invoice.xml": signed.xml.encode()})


@each_layout
def test_the_densest_qr_decodes(layout):
    signed = sign_invoice(
        build_request(), SELLER.model_copy(update={"name": "ش" * (MAX_SELLER_NAME_BYTES // 2)})
    )
    assert scan_qr(render_pdf(PrintJob(xml=signed.xml, attachment_name=None, layout=layout))) == signed.qr


def test_zatcas_own_samples_print():
    """A cleared copy is ZATCA's text, so the reader must not depend on this product's formatting."""
    paths = [
        path
        for path in require_shared_path("data/zatca/samples").rglob("*.xml")
        if "PayableAmount>" in path.read_text("utf-8")
    ]
    assert paths
    for path in paths:
        xml = path.read_text("utf-8")
        (payable,) = find_texts(xml, "//cbc:PayableAmount")
        assert f"{Decimal(payable):,f}" in extract_text(
            render_pdf(PrintJob(xml=xml, attachment_name="invoice.xml"))
        ), path


def test_a_long_invoice_repeats_its_header_and_numbers_its_pages():
    pdf = render_names([f"{index}" for index in range(90)])
    text = extract_text(pdf)
    assert list_page_sizes_mm(pdf) == [(210, 297)] * 3
    assert (text.count("Unit price"), "3 / 3" in text, text.count("10,350.00")) == (3, True, 2)
    assert all(f"x{index}x" in text for index in range(90))


def test_a_receipt_is_one_page_of_its_own_length_up_to_what_pdf_a_allows():
    ((width, short_height),) = list_page_sizes_mm(render_names("a", layout="receipt"))
    ((_, long_height),) = list_page_sizes_mm(render_names("a" * 20, layout="receipt"))
    assert (width, short_height < 220 < long_height) == (80, True)
    assert list_page_sizes_mm(render_names(["a\n" * 400] * 2, layout="receipt")) == [(80, 3000)] * 2


@each_layout
def test_markup_stays_text(layout):
    markup = '#panic("a") $x$ *b* <c> @d \\u{41} ]] // -- &amp;'
    request = build_request(build_line(name=markup), invoice_number=markup, note=markup, buyer_name=markup)
    text = extract_text(render_request(request, layout=layout, branding=Branding(footer=markup)))
    assert text.count(markup) >= 5


@each_layout
def test_the_longest_values_stay_on_the_page_and_are_complete(layout):
    word, label = "Ж" * 1000, "Ж" * 127
    line = build_line("99999999.123456789", "9999.123456", name=word, alternate_name=word, sku=label)
    request = build_request(
        line | {"charge": build_charge(reason=word)},
        build_line(name="Ж\n" * 500),
        **BUYER | {"buyer_name": word, "buyer_address": {"street": word, "city": label}},
        invoice_type="381",
        invoice_number=label,
        original_invoice_number=word * 5,
        reason=word,
        note="Ж\n" * 500,
        charges=[build_charge(reason=word, tax_rate=15)] * 3,
    )
    character_count = 0
    for page in pypdfium2.PdfDocument(render_request(request, layout=layout)):
        width, height = page.get_size()
        for character, (left, bottom, right, top) in list_character_boxes(page):
            assert 8 < left <= right < width - 8
            assert 8 < bottom <= top < height - 8
            character_count += character == "Ж"
    assert character_count == 15_000 + 3 * 127


def test_a_date_or_code_in_arabic_text_reads_from_left_to_right():
    pdf = render_request(build_request(build_line(name="دفعة 1987-65-43 للعقد"), invoice_number="A"))
    boxes = list_character_boxes(pypdfium2.PdfDocument(pdf)[0])
    visual_order = sorted(boxes, key=lambda item: (round(item[1][1] / 4), item[1][0]))
    assert "19876543" in "".join(character for character, _ in visual_order if character.isdigit())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("中 😀", "[U+4E2D] [U+1F600]"),
        ("Ａ e\u0301 ≥ ✓\ufe0f", "A é ≥ ✓"),
        ("5 \u20c1", "\u20685 ر.س\u2069"),
        ("\u202e10.05", "10.05"),
        ("a\r\n\r\n\tb\u2028c", "a\nb\nc"),
    ],
)
def test_unprintable_characters_are_replaced(text, expected):
    assert prepare_text(text) == expected


def list_accepted_characters():
    characters = map(chr, range(sys.maxunicode + 1))
    return [c for c in characters if unicodedata.category(c) not in ("Cc", "Cs", "Cn", "Co")]


def test_random_mixtures_of_scripts_and_marks_print():
    rng, characters = (
        Random(1),
        [c for c in list_accepted_characters() if c < "\u2800" or "\ufb00" < c < "\uffff"],
    )
    marks = [c for c in characters if unicodedata.category(c) in ("Mn", "Me", "Cf", "Zs")]
    arabic = [c for c in characters if "\u0600" <= c <= "\u06ff"]
    pools = [characters, marks, arabic, "a1 \n\u200d\u200c\u064e≥"]
    names = ["".join(rng.choice(rng.choice(pools)) for _ in range(200)) for _ in range(30)]
    assert "3,450.00" in extract_text(render_names(names))


@pytest.mark.slow
@each_layout
def test_every_character_prints(layout):
    characters = [
        c
        for c in list_accepted_characters()
        if "[U+" not in prepare_text(f"a{c}") or "[U+" not in prepare_text(f"ب{c}")
    ]
    assert len(characters) > 5000
    for base in ("a", "ب", " ", "≥"):
        names = [base + base.join(batch) for batch in batched(characters, 400, strict=False)]
        assert "Amount due" in extract_text(render_names(names, layout=layout))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([build_line()] * (MAX_LINES + 1), "it has 2,501 lines, and the limit for printing is 2,500"),
        ([build_line(name="a " * 499 + "ab")] * 420, "it counts as 2,520 lines"),
    ],
)
def test_an_invoice_over_the_limit_is_refused(lines, message):
    with pytest.raises(NotPrintableError, match=message):
        render_request(build_request(*lines))
