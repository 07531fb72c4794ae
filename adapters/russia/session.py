"""HTTP session shared by the ATOL and OFD clients: JSON with exact decimals, and one token per account."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping
from decimal import Decimal
from typing import Any

import msgspec

from adapters.authority_urls import AuthorityUrls, NoAuthorityUrlError
from adapters.transport import Transport, TransportError
from domain.workflow.events import AuthorityResponse
from domain.workflow.results import AttemptFailure, FailureKind
from handlers.ports import Clock

MAX_TEXT_BYTES = 2000

encode_json = msgspec.json.Encoder(decimal_format="number").encode
decode_json = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


class LoginError(Exception):
    """Login failed, so the request was not sent. Omits the response body, which may contain a secret."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


class TokenSession:
    def __init__(
        self, transport: Transport, authority_urls: AuthorityUrls, timeout_seconds: float, clock: Clock
    ) -> None:
        self._transport = transport
        self.authority_urls = authority_urls
        self.clock = clock
        # The request, a login and the retry must all finish within the delivery's lease.
        self._timeout_seconds = timeout_seconds / 4
        self._tokens: dict[Hashable, str] = {}
        self._login_locks: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def send_request(
        self, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> AuthorityResponse:
        """POST `body`, or GET without one. Wrap a response that is not a JSON object as {"text": …}."""
        headers = {"Content-Type": "application/json; charset=utf-8", **headers}
        http_response = await self._transport.send_request(
            "POST" if body else "GET", url, headers, body, self._timeout_seconds
        )
        try:
            return AuthorityResponse(http_response.status, decode_json(http_response.body))
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError, ArithmeticError:
            return AuthorityResponse(
                http_response.status, {"text": http_response.body[:MAX_TEXT_BYTES].decode(errors="replace")}
            )

    async def call_with_token(
        self, login_url: str, login_body: bytes, call: Callable[[str], Awaitable[AuthorityResponse]]
    ) -> AuthorityResponse:
        """Run `call` with the cached token. After a 401 that is safe to repeat, retry with a new token."""
        token = self._tokens.get((login_url, login_body)) or await self._fetch_token(
            login_url, login_body, None
        )
        response = await call(token)
        if response.status == 401 and self._is_safe_to_repeat(response):
            response = await call(await self._fetch_token(login_url, login_body, token))
        elif response.status == 401:
            self._tokens.pop((login_url, login_body), None)
        return self._redact_body(response) if response.status == 401 else response

    def _is_safe_to_repeat(self, response: AuthorityResponse) -> bool:
        """Return whether a retry's result may replace this 401. Always true for a read."""
        return True

    def _redact_body(self, response: AuthorityResponse) -> AuthorityResponse:
        """Return a 401 without its body, which may contain the token."""
        return AuthorityResponse(401, {})

    async def _fetch_token(self, url: str, login_body: bytes, rejected_token: str | None) -> str:
        try:
            async with asyncio.timeout(self._timeout_seconds), self._login_locks[url, login_body]:
                if self._tokens.get((url, login_body)) in (None, rejected_token):
                    response = await self.send_request(url, {}, login_body)
                    if not isinstance(response.body.get("token"), str) or not response.body["token"]:
                        raise LoginError(response.status)
                    self._tokens[url, login_body] = response.body["token"]
                return self._tokens[url, login_body]
        except TimeoutError:
            raise TransportError("login timed out", may_have_arrived=False) from None
        except TransportError as error:
            raise TransportError(str(error), may_have_arrived=False) from None


async def catch_call_failures[T](authority: str, call: Awaitable[T]) -> T | AttemptFailure:
    """Await `call`, and return a transport, login or configuration error as an attempt failure."""
    try:
        return await call
    except TransportError as error:
        return AttemptFailure(
            FailureKind.OUTAGE, f"No response from {authority}: {error}.", error.may_have_arrived
        )
    except LoginError as error:
        if error.status not in (400, 401, 403):
            message = (
                f"{error}: no token in the response. Either {authority} is unavailable, or a proxy sent it."
            )
            return AttemptFailure(FailureKind.OUTAGE, message, False)
        return AttemptFailure(
            FailureKind.ACCOUNT, f"{error}: {authority} refused the account's credentials.", False
        )
    except NoAuthorityUrlError as error:
        return AttemptFailure(FailureKind.ACCOUNT, str(error), False)
