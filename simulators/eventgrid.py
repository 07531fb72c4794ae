"""An Event Grid topic that accepts CloudEvents from Microsoft's publisher and delivers them to webhooks."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from random import Random
from typing import Any

import aiohttp
from aiohttp import web

CloudEvent = dict[str, Any]

MAX_REQUEST_BYTES = 1024 * 1024
TIMEOUT_SECONDS = 30
RETRY_DELAYS_SECONDS = (10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600)
MAX_RETRY_DELAY_SECONDS = 12 * 3600
SUCCESS_STATUSES = range(200, 205)
NON_RETRYABLE_STATUSES = (400, 403, 413)

PROBATION_FAILURE_COUNT = 10
PROBATION_SECONDS_BY_STATUS: dict[int | None, int] = {401: 300, 403: 300, 404: 300}
DEFAULT_PROBATION_SECONDS = 10
MAX_PROBATION_SECONDS = 3 * 3600
"""Microsoft documents the count and the first durations, and then only "up to several hours"."""

_REQUIRED_ATTRIBUTES = ("id", "source", "type")


@dataclass(frozen=True)
class Subscription:
    name: str
    url: str
    event_types: Collection[str]
    max_attempts: int = 30
    time_to_live_minutes: int = 24 * 60


@dataclass(frozen=True)
class DeliveryAttempt:
    subscription: str
    event: CloudEvent
    status: int | None
    """None if the request timed out, the connection failed, or the attempt was skipped."""
    is_skipped: bool = False
    """True if the subscription was on probation, so that no request was sent."""


@dataclass(frozen=True)
class DeadLetter:
    subscription: str
    event: CloudEvent
    reason: str
    attempt_count: int


@dataclass
class _EndpointHealth:
    consecutive_failure_count: int = 0
    probation_end_seconds: float = 0

    def record_status(self, status: int | None, now_seconds: float) -> None:
        """Start a probation after repeated failures. Each further failure after one doubles its duration."""
        if status in SUCCESS_STATUSES:
            self.consecutive_failure_count = 0
        elif now_seconds >= self.probation_end_seconds:
            self.consecutive_failure_count += 1
            if (exponent := self.consecutive_failure_count - PROBATION_FAILURE_COUNT) >= 0:
                seconds = PROBATION_SECONDS_BY_STATUS.get(status, DEFAULT_PROBATION_SECONDS) * 2**exponent
                self.probation_end_seconds = now_seconds + min(seconds, MAX_PROBATION_SECONDS)


class Topic:
    """A simulated topic. Durations are in simulated seconds, of which `speed` pass per real second."""

    def __init__(self, key: str, *, speed: float = 1, seed: int | None = None) -> None:
        self.subscriptions: list[Subscription] = []
        self.drops_all_events = False
        self.duplicate_probability = 0.0
        self.max_delivery_delay_seconds = 0.0
        """Upper bound of a random delay before each delivery, which reorders events."""
        self.published: list[CloudEvent] = []
        self.attempts: list[DeliveryAttempt] = []
        self.dead_letters: list[DeadLetter] = []
        self._key, self._speed, self._rng = key, speed, Random(seed)
        self._health_by_subscription = defaultdict[str, _EndpointHealth](_EndpointHealth)
        self._tasks: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def serve_endpoint(self, port: int = 0) -> AsyncIterator[str]:
        """Serve the topic on loopback, and yield its endpoint URL. A `port` of 0 selects a free port."""
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_post("/api/events", self._handle_publish)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as self._session:
            try:
                await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
                yield f"http://127.0.0.1:{runner.addresses[0][1]}/api/events"
            finally:
                await runner.cleanup()
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    async def wait_until_idle(self) -> None:
        """Wait until all published events, and any that they trigger, are delivered or dead-lettered."""
        while self._tasks:
            await asyncio.gather(*self._tasks)
            await asyncio.sleep(0)

    async def _handle_publish(self, request: web.Request) -> web.Response:
        if request.headers.get("aeg-sas-key") != self._key:
            return _build_error_response(401, "Unauthorized", "The key is not this topic's.")
        try:
            events = _parse_events(request.content_type, await request.read())
        except ValueError as error:
            return _build_error_response(400, "BadRequest", str(error))
        self.published += events
        for event in [] if self.drops_all_events else events:
            for subscription in self.subscriptions:
                if event["type"].lower() in map(str.lower, subscription.event_types):
                    for _ in range(1 + (self._rng.random() < self.duplicate_probability)):
                        self._start_task(self._deliver_event(subscription, event))
        return web.Response()

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _deliver_event(self, subscription: Subscription, event: CloudEvent) -> None:
        # `age_seconds` is computed from the schedule, so that machine load cannot change the outcome.
        age_seconds = self._rng.uniform(0, self.max_delivery_delay_seconds)
        await asyncio.sleep(age_seconds / self._speed)
        for attempt_count, delay_seconds in enumerate(
            chain(RETRY_DELAYS_SECONDS, repeat(MAX_RETRY_DELAY_SECONDS)), 1
        ):
            status, is_timed_out = await self._attempt_delivery(subscription, event, attempt_count - 1)
            if status in SUCCESS_STATUSES:
                return
            jittered_delay_seconds = delay_seconds * self._rng.uniform(1, 1.1)
            age_seconds += jittered_delay_seconds + (TIMEOUT_SECONDS if is_timed_out else 0)
            if reason := _get_dead_letter_reason(subscription, status, attempt_count, age_seconds):
                self.dead_letters.append(DeadLetter(subscription.name, event, reason, attempt_count))
                return
            await asyncio.sleep(jittered_delay_seconds / self._speed)

    async def _attempt_delivery(
        self, subscription: Subscription, event: CloudEvent, delivery_count: int
    ) -> tuple[int | None, bool]:
        """Return the response's status and whether it timed out. A probation fails it with no request."""
        health, loop = self._health_by_subscription[subscription.name], asyncio.get_running_loop()
        if loop.time() * self._speed < health.probation_end_seconds:
            self.attempts.append(DeliveryAttempt(subscription.name, event, None, is_skipped=True))
            return None, False
        # A timed-out request is not cancelled: the function continues while its event is redelivered.
        post_task = self._start_task(self._post_event(subscription, event, delivery_count))
        await asyncio.wait([post_task], timeout=TIMEOUT_SECONDS / self._speed)
        status = post_task.result() if post_task.done() else None
        self.attempts.append(DeliveryAttempt(subscription.name, event, status))
        health.record_status(status, loop.time() * self._speed)
        return status, not post_task.done()

    async def _post_event(
        self, subscription: Subscription, event: CloudEvent, delivery_count: int
    ) -> int | None:
        headers = {
            "Content-Type": "application/cloudevents+json; charset=utf-8",
            "aeg-event-type": "Notification",
            "aeg-subscription-name": subscription.name.upper(),
            "aeg-delivery-count": str(delivery_count),
        }
        try:
            async with self._session.post(
                subscription.url, data=json.dumps(event), headers=headers
            ) as response:
                return response.status
        except aiohttp.ClientError, TimeoutError:
            return None


def _get_dead_letter_reason(
    subscription: Subscription, status: int | None, attempt_count: int, age_seconds: float
) -> str | None:
    if status in NON_RETRYABLE_STATUSES:
        return "UndeliverableDueToClientError"
    if attempt_count >= subscription.max_attempts:
        return "MaxDeliveryAttemptsExceeded"
    return "TimeToLiveExceeded" if age_seconds > subscription.time_to_live_minutes * 60 else None


def _parse_events(content_type: str, body: bytes) -> list[CloudEvent]:
    """Return the CloudEvents in `body`. Raise ValueError for the entire batch if any is invalid."""
    parsed = json.loads(body)
    events = {"application/cloudevents+json": [parsed], "application/cloudevents-batch+json": parsed}.get(
        content_type
    )
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        raise ValueError("This topic takes CloudEvents, under one of their two content types.")
    for event in events:
        if event.get("specversion") != "1.0":
            raise ValueError("specversion must be 1.0.")
        for name in _REQUIRED_ATTRIBUTES:
            if not event.get(name) or not isinstance(event[name], str):
                raise ValueError(f"{name} must be a string that is not empty.")
    return events


def _build_error_response(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"error": {"code": code, "message": message}}, status=status)
