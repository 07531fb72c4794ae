"""The HTTP routes that a POS calls."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, override

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from domain.russia import Sale
from edge_agent.agent import Agent
from edge_agent.api import cashier_routes, views
from edge_agent.api.authentication import HEALTH_PATH, AuthMiddleware, is_trusted_caller
from edge_agent.api.errors import register_agent_error_handlers
from edge_agent.api.metrics import AgentMetricsCollector
from edge_agent.api.requests import (
    IDEMPOTENCY_KEY_PARAMETER,
    RECEIPT_ID_PARAMETER,
    get_agent,
    get_key,
    load_receipt,
)
from web.common.bodies import (
    add_body_schemas,
    build_body_schema,
    build_json_response,
    is_async_preferred,
    read_body_text,
)
from web.common.routing import BaseApp, DirectRoute

# The largest valid sale takes 2.5 MB with every letter escaped.
MAX_BODY_BYTES = 4 * 1024 * 1024

router = APIRouter()
submit_router = APIRouter(route_class=DirectRoute)


@submit_router.post(
    "/v1/kkt/receipt",
    name="sell",
    openapi_extra=build_body_schema(Sale) | {"parameters": [IDEMPOTENCY_KEY_PARAMETER]},
)
async def submit_sale(request: Request) -> Response:
    """Save a sale, have it signed once, and return a `SaleResponse`.

    It responds with 200 once the sale is on disk: read `status`. It waits up to `wait_seconds` for the
    signature, or not at all with `Prefer: respond-async`. After a timeout or a 5xx, send the same key and
    sale again. The same key with another sale gets 409, and a full disk gives 503.
    """
    agent, key = get_agent(request), get_key(request)
    if agent.unit_health:
        raise HTTPException(409, "This agent is a Saudi edge unit. Send invoices to /api/v1/invoices.")
    text, wait = await read_body_text(request, MAX_BODY_BYTES), not is_async_preferred(request)
    receipt = await agent.submit_sale(key, text, wait=wait)
    return build_json_response(views.build_sale_response(agent, receipt))


@router.get("/v1/kkt/receipt/{receipt_id}", name="show", openapi_extra={"parameters": [RECEIPT_ID_PARAMETER]})
async def get_receipt(request: Request) -> Response:
    """Return a sale's current state as `ReceiptDetails`."""
    return build_json_response(views.build_receipt_details(get_agent(request), load_receipt(request)))


@router.get("/v1/kkt/buffer/status", name="buffer_status")
async def get_buffer_status(request: Request) -> Response:
    """Return the counts of the buffer's receipts as `BufferStatus`."""
    return build_json_response(views.build_buffer_status(get_agent(request)))


@router.post("/v1/kkt/buffer/sync", name="sync_now", status_code=202)
async def sync_buffer(request: Request) -> Response:
    """Upload now, unless the circuit breaker is open, and respond with 202.

    The response has the counts `synced`, `failed` and `skipped`.
    """
    agent = get_agent(request)
    started_at = agent.timing.get_unix_time()
    result_counts = await agent.sync_worker.sync_now() if agent.sync_worker else Counter()
    pending_count = views.build_buffer_status(agent).pending
    last_error = agent.sync_worker.last_error if agent.sync_worker else "No cloud is set."
    summary = {
        "status": "completed" if not pending_count else "partial" if result_counts else "skipped",
        "synced": result_counts["synced"],
        "failed": result_counts["failed"],
        "skipped": max(0, pending_count - result_counts["failed"]),
        "duration_seconds": round(agent.timing.get_unix_time() - started_at, 3),
        "message": f"Receipts still pending: {pending_count}. {last_error or ''}".rstrip(),
    }
    return build_json_response(summary, 202)


@router.get(HEALTH_PATH, name="health")
async def get_health(request: Request) -> Response:
    """Return a `HealthReport`, with 503 if the agent is unhealthy.

    A caller on another computer gets only `status`, unless it sends the token.
    """
    report = views.build_health_report(get_agent(request))
    body = report if is_trusted_caller(request.scope) else {"status": report.status}
    return build_json_response(body, 503 if report.status == "unhealthy" else 200)


@router.get("/metrics", name="metrics")
async def get_metrics(request: Request) -> Response:
    """Return the agent's metrics, for Prometheus."""
    return Response(
        generate_latest(AgentMetricsCollector(get_agent(request))), media_type=CONTENT_TYPE_LATEST
    )


class _EdgeApp(BaseApp):
    @override
    def openapi(self) -> dict[str, Any]:
        return add_body_schemas(super().openapi(), *self.state.body_models)


def create_api(agent: Agent, token: str | None = None, origins: Sequence[str] = ()) -> BaseApp:
    app = _EdgeApp(title="fiscalflow edge agent", version="1")
    app.state.agent = agent
    app.state.body_models = [Sale, cashier_routes.ShiftRequest, cashier_routes.CashRequest]
    app.add_routes(submit_router)
    app.include_router(router)
    app.include_router(cashier_routes.router)
    register_agent_error_handlers(app)
    app.add_middleware(AuthMiddleware, token=token, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization", "Content-Type", "Idempotency-Key", "Prefer"],
            allow_private_network=True,
        )
    return app
