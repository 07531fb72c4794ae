"""Allocates the prepayment that a sale settles to the VAT rates at which it was counted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal

from domain.money import ZERO_AMOUNT
from domain.russia.codes import PaymentMethod, PaymentType, Vat
from domain.russia.discounts import distribute_amount
from domain.russia.resolved import ResolvedItem, ResolvedSale

AGENT_RATE_LABEL = "agent"
"""The report's rate for an agent's line, whose VAT the supplier owes."""

_RATE_LABELS = {rate: "no VAT" if rate is Vat.NONE else f"{rate.percent}%" for rate in Vat}
PERCENTS_BY_LABEL = {label: rate.percent for rate, label in _RATE_LABELS.items()} | {AGENT_RATE_LABEL: 0}

_PREPAYMENT_METHODS = (PaymentMethod.FULL_PREPAYMENT, PaymentMethod.PREPAYMENT, PaymentMethod.ADVANCE)

AmountsByRate = dict[str, Decimal]
"""Amounts with VAT, by the rate's label in a report. Rates 22 and 22/122 share the label 22%."""


def sum_items_by_rate(items: Iterable[ResolvedItem]) -> AmountsByRate:
    amounts: AmountsByRate = defaultdict(Decimal)
    for item in items:
        amounts[AGENT_RATE_LABEL if item.agent_type else _RATE_LABELS[item.vat_rate]] += item.total
    return dict(amounts)


def sum_new_turnover(sale: ResolvedSale) -> AmountsByRate:
    """Return the amounts of `sale`, except a credit payment, which was counted when the goods were sold."""
    return sum_items_by_rate(
        item for item in sale.items if item.payment_method is not PaymentMethod.CREDIT_PAYMENT
    )


def list_prepayment_items(sale: ResolvedSale) -> list[ResolvedItem]:
    return [] if sale.type.is_refund else [i for i in sale.items if i.payment_method in _PREPAYMENT_METHODS]


def match_prepayments(sale: ResolvedSale, prepayment_items: Iterable[ResolvedItem]) -> AmountsByRate:
    """Return how much of `prepayment_items` the sale settles at each of their rates.

    The rates of the sale's own lines go first, so that a partial delivery settles its own prepayment.
    """
    turnover, available = sum_new_turnover(sale), sum_items_by_rate(prepayment_items)
    remainder = _get_prepaid_amount(sale, turnover)
    same_rate = {rate: min(amount, turnover.get(rate, ZERO_AMOUNT)) for rate, amount in available.items()}
    other_rate = {rate: amount - same_rate[rate] for rate, amount in available.items()}
    settled = dict.fromkeys(available, ZERO_AMOUNT)
    for limits in (same_rate, other_rate):
        amount = min(remainder, sum(limits.values(), ZERO_AMOUNT))
        for rate, share in zip(limits, distribute_amount(amount, list(limits.values())), strict=True):
            settled[rate] += share
        remainder -= amount
    return {rate: amount for rate, amount in settled.items() if amount}


def allocate_prepayment(sale: ResolvedSale, matched: Mapping[str, Decimal]) -> tuple[AmountsByRate, Decimal]:
    """Return the turnover of `sale` minus its prepayment by rate, and the prepayment that has no known rate.

    `matched` is the result of `match_prepayments`. The rest of the prepayment takes the sale's own rates,
    if that is unambiguous: it covers all of them, or there is only one.
    """
    turnover = sum_new_turnover(sale)
    if not sale.has_prepayment:
        return turnover, ZERO_AMOUNT
    remainder = _get_prepaid_amount(sale, turnover) - sum(matched.values())
    for rate, amount in matched.items():
        turnover[rate] = turnover.get(rate, ZERO_AMOUNT) - amount
    if not remainder:
        return turnover, ZERO_AMOUNT
    unpaid = {rate: amount for rate, amount in turnover.items() if amount > 0}
    if len(unpaid) > 1 and remainder != sum(unpaid.values()):
        return turnover, remainder
    return turnover | {rate: amount - min(amount, remainder) for rate, amount in unpaid.items()}, ZERO_AMOUNT


def _get_prepaid_amount(sale: ResolvedSale, turnover: AmountsByRate) -> Decimal:
    prepaid = sale.sum_tendered_payments().get(PaymentType.PREPAYMENT, ZERO_AMOUNT)
    return min(prepaid, sum(turnover.values(), ZERO_AMOUNT))
