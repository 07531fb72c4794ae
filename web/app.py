"""Builds the ASGI app that both the single host and Azure Functions serve."""

from collections.abc import Awaitable, Callable
from typing import Any, override

from fastapi import FastAPI, Response

from domain.quota import Quota
from domain.russia import Sale
from domain.zatca.request import InvoiceRequest
from services.container import Services
from web.api import (
    batches,
    dry_run,
    edge,
    edge_history,
    edge_units,
    invoices,
    pdf,
    qr,
    receipts,
    reports,
    webhooks,
)
from web.api.document_responses import Decision
from web.api.request_metrics import RequestMetricsMiddleware
from web.common.bodies import add_body_schemas, build_json_response
from web.common.errors import register_error_handlers
from web.common.routing import BaseApp
from web.console import routes as console

BODY_QUOTA_BYTES = 128 * 1024 * 1024
MAX_CONCURRENT_REQUESTS = 4096


class _ApiApp(BaseApp):
    @override
    def openapi(self) -> dict[str, Any]:
        document = add_body_schemas(super().openapi(), InvoiceRequest, Sale, Decision)
        document["components"]["securitySchemes"] = {
            "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"}
        }
        document["security"] = [{"key": []}]
        return document


def create_api(
    get_services: Callable[[], Awaitable[Services]], probe_storage: Callable[[], Awaitable[str]] | None = None
) -> FastAPI:
    """Return the app with the API and console routes.

    `get_services` is awaited for each request, so that a worker can create its clients lazily.
    `probe_storage` returns the reason why writes currently fail, or "" if they succeed. If it is None,
    /health reports only that the process responds.
    """
    app = _ApiApp(title="fiscalflow", version="1")
    app.state.services = get_services
    app.state.body_quota = Quota(BODY_QUOTA_BYTES)
    app.state.request_quota = Quota(MAX_CONCURRENT_REQUESTS)
    app.state.batch_limiter = batches.BatchLimiter()
    app.add_routes(receipts.submit_router)
    app.add_routes(invoices.submit_router)
    # Ordered by traffic, except that /batch must be matched before /{invoice_id}.
    for module in (
        receipts,
        batches,
        invoices,
        dry_run,
        qr,
        pdf,
        edge,
        edge_history,
        edge_units,
        webhooks,
        reports,
        console,
    ):
        app.include_router(module.router)
    register_error_handlers(app)
    app.add_middleware(RequestMetricsMiddleware)

    @app.get("/health", name="health", openapi_extra={"security": []})
    async def get_health() -> Response:
        """Respond with 200, or on a host with 503 while a sale could not be stored or the database is
        damaged or deleted, or a worker hangs. An authority's outage does not affect it.
        """
        if failure_reason := probe_storage and await probe_storage():
            return build_json_response({"status": "unavailable", "detail": failure_reason}, 503)
        return build_json_response({"status": "ok"})

    return app
