"""Connects the ATOL driver to its simulator without a socket."""

from collections.abc import Callable, Mapping
from typing import override
from urllib.parse import parse_qsl, urlsplit

from adapters.transport import HttpResponse, HttpTransport, TransportError
from edge_agent.register import WebRequestsAddress
from simulators import wire

SIMULATOR_ADDRESS = WebRequestsAddress("http://simulator.invalid")


class InProcessTransport(HttpTransport):
    """Passes each request to a simulator's `handle`."""

    def __init__(self, handle: Callable[[wire.Request], wire.Response | wire.Dropped]) -> None:
        super().__init__()
        self._handle = handle

    @override
    async def send_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout_seconds: float
    ) -> HttpResponse:
        parts, lower_headers = urlsplit(url), {name.lower(): value for name, value in headers.items()}
        query = dict(parse_qsl(parts.query))
        outcome = self._handle(wire.Request(method, parts.path, lower_headers, body or b"", query))
        if isinstance(outcome, wire.Dropped):
            raise TransportError("the connection broke", may_have_arrived=True)
        return HttpResponse(outcome.status, outcome.headers, outcome.body)
