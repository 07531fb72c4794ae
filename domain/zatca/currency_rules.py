"""Validates an invoice's currency and exchange rate.

`exchange_rate` is compared with fixed ranges, not with a market feed, and is not checked for a currency that
has none. A rate outside its range, or over 2% from its peg, gives a warning. It is an error if it is
inverted, or differs from the peg by a factor of over 1.1 for USD or over 2 for another currency.

Invoice errors:
- `BR-CL-04`: The currency is unknown to ZATCA.
- `BR-KSA-90`: `exchange_rate` has over 14 characters.
- `EXCHANGE_RATE`: `exchange_rate` is missing, not positive, or given for SAR.
- `WRONG_EXCHANGE_RATE`: The rate is inverted, or far from the currency's peg. On a note it is only a warning,
  as the note may reverse an invoice with that mistake.

Invoice warnings:
- `BR-KSA-97`: The VAT is the same in a foreign currency as in riyals.
- `UNUSUAL_EXCHANGE_RATE`: The rate is outside the currency's expected range.
"""

from decimal import Decimal

from domain.zatca.codes import CURRENCIES
from domain.zatca.request import InvoiceRequest
from domain.zatca.validation_result import ValidationResult

MAX_EXCHANGE_RATE_LENGTH = 14
PEG_WARNING_DEVIATION = Decimal("0.02")
DOLLAR_ERROR_RATIO = Decimal("1.1")
PEG_ERROR_RATIO = Decimal(2)
"""Allows for a devaluation. A rate that is quoted against the dollar by mistake is over 3 times off."""
MARKET_ERROR_RATIO = Decimal(5)

_FIELD = "exchange_rate"

# SAR for one unit. The riyal and these currencies are all pegged to the US dollar.
_PEGGED_RATES = {
    "USD": Decimal("3.75"),
    "AED": Decimal("1.0211"),
    "BHD": Decimal("9.9734"),
    "JOD": Decimal("5.2891"),
    "OMR": Decimal("9.7529"),
    "QAR": Decimal("1.0302"),
}
# Wide enough for years of market movement. No range contains 1, so none overlaps its inverse.
_FLOATING_RANGES = {
    currency: (Decimal(low), Decimal(high))
    for currency, (low, high) in {
        "AUD": ("1.2", "6"),
        "CAD": ("1.3", "6"),
        "CHF": ("2", "10"),
        "CNY": ("0.25", "0.95"),
        "EGP": ("0.01", "0.5"),
        "EUR": ("2", "9"),
        "GBP": ("2", "11"),
        "IDR": ("0.00005", "0.001"),
        "INR": ("0.015", "0.12"),
        "JPY": ("0.01", "0.08"),
        "KRW": ("0.001", "0.007"),
        "KWD": ("6", "25"),
        "PHP": ("0.025", "0.16"),
        "PKR": ("0.003", "0.07"),
        "SGD": ("1.3", "6"),
    }.items()
}
_EXPECTED_RANGES = _FLOATING_RANGES | {
    currency: (peg * (1 - PEG_WARNING_DEVIATION), peg * (1 + PEG_WARNING_DEVIATION))
    for currency, peg in _PEGGED_RATES.items()
}


def validate_currency(request: InvoiceRequest, result: ValidationResult) -> None:
    currency, rate = request.currency, request.exchange_rate
    if currency not in CURRENCIES:
        result.add_error("BR-CL-04", "ZATCA does not accept this ISO 4217 currency code.", "currency")
    elif currency == "SAR":
        if rate not in (None, 1):
            message = "An invoice in SAR has no exchange rate. Give its currency."
            result.add_error("EXCHANGE_RATE", message, _FIELD)
    elif rate is None or rate <= 0:
        result.add_error("EXCHANGE_RATE", f"VAT is due in riyals: give SAR for one {currency}.", _FIELD)
    elif len(f"{rate:f}") > MAX_EXCHANGE_RATE_LENGTH:
        result.add_error("BR-KSA-90", "An exchange rate has at most 14 characters. Round it.", _FIELD)
    else:
        if result.totals.tax and result.totals.tax == result.totals.tax_in_sar:
            result.add_warning("BR-KSA-97", f"The VAT is the same in {currency} as in SAR.", _FIELD)
        if currency in _EXPECTED_RANGES:
            _validate_rate_range(request, rate, result)


def is_floating(currency: str) -> bool:
    """Return whether the rate of `currency` in riyals changes from day to day."""
    return currency != "SAR" and currency not in _PEGGED_RATES


def are_rates_incompatible(currency: str, first_rate: Decimal, second_rate: Decimal) -> bool:
    """Return whether two rates of `currency` differ by more than its movement can explain."""
    low, high = sorted([first_rate, second_rate])
    if currency == "USD":
        return high > low * DOLLAR_ERROR_RATIO
    is_above_range = currency in _FLOATING_RANGES and high > _FLOATING_RANGES[currency][1]
    is_market_movement = is_floating(currency) and not is_above_range
    return high > low * (MARKET_ERROR_RATIO if is_market_movement else PEG_ERROR_RATIO)


def _validate_rate_range(request: InvoiceRequest, rate: Decimal, result: ValidationResult) -> None:
    low, high = _EXPECTED_RANGES[request.currency]
    if low <= rate <= high:
        return
    peg, is_inverted = _PEGGED_RATES.get(request.currency), low <= 1 / rate <= high
    expected = f"pegged at {peg}" if peg else f"expected from {low} to {high}"
    message = f"The rate is SAR for one {request.currency}, which is {expected}, not {rate:f}."
    if is_inverted or (peg and are_rates_incompatible(request.currency, rate, peg)):
        # A note that reverses an invoice with a wrong rate must have the same rate.
        add_diagnostic = result.add_warning if request.is_note else result.add_error
        add_diagnostic("WRONG_EXCHANGE_RATE", message + (" It is inverted." if is_inverted else ""), _FIELD)
    else:
        result.add_warning("UNUSUAL_EXCHANGE_RATE", message, _FIELD)
