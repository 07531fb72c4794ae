"""Tests of the simulator's HTTP server, control routes and data directory."""

import asyncio
import io
import json
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import aiohttp
import pytest

from simulators.authorities import Authorities
from simulators.server import MAX_BODY_BYTES, serve_simulator
from simulators.store import FILE_NAME, StoreError
from simulators.wire import Request
from tests.simulators.saudi_unit import NOW, UnitClient
from tests.support.paths import PROJECT_ROOT

BOOK_THEN_KILL_SCRIPT = """
import json, os, pathlib, signal, sys
from simulators.authorities import Authorities
from tests.simulators.saudi_unit import NOW, UnitClient
authorities = Authorities(pathlib.Path(sys.argv[1]), lambda: NOW)
unit = UnitClient(authorities).submit_csr().obtain_production_credentials()
authorities.clock.advance(3600)
cleared = unit.clear_invoice(unit.build_standard()).json()["clearedInvoice"]
print(json.dumps([authorities.zatca.ca.fingerprint, unit.credentials, cleared]), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def call_control_route(authorities, method, path, content=None, **query):
    return authorities.handle(Request(method, path, {}, json.dumps(content).encode(), query))


async def send_request(url, request, **options):
    async with (
        aiohttp.ClientSession() as session,
        session.post(
            url + request.path, headers=request.headers, data=io.BytesIO(request.body), **options
        ) as response,
    ):
        return response.status


async def test_lose_answer_aborts_the_connection_after_booking(authorities, unit):
    request = unit.build_clearance_request(unit.build_standard())
    authorities.zatca.inject("lose_answer")
    async with serve_simulator(authorities) as url:
        with pytest.raises(aiohttp.ClientConnectionError):
            await send_request(url, request)
        assert await send_request(url, request, expect100=True) == 208


async def test_a_delayed_request_does_not_block_other_requests_shutdown_or_restart(authorities, unit):
    request = unit.build_clearance_request(unit.build_standard())
    authorities.zatca.inject("delay", seconds=3600)
    async with serve_simulator(authorities) as url:
        delayed_task = asyncio.create_task(send_request(url, request))
        while not authorities.zatca.calls():
            await asyncio.sleep(0.005)
        assert await send_request(url, request) == 208
        assert not delayed_task.done()
    with pytest.raises(aiohttp.ClientConnectionError):
        await delayed_task
    authorities.zatca.inject("delay", seconds=0.01)
    async with serve_simulator(authorities, int(url.rpartition(":")[2])):
        assert await send_request(url, request) == 208


async def test_bodies_are_read_up_to_the_limit(authorities):
    async with serve_simulator(authorities) as url:
        assert await send_request(url, Request("POST", "/zatca/compliance", {}, bytes(MAX_BODY_BYTES))) == 406
        oversized_request = Request("POST", "/zatca/compliance", {}, bytes(MAX_BODY_BYTES + 1))
        assert await send_request(url, oversized_request, expect100=True) == 413


def test_state_persists_after_sigkill(tmp_path):
    command = [sys.executable, "-c", BOOK_THEN_KILL_SCRIPT, str(tmp_path / "new")]
    result = subprocess.run(command, capture_output=True, cwd=PROJECT_ROOT, check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    with closing(Authorities(tmp_path / "new", lambda: NOW)) as authorities:
        unit = UnitClient(authorities)
        fingerprint, unit.credentials, cleared_invoice = json.loads(result.stdout)
        assert call_control_route(authorities, "GET", "/health").json() == {"status": "ok", "id": fingerprint}
        assert authorities.clock().hour == NOW.hour + 1
        duplicate_response = unit.clear_invoice(unit.build_standard())
        assert (duplicate_response.status, duplicate_response.json()["clearedInvoice"]) == (
            208,
            cleared_invoice,
        )
        assert (len(authorities.zatca.ledger()), len(authorities.zatca.calls())) == (1, 2)


def test_a_newer_or_invalid_store_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="version 99"):
        Authorities(tmp_path)
    (tmp_path / FILE_NAME).write_text("Something else altogether. " * 10)
    with pytest.raises(StoreError, match="not a database"):
        Authorities(tmp_path)


def test_a_seed_makes_keys_and_secrets_deterministic():
    def get_credentials(seed):
        with closing(Authorities(clock=lambda: NOW, seed=seed)) as authorities:
            return UnitClient(authorities).submit_csr().credentials

    assert get_credentials(1) == get_credentials(1) != get_credentials(2)
    assert get_credentials(None) != get_credentials(None)


def test_faults_ledger_calls_and_clock_are_controlled_over_http(authorities, unit):
    faults_path = "/control/zatca/faults"
    call_control_route(authorities, "POST", faults_path, {"kind": "throttle", "times": 3, "retry_after": 2})
    assert unit.clear_invoice(unit.build_standard()).status == 429
    assert call_control_route(authorities, "GET", faults_path).json() == {
        "faults": [{"kind": "throttle", "times": 2, "retry_after": 2}]
    }
    assert call_control_route(authorities, "DELETE", faults_path).json() == {"faults": []}
    clock_state = call_control_route(authorities, "POST", "/control/clock", {"advance_seconds": 60}).json()
    assert clock_state == {"now": "2026-03-01T09:01:00+00:00", "offset_seconds": 60}
    unit.clear_invoice(unit.build_standard())
    (booking,) = call_control_route(authorities, "GET", "/control/zatca/ledger").json()["bookings"]
    assert booking["booked_at"] == clock_state["now"]
    (call,) = call_control_route(authorities, "GET", "/control/zatca/calls", skip="1").json()["calls"]
    assert call["booked"]


@pytest.mark.parametrize(
    ("path", "content", "status", "expected_text"),
    [
        ("zatca/faults", [], 422, "JSON object"),
        ("zatca/faults", {}, 422, "kind"),
        ("zatca/faults", {"kind": "explode"}, 422, "lose_answer"),
        ("zatca/faults", {"kind": "down", "times": 0}, 422, "times"),
        ("zatca/faults", {"kind": "down", "seconds": 3}, 422, "seconds"),
        ("zatca/faults", {"kind": "down", "self": 3}, 422, "self"),
        ("zatca/faults", {"kind": "delay"}, 422, "seconds"),
        ("zatca/faults", {"kind": "status", "status": 99}, 422, "status"),
        ("clock", {"advance_seconds": -1}, 422, "forward"),
        ("clock", {"advance_seconds": 1e30}, 422, "100 years"),
        ("clock", {"seconds": 1}, 422, "advance_seconds"),
        ("zatca/ledger", {}, 405, "GET"),
        ("nothing", {}, 404, "/control/clock"),
    ],
)
def test_bad_control_input_names_its_cause(authorities, path, content, status, expected_text):
    response = call_control_route(authorities, "POST", f"/control/{path}", content)
    assert response.status == status
    assert expected_text in response.json()["detail"]
    assert authorities.zatca.faults() == []
