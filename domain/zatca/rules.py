"""Validates an invoice against ZATCA's rules before it is appended to the chain.

A diagnostic's code is ZATCA's rule ID where one exists. ZATCA's warnings stay warnings, except that those
about wrong or unexplained tax are errors here, because an accepted invoice cannot be withdrawn.

Each error and warning has a `code`, a `message` and a `field`, such as `line_items.0.tax_rate`. An invoice
lists the first 50 of each. An error makes it REJECTED, and a warning does not. ZATCA's own response can add
other codes.

Invoice errors:
- `AMOUNT_TOO_LARGE`: A total reaches 10¹².
- `BR-CO-13`, `BR-CO-14`, `BR-CO-15`: `total_tax_exclusive`, `total_tax_amount` or `total_amount` is not the
  computed amount.
- `BR-DEC-01`, `BR-DEC-05`, `BR-DEC-17`: The document's discount, a document charge or `payable_rounding` has
  more than two decimals.
- `BR-DEC-24`, `BR-DEC-27`, `BR-KSA-DEC-06`: A line's discount, a line's charge or a prepayment has more than
  two decimals.
- `BR-KSA-04`: `invoice_date` is after today in Riyadh.
- `BR-KSA-07`, `BR-KSA-31`: An export or a simplified invoice is `self_billed`.
- `BR-KSA-16`: `payment_means` is unknown.
- `BR-KSA-17`, `BR-KSA-56`: A note lacks `reason` or `original_invoice_number`.
- `BR-KSA-36`: The supply ends before it starts.
- `BR-KSA-69`, `BR-KSA-23`, `BR-KSA-24`: Category `Z`, `E` or `O` has no `exemption_code`.
- `BR-KSA-72`: A simplified summary has no `supply_end_date`.
- `BR-KSA-79`: A prepayment's VAT is more than 0.01 from its rate.
- `BR-KSA-84`: Category `S` has a rate other than 15 or 5.
- `BR-KSA-CL-04`: The exemption code is not of that category.
- `BR-KSA-F-04`: A value is negative, or a discount or prepayment exceeds what it is subtracted from.
- `BR-S-10`: Category `S` has an exemption.
- `BR-Z-05`, `BR-E-05`, `BR-KSA-11`: Category `Z`, `E` or `O` has a rate other than 0.
- `DATE_BEFORE_VAT`: `invoice_date` is before 2018.
- `INVALID_IBAN`: `iban` has the wrong format or check digits.
- `NOTE_WITHOUT_TYPE`: A 388 has `original_invoice_number` and `reason`, so a refund would be booked as a
  sale.
- `PREPAYMENT`: A prepayment is zero, later than the invoice, or on a 386.
- `SIMPLIFIED_EXPORT`: An export has the subtype `simplified`. On a note it is only a warning.

Invoice warnings:
- `BR-KSA-98`: A simplified invoice is over 24 hours old.
- `BR-KSA-CL-06`: A charge's `reason_code` is unknown.
- `BR-KSA-CL-07`: A prepayment has an exemption code that ZATCA lists for invoices only.
- `BR-KSA-F-06-C19`, `BR-KSA-F-C-01`: An item's name has under 3 characters, or only digits.
- `DATE_BEFORE_PHASE_2`: A Phase 2 invoice is dated before 2023.
- `DUE_BEFORE_ISSUE`: `due_date` is before the date of issue.
- `FORMER_RATE`: 5% is used for a supply since July 2020, except on a note.
- `LARGE_ROUNDING`: `payable_rounding` is 1 or more in either direction.
- `LATE_INVOICE`: It is issued after the 15th of the month that follows its supply. It counts in the VAT
  return of the supply.
- `MIXED_EXEMPTIONS`: One category has several exemption codes. Its subtotal shows the first code and every
  reason.
- `SIMPLIFIED_TO_BUSINESS`: A simplified invoice of SAR 1,000 or more before VAT has a Saudi
  `buyer_tax_number`.
"""

import re
from datetime import date, datetime, timedelta
from decimal import Decimal

from domain.money import CENT, EXACT_CONTEXT, ZERO_AMOUNT, round_amount
from domain.zatca.amounts import Totals, calculate_tax, calculate_totals
from domain.zatca.codes import (
    CHARGE_REASONS,
    EXEMPTIONS,
    PAYMENT_MEANS,
    STANDARD_RATES,
    UNLISTED_FOR_PREPAYMENTS,
)
from domain.zatca.currency_rules import validate_currency
from domain.zatca.fields import RIYADH, is_dated_before
from domain.zatca.parties import VAT_NUMBER, Seller
from domain.zatca.party_rules import validate_parties
from domain.zatca.request import Charge, InvoiceRequest, Line, Prepayment, TaxedItem
from domain.zatca.validation_result import ValidationResult

REPORTING_WINDOW = timedelta(hours=24)
MAX_TOTAL = Decimal(10**12)
VAT_START_DATE = date(2018, 1, 1)
PHASE_2_START_DATE = date(2023, 1, 1)
RATE_INCREASE_DATE = date(2020, 7, 1)
MAX_SIMPLIFIED_BUSINESS_TOTAL_SAR = 1000
ISSUE_DEADLINE_DAY = 15

_IBAN = re.compile("SA[0-9]{4}[A-Z0-9]{18}|(?!SA)[A-Z]{2}[0-9]{2}[A-Z0-9]{11,30}")
_ZERO_RATE_RULES = {"Z": "BR-Z-05", "E": "BR-E-05", "O": "BR-KSA-11"}
_EXEMPTION_RULES = {"Z": "BR-KSA-69", "E": "BR-KSA-23", "O": "BR-KSA-24"}


def validate_invoice(request: InvoiceRequest, seller: Seller, now: datetime) -> ValidationResult:
    result = ValidationResult(calculate_totals(request))
    _validate_dates(request, now, result)
    _validate_issue_deadline(request, result)
    _validate_invoice_type(request, result)
    validate_currency(request, result)
    _validate_payment_terms(request, result)
    validate_parties(request, seller, result)

    initial_error_count = len(result.errors)
    for index, line in enumerate(request.line_items):
        _validate_line(line, f"line_items.{index}", result)
    for index, charge in enumerate(request.charges):
        _validate_charge(charge, "BR-DEC-05", f"charges.{index}", result)
        _validate_tax(charge, f"charges.{index}", result)
    for index, prepayment in enumerate(request.prepayments):
        _validate_prepayment(prepayment, request, f"prepayments.{index}", result)
    if taxed_discount := request.taxed_discount:
        _validate_amount(taxed_discount.amount, "BR-DEC-01", "discount.amount", result)
        _validate_tax(taxed_discount, "discount", result)
    else:
        _validate_amount(request.discount_amount, "BR-DEC-01", "discount", result)
    _validate_amount(request.payable_rounding.copy_abs(), "BR-DEC-17", "payable_rounding", result)
    # Totals of invalid amounts would only report the same errors under other codes.
    if len(result.errors) == initial_error_count:
        _validate_totals(request, result)
        _validate_exemptions(request, result)
        _validate_rates(request, result)
    _validate_subtype(request, result)
    return result


def _validate_dates(request: InvoiceRequest, now: datetime, result: ValidationResult) -> None:
    today = now.astimezone(RIYADH).date()
    if request.invoice_date.date() > today:
        result.add_error("BR-KSA-04", f"The date is in the future: in Riyadh it is {today}.", "invoice_date")
    elif request.invoice_date.date() < VAT_START_DATE:
        message = f"Saudi VAT began on {VAT_START_DATE}. Check the year."
        result.add_error("DATE_BEFORE_VAT", message, "invoice_date")
    elif request.mode == "PHASE_2" and request.invoice_date.date() < PHASE_2_START_DATE:
        message = f"Phase 2 began on {PHASE_2_START_DATE}. Check the year."
        result.add_warning("DATE_BEFORE_PHASE_2", message, "invoice_date")
    if request.is_simplified and request.mode == "PHASE_2" and now - request.invoice_date > REPORTING_WINDOW:
        result.add_warning(
            "BR-KSA-98", "A simplified invoice is due at ZATCA within 24 hours.", "invoice_date"
        )
    if request.supply_end_date and request.supply_end_date < request.effective_supply_date:
        message = f"The supply ends before its start, {request.effective_supply_date}. Give supply_date."
        result.add_error("BR-KSA-36", message, "supply_end_date")
    if request.summary and request.is_simplified and not request.supply_end_date:
        result.add_error(
            "BR-KSA-72", "A simplified summary invoice needs the period's end.", "supply_end_date"
        )


def _validate_issue_deadline(request: InvoiceRequest, result: ValidationResult) -> None:
    """Warn of a late invoice. A mistyped supply year would otherwise move its VAT to another return."""
    if request.is_note or not request.supply_date:
        return
    supplied_on = max(request.supply_date, request.supply_end_date or date.min)
    deadline = (supplied_on.replace(day=1) + timedelta(days=31)).replace(day=ISSUE_DEADLINE_DAY)
    if request.invoice_date.date() > deadline:
        message = (
            f"The invoice for this supply was due by {deadline}, and its VAT counts in the return for "
            f"{request.supply_date:%Y-%m}. Check the date."
        )
        result.add_warning("LATE_INVOICE", message, "supply_date")


def _validate_invoice_type(request: InvoiceRequest, result: ValidationResult) -> None:
    if request.is_note and not request.original_invoice_number:
        message = "A credit or debit note needs the number of the invoice that it corrects."
        result.add_error("BR-KSA-56", message, "original_invoice_number")
    if request.is_note and not request.reason:
        result.add_error("BR-KSA-17", "A credit or debit note needs a reason.", "reason")
    if request.invoice_type == "388" and request.original_invoice_number and request.reason:
        # A refund without an invoice_type would otherwise be booked as a second sale.
        message = "This corrects another invoice, so its type is 381 (credit note) or 383 (debit note)."
        result.add_error("NOTE_WITHOUT_TYPE", message, "invoice_type")
    if request.self_billed and request.is_simplified:
        result.add_error("BR-KSA-31", "A simplified invoice cannot be self-billed.", "self_billed")
    if request.self_billed and request.is_export:
        result.add_error("BR-KSA-07", "An export invoice cannot be self-billed.", "self_billed")


def _validate_subtype(request: InvoiceRequest, result: ValidationResult) -> None:
    if not request.is_simplified:
        return
    if request.has_export_supply:
        # A note has the subtype of its original, which may be a simplified export that it reverses.
        add_diagnostic = result.add_warning if request.is_note else result.add_error
        add_diagnostic("SIMPLIFIED_EXPORT", "An export needs the subtype 'standard'.", "subtype")
    if not request.is_note and VAT_NUMBER.fullmatch(request.buyer_tax_number or ""):
        total_in_sar = EXACT_CONTEXT.multiply(result.totals.tax_exclusive, request.exchange_rate or 1)
        if total_in_sar >= MAX_SIMPLIFIED_BUSINESS_TOTAL_SAR:
            message = (
                f"From SAR {MAX_SIMPLIFIED_BUSINESS_TOTAL_SAR:,}, a supply to a VAT-registered buyer "
                "needs the subtype 'standard'."
            )
            result.add_warning("SIMPLIFIED_TO_BUSINESS", message, "subtype")


def _validate_rates(request: InvoiceRequest, result: ValidationResult) -> None:
    if request.is_note or request.effective_supply_date < RATE_INCREASE_DATE:
        return
    for field, items in (("line_items", request.line_items), ("charges", request.charges)):
        for index, item in enumerate(items):
            if item.tax_rate == 5:
                message = (
                    f"The standard rate has been 15% since {RATE_INCREASE_DATE}. 5% is for earlier supplies."
                )
                result.add_warning("FORMER_RATE", message, f"{field}.{index}.tax_rate")
                return


def _validate_payment_terms(request: InvoiceRequest, result: ValidationResult) -> None:
    if request.due_date and request.due_date < request.invoice_date.date():
        result.add_warning("DUE_BEFORE_ISSUE", "The due date is before invoice_date.", "due_date")
    if request.iban and not _is_valid_iban(request.iban):
        message = "The IBAN has the wrong format or check digits. A Saudi IBAN is SA and 22 characters."
        result.add_error("INVALID_IBAN", message, "iban")
    if request.payment_means and request.payment_means not in PAYMENT_MEANS:
        message = "Use a UNTDID 4461 code, such as 10 (cash), 30 (transfer) or 48 (card)."
        result.add_error("BR-KSA-16", message, "payment_means")


def _is_valid_iban(iban: str) -> bool:
    """Check the format and the ISO 13616 mod-97 checksum."""
    if not _IBAN.fullmatch(iban):
        return False
    return int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1


def _validate_line(line: Line, path: str, result: ValidationResult) -> None:
    _validate_tax(line, path, result)
    if line.quantity < 0:
        _add_negative_value_error(f"{path}.quantity", result)
    if line.unit_price < 0:
        _add_negative_value_error(f"{path}.unit_price", result)
    if line.charge:
        _validate_charge(line.charge, "BR-DEC-27", f"{path}.charge", result)
    if line.discount:
        _validate_amount(line.discount, "BR-DEC-24", f"{path}.discount", result)
        goods_amount = round_amount(EXACT_CONTEXT.multiply(line.quantity, line.unit_price))
        if line.discount > goods_amount >= 0:
            result.add_error(
                "BR-KSA-F-04", f"The discount is more than the line's {goods_amount}.", f"{path}.discount"
            )
    if len(line.name) < 3:
        result.add_warning(
            "BR-KSA-F-06-C19", "An item's name should have 3 characters or more.", f"{path}.name"
        )
    if line.name.isdigit():
        result.add_warning("BR-KSA-F-C-01", "An item's name should say what was sold.", f"{path}.name")


def _validate_tax(item: TaxedItem, path: str, result: ValidationResult) -> None:
    category, code = item.tax_category, item.exemption_code
    if category == "S":
        if item.tax_rate not in STANDARD_RATES:
            message = (
                "The standard rate is 15 or 5, in percent. For 0, give a tax_category and exemption_code."
            )
            result.add_error("BR-KSA-84", message, f"{path}.tax_rate")
        if code or item.exemption_reason:
            message = "A standard-rated item has no exemption. Give its tax_category: Z, E or O."
            result.add_error("BR-S-10", message, f"{path}.tax_category")
        return
    if item.tax_rate:
        result.add_error(
            _ZERO_RATE_RULES[category], f"The rate of category {category} is 0.", f"{path}.tax_rate"
        )
    if code not in EXEMPTIONS or EXEMPTIONS[code].category != category:
        valid_codes = ", ".join(
            name for name, exemption in EXEMPTIONS.items() if exemption.category == category
        )
        rule = "BR-KSA-CL-04" if code else _EXEMPTION_RULES[category]
        result.add_error(
            rule, f"Category {category} needs one of these codes: {valid_codes}.", f"{path}.exemption_code"
        )


def _validate_exemptions(request: InvoiceRequest, result: ValidationResult) -> None:
    for subtotal in result.totals.breakdown:
        if subtotal.category == "S":
            continue
        codes = [item.exemption_code for item in request.list_category_items(subtotal.category)]
        if len(set(codes)) > 1:
            message = (
                f"ZATCA accepts one exemption code for category {subtotal.category}. "
                f"The invoice shows {codes[0]}, and the others' reasons as text."
            )
            result.add_warning("MIXED_EXEMPTIONS", message, "line_items")


def _validate_charge(charge: Charge, decimals_rule: str, path: str, result: ValidationResult) -> None:
    _validate_amount(charge.amount, decimals_rule, f"{path}.amount", result)
    if charge.reason_code not in CHARGE_REASONS:
        message = "The reason should be a UNTDID 7161 code, such as DL (delivery) or ZZZ (other)."
        result.add_warning("BR-KSA-CL-06", message, f"{path}.reason_code")


def _validate_prepayment(
    prepayment: Prepayment, request: InvoiceRequest, path: str, result: ValidationResult
) -> None:
    _validate_tax(prepayment, path, result)
    _validate_amount(prepayment.taxable_amount, "BR-KSA-DEC-06", f"{path}.taxable_amount", result)
    if request.invoice_type == "386":
        result.add_error("PREPAYMENT", "A prepayment invoice cannot settle another.", path)
    if not prepayment.taxable_amount:
        result.add_error("PREPAYMENT", "Omit a prepayment of 0.", f"{path}.taxable_amount")
    if is_dated_before(request.invoice_date, prepayment.invoice_date):
        result.add_error("PREPAYMENT", "The prepayment is dated after this invoice.", f"{path}.invoice_date")
    if prepayment.exemption_code in UNLISTED_FOR_PREPAYMENTS:
        result.add_warning(
            "BR-KSA-CL-07", "ZATCA does not list this code for prepayments.", f"{path}.exemption_code"
        )
    _validate_amount(prepayment.tax_amount, "BR-KSA-DEC-06", f"{path}.tax_amount", result)
    expected_tax = calculate_tax(prepayment.taxable_amount, prepayment.tax_rate)
    if abs(prepayment.tax_amount - expected_tax) > (CENT if prepayment.tax_rate else 0):
        result.add_error("BR-KSA-79", f"The VAT on this prepayment is {expected_tax}.", f"{path}.tax_amount")


def _validate_amount(amount: Decimal, decimals_rule: str, field: str, result: ValidationResult) -> None:
    if amount < 0:
        _add_negative_value_error(field, result)
    elif amount != round_amount(amount):
        result.add_error(decimals_rule, "An amount of money has at most two decimals. Round it.", field)


def _add_negative_value_error(field: str, result: ValidationResult) -> None:
    message = "No value may be negative, even on a credit note. Use a discount, or a credit note for returns."
    result.add_error("BR-KSA-F-04", message, field)


def _sum_discounted_lines(request: InvoiceRequest, totals: Totals) -> Decimal:
    """Return the sum of the lines that the document-level discount can reduce."""
    discount = request.taxed_discount
    # An out-of-scope discount reduces the total but no VAT base, so it needs no line of its category.
    return sum(
        (
            amounts.gross if request.prices_include_tax else amounts.net
            for line, amounts in zip(request.line_items, totals.lines, strict=True)
            if not discount
            or discount.tax_category == "O"
            or (line.tax_category, line.tax_rate) == (discount.tax_category, discount.tax_rate)
        ),
        ZERO_AMOUNT,
    )


def _validate_totals(request: InvoiceRequest, result: ValidationResult) -> None:
    totals = result.totals
    if max(totals.line_total, totals.tax_inclusive, totals.tax_in_sar) >= MAX_TOTAL:
        result.add_error("AMOUNT_TOO_LARGE", "An invoice's totals must be below a trillion.", "line_items")
        return
    if request.discount_amount and request.discount_amount > (
        line_sum := _sum_discounted_lines(request, totals)
    ):
        scope = " that it applies to" if request.taxed_discount else ""
        result.add_error(
            "BR-KSA-F-04", f"The discount is more than the lines' {line_sum}{scope}.", "discount"
        )
        return
    # Each prepayment's VAT was rounded separately, so together they can exceed the total by 0.01 each.
    excess = totals.prepaid - totals.tax_inclusive
    if excess > CENT * len(totals.prepayments):
        message = f"Prepayments of {totals.prepaid} exceed the total of {totals.tax_inclusive}."
        result.add_error("BR-KSA-F-04", message, "prepayments")
    elif excess > 0 > totals.payable:
        message = f"Prepayments exceed the total by {excess} of rounding. Set payable_rounding to {excess}."
        result.add_error("BR-KSA-F-04", message, "payable_rounding")
    elif totals.payable < 0:
        result.add_error("BR-KSA-F-04", "The rounding makes the amount due negative.", "payable_rounding")
    elif abs(totals.rounding) >= 1:
        message = "Rounding does not change the VAT. An amount this large is a discount or a charge."
        result.add_warning("LARGE_ROUNDING", message, "payable_rounding")

    for rule, field, declared, computed in (
        ("BR-CO-13", "total_tax_exclusive", request.total_tax_exclusive, totals.tax_exclusive),
        ("BR-CO-14", "total_tax_amount", request.total_tax_amount, totals.tax),
        ("BR-CO-15", "total_amount", request.total_amount, totals.tax_inclusive),
    ):
        if declared is not None and round_amount(declared) != computed:
            message = f"The lines give {computed}, not {declared:f}. VAT is rounded once for each rate."
            result.add_error(rule, message, field)
