"""The rules of correction receipts that depend on the current time.

Receipt warnings:
- `SIGNED_AS_CORRECTION`: The sale could be signed only on a later day, and over an hour late, so it is a
  correction receipt for its own day. It keeps its `type`.
"""

from datetime import date, datetime, timedelta

from msgspec.structs import replace

from domain.diagnostics import Diagnostic
from domain.parsing import FieldError, MalformedRequestError
from domain.russia.codes import CorrectionType
from domain.russia.resolved import ResolvedCorrection, ResolvedSale

# A sale that is signed just after midnight is still an ordinary receipt.
MAX_SIGNING_DELAY = timedelta(hours=1)


def validate_correction_date(sale: ResolvedSale, today: date) -> None:
    if sale.correction and sale.correction.base_date > today:
        message = f"base_date {sale.correction.base_date} is in the future: today is {today}."
        raise MalformedRequestError(FieldError(("body", "correction", "base_date"), message, "date_past"))


def is_late(sold_at: datetime, now: datetime) -> bool:
    """Return whether `now` is on a later day in the time zone of `sold_at`, and over an hour later."""
    return now - sold_at > MAX_SIGNING_DELAY and now.astimezone(sold_at.tzinfo).date() > sold_at.date()


def build_late_warning(base_date: date) -> Diagnostic:
    return Diagnostic(
        "SIGNED_AS_CORRECTION",
        f"The sale could not be signed on {base_date}, so it is a correction of that day.",
    )


def convert_late_sale(sale: ResolvedSale, sold_at: datetime, now: datetime) -> ResolvedSale:
    """Return `sale` itself, or a correction dated `sold_at` if a receipt would be of the wrong day."""
    if sale.correction or not is_late(sold_at, now):
        return sale
    correction = ResolvedCorrection(CorrectionType.SELF, sold_at.date())
    return replace(sale, type=sale.type.as_correction(), correction=correction)
