"""Wraps every Azure call with one retry policy and timeout, and translates SDK exceptions.

The SDKs' own retries are reduced. They are inconsistent (Cosmos DB's does not retry a write on 503, nor
Event Grid's on 429), and can use all of the 30 s that Event Grid allows a function.
"""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import ClientError
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError

from adapters.azure.layout import FORMAT_VERSION
from domain.errors import ConcurrencyError, ServiceUnavailableError

CALL_TIMEOUT_SECONDS = 8
SOCKET_TIMEOUT_SECONDS = 4
RETRY_DELAYS_SECONDS = (0.02, 0.1, 0.4, 1)

_TRANSIENT_STATUSES = {408, 410, 429, 449, 500, 502, 503, 504}
_MISSING_CONTAINER_CODES = {"TableNotFound", "ContainerNotFound", 1003}
# Cosmos DB's status and substatus. Its SDK retries the first only when it may discover other regions.
_REPLICA_BEHIND = (404, 1002)
_PARTITION_FULL = (403, 1014)


class EntityNotFoundError(ConcurrencyError):
    """The row, item or blob does not exist, or is not visible yet."""


class BadRequestError(ServiceUnavailableError):
    """The service returned HTTP 400."""


class NewerFormatError(ServiceUnavailableError):
    """The data has a newer format. During an upgrade, an instance with the new code retries the work."""


def check_format(stored_version: int, subject: str) -> None:
    if stored_version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{subject} has format {stored_version}, and this fiscalflow reads {FORMAT_VERSION}. "
            "Upgrade fiscalflow."
        )


async def call_azure[T](service: str, request: Callable[[], Awaitable[T]]) -> T:
    """Call `request`, retrying transient errors. A retried write may conflict with its own first attempt."""
    delays, failure = iter(RETRY_DELAYS_SECONDS), "did not respond"
    try:
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
            while True:
                try:
                    return await request()
                except (AzureError, ClientError) as error:
                    failure, retry_after_seconds = _classify_error(service, error)
                if (delay_seconds := next(delays, None)) is None:
                    raise ServiceUnavailableError(f"{service} {failure}.")
                await asyncio.sleep(max(delay_seconds, retry_after_seconds))
    except TimeoutError:
        raise ServiceUnavailableError(
            f"{service} {failure}; timed out after {CALL_TIMEOUT_SECONDS} s."
        ) from None


def _classify_error(service: str, error: Exception) -> tuple[str, float]:
    """Return a description of `error` and the retry-after seconds. Raise if it is not transient.

    The SDK's message is never included: it may quote the request and its signature.
    """
    status = error.status_code if isinstance(error, HttpResponseError) else None
    sub_status = getattr(error, "sub_status", None)
    if (status, sub_status) == _REPLICA_BEHIND:
        return "has a lagging replica", 0
    if (status, sub_status) == _PARTITION_FULL:
        raise ServiceUnavailableError(
            f"{service} has a full partition (20 GB). Ask Azure support to raise it."
        ) from None
    # Azure's documentation and support identify errors by this code.
    code = getattr(error, "error_code", None) or sub_status
    status_text = f"{status} ({getattr(code, 'value', code)})" if code else status
    if status in (401, 403):
        hint = "Check this identity's roles, and the account's firewall."
        raise ServiceUnavailableError(f"{service} refused access with {status_text}. {hint}") from None
    if isinstance(error, ClientAuthenticationError):
        hint = "An app needs its managed identity, and an operator `az login`."
        raise ServiceUnavailableError(f"There is no Azure login for {service}. {hint}") from None
    if status is None or status < 400:
        return f"could not be reached ({type(error).__name__})", 0
    if status in _TRANSIENT_STATUSES:
        return f"returned HTTP {status_text}", float(
            getattr(error, "headers", {}).get("x-ms-retry-after-ms", 0)
        ) / 1000
    if status == 404:
        if code in _MISSING_CONTAINER_CODES:
            raise ServiceUnavailableError(
                f"{service} does not exist. Deploy the infrastructure first."
            ) from None
        raise EntityNotFoundError(f"{service} has no such entry.") from None
    if status in (409, 412):
        raise ConcurrencyError(f"{service} reported a write conflict (HTTP {status}).") from None
    error_type = BadRequestError if status == 400 else ServiceUnavailableError
    raise error_type(f"{service} returned HTTP {status_text}.") from None
