"""Renders an invoice as UBL 2.1 in canonical XML, so that the text can be hashed without parsing it.

Canonical means: no self-closed tags, sorted attributes and namespaces, and exactly the escapes of
`escape`. There is also no whitespace between elements, which the hash would have to include.
"""

from datetime import date
from decimal import Decimal
from functools import lru_cache

from domain.money import ZERO_AMOUNT
from domain.zatca.amounts import LineAmounts, PrepaymentAmounts, Subtotal, Totals
from domain.zatca.codes import EXEMPTIONS
from domain.zatca.fields import format_riyadh_time
from domain.zatca.parties import BuyerAddress, Seller, SellerAddress
from domain.zatca.qr import get_qr_vat
from domain.zatca.request import Charge, InvoiceRequest, Line, Prepayment, TaxedItem

UBL = "urn:oasis:names:specification:ubl:schema:xsd:"
NAMESPACES = {
    "cac": f"{UBL}CommonAggregateComponents-2",
    "cbc": f"{UBL}CommonBasicComponents-2",
    "ext": f"{UBL}CommonExtensionComponents-2",
}
INVOICE_NAMESPACE = f"{UBL}Invoice-2"
ROOT_TAG = '<Invoice xmlns="{}" xmlns:cac="{cac}" xmlns:cbc="{cbc}" xmlns:ext="{ext}">'.format(
    INVOICE_NAMESPACE, **NAMESPACES
)
MAX_REASON_LENGTH = 1000

_VAT_SCHEME = "<cac:TaxScheme><cbc:ID>VAT</cbc:ID></cac:TaxScheme>"
_UNSPECIFIED_PAYMENT = "1"
_PREPAYMENT_NAME = "<cbc:Name>Prepayment adjustment</cbc:Name>"


def escape(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\r", "&#xD;")


def render_prefix(request: InvoiceRequest) -> str:
    """Render the elements before the UUID."""
    return f"<cbc:ProfileID>reporting:1.0</cbc:ProfileID>{_render_basic('ID', request.invoice_number)}"


def render_header(request: InvoiceRequest) -> str:
    """Render the elements between the UUID and the ICV and PIH references."""
    original = _render_reference("InvoiceDocumentReference", request.original_invoice_number)
    return (
        f"{_render_issue_time(format_riyadh_time(request.invoice_date))}"
        f"{_render_date('DueDate', request.due_date)}"
        f'<cbc:InvoiceTypeCode name="{_build_transaction_code(request)}">'
        f"{request.invoice_type}</cbc:InvoiceTypeCode>"
        f"{_render_basic('Note', request.note)}"
        f"{_render_basic('DocumentCurrencyCode', request.currency)}"
        "<cbc:TaxCurrencyCode>SAR</cbc:TaxCurrencyCode>"
        f"{_render_reference('OrderReference', request.purchase_order)}"
        f"{_render_aggregate('BillingReference', original)}"
        f"{_render_reference('ContractDocumentReference', request.contract_id)}"
    )


def render_chain_references(icv: int, previous_hash: str) -> str:
    return (
        f"<cac:AdditionalDocumentReference><cbc:ID>ICV</cbc:ID><cbc:UUID>{icv:d}</cbc:UUID>"
        f"</cac:AdditionalDocumentReference>{render_attachment('PIH', previous_hash)}"
    )


def render_attachment(name: str, text: str) -> str:
    return (
        f"<cac:AdditionalDocumentReference><cbc:ID>{name}</cbc:ID><cac:Attachment>"
        f'<cbc:EmbeddedDocumentBinaryObject mimeCode="text/plain">{escape(text)}'
        "</cbc:EmbeddedDocumentBinaryObject></cac:Attachment></cac:AdditionalDocumentReference>"
    )


def render_body(request: InvoiceRequest, seller: Seller, totals: Totals) -> str:
    """Render the elements from the seller to the closing tag."""
    currency = _render_attribute("currencyID", request.currency)
    lines = enumerate(zip(request.line_items, totals.lines, strict=True), 1)
    prepayments = enumerate(zip(request.prepayments, totals.prepayments, strict=True), len(totals.lines) + 1)
    return "".join(
        [
            _render_seller(seller),
            _render_buyer(request),
            _render_delivery(request),
            _render_payment(request),
            *_render_adjustments(request, totals, currency),
            _render_exchange_rate(request),
            _render_tax_totals(request, totals, currency),
            _render_monetary_total(totals, currency),
            *[_render_line(number, line, amounts, currency) for number, (line, amounts) in lines],
            *[
                _render_prepayment_line(number, prepayment, amounts, currency)
                for number, (prepayment, amounts) in prepayments
            ],
            "</Invoice>",
        ]
    )


def _build_transaction_code(request: InvoiceRequest) -> str:
    flags = [request.third_party, request.nominal, request.is_export, request.summary, request.self_billed]
    return ("02" if request.is_simplified else "01") + "".join(["1" if flag else "0" for flag in flags])


def _render_issue_time(timestamp: str) -> str:
    return f"<cbc:IssueDate>{timestamp[:10]}</cbc:IssueDate><cbc:IssueTime>{timestamp[11:]}</cbc:IssueTime>"


@lru_cache(maxsize=4096)
def _render_seller(seller: Seller) -> str:
    identifier = _render_identifier(seller.identifier.scheme, seller.identifier.value)
    party = _render_party(identifier, seller.address, seller.vat_number, seller.name, seller.alternate_name)
    return f"<cac:AccountingSupplierParty>{party}</cac:AccountingSupplierParty>"


def _render_buyer(request: InvoiceRequest) -> str:
    foreign_tax_number, identifier = request.foreign_tax_number, ""
    if request.buyer_id:
        identifier = _render_identifier(request.buyer_id.scheme, request.buyer_id.value)
    elif foreign_tax_number:
        identifier = _render_identifier("OTH", foreign_tax_number)
    vat_number = None if foreign_tax_number else request.buyer_tax_number
    party = _render_party(
        identifier, request.buyer_address, vat_number, request.buyer_name, request.buyer_alternate_name
    )
    return f"<cac:AccountingCustomerParty>{party}</cac:AccountingCustomerParty>"


def _render_identifier(scheme: str, value: str) -> str:
    return _render_aggregate("PartyIdentification", f'<cbc:ID schemeID="{scheme}">{escape(value)}</cbc:ID>')


def _render_party(
    identifier: str,
    address: SellerAddress | BuyerAddress | None,
    vat_number: str | None,
    name: str | None,
    alternate_name: str | None,
) -> str:
    return _render_aggregate(
        "Party",
        identifier
        + _render_aggregate("PartyName", _render_basic("Name", alternate_name))
        + (_render_address(address) if address else "")
        + (
            _render_aggregate("PartyTaxScheme", _render_basic("CompanyID", vat_number) + _VAT_SCHEME)
            if vat_number
            else ""
        )
        + _render_aggregate("PartyLegalEntity", _render_basic("RegistrationName", name)),
    )


def _render_address(address: SellerAddress | BuyerAddress) -> str:
    return (
        f"<cac:PostalAddress>{_render_basic('StreetName', address.street)}"
        f"{_render_basic('BuildingNumber', address.building_number)}"
        f"{_render_basic('PlotIdentification', address.additional_number)}"
        f"{_render_basic('CitySubdivisionName', address.district)}"
        f"{_render_basic('CityName', address.city)}"
        f"{_render_basic('PostalZone', address.postal_code)}"
        f"<cac:Country>{_render_basic('IdentificationCode', address.country)}</cac:Country>"
        "</cac:PostalAddress>"
    )


def _render_delivery(request: InvoiceRequest) -> str:
    return (
        f"<cac:Delivery><cbc:ActualDeliveryDate>{request.effective_supply_date}</cbc:ActualDeliveryDate>"
        f"{_render_date('LatestDeliveryDate', request.supply_end_date)}</cac:Delivery>"
    )


def _render_payment(request: InvoiceRequest) -> str:
    if not (request.payment_means or request.reason or request.iban):
        return ""
    code = _render_basic("PaymentMeansCode", request.payment_means or _UNSPECIFIED_PAYMENT)
    account = _render_reference("PayeeFinancialAccount", request.iban)
    return _render_aggregate(
        "PaymentMeans", code + _render_basic("InstructionNote", request.reason) + account
    )


def _render_adjustments(request: InvoiceRequest, totals: Totals, currency: str) -> list[str]:
    discounts = [
        _render_discount(subtotal.discount, currency, _render_category(subtotal.category, subtotal.rate))
        for subtotal in totals.breakdown
        if subtotal.discount
    ]
    charges = [
        _render_charge(charge, amount, currency, _render_category(charge.tax_category, charge.tax_rate))
        for charge, amount in zip(request.charges, totals.charges, strict=True)
    ]
    return discounts + charges


def _render_discount(amount: Decimal, currency: str, category: str = "") -> str:
    return (
        "<cac:AllowanceCharge><cbc:ChargeIndicator>false</cbc:ChargeIndicator>"
        "<cbc:AllowanceChargeReasonCode>95</cbc:AllowanceChargeReasonCode>"
        "<cbc:AllowanceChargeReason>Discount</cbc:AllowanceChargeReason>"
        f"{_render_amount('Amount', amount, currency)}{category}</cac:AllowanceCharge>"
    )


def _render_charge(charge: Charge, amount: Decimal, currency: str, category: str = "") -> str:
    return (
        "<cac:AllowanceCharge><cbc:ChargeIndicator>true</cbc:ChargeIndicator>"
        f"{_render_basic('AllowanceChargeReasonCode', charge.reason_code)}"
        f"{_render_basic('AllowanceChargeReason', charge.reason)}"
        f"{_render_amount('Amount', amount, currency)}{category}</cac:AllowanceCharge>"
    )


def _render_exchange_rate(request: InvoiceRequest) -> str:
    if request.currency == "SAR" or request.exchange_rate is None:
        return ""
    return (
        f"<cac:TaxExchangeRate>{_render_basic('SourceCurrencyCode', request.currency)}"
        "<cbc:TargetCurrencyCode>SAR</cbc:TargetCurrencyCode>"
        f"<cbc:CalculationRate>{request.exchange_rate:f}</cbc:CalculationRate></cac:TaxExchangeRate>"
    )


def _render_tax_totals(request: InvoiceRequest, totals: Totals, currency: str) -> str:
    subtotals = [
        _render_subtotal(
            subtotal,
            _render_category(subtotal.category, subtotal.rate, _render_subtotal_exemption(subtotal, request)),
            currency,
        )
        for subtotal in totals.breakdown
    ]
    sar_total = _render_aggregate(
        "TaxTotal", _render_amount("TaxAmount", totals.tax_in_sar, ' currencyID="SAR"')
    )
    itemised_total = _render_aggregate(
        "TaxTotal", _render_amount("TaxAmount", totals.tax, currency) + "".join(subtotals)
    )
    # The total that the QR code shows must be first, because ZATCA's SDK reads the first.
    return (
        sar_total + itemised_total
        if get_qr_vat(request, totals) == totals.tax_in_sar
        else itemised_total + sar_total
    )


def _render_subtotal(subtotal: Subtotal | PrepaymentAmounts, category: str, currency: str) -> str:
    return (
        f"<cac:TaxSubtotal>{_render_amount('TaxableAmount', subtotal.taxable, currency)}"
        f"{_render_amount('TaxAmount', subtotal.tax, currency)}{category}</cac:TaxSubtotal>"
    )


def _render_category(category: str, rate: Decimal, exemption: str = "") -> str:
    return (
        f"<cac:TaxCategory><cbc:ID>{category}</cbc:ID><cbc:Percent>{rate:.2f}</cbc:Percent>"
        f"{exemption}{_VAT_SCHEME}</cac:TaxCategory>"
    )


def _render_subtotal_exemption(subtotal: Subtotal, request: InvoiceRequest) -> str:
    if subtotal.category == "S":
        return ""
    return _render_exemption(request.list_category_items(subtotal.category))


def _render_exemption(items: list[TaxedItem]) -> str:
    """Render the first item's code and all reasons: ZATCA allows one subtotal and code per category."""
    reasons = dict.fromkeys(
        item.exemption_reason or EXEMPTIONS[item.exemption_code].reason
        for item in items
        if item.exemption_code in EXEMPTIONS
    )
    code = _render_basic("TaxExemptionReasonCode", items[0].exemption_code)
    return code + _render_basic("TaxExemptionReason", "; ".join(reasons)[:MAX_REASON_LENGTH])


def _render_monetary_total(totals: Totals, currency: str) -> str:
    optional = {
        "AllowanceTotalAmount": totals.discount_total if totals.discount_total else None,
        "ChargeTotalAmount": totals.charge_total if totals.charges else None,
        "PrepaidAmount": totals.prepaid if totals.prepayments else None,
        "PayableRoundingAmount": totals.rounding if totals.rounding else None,
    }
    optional_xml = [
        _render_amount(name, amount, currency) for name, amount in optional.items() if amount is not None
    ]
    return (
        f"<cac:LegalMonetaryTotal>{_render_amount('LineExtensionAmount', totals.line_total, currency)}"
        f"{_render_amount('TaxExclusiveAmount', totals.tax_exclusive, currency)}"
        f"{_render_amount('TaxInclusiveAmount', totals.tax_inclusive, currency)}{''.join(optional_xml)}"
        f"{_render_amount('PayableAmount', totals.payable, currency)}</cac:LegalMonetaryTotal>"
    )


def _render_line(number: int, line: Line, amounts: LineAmounts, currency: str) -> str:
    discount = _render_discount(amounts.discount, currency) if amounts.discount else ""
    charge = _render_charge(line.charge, amounts.charge, currency) if line.charge else ""
    identity = f"<cbc:Name>{escape(line.name)}</cbc:Name>"
    if line.alternate_name:
        identity = _render_basic("Description", line.alternate_name) + identity
    if line.sku:
        identity += _render_reference("SellersItemIdentification", line.sku)
    return (
        f"<cac:InvoiceLine><cbc:ID>{number}</cbc:ID>"
        f"<cbc:InvoicedQuantity{_render_attribute('unitCode', line.unit_code)}>"
        f"{_format_decimal(line.quantity)}</cbc:InvoicedQuantity>"
        f"<cbc:LineExtensionAmount{currency}>{amounts.net!s}</cbc:LineExtensionAmount>{discount}{charge}"
        f"<cac:TaxTotal><cbc:TaxAmount{currency}>{amounts.tax!s}</cbc:TaxAmount>"
        f"<cbc:RoundingAmount{currency}>{amounts.gross!s}</cbc:RoundingAmount></cac:TaxTotal>"
        f"{_render_item(identity, line, amounts.price, currency)}</cac:InvoiceLine>"
    )


def _render_prepayment_line(
    number: int, prepayment: Prepayment, amounts: PrepaymentAmounts, currency: str
) -> str:
    """Render a zero-amount line that references the prepayment invoice and the VAT paid on it."""
    category = _render_category(prepayment.tax_category, prepayment.tax_rate, _render_exemption([prepayment]))
    return (
        f"<cac:InvoiceLine><cbc:ID>{number}</cbc:ID>"
        '<cbc:InvoicedQuantity unitCode="PCE">0.00</cbc:InvoicedQuantity>'
        f"{_render_amount('LineExtensionAmount', ZERO_AMOUNT, currency)}"
        f"<cac:DocumentReference>{_render_basic('ID', prepayment.invoice_number)}"
        f"{_render_basic('UUID', prepayment.uuid)}"
        f"{_render_issue_time(format_riyadh_time(prepayment.invoice_date))}"
        "<cbc:DocumentTypeCode>386</cbc:DocumentTypeCode></cac:DocumentReference>"
        f"<cac:TaxTotal>{_render_amount('TaxAmount', ZERO_AMOUNT, currency)}"
        f"{_render_amount('RoundingAmount', ZERO_AMOUNT, currency)}"
        f"{_render_subtotal(amounts, category, currency)}</cac:TaxTotal>"
        f"{_render_item(_PREPAYMENT_NAME, prepayment, ZERO_AMOUNT, currency)}</cac:InvoiceLine>"
    )


def _render_item(identity_xml: str, item: TaxedItem, price: Decimal, currency: str) -> str:
    return (
        f"<cac:Item>{identity_xml}<cac:ClassifiedTaxCategory>"
        f"<cbc:ID>{item.tax_category}</cbc:ID><cbc:Percent>{item.tax_rate:.2f}</cbc:Percent>{_VAT_SCHEME}"
        "</cac:ClassifiedTaxCategory></cac:Item>"
        f"<cac:Price><cbc:PriceAmount{currency}>{_format_decimal(price)}</cbc:PriceAmount></cac:Price>"
    )


def _format_decimal(number: Decimal) -> str:
    # At least two decimals, because ZATCA's rules treat "0" as a missing quantity.
    integer_part, _, decimals = f"{number:f}".partition(".")
    return f"{integer_part}.{decimals.ljust(2, '0')}"


def _render_amount(name: str, amount: Decimal, currency: str) -> str:
    return f"<cbc:{name}{currency}>{amount!s}</cbc:{name}>"


def _render_attribute(name: str, code: str) -> str:
    # `code` cannot contain a tab or line break, which would also need escaping.
    value = code.replace("&", "&amp;").replace("<", "&lt;").replace('"', "&quot;")
    return f' {name}="{value}"'


def _render_reference(name: str, identifier: str | None) -> str:
    return _render_aggregate(name, _render_basic("ID", identifier))


def _render_date(name: str, value: date | None) -> str:
    return f"<cbc:{name}>{value}</cbc:{name}>" if value else ""


def _render_basic(name: str, text: str | None) -> str:
    return f"<cbc:{name}>{escape(text)}</cbc:{name}>" if text else ""


def _render_aggregate(name: str, content: str) -> str:
    return f"<cac:{name}>{content}</cac:{name}>" if content else ""
