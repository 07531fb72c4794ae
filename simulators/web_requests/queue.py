"""The server's HTTP routes and its task queue. It consumes and produces values, and performs no I/O."""

from base64 import b64encode
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, structs

from simulators.register.machine import Deliver, Machine, Model
from simulators.register.memory import DriveDocument
from simulators.web_requests.faults import TaskFault, TaskFaultKind
from simulators.web_requests.receipts import OPERATIONS, TaskError
from simulators.web_requests.tasks import Json, TaskRunner
from simulators.wire import Dropped, Request, Response

_PREFIX = "/api/v2/"
_FISCAL_TASKS = (*OPERATIONS, "openShift", "closeShift")
_NO_LINK = TaskError(2, "Нет связи")
_INTERRUPTED = TaskError(502, "Выполнение прервано из-за предыдущих ошибок")
_CANCELED = TaskError(503, "Задание отменено")


class _PostedRequest(Struct):
    uuid: Annotated[str, Meta(min_length=1)]
    request: Annotated[list[Json], Meta(min_length=1)] | Json


_decode_request = msgspec.json.Decoder(_PostedRequest, float_hook=Decimal).decode


@dataclass
class _Job:
    """One posted request. It has a result for each task that has ended."""

    uuid: str
    tasks: list[Json]
    fault: TaskFault | None = None
    results: list[Json] = field(default_factory=list)
    status: str = "wait"
    due_at: float = 0
    last_document: int = 0


def _get_local_time() -> datetime:
    return datetime.now().astimezone()


class WebRequestsSimulator:
    """A simulated server with one register. The queue advances whenever a request arrives.

    `model`, `directory` and `deliver` are those of `RegisterSimulator`. Tasks are kept in memory only.

    Serve `simulators.web_requests.WebRequestsSimulator` with `serve_web_requests`, and append a `TaskFault`
    to `faults`. `restart()` forgets every task. `runner.rejected_codes` and `runner.is_marking_online`
    control the check of marking codes.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        directory: Path | None = None,
        now: Callable[[], datetime] = _get_local_time,
        deliver: Deliver | None = None,
        credentials: str | None = None,
        device_id: str = "1",
    ) -> None:
        self.machine = Machine(model or Model(), now, directory, deliver)
        self.runner = TaskRunner(self.machine)
        self.plugged_in = True
        self.faults: list[TaskFault] = []
        # Execution count by task type, including tasks that returned an error.
        self.executed: Counter[str] = Counter()
        self._authorization = credentials and f"Basic {b64encode(credentials.encode()).decode()}"
        self._device_id = device_id
        self._jobs: dict[str, _Job] = {}
        self._queue: deque[_Job] = deque()
        self._delayed_jobs: list[_Job] = []
        self._block_reason = self._blocked_uuid = ""
        self._link_down_until = self._server_down_until = 0.0

    @property
    def documents(self) -> list[DriveDocument]:
        """Every document that the drive has signed, oldest first."""
        return self.machine.memory.documents

    @property
    def receipts(self) -> list[DriveDocument]:
        """The receipts and the corrections."""
        return [document for document in self.documents if document.operation]

    def run_due_tasks(self) -> bool:
        """Run the tasks that are due, as a request does. Return whether any is still queued or in transit."""
        self._advance_queue()
        return bool(self._queue or self._delayed_jobs)

    def restart(self, seconds: float = 0) -> None:
        """Forget every task and result, and stay down for `seconds`."""
        self._jobs.clear()
        self._queue.clear()
        self._delayed_jobs.clear()  # Their connections close with the process.
        self._block_reason = self._blocked_uuid = ""
        self._server_down_until = self.machine.read_timer_s() + seconds

    def handle(self, request: Request) -> Response | Dropped:
        self._advance_queue()
        if self.machine.read_timer_s() < self._server_down_until:
            return Dropped()
        if self._authorization and request.headers.get("authorization") != self._authorization:
            return _build_response(401)
        if not request.path.startswith(_PREFIX) or request.query.get("deviceID") not in (
            None,
            self._device_id,
        ):
            return _build_response(404)
        match request.method, request.path.removeprefix(_PREFIX).split("/"):
            case "POST", ["requests"]:
                return self._post_job(request.body)
            case "GET", ["getRequestsQueueStatus"]:
                return _build_response(200, {"number": len(self._queue)} | self._get_block_fields())
            case "GET", ["requests", uuid] if uuid in self._jobs:
                return _build_response(200, {"results": _list_results(self._jobs[uuid])})
            case "DELETE", ["requests", uuid] if uuid in self._jobs:
                return self._cancel_job(self._jobs[uuid])
        return _build_response(404)

    def _post_job(self, body: bytes) -> Response | Dropped:
        try:
            posted = _decode_request(body)
        except ValueError, RecursionError:
            return _build_response(400)
        job = _Job(posted.uuid, posted.request if isinstance(posted.request, list) else [posted.request])
        if job.uuid in self._jobs:
            return _build_response(409)
        job.fault = fault = self._consume_fault(job)
        kind, seconds = (fault.kind, fault.seconds) if fault else (None, 0)
        if kind in (TaskFaultKind.REQUEST_DELAYED, TaskFaultKind.SLOW):
            job.due_at = self.machine.read_timer_s() + seconds
        if kind is TaskFaultKind.REQUEST_DELAYED:
            self._delayed_jobs.append(job)
        elif kind is not TaskFaultKind.REQUEST_LOST:
            self._enqueue_job(job)
        response = _build_response(
            201, {"number": len(self._jobs), "uuid": job.uuid} | self._get_block_fields()
        )
        self._advance_queue()
        if kind in (TaskFaultKind.REQUEST_LOST, TaskFaultKind.RESPONSE_LOST):
            self._server_down_until = self.machine.read_timer_s() + seconds
            return Dropped()
        return Dropped() if kind is TaskFaultKind.REQUEST_DELAYED else response

    def _enqueue_job(self, job: _Job) -> None:
        self._jobs[job.uuid] = job
        self._queue.append(job)

    def _cancel_job(self, job: _Job) -> Response:
        if job.status != "wait":
            return _build_response(409)
        self._queue.remove(job)
        job.status, job.results = "canceled", [_format_error("canceled", _CANCELED)] * len(job.tasks)
        return _build_response(200)

    def _consume_fault(self, job: _Job) -> TaskFault | None:
        for index, fault in enumerate(self.faults):
            if fault.task_type in (None, *(task.get("type") for task in job.tasks)):
                if not fault.skip:
                    return self.faults.pop(index)
                self.faults[index] = structs.replace(fault, skip=fault.skip - 1)
        return None

    def _advance_queue(self) -> None:
        now = self.machine.read_timer_s()
        for job in [job for job in self._delayed_jobs if job.due_at < now]:
            self._delayed_jobs.remove(job)
            if job.uuid not in self._jobs:
                self._enqueue_job(job)
        self.machine.send_to_ofd()
        while self._try_unblock() and self._queue:
            job = self._queue[0]
            job.status = "inProgress"
            if now < job.due_at:
                return
            if len(job.results) == len(job.tasks):
                self._queue.popleft()
            elif job.results and job.results[-1]["status"] != "ready":
                job.results.append(_format_error("interrupted", _INTERRUPTED))
            else:
                self._run_next_task(job)

    def _run_next_task(self, job: _Job) -> None:
        task, fault = job.tasks[len(job.results)], job.fault
        if fault and fault.task_type in (None, task.get("type")):
            job.fault = None
        else:
            fault = None
        kind, seconds = (fault.kind, fault.seconds) if fault else (None, 0)
        job.last_document, result = self.machine.last_document.number, None
        if self._is_link_up() and kind not in _FAULTS_BEFORE_EXECUTION:
            result = self._execute_task(task)
        if kind in (TaskFaultKind.RESTART_BEFORE, TaskFaultKind.RESTART_AFTER):
            self.restart(seconds)
            return
        if kind in (TaskFaultKind.LINK_LOST_BEFORE, TaskFaultKind.LINK_LOST_AFTER):
            self._link_down_until, result = self.machine.read_timer_s() + seconds, None
            self.runner.checked_codes.clear()
        elif fault and kind in (TaskFaultKind.ERROR_BEFORE, TaskFaultKind.ERROR_AFTER):
            result = _format_error("error", TaskError(fault.error, f"Ошибка {fault.error}"))
        elif kind is TaskFaultKind.PAPER_OUT:
            self.machine.run_out_of_paper(while_printing=True)
            if result and "fiscalParams" in (result["result"] or ()):
                result["result"]["warnings"] = {"notPrinted": True}
                self._block_reason, self._blocked_uuid = "paperError", job.uuid
        if not result and task.get("type") in _FISCAL_TASKS:
            job.status, self._block_reason, self._blocked_uuid = "blocked", "connectionError", job.uuid
        else:
            job.results.append(result or _format_error("error", _NO_LINK))

    def _execute_task(self, task: Json) -> Json:
        self.executed[str(task.get("type"))] += 1
        try:
            return _format_success(self.runner.run_task(task))
        except TaskError as error:
            return _format_error("error", error)

    def _try_unblock(self) -> bool:
        """Return whether the queue may advance. A blocked task is decided by the last document's number."""
        if self._block_reason == "connectionError" and self._is_link_up():
            job, number = self._queue[0], self.machine.last_document.number
            job.results.append(
                _format_success({"fiscalParams": {"fiscalDocumentNumber": number}})
                if number > job.last_document
                else _format_error("error", _NO_LINK)
            )
        elif self._block_reason == "paperError" and self.machine.has_paper:
            self.machine.continue_printing()
        elif self._block_reason:
            return False
        self._block_reason = self._blocked_uuid = ""
        return True

    def _is_link_up(self) -> bool:
        return self.plugged_in and self.machine.read_timer_s() >= self._link_down_until

    def _get_block_fields(self) -> Json:
        reason = self._block_reason
        return {"isBlocked": bool(reason), "blockedUUID": self._blocked_uuid, "blockReason": reason}


_FAULTS_BEFORE_EXECUTION = (
    TaskFaultKind.RESTART_BEFORE,
    TaskFaultKind.LINK_LOST_BEFORE,
    TaskFaultKind.ERROR_BEFORE,
)


def _list_results(job: _Job) -> list[Json]:
    statuses = [job.status] + ["wait"] * len(job.tasks)
    unfinished = [{"status": status} for status in statuses[: len(job.tasks) - len(job.results)]]
    return job.results + unfinished


def _format_success(result: Any) -> Json:
    return {"status": "ready", "error": {"code": 0, "description": "Ошибок нет"}, "result": result}


def _format_error(status: str, error: TaskError) -> Json:
    return {"status": status, "error": {"code": error.code, "description": error.description}, "result": None}


def _build_response(status: int, body: Json | None = None) -> Response:
    return Response(status, msgspec.json.encode(body or {}), {"Content-Type": "application/json"})
