"""Tests of the Event Grid simulator, through Microsoft's publisher client."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from azure.core.credentials import AzureKeyCredential
from azure.core.exceptions import HttpResponseError
from azure.core.messaging import CloudEvent
from azure.eventgrid import EventGridEvent
from azure.eventgrid.aio import EventGridPublisherClient

from simulators import eventgrid
from simulators.eventgrid import Subscription, Topic

KEY = "key"


def build_event(id="1", type="sold", data=None):
    return CloudEvent("shop", type, id=id, data=data or {"name": "قهوة"})


@pytest.fixture
async def grid(monkeypatch):
    """Yield a topic that simulates a day in 0.1 s, with a timeout long enough for real requests."""
    monkeypatch.setattr(eventgrid, "TIMEOUT_SECONDS", 10**8)
    grid = SimpleNamespace(topic=Topic(KEY, speed=10**6, seed=1), received=[], statuses=[], hold=None)

    async def receive_event(request):
        grid.received.append((request.path, request.headers["aeg-delivery-count"], await request.json()))
        if grid.hold and len(grid.received) == 1:
            await grid.hold.wait()
        return web.Response(status=grid.statuses.pop(0) if grid.statuses else 202)

    def add_subscription(name="sales", types=("sold",), **retry_options):
        grid.topic.subscriptions.append(
            Subscription(name, str(server.make_url(name)), types, **retry_options)
        )

    async def publish_events(*events, key=KEY):
        async with EventGridPublisherClient(url, AzureKeyCredential(key)) as publisher:
            await publisher.send(list(events))

    app = web.Application()
    app.router.add_post("/{name}", receive_event)
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(TestServer(app))
        url = await stack.enter_async_context(grid.topic.serve_endpoint())
        grid.subscribe, grid.publish = add_subscription, publish_events
        yield grid


async def test_each_subscription_gets_its_own_types_one_event_at_a_time(grid):
    grid.subscribe("sales", ["sold"])
    grid.subscribe("all", ["SOLD", "returned"])
    await grid.publish(build_event("1"), build_event("2", "returned"), build_event("3", "counted"))
    await grid.topic.wait_until_idle()

    assert sorted((path, body["id"]) for path, _, body in grid.received) == [
        ("/all", "1"),
        ("/all", "2"),
        ("/sales", "1"),
    ]
    assert grid.received[0][2]["data"] == {"name": "قهوة"}


async def test_a_failure_is_retried_until_it_is_acknowledged(grid):
    grid.subscribe()
    grid.statuses = [500, 503, 429]
    await grid.publish(build_event())
    await grid.topic.wait_until_idle()

    assert [count for _, count, _ in grid.received] == ["0", "1", "2", "3"]
    assert not grid.topic.dead_letters


@pytest.mark.parametrize(
    ("status", "retry_options", "reason", "attempt_count"),
    [
        (400, {}, "UndeliverableDueToClientError", 1),
        (403, {}, "UndeliverableDueToClientError", 1),
        (413, {}, "UndeliverableDueToClientError", 1),
        (500, {"max_attempts": 3}, "MaxDeliveryAttemptsExceeded", 3),
        (500, {"time_to_live_minutes": 30}, "TimeToLiveExceeded", 6),
        (500, {"time_to_live_minutes": 20 * 60}, "TimeToLiveExceeded", 10),
    ],
)
async def test_an_event_that_cannot_be_delivered_is_dead_lettered(
    grid, status, retry_options, reason, attempt_count
):
    grid.subscribe(**retry_options)
    grid.statuses = [status] * 30
    await grid.publish(build_event())
    await grid.topic.wait_until_idle()

    [dead_letter] = grid.topic.dead_letters
    assert (dead_letter.event["id"], dead_letter.reason, dead_letter.attempt_count) == (
        "1",
        reason,
        attempt_count,
    )
    assert len(grid.received) == attempt_count


async def test_a_timed_out_call_continues_while_its_event_is_redelivered(grid, monkeypatch):
    monkeypatch.setattr(eventgrid, "TIMEOUT_SECONDS", 50_000)
    grid.subscribe(time_to_live_minutes=10**6)
    grid.hold = asyncio.Event()
    await grid.publish(build_event())
    while not any(attempt.status for attempt in grid.topic.attempts):
        await asyncio.sleep(0.01)

    idle_task = asyncio.create_task(grid.topic.wait_until_idle())
    assert not (await asyncio.wait([idle_task], timeout=0.02))[0]
    grid.hold.set()
    await idle_task
    assert (grid.topic.attempts[0].status, grid.topic.attempts[-1].status) == (None, 202)


@pytest.mark.parametrize(("failure_count", "expected_status"), [(9, 202), (10, None)])
async def test_repeated_failures_delay_a_subscriptions_new_events(
    grid, monkeypatch, failure_count, expected_status
):
    monkeypatch.setattr(eventgrid, "DEFAULT_PROBATION_SECONDS", 10**8)
    monkeypatch.setattr(eventgrid, "MAX_PROBATION_SECONDS", 10**8)
    grid.subscribe("failing", ["sold", "returned"], max_attempts=1)
    grid.subscribe("healthy", ["returned"])
    grid.statuses = [500] * failure_count
    await grid.publish(*(build_event(str(number)) for number in range(failure_count)))
    await grid.topic.wait_until_idle()
    await grid.publish(build_event("new", "returned"))
    await grid.topic.wait_until_idle()

    statuses = {attempt.subscription: attempt.status for attempt in grid.topic.attempts[failure_count:]}
    assert statuses == {"failing": expected_status, "healthy": 202}


async def test_deliveries_resume_after_a_probation(grid):
    grid.subscribe()
    grid.statuses = [500] * 12
    await grid.publish(*(build_event(str(number)) for number in range(12)))
    await grid.topic.wait_until_idle()

    assert sum(attempt.status == 202 for attempt in grid.topic.attempts) == 12


async def test_events_are_duplicated_and_reordered_but_none_is_lost(grid):
    grid.subscribe()
    grid.topic.duplicate_probability, grid.topic.max_delivery_delay_seconds = 0.5, 80_000
    await grid.publish(*(build_event(str(number)) for number in range(20)))
    await grid.topic.wait_until_idle()

    received_ids = [int(body["id"]) for _, _, body in grid.received]
    assert set(received_ids) == set(range(20))
    assert len(received_ids) > 20
    assert received_ids != sorted(received_ids)


async def test_drops_all_events_accepts_events_without_delivering_them(grid):
    grid.subscribe()
    grid.topic.drops_all_events = True
    await grid.publish(build_event())
    await grid.topic.wait_until_idle()

    assert (len(grid.topic.published), grid.received, grid.topic.dead_letters) == (1, [], [])


@pytest.mark.parametrize(
    ("events", "key", "status"),
    [
        ([build_event()], "another", 401),
        ([build_event(data={"body": "x" * 2**20})], KEY, 413),
        ([build_event(), build_event(type="")], KEY, 400),
        ([EventGridEvent("subject", "sold", {}, "1")], KEY, 400),
    ],
    ids=["wrong key", "too large", "no type", "another schema"],
)
async def test_an_invalid_publish_rejects_the_entire_batch(grid, events, key, status):
    with pytest.raises(HttpResponseError) as raised:
        await grid.publish(*events, key=key)
    assert (raised.value.status_code, grid.topic.published) == (status, [])
