"""The arithmetic of discounts. A receipt has no discount tag, so a discount must become lower prices."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from decimal import ROUND_HALF_DOWN, ROUND_HALF_UP, Decimal
from typing import NamedTuple

from domain.russia.fields import KOPECK


class PricedQuantity(NamedTuple):
    price: Decimal
    quantity: Decimal
    total: Decimal


def distribute_amount(amount: Decimal, weights: Sequence[Decimal]) -> list[Decimal]:
    """Divide `amount` in proportion to `weights`, into whole kopecks that sum to it exactly.

    The largest remainders are rounded up, so each share is less than a kopeck from its exact value.
    """
    kopecks, weight_kopecks = int(amount * 100), [int(weight * 100) for weight in weights]
    weight_sum = sum(weight_kopecks) or 1
    divisions = [divmod(kopecks * weight, weight_sum) for weight in weight_kopecks]
    shares = [quotient for quotient, _ in divisions]
    indexes = sorted(range(len(shares)), key=lambda index: -divisions[index][1])
    for index in indexes[: kopecks - sum(shares)]:
        shares[index] += 1
    return [share * KOPECK for share in shares]


def distribute_discount(
    discount: Decimal, totals: Sequence[Decimal], vat_rates: Sequence[Hashable]
) -> list[Decimal]:
    """Return each line's share of `discount`.

    It is divided among the rates first, so that the lines' rounding cannot move turnover between rates.
    """
    indexes_by_rate: dict[Hashable, list[int]] = defaultdict(list)
    for index, vat_rate in enumerate(vat_rates):
        indexes_by_rate[vat_rate].append(index)
    groups = indexes_by_rate.values()
    group_totals = [sum((totals[index] for index in indexes), Decimal()) for indexes in groups]
    shares: dict[int, Decimal] = {}
    for indexes, group_share in zip(groups, distribute_amount(discount, group_totals), strict=True):
        line_shares = distribute_amount(group_share, [totals[index] for index in indexes])
        shares.update(zip(indexes, line_shares, strict=True))
    return [shares[index] for index in range(len(totals))]


def calculate_prices(quantity: Decimal, total: Decimal) -> list[PricedQuantity]:
    """Return one line for `quantity` and `total`, or two with prices a kopeck apart if no price fits.

    Each line's price times quantity rounds to its total, so no register's tolerance is relied on.
    """
    nearest_price = (total / quantity).quantize(KOPECK, ROUND_HALF_UP)
    low_price = total * 100 // quantity * KOPECK
    high_price = low_price + KOPECK
    for price in (nearest_price, low_price, high_price):
        if (price * quantity).quantize(KOPECK, ROUND_HALF_UP) == total:
            return [PricedQuantity(price, quantity, total)]
    # A whole number of units takes the high price, so the split adds no decimal places to a quantity.
    high_quantity = ((total - low_price * quantity) * 100).quantize(Decimal(1), ROUND_HALF_DOWN)
    high_total = high_price * high_quantity
    return [
        PricedQuantity(high_price, high_quantity, high_total),
        PricedQuantity(low_price, quantity - high_quantity, total - high_total),
    ]
