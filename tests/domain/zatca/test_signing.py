"""Tests invoice signing and QR encoding."""

import base64

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from pydantic import ValidationError

from domain.zatca import qr
from domain.zatca.amounts import calculate_totals
from domain.zatca.csr import generate_private_key
from domain.zatca.fields import normalize_invoice_number
from domain.zatca.parties import Seller
from domain.zatca.signing import FIRST_PIH, InvoiceSigner, UnsignedInvoice
from domain.zatca.verification import verify_invoice
from tests.domain.zatca.invoices import (
    BUYER,
    CERTIFICATE,
    KEY,
    NOW,
    SELLER,
    SELLER_FIELDS,
    SIGNER,
    UUID,
    build_charge,
    build_exemption,
    build_line,
    build_prepayment,
    build_request,
    find_texts,
    issue_certificate,
    load_checker,
    run_checker,
    sign_invoice,
)
from tests.support.shared_data import require_shared_path

MARKUP = ["&", "<", ">", '"', "'", "]]>", "&amp;", "&#xD;", "<!--", "<?x?>", "</cbc:Name>", "{0}", "%s", " "]
LETTERS = st.characters(exclude_categories=["Cc", "Cs", "Zl", "Zp"], exclude_characters="\ufffe\uffff")


def build_markup_strategy(prefix, *extra_pieces):
    pieces = st.lists(st.sampled_from([*MARKUP, *extra_pieces]) | LETTERS, max_size=3)
    return pieces.map(lambda selected: f"{prefix}{''.join(selected)}z")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    build_markup_strategy("a").filter(lambda label: len(label) <= 32),
    build_markup_strategy("b", "\r", "\n", "\r\n", "\t", "\u2028"),
)
def test_the_hash_is_that_of_the_canonical_form_and_text_stays_text(label, text):
    exempt = build_exemption("O", "VATEX-SA-OOS") | {"exemption_reason": text}
    invoice = build_request(
        build_line(name=text, unit_code=label, charge=build_charge(reason=text), **exempt),
        invoice_number=label,
        invoice_type=381,
        original_invoice_number=label,
        reason=text,
        note=text,
        purchase_order=label,
        contract_id=label,
        buyer_name=text,
        buyer_address={"street": text, "city": label, "district": label, "building_number": label},
        prepayments=[build_prepayment(invoice_number=label, uuid=label)],
    )
    signed = sign_invoice(invoice, Seller.model_validate(SELLER_FIELDS | {"name": label}))
    xml = signed.xml.encode()
    assert base64.b64decode(signed.hash) == load_checker().invoice_hash(xml)
    assert verify_invoice(xml) == []
    element_texts = [element.text for element in etree.fromstring(xml).iter()]
    assert find_texts(xml, "cbc:ID") == [normalize_invoice_number(label)]
    assert (element_texts.count(label), element_texts.count(text)) == (
        9 + (normalize_invoice_number(label) == label),
        7,
    )
    assert find_texts(xml, "cac:InvoiceLine[1]//@unitCode") == [label]


def test_the_first_previous_hash_is_zatcas():
    assert require_shared_path("data/zatca/cert/pih.txt").read_text().strip() == FIRST_PIH


def test_an_unsigned_invoice_can_be_signed_at_any_chain_position():
    unsigned = UnsignedInvoice(build_request(), SELLER)
    first = unsigned.sign(SIGNER, uuid=UUID, icv=1, previous_hash=FIRST_PIH, now=NOW)
    second = unsigned.sign(SIGNER, uuid=UUID, icv=2, previous_hash=first.hash, now=NOW)
    assert find_texts(second.xml, "*[cbc:ID='ICV']/cbc:UUID") == ["2"]
    assert find_texts(second.xml, "*[cbc:ID='PIH']//cbc:EmbeddedDocumentBinaryObject") == [first.hash]
    assert run_checker(second) == ([], [])
    assert unsigned.sign(SIGNER, uuid=UUID, icv=1, previous_hash=FIRST_PIH, now=NOW) == first


def test_no_line_end_is_signed_so_no_platform_can_change_a_digest():
    xml = sign_invoice(build_request()).xml
    assert verify_invoice(xml.replace("\n", "\r\n").encode()) == []
    assert "\n" not in xml.partition("<Invoice")[2]


def test_a_sample_saved_on_windows_still_verifies():
    xml = require_shared_path("data/zatca/samples/Simplified/Invoice/Simplified_Invoice.xml").read_bytes()
    assert verify_invoice(xml.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")) == []


def test_the_issuer_is_written_as_zatca_writes_it():
    signer = InvoiceSigner(KEY, require_shared_path("data/zatca/cert/cert.pem").read_text())
    assert signer.certificate.issuer == "CN=PRZEINVOICESCA4-CA, DC=extgazt, DC=gov, DC=local"
    assert (signer.key_matches, SIGNER.key_matches) == (False, True)


def test_markup_in_an_issuers_name_stays_text():
    assert run_checker(
        sign_invoice(build_request(), signer=InvoiceSigner(KEY, issue_certificate(KEY, "CN=A & B,DC=test")))
    ) == ([], [])


def test_the_signer_repr_contains_no_secret():
    assert repr(SIGNER) == f"InvoiceSigner(certificate serial {SIGNER.certificate.serial})"


def test_a_signer_rejects_an_invalid_key_or_certificate():
    other_curve = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with pytest.raises(ValueError, match="secp256k1"):
        InvoiceSigner(other_curve.decode(), CERTIFICATE)
    with pytest.raises(ValueError, match="not an unencrypted PEM key"):
        InvoiceSigner(generate_private_key()[:80], CERTIFICATE)
    with pytest.raises(ValueError, match="certificate cannot be read"):
        InvoiceSigner(KEY, CERTIFICATE[:80])
    with pytest.raises(ValueError, match="overflows a QR field"):
        InvoiceSigner(KEY, issue_certificate(KEY, issuer_key=rsa.generate_private_key(65537, 2048)))


def test_only_a_simplified_qr_has_the_certificates_signature():
    assert list(qr.decode(sign_invoice(build_request()).qr)) == [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert list(qr.decode(sign_invoice(build_request(**BUYER)).qr)) == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_phase_1_qr_has_riyadh_time_without_a_zone():
    invoice = build_request(invoice_date="2026-03-01T09:00:00Z", mode="PHASE_1")
    assert base64.b64decode(qr.build_phase1_qr(invoice, SELLER, calculate_totals(invoice))) == (
        b"\x01\x24" + SELLER.name.encode() + b"\x02\x0f399999999900003"
        b"\x03\x132026-03-01T12:00:00\x04\x06115.00\x05\x0515.00"
    )


@pytest.mark.parametrize(
    ("letter_count", "expected_header"), [(63, "017e"), (65, "018182"), (71, "01818e"), (180, "01820168")]
)
def test_a_long_seller_name_has_a_ber_length_and_fits_the_qr(letter_count, expected_header):
    seller = Seller.model_validate(SELLER_FIELDS | {"name": "ش" * letter_count})
    signed = sign_invoice(build_request(build_line("869565217391.29")), seller)
    assert base64.b64decode(signed.qr).startswith(bytes.fromhex(expected_header) + seller.name.encode())
    assert qr.decode(signed.qr)[1] == seller.name.encode()
    assert len(signed.qr) <= 1000
    assert run_checker(signed) == ([], [])


def test_a_seller_name_that_overflows_the_qr_is_rejected_and_never_truncated():
    with pytest.raises(ValidationError, match="takes 362 bytes"):
        Seller.model_validate(SELLER_FIELDS | {"name": "ش" * 181})


@pytest.mark.parametrize(
    ("raw", "expected_message"),
    [
        (b"\x01", "truncated"),
        (b"\x01\x82\x00", "truncated"),
        (b"\x01\x81\x80a", "truncated"),
        (b"\x01\x05abc", "truncated"),
        (b"\x01\x01a\x01\x01b", "twice"),
    ],
)
def test_a_malformed_qr_is_not_decoded(raw, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        qr.decode(base64.b64encode(raw).decode())
