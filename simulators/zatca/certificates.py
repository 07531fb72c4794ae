"""Validates CSRs and issues certificates from the simulator's CA."""

import base64
import hashlib
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from btclib_secp256k1 import dsa
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID, SignatureAlgorithmOID

from simulators.store import SimulatorStore
from simulators.zatca.rules import VAT_NUMBER_PATTERN

_LIFETIME = timedelta(days=5 * 365 + 1)
_ISSUER = x509.Name.from_rfc4514_string("CN=SIMULATED-EINVOICE-CA,DC=simulator,DC=invalid")
_TEMPLATE_OID = x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2")
_TEMPLATE_NAMES = [prefix + b"ZATCA-Code-Signing" for prefix in (b"TST", b"PRE", b"")]
_SUBJECT_LAYOUT = {
    "C": (NameOID.COUNTRY_NAME, "SA"),
    "OU": (NameOID.ORGANIZATIONAL_UNIT_NAME, ".+"),
    "O": (NameOID.ORGANIZATION_NAME, ".+"),
    "CN": (NameOID.COMMON_NAME, ".+"),
}
_UNIT_LAYOUT = {
    "SN": (NameOID.SURNAME, r"1-[^|]+\|2-[^|]+\|3-[^|]+"),
    "UID": (NameOID.USER_ID, VAT_NUMBER_PATTERN.pattern),
    "title": (NameOID.TITLE, "1000|0100|1100"),
    "registeredAddress": (x509.ObjectIdentifier("2.5.4.26"), ".+"),
    "businessCategory": (NameOID.BUSINESS_CATEGORY, ".+"),
}


@dataclass(frozen=True, slots=True)
class IssuedCertificate:
    """The certificate fields against which an invoice's signature is verified."""

    text: str  # base64 DER, as embedded in an invoice
    serial: str
    issuer: str
    key_info: bytes
    signature: bytes
    expires_at: datetime
    vat_number: str
    subtypes: tuple[str, ...]

    @classmethod
    def from_text(cls, text: str) -> IssuedCertificate:
        parsed = x509.load_der_x509_certificate(base64.b64decode(text))
        unit = _parse_unit_fields(parsed.extensions)
        key_info = parsed.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        subtype_flags = zip(("standard", "simplified"), unit["title"], strict=False)
        return cls(
            text=text,
            serial=str(parsed.serial_number),
            issuer=", ".join(part.rfc4514_string() for part in reversed(parsed.issuer.rdns)),
            key_info=key_info,
            signature=parsed.signature,
            expires_at=parsed.not_valid_after_utc,
            vat_number=unit["UID"],
            subtypes=tuple(subtype for subtype, flag in subtype_flags if flag == "1"),
        )

    def verify_signature(self, signature: str, message: bytes) -> bool:
        try:
            der_signature = base64.b64decode(signature, validate=True)
            # ECDSA allows either of two values of s.
            return dsa.verify(
                hashlib.sha256(message).digest(), self.key_info[-65:], der_signature, normalize=True
            )
        except ValueError:
            return False


@dataclass(frozen=True, slots=True)
class ValidatedCsr:
    """A certificate signing request that has passed validation."""

    subject: x509.Name
    key: ec.EllipticCurvePublicKey
    unit: x509.SubjectAlternativeName
    vat_number: str

    @classmethod
    def from_csr(cls, encoded: str) -> ValidatedCsr:
        """Parse `encoded`, the base64 of a complete PEM CSR. Raise ValueError if it is invalid."""
        try:
            csr = x509.load_pem_x509_csr(base64.b64decode(encoded, validate=True))
            key, extensions = csr.public_key(), csr.extensions
        except (ValueError, UnsupportedAlgorithm, x509.DuplicateExtension, x509.InvalidVersion) as error:
            raise ValueError("csr must be the base64 of a whole PEM signing request") from error
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256k1":
            raise ValueError("The key must be on the curve secp256k1")
        if (
            csr.signature_algorithm_oid != SignatureAlgorithmOID.ECDSA_WITH_SHA256
            or not csr.is_signature_valid
        ):
            raise ValueError("The request must carry a valid ECDSA-SHA256 signature by its own key")
        templates = [
            extension.value.public_bytes() for extension in extensions if extension.oid == _TEMPLATE_OID
        ]
        if not any(b"\x0c" + bytes([len(name)]) + name in templates for name in _TEMPLATE_NAMES):
            raise ValueError(
                f"The extension {_TEMPLATE_OID.dotted_string} must name a template, as a UTF8String"
            )
        subject, unit = _parse_name_fields(csr.subject, _SUBJECT_LAYOUT), _parse_unit_fields(extensions)
        if unit["UID"][10] == "1" and not re.fullmatch("[0-9]{10}", subject["OU"]):
            raise ValueError("In a VAT group, OU must be the member's 10-digit TIN")
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return cls(csr.subject, key, names, unit["UID"])


def _parse_unit_fields(extensions: x509.Extensions) -> dict[str, str]:
    alternative_names = [
        extension.value
        for extension in extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
    ]
    names = [
        name for extension in alternative_names for name in extension.get_values_for_type(x509.DirectoryName)
    ]
    if len(names) != 1:
        raise ValueError("subjectAltName must hold one directoryName")
    return _parse_name_fields(names[0], _UNIT_LAYOUT)


def _parse_name_fields(
    name: x509.Name, layout: dict[str, tuple[x509.ObjectIdentifier, str]]
) -> dict[str, str]:
    fields = {}
    for label, (oid, pattern) in layout.items():
        values = [str(attribute.value) for attribute in name.get_attributes_for_oid(oid)]
        if len(values) != 1 or not re.fullmatch(pattern, values[0]):
            raise ValueError(f"{label} ({oid.dotted_string}) must be given once, and match {pattern}")
        fields[label] = values[0]
    return fields


class CertificateAuthority:
    """Issues unit certificates, and holds the key that stamps cleared invoices."""

    def __init__(self, store: SimulatorStore, now: datetime) -> None:
        self._store = store
        ca_record = store.get("zatca", "ca") or {
            name: store.generate_bytes().hex() for name in ("key", "stamp_key")
        }
        self._key = ec.derive_private_key(int(ca_record["key"], 16), ec.SECP256K1())
        if "stamp" not in ca_record:
            ca_record["stamp"] = self.issue_certificate(
                _build_clearance_csr(int(ca_record["stamp_key"], 16)), now
            )
            store.put("zatca", "ca", ca_record)
        self.public_key = self._key.public_key()
        key_info = self.public_key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.fingerprint = hashlib.sha256(key_info).hexdigest()
        self.stamp_key = bytes.fromhex(ca_record["stamp_key"])
        self.stamp_certificate = IssuedCertificate.from_text(ca_record["stamp"])

    def issue_certificate(self, csr: ValidatedCsr, now: datetime) -> str:
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(_ISSUER)
            .subject_name(csr.subject)
            .public_key(csr.key)
            # Same length as ZATCA's serials, to detect clients that truncate them to 64 bits.
            .serial_number(int.from_bytes(b"\x11" + self._store.generate_bytes()[:18]))
            .not_valid_before(now - timedelta(minutes=10))
            .not_valid_after(now + _LIFETIME)
            .add_extension(csr.unit, critical=False)
            .sign(self._key, hashes.SHA256(), ecdsa_deterministic=True)
        )
        return base64.b64encode(certificate.public_bytes(Encoding.DER)).decode()


def _build_clearance_csr(private_value: int) -> ValidatedCsr:
    vat_number = "300000000000003"
    values = ("1-Simulator|2-Clearance|3-1", vat_number, "1000", "Riyadh", "Clearance")
    unit = x509.Name(
        x509.NameAttribute(oid, text) for (oid, _), text in zip(_UNIT_LAYOUT.values(), values, strict=True)
    )
    return ValidatedCsr(
        x509.Name.from_rfc4514_string("CN=Simulated clearance,O=Not ZATCA,C=SA"),
        ec.derive_private_key(private_value, ec.SECP256K1()).public_key(),
        x509.SubjectAlternativeName([x509.DirectoryName(unit)]),
        vat_number,
    )
