"""Calculates an invoice's amounts: exact, rounded half up, with VAT on each rate's summed base."""

from decimal import Decimal, localcontext

from msgspec import Struct

from domain.money import CENT, EXACT_CONTEXT, ZERO_AMOUNT, round_amount
from domain.zatca.codes import TaxCategory
from domain.zatca.request import InvoiceRequest, Line, TaxedItem

PRICE_DECIMALS = 6


class LineAmounts(Struct):
    """The amounts of one line. Excluding VAT, net = quantity × price - discount + charge."""

    price: Decimal
    discount: Decimal
    charge: Decimal
    net: Decimal
    tax: Decimal
    gross: Decimal


class Subtotal(Struct, frozen=True):
    category: TaxCategory
    rate: Decimal
    taxable: Decimal
    tax: Decimal
    discount: Decimal
    """This rate's share of the document-level discount, excluding VAT."""


class PrepaymentAmounts(Struct, frozen=True):
    taxable: Decimal
    tax: Decimal


class Totals(Struct, frozen=True):
    """Every amount has two decimals. `lines`, `charges` and `prepayments` are in request order."""

    tax_exclusive: Decimal
    tax: Decimal
    tax_inclusive: Decimal
    payable: Decimal
    tax_in_sar: Decimal
    breakdown: list[Subtotal]
    line_total: Decimal
    discount_total: Decimal
    charge_total: Decimal
    prepaid: Decimal
    rounding: Decimal
    lines: list[LineAmounts]
    charges: list[Decimal]
    prepayments: list[PrepaymentAmounts]


class _TaxGroup(Struct):
    """The request indexes of the lines and charges that have one tax category and rate."""

    line_indexes: list[int] = []
    charge_indexes: list[int] = []


def calculate_totals(request: InvoiceRequest) -> Totals:
    """Return the totals of `request`. Never raises, even if `request` fails validation."""
    with localcontext(EXACT_CONTEXT):
        lines = [_calculate_line_amounts(line) for line in request.line_items]
        charges = [round_amount(charge.amount) for charge in request.charges]
        breakdown = _calculate_breakdown(request, lines, charges)
        prepayments = [
            PrepaymentAmounts(round_amount(prepayment.taxable_amount), round_amount(prepayment.tax_amount))
            for prepayment in request.prepayments
        ]

        tax_exclusive = sum([subtotal.taxable for subtotal in breakdown], ZERO_AMOUNT)
        tax = sum([subtotal.tax for subtotal in breakdown], ZERO_AMOUNT)
        prepaid = sum([prepayment.taxable + prepayment.tax for prepayment in prepayments], ZERO_AMOUNT)
        rounding = round_amount(request.payable_rounding)
        return Totals(
            tax_exclusive=tax_exclusive,
            tax=tax,
            tax_inclusive=tax_exclusive + tax,
            payable=tax_exclusive + tax - prepaid + rounding,
            tax_in_sar=round_amount(tax * (request.exchange_rate or 1)),
            breakdown=breakdown,
            line_total=sum([line.net for line in lines], ZERO_AMOUNT),
            discount_total=sum([subtotal.discount for subtotal in breakdown], ZERO_AMOUNT),
            charge_total=sum(charges, ZERO_AMOUNT),
            prepaid=prepaid,
            rounding=rounding,
            lines=lines,
            charges=charges,
            prepayments=prepayments,
        )


def calculate_tax(taxable: Decimal, rate: Decimal) -> Decimal:
    return round_amount(EXACT_CONTEXT.multiply(taxable, rate).scaleb(-2, EXACT_CONTEXT))


def _calculate_line_amounts(line: Line) -> LineAmounts:
    """Return the amounts for a price that excludes VAT. `_extract_line_tax` adjusts them otherwise."""
    discount = round_amount(line.discount) if line.discount else ZERO_AMOUNT
    charge = round_amount(line.charge.amount) if line.charge else ZERO_AMOUNT
    net = round_amount(line.quantity * line.unit_price) - discount + charge
    tax = calculate_tax(net, line.tax_rate)
    return LineAmounts(line.unit_price, discount, charge, net, tax, net + tax)


def _calculate_breakdown(
    request: InvoiceRequest, lines: list[LineAmounts], charges: list[Decimal]
) -> list[Subtotal]:
    groups = _group_by_tax_rate(request)
    line_sums = [sum([lines[i].net for i in group.line_indexes], ZERO_AMOUNT) for group in groups.values()]
    weights = line_sums
    if taxed_discount := request.taxed_discount:
        weights = [Decimal(key == (taxed_discount.tax_category, taxed_discount.tax_rate)) for key in groups]
    discounts = _allocate_by_weight(round_amount(request.discount_amount), weights)

    breakdown = []
    for ((category, rate), group), line_sum, discount in zip(
        groups.items(), line_sums, discounts, strict=True
    ):
        amount = line_sum + sum([charges[i] for i in group.charge_indexes]) - discount
        if request.prices_include_tax and rate > 0:
            divisor = 1 + rate / 100
            taxable = round_amount(amount / divisor)
            parts = [
                *(lines[i].net for i in group.line_indexes),
                *(charges[i] for i in group.charge_indexes),
                -discount,
            ]
            net_amounts = iter(_round_shares(taxable, [part / divisor for part in parts]))
            for i in group.line_indexes:
                lines[i] = _extract_line_tax(
                    request.line_items[i].quantity, lines[i], next(net_amounts), divisor
                )
            for i in group.charge_indexes:
                charges[i] = next(net_amounts)
            # VAT is the remainder, so that the VAT-inclusive total is unchanged.
            breakdown.append(
                Subtotal(category, rate, taxable, amount - taxable, ZERO_AMOUNT - next(net_amounts))
            )
        else:
            # The addition converts -0.00, the VAT of a negative out-of-scope base, to 0.00.
            breakdown.append(
                Subtotal(category, rate, amount, ZERO_AMOUNT + calculate_tax(amount, rate), discount)
            )
    return breakdown


def _group_by_tax_rate(request: InvoiceRequest) -> dict[tuple[TaxCategory, Decimal], _TaxGroup]:
    groups: dict[tuple[TaxCategory, Decimal], _TaxGroup] = {}

    def get_group(item: TaxedItem) -> _TaxGroup:
        key = item.tax_category, item.tax_rate
        return groups.get(key) or groups.setdefault(key, _TaxGroup())

    for index, line in enumerate(request.line_items):
        get_group(line).line_indexes.append(index)
    for index, charge in enumerate(request.charges):
        get_group(charge).charge_indexes.append(index)
    if request.taxed_discount:
        get_group(request.taxed_discount)
    for prepayment in request.prepayments:
        # A prepayment is rendered as a line, and ZATCA requires a subtotal for every line's category.
        if all(category != prepayment.tax_category for category, _ in groups):
            get_group(prepayment)
    return groups


def _allocate_by_weight(amount: Decimal, weights: list[Decimal]) -> list[Decimal]:
    total_weight = sum(weights)
    if not amount or not total_weight:
        return [amount] + [ZERO_AMOUNT] * (len(weights) - 1)
    return _round_shares(amount, [amount * weight / total_weight for weight in weights])


def _round_shares(total: Decimal, shares: list[Decimal]) -> list[Decimal]:
    """Round `shares` so that they sum to `total`, adjusting those where a cent adds the least error."""
    rounded = [round_amount(share) for share in shares]
    if missing_cents := int((total - sum(rounded)) * 100):
        step = CENT if missing_cents > 0 else -CENT
        # Rounding drops the division's inexact last digits, so equal errors tie and sort by index.
        errors = [
            round((rounded_share - share) / step, 60)
            for rounded_share, share in zip(rounded, shares, strict=True)
        ]
        for i in sorted(range(len(shares)), key=errors.__getitem__)[: abs(missing_cents)]:
            rounded[i] += step
    return rounded


def _extract_line_tax(
    quantity: Decimal, inclusive_amounts: LineAmounts, net: Decimal, divisor: Decimal
) -> LineAmounts:
    gross = inclusive_amounts.net
    discount = (
        round_amount(inclusive_amounts.discount / divisor) if inclusive_amounts.discount else ZERO_AMOUNT
    )
    charge = round_amount(inclusive_amounts.charge / divisor) if inclusive_amounts.charge else ZERO_AMOUNT
    goods_amount = net + discount - charge
    if charge and (goods_amount < 0 or not round_amount(quantity * inclusive_amounts.price)):
        # A zero price cannot absorb the rounding remainder, so it is assigned to the charge.
        goods_amount, charge = ZERO_AMOUNT, net + discount
    price = round(inclusive_amounts.price / divisor, PRICE_DECIMALS)
    if quantity and round_amount(quantity * price) != goods_amount:
        # Use enough decimals for quantity × price to round to `goods_amount`.
        price = round(goods_amount / quantity, max(PRICE_DECIMALS, quantity.adjusted() + 4))
    return LineAmounts(price, discount, charge, net, gross - net, gross)
