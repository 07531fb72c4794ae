"""The unit's part of the health report. It is separate so that the API does not import `cryptography`."""

from datetime import datetime

from msgspec import Struct

from domain.environment import Environment


class UnitStatus(Struct, frozen=True):
    name: str
    """The unit's name."""
    environment: Environment
    """The unit's environment."""
    certificate_expires_at: datetime | None
    """When its certificate expires."""
    last_icv: int
    """The last invoice counter value."""
    unreported: int
    """Signed invoices that are not known to be reported."""
    reporting_seconds_left: int
    """The time until the earliest reporting deadline."""
    forked: bool
    """Whether a copy of the unit has signed on its chain."""
