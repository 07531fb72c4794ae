"""Passes accepted connections from the main process to child workers, as descriptors on a Unix socket.

If the workers shared the listening socket, the first to wake would accept a client's whole connection pool.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger(__name__)

MAX_ACCEPTS_PER_EVENT = 64
ACCEPT_RETRY_SECONDS = 1

type ConnectionHandler = Callable[[socket.socket], None]


@contextmanager
def accept_connections(listener: socket.socket, handle_connection: ConnectionHandler) -> Iterator[None]:
    """Pass each new connection to `handle_connection`. On exit, close `listener`."""
    loop = asyncio.get_running_loop()

    def resume_accepting() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener.fileno(), accept_pending)

    def accept_pending() -> None:
        for _ in range(MAX_ACCEPTS_PER_EVENT):
            try:
                connection, _address = listener.accept()
            except BlockingIOError, ConnectionAbortedError:
                return
            except OSError as error:  # For example no free descriptor. The listener stays readable.
                log.error("A connection could not be accepted: %s", error)
                loop.remove_reader(listener.fileno())
                loop.call_later(ACCEPT_RETRY_SECONDS, resume_accepting)
                return
            handle_connection(connection)

    with listener:
        listener.setblocking(False)
        resume_accepting()
        try:
            yield
        finally:
            loop.remove_reader(listener.fileno())


def try_send_connection(handoff: socket.socket, connection: socket.socket) -> bool:
    """Return False if the worker is stopping, has exited or has a full queue. Else close `connection`."""
    try:
        socket.send_fds(handoff, [b"c"], [connection.fileno()])
    except OSError:
        return False
    connection.close()
    return True


@contextmanager
def receive_connections(
    handoff: socket.socket, handle_connection: ConnectionHandler, count_closed: Callable[[], None]
) -> Iterator[None]:
    """Pass each received connection to `handle_connection`. On exit, make further sends fail."""
    loop = asyncio.get_running_loop()

    def receive_pending() -> None:
        with suppress(BlockingIOError):
            while (message := socket.recv_fds(handoff, 1, 1))[0]:
                if descriptors := message[1]:
                    handle_connection(socket.socket(fileno=descriptors[0]))
                else:  # The kernel closed it, as this process has no free descriptor.
                    count_closed()

    with handoff:
        handoff.setblocking(False)
        loop.add_reader(handoff.fileno(), receive_pending)
        try:
            yield
        finally:
            loop.remove_reader(handoff.fileno())
            handoff.shutdown(socket.SHUT_RD)
            receive_pending()
