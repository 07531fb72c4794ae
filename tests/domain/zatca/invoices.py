"""Request builders, a signer and the independent checker, for the tests of Saudi invoices."""

import base64
import functools
import importlib.util
import json
from datetime import UTC, datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from lxml import etree

from domain.parsing import parse_request
from domain.zatca import ubl
from domain.zatca.csr import generate_private_key, load_private_key
from domain.zatca.fields import RIYADH
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest
from domain.zatca.rules import validate_invoice
from domain.zatca.signing import FIRST_PIH, InvoiceSigner, UnsignedInvoice
from tests.support.samples import BUYER
from tests.support.shared_data import require_shared_path

# The checker reads the real clock, so invoices must be recent.
NOW = datetime.now(RIYADH).replace(microsecond=0)
UUID = "3cf5ee18-ee25-44ea-a444-2c37ba7f28be"
ADDRESS = BUYER["buyer_address"]
SELLER_FIELDS = {
    "name": "شركة المثال للتجارة",
    "vat_number": "399999999900003",
    "identifier": {"scheme": "CRN", "value": "1010528374"},
    "address": ADDRESS,
}
SELLER = Seller.model_validate(SELLER_FIELDS)
CITIZEN_BUYER = {"buyer_name": "Sample Patient", "buyer_id": {"scheme": "NAT", "value": "1083920475"}}
FOREIGN_BUYER = {
    "buyer_name": "Beispiel GmbH",
    "buyer_tax_number": "DE123456789",
    "buyer_address": {"street": "Hauptstraße 5", "city": "Berlin", "country": "DE"},
}
NOTE_FIELDS = {"original_invoice_number": "INV-0", "reason": "Goods returned"}


def build_line(unit_price="100", quantity=1, **fields):
    return {"name": "Office chair", "quantity": quantity, "unit_price": unit_price, "tax_rate": 15} | fields


def build_exemption(category, code):
    return {"tax_rate": 0, "tax_category": category, "exemption_code": code}


def build_charge(amount="10", **fields):
    return {"amount": amount, "reason": "Delivery", "reason_code": "DL"} | fields


def build_prepayment(taxable_amount="10", tax_rate=15, **fields):
    tax = (Decimal(taxable_amount) * Decimal(tax_rate) / 100).quantize(Decimal("0.01"), ROUND_HALF_UP)
    amounts = {"taxable_amount": taxable_amount, "tax_rate": tax_rate, "tax_amount": str(tax)}
    return {"invoice_number": "ADV-1", "invoice_date": "2020-01-05T10:00:00"} | amounts | fields


def build_body(*lines, **fields):
    sale = {
        "invoice_number": "INV-1",
        "invoice_date": NOW.isoformat(),
        "line_items": list(lines or [build_line()]),
    }
    return sale | fields


def build_request(*lines, **fields):
    return parse_request(InvoiceRequest, json.dumps(build_body(*lines, **fields)))


def issue_certificate(key_pem, issuer="CN=Test CA,DC=example,DC=test", issuer_key=None):
    key = load_private_key(key_pem)
    certificate = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(issuer),
        subject_name=x509.Name.from_rfc4514_string("CN=Test unit"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
        not_valid_after=NOW + timedelta(days=365),
    ).sign(issuer_key or key, hashes.SHA256())
    return base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()


KEY = generate_private_key()
CERTIFICATE = issue_certificate(KEY)
SIGNER = InvoiceSigner(KEY, CERTIFICATE)


def sign_invoice(invoice, seller=SELLER, signer=SIGNER):
    return UnsignedInvoice(invoice, seller).sign(signer, uuid=UUID, icv=1, previous_hash=FIRST_PIH, now=NOW)


def validate_request(invoice):
    return validate_invoice(invoice, SELLER, NOW)


@functools.cache
def load_checker():
    spec = importlib.util.spec_from_file_location("check_zatca", require_shared_path("tools/check_zatca.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_checker(signed):
    """Return the errors and warnings from an independent implementation of ZATCA's schema and rules."""
    return load_checker().check(signed.xml.encode())


def find_texts(xml, path):
    root = etree.fromstring(xml.encode() if isinstance(xml, str) else xml)
    return [getattr(node, "text", node) for node in root.xpath(path, namespaces=ubl.NAMESPACES)]
