"""Checks ZATCA's rules for amounts, with the severities that ZATCA assigns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext

from simulators.zatca.invoice import ElementGroup, ParsedInvoice
from simulators.zatca.responses import ValidationMessage, build_error, build_warning

_HALALA = Decimal("0.01")
_TOTALS_PATH = "LegalMonetaryTotal/"
_ITEM_CATEGORY_PATH = "Item/ClassifiedTaxCategory"
_MISSING_REASON_CODES = {"Z": "BR-KSA-69", "E": "BR-KSA-23", "O": "BR-KSA-24"}


def check_arithmetic(invoice: ParsedInvoice) -> list[ValidationMessage]:
    """Return one diagnostic per violated rule, regardless of how many lines violate it."""
    with localcontext(prec=160):  # exceeds the digits of any sum or product of parsed numbers
        diagnostics = [
            *_check_signs(invoice),
            *_check_lines(invoice),
            *_check_totals(invoice),
            *_check_tax(invoice),
        ]
    first_by_code: dict[str | None, ValidationMessage] = {}
    for diagnostic in diagnostics:
        first_by_code.setdefault(diagnostic.code, diagnostic)
    return list(first_by_code.values())


def _round_amount(amount: Decimal) -> Decimal:
    return amount.quantize(_HALALA, ROUND_HALF_UP)


def _sum_amounts(groups: Iterable[ElementGroup], path: str) -> Decimal:
    return _round_amount(sum((group.get_number(path) for group in groups), Decimal(0)))


def _is_charge(adjustment: ElementGroup) -> bool:
    return adjustment.get_text("ChargeIndicator").strip() in ("true", "1")


def _get_signed_amount(adjustment: ElementGroup) -> Decimal:
    return adjustment.get_number("Amount") * (1 if _is_charge(adjustment) else -1)


def _get_category(group: ElementGroup, path: str) -> tuple[str, Decimal]:
    return group.get_text(f"{path}/ID"), group.get_number(f"{path}/Percent")


def _check_signs(group: ElementGroup) -> Iterator[ValidationMessage]:
    is_out_of_scope = group.get_text("TaxCategory/ID") == "O"
    for path, number in group.numbers.items():
        may_be_negative = path.endswith("PayableRoundingAmount") or (
            is_out_of_scope and path == "TaxableAmount"
        )
        if number < 0 and not may_be_negative:
            yield build_error("BR-KSA-F-04", f"{path} is negative")
    for members in group.groups.values():
        for member in members:
            yield from _check_signs(member)


def _check_lines(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    if not invoice.get_groups("InvoiceLine"):
        yield build_error("BR-16", "The invoice has no line")
    for line_number, line in enumerate(invoice.get_groups("InvoiceLine"), 1):
        net = line.get_number("LineExtensionAmount")
        if not line.get_text(f"{_ITEM_CATEGORY_PATH}/ID"):
            yield build_error("BR-CO-04", f"Line {line_number} has no VAT category")
        base_quantity = line.numbers.get("Price/BaseQuantity", Decimal(1))
        if base_quantity <= 0:
            yield build_error(
                "BR-KSA-EN16931-12", f"Line {line_number}: the base quantity must be above zero"
            )
            continue
        base_amount = _round_amount(
            line.get_number("InvoicedQuantity") * line.get_number("Price/PriceAmount") / base_quantity
        )
        if (
            abs(base_amount + sum(map(_get_signed_amount, line.get_groups("AllowanceCharge"))) - net)
            > _HALALA
        ):
            message = f"Line {line_number}: the net amount is not quantity times price, less allowances"
            yield build_warning("BR-KSA-EN16931-11", message)
        if not line.get_groups("TaxTotal") and not invoice.is_simplified:
            yield build_error("BR-KSA-52", f"Line {line_number} has no VAT amount")
        for tax in line.get_groups("TaxTotal"):
            if "RoundingAmount" not in tax.numbers:
                if not invoice.is_simplified:
                    yield build_error("BR-KSA-53", f"Line {line_number} has no amount with VAT")
            elif tax.get_number("RoundingAmount") != _round_amount(net + tax.get_number("TaxAmount")):
                yield build_warning(
                    "BR-KSA-51", f"Line {line_number}: the amount with VAT is not net plus VAT"
                )


def _check_totals(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    def get_total(name: str) -> Decimal:
        return invoice.get_number(f"{_TOTALS_PATH}{name}Amount")

    for code, name in (("BR-14", "TaxInclusiveAmount"), ("BR-15", "PayableAmount")):
        if _TOTALS_PATH + name not in invoice.numbers:
            yield build_error(code, f"{name} is missing")
    line_sum = _sum_amounts(invoice.get_groups("InvoiceLine"), "LineExtensionAmount")
    adjustments = invoice.get_groups("AllowanceCharge")
    if get_total("LineExtension") != line_sum:
        yield build_warning("BR-CO-10", "LineExtensionAmount is not the sum of the lines")
    if get_total("AllowanceTotal") != _sum_amounts(
        (adjustment for adjustment in adjustments if not _is_charge(adjustment)), "Amount"
    ):
        yield build_error("BR-CO-11", "AllowanceTotalAmount is not the sum of the document's allowances")
    if get_total("ChargeTotal") != _sum_amounts(filter(_is_charge, adjustments), "Amount"):
        yield build_error("BR-CO-12", "ChargeTotalAmount is not the sum of the document's charges")
    if get_total("TaxExclusive") != line_sum - get_total("AllowanceTotal") + get_total("ChargeTotal"):
        yield build_warning("BR-CO-13", "TaxExclusiveAmount is not the lines, less allowances, plus charges")
    for tax in invoice.get_groups("TaxTotal"):
        is_document_currency = tax.get_text("TaxAmount@currencyID") == invoice.get_text(
            "DocumentCurrencyCode"
        )
        if is_document_currency and get_total("TaxInclusive") != get_total("TaxExclusive") + tax.get_number(
            "TaxAmount"
        ):
            yield build_error("BR-CO-15", "TaxInclusiveAmount is not TaxExclusiveAmount plus VAT")
    if get_total("Payable") != get_total("TaxInclusive") - get_total("Prepaid") + get_total(
        "PayableRounding"
    ):
        yield build_warning("BR-CO-16", "PayableAmount is not the total, less prepayment, plus rounding")


def _check_tax(invoice: ParsedInvoice) -> Iterator[ValidationMessage]:
    totals = invoice.get_groups("TaxTotal")
    itemised = [tax_total for tax_total in totals if tax_total.get_groups("TaxSubtotal")]
    if not itemised:
        yield build_error("BR-CO-18", "The invoice has no VAT breakdown")
        return
    if len(totals) - len(itemised) != 1:
        yield build_warning("BR-KSA-EN16931-09", "Exactly one TaxTotal must have no subtotals")
    subtotals = itemised[0].get_groups("TaxSubtotal")
    if itemised[0].get_number("TaxAmount") != _sum_amounts(subtotals, "TaxAmount"):
        yield build_error("BR-CO-14", "The VAT total is not the sum of the categories' VAT")

    bases: defaultdict[tuple[str, Decimal], Decimal] = defaultdict(Decimal)
    for line in invoice.get_groups("InvoiceLine"):
        bases[_get_category(line, _ITEM_CATEGORY_PATH)] += line.get_number("LineExtensionAmount")
    for adjustment in invoice.get_groups("AllowanceCharge"):
        bases[_get_category(adjustment, "TaxCategory")] += _get_signed_amount(adjustment)
    breakdown_codes = {subtotal.get_text("TaxCategory/ID") for subtotal in subtotals}
    for code, rate in [*bases, *(_get_category(subtotal, "TaxCategory") for subtotal in subtotals)]:
        if code not in ("S", "Z", "E", "O"):
            yield build_error("BR-CL-18", "A VAT category must be S, Z, E or O")
        elif code == "S" and rate not in (5, 15):
            yield build_error("BR-KSA-84", "The standard rate must be 5 or 15")
        elif code not in breakdown_codes:
            yield build_warning(f"BR-{code}-01", f"Category {code} is missing from the VAT breakdown")
    tolerance = _HALALA * len(invoice.get_groups("InvoiceLine"))
    for subtotal in subtotals:
        yield from _check_subtotal(subtotal, bases[_get_category(subtotal, "TaxCategory")], tolerance)


def _check_subtotal(subtotal: ElementGroup, base: Decimal, tolerance: Decimal) -> Iterator[ValidationMessage]:
    code, rate = _get_category(subtotal, "TaxCategory")
    taxable, tax = subtotal.get_number("TaxableAmount"), subtotal.get_number("TaxAmount")
    if taxable != _round_amount(base):
        yield build_warning(
            f"BR-{code}-08", f"The taxable amount of category {code} is not the sum of its lines"
        )
    if abs(tax - _round_amount(taxable * rate / 100)) > tolerance:
        yield build_warning(
            "BR-CO-17", f"The VAT of category {code} is not its taxable amount times its rate"
        )
    if code in _MISSING_REASON_CODES:
        if tax:
            yield build_error(f"BR-{code}-09", f"Category {code} carries no VAT")
        if not subtotal.get_text("TaxCategory/TaxExemptionReasonCode"):
            yield build_warning(
                _MISSING_REASON_CODES[code], f"Category {code} needs an exemption reason code"
            )
