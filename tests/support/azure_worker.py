"""Runs one instance as a subprocess: the API, an event endpoint for the steps, and discovery."""

import asyncio
from contextlib import suppress

from fastapi import Request

from adapters.azure.topic import parse_notification
from domain.errors import ServiceUnavailableError
from fiscalflow.runtime.azure import AzureSettings, open_azure_services
from fiscalflow.runtime.http_server import serve_app
from handlers.discovery import Discovery
from handlers.workflow import handle_notification
from web.app import create_api


async def main():
    async with open_azure_services(AzureSettings()) as services:
        context = services.documents.context

        async def get_services():
            return services

        app = create_api(get_services)

        @app.post("/events")
        async def handle_event(request: Request):
            event = await request.json()
            notification = parse_notification(event["id"], event["type"], event["time"], event["data"])
            await handle_notification(context, notification, run_all_due_steps=False)

        async with serve_app(app, "127.0.0.1", 0) as url:
            print(url, flush=True)  # noqa: T201
            discovery = Discovery(context)
            while True:
                with suppress(ServiceUnavailableError):
                    await discovery.sweep()
                await asyncio.sleep(context.policy.discovery_period_seconds)


if __name__ == "__main__":
    asyncio.run(main())
