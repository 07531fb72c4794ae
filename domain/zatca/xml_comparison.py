"""Compares an edge unit's signed XML with the request that was uploaded with it.

Values are compared, not bytes: the edge unit may run a different release, which renders different XML.
"""

from decimal import Decimal, InvalidOperation

from domain.zatca.amounts import Totals
from domain.zatca.fields import format_riyadh_time
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest
from domain.zatca.unit_protocol import EdgeInvoice
from domain.zatca.verification import extract_texts

_TOTAL = "cac:LegalMonetaryTotal/cbc:"
_NAME = "cac:Party/cac:PartyLegalEntity/cbc:RegistrationName"
_VAT_NUMBER = "cac:Party/cac:PartyTaxScheme/cbc:CompanyID"


def find_mismatched_fields(
    invoice: EdgeInvoice, request: InvoiceRequest, seller: Seller, totals: Totals
) -> list[str]:
    """Return the names of the fields that differ. Raises ValueError if `invoice.xml` is not an invoice."""
    issue_date, issue_time = format_riyadh_time(request.invoice_date).split("T")
    header_fields: dict[str, tuple[str, object]] = {
        "invoice_number": ("cbc:ID", request.invoice_number),
        "uuid": ("cbc:UUID", invoice.uuid),
        "issue date": ("cbc:IssueDate", issue_date),
        "issue time": ("cbc:IssueTime", issue_time),
        "invoice_type": ("cbc:InvoiceTypeCode", request.invoice_type),
        "subtype": ("substring(cbc:InvoiceTypeCode/@name, 1, 2)", "02" if request.is_simplified else "01"),
        "currency": ("cbc:DocumentCurrencyCode", request.currency),
        "original_invoice_number": ("cac:BillingReference//cbc:ID", request.original_invoice_number),
        "seller's name": (f"cac:AccountingSupplierParty/{_NAME}", seller.name),
        "seller's VAT number": (f"cac:AccountingSupplierParty/{_VAT_NUMBER}", seller.vat_number),
        "buyer_name": (f"cac:AccountingCustomerParty/{_NAME}", request.buyer_name),
        "total_tax_exclusive": (f"{_TOTAL}TaxExclusiveAmount", totals.tax_exclusive),
        "total_tax_amount": ("cac:TaxTotal[cac:TaxSubtotal]/cbc:TaxAmount", totals.tax),
        "total_amount": (f"{_TOTAL}TaxInclusiveAmount", totals.tax_inclusive),
        "payable_amount": (f"{_TOTAL}PayableAmount", totals.payable),
    }
    line_fields: dict[str, tuple[str, list[object]]] = {
        "line_items' names": ("cac:Item/cbc:Name", [line.name for line in request.line_items]),
        "line_items' quantities": ("cbc:InvoicedQuantity", [line.quantity for line in request.line_items]),
    }
    line_path = "cac:InvoiceLine[not(cac:DocumentReference)]"
    expected = {
        name: (path, [] if value is None else [value]) for name, (path, value) in header_fields.items()
    }
    expected |= {name: (f"{line_path}/{path}", values) for name, (path, values) in line_fields.items()}
    actual = extract_texts(invoice.xml.encode(), [path for path, _ in expected.values()])
    return [
        name
        for (name, (_, values)), texts in zip(expected.items(), actual, strict=True)
        if len(texts) != len(values) or not all(map(_is_same_value, texts, values, strict=True))
    ]


def _is_same_value(text: str, value: object) -> bool:
    try:
        return (Decimal(text) if isinstance(value, Decimal) else text) == value
    except InvalidOperation:
        return False
