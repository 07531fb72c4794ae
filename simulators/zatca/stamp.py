"""Builds the cleared copy of an invoice: the same hashed content with the authority's signature."""

import base64
import hashlib
import re
from datetime import datetime

from btclib_secp256k1 import dsa

from simulators.zatca.certificates import CertificateAuthority
from simulators.zatca.invoice import NAMESPACES, UBL, ParsedInvoice
from simulators.zatca.rules import RIYADH
from simulators.zatca.signature import DS, ENVELOPED, XADES, build_qr_values, compute_hex_digest

_SIGNATURE = "urn:oasis:names:specification:ubl:signature"
_C14N = "http://www.w3.org/2006/12/xml-c14n11"
_SHA256 = 'Algorithm="http://www.w3.org/2001/04/xmlenc#sha256"'
_TRANSFORMS = "".join(
    '<ds:Transform Algorithm="http://www.w3.org/TR/1999/REC-xpath-19991116">'
    f"<ds:XPath>not(//ancestor-or-self::{excluded_element})</ds:XPath></ds:Transform>"
    for excluded_element in (
        "ext:UBLExtensions",
        "cac:Signature",
        "cac:AdditionalDocumentReference[cbc:ID='QR']",
    )
)
_ROOT_TAG = re.compile(rb'<[^\s>]+(?: [^=]+="[^"]*")*>')
_SELLER_TAG = re.compile(rb"<(?:[^\s:<>/]+:)?AccountingSupplierParty[ >]")


def stamp_invoice(invoice: ParsedInvoice, ca: CertificateAuthority, signed_at: datetime) -> bytes:
    """Return the stamped XML. It is deterministic, so a duplicate response needs no stored copy."""
    signature = base64.b64encode(
        dsa.sign(hashlib.sha256(invoice.digest).digest(), ca.stamp_key, verify=False)
    ).decode()
    values = [value[:255] for value in build_qr_values(invoice, signature, ca.stamp_certificate)]
    qr = b"".join(bytes([tag, len(value)]) + value for tag, value in enumerate(values, 1))
    # Declaring a prefix on the root would change the hash.
    declarations = "".join(
        f' xmlns:{prefix}="{uri}"'
        for prefix, uri in NAMESPACES.items()
        if invoice.prefixes.get(prefix) != uri
    )
    extensions = (
        f"<ext:UBLExtensions{declarations}>{_render_extension(invoice, ca, signature, signed_at)}</"
        "ext:UBLExtensions>"
    )
    references = (
        f"<cac:AdditionalDocumentReference{declarations}><cbc:ID>QR</cbc:ID><cac:Attachment>"
        f'<cbc:EmbeddedDocumentBinaryObject mimeCode="text/plain">{base64.b64encode(qr).decode()}'
        "</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference>"
        f"<cac:Signature{declarations}><cbc:ID>{_SIGNATURE}:Invoice</cbc:ID>"
        f"<cbc:SignatureMethod>{ENVELOPED}</cbc:SignatureMethod></cac:Signature>"
    )
    xml = _SELLER_TAG.sub(lambda tag: references.encode() + tag[0], invoice.canonical_xml, count=1)
    xml = _ROOT_TAG.sub(lambda tag: tag[0] + extensions.encode(), xml, count=1)
    return b'<?xml version="1.0" encoding="UTF-8"?>\n' + xml


def _render_extension(
    invoice: ParsedInvoice, ca: CertificateAuthority, signature: str, signed_at: datetime
) -> str:
    certificate = ca.stamp_certificate

    def render_properties(xades: str = "", ds: str = "") -> str:
        return (
            f'<xades:SignedProperties{xades} Id="xadesSignedProperties"><xades:SignedSignatureProperties>'
            f"<xades:SigningTime>{signed_at.astimezone(RIYADH):%Y-%m-%dT%H:%M:%S}</xades:SigningTime>"
            f"<xades:SigningCertificate><xades:Cert><xades:CertDigest><ds:DigestMethod{ds} {_SHA256}/>"
            f"<ds:DigestValue{ds}>{compute_hex_digest(certificate.text)}</ds:DigestValue></xades:CertDigest>"
            f"<xades:IssuerSerial><ds:X509IssuerName{ds}>{certificate.issuer}</ds:X509IssuerName>"
            f"<ds:X509SerialNumber{ds}>{certificate.serial}</ds:X509SerialNumber></xades:IssuerSerial>"
            "</xades:Cert></xades:SigningCertificate></xades:SignedSignatureProperties></xades:SignedProperties>"
        )

    properties_digest = compute_hex_digest(render_properties(f' xmlns:xades="{XADES}"', f' xmlns:ds="{DS}"'))
    return (
        f"<ext:UBLExtension><ext:ExtensionURI>{ENVELOPED}</ext:ExtensionURI><ext:ExtensionContent>"
        f'<sig:UBLDocumentSignatures xmlns:sig="{UBL}CommonSignatureComponents-2"'
        f' xmlns:sac="{UBL}SignatureAggregateComponents-2" xmlns:sbc="{UBL}SignatureBasicComponents-2">'
        f"<sac:SignatureInformation><cbc:ID>{_SIGNATURE}:1</cbc:ID>"
        f"<sbc:ReferencedSignatureID>{_SIGNATURE}:Invoice</sbc:ReferencedSignatureID>"
        f'<ds:Signature xmlns:ds="{DS}" Id="signature"><ds:SignedInfo>'
        f'<ds:CanonicalizationMethod Algorithm="{_C14N}"/>'
        '<ds:SignatureMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha256"/>'
        f'<ds:Reference Id="invoiceSignedData" URI=""><ds:Transforms>{_TRANSFORMS}'
        f'<ds:Transform Algorithm="{_C14N}"/></ds:Transforms>'
        f"<ds:DigestMethod {_SHA256}/><ds:DigestValue>{invoice.hash}</ds:DigestValue></ds:Reference>"
        f'<ds:Reference Type="{DS}SignatureProperties" URI="#xadesSignedProperties">'
        f"<ds:DigestMethod {_SHA256}/><ds:DigestValue>{properties_digest}</ds:DigestValue></ds:Reference>"
        f"</ds:SignedInfo><ds:SignatureValue>{signature}</ds:SignatureValue><ds:KeyInfo><ds:X509Data>"
        f"<ds:X509Certificate>{certificate.text}</ds:X509Certificate></ds:X509Data></ds:KeyInfo>"
        f'<ds:Object><xades:QualifyingProperties xmlns:xades="{XADES}" '
        f'Target="signature">{render_properties()}'
        "</xades:QualifyingProperties></ds:Object></ds:Signature></sac:SignatureInformation>"
        "</sig:UBLDocumentSignatures></ext:ExtensionContent></ext:UBLExtension>"
    )
