"""Runs the workflow in one worker process of Azure Functions."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, suppress
from time import monotonic
from urllib.parse import unquote_to_bytes, urlsplit

import azure.functions as func
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from adapters.azure.topic import parse_notification
from domain.errors import CommandError, ServiceUnavailableError
from fiscalflow.runtime.azure import AzureSettings, open_azure_services
from fiscalflow.runtime.runner import load_settings
from fiscalflow.runtime.settings import SQLITE_ON_AZURE_MESSAGE
from fiscalflow.telemetry.insights import export_telemetry
from handlers.discovery import Discovery
from handlers.workflow import handle_notification
from services.accounts.rotation import record_key_rollout
from services.container import Services
from services.maintenance.cosmos_account import reject_other_account
from services.projection_upgrade import upgrade_store
from services.queries.store_metrics import StoreMetricsCollector
from web.app import create_api

log = logging.getLogger(__name__)

METRICS_REFRESH_INTERVAL_SECONDS = 300
"""Equals the alert evaluation interval. Each refresh runs billed queries."""

RECORDS_EXPORT_INTERVAL_SECONDS = 300

SWEEP_INTERVAL_SECONDS = 5
MAX_DISCOVERY_SECONDS = 300
"""Limit on sweeping in one Discovery call. Its last sends must end within host.json's functionTimeout."""

_STORE_URL_VARIABLES = ("FISCALFLOW_TABLES_URL", "FISCALFLOW_BLOBS_URL", "FISCALFLOW_COSMOS_URL")
_DROPPED_BODY_MESSAGE = (
    "Azure Functions dropped the body, as the request has Transfer-Encoding: chunked. Nothing was stored."
    " Send it with Content-Length: in .NET, use StringContent, or call LoadIntoBufferAsync() on JsonContent."
)


class FunctionWorker:
    """Creates its clients on first use, in the platform's event loop, and keeps them until exit."""

    def __init__(self) -> None:
        self._open_task: asyncio.Task[Services] | None = None
        self._acknowledgement_seconds = 0.0
        self._exit_stack = AsyncExitStack()
        self._api = create_api(self.get_services)
        self._store_metrics = StoreMetricsCollector()
        self._metrics_task: asyncio.Task[None] | None = None
        self._upgrade_task: asyncio.Task[None] | None = None
        self._export_task: asyncio.Task[None] | None = None
        self._records_exported_at = monotonic() - RECORDS_EXPORT_INTERVAL_SECONDS
        self._metrics_refreshed_at = monotonic() - METRICS_REFRESH_INTERVAL_SECONDS
        self._is_exporting = self._start_telemetry()

    def _start_telemetry(self) -> bool:
        if not (connection_string := os.environ.get("APPLICATIONINSIGHTS_CONNECTION_STRING", "").strip()):
            return False
        try:
            self._exit_stack.enter_context(export_telemetry(connection_string, self._store_metrics))
        except ValueError as error:
            log.error("No telemetry is sent, as APPLICATIONINSIGHTS_CONNECTION_STRING is wrong: %s", error)
            return False
        return True

    async def get_services(self) -> Services:
        """Return the services. Callers share one attempt to open them, so timeouts do not accumulate."""
        if self._open_task is None or (self._open_task.done() and self._open_task.exception()):
            self._open_task = asyncio.create_task(self._open_services())
        return await asyncio.shield(self._open_task)

    async def _open_services(self) -> Services:
        try:
            settings = _load_azure_settings()
            self._acknowledgement_seconds = settings.event_acknowledgement_seconds
            async with AsyncExitStack() as stack:
                services = await stack.enter_async_context(open_azure_services(settings))
                context = services.documents.context
                account = f"{urlsplit(settings.cosmos_url).hostname}/{settings.cosmos_database}"
                await reject_other_account(context.store.records, account)
                await record_key_rollout(
                    context.store.records, services.accounts.cipher.load_keys(), context.clock()
                )
                self._exit_stack.push_async_exit(stack.pop_all())
        except CommandError as error:
            raise ServiceUnavailableError(str(error).removesuffix(".")) from None
        return services

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            # The host percent-encodes response cookies, but does not decode request cookies.
            scope["headers"] = [
                (name, unquote_to_bytes(value) if name == b"cookie" else value)
                for name, value in scope["headers"]
            ]
            if (receive_body := await _receive_chunked_body(scope, receive)) is None:
                await JSONResponse({"detail": _DROPPED_BODY_MESSAGE}, 411)(scope, receive, send)
                return
            receive = receive_body
        try:
            await self._api(scope, receive, send)
        except Exception:
            # The API has already sent a 500. If the exception propagated, the host would drop its body.
            log.exception("Unexpected error in %s %s", scope.get("method"), scope.get("path"))

    async def run_discovery(self) -> None:
        """Sweep repeatedly while sends are in flight, because the timer does not fire during a call."""
        services, deadline = await self.get_services(), monotonic() + MAX_DISCOVERY_SECONDS
        discovery = Discovery(services.documents.context)
        if self._upgrade_task is None:
            self._upgrade_task = asyncio.create_task(_upgrade_projections(services))
            self._exit_stack.callback(self._upgrade_task.cancel)
        try:
            while monotonic() < deadline:
                await discovery.sweep()
                self._start_metrics_refresh(services)
                self._start_records_export(services)
                with suppress(TimeoutError):
                    await asyncio.wait_for(discovery.background.wait_for_capacity(1), SWEEP_INTERVAL_SECONDS)
                    return
        finally:
            # Azure may stop the instance as soon as the function returns.
            await discovery.background.drain()
            if self._export_task:
                await self._export_task

    def _start_records_export(self, services: Services) -> None:
        if monotonic() - self._records_exported_at >= RECORDS_EXPORT_INTERVAL_SECONDS:
            self._records_exported_at = monotonic()
            self._export_task = asyncio.create_task(_export_records(services))

    def _start_metrics_refresh(self, services: Services) -> None:
        """Refresh the store metrics, on the timer's instance only.

        It runs in the background because it takes many queries per tenant.
        """
        is_due = monotonic() - self._metrics_refreshed_at >= METRICS_REFRESH_INTERVAL_SECONDS
        if self._is_exporting and is_due and (self._metrics_task is None or self._metrics_task.done()):
            self._metrics_refreshed_at, self._metrics_task = (
                monotonic(),
                asyncio.create_task(self._refresh_metrics(services)),
            )

    async def _refresh_metrics(self, services: Services) -> None:
        try:
            await self._store_metrics.refresh(services)
        except Exception:
            log.exception("The store's metrics could not be read")

    async def handle_event(self, event: func.CloudEvent) -> None:
        """Run the step for `event`. Returning acknowledges the event, and raising has it redelivered.

        A slow step is acknowledged and continues, because timeouts make Event Grid delay every tenant's
        events. If the instance then stops, discovery resumes the document when its lease expires.
        """
        start_time = monotonic()
        notification = parse_notification(event.id, event.type, event.time, event.get_json())
        documents = (await self.get_services()).documents
        step_task = documents.background_tasks.start(
            notification.document,
            handle_notification(documents.context, notification, run_all_due_steps=False),
        )
        await asyncio.wait([step_task], timeout=start_time + self._acknowledgement_seconds - monotonic())
        if step_task.done():
            step_task.result()


async def _export_records(services: Services) -> None:
    try:
        await services.documents.context.store.maintenance.export_records()
    except Exception:
        log.exception("The records could not be exported")


async def _upgrade_projections(services: Services) -> None:
    """Rebuild an earlier release's projections. If this instance stops, the timer's next one resumes."""
    try:
        await upgrade_store(services.documents.context.store)
    except Exception:
        log.exception("The projections could not be upgraded")


async def _receive_chunked_body(scope: Scope, receive: Receive) -> Receive | None:
    """Return a `receive` that has the request's body, or None if the Functions host dropped a chunked one."""
    if "chunked" not in Headers(scope=scope).get("transfer-encoding", "").lower():
        return receive
    # The ASGI bridge passes the whole body in one message.
    messages = [await receive()]

    async def replay_body() -> Message:
        return messages.pop() if messages else await receive()

    return replay_body if messages[0].get("body") else None


def _load_azure_settings() -> AzureSettings:
    if not any(os.environ.get(name, "").strip() for name in _STORE_URL_VARIABLES):
        raise CommandError(
            f"{SQLITE_ON_AZURE_MESSAGE} Set {', '.join(_STORE_URL_VARIABLES)}, as infra/deploy.py does."
        )
    return load_settings(AzureSettings, {})
