"""A simulator of a Shtrih-M register's byte protocol. Its fiscal signs are not valid."""

from simulators.register.faults import Fault, RegisterFaultKind
from simulators.register.faults import RegisterFaultKind as Mishap  # The name in release 0.1.0.
from simulators.register.machine import Machine, Model
from simulators.register.memory import DriveDocument, DriveDocumentType, ReceiptLine
from simulators.register.ports import MemoryPort, serve_pty, serve_tcp
from simulators.register.wire import RegisterSimulator

__all__ = [
    "DriveDocument",
    "DriveDocumentType",
    "Fault",
    "Machine",
    "MemoryPort",
    "Mishap",
    "Model",
    "ReceiptLine",
    "RegisterFaultKind",
    "RegisterSimulator",
    "serve_pty",
    "serve_tcp",
]
