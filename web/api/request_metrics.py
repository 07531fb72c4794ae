"""ASGI middleware that records response counts and latency."""

from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from services.metrics import LATENCY_BUCKETS, create_counter, create_histogram

_response_counter = create_counter(
    "http_responses", "HTTP responses by class of status, such as 5xx", "status"
)
_latency_histogram = create_histogram(
    "http_request", "Time to the start of an HTTP response", LATENCY_BUCKETS
)

# A series must exist at zero, or Prometheus's increase() misses its first increment.
_COUNTERS_BY_STATUS_CLASS = {digit: _response_counter(f"{digit}xx") for digit in (2, 3, 4, 5)}


class RequestMetricsMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = perf_counter()

        def record_response(status: int) -> None:
            _COUNTERS_BY_STATUS_CLASS[status // 100].inc()
            _latency_histogram(getattr(scope.get("route"), "path", "other")).observe(
                perf_counter() - start_time
            )

        async def send_with_metrics(message: Message) -> None:
            if message["type"] == "http.response.start":
                record_response(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_with_metrics)
        except Exception:
            record_response(500)
            raise
