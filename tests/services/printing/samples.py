"""One invoice of each kind, and logos, for the tests of printing."""

from io import BytesIO

from PIL import Image

from domain.zatca.parties import Seller
from services.printing.rendering import PrintJob, render_pdf
from tests.domain.zatca.invoices import (
    ADDRESS,
    FOREIGN_BUYER,
    NOTE_FIELDS,
    SELLER_FIELDS,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    sign_invoice,
)
from tests.support.samples import BUYER

SELLER = Seller.model_validate(
    SELLER_FIELDS | {"alternate_name": "Example Trading", "address": ADDRESS | {"additional_number": "3918"}}
)
LAYOUTS = ("a4", "receipt")

COMPLETE_REQUEST = build_request(
    build_line("1200", 4, name="مكتب", alternate_name="Standing desk", sku="DK-160", discount="301"),
    build_line("17.125", "2.5", name="Cable", unit_code="MTR", charge=build_charge("7", reason="Cutting")),
    build_line("63", name="Insulin", **build_exemption("Z", "VATEX-SA-35")),
    build_line("64", name="Gold", **build_exemption("Z", "VATEX-SA-36")),
    **BUYER,
    invoice_number="INV-2027/0142",
    buyer_alternate_name="Second buyer name",
    currency="USD",
    exchange_rate="3.75",
    discount={"amount": "41", "tax_rate": 15},
    charges=[build_charge("152", tax_rate=15)],
    prepayments=[build_prepayment("220")],
    payable_rounding="0.07",
    supply_date="2026-11-03",
    supply_end_date="2026-11-29",
    due_date="2999-02-07",
    iban="SA0380000000608010167519",
    payment_means="42",
    purchase_order="PO-7731",
    contract_id="CT-88",
    note="Leave at the gate",
    summary=True,
)
REQUESTS = {
    "Tax Invoice": COMPLETE_REQUEST,
    "Simplified Tax Invoice": build_request(),
    "Credit Note": build_request(invoice_type="381", **BUYER, **NOTE_FIELDS),
    "Simplified Credit Note": build_request(invoice_type="381", **NOTE_FIELDS),
    "Debit Note": build_request(invoice_type="383", **FOREIGN_BUYER, **NOTE_FIELDS),
    "Simplified Debit Note": build_request(invoice_type="383", **NOTE_FIELDS),
    "Prepayment Tax Invoice": build_request(invoice_type="386", **BUYER),
    "Simplified Prepayment Tax Invoice": build_request(invoice_type="386"),
}


def render_request(request, **options):
    job = {"xml": sign_invoice(request, SELLER).xml, "attachment_name": "invoice.xml"} | options
    return render_pdf(PrintJob(**job))


def build_image(image_format="PNG", mode="RGBA", size=(300, 100)):
    Image.new(mode, size, 90).save(file := BytesIO(), image_format)
    return file.getvalue()
