"""Adds to uvicorn's connection what it lacks: a header limit, timeouts, and eviction of idle connections.

Its `limit_concurrency` is no substitute: idle connections keep their descriptors, and every request gets 503.
"""

import asyncio
import heapq
import itertools
import json
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any, cast, override

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

MAX_HEADER_BYTES = 64 * 1024
MAX_PIPELINED_REQUESTS = 128
READ_TIMEOUT_SECONDS = 20
MIN_BODY_BYTES_PER_SECOND = 500
WRITE_TIMEOUT_SECONDS = 60
MAX_UNSENT_BYTES = 256 * 1024 * 1024
KEEP_ALIVE_SECONDS = 75
LINGER_SECONDS = 2

_activity_counter = itertools.count()


class LimitedConnection(HttpToolsProtocol):
    """Its server calls `advance_all_timeouts` once a second, which is cheaper than per-request timers."""

    def __init__(
        self,
        *arguments: Any,
        max_connections: int,
        on_closed: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        self._max_connections, self._on_closed = max_connections, on_closed
        self._header_bytes = 0
        """Bytes since the last body data or the end of the last headers, so trailers count too."""
        self._is_receiving, self._is_in_body = True, False
        self._seconds_left: float = READ_TIMEOUT_SECONDS
        self._unsent_bytes = self._write_stall_seconds = 0
        self._last_activity = next(_activity_counter)

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._max_connections:
            self._evict_connections()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._on_closed()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        self._last_activity = next(_activity_counter)
        # The parser buffers a header until it ends, so it never gets more than the limit allows.
        while len(data) > (allowed_bytes := MAX_HEADER_BYTES - self._header_bytes):
            self._feed_parser(memoryview(data)[:allowed_bytes])
            if self.parser is None or self.transport.is_closing():
                return
            if self._header_bytes == MAX_HEADER_BYTES:
                self._refuse_request(
                    431, f"The URL and headers are larger than the limit of {MAX_HEADER_BYTES:,} bytes."
                )
                return
            data = memoryview(data)[allowed_bytes:]
        self._feed_parser(data)

    def _feed_parser(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self._truncate_pipeline()

    def _truncate_pipeline(self) -> None:
        """Serve the queued requests within the limit, refuse the next one, and discard the rest."""
        while len(self.pipeline) > MAX_PIPELINED_REQUESTS:
            self.pipeline.popleft()
        self.cycle, _ = self.pipeline[0]
        detail = f"The connection is over the limit of {MAX_PIPELINED_REQUESTS} pipelined requests."
        self.cycle.on_response = partial(self._refuse_request, 429, detail)
        self._is_receiving = self._is_in_body = False
        self.parser = None  # type: ignore[assignment]

    # These run for every request, and name the base class because that is faster than super().
    @override
    def on_message_begin(self) -> None:
        self._is_receiving, self._seconds_left = True, READ_TIMEOUT_SECONDS
        HttpToolsProtocol.on_message_begin(self)

    @override
    def on_headers_complete(self) -> None:
        self._header_bytes, self._seconds_left, self._is_in_body = 0, READ_TIMEOUT_SECONDS, True
        HttpToolsProtocol.on_headers_complete(self)

    @override
    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._seconds_left < READ_TIMEOUT_SECONDS:
            earned_seconds = len(body) / MIN_BODY_BYTES_PER_SECOND
            self._seconds_left = min(self._seconds_left + earned_seconds, READ_TIMEOUT_SECONDS)
        HttpToolsProtocol.on_body(self, body)

    @override
    def on_message_complete(self) -> None:
        self._is_receiving, self._is_in_body, self._seconds_left = False, False, KEEP_ALIVE_SECONDS
        HttpToolsProtocol.on_message_complete(self)

    @staticmethod
    def advance_all_timeouts(connections: Iterable[LimitedConnection]) -> None:
        """Count one second, and close the stalled connections whose responses exceed `MAX_UNSENT_BYTES`."""
        stalled_bytes = 0
        for connection in list(connections):
            connection._advance_timeouts()
            if connection._write_stall_seconds:
                if stalled_bytes > MAX_UNSENT_BYTES:
                    connection.transport.abort()
                stalled_bytes += connection._unsent_bytes

    def _advance_timeouts(self) -> None:
        """Count one second against the client, unless it is waiting for the server."""
        previous_unsent_bytes, self._unsent_bytes = self._unsent_bytes, self.transport.get_write_buffer_size()
        is_stalled = 0 < self._unsent_bytes == previous_unsent_bytes
        self._write_stall_seconds = self._write_stall_seconds + 1 if is_stalled else 0
        if self._unsent_bytes:
            if not is_stalled:
                self._last_activity = next(_activity_counter)
            elif self._write_stall_seconds >= WRITE_TIMEOUT_SECONDS:
                self.transport.abort()
        elif self._is_waiting_for_client():
            self._seconds_left -= 1
            if self._seconds_left < 0:
                self._close_connection(
                    408,
                    f"The request did not arrive within the limit of {READ_TIMEOUT_SECONDS} seconds, "
                    f"plus one for every {MIN_BODY_BYTES_PER_SECOND} bytes of its body.",
                )

    def _is_waiting_for_client(self) -> bool:
        if self.cycle is None or self.cycle.response_complete or self.cycle.disconnected:
            return True
        return self.cycle.more_body and not self.flow.read_paused

    def _evict_connections(self) -> None:
        """Close the waiting connections that were silent for longest, or this one if all others are busy."""
        connections = cast(Iterable[LimitedConnection], self.connections)
        candidates = [
            other
            for other in connections
            if other is not self and (other._write_stall_seconds or other._is_waiting_for_client())
        ]
        # Closing several spreads the cost of the scan over the next connections.
        eviction_count = self._max_connections // 32 + 1
        for evicted in heapq.nsmallest(eviction_count, candidates, attrgetter("_last_activity")) or [self]:
            evicted._close_connection(
                503, f"The server is at its limit of {self._max_connections:,} connections. Try again."
            )

    def _close_connection(self, status: int, detail: str) -> None:
        self.connections.discard(self)
        if self.transport.get_write_buffer_size():
            self.transport.abort()
            return
        if self._is_receiving:
            self._send_error(status, detail)
        self.transport.close()

    def _refuse_request(self, status: int, detail: str) -> None:
        """Respond, then discard input briefly: a close would reset the connection before the client reads."""
        if self.transport.is_closing():
            return
        self._send_error(status, detail)
        self._is_receiving, self._seconds_left = False, LINGER_SECONDS
        self.parser = None  # type: ignore[assignment]
        self.flow.resume_reading()
        self.transport.write_eof()

    def _send_error(self, status: int, detail: str) -> None:
        """Abandon the current request, and send the error unless the client would misattribute it."""
        cycle = self.cycle
        if cycle is not None and not cycle.response_complete:
            cycle.disconnected = True
            cycle.message_event.set()
        is_next_response = cycle is None or (
            not cycle.response_started if self._is_in_body else cycle.response_complete
        )
        if is_next_response and not self.pipeline and not self.transport.is_closing():
            body = json.dumps({"detail": detail}).encode()
            headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d" % len(body)
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[status], headers, body))
