"""The byte stream that a driver uses, and its implementation for a serial port or a socket:// address."""

import asyncio
import errno
import hashlib
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self
from urllib.parse import urlsplit

import filelock
import serial

_POLL_INTERVAL_S = 0.05
_WRITE_TIMEOUT_S = 3
_MAX_READ_BYTES = 4096


class Port(Protocol):
    async def transfer(self, data: bytes, timeout_s: float) -> bytes:
        """Write `data`, then return the received bytes as soon as there are any.

        Returns b"" if nothing arrives within `timeout_s`. Raises OSError if the connection fails, and
        tries to reconnect on the next call.
        """


class PortInUse(Exception):
    pass


class SerialPort:
    """Acquires the lock immediately and connects on first use, so the register may be powered on later."""

    def __init__(self, address: str, baudrate: int = 115200) -> None:
        self._is_tcp = "://" in address
        lock_key = (
            _parse_host_and_port(address) if self._is_tcp else os.path.normcase(os.path.realpath(address))
        )
        # `exclusive` also locks the device itself, against programs that do not use the named lock.
        self._serial = serial.serial_for_url(
            address,
            baudrate,
            timeout=_POLL_INTERVAL_S,
            write_timeout=_WRITE_TIMEOUT_S,
            exclusive=True,
            do_not_open=True,
        )
        self._release_lock = lock_register(lock_key, address)
        self._closing = threading.Event()
        self._executor = ThreadPoolExecutor(1, "register-port")

    async def transfer(self, data: bytes, timeout_s: float) -> bytes:
        if self._closing.is_set():
            raise OSError("the port has been closed")
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, self._transfer_blocking, data, timeout_s
        )

    async def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            await asyncio.get_running_loop().run_in_executor(self._executor, self._serial.close)
            self._executor.shutdown()
            self._release_lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _transfer_blocking(self, data: bytes, timeout_s: float) -> bytes:
        try:
            if not self._serial.is_open:
                self._open_port()
            if data:
                self._serial.write(data)
            return self._read_available(timeout_s) if timeout_s else b""
        except Exception as error:
            # An unplugged USB adapter also raises termios.error, which is not an OSError.
            self._serial.close()
            raise OSError(str(error)) from error

    def _open_port(self) -> None:
        self._serial.open()
        if self._is_tcp:
            # Otherwise each ENQ waits 40 ms behind the ACK before it.
            with socket.fromfd(self._serial.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _read_available(self, timeout_s: float) -> bytes:
        deadline = time.monotonic() + timeout_s
        while not (first_byte := self._serial.read(1)):
            if time.monotonic() >= deadline or self._closing.is_set():
                return b""
        if not self._is_tcp:
            return first_byte + self._serial.read(self._serial.in_waiting)
        # `in_waiting` gives no byte count for a socket, but changing its timeout is cheap.
        self._serial.timeout = 0
        try:
            return first_byte + self._serial.read(_MAX_READ_BYTES)
        finally:
            self._serial.timeout = _POLL_INTERVAL_S


def lock_register(lock_key: str, address: str) -> Callable[[], None]:
    """Lock the register that `lock_key` identifies, and return the release function."""
    try:
        return _acquire_lock(f"fiscalflow-register-{hashlib.sha256(lock_key.encode()).hexdigest()[:16]}")
    except filelock.Timeout:
        raise PortInUse(f"Another agent is using the register at {address}. Stop it first.") from None


def _acquire_lock(name: str) -> Callable[[], None]:
    """Acquire lock `name` and return its release function. Raise filelock.Timeout if it is held."""
    if sys.platform != "linux":
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"{name}.lock"), thread_local=False)
        lock.acquire(blocking=False)
        return lock.release
    # An abstract socket has no file: all users share its name, and a /tmp cleanup cannot delete it.
    lock_socket = socket.socket(socket.AF_UNIX)
    try:
        lock_socket.bind(f"\0{name}")
    except OSError as error:
        lock_socket.close()
        raise filelock.Timeout(name) if error.errno == errno.EADDRINUSE else error from None
    return lock_socket.close


def _parse_host_and_port(address: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme == "socket" and parts.hostname and parts.port:
            return f"{parts.hostname}:{parts.port}"
    raise ValueError(f"A register's address is a serial port or socket://HOST:PORT, not {address!r}.")
