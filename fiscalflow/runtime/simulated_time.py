"""Synchronizes the clock of a host, and of commands on its data directory, with the simulator's.

If only the simulator's clock advanced, its duplicate detection would expire while the host still
relied on it.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from adapters.transport import Transport, TransportError
from fiscalflow.runtime.settings import Settings
from fiscalflow.runtime.wiring import utc_now
from handlers.ports import Clock
from simulators.clock import read_clock_offset

POLL_INTERVAL_SECONDS = 0.2


@asynccontextmanager
async def open_simulator_clock(simulator: str, transport: Transport) -> AsyncIterator[Clock]:
    offset = timedelta()

    async def refresh_offset() -> bool:
        """Update `offset`. Return False if the server at `simulator` has no clock endpoint."""
        nonlocal offset
        try:
            with suppress(TransportError):
                response = await transport.send_request(
                    "GET", f"{simulator.rstrip('/')}/control/clock", {}, None, 2
                )
                offset = max(offset, timedelta(seconds=json.loads(response.body)["offset_seconds"]))
        except ValueError, LookupError, TypeError:
            return False
        return True

    async def poll_offset(has_clock: bool) -> None:
        while has_clock:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await refresh_offset()

    poll_task = asyncio.create_task(poll_offset(await refresh_offset()))
    try:
        yield lambda: utc_now() + offset
    finally:
        poll_task.cancel()


@asynccontextmanager
async def open_host_clock(settings: Settings, transport: Transport) -> AsyncIterator[Clock]:
    """Yield the clock of the data directory's server: real time, unless it uses a simulator."""
    simulator, sandbox_file = settings.simulator, settings.data / "sandbox.json"
    offset = None if simulator else read_clock_offset(settings.data / "simulator")
    if not simulator and offset is None and sandbox_file.exists():
        simulator = json.loads(sandbox_file.read_bytes())["simulator"]
    if simulator:
        async with open_simulator_clock(simulator, transport) as clock:
            yield clock
    else:
        yield lambda: utc_now() + (offset or timedelta())
