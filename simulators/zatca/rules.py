"""Checks ZATCA's main rules for codes, dates and parties, with the severities that ZATCA assigns."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone

from simulators.zatca.invoice import BUYER_PATH, NAME_PATH, SELLER_PATH, VAT_NUMBER_PATH, ParsedInvoice
from simulators.zatca.responses import ValidationMessage, build_error, build_warning

RIYADH = timezone(timedelta(hours=3))
VAT_NUMBER_PATTERN = re.compile(r"3[0-9]{13}3")
ICV_PATTERN = re.compile(r"[0-9]{1,100}")
_REPORTING_PERIOD = timedelta(hours=24)
_ADDRESS_ELEMENTS = ("StreetName", "BuildingNumber", "CitySubdivisionName", "CityName", "PostalZone")


def check_rules(invoice: ParsedInvoice, now: datetime) -> Iterator[ValidationMessage]:
    yield from _check_codes(invoice)
    yield from _check_chain(invoice)
    yield from _check_dates(invoice, now)
    yield from _check_seller(invoice)
    yield from _check_buyer(invoice)


def _check_codes(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    type_code, flags = invoice.get_text("InvoiceTypeCode"), invoice.get_text("InvoiceTypeCode@name")
    if not invoice.get_text("ID").strip():
        yield build_warning("BR-02", "The invoice has no number")
    if invoice.get_text("ProfileID") != "reporting:1.0":
        yield build_error("BR-KSA-EN16931-01", "ProfileID must be reporting:1.0")
    if not invoice.get_text("DocumentCurrencyCode"):
        yield build_error("BR-05", "The invoice has no currency")
    if invoice.get_text("TaxCurrencyCode") != "SAR":
        yield build_error("BR-KSA-EN16931-02", "TaxCurrencyCode must be SAR")
    if type_code not in ("388", "381", "383", "386"):
        yield build_error("BR-KSA-05", "The type code must be 388, 381, 383 or 386")
    if not re.fullmatch(r"0[12][01]{5}([01]{2})?", flags):
        yield build_error("BR-KSA-06", "The transaction code must be 01 or 02, then five or seven flags")
    if type_code in ("381", "383"):
        if not invoice.get_text("PaymentMeans/InstructionNote").strip():
            yield build_error("BR-KSA-17", "A credit or debit note must give its reason")
        if not invoice.get_text("BillingReference/InvoiceDocumentReference/ID").strip():
            yield build_warning("BR-KSA-56", "A credit or debit note must name the invoice that it changes")


def _check_chain(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    if not re.fullmatch(r"[A-Za-z0-9-]+", invoice.get_text("UUID")):
        yield build_error("BR-KSA-03", "The invoice needs a UUID of letters, digits and dashes")
    if not invoice.icv:
        yield build_error("BR-KSA-33", "The invoice has no counter value")
    elif not ICV_PATTERN.fullmatch(invoice.icv):
        yield build_error("BR-KSA-34", "The counter value may hold digits only")
    if not invoice.pih:
        yield build_warning("BR-KSA-61", "The previous invoice's hash is missing")
    elif not re.fullmatch(r"[A-Za-z0-9+/]{43}=|[A-Za-z0-9+/]{86}==", invoice.pih):
        yield build_warning("BR-KSA-26", "The previous invoice's hash is not a SHA-256 in base64")


def _check_dates(invoice: ParsedInvoice, now: datetime) -> Iterator[ValidationMessage]:
    if not re.fullmatch(r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]Z?", invoice.get_text("IssueTime")):
        yield build_error("BR-KSA-70", "IssueTime must be hh:mm:ss or hh:mm:ssZ")
        return
    issued_at = _parse_timestamp(invoice.issued_at)
    if issued_at is None:
        yield build_error("BR-03", "IssueDate must be a date, as YYYY-MM-DD")
    elif issued_at.date() > now.astimezone(RIYADH).date():
        yield build_error("BR-KSA-04", "The issue date is in the future")
    elif invoice.is_simplified and now - issued_at > _REPORTING_PERIOD:
        yield build_warning(
            "BR-KSA-98", "A simplified invoice should be reported within 24 hours of its issue"
        )
    is_tax_invoice = invoice.get_text("InvoiceTypeCode") == "388" and not invoice.is_simplified
    if is_tax_invoice and not invoice.get_text("Delivery/ActualDeliveryDate"):
        yield build_warning("BR-KSA-15", "A standard invoice must give its supply date")


def _parse_timestamp(text: str) -> datetime | None:
    if not re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T", text):
        return None
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=RIYADH)


def _check_seller(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    if not invoice.vat_number:
        yield build_error("BR-KSA-39", "The seller's VAT number is missing")
    elif not VAT_NUMBER_PATTERN.fullmatch(invoice.vat_number):
        yield build_error(
            "BR-KSA-40", "The seller's VAT number must have 15 digits, the first and last being 3"
        )
    if not invoice.get_text(SELLER_PATH + NAME_PATH).strip():
        yield build_warning("BR-06", "The seller's name is missing")
    if not _has_full_address(invoice, SELLER_PATH):
        yield build_warning(
            "BR-KSA-09", "The seller's address needs street, building, district, city and postcode"
        )


def _check_buyer(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    vat_number = invoice.get_text(BUYER_PATH + VAT_NUMBER_PATH)
    if vat_number and not VAT_NUMBER_PATTERN.fullmatch(vat_number):
        yield build_error(
            "BR-KSA-44", "The buyer's VAT number must have 15 digits, the first and last being 3"
        )
    if invoice.is_simplified:
        return
    if vat_number and vat_number == invoice.vat_number:
        yield build_error("BR-CUSTOM-VALIDATION-01", "Seller and buyer have the same VAT number", "KSA")
    if not invoice.get_text(BUYER_PATH + NAME_PATH).strip():
        yield build_warning("BR-KSA-42", "A standard invoice must name its buyer")
    if not vat_number and not invoice.get_text(BUYER_PATH + "PartyIdentification/ID"):
        yield build_warning("BR-KSA-81", "A buyer without a VAT number needs another identifier")
    is_saudi = invoice.get_text(BUYER_PATH + "PostalAddress/Country/IdentificationCode") == "SA"
    if is_saudi and not _has_full_address(invoice, BUYER_PATH):
        yield build_warning(
            "BR-KSA-63", "A Saudi buyer's address needs street, building, district, city and postcode"
        )


def _has_full_address(invoice: ParsedInvoice, party_path: str) -> bool:
    return all(
        invoice.get_text(f"{party_path}PostalAddress/{element_name}").strip()
        for element_name in _ADDRESS_ELEMENTS
    )
