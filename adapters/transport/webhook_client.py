"""Posts to user-supplied URLs. The IP address is checked when the socket opens, to prevent DNS rebinding.

This needs aiohttp, because pyreqwest has no hook between resolving a name and connecting to its address.
"""

import errno
import socket
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver

from adapters.transport.protocol import AddressFilter, TransportError, calculate_connect_timeout


class WebhookClient:
    def __init__(self, resolver: AbstractResolver | None = None) -> None:
        self._resolver = resolver
        self._sessions: dict[AddressFilter, aiohttp.ClientSession] = {}

    async def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout_seconds: float,
        address_filter: AddressFilter,
    ) -> int:
        timeout = aiohttp.ClientTimeout(
            total=timeout_seconds, connect=calculate_connect_timeout(timeout_seconds)
        )
        try:
            async with self._get_session(address_filter).post(
                url, headers=headers, data=body, timeout=timeout, allow_redirects=False
            ) as response:
                return response.status
        except aiohttp.ClientConnectorError as error:
            raise TransportError(f"could not connect ({error})", may_have_arrived=False) from None
        except aiohttp.ConnectionTimeoutError:
            raise TransportError("could not connect (timed out)", may_have_arrived=False) from None
        except TimeoutError:
            raise TransportError("timed out", may_have_arrived=True) from None
        except (aiohttp.ClientError, OSError) as error:
            raise TransportError(
                f"the connection broke ({type(error).__name__})", may_have_arrived=True
            ) from None

    async def aclose(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _get_session(self, address_filter: AddressFilter) -> aiohttp.ClientSession:
        def open_socket(address_info: tuple[Any, ...]) -> socket.socket:
            family, socket_type, protocol, _, address = address_info
            if not address_filter(address[0]):
                raise OSError(errno.EACCES, "not an allowed destination: see the setting webhook_networks")
            return socket.socket(family, socket_type, protocol)

        if address_filter not in self._sessions:
            # No pool limit, as queueing would use up lease time. No cookies, as tenants share the session.
            connector = aiohttp.TCPConnector(limit=0, resolver=self._resolver, socket_factory=open_socket)
            self._sessions[address_filter] = aiohttp.ClientSession(
                connector=connector, cookie_jar=aiohttp.DummyCookieJar(), headers={"User-Agent": "fiscalflow"}
            )
        return self._sessions[address_filter]
