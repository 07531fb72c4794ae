"""Transports for the simulator: in memory, loopback TCP and pseudo-terminal."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import cast, override

from simulators.register.machine import Machine
from simulators.register.wire import RegisterSimulator

_OFD_INTERVAL_S = 1


class MemoryPort:
    """A driver port without I/O. It waits through `sleep`, so it can run on virtual time."""

    def __init__(
        self, simulator: RegisterSimulator, sleep: Callable[[float], Awaitable[None]] = asyncio.sleep
    ) -> None:
        self._simulator = simulator
        self._sleep = sleep

    async def transfer(self, data: bytes, timeout_s: float) -> bytes:
        output = self._simulator.receive(data)
        if output or not timeout_s:
            return output
        delay_s = self._simulator.get_response_delay_s()
        await self._sleep(timeout_s if delay_s is None else min(timeout_s, delay_s))
        return self._simulator.receive(b"")


class _SimulatorProtocol(asyncio.Protocol):
    """Connects a byte stream to the simulator. A new connection closes the previous one."""

    def __init__(self, simulator: RegisterSimulator) -> None:
        self.write: Callable[[bytes], object] | None = None
        self._simulator = simulator
        self._transport: asyncio.BaseTransport | None = None
        self._timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.disconnect()
        self._transport = transport
        self.write = cast(asyncio.Transport, transport).write

    @override
    def data_received(self, data: bytes) -> None:
        output = self._simulator.receive(data)
        if output and self.write and not (self._transport and self._transport.is_closing()):
            self.write(output)
        if self._timer:
            self._timer.cancel()
        if (delay_s := self._simulator.get_response_delay_s()) is not None:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.data_received, b"")

    def disconnect(self) -> None:
        self.write = None
        if self._transport:
            self._transport.close()


@asynccontextmanager
async def serve_tcp(simulator: RegisterSimulator, port: int = 0) -> AsyncIterator[str]:
    """Yield the socket:// address."""
    protocol = _SimulatorProtocol(simulator)
    server = await asyncio.get_running_loop().create_server(lambda: protocol, "127.0.0.1", port)
    try:
        async with run_ofd_sender(simulator.machine):
            yield f"socket://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        protocol.disconnect()


@asynccontextmanager
async def serve_pty(simulator: RegisterSimulator) -> AsyncIterator[str]:
    """Yield the path of a serial device. Windows has no pseudo-terminals."""
    import tty

    master_fd, slave_fd = os.openpty()
    tty.setraw(slave_fd)
    loop, protocol = asyncio.get_running_loop(), _SimulatorProtocol(simulator)
    protocol.write = lambda output: os.write(master_fd, output)
    loop.add_reader(master_fd, lambda: protocol.data_received(os.read(master_fd, 4096)))
    try:
        async with run_ofd_sender(simulator.machine):
            yield os.ttyname(slave_fd)
    finally:
        protocol.disconnect()
        loop.remove_reader(master_fd)
        os.close(master_fd)
        os.close(slave_fd)


@asynccontextmanager
async def run_ofd_sender(machine: Machine) -> AsyncIterator[None]:
    async def send_periodically() -> None:
        while True:
            await asyncio.sleep(_OFD_INTERVAL_S)
            machine.send_to_ofd()

    task = asyncio.create_task(send_periodically())
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
