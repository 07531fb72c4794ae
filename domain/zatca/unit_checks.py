"""Checks that a unit's certificate can sign an invoice, and warns before it expires.

Invoice errors:
- `CERTIFICATE_EXPIRED`: The signing unit's certificate has expired. Onboard it again, then retry.
- `UNIT_NOT_ONBOARDED`: The signing unit has no certificate.
- `UNIT_RETIRED`: The store was restored, and the signing unit has not been onboarded again.
- `UNIT_WRONG_SUBTYPE`: The signing unit's certificate does not cover the invoice's subtype.

Invoice warnings:
- `CERTIFICATE_EXPIRING`: The certificate expires within 60 days. Run `fiscalflow unit renew`.
"""

from datetime import datetime, timedelta

from domain.diagnostics import Diagnostic
from domain.zatca.request import InvoiceRequest
from domain.zatca.unit import Unit

EXPIRY_WARNING_PERIOD = timedelta(days=60)
ONBOARD_HINT = "Run `fiscalflow unit onboard`, then retry."


def check_certificate(unit: Unit, request: InvoiceRequest, now: datetime) -> Diagnostic | None:
    """Return an error if `unit` must not sign `request`, which ZATCA would reject after it used an ICV."""
    if unit.expires_at is None:
        message = f"The unit {unit.name!r} has no certificate."
        return Diagnostic("UNIT_NOT_ONBOARDED", f"{message} {ONBOARD_HINT}", "unit")
    if unit.retired:
        message = f"The unit {unit.name!r} was restored from a backup, and its chain may have newer entries."
        return Diagnostic("UNIT_RETIRED", f"{message} Onboard it again, then retry.", "unit")
    if unit.expires_at <= now:
        message = f"The certificate of the unit {unit.name!r} expired on {unit.expires_at:%Y-%m-%d}."
        return Diagnostic("CERTIFICATE_EXPIRED", f"{message} Onboard it again, then retry.", "unit")
    if not unit.profile.allows_subtype(request):
        message = f"The unit {unit.name!r} is certified only for {unit.profile.subtypes[0]} invoices."
        return Diagnostic("UNIT_WRONG_SUBTYPE", f"{message} Name another, or onboard it for both.", "unit")
    return None


def build_expiry_warnings(unit: Unit, now: datetime) -> tuple[Diagnostic, ...]:
    """Return one warning if the certificate expires within EXPIRY_WARNING_PERIOD or has expired."""
    if unit.expires_at is None or unit.expires_at - now > EXPIRY_WARNING_PERIOD:
        return ()
    message = f"The certificate of the unit {unit.name!r} is valid until {unit.expires_at:%Y-%m-%d}."
    hint = "Renew it before then." if now < unit.expires_at else "It has expired: onboard it again."
    return (Diagnostic("CERTIFICATE_EXPIRING", f"{message} {hint}", "unit"),)
