"""Reads what a printed invoice shows from its XML. It formats values, and calculates none of the totals."""

from collections.abc import Iterator
from decimal import Decimal

from lxml import etree
from msgspec import Struct

from domain.zatca.codes import EXEMPTIONS
from services.printing import labels
from services.printing.labels import Label
from services.printing.text import has_arabic, prepare_text

type Element = etree._Element

_UNSPECIFIED_PAYMENT = "1"
_DEFAULT_UNIT = "PCE"
_CREDIT_NOTE = "381"


class Field(Struct):
    label: Label
    value: str
    note: str = ""


class Party(Struct):
    name: str
    alternate_name: str
    address: str
    fields: list[Field]


class Line(Struct):
    number: str
    name: str
    description: str
    """The name in a second language, the SKU, the reason for a charge, and a VAT category other than S."""
    quantity: str
    unit: str
    price: str
    discount: str
    charge: str
    taxable: str
    rate: str
    tax: str
    total: str


class Prepayment(Struct):
    number: str
    date: str
    rate: str
    taxable: str
    tax: str


class TaxSubtotal(Struct):
    category: Label
    rate: str
    taxable: str
    tax: str
    reason: str


class InvoiceContent(Struct, kw_only=True):
    title: Label
    number: str
    issued_at: str
    uuid: str
    qr: str
    currency: str
    flags: list[Label]
    details: list[Field]
    seller: Party
    buyer: Party | None
    lines: list[Line]
    prepayments: list[Prepayment]
    tax_subtotals: list[TaxSubtotal]
    totals: list[Field]
    payable: Field
    tax_in_sar: list[Field]
    """Empty for an invoice in SAR."""
    notes: list[Field]


def read_invoice_content(xml: bytes) -> InvoiceContent:
    root = _parse_without_namespaces(xml)
    invoice_type, currency = _find_text(root, "InvoiceTypeCode"), _find_text(root, "DocumentCurrencyCode")
    transaction_code = _find_attribute(root, "InvoiceTypeCode", "name")
    payable_label = (
        Label("المبلغ المستحق للعميل", "Amount credited")
        if invoice_type == _CREDIT_NOTE
        else Label("المبلغ المستحق", "Amount due")
    )
    buyer = _read_party(root, "AccountingCustomerParty/Party")
    lines, prepayments = [], []
    for line in root.iterchildren("InvoiceLine"):
        if line.find("DocumentReference") is None:
            lines.append(_read_line(line))
        else:
            prepayments += _read_prepayments(line)
    return InvoiceContent(
        title=labels.TITLES[invoice_type, "simplified" if transaction_code[:2] == "02" else "standard"],
        number=_read_text(root, "ID"),
        issued_at=f"{_find_text(root, 'IssueDate')}T{_find_text(root, 'IssueTime')}",
        uuid=_find_text(root, "UUID"),
        qr=_find_text(root, "AdditionalDocumentReference[ID='QR']/Attachment/EmbeddedDocumentBinaryObject"),
        currency=currency,
        flags=[
            label
            for label, digit in zip(labels.TRANSACTION_FLAGS, transaction_code[2:], strict=False)
            if digit == "1"
        ],
        details=_read_details(root),
        seller=_read_party(root, "AccountingSupplierParty/Party"),
        buyer=buyer if buyer.name or buyer.alternate_name or buyer.address or buyer.fields else None,
        lines=lines,
        prepayments=prepayments,
        tax_subtotals=[_read_tax_subtotal(subtotal) for subtotal in root.iterfind("TaxTotal/TaxSubtotal")],
        totals=_drop_empty_fields(*_iter_totals(root)),
        payable=Field(payable_label, _read_amount(root, "LegalMonetaryTotal/PayableAmount")),
        tax_in_sar=[] if currency == "SAR" else _read_tax_in_sar(root),
        notes=_read_notes(root),
    )


def _read_details(root: Element) -> list[Field]:
    issued_at = f"{_find_text(root, 'IssueDate')} {_find_text(root, 'IssueTime')}"
    is_note = _find_text(root, "InvoiceTypeCode") in ("381", "383")
    return _drop_empty_fields(
        Field(
            Label("رقم الإشعار", "Note number") if is_note else Label("رقم الفاتورة", "Invoice number"),
            _read_text(root, "ID"),
        ),
        Field(Label("تاريخ الإصدار", "Issue date"), issued_at),
        Field(Label("تاريخ التوريد", "Supply date"), _read_text(root, "Delivery/ActualDeliveryDate")),
        Field(Label("نهاية التوريد", "Supply end date"), _read_text(root, "Delivery/LatestDeliveryDate")),
        Field(Label("تاريخ الاستحقاق", "Due date"), _read_text(root, "DueDate")),
        Field(Label("أمر الشراء", "Purchase order"), _read_text(root, "OrderReference/ID")),
        Field(Label("رقم العقد", "Contract"), _read_text(root, "ContractDocumentReference/ID")),
        Field(
            Label("الفاتورة الأصلية", "Original invoice"),
            _read_text(root, "BillingReference/InvoiceDocumentReference/ID"),
        ),
    )


def _read_notes(root: Element) -> list[Field]:
    code = _find_text(root, "PaymentMeans/PaymentMeansCode")
    means = " · ".join(labels.PAYMENT_MEANS.get(code, [code]))
    return _drop_empty_fields(
        Field(Label("سبب الإصدار", "Reason"), _read_text(root, "PaymentMeans/InstructionNote")),
        Field(
            Label("طريقة الدفع", "Payment method"),
            "" if code == _UNSPECIFIED_PAYMENT else prepare_text(means),
        ),
        Field(Label("رقم الآيبان", "IBAN"), _read_text(root, "PaymentMeans/PayeeFinancialAccount/ID")),
        Field(Label("ملاحظات", "Notes"), _read_text(root, "Note")),
    )


def _read_party(root: Element, path: str) -> Party:
    scheme = _find_attribute(root, f"{path}/PartyIdentification/ID", "schemeID")
    return Party(
        name=_read_text(root, f"{path}/PartyLegalEntity/RegistrationName"),
        alternate_name=_read_text(root, f"{path}/PartyName/Name"),
        address="".join(map(_format_address, root.iterfind(f"{path}/PostalAddress"))),
        fields=_drop_empty_fields(
            Field(Label("الرقم الضريبي", "VAT number"), _read_text(root, f"{path}/PartyTaxScheme/CompanyID")),
            Field(
                labels.IDENTIFIER_SCHEMES.get(scheme, labels.OTHER_IDENTIFIER),
                _read_text(root, f"{path}/PartyIdentification/ID"),
            ),
            Field(
                Label("الرقم الإضافي للعنوان", "Additional number"),
                _read_text(root, f"{path}/PostalAddress/PlotIdentification"),
            ),
        ),
    )


def _format_address(address: Element) -> str:
    building, street, district, city, postal_code, country = (
        _find_text(address, path)
        for path in (
            *("BuildingNumber", "StreetName", "CitySubdivisionName"),
            *("CityName", "PostalZone", "Country/IdentificationCode"),
        )
    )
    separator, saudi_arabia = (
        ("، ", "المملكة العربية السعودية") if has_arabic(city) else (", ", "Saudi Arabia")
    )
    lines = (
        (f"{building} {street}".strip(), district),
        (f"{city} {postal_code}".strip(), saudi_arabia if country == "SA" else country),
    )
    return prepare_text("\n".join(separator.join(filter(None, parts)) for parts in lines))


def _read_line(line: Element) -> Line:
    discounts, charges = (_find_adjustments(line, is_charge) for is_charge in (False, True))
    sku = _read_text(line, "Item/SellersItemIdentification/ID")
    unit = _find_attribute(line, "InvoicedQuantity", "unitCode")
    description = [
        " · ".join(filter(None, [_read_text(line, "Item/Description"), sku and f"SKU\xa0{sku}"])),
        *(prepare_text(f"+ {_find_text(charge, 'AllowanceChargeReason')}") for charge in charges),
    ]
    # The rate alone does not tell the three categories at 0% apart.
    if (category := _find_text(line, "Item/ClassifiedTaxCategory/ID")) != "S":
        description.append(prepare_text(" · ".join(labels.TAX_CATEGORIES[category])))
    return Line(
        number=_read_text(line, "ID"),
        name=_read_text(line, "Item/Name"),
        description="\n".join(filter(None, description)),
        quantity=_trim_zeros(_read_amount(line, "InvoicedQuantity")),
        unit="" if unit == _DEFAULT_UNIT else prepare_text(unit),
        price=_read_amount(line, "Price/PriceAmount"),
        discount="\n".join(_read_amount(discount, "Amount") for discount in discounts),
        charge="\n".join(_read_amount(charge, "Amount") for charge in charges),
        taxable=_read_amount(line, "LineExtensionAmount"),
        rate=_read_rate(line, "Item/ClassifiedTaxCategory"),
        tax=_read_amount(line, "TaxTotal/TaxAmount"),
        total=_read_amount(line, "TaxTotal/RoundingAmount"),
    )


def _read_prepayments(line: Element) -> list[Prepayment]:
    return [
        Prepayment(
            number=_read_text(line, "DocumentReference/ID"),
            date=_read_text(line, "DocumentReference/IssueDate"),
            rate=_read_rate(subtotal, "TaxCategory"),
            taxable=_read_amount(subtotal, "TaxableAmount"),
            tax=_read_amount(subtotal, "TaxAmount"),
        )
        for subtotal in line.iterfind("TaxTotal/TaxSubtotal")
    ]


def _read_tax_subtotal(subtotal: Element) -> TaxSubtotal:
    code = _find_text(subtotal, "TaxCategory/TaxExemptionReasonCode")
    reason = _find_text(subtotal, "TaxCategory/TaxExemptionReason")
    # A subtotal has one code, but its text joins the reasons of all of its lines.
    reasons = reason.split("; ")
    codes = dict.fromkeys([code, *(other for other in EXEMPTIONS if EXEMPTIONS[other].reason in reasons)])
    arabic_reason = "؛ ".join(filter(None, map(labels.ARABIC_EXEMPTION_REASONS.get, codes)))
    return TaxSubtotal(
        category=labels.TAX_CATEGORIES[_find_text(subtotal, "TaxCategory/ID")],
        rate=_read_rate(subtotal, "TaxCategory"),
        taxable=_read_amount(subtotal, "TaxableAmount"),
        tax=_read_amount(subtotal, "TaxAmount"),
        reason=prepare_text(f"{arabic_reason}\n{reason}\n{code}") if code else "",
    )


def _iter_totals(root: Element) -> Iterator[Field]:
    def read_total(name: str) -> str:
        return _read_amount(root, f"LegalMonetaryTotal/{name}")

    if root.find("AllowanceCharge") is not None:
        yield Field(Label("مجموع البنود", "Subtotal"), read_total("LineExtensionAmount"))
    for discount in _find_adjustments(root, is_charge=False):
        yield Field(_build_rate_label("خصم", "Discount", discount), f"-{_read_amount(discount, 'Amount')}")
    for charge in _find_adjustments(root, is_charge=True):
        reason = _read_text(charge, "AllowanceChargeReason")
        yield Field(_build_rate_label("رسوم", "Charge", charge), _read_amount(charge, "Amount"), reason)
    yield Field(Label("الإجمالي قبل الضريبة", "Total excluding VAT"), read_total("TaxExclusiveAmount"))
    yield Field(Label("ضريبة القيمة المضافة", "VAT"), _read_amount(root, "TaxTotal[TaxSubtotal]/TaxAmount"))
    yield Field(Label("الإجمالي شامل الضريبة", "Total including VAT"), read_total("TaxInclusiveAmount"))
    if prepaid := read_total("PrepaidAmount"):
        yield Field(Label("المدفوع مقدماً", "Prepaid"), f"-{prepaid}")
    yield Field(Label("فرق التقريب", "Rounding"), read_total("PayableRoundingAmount"))


def _build_rate_label(arabic: str, english: str, adjustment: Element) -> Label:
    category, rate = _find_text(adjustment, "TaxCategory/ID"), _read_rate(adjustment, "TaxCategory")
    treatment = f"VAT {rate}" if category == "S" else labels.TAX_CATEGORIES[category].english.lower()
    return Label(arabic, f"{english} ({treatment})")


def _read_tax_in_sar(root: Element) -> list[Field]:
    return _drop_empty_fields(
        Field(
            Label("الضريبة بالريال السعودي", "VAT in SAR"),
            _read_amount(root, "TaxTotal/TaxAmount[@currencyID='SAR']"),
        ),
        Field(Label("سعر الصرف", "Exchange rate"), _read_amount(root, "TaxExchangeRate/CalculationRate")),
    )


def _parse_without_namespaces(xml: bytes) -> Element:
    root = etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True))
    for element in root.iter("{*}*"):
        element.tag = str(element.tag).rpartition("}")[2]
    return root


def _find_adjustments(parent: Element, is_charge: bool) -> list[Element]:
    return [
        adjustment
        for adjustment in parent.iterchildren("AllowanceCharge")
        if (_find_text(adjustment, "ChargeIndicator") == "true") == is_charge
    ]


def _find_text(parent: Element, path: str) -> str:
    return parent.findtext(path, "").strip()


def _find_attribute(parent: Element, path: str, name: str) -> str:
    element = parent.find(path)
    return "" if element is None else element.get(name, "")


def _read_text(parent: Element, path: str) -> str:
    return prepare_text(_find_text(parent, path))


def _read_amount(parent: Element, path: str) -> str:
    return f"{Decimal(text):,f}" if (text := _find_text(parent, path)) else ""


def _read_rate(parent: Element, category_path: str) -> str:
    return f"{_trim_zeros(_read_amount(parent, f'{category_path}/Percent')) or 0}%"


def _trim_zeros(number: str) -> str:
    return number.rstrip("0").removesuffix(".") if "." in number else number


def _drop_empty_fields(*fields: Field) -> list[Field]:
    return [field for field in fields if field.value]
