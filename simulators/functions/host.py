"""Dispatches HTTP requests, Event Grid deliveries and timers to function invocations."""

import asyncio
import json
import logging
import os
import re
from collections import Counter
from contextlib import suppress
from urllib.parse import quote

from aiohttp import web

from simulators.functions.workers import (
    FunctionInvocationError,
    FunctionRequest,
    FunctionResponse,
    FunctionWorker,
    Trigger,
)

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 210 * 1024 * 1024
WEBHOOK_PATH = "/runtime/webhooks/eventgrid"
FUNCTION_STATUS_PATH = "/admin/functions"


class FunctionHost:
    def __init__(self, worker: FunctionWorker, triggers: dict[str, Trigger]) -> None:
        self._worker, self._triggers = worker, triggers
        self._success_counts, self._failure_counts = Counter[str](), Counter[str]()

    def list_functions(self, trigger_type: str) -> list[str]:
        return [name for name, trigger in self._triggers.items() if trigger["type"] == trigger_type]

    def build_application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_get(FUNCTION_STATUS_PATH, self._handle_status)
        app.router.add_post(WEBHOOK_PATH, self._handle_event)
        app.router.add_route("*", "/{route:.*}", self._handle_http)
        return app

    def parse_period_seconds(self, timer_name: str) -> int:
        """Return the period of the timer's schedule, after replacing each `%NAME%` with that app setting."""
        schedule = re.sub(
            r"%(\w+)%", lambda setting: os.environ[setting[1]], self._triggers[timer_name]["schedule"]
        )
        if match := re.fullmatch(r"\*/([1-9]|[1-5]\d) \* \* \* \* \*", schedule):
            return int(match[1])
        raise ValueError(f"Unsupported schedule {schedule!r}: expected the form '*/5 * * * * *'.")

    async def run_timer(self, timer_name: str, period_seconds: float) -> None:
        """Invoke `timer_name` periodically. Invocations never overlap, and failures are not retried."""
        while True:
            await asyncio.sleep(period_seconds)
            with suppress(FunctionInvocationError):
                await self._invoke_function(timer_name, json.dumps({"IsPastDue": False}))

    async def _invoke_function(self, name: str, value: str | FunctionRequest) -> FunctionResponse | None:
        try:
            result = await self._worker.invoke_function(name, self._triggers[name]["name"], value)
        except FunctionInvocationError as error:
            self._failure_counts[name] += 1
            log.error("%s failed: %s", name, error)
            raise
        self._success_counts[name] += 1
        return result

    async def _handle_status(self, request: web.Request) -> web.Response:
        return web.json_response(
            {
                name: {
                    "trigger": trigger,
                    "finished": self._success_counts[name],
                    "failed": self._failure_counts[name],
                }
                for name, trigger in self._triggers.items()
            }
        )

    async def _handle_event(self, request: web.Request) -> web.Response:
        name = request.query.get("functionName", "")
        if name not in self.list_functions("eventGridTrigger"):
            return web.Response(status=404)
        try:
            await self._invoke_function(name, await request.text())
        except FunctionInvocationError as error:
            return web.Response(status=500, text=str(error))
        return web.Response(status=202)

    async def _handle_http(self, request: web.Request) -> web.Response:
        [name] = self.list_functions("httpTrigger")
        headers = {header.lower(): ",".join(request.headers.getall(header)) for header in request.headers}
        url = f"http://{request.host}{request.raw_path}"
        # The real host passes a body to the worker only if Content-Length is above 0.
        body = await request.read() if request.content_length else b""
        with suppress(FunctionInvocationError):
            call = FunctionRequest(request.method, url, headers, dict(request.query), body)
            if result := await self._invoke_function(name, call):
                response = web.Response(status=result.status, headers=result.headers, body=result.body)
                for cookie in result.cookies:
                    # Matches ASP.NET Core, on which the real host is built.
                    value = quote(cookie.value, safe="")
                    response.set_cookie(cookie.name, value, path=cookie.path, max_age=cookie.max_age)
                return response
        return web.Response(status=500)
