"""Validates an invoice's buyer and seller.

Invoice errors:
- `BR-CL-14`: The buyer's country is unknown.
- `BR-CUSTOM-VALIDATION-01`: The buyer's VAT number is the seller's.
- `BR-KSA-14`: A buyer's identifier has characters other than Latin letters and digits.
- `BR-KSA-44`: The buyer's VAT number is malformed.
- `BR-KSA-49`: `VATEX-SA-EDU` or `VATEX-SA-HEA` is used without a `buyer_id` of the scheme `NAT`.
- `SELLER_MISMATCH`: `seller_tax_number` is not the signing unit's.

Invoice warnings:
- `ADDITIONAL_NUMBER`: A Saudi buyer's additional number is not 4 digits.
- `BR-KSA-10`: A standard invoice has no buyer's address, or an incomplete foreign one.
- `BR-KSA-42`, `BR-KSA-71`, `BR-KSA-25`: A standard invoice, a summary, or zero-rated education or healthcare
  has no `buyer_name`.
- `BR-KSA-63`, `BR-KSA-67`: A Saudi buyer's address is incomplete, or its postal code is not 5 digits.
- `BR-KSA-81`: A standard invoice has no identifier of the buyer.
- `BR-KSA-F-07`, `BR-KSA-F-08`, `BR-KSA-F-09`, `BR-KSA-F-10`, `BR-KSA-F-11`: A `TIN`, `CRN`, `700`, `NAT` or
  `IQA` number has the wrong format.
- `BR-KSA-F-13`: An identifier has eight equal or consecutive digits.
- `EXPORT_TO_SAUDI_BUYER`: An export's buyer has a Saudi address, or a Saudi VAT number and no address.
- `FOREIGN_TAX_NUMBER_OMITTED`: The XML has room for a foreign tax number or a `buyer_id`, and shows the
  `buyer_id`.
"""

import re

from domain.zatca.codes import CITIZEN_EXEMPTIONS, COUNTRIES
from domain.zatca.parties import (
    FOUR_DIGITS,
    IDENTIFIER,
    POSTAL_CODE,
    VAT_NUMBER,
    BuyerAddress,
    BuyerId,
    Seller,
    check_identifier_format,
)
from domain.zatca.request import InvoiceRequest
from domain.zatca.validation_result import ValidationResult

_FORMAT_RULES = {
    "TIN": "BR-KSA-F-07",
    "CRN": "BR-KSA-F-08",
    "700": "BR-KSA-F-09",
    "NAT": "BR-KSA-F-10",
    "IQA": "BR-KSA-F-11",
}
_PLACEHOLDER = re.compile(r"01234567|12345678|23456789|98765432|87654321|76543210|([0-9])\1{7}")


def validate_parties(request: InvoiceRequest, seller: Seller, result: ValidationResult) -> None:
    if request.seller_tax_number not in (None, seller.vat_number):
        message = f"This account sells under VAT number {seller.vat_number}."
        result.add_error("SELLER_MISMATCH", message, "seller_tax_number")
    if _is_placeholder(seller.identifier.value):
        result.add_warning(
            "BR-KSA-F-13", "The seller's registered identifier looks like a placeholder.", None
        )

    _validate_tax_number(request, seller, result)
    if request.buyer_id:
        _validate_buyer_id(request.buyer_id, result)
    if request.buyer_address and request.buyer_address.country not in COUNTRIES:
        message = "The country is a two-letter ISO 3166 code, such as SA."
        result.add_error("BR-CL-14", message, "buyer_address.country")
    if not request.is_simplified:
        _validate_standard_buyer(request, result)
    elif request.summary and not request.buyer_name:
        result.add_warning("BR-KSA-71", "A summary invoice should name its buyer.", "buyer_name")
    _validate_citizen_exemption(request, result)
    if request.has_export_supply and not request.is_note and _is_saudi_buyer(request):
        message = (
            "This is an export, but the buyer is in Saudi Arabia. Check the exemption code and the country."
        )
        result.add_warning("EXPORT_TO_SAUDI_BUYER", message, "buyer_address.country")


def _is_saudi_buyer(request: InvoiceRequest) -> bool:
    if request.buyer_address:
        return request.buyer_address.country == "SA"
    return bool(VAT_NUMBER.fullmatch(request.buyer_tax_number or ""))


def _validate_tax_number(request: InvoiceRequest, seller: Seller, result: ValidationResult) -> None:
    number, field = request.buyer_tax_number, "buyer_tax_number"
    if number is None:
        return
    if number == seller.vat_number:
        result.add_error("BR-CUSTOM-VALIDATION-01", "The buyer's VAT number is the seller's own.", field)
    elif not request.foreign_tax_number:
        if not VAT_NUMBER.fullmatch(number):
            message = (
                "A Saudi VAT number has 15 digits, and starts and ends with 3. "
                "For a foreign buyer, give buyer_address.country."
            )
            result.add_error("BR-KSA-44", message, field)
    elif request.buyer_id:
        message = "An invoice has one other buyer identifier: buyer_id is used, and this number omitted."
        result.add_warning("FOREIGN_TAX_NUMBER_OMITTED", message, field)
    elif not IDENTIFIER.fullmatch(request.foreign_tax_number):
        result.add_error("BR-KSA-14", "A foreign tax number has only Latin letters and digits.", field)
    elif _is_placeholder(request.foreign_tax_number):
        result.add_warning("BR-KSA-F-13", "The number looks like a placeholder.", field)


def _validate_buyer_id(buyer_id: BuyerId, result: ValidationResult) -> None:
    field = "buyer_id.value"
    if not IDENTIFIER.fullmatch(buyer_id.value):
        result.add_error("BR-KSA-14", "An identifier has only Latin letters and digits.", field)
    elif format_error := check_identifier_format(buyer_id.scheme, buyer_id.value):
        result.add_warning(_FORMAT_RULES[buyer_id.scheme], f"{format_error}.", field)
    if _is_placeholder(buyer_id.value):
        result.add_warning("BR-KSA-F-13", "The identifier looks like a placeholder.", field)


def _is_placeholder(value: str) -> bool:
    return value.isdigit() and bool(_PLACEHOLDER.search(value))


def _validate_standard_buyer(request: InvoiceRequest, result: ValidationResult) -> None:
    if not request.buyer_name:
        result.add_warning("BR-KSA-42", "A standard invoice should name its buyer.", "buyer_name")
    if not (request.buyer_tax_number or request.buyer_id):
        message = "A standard invoice should have the buyer's VAT number or another identifier."
        result.add_warning("BR-KSA-81", message, "buyer_id")
    if request.buyer_address:
        _validate_address(request.buyer_address, result)
    else:
        result.add_warning(
            "BR-KSA-10", "A standard invoice should have the buyer's address.", "buyer_address"
        )


def _validate_address(address: BuyerAddress, result: ValidationResult) -> None:
    is_saudi = address.country == "SA"
    required = (
        ("street", "building_number", "district", "city", "postal_code") if is_saudi else ("street", "city")
    )
    for name in required:
        if getattr(address, name) is None:
            message = f"The buyer's address should have a {name.replace('_', ' ')}."
            result.add_warning("BR-KSA-63" if is_saudi else "BR-KSA-10", message, f"buyer_address.{name}")
    if is_saudi and address.postal_code and not POSTAL_CODE.fullmatch(address.postal_code):
        result.add_warning("BR-KSA-67", "A Saudi postal code has 5 digits.", "buyer_address.postal_code")
    if is_saudi and address.additional_number and not FOUR_DIGITS.fullmatch(address.additional_number):
        message = "A Saudi additional number has 4 digits."
        result.add_warning("ADDITIONAL_NUMBER", message, "buyer_address.additional_number")


def _validate_citizen_exemption(request: InvoiceRequest, result: ValidationResult) -> None:
    if CITIZEN_EXEMPTIONS.isdisjoint(
        [item.exemption_code for item in request.supplies + request.prepayments]
    ):
        return
    if not request.buyer_id or request.buyer_id.scheme != "NAT":
        message = "Education and healthcare are zero-rated for citizens only: give a buyer_id of scheme NAT."
        result.add_error("BR-KSA-49", message, "buyer_id")
    if request.is_simplified and not request.buyer_name:
        result.add_warning(
            "BR-KSA-25", "Zero-rated education or healthcare should name its buyer.", "buyer_name"
        )
