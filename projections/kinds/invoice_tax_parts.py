"""Divides an invoice's amounts by tax category and exemption code, in riyals, for the VAT return."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cache, partial

from domain.money import ZERO_AMOUNT, round_amount
from domain.parsing import MalformedRequestError
from domain.zatca.amounts import calculate_totals
from domain.zatca.request import TaxedItem, parse_invoice_request
from projections.turnover import TaxPart, TurnoverPart

CATEGORY_BY_RATE = {"0%": "Z", "exempt": "E", "out of scope": "O"}

_AmountsByCode = dict[str, Decimal]


def build_tax_parts(
    parts: Sequence[TurnoverPart], request_text: str, sign: int, exchange_rate: Decimal
) -> Iterator[TaxPart]:
    """Yield parts that sum to `parts`, the signed amounts. Only a part without VAT needs the request.

    Call it in EXACT_CONTEXT.
    """
    get_amounts_by_category = cache(partial(_sum_amounts_by_code, request_text))
    for part in parts:
        net = round_amount((part.total - part.vat) * exchange_rate)
        vat = part.vat if part.vat_in_tax_currency is None else part.vat_in_tax_currency
        if (category := CATEGORY_BY_RATE.get(part.rate)) is None:
            yield TaxPart("S", "", net, vat)
            continue
        amounts = get_amounts_by_category().get(category) or {"": ZERO_AMOUNT}
        nets = {code: round_amount(sign * amount * exchange_rate) for code, amount in amounts.items()}
        largest_code = max(nets, key=lambda code: abs(nets[code]))
        nets[largest_code] += net - sum(nets.values())
        for code, code_net in nets.items():
            yield TaxPart(category, code, code_net, vat if code == largest_code else ZERO_AMOUNT)


def _sum_amounts_by_code(request_text: str) -> dict[str, _AmountsByCode]:
    """Return each category's unrounded net amounts by exemption code, less discounts and prepayments."""
    try:
        request = parse_invoice_request(request_text)
    except MalformedRequestError:
        return {}  # An earlier release accepted it. Its amounts count under an empty code.
    totals = calculate_totals(request)
    sums: defaultdict[str, _AmountsByCode] = defaultdict(lambda: defaultdict(Decimal))

    def add_amount(item: TaxedItem, amount: Decimal) -> None:
        sums[item.tax_category][item.exemption_code or ""] += amount

    for line, amounts in zip(request.line_items, totals.lines, strict=True):
        add_amount(line, amounts.net)
    if request.taxed_discount:
        add_amount(request.taxed_discount, -totals.discount_total)
    else:
        # As among rates, a document discount is divided in proportion to the lines.
        for subtotal in totals.breakdown:
            if line_sum := sum(sums[subtotal.category].values()):
                for code, amount in sums[subtotal.category].items():
                    sums[subtotal.category][code] = amount - subtotal.discount * amount / line_sum
    for charge, amount in zip(request.charges, totals.charges, strict=True):
        add_amount(charge, amount)
    for prepayment, prepaid in zip(request.prepayments, totals.prepayments, strict=True):
        add_amount(prepayment, -prepaid.taxable)
    return sums
