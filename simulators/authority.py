"""Base class of the simulated authorities: ledger, call log and fault injection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from simulators.clock import Clock
from simulators.faults import Fault, FaultQueue
from simulators.store import SimulatorStore
from simulators.wire import (
    Delayed,
    Dropped,
    Outcome,
    Request,
    RequestRejectedError,
    Response,
    build_gateway_page,
    build_json_response,
    build_text_response,
)

Record = dict[str, Any]


class Authority(ABC):
    def __init__(
        self, name: str, store: SimulatorStore, clock: Clock, options_by_kind: Mapping[str, tuple[str, ...]]
    ) -> None:
        self.name = name
        self._store = store
        self._clock = clock
        self._faults = FaultQueue(options_by_kind, self._check_fault)

    @abstractmethod
    def handle(self, request: Request) -> Outcome:
        """Handle a request whose path is relative to this authority."""

    @abstractmethod
    def _check_fault(self, fault: Fault) -> None:
        """Raise ValueError if an option of `fault` has a value that this authority does not support."""

    @abstractmethod
    def _build_status_response(self, status: int) -> Response:
        """Return the service's default response for `status`, which carries no document result."""

    def ledger(self, skip: int = 0) -> list[Record]:
        """Return the bookings after the first `skip`, oldest first. Duplicates are listed separately."""
        return self._store.list_entries(f"{self.name}.ledger", skip)

    def calls(self, skip: int = 0) -> list[Record]:
        """Return the received calls after the first `skip`, oldest first, including failed ones."""
        return self._store.list_entries(f"{self.name}.calls", skip)

    def inject(
        self, /, kind: str, times: int | None = 1, invoice_number: str | None = None, **options: object
    ) -> None:
        """Queue a fault for the next `times` matching calls, or until cleared if `times` is None."""
        self._faults.add(kind, times, {"invoice_number": invoice_number, **options})

    def faults(self) -> list[Record]:
        return [fault.model_dump(exclude_unset=True) for fault in self._faults.list_pending()]

    def clear_faults(self) -> None:
        self._faults.clear()

    def _append_booking(self, booking: Record) -> None:
        self._store.append(f"{self.name}.ledger", booking)

    def _process_call(self, call: Record, fault: Fault | None, handler: Callable[[], Response]) -> Outcome:
        """Run `handler` subject to `fault`, and log `call` with the resulting status."""
        outcome = self._apply_fault(fault, handler) if fault else _call_handler(handler)
        final_outcome = outcome.then if isinstance(outcome, Delayed) else outcome
        status = final_outcome.status if isinstance(final_outcome, Response) else None
        result = {"status": status, "fault": fault.kind if fault else None, "at": self._clock().isoformat()}
        self._store.append(f"{self.name}.calls", call | result)
        return outcome

    def _apply_fault(self, fault: Fault, handler: Callable[[], Response]) -> Outcome:
        match fault:
            case Fault(kind="drop"):
                return Dropped()
            case Fault(kind="down"):
                return build_gateway_page(503)
            case Fault(kind="throttle", retry_after=seconds):
                response = self._build_status_response(429)
                retry_headers = {} if seconds is None else {"retry-after": f"{seconds:.12g}"}
                return replace(response, headers={**response.headers, **retry_headers})
            case Fault(kind="status", status=int(status), body=body):
                return self._build_status_response(status) if body is None else _build_response(status, body)
            case Fault(kind="lose_answer", status=status):
                _call_handler(handler)
                return build_gateway_page(status) if status else Dropped()
            case Fault(kind="delay"):
                return Delayed(fault.seconds, _call_handler(handler))
        return _call_handler(handler)


def _call_handler(handler: Callable[[], Response]) -> Response:
    try:
        return handler()
    except RequestRejectedError as rejection:
        return rejection.response


def _build_response(status: int, body: object) -> Response:
    if isinstance(body, bytes):
        return Response(status, body)
    return build_text_response(status, body) if isinstance(body, str) else build_json_response(status, body)
