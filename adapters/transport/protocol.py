"""The `Transport` protocol. Each failure states whether the request may have reached the server."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

MAX_CONNECT_TIMEOUT_SECONDS = 8

AddressFilter = Callable[[str], bool]


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    body: bytes


class TransportError(Exception):
    """No response was received. The message never contains the URL, whose path may be a secret."""

    def __init__(self, message: str, *, may_have_arrived: bool) -> None:
        super().__init__(message)
        self.may_have_arrived = may_have_arrived


class Transport(Protocol):
    """Both methods send once, follow no redirect, and raise TransportError if there is no response."""

    async def send_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout_seconds: float
    ) -> HttpResponse: ...

    async def post_webhook(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout_seconds: float,
        address_filter: AddressFilter,
    ) -> int:
        """Post to a user-supplied `url` if `address_filter` allows its IP address. Return the status."""


def calculate_connect_timeout(timeout_seconds: float) -> float:
    """Return a connect timeout in seconds of at most half of `timeout_seconds`.

    An unreachable host then fails as a connect error, which proves that nothing was sent. The result is a
    power of two, because each distinct value needs its own client.
    """
    return min(MAX_CONNECT_TIMEOUT_SECONDS, 2.0 ** math.floor(math.log2(timeout_seconds / 2)))
