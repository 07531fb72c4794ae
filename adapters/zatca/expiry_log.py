"""Logs that a unit's certificate is about to expire."""

import logging
from datetime import date, datetime

from domain.zatca.unit import Unit
from domain.zatca.unit_checks import build_expiry_warnings

log = logging.getLogger(__name__)


class ExpiryLogger:
    def __init__(self) -> None:
        self._last_log_dates: dict[str, date] = {}

    def log_warning(self, unit: Unit, now: datetime) -> None:
        """Log the expiry warning of `unit`, if it has one, at most once per day."""
        for warning in build_expiry_warnings(unit, now):
            if self._last_log_dates.get(unit.id) != now.date():
                self._last_log_dates[unit.id] = now.date()
                log.warning("Tenant %s, %s: %s", unit.tenant, unit.environment, warning.message)
