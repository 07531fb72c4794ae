"""Generates a unit's private key and its certificate signing request (CSR)."""

import re

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from domain.environment import Environment
from domain.zatca.parties import Seller

MAX_NAME_LENGTH = 64

_TEMPLATE_OID = x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2")
_REGISTERED_ADDRESS_OID = x509.ObjectIdentifier("2.5.4.26")
_TEMPLATE_NAMES: dict[Environment, bytes] = {
    "SANDBOX": b"TSTZATCA-Code-Signing",
    "SIMULATION": b"PREZATCA-Code-Signing",
    "PRODUCTION": b"ZATCA-Code-Signing",
}
_UTF8_STRING_TAG = 0x0C


def generate_private_key() -> str:
    key = ec.generate_private_key(ec.SECP256K1())
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def load_private_key(pem: str) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        raise ValueError("The private key is not an unencrypted PEM key.") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or not isinstance(key.curve, ec.SECP256K1):
        raise ValueError("ZATCA needs a private key on the curve secp256k1.")
    return key


def build_csr(
    private_key_pem: str,
    seller: Seller,
    *,
    unit_name: str,
    serial: str,
    environment: Environment,
    member_tin: str | None = None,
    business_category: str = "Supply activities",
    subtypes: tuple[str, ...] = ("standard", "simplified"),
) -> str:
    """Return the CSR as PEM. Raises ValueError, with a message for the operator, if a field is invalid.

    A VAT group's unit belongs to one member, whose TIN is `member_tin`, or `unit_name` if that is None.
    """
    if not unit_name.strip() or not unit_name.isprintable() or len(unit_name) > MAX_NAME_LENGTH:
        raise ValueError(f"A unit's name must have 1 to {MAX_NAME_LENGTH} printable characters.")
    address = seller.address
    subject = {
        NameOID.COUNTRY_NAME: "SA",
        NameOID.ORGANIZATIONAL_UNIT_NAME: _get_organizational_unit(seller, unit_name, member_tin),
        NameOID.ORGANIZATION_NAME: seller.name,
        NameOID.COMMON_NAME: _build_common_name(seller, unit_name),
    }
    unit_attributes = {
        # ZATCA's "SN" is OpenSSL's short name for the surname, not for the serial number.
        NameOID.SURNAME: _format_serial_number(serial),
        NameOID.USER_ID: seller.vat_number,
        NameOID.TITLE: f"{'standard' in subtypes:d}{'simplified' in subtypes:d}00",
        _REGISTERED_ADDRESS_OID: " ".join(
            f"{address.building_number} {address.street}, {address.city}".split()
        ),
        NameOID.BUSINESS_CATEGORY: business_category,
    }
    template = _TEMPLATE_NAMES[environment]
    return (
        x509.CertificateSigningRequestBuilder()
        .subject_name(_build_x509_name(subject))
        .add_extension(
            x509.UnrecognizedExtension(_TEMPLATE_OID, bytes((_UTF8_STRING_TAG, len(template))) + template),
            critical=False,
        )
        .add_extension(
            x509.SubjectAlternativeName([x509.DirectoryName(_build_x509_name(unit_attributes))]),
            critical=False,
        )
        .sign(load_private_key(private_key_pem), hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
        .decode()
    )


def _get_organizational_unit(seller: Seller, unit_name: str, member_tin: str | None) -> str:
    if seller.vat_number[10] != "1":
        return unit_name
    tin = member_tin or unit_name
    if not re.fullmatch("[0-9]{10}", tin):
        raise ValueError(
            "This VAT number is a VAT group's, so ZATCA needs the 10-digit TIN of the member "
            "that owns the unit. Give it as the member's TIN, or as the unit's name."
        )
    return tin


def _build_common_name(seller: Seller, unit_name: str) -> str:
    """Return an ASCII common name: the limit is 64 bytes, which 33 Arabic letters exceed."""
    prefix = "-".join(re.findall("[A-Za-z0-9]+", unit_name)) or "EGS"
    return f"{prefix[: MAX_NAME_LENGTH - 16]}-{seller.vat_number}"


def _format_serial_number(serial: str) -> str:
    if re.fullmatch(r"1-[\w .-]+\|2-[\w .-]+\|3-[\w .-]+", serial, re.ASCII):
        return serial
    if not re.fullmatch(r"[\w.-]{1,64}", serial, re.ASCII):
        raise ValueError("A unit's serial must have 1 to 64 Latin letters, digits, dots and dashes.")
    return f"1-fiscalflow|2-EGS|3-{serial}"


def _build_x509_name(attributes: dict[x509.ObjectIdentifier, str]) -> x509.Name:
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in attributes.items()])
