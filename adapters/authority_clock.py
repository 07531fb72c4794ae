"""Checks the resend window on the authority's clock, as the local clock may have stopped or been set back."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from adapters.authority_urls import Authority, AuthorityUrls, NoAuthorityUrlError
from adapters.transport import Transport, TransportError
from domain.environment import Environment
from domain.workflow.decisions import IN_DOUBT_RESULT
from domain.workflow.document import Document
from domain.workflow.events import DeliveryStarted
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult

PROBE_TIMEOUT_SECONDS = 10
MAX_CLOCK_SKEW = timedelta(minutes=30)
"""Half of the margin between ZATCA's 24 hours and the resend window."""
MAX_CLOCK_DRIFT = timedelta(minutes=5)


class _ClockStepDetector:
    """Compares this process's wall clock with its monotonic clock."""

    def __init__(self) -> None:
        self._monotonic_epoch = self._latest_time = self._stable_since = datetime.min.replace(tzinfo=UTC)

    def record_time(self, now: datetime) -> None:
        monotonic_epoch = now - timedelta(seconds=asyncio.get_running_loop().time())
        if abs(monotonic_epoch - self._monotonic_epoch) > MAX_CLOCK_DRIFT:
            self._monotonic_epoch = monotonic_epoch
            # After a step back, this excludes the readings from before the step.
            self._stable_since = max(now, self._latest_time + timedelta.resolution)
        self._latest_time = max(now, self._latest_time)

    def is_stable_between(self, earlier: DeliveryStarted, active: DeliveryStarted) -> bool:
        return earlier.worker == active.worker and earlier.at >= self._stable_since


@dataclass(frozen=True)
class AuthorityClock:
    transport: Transport
    authority_urls: AuthorityUrls
    authority: Authority
    _step_detector: _ClockStepDetector = field(default_factory=_ClockStepDetector)

    async def check_resend(
        self, document: Document, window: timedelta
    ) -> FinalResult | AttemptFailure | None:
        """Return the result that replaces the active send, or None if the send cannot book a duplicate.

        The workflow has already checked `window` on the local clock.
        """
        if (active := document.current.active_delivery) is None:
            return None
        self._step_detector.record_time(active.at)
        earlier = [
            started for started in document.current.unconfirmed_deliveries.values() if started is not active
        ]
        if not earlier:
            return None
        is_stable = all(self._step_detector.is_stable_between(started, active) for started in earlier)
        try:
            now = await self._fetch_time(document.origin.environment) or active.at
        except TransportError as error:
            # A firewall may drop this request and still pass the send.
            message = f"No response from {self.authority.upper()}: {error}."
            return None if is_stable else AttemptFailure(FailureKind.OUTAGE, message, False)
        except NoAuthorityUrlError as error:
            return AttemptFailure(FailureKind.ACCOUNT, str(error), False)
        if is_stable:
            # A later `Date` still counts: both local clocks stop while a virtual machine is paused.
            now = max(now, active.at)
        earlier_times = [started.at for started in earlier]
        first_sent_at, last_sent_at = min(earlier_times), max(earlier_times)
        if max(last_sent_at - now, document.current.clock_step_back) > MAX_CLOCK_SKEW:
            # The local clock was ahead, so the only bound on the time of that send is the time of issue.
            first_sent_at = min(first_sent_at, document.origin.content.issued_at)
        if first_sent_at - now > MAX_CLOCK_SKEW:
            # A `Date` before the time of issue bounds nothing. The local check holds unless it stepped back.
            return IN_DOUBT_RESULT if last_sent_at > active.at + MAX_CLOCK_SKEW else None
        return None if now - first_sent_at < window + MAX_CLOCK_SKEW else IN_DOUBT_RESULT

    async def try_fetch_time(self, environment: Environment) -> datetime | None:
        """Return the authority's time, or None if it is unreachable or sends no usable `Date`."""
        try:
            return await self._fetch_time(environment)
        except TransportError, NoAuthorityUrlError:
            return None

    async def _fetch_time(self, environment: Environment) -> datetime | None:
        """Return the `Date` of a request that books nothing. Any status will do, such as 404."""
        url = self.authority_urls.get_url(self.authority, environment)
        headers = {"Cache-Control": "no-cache"}
        response = await self.transport.send_request("GET", f"{url}/", headers, None, PROBE_TIMEOUT_SECONDS)
        try:
            date = parsedate_to_datetime(response.headers.get("date", ""))
            # A cache keeps the original `Date`, and gives the seconds since then as `Age`.
            age = timedelta(seconds=int(response.headers.get("age", 0)))
            return date.replace(tzinfo=date.tzinfo or UTC).astimezone(UTC) + age
        except ValueError, OverflowError:
            return None
