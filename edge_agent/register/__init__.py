"""Cash register drivers, one per directory, and what they share. Each implements `RegisterDriver`."""

# An agent with a Shtrih register never loads the other driver.
__lazy_modules__ = ["edge_agent.register.atol.client", "edge_agent.register.atol.driver"]

from edge_agent.register.atol.client import WebRequestsAddress
from edge_agent.register.atol.driver import AtolRegister
from edge_agent.register.cash import CashDirection, CashIntent, CashMove, CashMoved, CashOutcome
from edge_agent.register.driver import RegisterDriver
from edge_agent.register.errors import Cause, RegisterError
from edge_agent.register.outcomes import (
    DrivePosition,
    InDoubt,
    Intent,
    Outcome,
    Postponed,
    PrintState,
    Refused,
    Signed,
)
from edge_agent.register.port import Port, PortInUse, SerialPort, lock_register
from edge_agent.register.shift import Cashier, ClosedShift, OpenedShift, ShiftTotals
from edge_agent.register.shtrih.driver import Register
from edge_agent.register.shtrih.settings import RegisterSettings
from edge_agent.register.status import ArchiveScan, RegisterStatus, ShiftState

__all__ = [
    "ArchiveScan",
    "AtolRegister",
    "CashDirection",
    "CashIntent",
    "CashMove",
    "CashMoved",
    "CashOutcome",
    "Cashier",
    "Cause",
    "ClosedShift",
    "DrivePosition",
    "InDoubt",
    "Intent",
    "OpenedShift",
    "Outcome",
    "Port",
    "PortInUse",
    "Postponed",
    "PrintState",
    "Refused",
    "Register",
    "RegisterDriver",
    "RegisterError",
    "RegisterSettings",
    "RegisterStatus",
    "SerialPort",
    "ShiftState",
    "ShiftTotals",
    "Signed",
    "WebRequestsAddress",
    "lock_register",
]
