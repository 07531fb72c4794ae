"""Tests that verification accepts intact invoices and detects tampering."""

import base64
import random
import re

import pytest

from domain.zatca import qr, ubl
from domain.zatca.csr import generate_private_key
from domain.zatca.signing import InvoiceSigner
from domain.zatca.verification import compute_invoice_hash, extract_certificate, extract_qr, verify_invoice
from tests.domain.zatca.invoices import (
    CERTIFICATE,
    SIGNER,
    build_line,
    build_request,
    issue_certificate,
    sign_invoice,
)

SIGNED = sign_invoice(build_request())
XML = SIGNED.xml.encode()


def replace_in_xml(old, new):
    assert old in SIGNED.xml
    return SIGNED.xml.replace(old, new).encode()


def find_element_xml(name):
    return re.search(f"<{name}[ >].*?</{name}>", SIGNED.xml)[0]


def test_hash_qr_and_certificate_are_extracted_from_an_intact_invoice():
    assert verify_invoice(XML) == verify_invoice(b"\xef\xbb\xbf" + XML) == []
    assert (compute_invoice_hash(XML), extract_qr(XML), extract_certificate(XML)) == (
        SIGNED.hash,
        SIGNED.qr,
        CERTIFICATE,
    )


TAMPERING = {
    "a name": (replace_in_xml("Office chair", "Office table"), "invoice hash"),
    "whitespace": (replace_in_xml("</cac:Signature>", "</cac:Signature> "), "invoice hash"),
    "an instruction": (replace_in_xml("<Invoice", "<?xml-stylesheet href='x'?><Invoice"), "invoice hash"),
    "the signing time": (replace_in_xml("<xades:SigningTime>2", "<xades:SigningTime>1"), "signed properties"),
    "the serial": (replace_in_xml(SIGNER.certificate.serial, "7"), "certificate serial number"),
    "the issuer": (replace_in_xml("CN=Test CA", "CN=Other CA"), "certificate issuer"),
    "the certificate": (
        replace_in_xml(CERTIFICATE, issue_certificate(generate_private_key())),
        "certificate digest",
    ),
    "a broken certificate": (replace_in_xml(CERTIFICATE, CERTIFICATE[:40]), "cannot be read"),
    "no signature": (replace_in_xml(find_element_xml("ext:UBLExtensions"), ""), "not signed"),
    "no properties": (
        replace_in_xml(find_element_xml("xades:SignedProperties"), ""),
        "properties are missing",
    ),
    "no QR": (replace_in_xml(SIGNED.qr, ""), "QR code is missing"),
    "another QR": (replace_in_xml(SIGNED.qr, sign_invoice(build_request(build_line(1))).qr), "QR field 4"),
    "an unsigned extra": (
        replace_in_xml(find_element_xml("cac:Signature"), find_element_xml("cac:Signature") * 2),
        "more than one",
    ),
    "another key": (
        sign_invoice(build_request(), signer=InvoiceSigner(generate_private_key(), CERTIFICATE)).xml.encode(),
        "signature",
    ),
}


@pytest.mark.parametrize("case", TAMPERING)
def test_tampering_is_reported_with_its_cause(case):
    xml, message = TAMPERING[case]
    assert message in " ".join(verify_invoice(xml))


def test_tampering_with_a_recomputed_hash_fails_the_signature_check():
    forged = replace_in_xml("Office chair", "Office table")
    new_hash = compute_invoice_hash(forged).encode()
    new_qr = qr.encode(qr.decode(SIGNED.qr) | {6: new_hash}).encode()
    rehashed = forged.replace(SIGNED.hash.encode(), new_hash).replace(SIGNED.qr.encode(), new_qr)
    assert verify_invoice(rehashed) == ["The signature does not match the document and its certificate."]


@pytest.mark.parametrize("tag", range(1, 10))
def test_each_qr_field_is_checked(tag):
    fields = qr.decode(SIGNED.qr)
    fields_without_tag = {other: value for other, value in fields.items() if other != tag}
    for invalid_fields in (fields | {tag: b"1" + fields[tag]}, fields_without_tag):
        (message,) = verify_invoice(replace_in_xml(SIGNED.qr, qr.encode(invalid_fields)))
        assert message.startswith(f"QR field {tag} ")


@pytest.mark.parametrize(
    "invalid_xml",
    [
        b"",
        b"\xff\xfe\x00",
        b"{}",
        b"<html/>",
        XML[:-20],
        b"<a>" * 5000,
        b'<?xml version="1.0" encoding="x"?><a/>',
    ],
    ids=range(7),
)
def test_invalid_xml_is_reported_and_not_raised(invalid_xml):
    assert len(verify_invoice(invalid_xml)) == 1
    assert extract_certificate(invalid_xml) is None
    with pytest.raises(ValueError, match="The document is not"):
        compute_invoice_hash(invalid_xml)


def test_an_entity_is_never_expanded(tmp_path):
    private_file = tmp_path / "private.txt"
    private_file.write_text("contents")
    doctype = f'<!DOCTYPE Invoice [<!ENTITY x SYSTEM "{private_file.as_uri()}">]><Invoice'
    xml = replace_in_xml("<Invoice", doctype).replace(SIGNED.qr.encode(), b"&x;")
    assert verify_invoice(xml) == ["The document has a DOCTYPE, which an invoice may not."]
    assert "contents" not in extract_qr(xml)


def test_qr_extraction_ignores_whitespace_and_a_qr_in_a_comment_is_reported():
    wrapped = replace_in_xml(SIGNED.qr, f"\n  {SIGNED.qr[:76]}&#13;\n{SIGNED.qr[76:]}\n")
    assert (extract_qr(wrapped), verify_invoice(wrapped)) == (SIGNED.qr, [])
    fake_qr_xml = ubl.render_attachment("QR", "AQFB")
    assert verify_invoice(replace_in_xml("<cbc:ProfileID>", f"<!--{fake_qr_xml}--><cbc:ProfileID>")) == [
        "The QR code has unexpected markup, or an XML comment contains another QR code."
    ]
    signed = sign_invoice(build_request(invoice_number="QR", note=fake_qr_xml))
    assert extract_qr(signed.xml.encode()) == signed.qr


def flip_random_bit(data, rng):
    position = rng.randrange(len(data))
    return data[:position] + bytes([data[position] ^ 1 << rng.randrange(8)]) + data[position + 1 :]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_flipped_bit_never_raises_and_is_detected_in_signed_content():
    rng = random.Random(1)
    envelope, rest = XML.split(b"<cac:AccountingSupplierParty>")
    for _ in range(300):
        assert verify_invoice(envelope + flip_random_bit(b"<cac:AccountingSupplierParty>" + rest, rng))
        certificate = base64.b64encode(flip_random_bit(base64.b64decode(CERTIFICATE), rng)).decode()
        assert verify_invoice(replace_in_xml(CERTIFICATE, certificate))
        assert isinstance(verify_invoice(flip_random_bit(XML, rng)), list)
