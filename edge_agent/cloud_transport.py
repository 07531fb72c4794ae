"""Sends the agent's requests to its cloud with `http.client`, on one connection and one thread.

The agent sends one request at a time, so it gains nothing from `HttpTransport`, which takes 10 MB more.
"""

import asyncio
import select
import socket
import ssl
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import chain, zip_longest
from string import punctuation
from urllib.parse import quote, urlsplit

from adapters.transport.protocol import HttpResponse, TransportError, calculate_connect_timeout

# Close an idle connection before the server or a router does.
_MAX_IDLE_SECONDS = 15


class CloudTransport:
    def __init__(self) -> None:
        # A name lookup that hangs must not occupy the threads that commit sales.
        self._executor = ThreadPoolExecutor(1, "cloud")
        self._idle_connection: HTTPConnection | None = None
        self._idle_since = 0.0
        self._tls_context: ssl.SSLContext | None = None
        self._last_address: str | None = None

    async def send_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout_seconds: float
    ) -> HttpResponse:
        """Send once, as `Transport` does. Every `url` must have the same origin."""
        run_on_thread, connected_socket = asyncio.get_running_loop().run_in_executor, None
        try:
            async with asyncio.timeout(timeout_seconds):
                connection = self._take_idle_connection() or await run_on_thread(
                    self._executor, self._open_connection, url, timeout_seconds
                )
                connected_socket = connection.sock
                connected_socket.settimeout(None)
                response = await run_on_thread(
                    self._executor, _exchange_messages, connection, method, url, headers, body
                )
        except BaseException as error:
            if connected_socket:
                # This ends the thread's call. SSLSocket's own `shutdown` would first disable encryption.
                with suppress(OSError):
                    socket.socket.shutdown(connected_socket, socket.SHUT_RDWR)
                self._executor.submit(connection.close)
            if isinstance(error, OSError | HTTPException | ValueError):
                raise _translate_error(error, timeout_seconds, is_connected=bool(connected_socket)) from None
            raise
        await self.aclose()
        self._idle_connection, self._idle_since = connection, time.monotonic()
        return response

    async def aclose(self) -> None:
        if self._idle_connection:
            self._idle_connection.close()

    def _take_idle_connection(self) -> HTTPConnection | None:
        connection, self._idle_connection = self._idle_connection, None
        if not (connection and connection.sock):
            return None
        # An idle socket is readable once the server has closed it.
        is_readable = select.select([connection.sock], [], [], 0)[0]
        if is_readable or time.monotonic() - self._idle_since > _MAX_IDLE_SECONDS:
            connection.close()
            return None
        return connection

    def _open_connection(self, url: str, timeout_seconds: float) -> HTTPConnection:
        parts, timeout = urlsplit(url), calculate_connect_timeout(timeout_seconds)
        connection = HTTPConnection(parts.netloc, timeout=timeout)
        if parts.scheme == "https":
            self._tls_context = self._tls_context or ssl.create_default_context()
            # Like `HttpTransport`, accept a private CA whose certificates lack optional extensions.
            self._tls_context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            connection = HTTPSConnection(parts.netloc, timeout=timeout, context=self._tls_context)
        connection.sock = self._connect_socket(connection.host, connection.port, timeout)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if parts.scheme == "https" and self._tls_context:
            connection.sock = self._tls_context.wrap_socket(connection.sock, server_hostname=connection.host)
        return connection

    def _connect_socket(self, host: str, port: int, timeout_seconds: float) -> socket.socket:
        """Try the last address that connected, then the others. Each may take `timeout_seconds`."""
        addresses = sorted(_resolve_addresses(host, port), key=lambda address: address != self._last_address)
        last_error = OSError(f"{host} has no address")
        for address in addresses:
            try:
                connected_socket = socket.create_connection((address, port), timeout_seconds)
            except OSError as error:
                last_error = error
            else:
                self._last_address = address
                return connected_socket
        raise last_error


def _resolve_addresses(host: str, port: int) -> list[str]:
    """Return the addresses of `host` in alternating families, so that a broken family costs one timeout."""
    addresses_by_family: dict[int, list[str]] = {}
    for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        addresses_by_family.setdefault(family, []).append(str(address[0]))
    return list(filter(None, chain.from_iterable(zip_longest(*addresses_by_family.values()))))


def _exchange_messages(
    connection: HTTPConnection, method: str, url: str, headers: Mapping[str, str], body: bytes | None
) -> HttpResponse:
    target = quote(urlsplit(url)._replace(scheme="", netloc="").geturl(), safe=punctuation)
    connection.request(method, target, body, {"User-Agent": "fiscalflow", **headers})
    with connection.getresponse() as response:
        return HttpResponse(response.status, dict(response.headers), response.read())


def _translate_error(error: Exception, timeout_seconds: float, *, is_connected: bool) -> TransportError:
    if not is_connected:
        return TransportError(f"could not connect ({str(error) or 'timed out'})", may_have_arrived=False)
    if isinstance(error, TimeoutError):
        return TransportError(f"timed out after {timeout_seconds:.3g} s", may_have_arrived=True)
    if type(error) in (ValueError, UnicodeEncodeError):  # Its message would quote the key.
        return TransportError("the URL or a header is not valid", may_have_arrived=False)
    return TransportError(f"the connection broke ({type(error).__name__})", may_have_arrived=True)
