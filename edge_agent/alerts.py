"""Tracks P2 alerts. Each is logged and counted when raised, and degrades health while it is active.

Every alert has the priority P2. It is logged as an error, counted in `kkt_alerts_total`, and listed in `GET
/v1/health` while it lasts, with a message that says what to do.
"""

import logging
from collections import Counter
from collections.abc import Awaitable

from domain.diagnostics import Diagnostic
from domain.errors import ServiceUnavailableError

log = logging.getLogger(__name__)


class AlertRegistry:
    def __init__(self) -> None:
        self.raised_counts: Counter[str] = Counter()
        self._by_source: dict[str, dict[str, Diagnostic]] = {}

    def set_alerts(self, source: str, *diagnostics: Diagnostic | None) -> None:
        """Replace the active alerts of `source` with `diagnostics`, ignoring None values."""
        previous = self._by_source.get(source, {})
        current = self._by_source[source] = {
            diagnostic.code: diagnostic for diagnostic in diagnostics if diagnostic
        }
        for code in current.keys() - previous.keys():
            self.raised_counts[code] += 1
            log.error("P2 alert %s: %s", code, current[code].message)
        for code in previous.keys() - current.keys():
            log.info("Alert %s is resolved", code)

    def get_alerts(self, source: str) -> list[Diagnostic]:
        return list(self._by_source.get(source, {}).values())

    async def track_write_errors[T](self, write: Awaitable[T]) -> T:
        """Await `write`, and set or clear the disk alert according to its result."""
        try:
            result = await write
        except ServiceUnavailableError as error:
            self.set_alerts("disk", Diagnostic("buffer_unwritable", f"{error}. Sales are being refused."))
            raise
        if self.get_alerts("disk"):
            self.set_alerts("disk")
        return result

    @property
    def active(self) -> list[Diagnostic]:
        return [diagnostic for source in self._by_source for diagnostic in self.get_alerts(source)]
