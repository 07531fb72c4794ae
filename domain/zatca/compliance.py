"""Builds the sample documents that a new unit signs for ZATCA's compliance checks. None is booked."""

from datetime import datetime

from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest

_BUYER_VAT_NUMBERS = ("399999999800003", "399999999700003")
_KINDS = {"388": "invoice", "381": "credit", "383": "debit"}


def build_compliance_samples(seller: Seller, now: datetime) -> list[InvoiceRequest]:
    """Return an invoice, a credit note and a debit note, first standard and then simplified."""
    buyer = {
        "buyer_name": "Compliance check buyer",
        # ZATCA rejects a buyer VAT number that equals the seller's.
        "buyer_tax_number": next(number for number in _BUYER_VAT_NUMBERS if number != seller.vat_number),
        "buyer_address": seller.address.model_dump(),
    }
    samples = []
    for subtype in ("standard", "simplified"):
        note = {"original_invoice_number": f"compliance-{subtype}-invoice", "reason": "Compliance check"}
        for invoice_type, kind in _KINDS.items():
            fields = {
                "invoice_number": f"compliance-{subtype}-{kind}",
                "invoice_date": now,
                "invoice_type": invoice_type,
                "line_items": [{"name": "Office chair", "quantity": 1, "unit_price": 100, "tax_rate": 15}],
                **(buyer if subtype == "standard" else {}),
                **(note if kind != "invoice" else {}),
            }
            samples.append(InvoiceRequest.model_validate(fields))
    return samples
