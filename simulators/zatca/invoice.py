"""Parses a submitted UBL invoice and computes its hash."""

import base64
import hashlib
import re
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache

from lxml import etree

UBL = "urn:oasis:names:specification:ubl:schema:xsd:"
NAMESPACES = {
    "cac": UBL + "CommonAggregateComponents-2",
    "cbc": UBL + "CommonBasicComponents-2",
    "ext": UBL + "CommonExtensionComponents-2",
}
SELLER_PATH = "AccountingSupplierParty/Party/"
BUYER_PATH = "AccountingCustomerParty/Party/"
VAT_NUMBER_PATH = "PartyTaxScheme/CompanyID"
NAME_PATH = "PartyLegalEntity/RegistrationName"

# The children of an Invoice, in the order that UBL 2.1 requires.
_ELEMENT_SEQUENCE = """UBLVersionID CustomizationID ProfileID ProfileExecutionID ID CopyIndicator UUID
IssueDate
IssueTime DueDate InvoiceTypeCode Note TaxPointDate DocumentCurrencyCode TaxCurrencyCode PricingCurrencyCode
PaymentCurrencyCode PaymentAlternativeCurrencyCode AccountingCostCode AccountingCost LineCountNumeric
BuyerReference InvoicePeriod OrderReference BillingReference DespatchDocumentReference
ReceiptDocumentReference StatementDocumentReference OriginatorDocumentReference ContractDocumentReference
AdditionalDocumentReference ProjectReference Signature AccountingSupplierParty AccountingCustomerParty
PayeeParty BuyerCustomerParty SellerSupplierParty TaxRepresentativeParty Delivery DeliveryTerms PaymentMeans
PaymentTerms PrepaidPayment AllowanceCharge TaxExchangeRate PricingExchangeRate PaymentExchangeRate
PaymentAlternativeExchangeRate TaxTotal WithholdingTaxTotal LegalMonetaryTotal InvoiceLine"""
_ELEMENT_INDEXES = {name: rank for rank, name in enumerate(["UBLExtensions", *_ELEMENT_SEQUENCE.split()])}
_REQUIRED_ELEMENTS = {
    "ID",
    "IssueDate",
    "AccountingSupplierParty",
    "AccountingCustomerParty",
    "LegalMonetaryTotal",
}
_REPEATED_ELEMENTS = {
    "InvoiceLine",
    "AllowanceCharge",
    "TaxTotal",
    "TaxSubtotal",
    "AdditionalDocumentReference",
}
_NUMBER_PATTERN = re.compile(r"\s*[+-]?([0-9]{1,24}(\.[0-9]{0,40})?|\.[0-9]{1,40})\s*")
_UNHASHED_XPATH = etree.XPath(
    "ext:UBLExtensions | cac:Signature | cac:AdditionalDocumentReference[cbc:ID='QR']", namespaces=NAMESPACES
)


class InvoiceParseError(Exception):
    """The input cannot be parsed as a UBL invoice."""


@dataclass(slots=True)
class ElementGroup:
    """An element's contents by path, such as `Item/Name` or `InvoiceTypeCode@name`."""

    texts: dict[str, str] = field(default_factory=dict)
    numbers: dict[str, Decimal] = field(default_factory=dict)
    groups: dict[str, list[ElementGroup]] = field(default_factory=dict)

    def get_text(self, path: str) -> str:
        return self.texts.get(path, "")

    def get_number(self, path: str) -> Decimal:
        return self.numbers.get(path, Decimal(0))

    def get_groups(self, path: str) -> list[ElementGroup]:
        return self.groups.get(path, [])


class ParsedInvoice(ElementGroup):
    def __init__(self, xml: bytes) -> None:
        super().__init__()
        root = _parse_xml(xml)
        _check_sequence(root)
        _read_children(root, self, "")
        self.prefixes = root.nsmap
        self.extensions = root.find("ext:UBLExtensions", NAMESPACES)
        self.canonical_xml = _canonicalize_xml(root)
        self.digest = hashlib.sha256(self.canonical_xml).digest()
        self.hash = base64.b64encode(self.digest).decode()

        references = {
            reference.get_text("ID"): reference
            for reference in self.get_groups("AdditionalDocumentReference")
        }
        self.icv = references.get("ICV", ElementGroup()).get_text("UUID")
        self.pih = references.get("PIH", ElementGroup()).get_text("Attachment/EmbeddedDocumentBinaryObject")
        self.qr = references.get("QR", ElementGroup()).get_text("Attachment/EmbeddedDocumentBinaryObject")
        self.is_simplified = self.get_text("InvoiceTypeCode@name").startswith("02")
        self.vat_number = self.get_text(SELLER_PATH + VAT_NUMBER_PATH)
        self.issued_at = f"{self.get_text('IssueDate')}T{self.get_text('IssueTime')}"
        sar_totals = (
            total for total in self.get_groups("TaxTotal") if total.get_text("TaxAmount@currencyID") == "SAR"
        )
        self.tax = next(sar_totals, ElementGroup()).get_text("TaxAmount")


def _parse_xml(xml: bytes) -> etree._Element:
    try:
        root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))
    except etree.XMLSyntaxError as error:
        raise InvoiceParseError(f"The invoice is not well-formed XML: {error}") from error
    if root.getroottree().docinfo.doctype:
        raise InvoiceParseError("A DOCTYPE is not allowed")
    if root.tag != f"{{{UBL}Invoice-2}}Invoice":
        raise InvoiceParseError("The root element is not a UBL 2.1 Invoice")
    return root


@lru_cache(maxsize=1024)
def _get_local_name(tag: str) -> str:
    namespace, _, name = tag[1:].partition("}")
    if namespace not in NAMESPACES.values():
        raise InvoiceParseError(f"The element {tag} is not part of UBL 2.1")
    return name


def _check_sequence(root: etree._Element) -> None:
    names = [_get_local_name(str(child.tag)) for child in root.iterchildren(etree.Element)]
    last_index = 0
    for name in names:
        if _ELEMENT_INDEXES.get(name, -1) < last_index:
            raise InvoiceParseError(f"The element {name} is not expected here")
        last_index = _ELEMENT_INDEXES[name]
    if missing_names := _REQUIRED_ELEMENTS.difference(names):
        raise InvoiceParseError(f"The element {min(missing_names)} is missing")


def _read_children(element: etree._Element, target: ElementGroup, prefix: str) -> None:
    for child in element.iterchildren(etree.Element):
        name = _get_local_name(str(child.tag))
        path = prefix + name
        if name in _REPEATED_ELEMENTS:
            target.groups.setdefault(path, []).append(group := ElementGroup())
            _read_children(child, group, "")
        elif len(child):
            if name != "UBLExtensions":
                _read_children(child, target, path + "/")
        elif path not in target.texts:
            target.texts[path] = text = child.text or ""
            for attribute, value in child.items():
                target.texts[f"{path}@{attribute}"] = value
            if name.endswith(("Amount", "Quantity", "Percent")):
                if not _NUMBER_PATTERN.fullmatch(text):
                    raise InvoiceParseError(f"{path} is not a decimal number")
                target.numbers[path] = Decimal(text)


def _canonicalize_xml(root: etree._Element) -> bytes:
    for element in _UNHASHED_XPATH(root):
        # The whitespace after a removed element is still hashed, and lxml would drop it.
        if (previous := element.getprevious()) is not None:
            previous.tail = (previous.tail or "") + (element.tail or "")
        else:
            root.text = (root.text or "") + (element.tail or "")
        root.remove(element)
    try:
        return etree.tostring(root, method="c14n")
    except etree.C14NError as error:
        raise InvoiceParseError("The invoice cannot be put into canonical form") from error
