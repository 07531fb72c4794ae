"""Checks the origin, host and token of each request.

If the setting `token` is set, a POS sends `Authorization: Bearer TOKEN`. Binding to 127.0.0.1 is not
sufficient, because any web page that the cashier opens can reach it. So a request with an `Origin` outside
`allowed_origins` gets 403. Without a token, so does one whose `Host` is not loopback.
"""

import hmac
import re
from collections.abc import Sequence

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

HEALTH_PATH = "/v1/health"

_TRUSTED_KEY = "fiscalflow.is_trusted"
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_LOOPBACK_HOST_PATTERN = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def is_loopback(host: str) -> bool:
    return host == "::1" or bool(_LOOPBACK_HOST_PATTERN.fullmatch(host.encode()))


def is_trusted_caller(scope: Scope) -> bool:
    """Return whether a health request has the token, or comes from this computer."""
    return bool(scope.get(_TRUSTED_KEY))


def _is_local(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    client_host, _ = scope.get("client") or ("", 0)
    is_direct = not any(name in headers for name in _PROXY_HEADERS)
    has_local_host = bool(_LOOPBACK_HOST_PATTERN.fullmatch(headers.get(b"host", b"")))
    return is_loopback(client_host) and has_local_host and is_direct


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, origins: Sequence[str]) -> None:
        self._app = app
        self._token = token and token.encode()
        self._origins = {origin.encode() for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        if scope["path"] == HEALTH_PATH:
            scope[_TRUSTED_KEY] = not self._token or self._has_token(headers) or _is_local(scope, headers)
        await (self._check_request(scope["path"], headers) or self._app)(scope, receive, send)

    def _has_token(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token or b"")

    def _check_request(self, path: str, headers: dict[bytes, bytes]) -> ASGIApp | None:
        # A browser sends the Origin header with every POST, including a plain form submission.
        if b"origin" in headers and headers[b"origin"] not in self._origins:
            return _build_error_response(
                403, "Pages of this origin may not use the agent. Add it to allowed_origins."
            )
        if not self._token:
            # After DNS rebinding to 127.0.0.1 a page is same-origin, but still sends its own Host header.
            if not _LOOPBACK_HOST_PATTERN.fullmatch(headers.get(b"host", b"")):
                return _build_error_response(403, "Call the agent as 127.0.0.1 or localhost, or set a token.")
        elif path != HEALTH_PATH and not self._has_token(headers):
            return _build_error_response(401, "Send the agent's token as `Authorization: Bearer TOKEN`.")
        return None


def _build_error_response(status: int, detail: str) -> ASGIApp:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
