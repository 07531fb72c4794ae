"""Signs a validated request in two steps. The slow step, rendering, needs no chain position."""

import base64
import hashlib
from datetime import datetime
from functools import lru_cache

from btclib_secp256k1 import dsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from msgspec import Struct

from domain.zatca import amounts, qr, ubl, xades
from domain.zatca.csr import load_private_key
from domain.zatca.fields import format_riyadh_time
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest
from domain.zatca.unit import Credentials

FIRST_PIH = xades.compute_hex_digest("0")

_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'


class SignedInvoice(Struct, frozen=True):
    xml: str
    hash: str
    qr: str


class InvoiceSigner:
    """A unit's private key and certificate. Expensive to construct, so reuse it.

    Raises ValueError if either cannot be parsed.
    """

    def __init__(self, private_key_pem: str, certificate: str) -> None:
        key = load_private_key(private_key_pem)
        self._key = key.private_numbers().private_value.to_bytes(32)
        # Verifying costs more than signing, so it is done once per key, not per invoice.
        dsa.sign(hashlib.sha256().digest(), self._key, verify=True)
        self.certificate = xades.SigningCertificate(certificate)
        if max(len(self.certificate.public_key), len(self.certificate.signature)) > qr.MAX_SHORT_LENGTH:
            raise ValueError(
                "The certificate is not one of ZATCA's: its key or signature overflows a QR field."
            )
        self.expires_at = self.certificate.x509.not_valid_after_utc
        # Not an error here: ZATCA's sandbox issues every unit the same certificate, for another key.
        self.key_matches = self.certificate.public_key == key.public_key().public_bytes(
            Encoding.DER, PublicFormat.SubjectPublicKeyInfo
        )

    def __repr__(self) -> str:
        return f"InvoiceSigner(certificate serial {self.certificate.serial})"

    def sign_digest(self, digest: bytes) -> bytes:
        """Return the deterministic ECDSA signature. `digest` is the message, so it is hashed again."""
        return dsa.sign(hashlib.sha256(digest).digest(), self._key, verify=False)


@lru_cache(maxsize=4096)
def get_signer(credentials: Credentials) -> InvoiceSigner:
    return InvoiceSigner(credentials.private_key, base64.b64decode(credentials.token).decode())


class UnsignedInvoice:
    """An invoice rendered except for its UUID, chain position and signature.

    Pass `ValidationResult.totals` as `totals` to avoid recalculating them.
    """

    def __init__(self, request: InvoiceRequest, seller: Seller, totals: amounts.Totals | None = None) -> None:
        totals = totals or amounts.calculate_totals(request)
        self._is_simplified = request.is_simplified
        self._sale_fields = qr.build_sale_fields(request, seller, totals)
        self._prefix = ubl.render_prefix(request)
        self._header = ubl.render_header(request)
        self._body = ubl.render_body(request, seller, totals)
        self._body_bytes = self._body.encode()

    def sign(
        self, signer: InvoiceSigner, *, uuid: str, icv: int, previous_hash: str, now: datetime
    ) -> SignedInvoice:
        head = (
            f"{self._prefix}<cbc:UUID>{ubl.escape(uuid)}</cbc:UUID>{self._header}"
            f"{ubl.render_chain_references(icv, previous_hash)}"
        )
        hasher = hashlib.sha256(f"{ubl.ROOT_TAG}{head}".encode())
        hasher.update(self._body_bytes)
        digest = hasher.digest()
        invoice_hash, signature = base64.b64encode(digest), base64.b64encode(signer.sign_digest(digest))

        fields = self._sale_fields | {
            qr.QrTag.HASH: invoice_hash,
            qr.QrTag.SIGNATURE: signature,
            qr.QrTag.PUBLIC_KEY: signer.certificate.public_key,
        }
        if self._is_simplified:
            fields[qr.QrTag.CERTIFICATE_SIGNATURE] = signer.certificate.signature
        qr_text = qr.encode(fields)

        envelope = xades.render_envelope(
            signer.certificate, invoice_hash.decode(), signature.decode(), format_riyadh_time(now)
        )
        xml = (
            f"{_XML_DECLARATION}{ubl.ROOT_TAG}{envelope}{head}"
            f"{ubl.render_attachment('QR', qr_text)}{xades.SIGNATURE_REFERENCE}{self._body}"
        )
        return SignedInvoice(xml, invoice_hash.decode(), qr_text)
