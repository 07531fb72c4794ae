"""Tests that each signed sample of ZATCA's SDK verifies, and can be reproduced from a request."""

from decimal import Decimal

import pytest
from lxml import etree

from domain.zatca.ubl import NAMESPACES
from domain.zatca.verification import compute_invoice_hash, extract_certificate, extract_qr, verify_invoice
from tests.domain.zatca.invoices import (
    BUYER,
    build_request,
    find_texts,
    run_checker,
    sign_invoice,
    validate_request,
)
from tests.support.shared_data import SHARED_DIRECTORY, require_shared_path

SAMPLES_DIRECTORY = "data/zatca/samples"
parametrize_samples = pytest.mark.parametrize(
    "path", sorted((SHARED_DIRECTORY / SAMPLES_DIRECTORY).rglob("*.xml")), ids=lambda p: p.stem
)


def test_the_samples_exist():
    assert len(list(require_shared_path(SAMPLES_DIRECTORY).rglob("*.xml"))) >= 16


@parametrize_samples
def test_a_sample_verifies(path):
    xml = path.read_bytes()
    assert verify_invoice(xml) == []
    assert [compute_invoice_hash(xml)] == find_texts(
        xml, "//*[@Id='invoiceSignedData']/*[local-name()='DigestValue']"
    )
    assert [extract_qr(xml)] == find_texts(xml, "*[cbc:ID='QR']//cbc:EmbeddedDocumentBinaryObject")
    assert extract_certificate(xml) == require_shared_path("data/zatca/cert/cert.pem").read_text().strip()
    assert verify_invoice(xml.replace(b"</cbc:IssueDate>", b"</cbc:IssueDate> ", 1)) != []


def find_text(element, path):
    return element.xpath(f"string({path})", namespaces=NAMESPACES)


def find_elements(element, path):
    return element.xpath(path, namespaces=NAMESPACES)


def extract_tax_fields(root, element, path):
    category = find_text(element, f"{path}/cbc:ID")
    code = find_text(root, f"cac:TaxTotal//cac:TaxCategory[cbc:ID='{category}']/cbc:TaxExemptionReasonCode")
    return {
        "tax_category": category,
        "tax_rate": find_text(element, f"{path}/cbc:Percent"),
        "exemption_code": code,
    }


def convert_to_request(root):
    flags = find_text(root, "cbc:InvoiceTypeCode/@name")
    currency = find_text(root, "cbc:DocumentCurrencyCode")
    lines = [
        {
            "name": find_text(line, "cac:Item/cbc:Name"),
            "quantity": find_text(line, "cbc:InvoicedQuantity"),
            "unit_price": find_text(line, "cac:Price/cbc:PriceAmount"),
            **extract_tax_fields(root, line, "cac:Item/cac:ClassifiedTaxCategory"),
        }
        for line in find_elements(root, "cac:InvoiceLine[not(cac:DocumentReference)]")
    ]
    prepayments = [
        {
            "invoice_number": find_text(line, "cac:DocumentReference/cbc:ID"),
            "invoice_date": find_text(line, "concat(.//cbc:IssueDate, 'T', .//cbc:IssueTime)"),
            "taxable_amount": find_text(line, ".//cbc:TaxableAmount"),
            "tax_amount": find_text(line, ".//cac:TaxSubtotal/cbc:TaxAmount"),
            **extract_tax_fields(root, line, ".//cac:TaxCategory"),
        }
        for line in find_elements(root, "cac:InvoiceLine[cac:DocumentReference]")
    ]
    charges = [
        {
            "amount": find_text(charge, "cbc:Amount"),
            "reason": find_text(charge, "cbc:AllowanceChargeReason"),
            "reason_code": find_text(charge, "cbc:AllowanceChargeReasonCode"),
            **extract_tax_fields(root, charge, "cac:TaxCategory"),
        }
        for charge in find_elements(root, "cac:AllowanceCharge[cbc:ChargeIndicator='true']")
    ]
    names = ("third_party", "nominal", "export", "summary", "self_billed")
    return build_request(
        *lines,
        **(BUYER if flags.startswith("01") else {}),
        **{name: flag == "1" for name, flag in zip(names, flags[2:], strict=True)},
        invoice_type=find_text(root, "cbc:InvoiceTypeCode"),
        original_invoice_number=find_text(root, "cac:BillingReference//cbc:ID"),
        reason=find_text(root, "cac:PaymentMeans/cbc:InstructionNote"),
        currency=currency,
        exchange_rate={"SAR": None, "USD": "3.75"}[currency],
        discount=find_text(root, "cac:AllowanceCharge[cbc:ChargeIndicator='false']/cbc:Amount"),
        payable_rounding=find_text(root, "//cbc:PayableRoundingAmount"),
        charges=charges,
        prepayments=prepayments,
    )


def extract_figures(root):
    def extract_amounts(path):
        elements = find_elements(root, path)
        return sorted((e.tag, e.get("currencyID"), Decimal(e.text)) for e in elements if Decimal(e.text))

    return {
        "kind": find_text(root, "concat(cbc:InvoiceTypeCode, ' ', cbc:InvoiceTypeCode/@name)"),
        "totals": extract_amounts("cac:LegalMonetaryTotal/*"),
        "tax": extract_amounts("cac:TaxTotal/cbc:TaxAmount"),
        "lines": extract_amounts("cac:InvoiceLine/cbc:LineExtensionAmount"),
        "breakdown": sorted(
            (
                find_text(subtotal, "cac:TaxCategory/cbc:ID"),
                find_text(subtotal, ".//cbc:TaxExemptionReasonCode"),
                *(
                    Decimal(find_text(subtotal, f".//cbc:{name}"))
                    for name in ("Percent", "TaxableAmount", "TaxAmount")
                ),
            )
            for subtotal in find_elements(root, "//cac:TaxSubtotal")
        ),
    }


@parametrize_samples
def test_a_sample_written_as_a_request_has_the_same_figures(path):
    sample = etree.fromstring(path.read_bytes())
    invoice = convert_to_request(sample)
    assert validate_request(invoice).errors == []
    signed = sign_invoice(invoice)
    assert extract_figures(etree.fromstring(signed.xml.encode())) == extract_figures(sample)
    assert run_checker(signed) == ([], [])
