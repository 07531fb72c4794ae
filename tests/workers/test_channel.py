"""Calls between two workers."""

import asyncio
import socket
import sys

import pytest

from domain.errors import ServiceUnavailableError
from fiscalflow.runtime.workers.channel import Channel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix sockets")


async def test_the_text_of_an_unexpected_error_is_logged_and_not_returned(caplog):
    async def raise_error():
        raise ValueError("internal detail")

    caller, callee = [Channel(*await asyncio.open_unix_connection(sock=end)) for end in socket.socketpair()]
    callee.procedures["raise_error"] = raise_error
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(channel.serve_calls()) for channel in (caller, callee)]
        with pytest.raises(ServiceUnavailableError) as raised:
            await caller.call_procedure("raise_error")
        tasks[0].cancel()

    assert "internal detail" in caplog.text
    assert "internal detail" not in str(raised.value)
