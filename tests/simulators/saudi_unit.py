"""A ZATCA test client that builds its CSR, XML and requests independently of the product."""

import base64
import json
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from simulators.wire import Request
from simulators.zatca.certificates import IssuedCertificate
from simulators.zatca.invoice import NAMESPACES, UBL, ParsedInvoice
from simulators.zatca.stamp import stamp_invoice

NOW = datetime(2026, 3, 1, 9, tzinfo=UTC)
VAT_NUMBER = "399999999900003"
FIRST_PIH = "NWZlY2ViNjZmZmM4NmYzOGQ5NTI3ODZjNmQ2OTZjNzljMmRiYzIzOWRkNGU5MWI0NjcyOWQ3M2EyN2ZiNTdlOQ=="
PRIVATE_KEY = ec.derive_private_key(7**50, ec.SECP256K1())
UNIT_FIELDS = {
    "2.5.4.4": "1-Till|2-One|3-42",
    "0.9.2342.19200300.100.1.1": VAT_NUMBER,
    "2.5.4.12": "1100",
    "2.5.4.26": "Riyadh",
    "2.5.4.15": "Retail",
}
TAX_SCHEME_XML = "<cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme>"
TAX_CATEGORY_XML = f"<cbc:ID>S</cbc:ID><cbc:Percent>15.00</cbc:Percent>{TAX_SCHEME_XML}"


def encode_base64(data):
    return base64.b64encode(data).decode()


def build_csr(
    key=PRIVATE_KEY, unit=None, template=b"\x0c\x15TSTZATCA-Code-Signing", country="SA", digest=hashes.SHA256
):
    fields = {oid: text for oid, text in (UNIT_FIELDS | (unit or {})).items() if text}
    name = x509.Name(x509.NameAttribute(x509.ObjectIdentifier(oid), text) for oid, text in fields.items())
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN=till-1,O=Example Trading,OU=Olaya,C={country}"))
        .add_extension(
            x509.UnrecognizedExtension(x509.ObjectIdentifier("1.3.6.1.4.1.311.20.2"), template), False
        )
        .add_extension(x509.SubjectAlternativeName([x509.DirectoryName(name)]), False)
        .sign(key, digest())
    )
    return encode_base64(request.public_bytes(Encoding.PEM))


def render_amount(name, value):
    return f'<cbc:{name} currencyID="SAR">{value}.00</cbc:{name}>'


def render_party(role, name, vat_number, street):
    return (
        f'<cac:{role}><cac:Party><cac:PartyIdentification><cbc:ID schemeID="CRN">1010528374</cbc:ID>'
        f"</cac:PartyIdentification><cac:PostalAddress><cbc:StreetName>{street}</cbc:StreetName>"
        "<cbc:BuildingNumber>2322</cbc:BuildingNumber><cbc:CitySubdivisionName>Olaya</cbc:CitySubdivisionName>"
        "<cbc:CityName>Riyadh</cbc:CityName><cbc:PostalZone>12222</cbc:PostalZone><cac:Country>"
        "<cbc:IdentificationCode>SA</cbc:IdentificationCode></cac:Country></cac:PostalAddress>"
        f"<cac:PartyTaxScheme><cbc:CompanyID>{vat_number}</cbc:CompanyID>{TAX_SCHEME_XML}</cac:PartyTaxScheme>"
        f"<cac:PartyLegalEntity><cbc:RegistrationName>{name}</cbc:RegistrationName></cac:PartyLegalEntity>"
        f"</cac:Party></cac:{role}>"
    )


def build_unsigned_xml(number="INV-1", subtype="01", type_code="388", line_count=2):
    """Return an unsigned invoice. Each line has quantity 4, unit price 25.00 and 15% VAT."""
    declarations = "".join(f' xmlns:{prefix}="{NAMESPACES[prefix]}"' for prefix in ("cac", "cbc"))
    reference = reason = ""
    if type_code != "388":
        reference = (
            "<cac:BillingReference><cac:InvoiceDocumentReference><cbc:ID>INV-0</cbc:ID>"
            "</cac:InvoiceDocumentReference></cac:BillingReference>"
        )
        reason = "<cbc:InstructionNote>Returned</cbc:InstructionNote>"
    items = "".join(
        f"<cac:InvoiceLine><cbc:ID>{line + 1}</cbc:ID>"
        '<cbc:InvoicedQuantity unitCode="PCE">4</cbc:InvoicedQuantity>'
        f"{render_amount('LineExtensionAmount', 100)}<cac:TaxTotal>{render_amount('TaxAmount', 15)}"
        f"{render_amount('RoundingAmount', 115)}</cac:TaxTotal><cac:Item><cbc:Name>Office chair</cbc:Name>"
        f"<cac:ClassifiedTaxCategory>{TAX_CATEGORY_XML}</cac:ClassifiedTaxCategory></cac:Item>"
        f"<cac:Price>{render_amount('PriceAmount', 25)}</cac:Price></cac:InvoiceLine>"
        for line in range(line_count)
    )
    net, tax = 100 * line_count, render_amount("TaxAmount", 15 * line_count)
    return (
        f'<Invoice xmlns="{UBL}Invoice-2"{declarations}><cbc:ProfileID>reporting:1.0</cbc:ProfileID>'
        f"<cbc:ID>{number}</cbc:ID><cbc:UUID>{uuid.uuid5(uuid.NAMESPACE_OID, number)}</cbc:UUID>"
        "<cbc:IssueDate>2026-03-01</cbc:IssueDate><cbc:IssueTime>12:00:00</cbc:IssueTime>"
        f'<cbc:InvoiceTypeCode name="{subtype}00000">{type_code}</cbc:InvoiceTypeCode>'
        "<cbc:DocumentCurrencyCode>SAR</cbc:DocumentCurrencyCode><cbc:TaxCurrencyCode>SAR</cbc:TaxCurrencyCode>"
        f"{reference}<cac:AdditionalDocumentReference><cbc:ID>ICV</cbc:ID><cbc:UUID>7</cbc:UUID>"
        "</cac:AdditionalDocumentReference><cac:AdditionalDocumentReference><cbc:ID>PIH</cbc:ID>"
        "<cac:Attachment>"
        f'<cbc:EmbeddedDocumentBinaryObject mimeCode="text/plain">{FIRST_PIH}'
        "</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference>"
        f"{render_party('AccountingSupplierParty', 'شركة المثال', VAT_NUMBER, 'Tahlia Street')}"
        f"{render_party('AccountingCustomerParty', 'Sample Stores', '399999999800003', 'King Fahd Road')}"
        "<cac:Delivery><cbc:ActualDeliveryDate>2026-02-27</cbc:ActualDeliveryDate></cac:Delivery>"
        f"<cac:PaymentMeans><cbc:PaymentMeansCode>10</cbc:PaymentMeansCode>{reason}</cac:PaymentMeans>"
        f"<cac:TaxTotal>{tax}</cac:TaxTotal><cac:TaxTotal>{tax}<cac:TaxSubtotal>"
        f"{render_amount('TaxableAmount', net)}{tax}"
        f"<cac:TaxCategory>{TAX_CATEGORY_XML}</cac:TaxCategory></cac:TaxSubtotal></cac:TaxTotal>"
        f"<cac:LegalMonetaryTotal>{render_amount('LineExtensionAmount', net)}"
        f"{render_amount('TaxExclusiveAmount', net)}"
        f"{render_amount('TaxInclusiveAmount', 115 * line_count)}"
        f"{render_amount('PayableAmount', 115 * line_count)}"
        f"</cac:LegalMonetaryTotal>{items}</Invoice>"
    )


def build_body(xml):
    invoice = ParsedInvoice(xml.encode())
    return {
        "invoiceHash": invoice.hash,
        "uuid": invoice.get_text("UUID"),
        "invoice": encode_base64(xml.encode()),
    }


def get_codes(response, severity="error"):
    content = response.json()
    messages = (
        content["errors"] if "errors" in content else content["validationResults"][f"{severity}Messages"]
    )
    return [message["code"] for message in messages]


class UnitClient:
    def __init__(self, authorities):
        self.authorities = authorities
        self.credentials = None

    def build_request(self, path, content, method="POST", **headers):
        all_headers = {"accept-version": "V2", "content-type": "application/json"}
        if self.credentials:
            pair = "{binarySecurityToken}:{secret}".format(**self.credentials)
            all_headers["authorization"] = f"Basic {encode_base64(pair.encode())}"
        all_headers |= {name.replace("_", "-"): value for name, value in headers.items()}
        request_headers = {name: value for name, value in all_headers.items() if value is not None}
        return Request(method, f"/zatca{path}", request_headers, json.dumps(content).encode())

    def send_request(self, path, content, method="POST", **headers):
        return self.authorities.handle(self.build_request(path, content, method, **headers))

    def submit_csr(self, title="1100"):
        self.credentials = self.send_request(
            "/compliance", {"csr": build_csr(unit={"2.5.4.12": title})}, otp="123345"
        ).json()
        return self

    def submit_compliance_check(self, subtype, type_code):
        return self.send_request(
            "/compliance/invoices", build_body(self.sign_xml(build_unsigned_xml("CHECK", subtype, type_code)))
        )

    def request_production_credentials(self):
        return self.send_request(
            "/production/csids", {"compliance_request_id": str(self.credentials["requestID"])}
        )

    def obtain_production_credentials(self, subtypes=("01", "02")):
        for subtype in subtypes:
            for type_code in ("388", "381", "383"):
                assert self.submit_compliance_check(subtype, type_code).status == 200
        self.credentials = self.request_production_credentials().json()
        return self

    @property
    def certificate(self):
        return IssuedCertificate.from_text(base64.b64decode(self.credentials["binarySecurityToken"]).decode())

    def sign_xml(self, xml):
        key = PRIVATE_KEY.private_numbers().private_value.to_bytes(32)
        signer = SimpleNamespace(stamp_key=key, stamp_certificate=self.certificate)
        return stamp_invoice(ParsedInvoice(xml.encode()), signer, NOW).decode()

    def build_standard(self, number="INV-1", **options):
        return self.sign_xml(build_unsigned_xml(number, "01", **options))

    def build_simplified(self, number="INV-1", **options):
        return self.sign_xml(build_unsigned_xml(number, "02", **options))

    def build_clearance_request(self, xml, **headers):
        return self.build_request(
            "/invoices/clearance/single", build_body(xml), **{"clearance_status": "1"} | headers
        )

    def clear_invoice(self, xml, **headers):
        return self.authorities.handle(self.build_clearance_request(xml, **headers))

    def report_invoice(self, xml, **overrides):
        return self.send_request(
            "/invoices/reporting/single", build_body(xml) | overrides, clearance_status="0"
        )
