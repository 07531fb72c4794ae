"""Checks for a host's GET /health that the store accepts writes."""

import os
from time import monotonic

from domain.errors import ServiceUnavailableError
from handlers.ports import KeyValueStore

PROBE_BYTES = 64 * 1024
"""Larger than a sale's commit, because a nearly full disk can still accept a smaller write."""
MIN_PROBE_INTERVAL_SECONDS = 1
"""/health is unauthenticated, so callers must not control the write rate."""


class WriteProbe:
    def __init__(self, records: KeyValueStore) -> None:
        self._records, self._probed_at, self._error_message = records, float("-inf"), ""

    async def get_write_error(self) -> str:
        if monotonic() - self._probed_at >= MIN_PROBE_INTERVAL_SECONDS:
            self._probed_at = monotonic()
            try:
                await self._records.put_record("store", "probe", os.urandom(PROBE_BYTES))
                self._error_message = ""
            except ServiceUnavailableError as error:
                self._error_message = f"{error}. Check the data directory's disk."
        return self._error_message
