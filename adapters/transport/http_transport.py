"""The `Transport` for real networks."""

# The edge agent sends no webhooks, and importing aiohttp would add 9 MB to its memory use.
__lazy_modules__ = ["adapters.transport.webhook_client"]

import asyncio
from collections.abc import Mapping
from datetime import timedelta

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, RequestError

from adapters.transport.protocol import AddressFilter, HttpResponse, TransportError, calculate_connect_timeout
from adapters.transport.webhook_client import WebhookClient

# Close idle connections before the server does: a request that races with its close is unconfirmed.
POOL_IDLE_TIMEOUT = timedelta(seconds=15)

# The exception class is not enough: a connection that closes after the send also raises ConnectError.
_CONNECT_ERROR_CAUSE = "client error (Connect)"
_INVALID_REQUEST = "the URL or a header is not valid"
_NO_CERTIFICATES = "this machine has no CA certificates (install its ca-certificates package)"


class HttpTransport:
    """Sends requests with pyreqwest, which uses 25 µs of event loop time for each, against aiohttp's 145."""

    def __init__(self) -> None:
        self._clients: dict[float, Client] = {}
        self._webhook_client: WebhookClient | None = None

    async def send_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None, timeout_seconds: float
    ) -> HttpResponse:
        try:
            request = (
                self._get_client(calculate_connect_timeout(timeout_seconds))
                .request(method, url)
                .headers(headers)
            )
            if body is not None:
                request = request.body_bytes(body)
            prepared_request = request.timeout(timedelta(seconds=timeout_seconds)).build()
        except ValueError:
            raise TransportError(_INVALID_REQUEST, may_have_arrived=False) from None
        task = asyncio.current_task()
        cancel_count = task.cancelling() if task else 0
        try:
            response = await prepared_request.send()
            _raise_if_cancelled(task, cancel_count)
            return HttpResponse(response.status, response.headers, bytes(await response.bytes()))
        except BuilderError:  # An unknown scheme is detected only here, but still before connecting.
            raise TransportError(_INVALID_REQUEST, may_have_arrived=False) from None
        except RequestError as error:
            raise _translate_error(error, timeout_seconds) from None
        finally:
            _raise_if_cancelled(task, cancel_count)

    async def post_webhook(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout_seconds: float,
        address_filter: AddressFilter,
    ) -> int:
        self._webhook_client = self._webhook_client or WebhookClient()
        return await self._webhook_client.post(url, headers, body, timeout_seconds, address_filter)

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.close()
        if self._webhook_client:
            await self._webhook_client.aclose()

    def _get_client(self, connect_timeout_seconds: float) -> Client:
        """Return the cached client for `connect_timeout_seconds`.

        It has no cookie store, as tenants share it, and no pool limit, as queueing would use up lease time.
        """
        if connect_timeout_seconds not in self._clients:
            builder = ClientBuilder().user_agent("fiscalflow").follow_redirects(False).no_proxy()
            builder = builder.connect_timeout(timedelta(seconds=connect_timeout_seconds)).pool_idle_timeout(
                POOL_IDLE_TIMEOUT
            )
            try:
                self._clients[connect_timeout_seconds] = builder.build()
            except BuilderError:
                raise TransportError(_NO_CERTIFICATES, may_have_arrived=False) from None
        return self._clients[connect_timeout_seconds]


def _raise_if_cancelled(task: asyncio.Task[object] | None, cancel_count: int) -> None:
    """Raise CancelledError if `task` has been cancelled more than `cancel_count` times.

    pyreqwest discards a cancellation that arrives when its result is ready, so a worker would never stop.
    """
    if task and task.cancelling() > cancel_count:
        raise asyncio.CancelledError


def _translate_error(error: RequestError, timeout_seconds: float) -> TransportError:
    causes = [cause["message"] for cause in error.details["causes"] or ()]
    if _CONNECT_ERROR_CAUSE in causes:
        return TransportError(f"could not connect ({causes[-1]})", may_have_arrived=False)
    if isinstance(error, TimeoutError):
        return TransportError(f"timed out after {timeout_seconds:.3g} s", may_have_arrived=True)
    return TransportError(f"the connection broke ({type(error).__name__})", may_have_arrived=True)
