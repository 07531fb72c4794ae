"""Renders ZATCA's signature envelope. It has the structure of XAdES, but non-standard digests."""

import base64
import hashlib

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from domain.zatca.ubl import UBL, escape

DS = "http://www.w3.org/2000/09/xmldsig#"
XADES = "http://uri.etsi.org/01903/v1.3.2#"

_METHOD = "urn:oasis:names:specification:ubl:dsig:enveloped:xades"
_SIGNATURE_ID = "urn:oasis:names:specification:ubl:signature:Invoice"
_C14N = "http://www.w3.org/2006/12/xml-c14n11"
_SHA256 = "http://www.w3.org/2001/04/xmlenc#sha256"
_UNSIGNED_PARTS = "".join(
    '<ds:Transform Algorithm="http://www.w3.org/TR/1999/REC-xpath-19991116">'
    f"<ds:XPath>not(//ancestor-or-self::{part})</ds:XPath></ds:Transform>"
    for part in ("ext:UBLExtensions", "cac:Signature", "cac:AdditionalDocumentReference[cbc:ID='QR']")
)

SIGNATURE_REFERENCE = (
    f"<cac:Signature><cbc:ID>{_SIGNATURE_ID}</cbc:ID>"
    f"<cbc:SignatureMethod>{_METHOD}</cbc:SignatureMethod></cac:Signature>"
)


class SigningCertificate:
    """The certificate fields that a signature includes, parsed from base64 DER `text`."""

    def __init__(self, text: str) -> None:
        self.text = "".join(text.split())
        try:
            self.x509 = x509.load_der_x509_certificate(base64.b64decode(self.text, validate=True))
            self.issuer = ", ".join(part.rfc4514_string() for part in reversed(self.x509.issuer.rdns))
            key = self.x509.public_key()
        except ValueError, TypeError, KeyError, UnsupportedAlgorithm, x509.InvalidVersion:
            raise ValueError("The certificate cannot be read.") from None
        self.digest = compute_hex_digest(self.text)
        self.serial = str(self.x509.serial_number)
        self.public_key = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.signature = self.x509.signature


def compute_hex_digest(text: str) -> str:
    """Return base64 of the hexadecimal SHA-256 of `text`, not of the raw digest."""
    return base64.b64encode(hashlib.sha256(text.encode()).hexdigest().encode()).decode()


def render_envelope(
    certificate: SigningCertificate, invoice_hash: str, signature: str, signing_time: str
) -> str:
    properties = _render_signed_properties(certificate, signing_time, "", "")
    # The digest covers the element serialised standalone, with each namespace declared at first use.
    standalone = _render_signed_properties(
        certificate, signing_time, f' xmlns:xades="{XADES}"', f' xmlns:ds="{DS}"'
    )
    return (
        f"<ext:UBLExtensions><ext:UBLExtension><ext:ExtensionURI>{_METHOD}</ext:ExtensionURI>"
        f'<ext:ExtensionContent><sig:UBLDocumentSignatures xmlns:sig="{UBL}CommonSignatureComponents-2"'
        f' xmlns:sac="{UBL}SignatureAggregateComponents-2" xmlns:sbc="{UBL}SignatureBasicComponents-2">'
        "<sac:SignatureInformation><cbc:ID>urn:oasis:names:specification:ubl:signature:1</cbc:ID>"
        f"<sbc:ReferencedSignatureID>{_SIGNATURE_ID}</sbc:ReferencedSignatureID>"
        f'<ds:Signature xmlns:ds="{DS}" Id="signature"><ds:SignedInfo>'
        f'<ds:CanonicalizationMethod Algorithm="{_C14N}"/>'
        '<ds:SignatureMethod Algorithm="http://www.w3.org/2001/04/xmldsig-more#ecdsa-sha256"/>'
        '<ds:Reference Id="invoiceSignedData" URI="">'
        f'<ds:Transforms>{_UNSIGNED_PARTS}<ds:Transform Algorithm="{_C14N}"/></ds:Transforms>'
        f'<ds:DigestMethod Algorithm="{_SHA256}"/><ds:DigestValue>{invoice_hash}</ds:DigestValue>'
        f'</ds:Reference><ds:Reference Type="{DS}SignatureProperties" URI="#xadesSignedProperties">'
        f'<ds:DigestMethod Algorithm="{_SHA256}"/>'
        f"<ds:DigestValue>{compute_hex_digest(standalone)}</ds:DigestValue>"
        f"</ds:Reference></ds:SignedInfo><ds:SignatureValue>{signature}</ds:SignatureValue>"
        f"<ds:KeyInfo><ds:X509Data><ds:X509Certificate>{certificate.text}</ds:X509Certificate>"
        "</ds:X509Data></ds:KeyInfo>"
        f'<ds:Object><xades:QualifyingProperties xmlns:xades="{XADES}" Target="signature">{properties}'
        "</xades:QualifyingProperties></ds:Object></ds:Signature></sac:SignatureInformation>"
        "</sig:UBLDocumentSignatures></ext:ExtensionContent></ext:UBLExtension></ext:UBLExtensions>"
    )


def _render_signed_properties(
    certificate: SigningCertificate, signing_time: str, xades_xmlns: str, ds_xmlns: str
) -> str:
    return (
        f'<xades:SignedProperties{xades_xmlns} Id="xadesSignedProperties"><xades:SignedSignatureProperties>'
        f"<xades:SigningTime>{signing_time}</xades:SigningTime><xades:SigningCertificate><xades:Cert>"
        f'<xades:CertDigest><ds:DigestMethod{ds_xmlns} Algorithm="{_SHA256}"/>'
        f"<ds:DigestValue{ds_xmlns}>{certificate.digest}</ds:DigestValue></xades:CertDigest>"
        f"<xades:IssuerSerial><ds:X509IssuerName{ds_xmlns}>{escape(certificate.issuer)}</ds:X509IssuerName>"
        f"<ds:X509SerialNumber{ds_xmlns}>{certificate.serial}</ds:X509SerialNumber></xades:IssuerSerial>"
        "</xades:Cert></xades:SigningCertificate></xades:SignedSignatureProperties></xades:SignedProperties>"
    )
