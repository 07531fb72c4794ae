"""A simulator of ATOL Web Requests with one register. Its fiscal signs are not valid."""

from simulators.web_requests.faults import TaskFault, TaskFaultKind
from simulators.web_requests.queue import WebRequestsSimulator

__all__ = ["TaskFault", "TaskFaultKind", "WebRequestsSimulator"]
