"""Sends HTTP requests, and reports for each failure whether the request may have reached the server."""

from adapters.transport.http_transport import HttpTransport
from adapters.transport.protocol import HttpResponse, Transport, TransportError

__all__ = ["HttpResponse", "HttpTransport", "Transport", "TransportError"]
