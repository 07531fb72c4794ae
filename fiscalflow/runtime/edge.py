"""Builds and runs the edge agent. It imports no cloud code, to save memory.

The ZATCA unit is imported inside a function. `__lazy_modules__` has no effect on
Python 3.14, where every agent would then load the XML and signing libraries.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

from domain.errors import CommandError
from domain.russia import TaxSystem
from edge_agent.agent import Agent
from edge_agent.api.authentication import is_loopback
from edge_agent.api.routes import create_api
from edge_agent.cloud_client import CloudClient
from edge_agent.cloud_transport import CloudTransport
from edge_agent.register import RegisterSettings
from edge_agent.settings import UNIT_FILE, EdgeSettings
from fiscalflow.runtime.edge_buffer import open_locked_buffer, track_checkpoint
from fiscalflow.runtime.edge_register import open_register
from fiscalflow.runtime.http_server import serve_app

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_agent(settings: EdgeSettings, *, sandbox: bool = False) -> AsyncIterator[str]:
    is_edge_unit = (settings.data / UNIT_FILE).exists()
    _validate_settings(settings, sandbox=sandbox, is_edge_unit=is_edge_unit)
    if sandbox and not settings.tax_system:
        settings = settings.model_copy(update={"tax_system": TaxSystem.GENERAL})
    async with AsyncExitStack() as stack:
        buffer = await stack.enter_async_context(open_locked_buffer(settings, sandbox=sandbox))
        if not is_edge_unit and buffer.has_invoices():
            raise CommandError(
                f"{settings.data} holds a Saudi edge unit's invoices, but no {UNIT_FILE}. "
                "Put that file back, or run `fiscalflow edge onboard` with a new OTP."
            )
        register = cloud = edge_unit = health = None
        if is_edge_unit:
            from edge_agent.zatca_unit.routes import add_invoice_routes
            from edge_agent.zatca_unit.startup import open_edge_unit

            edge_unit, health = await open_edge_unit(buffer, settings.data)
        elif settings.signer == "register":
            register = await open_register(settings, buffer.timing, stack)
        get_chain_head = partial(edge_unit.chain.get_head, edge_unit.unit.id) if edge_unit else lambda: None
        await stack.enter_async_context(track_checkpoint(settings, buffer, get_chain_head))
        if settings.cloud and settings.key:
            transport = await stack.enter_async_context(aclosing(CloudTransport()))
            key = settings.key.get_secret_value()
            cloud = CloudClient(transport, settings.cloud, key, settings.cloud_timeout_seconds)

        token = settings.token.get_secret_value() if settings.token else None
        agent = Agent(
            buffer,
            settings.shop,
            settings,
            register,
            cloud,
            health,
            shop_name=settings.shop_name,
            language="en" if is_edge_unit else settings.language,
        )
        await stack.enter_async_context(agent.run_workers())
        api = create_api(agent, token, settings.allowed_origins)
        if edge_unit:
            add_invoice_routes(api, edge_unit)
        yield await stack.enter_async_context(serve_app(api, settings.host, settings.port))


def _validate_settings(settings: EdgeSettings, *, sandbox: bool, is_edge_unit: bool) -> None:
    is_atol = settings.register_driver == "atol"
    address_name = "register_url" if is_atol else "register_port"
    has_address = bool(settings.register_port or settings.register_url)
    if settings.register_url and not is_atol:
        raise CommandError('register_url is the address of ATOL Web Requests. Set register_driver = "atol".')
    if is_atol and (settings.register_port or settings.driver != RegisterSettings()):
        raise CommandError("register_port and [driver] are for a Shtrih register. ATOL needs register_url.")
    if is_edge_unit:
        if has_address or settings.signer == "cloud":
            raise CommandError(
                f"This agent is a Saudi edge unit, and signs locally. Remove {address_name} and signer."
            )
    elif settings.signer == "cloud":
        if has_address:
            raise CommandError(f'A sale has one signer. Set either {address_name} or signer = "cloud".')
        if not settings.cloud:
            raise CommandError('signer = "cloud" needs --cloud and --key.')
    elif sandbox and has_address:
        raise CommandError(f"A sandbox never uses a real register. Drop --sandbox, or {address_name}.")
    elif not sandbox and not has_address:
        raise CommandError(
            f"Nothing would sign the sales. Give --{address_name.replace('_', '-')}, "
            'or set signer = "cloud" '
            "in a shop with no register, or try the agent with --sandbox. "
            "A Saudi edge unit needs its unit.json, or `fiscalflow edge onboard` first."
        )
    if bool(settings.cloud) != bool(settings.key):
        raise CommandError("Give both --cloud and --key, the key that the cloud issued to this device.")
    if not is_loopback(settings.host) and not settings.token:
        raise CommandError(
            f"Any client of {settings.host} could print receipts. Set a token, or use 127.0.0.1."
        )
    if not settings.cloud:
        log.warning("No cloud is set, so receipts stay in the buffer.")
    elif settings.cloud.startswith("http:") and not is_loopback(urlsplit(settings.cloud).netloc):
        log.warning("The cloud's address is not https, so the key and the sales are sent unencrypted.")
