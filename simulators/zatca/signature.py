"""Verifies an invoice's signature, digests and QR code."""

import base64
import hashlib
from collections.abc import Iterator
from xml.sax.saxutils import escape, quoteattr

from lxml import etree

from simulators.zatca.certificates import IssuedCertificate
from simulators.zatca.invoice import NAME_PATH, SELLER_PATH, ParsedInvoice
from simulators.zatca.responses import ValidationMessage, build_error, build_warning

DS = "http://www.w3.org/2000/09/xmldsig#"
XADES = "http://uri.etsi.org/01903/v1.3.2#"
ENVELOPED = "urn:oasis:names:specification:ubl:dsig:enveloped:xades"
_MAX_QR_CHARACTERS = 1000
_ERROR_CODES_BY_QR_TAG = {
    1: "sellerName_QRCODE_INVALID",
    2: "vatRegistrationNumber_QRCODE_INVALID",
    3: "invoiceTimeStamp_QRCODE_INVALID",
    4: "invoiceTotal_QRCODE_INVALID",
    5: "vatTotal_QRCODE_INVALID",
    6: "invoiceHash_QRCODE_INVALID",
    7: "INVOICE_SIGNATURE_VALUE_QRCODE_INVALID",
    8: "publicKey_QRCODE_INVALID",
    9: "CERTIFICATE_SIGNATURE_QRCODE_INVALID",
}
_FIELD_XPATHS = {
    name: etree.XPath(f"string(.//{path})", namespaces={"ds": DS, "xades": XADES}, smart_strings=False)
    for name, path in {
        "signature": "ds:SignatureValue",
        "certificate": "ds:X509Certificate",
        "hash": "ds:Reference[@Id='invoiceSignedData']/ds:DigestValue",
        "properties digest": "ds:Reference[@URI='#xadesSignedProperties']/ds:DigestValue",
        "certificate digest": "xades:CertDigest/ds:DigestValue",
        "issuer": "ds:X509IssuerName",
        "serial": "ds:X509SerialNumber",
    }.items()
}


def compute_hex_digest(text: str) -> str:
    """Return base64 of the hex SHA-256, the format of the certificate and signed-properties digests."""
    return base64.b64encode(hashlib.sha256(text.encode()).hexdigest().encode()).decode()


def build_qr_values(invoice: ParsedInvoice, signature: str, certificate: IssuedCertificate) -> list[bytes]:
    """Return the expected QR values in tag order, starting at tag 1."""
    payable = invoice.get_text("LegalMonetaryTotal/PayableAmount")
    # ZATCA's standard USD sample uses SAR; its rules require the document currency for simplified invoices.
    document_currency_taxes = (
        total.get_text("TaxAmount")
        for total in invoice.get_groups("TaxTotal")
        if total.get_groups("TaxSubtotal")
    )
    is_foreign_currency = invoice.get_text("DocumentCurrencyCode") != "SAR"
    tax = (
        next(document_currency_taxes, invoice.tax)
        if invoice.is_simplified and is_foreign_currency
        else invoice.tax
    )
    texts = (invoice.get_text(SELLER_PATH + NAME_PATH), invoice.vat_number, invoice.issued_at, payable, tax)
    values = [text.encode() for text in (*texts, invoice.hash, signature)] + [certificate.key_info]
    return [*values, certificate.signature] if invoice.is_simplified else values


def check_signature(invoice: ParsedInvoice, certificate: IssuedCertificate) -> Iterator[ValidationMessage]:
    """Verify that `invoice` is signed with `certificate`. A standard invoice may be unsigned."""
    if invoice.extensions is None:
        if invoice.is_simplified:
            yield build_error("BR-KSA-60", "A simplified invoice must carry a cryptographic stamp")
        return
    fields = {name: xpath(invoice.extensions) for name, xpath in _FIELD_XPATHS.items()}
    if fields["certificate"] != certificate.text:
        message = "The invoice is not signed with the certificate that authenticated this call"
        yield build_error("invalid-signing-certificate", message, "CERTIFICATE_ERRORS")
        return
    properties = invoice.extensions.find(f".//{{{XADES}}}SignedProperties")
    properties_text = "" if properties is None else _serialize_for_digest(properties, frozenset())
    for code, field_name, expected in (
        ("invalid-digest-value", "hash", invoice.hash),
        ("signed-properties-hashing", "properties digest", compute_hex_digest(properties_text)),
        ("certificate-hashing", "certificate digest", compute_hex_digest(certificate.text)),
        ("certificate-issuer-name", "issuer", certificate.issuer),
        ("certificate-serial-number", "serial", certificate.serial),
    ):
        if fields[field_name] != expected:
            yield build_error(
                code, f"The {field_name} in the signature should be {expected}", "SIGNATURE_ERRORS"
            )
    if not certificate.verify_signature(fields["signature"], invoice.digest):
        yield build_error("invalid-signature-value", "The signature does not verify", "SIGNATURE_ERRORS")
    if invoice.get_text("Signature/SignatureMethod") != ENVELOPED:
        yield build_error("BR-KSA-30", f"cac:Signature must give the method {ENVELOPED}")
    if invoice.qr or invoice.is_simplified:
        yield from _check_qr(invoice.qr, build_qr_values(invoice, fields["signature"], certificate))


def _serialize_for_digest(element: etree._Element, declared_prefixes: frozenset[str | None]) -> str:
    """Serialize `element` as ZATCA's SDK does: not C14N, but each namespace declared at first use."""
    name = etree.QName(element)
    tag = f"{element.prefix}:{name.localname}"
    start_tag = (
        tag if element.prefix in declared_prefixes else f'{tag} xmlns:{element.prefix}="{name.namespace}"'
    )
    start_tag += "".join(f" {key}={quoteattr(value)}" for key, value in element.items())
    content = escape(element.text or "") + "".join(
        _serialize_for_digest(child, declared_prefixes | {element.prefix}) + escape(child.tail or "")
        for child in element.iterchildren(etree.Element)
    )
    return f"<{start_tag}>{content}</{tag}>" if content else f"<{start_tag}/>"


def _check_qr(encoded: str, expected: list[bytes]) -> Iterator[ValidationMessage]:
    if len(encoded) > _MAX_QR_CHARACTERS:
        yield build_error("BR-CL-KSA-14", f"The QR code is longer than {_MAX_QR_CHARACTERS} characters")
        return
    tags = _parse_qr_tags(encoded)
    for tag, value in enumerate(expected, 1):
        if tag not in tags:
            yield build_error("QRCODE_INVALID", f"The QR code has no readable tag {tag}", "QRCODE_VALIDATION")
            return
        if tags[tag] != value:
            build_diagnostic = build_warning if tag == 3 else build_error
            yield build_diagnostic(
                _ERROR_CODES_BY_QR_TAG[tag], f"QR tag {tag} does not match the invoice", "QRCODE_VALIDATION"
            )


def _parse_qr_tags(encoded: str) -> dict[int, bytes]:
    try:
        remaining = base64.b64decode(encoded, validate=True)
    except ValueError:
        return {}
    tags = {}
    # ZATCA's SDK reads lengths as BER, so a plain length byte of 128 or more is unreadable.
    while len(remaining) >= 2 and (remaining[1] < 0x80 or remaining[1] in (0x81, 0x82)):
        start = 2 + max(remaining[1] - 0x80, 0)
        end = start + (int.from_bytes(remaining[2:start]) if start > 2 else remaining[1])
        tags[remaining[0]], remaining = remaining[start:end], remaining[end:]
    return {} if remaining else tags
