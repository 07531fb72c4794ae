"""Tests of a host that is rolled back together with its checkpoint file, which only its agents can prove."""

import asyncio
import os
import shutil
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from domain.device_history import HistoryCursor
from domain.edge_protocol import Heartbeat
from services import agent_checkpoint, arrivals, shops
from services.accounts import ApiKey
from services.lost_interval import LostInterval, record_lost_interval
from services.maintenance.restore import accept_restored_store
from tests.domain.russia.sales import build_sale_json
from tests.edge_agent.shop.harness import connect_pos
from tests.restore.support import list_booked_numbers, list_error_codes, run_cli
from tests.simulation.programs import RestartableProcess
from tests.support.harness import TENANT
from tests.support.processes import read_sandbox_tenant
from tests.support.samples import ISSUED_AT
from tests.web.api.test_edge_intake import INSTALLATION_ID, ShopClient, make_fiscal_doc, make_upload

MASTER_KEY, DEVICE, INSTALLATION = b"master key", "device", UUID(INSTALLATION_ID)


def build_device_key(device, environment="SANDBOX"):
    return ApiKey("hash", TENANT, environment, device)


async def send_heartbeat(harness, device="shop-1", synced_through=0, environment="SANDBOX"):
    now = harness.clock()
    heartbeat = Heartbeat(
        installation=INSTALLATION,
        sent_at=now,
        last_sequence=synced_through,
        synced_through=synced_through,
        backlog=0,
        dead_letters=0,
        health="healthy",
        register="",
    )
    return await shops.record_heartbeat(
        harness.store.records, build_device_key(device, environment), heartbeat, now
    )


async def is_proof(records, cursor, device=DEVICE):
    await agent_checkpoint.record_unknown_cursor(records, [b"newer key", MASTER_KEY], device, cursor)
    is_behind = await agent_checkpoint.is_behind_agents(records)
    await records.put_record("store", "behind", b"")
    return is_behind


def expire_agent_timeout(monkeypatch):
    deadline = time.monotonic() + agent_checkpoint.AGENT_TIMEOUT.total_seconds()
    monkeypatch.setattr(agent_checkpoint, "monotonic", lambda: deadline)


async def test_only_a_cursor_that_the_store_signed_since_its_last_restore_is_proof(harness):
    records = harness.store.records
    cursor = await agent_checkpoint.sign_cursor(records, MASTER_KEY, DEVICE, HistoryCursor(7, "page"))
    assert await is_proof(records, cursor)
    assert not await is_proof(records, cursor, "another device")
    for fingerprint in ("", "page", "page:0:" + "0" * 32, "page:ы:ы"):
        assert not await is_proof(records, HistoryCursor(7, fingerprint))
    assert not await is_proof(records, HistoryCursor(8, cursor.fingerprint))
    await record_lost_interval(records, harness.clock())
    assert not await is_proof(records, cursor)


@pytest.mark.parametrize(
    ("downtime_minutes", "agent_silence_minutes", "has_checkpoint", "is_wait_expected"),
    [(10, 0, True, True), (1, 0, True, False), (10, 5, True, False), (10, 0, False, False)],
)
async def test_a_host_waits_only_after_a_long_downtime_for_agents_that_were_online(
    harness, downtime_minutes, agent_silence_minutes, has_checkpoint, is_wait_expected
):
    await send_heartbeat(harness)
    harness.clock.advance(minutes=agent_silence_minutes)
    checkpoint_time = harness.clock() if has_checkpoint else None
    harness.clock.advance(minutes=downtime_minutes)
    await agent_checkpoint.AgentWait(harness.store.records, harness.clock).start(checkpoint_time)
    assert (
        await LostInterval(harness.store.records, harness.clock).is_awaiting_agents("SANDBOX")
        == is_wait_expected
    )


@pytest.mark.parametrize("has_gap", [False, True])
async def test_the_wait_ends_when_every_agent_reports_no_gap_or_at_the_timeout(harness, monkeypatch, has_gap):
    wait = agent_checkpoint.AgentWait(harness.store.records, harness.clock)
    interval = LostInterval(harness.store.records, harness.clock)

    async def is_waiting():
        await wait.end_if_confirmed()
        return await interval.is_awaiting_agents("SANDBOX")

    for device in ("shop-1", "shop-2"):
        await send_heartbeat(harness, device)
    harness.clock.advance(hours=1)
    await wait.start(harness.clock() - timedelta(hours=1))
    await send_heartbeat(harness, "shop-1")
    assert await is_waiting()
    await send_heartbeat(harness, "shop-2", synced_through=int(has_gap))
    assert await is_waiting() == has_gap
    expire_agent_timeout(monkeypatch)
    assert not await is_waiting()


@pytest.mark.parametrize("has_production_agent", [False, True])
async def test_a_silent_sandbox_agent_does_not_delay_production(harness, has_production_agent):
    wait = agent_checkpoint.AgentWait(harness.store.records, harness.clock)
    interval = LostInterval(harness.store.records, harness.clock)
    await send_heartbeat(harness)
    if has_production_agent:
        await send_heartbeat(harness, "shop-2", environment="PRODUCTION")
    harness.clock.advance(hours=1)
    await wait.start(harness.clock() - timedelta(hours=1))
    await wait.end_if_confirmed()
    assert await interval.is_awaiting_agents("PRODUCTION") == has_production_agent
    await send_heartbeat(harness, "shop-2", environment="PRODUCTION")
    await wait.end_if_confirmed()
    assert not await interval.is_awaiting_agents("PRODUCTION")
    assert await interval.is_awaiting_agents("SANDBOX")


@pytest.mark.parametrize("step_hours", [-3, 3])
async def test_a_step_of_the_clock_neither_extends_nor_ends_the_wait(harness, monkeypatch, step_hours):
    wait = agent_checkpoint.AgentWait(harness.store.records, harness.clock)
    interval = LostInterval(harness.store.records, harness.clock)
    await send_heartbeat(harness)
    harness.clock.advance(hours=4)
    await wait.start(harness.clock() - timedelta(hours=4))
    harness.clock.advance(hours=step_hours)
    await wait.end_if_confirmed()
    assert await interval.is_awaiting_agents("SANDBOX")
    expire_agent_timeout(monkeypatch)
    await wait.end_if_confirmed()
    assert not await interval.is_awaiting_agents("SANDBOX")


@pytest.mark.parametrize("is_damaged_at_start", [False, True])
async def test_a_damaged_shop_record_does_not_stop_the_host(harness, monkeypatch, is_damaged_at_start):
    records = harness.store.records
    wait = agent_checkpoint.AgentWait(records, harness.clock)
    await send_heartbeat(harness)
    harness.clock.advance(hours=1)
    if not is_damaged_at_start:
        await wait.start(harness.clock() - timedelta(hours=1))
    await records.put_record("shop", *await records.list_record_keys("shop"), b"z")
    if is_damaged_at_start:
        await wait.start(harness.clock() - timedelta(hours=1))
    expire_agent_timeout(monkeypatch)
    await wait.end_if_confirmed()
    assert not await LostInterval(records, harness.clock).is_awaiting_agents("SANDBOX")


async def test_a_cursor_is_proof_only_until_restored_has_run_on_any_clock(harness):
    records = harness.store.records
    await record_lost_interval(records, harness.clock() + timedelta(days=30))
    cursor = await agent_checkpoint.sign_cursor(records, MASTER_KEY, DEVICE, HistoryCursor(7, "page"))
    await agent_checkpoint.record_unknown_cursor(records, [MASTER_KEY], DEVICE, cursor)
    for _ in range(2):
        await accept_restored_store(harness.services, "the operator", has_separate_intake=False)
    assert not await is_proof(records, cursor)
    new_cursor = await agent_checkpoint.sign_cursor(records, MASTER_KEY, DEVICE, HistoryCursor(7, "page"))
    assert await is_proof(records, new_cursor)


async def test_a_pruned_range_that_a_restore_asked_for_again_is_not_missing_for_ever(harness):
    records, key = harness.store.records, build_device_key("shop-1")
    await arrivals.record_arrivals(records, key, INSTALLATION, [1, 2, 3, 5])
    await arrivals.request_reupload_except(records, arrivals.SequenceIndex())
    assert (await send_heartbeat(harness, synced_through=5)).missing == [(1, 5)]
    await arrivals.record_arrivals(records, key, INSTALLATION, [5])
    for _ in range(arrivals.REUPLOAD_HEARTBEAT_COUNT + 1):
        assert (await send_heartbeat(harness, synced_through=5)).missing == [(1, 4)]
    assert (await send_heartbeat(harness, synced_through=5)).missing == [(4, 4)]


@pytest.mark.slow
async def test_an_agent_stops_a_host_that_was_rolled_back_with_its_checkpoint(host, tmp_path):
    server = RestartableProcess(tmp_path / "machine", "data", "serve", "--sandbox", "--workers", "2")
    server.environment["FISCALFLOW_SIMULATOR"] = os.environ["FISCALFLOW_SIMULATOR"]
    host.data, agent = server.data_directory, None

    async def post_sale(key):
        async with connect_pos(agent.url) as pos:
            await pos.post_sale(key, build_sale_json())
            await pos.post("buffer/sync")

    async def wait_for_receipts(count):
        await host.wait_for_response("/api/v1/receipts", lambda _, page: len(page["receipts"]) == count)

    try:
        await server.start()
        host.url = server.url
        flags = "--sandbox", "--cloud", server.url, "--key", read_sandbox_tenant(host.data)["edge_key"]
        agent = RestartableProcess(tmp_path / "shop", "agent", "edge", "run", *flags)
        agent.environment["FISCALFLOW_EDGE_BREAKER_OPEN_SECONDS"] = "1"
        await agent.start()
        await post_sale("before")
        await host.wait_for_response("/api/v1/shops", lambda _, body: body["shops"])
        await server.kill()
        shutil.copytree("machine", "snapshot")
        await server.start()
        await post_sale("lost")
        await wait_for_receipts(2)
        assert (await host.post_invoice("LOST", ISSUED_AT))["status"] == "CLEARED"
        await agent.kill()
        await server.kill()

        shutil.rmtree("machine")
        shutil.copytree("snapshot", "machine")
        set_snapshot_age(host.data, tmp_path / "machine" / "state")
        await server.start()
        response = await host.post_invoice("LOST", ISSUED_AT, {"Prefer": "respond-async"})
        assert (response["status"], response["hash"]) == ("CREATED", None)
        await agent.start()
        async with asyncio.timeout(30):
            while server.is_running:
                await asyncio.sleep(0.1)
        with pytest.raises(RuntimeError, match=r"older copy.*edge agent.*fiscalflow restored"):
            await server.start()

        await run_cli("restored", "--data", host.data)
        await server.start()
        await post_sale("after")
        assert list_error_codes(await host.post_invoice("LOST", ISSUED_AT)) == ["RESTORED"]
        await wait_for_receipts(3)
        assert server.is_running
    finally:
        await asyncio.gather(*(program.kill() for program in (server, agent) if program))
    assert list_booked_numbers(host.zatca) == ["LOST"]
    assert server.find_tracebacks() == []


def set_snapshot_age(data_directory, state_directory):
    """Make the snapshot an hour old."""
    timestamp = time.time() - 3600
    for path in state_directory.rglob("*.json"):
        os.utime(path, (timestamp, timestamp))
    with closing(sqlite3.connect(data_directory / "fiscalflow.db", autocommit=True)) as connection:
        sql = "UPDATE records SET value = CAST(json_set(CAST(value AS TEXT), '$.last_seen', ?) AS BLOB)"
        cursor = connection.execute(
            f"{sql} WHERE kind = 'shop'", (datetime.fromtimestamp(timestamp, UTC).isoformat(),)
        )
        assert cursor.rowcount == 1


@pytest.mark.parametrize(("has_separate_intake", "expected_ranges"), [(False, [(2, 2)]), (True, [(2, 3)])])
async def test_a_restore_asks_a_shop_for_what_the_streams_may_lack(
    harness, has_separate_intake, expected_ranges
):
    """Sale 2 lacks its signature. Sale 3 has arrived and has no stream, as after a restore of Cosmos DB."""
    shop = ShopClient(
        harness, await harness.services.accounts.keys.issue_key(TENANT, "SANDBOX", device="shop-1")
    )
    await shop.send_uploads(make_upload(1, make_fiscal_doc(), ofd_acknowledged=True), make_upload(2))
    await harness.run_due_work()
    await arrivals.record_arrivals(harness.store.records, build_device_key("shop-1"), INSTALLATION, [3])

    await accept_restored_store(harness.services, "operator", has_separate_intake=has_separate_intake)

    assert (await send_heartbeat(harness, synced_through=3)).missing == expected_ranges
