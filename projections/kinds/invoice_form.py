"""The form in which an operator corrects an invoice. It has a field for each value of InvoiceRequest."""

from typing import get_args

from domain.zatca.codes import EXEMPTIONS, BuyerScheme
from projections.request_form import FormField, FormSection, RequestForm

INVOICE_TYPE_LABELS = {
    "388": "Invoice",
    "381": "Credit note",
    "383": "Debit note",
    "386": "Prepayment invoice",
}

_CATEGORY_LABELS = {"S": "Standard rate", "Z": "Zero-rated", "E": "Exempt", "O": "Out of scope"}
_VAT_RATE = FormField("tax_rate", "VAT rate, %", "number")
_TAX_TREATMENT = (
    FormField("tax_category", "VAT category", choices=_CATEGORY_LABELS),
    FormField("exemption_code", "Exemption code", choices={code: code for code in EXEMPTIONS}),
    FormField("exemption_reason", "Exemption reason", "wide"),
)

_INVOICE = FormSection(
    "Invoice",
    (
        FormField("invoice_number", "Invoice number", "fixed"),
        FormField("invoice_date", "Issue date and time", "wide"),
        FormField("subtype", "Subtype", choices={"standard": "Standard", "simplified": "Simplified"}),
        FormField("supply_date", "Supply date"),
        FormField("prices_include_tax", "Prices include VAT", "boolean"),
    ),
    (
        FormField("invoice_type", "Type", "fixed"),
        FormField("mode", "Phase", "fixed"),
        FormField("environment", "Environment", "fixed"),
        FormField("unit", "Unit"),
        FormField("currency", "Currency"),
        FormField("exchange_rate", "Exchange rate", "number"),
        FormField("original_invoice_number", "Original invoice number"),
        FormField("reason", "Reason for the note", "wide"),
        FormField("supply_end_date", "Supply end date"),
        FormField("due_date", "Due date"),
        FormField("iban", "IBAN"),
        FormField("payment_means", "Payment means code"),
        FormField("purchase_order", "Purchase order"),
        FormField("contract_id", "Contract"),
        FormField("seller_tax_number", "Seller VAT number"),
        FormField("note", "Note", "wide"),
        FormField("third_party", "Third-party invoice", "boolean"),
        FormField("nominal", "Nominal supply", "boolean"),
        FormField("export", "Export", "boolean"),
        FormField("summary", "Summary invoice", "boolean"),
        FormField("self_billed", "Self-billed", "boolean"),
    ),
)
_BUYER = FormSection(
    "Buyer",
    (
        FormField("buyer_name", "Buyer name", "wide"),
        FormField("buyer_tax_number", "Buyer VAT number", "wide"),
        FormField("buyer_address.street", "Street", "wide"),
        FormField("buyer_address.building_number", "Building number"),
        FormField("buyer_address.district", "District"),
        FormField("buyer_address.city", "City"),
        FormField("buyer_address.postal_code", "Postal code"),
        FormField("buyer_address.country", "Country code"),
    ),
    (
        FormField("buyer_alternate_name", "Name in a second language", "wide"),
        FormField("buyer_id.scheme", "Buyer ID type", choices={name: name for name in get_args(BuyerScheme)}),
        FormField("buyer_id.value", "Buyer ID"),
        FormField("buyer_address.additional_number", "Additional number"),
    ),
)
_LINES = FormSection(
    "Lines",
    (
        FormField("name", "Item", "wide"),
        FormField("quantity", "Quantity", "number"),
        FormField("unit_price", "Unit price", "number"),
        FormField("discount", "Discount", "number"),
        _VAT_RATE,
    ),
    (
        *_TAX_TREATMENT,
        FormField("alternate_name", "Item in a second language", "wide"),
        FormField("sku", "SKU"),
        FormField("unit_code", "Unit code"),
        FormField("charge.amount", "Charge", "number"),
        FormField("charge.reason", "Charge reason"),
        FormField("charge.reason_code", "Charge reason code"),
    ),
    "line_items",
    "Line",
)
_CHARGES = FormSection(
    "Charges",
    (FormField("reason", "Description", "wide"), FormField("amount", "Amount", "number"), _VAT_RATE),
    (*_TAX_TREATMENT, FormField("reason_code", "Reason code")),
    "charges",
    "Charge",
)
_PREPAYMENTS = FormSection(
    "Prepayments",
    (
        FormField("invoice_number", "Prepayment invoice"),
        FormField("invoice_date", "Its date and time", "wide"),
        FormField("taxable_amount", "Amount before VAT", "number"),
        FormField("tax_amount", "VAT", "number"),
        _VAT_RATE,
    ),
    (*_TAX_TREATMENT, FormField("uuid", "UUID", "wide")),
    "prepayments",
    "Prepayment",
)
_TOTALS = FormSection(
    "Discount and stated totals",
    (
        FormField("discount.amount", "Invoice discount", "number"),
        FormField("payable_rounding", "Rounding", "number"),
        FormField("total_tax_exclusive", "Stated total before VAT", "number"),
        FormField("total_tax_amount", "Stated VAT", "number"),
        FormField("total_amount", "Stated total", "number"),
    ),
    tuple(
        field._replace(path=f"discount.{field.path}", label=f"Discount: {field.label}")
        for field in (_VAT_RATE, *_TAX_TREATMENT)
    ),
)

INVOICE_FORM = RequestForm(
    (_INVOICE, _BUYER, _LINES, _CHARGES, _PREPAYMENTS, _TOTALS), {"discount": "amount"}
)
