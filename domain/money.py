"""Exact decimal arithmetic on amounts of money, for every country."""

from decimal import ROUND_HALF_UP, Context, Decimal

CENT = Decimal("0.01")
ZERO_AMOUNT = Decimal("0.00")

# The default precision of 28 digits would round the product of two valid numbers.
EXACT_CONTEXT = Context(prec=120, rounding=ROUND_HALF_UP)


def round_amount(amount: Decimal) -> Decimal:
    return amount.quantize(CENT, ROUND_HALF_UP, EXACT_CONTEXT)
