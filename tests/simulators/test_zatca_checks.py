"""Tests that each ZATCA check detects its violation, and that ZATCA's official samples pass."""

import base64
import re
import runpy

import pytest

from simulators.zatca.certificates import IssuedCertificate
from simulators.zatca.invoice import ParsedInvoice
from simulators.zatca.submission import check_content
from tests.simulators.saudi_unit import (
    NOW,
    VAT_NUMBER,
    UnitClient,
    build_body,
    build_unsigned_xml,
    encode_base64,
    get_codes,
)
from tests.support.shared_data import require_shared_path


def replace_once(xml, pattern, replacement):
    result, count = re.subn(pattern, replacement, xml, count=1)
    assert count == 1
    return result


def build_substitution(element, value):
    """Return a (pattern, replacement) pair that sets the text of the first `element` to `value`."""
    return rf"(<{element}(?: [^>]*)?>)[^<]*", rf"\g<1>{value}"


def test_official_samples_pass_with_only_the_late_reporting_warning():
    certificate = IssuedCertificate.from_text(
        require_shared_path("data/zatca/cert/cert.pem").read_text().strip()
    )
    samples = sorted(require_shared_path("data/zatca/samples").rglob("*.xml"))
    assert len(samples) == 16
    for path in samples:
        invoice = ParsedInvoice(path.read_bytes())
        actual_codes = [diagnostic.code for diagnostic in check_content(invoice, certificate, NOW)]
        assert actual_codes == (["BR-KSA-98"] if invoice.is_simplified else []), path.name


def test_the_cleared_copy_keeps_the_hash_and_passes_an_independent_checker(authorities, unit):
    check_invoice = runpy.run_path(str(require_shared_path("tools/check_zatca.py")))["check"]
    sample = require_shared_path("data/zatca/samples/Standard/Invoice/Standard_Invoice.xml").read_text()
    indented = unit.sign_xml(sample).replace("\n", "\r\n")
    for xml in (unit.build_standard(), build_unsigned_xml("INV-2"), indented):
        cleared = base64.b64decode(unit.clear_invoice(xml).json()["clearedInvoice"])
        assert check_invoice(cleared)[0] == []
        assert ParsedInvoice(cleared).hash == build_body(xml)["invoiceHash"]
        assert authorities.zatca.ca.stamp_certificate.text.encode() in cleared
        assert unit.certificate.text.encode() not in cleared


ERROR_CASES = [
    ("BR-KSA-EN16931-01", *build_substitution("cbc:ProfileID", "clearance:1.0")),
    ("BR-KSA-EN16931-02", *build_substitution("cbc:TaxCurrencyCode", "USD")),
    ("BR-05", *build_substitution("cbc:DocumentCurrencyCode", "")),
    ("BR-KSA-03", *build_substitution("cbc:UUID", "a b")),
    ("BR-03", *build_substitution("cbc:IssueDate", "2026-02-30")),
    ("BR-KSA-04", *build_substitution("cbc:IssueDate", "2026-03-02")),
    ("BR-KSA-70", *build_substitution("cbc:IssueTime", "12:00:00+03:00")),
    ("BR-KSA-05", *build_substitution("cbc:InvoiceTypeCode", "380")),
    ("BR-KSA-17", *build_substitution("cbc:InvoiceTypeCode", "381")),
    ("BR-KSA-06", "0100000", "01000"),
    ("BR-KSA-33", "<cbc:UUID>7</cbc:UUID>", ""),
    ("BR-KSA-34", "<cbc:UUID>7<", "<cbc:UUID>x7<"),
    ("BR-KSA-44", "399999999800003", "DE123456789"),
    ("BR-CUSTOM-VALIDATION-01", "399999999800003", VAT_NUMBER),
    ("certificate-permissions", VAT_NUMBER, "399999999700003"),
    ("BR-KSA-39", VAT_NUMBER, ""),
    ("BR-KSA-40", VAT_NUMBER, "12"),
    ("BR-KSA-F-04", *build_substitution("cbc:InvoicedQuantity", "-4")),
    ("BR-15", "<cbc:PayableAmount.*</cbc:PayableAmount>", ""),
    ("BR-16", "<cac:InvoiceLine>.*</cac:InvoiceLine>", ""),
    ("BR-CO-04", "<cac:ClassifiedTaxCategory><cbc:ID>S", "<cac:ClassifiedTaxCategory><cbc:ID>"),
    ("BR-CO-11", "<cbc:PayableAmount", r"<cbc:AllowanceTotalAmount>1</cbc:AllowanceTotalAmount>\g<0>"),
    ("BR-CO-12", "<cbc:PayableAmount", r"<cbc:ChargeTotalAmount>1</cbc:ChargeTotalAmount>\g<0>"),
    ("BR-CO-14", "30.00(</cbc:TaxAmount><cac:TaxCategory>)", r"30.01\1"),
    ("BR-CO-15", *build_substitution("cbc:TaxInclusiveAmount", "230.01")),
    ("BR-CO-18", "<cac:TaxSubtotal>.*</cac:TaxSubtotal>", ""),
    ("BR-CL-18", "<cbc:ID>S<", "<cbc:ID>X<"),
    ("BR-Z-09", "<cbc:ID>S<", "<cbc:ID>Z<"),
    ("BR-KSA-84", *build_substitution("cbc:Percent", "14")),
    ("BR-KSA-52", '<cac:TaxTotal><cbc:TaxAmount currencyID="SAR">15.*?</cac:TaxTotal>', ""),
    ("BR-KSA-53", "<cbc:RoundingAmount.*?</cbc:RoundingAmount>", ""),
    ("BR-KSA-EN16931-12", "</cac:Price>", r"<cbc:BaseQuantity>0</cbc:BaseQuantity>\g<0>"),
]
WARNING_CASES = [
    ("BR-02", *build_substitution("cbc:ID", "")),
    ("BR-06", *build_substitution("cbc:RegistrationName", "")),
    ("BR-KSA-09", "Tahlia Street", ""),
    ("BR-KSA-63", "King Fahd Road", ""),
    ("BR-KSA-42", "Sample Stores", ""),
    ("BR-KSA-81", "(<cac:AccountingCustomerParty>.*?)1010528374(.*?)399999999800003", r"\1\2"),
    ("BR-KSA-15", "<cac:Delivery>.*</cac:Delivery>", ""),
    ("BR-KSA-26", *build_substitution("cbc:EmbeddedDocumentBinaryObject", "MA==")),
    ("BR-KSA-61", *build_substitution("cbc:EmbeddedDocumentBinaryObject", "")),
    ("BR-KSA-51", *build_substitution("cbc:RoundingAmount", "115.01")),
    ("BR-KSA-EN16931-11", *build_substitution("cbc:PriceAmount", "25.01")),
    ("BR-KSA-EN16931-09", "<cac:TaxTotal>.*?</cac:TaxTotal>", ""),
    ("BR-CO-10", *build_substitution("cbc:LineExtensionAmount", "201")),
    ("BR-CO-13", '(?<=">)100.00', "101.00"),
    ("BR-CO-16", *build_substitution("cbc:PayableAmount", "229")),
    ("BR-CO-17", *build_substitution("cbc:TaxableAmount", "201")),
    ("BR-S-08", *build_substitution("cbc:TaxableAmount", "200.01")),
    ("BR-E-01", "<cac:ClassifiedTaxCategory><cbc:ID>S", "<cac:ClassifiedTaxCategory><cbc:ID>E"),
]


def test_each_error_rule_rejects_and_books_nothing(authorities, unit):
    for code, pattern, replacement in ERROR_CASES:
        response = unit.clear_invoice(replace_once(build_unsigned_xml(), pattern, replacement))
        assert code in get_codes(response)
        assert (response.status, response.json()["clearanceStatus"]) == (400, "NOT_CLEARED")
    assert authorities.zatca.ledger() == []


def test_each_warning_rule_warns_and_books_the_invoice(authorities, unit):
    for code, pattern, replacement in WARNING_CASES:
        response = unit.clear_invoice(replace_once(build_unsigned_xml(), pattern, replacement))
        assert code in get_codes(response, "warning")
        assert (response.status, response.json()["clearanceStatus"]) == (202, "CLEARED")
    assert len(authorities.zatca.ledger()) == len(WARNING_CASES)


def test_the_current_date_uses_riyadh_time(authorities, unit):
    authorities.clock.advance(12 * 3600)
    assert (
        unit.clear_invoice(
            replace_once(build_unsigned_xml(), *build_substitution("cbc:IssueDate", "2026-03-02"))
        ).status
        == 200
    )


@pytest.mark.parametrize(
    ("code", "pattern", "replacement"),
    [
        ("invalid-signature-value", "Office chair", "Office table"),
        ("invalid-signature-value", *build_substitution("ds:SignatureValue", "AAAA")),
        ("invalid-digest-value", *build_substitution("ds:DigestValue", "AAAA")),
        ("signed-properties-hashing", "<xades:SigningTime>", r"\n\g<0>"),
        ("certificate-hashing", "(<xades:CertDigest>.*?<ds:DigestValue>)", r"\1A"),
        ("certificate-issuer-name", ", DC=", ",DC="),
        ("certificate-serial-number", *build_substitution("ds:X509SerialNumber", "1")),
        ("BR-KSA-30", "<cac:Signature.*</cac:Signature>", ""),
        ("BR-KSA-60", "<ext:UBLExtensions.*</ext:UBLExtensions>", ""),
    ],
)
def test_an_invalid_signature_is_rejected(unit, code, pattern, replacement):
    assert code in get_codes(unit.report_invoice(replace_once(unit.build_simplified(), pattern, replacement)))


def test_another_units_signature_is_rejected(authorities, unit):
    other_unit = UnitClient(authorities).submit_csr().obtain_production_credentials()
    assert get_codes(unit.report_invoice(other_unit.build_simplified())) == ["invalid-signing-certificate"]


def test_every_qr_tag_is_compared(unit):
    xml = unit.build_simplified()
    encoded = ParsedInvoice(xml.encode()).qr
    raw, offset, error_codes = base64.b64decode(encoded), 0, set()
    while offset < len(raw):
        corrupted = raw[: offset + 2] + b"?" + raw[offset + 3 :]
        if raw[offset] != 3:
            (code,) = get_codes(unit.report_invoice(xml.replace(encoded, encode_base64(corrupted))))
            error_codes.add(code)
        else:
            wrong_timestamp_xml = xml.replace(encoded, encode_base64(corrupted))
        assert get_codes(unit.report_invoice(xml.replace(encoded, encode_base64(raw[:offset])))) == [
            "QRCODE_INVALID"
        ]
        offset += 2 + raw[offset + 1]
    assert len(error_codes) == 8
    assert get_codes(unit.report_invoice(xml.replace(encoded, "A" * 1004))) == ["BR-CL-KSA-14"]
    assert get_codes(unit.report_invoice(wrong_timestamp_xml), "warning") == [
        "invoiceTimeStamp_QRCODE_INVALID"
    ]


def test_the_body_must_match_the_xml(unit):
    assert get_codes(unit.report_invoice(unit.build_simplified(), invoiceHash="AAAA")) == [
        "invalid-invoice-hash"
    ]
    assert get_codes(unit.report_invoice(unit.build_simplified(), uuid="other")) == ["invalid-uuid"]


def test_an_unparseable_invoice_is_rejected_and_its_call_is_recorded(authorities, unit):
    documents = [
        "",
        "<a/>",
        '<!DOCTYPE Invoice [<!ENTITY a "b">]>' + build_unsigned_xml(),
        replace_once(build_unsigned_xml(), *build_substitution("cbc:PayableAmount", "NaN")),
        replace_once(build_unsigned_xml(), "<cac:Delivery>", r"<cbc:Note>Out of order</cbc:Note>\g<0>"),
        replace_once(build_unsigned_xml(), "<cac:Item>", r'\g<0><x xmlns="urn:x"/>'),
        replace_once(
            build_unsigned_xml(), "<cac:AccountingCustomerParty>.*</cac:AccountingCustomerParty>", ""
        ),
    ]
    for invoice_field in [None, 7, "не base64", *(encode_base64(xml.encode()) for xml in documents)]:
        assert get_codes(unit.report_invoice(unit.build_simplified(), invoice=invoice_field)) == [
            "XSD_ZATCA_INVALID"
        ]
        assert authorities.zatca.calls()[-1]["status"] == 400
