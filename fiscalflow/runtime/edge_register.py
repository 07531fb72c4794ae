"""Builds the edge agent's register driver. A register simulator is imported only for a sandbox."""

__lazy_modules__ = ["adapters.transport", "edge_agent.register"]

import logging
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from adapters.transport import HttpTransport, Transport
from domain.errors import CommandError
from edge_agent.register import (
    AtolRegister,
    PortInUse,
    Register,
    RegisterDriver,
    SerialPort,
    WebRequestsAddress,
    lock_register,
)
from edge_agent.settings import EdgeSettings
from edge_agent.timing import Timing

if TYPE_CHECKING:
    from simulators.register import Model

log = logging.getLogger(__name__)


async def open_register(settings: EdgeSettings, timing: Timing, stack: AsyncExitStack) -> RegisterDriver:
    """Return the driver. Without a register's address in `settings`, it drives a simulator."""
    if not (settings.register_port or settings.register_url):
        log.warning("The register is simulated. Nothing is really fiscalised.")
    open_driver = _open_atol if settings.register_driver == "atol" else _open_shtrih
    try:
        register = await open_driver(settings, timing, stack)
    except (PortInUse, ValueError) as error:
        raise CommandError(str(error)) from None
    register.required_inn = settings.inn
    return register


async def _open_shtrih(settings: EdgeSettings, timing: Timing, stack: AsyncExitStack) -> RegisterDriver:
    if settings.register_port:
        port = await stack.enter_async_context(SerialPort(settings.register_port, settings.baudrate))
        return Register(port, settings.driver, now=timing.now)
    from simulators.register import MemoryPort, RegisterSimulator

    simulator = RegisterSimulator(
        _build_model(settings), directory=settings.data / "register", now=timing.now
    )
    return Register(MemoryPort(simulator), settings.driver, now=timing.now)


async def _open_atol(settings: EdgeSettings, timing: Timing, stack: AsyncExitStack) -> RegisterDriver:
    if not (url := settings.register_url):
        from fiscalflow.runtime.simulator_transport import SIMULATOR_ADDRESS, InProcessTransport
        from simulators.web_requests import WebRequestsSimulator

        simulator = WebRequestsSimulator(
            _build_model(settings), directory=settings.data / "register", now=timing.now
        )
        return AtolRegister(InProcessTransport(simulator.handle), SIMULATOR_ADDRESS, now=timing.now)
    device_id, secret = settings.register_device_id, settings.register_credentials
    stack.callback(lock_register(f"{urlsplit(url).netloc.lower()}/{device_id}", url))
    transport: Transport = await stack.enter_async_context(aclosing(HttpTransport()))
    address = WebRequestsAddress(url, device_id, secret.get_secret_value() if secret else None)
    return AtolRegister(transport, address, now=timing.now)


def _build_model(settings: EdgeSettings) -> Model:
    from simulators.register import Model

    return Model(inn=settings.inn) if settings.inn else Model()
