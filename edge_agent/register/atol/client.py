"""Posts tasks to the queue of ATOL Web Requests, and polls for their results."""

from base64 import b64encode
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from random import Random
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

import msgspec
from msgspec import Raw, Struct

from adapters.transport import HttpResponse, Transport, TransportError
from edge_agent.register.atol.error_codes import NO_LINK_MESSAGE, build_register_error
from edge_agent.register.atol.responses import QueueState, TaskError, TaskResult, TaskResults
from edge_agent.register.errors import NO_PAPER_MESSAGE, Cause, RegisterError, ResponseLostError

type Task = dict[str, Any]
type Sleep = Callable[[float], Awaitable[None]]

QUERY_TIMEOUT_S = 6
PRINT_TIMEOUT_S = 120

_HTTP_TIMEOUT_S = 3
_FIRST_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.01, 0.1
_FENCE_TASK = {"type": "getFnStatus"}
_encode = msgspec.json.Encoder(decimal_format="number").encode


class WebRequestsAddress(Struct, frozen=True):
    url: str
    device_id: str | None = None
    """Selects one of the server's registers. By default, the server's default one."""
    credentials: str | None = None
    """`USER:PASSWORD`, if the server requires Basic authentication."""


class WebRequestsClient:
    def __init__(self, transport: Transport, address: WebRequestsAddress, sleep: Sleep, rng: Random) -> None:
        self._transport, self._sleep, self._rng = transport, sleep, rng
        self._url = address.url.rstrip("/") + "/api/v2/"
        self._query = f"?{urlencode({'deviceID': address.device_id})}" if address.device_id else ""
        self._headers = {"Content-Type": "application/json"}
        if address.credentials:
            self._headers["Authorization"] = f"Basic {b64encode(address.credentials.encode()).decode()}"

    def generate_task_id(self) -> str:
        return str(UUID(int=self._rng.getrandbits(128), version=4))

    async def run_tasks(
        self, tasks: Sequence[Task], timeout_s: float = QUERY_TIMEOUT_S, task_id: str | None = None
    ) -> list[Raw]:
        """Run `tasks` in order and return their results. After a RegisterError, they may have run."""
        task_id = task_id or self.generate_task_id()
        response = await self._post_tasks(task_id, tasks)
        if response.status == 409:
            raise RegisterError(Cause.LINK, f"{NO_LINK_MESSAGE}.")
        if (queue := _decode_body(response.body or b"{}", QueueState)).is_blocked:
            await self._cancel_task(task_id)
            raise _build_blocked_error(queue)
        results = await self._poll_results(task_id, timeout_s)
        if failed := next((result for result in results if result.status != "ready"), None):
            error = failed.error or TaskError()
            raise build_register_error(error.code, error.description or "")
        if len(results) != len(tasks):
            raise ResponseLostError(f"ATOL Web Requests returned {len(results)} of {len(tasks)} results.")
        return [result.result for result in results]

    async def fence_task(self, task_id: str) -> TaskResult:
        """Wait until the task `task_id` has ended or can never start, and return what the server holds.

        A 404 does not prove that, because the request may still be in transit. So this posts a harmless
        task under the same `uuid`: the server accepts only the first of the two.
        """
        await self._post_tasks(task_id, [_FENCE_TASK])
        return (await self._poll_results(task_id, QUERY_TIMEOUT_S))[0]

    async def _post_tasks(self, task_id: str, tasks: Sequence[Task]) -> HttpResponse:
        body = _encode({"uuid": task_id, "request": tasks})
        return await self._send_request("POST", "requests", body, (200, 201, 409))

    async def _poll_results(self, task_id: str, timeout_s: float) -> list[TaskResult]:
        interval_s, waited_s = _FIRST_POLL_INTERVAL_S, 0.0
        while True:
            response = await self._send_request("GET", f"requests/{task_id}", None, (200, 404))
            if response.status == 404:
                raise ResponseLostError(
                    "ATOL Web Requests does not have the task. It restarted, or has no register connected."
                )
            results = _decode_body(response.body, TaskResults).results
            if results and all(result.is_final for result in results):
                return results
            if any(result.status == "blocked" for result in results):
                response = await self._send_request("GET", "getRequestsQueueStatus", None, (200,))
                if (queue := _decode_body(response.body, QueueState)).is_blocked:
                    raise _build_blocked_error(queue)
            if waited_s >= timeout_s:
                await self._cancel_task(task_id)
                raise RegisterError(Cause.BUSY, f"The register has not finished in {timeout_s:g} s.")
            await self._sleep(interval_s)
            waited_s, interval_s = waited_s + interval_s, min(2 * interval_s, _MAX_POLL_INTERVAL_S)

    async def _cancel_task(self, task_id: str) -> None:
        """Remove a task that has not started, so that it does not run long after its caller has gone."""
        with suppress(RegisterError):
            await self._send_request("DELETE", f"requests/{task_id}", None, (200,))

    async def _send_request(
        self, method: str, path: str, body: bytes | None, expected_statuses: tuple[int, ...]
    ) -> HttpResponse:
        try:
            response = await self._transport.send_request(
                method, self._url + path + self._query, self._headers, body, _HTTP_TIMEOUT_S
            )
        except TransportError as error:
            message = f"ATOL Web Requests does not respond: {error}. Check that it is running."
            raise (
                ResponseLostError(message) if error.may_have_arrived else RegisterError(Cause.LINK, message)
            ) from None
        if response.status in expected_statuses:
            return response
        if response.status in (401, 403):
            raise RegisterError(
                Cause.SETUP,
                f"ATOL Web Requests refuses access (HTTP {response.status}). "
                "Check register_credentials and the register's licence.",
            )
        raise RegisterError(
            Cause.LINK,
            f"ATOL Web Requests returned HTTP {response.status}. Check register_url and register_device_id.",
        )


def decode_result[T](result: Raw, result_type: type[T]) -> T:
    return _decode_body(bytes(result), result_type)


def _decode_body[T](body: bytes, body_type: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=body_type)
    except (ValueError, RecursionError) as error:
        raise ResponseLostError(f"The response of ATOL Web Requests is invalid: {error}.") from None


def _build_blocked_error(queue: QueueState) -> RegisterError:
    if queue.block_reason == "paperError":
        return RegisterError(Cause.PAPER, f"{NO_PAPER_MESSAGE}.")
    return RegisterError(Cause.LINK, f"{NO_LINK_MESSAGE}.")
