"""Remote procedure calls, in both directions, between the main process and one child worker."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from domain.errors import ServiceUnavailableError

log = logging.getLogger(__name__)

type Procedure = Callable[[], Awaitable[object]]
type Procedures = Mapping[str, Procedure]

_LENGTH_BYTES = 4


class ChannelClosedError(ServiceUnavailableError):
    def __init__(self) -> None:
        super().__init__("A worker process has exited.")


class Channel:
    """A message is a call ID, a procedure's name and a result. A call has no result, and a reply no name."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.procedures: dict[str, Procedure] = {}
        """What the other process may call, by name."""
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}

    async def call_procedure(self, name: str) -> Any:
        if self._writer.is_closing():
            raise ChannelClosedError
        call_id = next(self._call_ids)
        reply = self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send_message(call_id, name, None)
            if isinstance(result := await reply, ServiceUnavailableError):
                raise result
            return result
        finally:
            del self._replies[call_id]

    async def serve_calls(self) -> None:
        """Answer the other process's calls and receive its replies, until it closes the socket."""
        answers: set[asyncio.Task[None]] = set()
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                    call_id, name, result = pickle.loads(await self._reader.readexactly(length))
                    if name:
                        answers.add(task := asyncio.create_task(self._handle_call(call_id, name)))
                        task.add_done_callback(answers.discard)
                    else:
                        self._set_reply(call_id, result)
        finally:
            self._writer.close()
            for call_id in self._replies:
                self._set_reply(call_id, ChannelClosedError())
            for task in answers:
                task.cancel()

    async def _handle_call(self, call_id: int, name: str) -> None:
        try:
            result = await self.procedures[name]()
        except ServiceUnavailableError as error:
            result = ServiceUnavailableError(str(error))  # A subclass may not be picklable.
        except Exception:
            log.exception("A call from another worker failed")
            # The message becomes the response of /health, which needs no key.
            result = ServiceUnavailableError("An unexpected error was logged.")
        self._send_message(call_id, None, result)

    def _set_reply(self, call_id: int, result: object) -> None:
        if (reply := self._replies.get(call_id)) and not reply.done():
            reply.set_result(result)

    def _send_message(self, call_id: int, name: str | None, result: object) -> None:
        message = pickle.dumps((call_id, name, result))
        if not self._writer.is_closing():
            self._writer.write(len(message).to_bytes(_LENGTH_BYTES) + message)
