"""The balance of an invoice, and the claims on it.

A claim records that a later document credits, debits or settles an amount of the invoice, its original.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from domain.money import CENT, EXACT_CONTEXT, ZERO_AMOUNT, round_amount

ClaimKind = Literal["credit", "debit", "settlement", "reversal"]
"""A reversal is a prepayment on a credit note. It returns a settled amount to the prepayment invoice."""


class Amount(Struct, frozen=True, array_like=True):
    taxable: Decimal = ZERO_AMOUNT
    total: Decimal = ZERO_AMOUNT
    """Includes VAT."""

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.taxable + other.taxable, self.total + other.total)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.taxable - other.taxable, self.total - other.total)

    def clamp(self, maximum: Amount) -> Amount:
        """Return this amount, limited to the range from 0 to `maximum`."""
        return Amount(
            max(min(self.taxable, maximum.taxable), ZERO_AMOUNT),
            max(min(self.total, maximum.total), ZERO_AMOUNT),
        )


ZERO = Amount()

AmountsByRate = dict[str, Amount]
"""The keys are the rate labels of `RateTotal`."""


class Currency(Struct, frozen=True, array_like=True):
    code: str
    exchange_rate: Decimal


class Claim(Struct, frozen=True):
    """The encoded fields are a storage format."""

    document: str
    revision: int
    kind: ClaimKind
    number: str
    currency: Currency
    amounts: AmountsByRate

    @property
    def reduces_balance(self) -> bool:
        return self.kind in ("credit", "settlement")


def add_amounts(parts: Iterable[AmountsByRate]) -> AmountsByRate:
    sums: AmountsByRate = {}
    for amounts in parts:
        for rate, amount in amounts.items():
            sums[rate] = sums.get(rate, ZERO) + amount
    return sums


def subtract_amounts(amounts: AmountsByRate, other: AmountsByRate) -> AmountsByRate:
    return add_amounts([amounts, {rate: ZERO - amount for rate, amount in other.items()}])


def sum_rates(amounts: AmountsByRate) -> Amount:
    return sum(amounts.values(), ZERO)


def convert_amounts(amounts: AmountsByRate, source: Currency, target: Currency) -> AmountsByRate:
    if source.code == target.code:
        return amounts
    factor = EXACT_CONTEXT.divide(source.exchange_rate, target.exchange_rate)
    return {
        rate: Amount(round_amount(amount.taxable * factor), round_amount(amount.total * factor))
        for rate, amount in amounts.items()
    }


def calculate_balance(amounts: AmountsByRate, currency: Currency, claims: Sequence[Claim]) -> AmountsByRate:
    """Return what is left of an original's `amounts` after `claims`, in its `currency`."""

    def sum_claims(kind: ClaimKind) -> AmountsByRate:
        return add_amounts(
            convert_amounts(claim.amounts, claim.currency, currency) for claim in claims if claim.kind == kind
        )

    settled = sum_claims("settlement")
    reversed_amounts = {
        rate: amount.clamp(settled.get(rate, ZERO)) for rate, amount in sum_claims("reversal").items()
    }
    return subtract_amounts(
        add_amounts([amounts, sum_claims("debit"), reversed_amounts]),
        add_amounts([sum_claims("credit"), settled]),
    )


def exceeds_balance(amount: Amount, balance: Amount, rounding_count: int) -> bool:
    """Return whether `amount` is over `balance`, beyond 0.01 for each of `rounding_count` earlier claims.

    Partial claims sum exactly in only one of the two figures: `total` if prices include VAT, else `taxable`.
    """
    if amount.total <= 0:
        return False
    if min(balance.taxable, balance.total) <= 0:
        return True
    return min(amount.taxable - balance.taxable, amount.total - balance.total) > CENT * rounding_count


def allocate_amounts(amounts: AmountsByRate, balances: Sequence[AmountsByRate]) -> list[AmountsByRate]:
    """Split `amounts` among originals with these `balances`, in order. The last gets any excess."""
    shares = []
    for balance in balances[:-1]:
        shares.append({rate: amount.clamp(balance.get(rate, ZERO)) for rate, amount in amounts.items()})
        amounts = subtract_amounts(amounts, shares[-1])
    return [*shares, amounts]
