"""Maps the agent's exceptions to responses, and translates the `detail` of every error response."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from edge_agent.api.requests import get_agent
from edge_agent.cashier import OperationConflictError
from edge_agent.intake import IdempotencyKeyReusedError
from edge_agent.register import Cause, RegisterError
from web.common.bodies import build_json_response
from web.common.errors import register_error_handlers


def register_agent_error_handlers(app: FastAPI) -> None:
    register_error_handlers(app)

    @app.exception_handler(RegisterError)
    async def handle_register_error(request: Request, error: RegisterError) -> Response:
        return build_json_response({"detail": error.message}, 409 if error.cause is Cause.CONTENT else 503)

    @app.exception_handler(IdempotencyKeyReusedError)
    @app.exception_handler(OperationConflictError)
    async def handle_conflict(request: Request, error: Exception) -> Response:
        return build_json_response({"detail": str(error)}, 409)

    for error_type, handler in app.exception_handlers.items():
        app.exception_handlers[error_type] = partial(_translate_error_response, handler)


async def _translate_error_response(
    handler: Callable[[Request, Any], Any], request: Request, error: Exception
) -> Response:
    response: Response = await handler(request, error)
    agent = get_agent(request)
    if agent.language == "en":
        return response
    detail = json.loads(bytes(response.body))["detail"]
    if isinstance(detail, str):
        detail = agent.translate_message(detail)
    else:
        detail = [
            field_error | {"msg": agent.translate_message(field_error["msg"])} for field_error in detail
        ]
    headers = {name: value for name, value in response.headers.items() if name != "content-length"}
    return Response(json.dumps({"detail": detail}), response.status_code, headers)
