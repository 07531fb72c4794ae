"""Verifies the integrity of an invoice that the cloud or an edge unit signed.

This proves that the document is unchanged since the holder of its certificate signed it. The caller
checks that the certificate belongs to the unit, using `extract_certificate`.
"""

import base64
import hashlib
import html
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, lru_cache
from typing import NamedTuple, cast

from btclib_secp256k1 import dsa
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from lxml import etree

from domain.zatca import qr, ubl, xades
from domain.zatca.qr import QrTag

Element = etree._Element

_NAMESPACES = {**ubl.NAMESPACES, "ds": xades.DS, "xades": xades.XADES}
_SIGNATURE = "ext:UBLExtensions/descendant::ds:Signature"
_CERTIFICATE = f"{_SIGNATURE}/ds:KeyInfo/ds:X509Data/ds:X509Certificate"
_PROPERTIES = f"{_SIGNATURE}/descendant::xades:SignedProperties"
_DECLARED_HASH = f"{_SIGNATURE}/ds:SignedInfo/ds:Reference[@Id='invoiceSignedData']/ds:DigestValue"
_QR_REFERENCE = "cac:AdditionalDocumentReference[cbc:ID='QR']"
_QR = f"{_QR_REFERENCE}/cac:Attachment/cbc:EmbeddedDocumentBinaryObject"
# User-supplied text cannot match this pattern, because its "<" is escaped.
_QR_TEXT = re.compile(
    rb">QR</(?:\w+:)?ID>\s*<(?:\w+:)?Attachment[^<>]*>"
    rb"\s*<(?:\w+:)?EmbeddedDocumentBinaryObject[^<>]*>([^<]*)<"
)
_SELLER = "cac:AccountingSupplierParty/cac:Party"
_UNSIGNED_PARTS = ("ext:UBLExtensions", "cac:Signature", _QR_REFERENCE)
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_comments=True)
_AMOUNT = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")


def verify_invoice(xml: bytes) -> list[str]:
    """Return the errors in the hash, the signature and the QR code, or an empty list if `xml` is valid."""
    return inspect_invoice(xml)[0]


def inspect_invoice(xml: bytes) -> tuple[list[str], ChainPosition]:
    """Return the results of `verify_invoice` and `extract_chain_position`, with one parse of `xml`."""
    position = ChainPosition("", "", "")
    try:
        root = _parse_invoice(xml)
        position = _find_chain_position(root)
        return list(_iter_errors(root, extract_qr(xml))), position
    except ValueError as error:
        return [str(error)], position


def compute_invoice_hash(xml: bytes) -> str:
    """Return the base64 invoice hash. Raises ValueError if `xml` is not a UBL invoice."""
    return base64.b64encode(_strip_and_digest(_parse_invoice(xml))).decode()


def extract_qr(xml: bytes) -> str | None:
    """Return the QR text of a document that ZATCA cleared or that passes `verify_invoice`.

    Uses a regular expression, because parsing the document would cost more than signing it.
    """
    match = _QR_TEXT.search(xml)
    text = html.unescape(match[1].decode(errors="replace")) if match else ""
    return "".join(text.split()) or None


def extract_certificate(xml: bytes) -> str | None:
    """Return the signer's certificate as base64 DER, or None."""
    try:
        return "".join(_find_text(_parse_invoice(xml), _CERTIFICATE).split()) or None
    except ValueError:
        return None


class ChainPosition(NamedTuple):
    icv: str
    previous_hash: str
    hash: str


def extract_chain_position(xml: bytes) -> ChainPosition:
    """Return the ICV, PIH and invoice hash that `xml` declares. A missing value is an empty string."""
    try:
        return _find_chain_position(_parse_invoice(xml))
    except ValueError:
        return ChainPosition("", "", "")


def extract_texts(xml: bytes, paths: list[str]) -> list[list[str]]:
    """Return the texts that each XPath in `paths` selects. Raises ValueError if `xml` is not an invoice."""
    root = _parse_invoice(xml)
    results = (root.xpath(path, namespaces=_NAMESPACES) for path in paths)
    return [
        [result] if isinstance(result, str) else [node.text or "" for node in result] for result in results
    ]


def _parse_invoice(xml: bytes) -> Element:
    try:
        root = etree.fromstring(xml, _PARSER)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"The document is not well-formed XML (line {error.lineno}).") from None
    if root.getroottree().docinfo.doctype:
        raise ValueError("The document has a DOCTYPE, which an invoice may not.")
    if root.tag != f"{{{ubl.INVOICE_NAMESPACE}}}Invoice":
        raise ValueError("The document is not a UBL invoice.")
    return root


@cache
def _compile_path(path: str) -> Callable[[Element], list[Element]]:
    """Return a function that selects `path`. It takes a third of the time of `findall`."""
    return cast(Callable[[Element], list[Element]], etree.XPath(path, namespaces=_NAMESPACES, regexp=False))


def _find_all(root: Element, path: str) -> list[Element]:
    return _compile_path(path)(root)


def _find_text(root: Element, path: str) -> str:
    nodes = _find_all(root, path)
    return (nodes[0].text or "") if nodes else ""


def _find_chain_position(root: Element) -> ChainPosition:
    paths = (
        "cac:AdditionalDocumentReference[cbc:ID='ICV']/cbc:UUID",
        "cac:AdditionalDocumentReference[cbc:ID='PIH']/cac:Attachment/cbc:EmbeddedDocumentBinaryObject",
        _DECLARED_HASH,
    )
    return ChainPosition(*("".join(_find_text(root, path).split()) for path in paths))


def _strip_and_digest(root: Element) -> bytes:
    """Remove the unsigned parts from `root` in place, and return the SHA-256 of its canonical form."""
    for path in _UNSIGNED_PARTS:
        parts = _find_all(root, path)
        # The signature does not cover these parts, so a duplicate could carry arbitrary content.
        if len(parts) > 1:
            raise ValueError(f"The document has more than one {path}.")
        for part in parts:
            # The whitespace after a part is signed, and `remove` would delete it too.
            if (previous := part.getprevious()) is None:
                root.text = (root.text or "") + (part.tail or "")
            else:
                previous.tail = (previous.tail or "") + (part.tail or "")
            root.remove(part)
    try:
        return hashlib.sha256(etree.tostring(root.getroottree(), method="c14n")).digest()
    except etree.C14NError:
        raise ValueError("The document has no canonical form.") from None


def _iter_errors(root: Element, extracted_qr: str | None) -> Iterator[str]:
    certificate = _find_certificate(root)
    yield from _iter_property_errors(root, certificate)
    declared_hash = _find_text(root, _DECLARED_HASH).strip()
    signature = "".join(_find_text(root, f"{_SIGNATURE}/ds:SignatureValue").split())
    qr_text = "".join(_find_text(root, _QR).split())
    if qr_text and qr_text != extracted_qr:
        yield "The QR code has unexpected markup, or an XML comment contains another QR code."

    digest = _strip_and_digest(root)
    if declared_hash != base64.b64encode(digest).decode():
        yield "The invoice hash does not match the document."
    if not _is_signature_valid(digest, signature, certificate):
        yield "The signature does not match the document and its certificate."
    yield from _iter_qr_errors(qr_text, root, digest, signature, certificate)


def _find_certificate(root: Element) -> xades.SigningCertificate:
    nodes = _find_all(root, _CERTIFICATE)
    if len(nodes) != 1:
        raise ValueError("The document has several certificates." if nodes else "The document is not signed.")
    return _read_certificate(nodes[0].text or "")


_read_certificate = lru_cache(64)(xades.SigningCertificate)


@lru_cache(64)
def _encode_public_point(certificate: xades.SigningCertificate) -> bytes | None:
    """Return None unless the key is on secp256k1, ZATCA's only curve."""
    key = certificate.x509.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256K1):
        return key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
    return None


def _is_signature_valid(digest: bytes, signature: str, certificate: xades.SigningCertificate) -> bool:
    """Verify with libsecp256k1, which takes a tenth of OpenSSL's time."""
    if (point := _encode_public_point(certificate)) is None:
        return False
    try:
        der_signature = base64.b64decode(signature, validate=True)
        # ECDSA allows two values of s, and other signers write either.
        return dsa.verify(hashlib.sha256(digest).digest(), point, der_signature, normalize=True)
    except ValueError:
        return False


def _iter_property_errors(root: Element, certificate: xades.SigningCertificate) -> Iterator[str]:
    properties = next(iter(_find_all(root, _PROPERTIES)), None)
    if properties is None:
        yield "The signed properties are missing."
        return
    reference = f"{_SIGNATURE}/ds:SignedInfo/ds:Reference[@URI='#xadesSignedProperties']"
    if _find_text(root, f"{reference}/ds:DigestValue").strip() != xades.compute_hex_digest(
        _serialize_standalone(properties, set())
    ):
        yield "The digest of the signed properties does not match them."
    for name, path, expected in (
        ("digest", "descendant::xades:CertDigest/ds:DigestValue", certificate.digest),
        ("issuer", "descendant::ds:X509IssuerName", certificate.issuer),
        ("serial number", "descendant::ds:X509SerialNumber", certificate.serial),
    ):
        if _find_text(properties, path).strip() != expected:
            yield f"The stated certificate {name} does not match the certificate."


def _serialize_standalone(element: Element, declared_prefixes: set[str | None]) -> str:
    """Serialise `element` as ZATCA digests it: namespaces declared at first use, empty tags self-closed."""
    if not isinstance(qualified_name := element.tag, str):
        raise ValueError("The signed properties contain a processing instruction.")
    prefix, (namespace, _, name) = element.prefix, qualified_name.removeprefix("{").rpartition("}")
    tag = start = f"{prefix}:{name}" if prefix else name
    if prefix not in declared_prefixes:
        start += f' xmlns:{prefix}="{namespace}"' if prefix else f' xmlns="{namespace}"'
        declared_prefixes = declared_prefixes | {prefix}
    for key, value in element.items():
        start += f' {key}="{ubl.escape(value)}"'
    content = ubl.escape(text) if (text := element.text) else ""
    for child in element:
        content += _serialize_standalone(child, declared_prefixes)
        if tail := child.tail:
            content += ubl.escape(tail)
    return f"<{start}>{content}</{tag}>" if content else f"<{start}/>"


def _iter_qr_errors(
    qr_text: str, root: Element, digest: bytes, signature: str, certificate: xades.SigningCertificate
) -> Iterator[str]:
    try:
        fields = qr.decode(qr_text)
    except ValueError:
        fields = {}
    if not fields:
        yield "The QR code is missing or cannot be read."
        return
    expected = {
        QrTag.SELLER: _find_text(root, f"{_SELLER}/cac:PartyLegalEntity/cbc:RegistrationName").encode(),
        QrTag.VAT_NUMBER: _find_text(root, f"{_SELLER}/cac:PartyTaxScheme/cbc:CompanyID").encode(),
        QrTag.HASH: base64.b64encode(digest),
        QrTag.SIGNATURE: signature.encode(),
        QrTag.PUBLIC_KEY: certificate.public_key,
    }
    type_code = next(iter(_find_all(root, "cbc:InvoiceTypeCode")), None)
    if QrTag.CERTIFICATE_SIGNATURE in fields or (
        type_code is not None and type_code.get("name", "").startswith("02")
    ):
        expected[QrTag.CERTIFICATE_SIGNATURE] = certificate.signature
    amounts = {
        QrTag.TOTAL: _find_all(root, "cac:LegalMonetaryTotal/cbc:PayableAmount"),
        # Signers write this either in SAR or in the invoice currency.
        QrTag.VAT: _find_all(root, "cac:TaxTotal/cbc:TaxAmount"),
    }
    mismatched_tags = [tag for tag, value in expected.items() if fields.get(tag) != value]
    # Some signers append "Z", and ZATCA accepts both formats.
    issued_at = f"{_find_text(root, 'cbc:IssueDate')}T{_find_text(root, 'cbc:IssueTime')}".encode()
    if fields.get(QrTag.TIME, b"").removesuffix(b"Z") != issued_at.removesuffix(b"Z"):
        mismatched_tags.append(QrTag.TIME)
    for tag, elements in amounts.items():
        if not any(_is_same_amount(fields.get(tag, b""), amount.text or "") for amount in elements):
            mismatched_tags.append(tag)
    for tag in sorted(mismatched_tags):
        yield f"QR field {tag} ({tag.name.lower().replace('_', ' ')}) does not match the document."


def _is_same_amount(qr_amount: bytes, xml_amount: str) -> bool:
    texts = qr_amount.decode("latin-1"), xml_amount.strip()
    return all(map(_AMOUNT.fullmatch, texts)) and Decimal(texts[0]) == Decimal(texts[1])
