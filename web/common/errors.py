"""Maps exceptions to {"detail": …} responses, which never echo values from the request.

An error response is `{"detail": …}`. A request body is UTF-8 JSON, with or without a BOM.

HTTP statuses:
- `400`, `409`: The document's state forbids the request, or its number or key has other content.
- `401`: The API key or the agent's token is missing or wrong.
- `403`: The key is read-only or of the wrong kind for the route, or the agent refuses the origin or host.
- `404`: There is no such document for this key.
- `408`, `413`, `431`: The request is too slow or too large.
- `422`: The request does not match the schema, or has an unknown or repeated field. Nothing is stored.
  `detail` is a list, with each field's path in `loc` and the cause in `msg`.
- `429`: The key or the tenant is over a limit. Send the same request again after `Retry-After` seconds.
- `500`, `503`: An unexpected error, or the store is full or unreachable. Send the same request again.
"""

import json
import logging

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from domain.errors import QuotaExceededError, ServiceUnavailableError
from domain.parsing import MalformedRequestError

log = logging.getLogger(__name__)


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(MalformedRequestError)
    async def handle_malformed_body(request: Request, error: MalformedRequestError) -> Response:
        return _build_error_response(422, msgspec.to_builtins(error.field_errors))

    @app.exception_handler(RequestValidationError)
    async def handle_malformed_query(request: Request, error: RequestValidationError) -> Response:
        return _build_error_response(
            422,
            [{name: field_error[name] for name in ("loc", "msg", "type")} for field_error in error.errors()],
        )

    @app.exception_handler(ClientDisconnect)
    async def handle_client_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return _build_error_response(400, "The connection closed before the body was complete.")

    @app.exception_handler(QuotaExceededError)
    async def handle_quota_exceeded(request: Request, error: QuotaExceededError) -> Response:
        detail = f"{error} It is safe to send the same request again."
        return _build_error_response(429, detail, {"Retry-After": str(error.retry_after_seconds)})

    @app.exception_handler(ServiceUnavailableError)
    async def handle_unavailable(request: Request, error: ServiceUnavailableError) -> Response:
        log.error("Responding with 503: %s", error)
        detail = f"{str(error).removesuffix('.')}. It is safe to send the same request again."
        return _build_error_response(503, detail, {"Retry-After": "5"})

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return _build_error_response(
            500, "An unexpected error was logged. It is safe to send the same request again."
        )


def _build_error_response(status: int, detail: object, headers: dict[str, str] | None = None) -> Response:
    # The standard encoder escapes a lone surrogate in a field's name, where other encoders raise.
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")
