"""Injected faults and their FIFO queue.

A call takes the oldest queued fault that applies to it. These kinds work on all three services.

Faults:
- `delay`: The call is handled at once, and its response comes `seconds` later.
- `down`: The call is not handled, and gets nginx's 503 page.
- `drop`: The call is not handled, and its connection is dropped.
- `lose_answer`: The call is handled. Its connection is dropped, or it gets nginx's page for `status`.
- `status`: The call is not handled, and gets `status`, with `body` or the service's usual one.
- `throttle`: The call is not handled, and gets 429.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

# Option names by fault kind. These kinds apply to every authority; each authority adds its own.
TRANSPORT_KINDS: Mapping[str, tuple[str, ...]] = {
    "throttle": ("retry_after",),
    "down": (),
    "drop": (),
    "lose_answer": ("status",),
    "delay": ("seconds",),
    "status": ("status", "body"),
}
_REQUIRED_OPTION = {"delay": "seconds", "status": "status"}


class Fault(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    kind: str
    """The fault's name."""
    times: int | None = Field(1, ge=1)
    """How many calls it affects. None means until it is cleared."""
    invoice_number: str | None = None
    """ZATCA: affect only this invoice."""
    external_id: str | None = None
    """ATOL: affect only this sale."""
    on: str | None = None
    """The call to affect. ATOL: `register` (default), `report` or `token`. OFD: `documents` (default) or
    `token`.
    """
    code: str | int | None = None
    """The error, warning or status code."""
    retry_after: float | None = Field(None, ge=0)
    """The value of the header `Retry-After`."""
    seconds: float = Field(0, ge=0)
    """The delay. Required for `delay`."""
    status: int | None = Field(None, ge=200, le=599)
    """The HTTP status. Required for `status`."""
    body: str | bytes | dict[str, Any] | list[Any] | None = None
    """The response's body."""
    wrapped: bool = False
    """Put the compliance credentials inside `value`."""
    booked: bool = False
    """The receipt is signed in spite of the failure."""
    polls: int = Field(1, ge=1)
    """How many polls get error 34."""


class FaultQueue:
    def __init__(
        self, options_by_kind: Mapping[str, tuple[str, ...]], validate_fault: Callable[[Fault], None]
    ) -> None:
        self._validate_fault = validate_fault
        self._options_by_kind = options_by_kind
        self._queue: list[Fault] = []
        self._lock = threading.Lock()

    def add(self, kind: object, times: object, options: Mapping[str, object]) -> None:
        if not isinstance(kind, str) or kind not in self._options_by_kind:
            raise ValueError(f"kind: {kind!r} is not one of {', '.join(sorted(self._options_by_kind))}")
        provided_options = {name: value for name, value in options.items() if value is not None}
        if unknown_names := provided_options.keys() - self._options_by_kind[kind]:
            allowed_names = ", ".join(self._options_by_kind[kind]) or "none"
            raise ValueError(f"{min(unknown_names)}: not an option of {kind!r}, which takes: {allowed_names}")
        if kind in _REQUIRED_OPTION and _REQUIRED_OPTION[kind] not in provided_options:
            raise ValueError(f"{_REQUIRED_OPTION[kind]}: required for {kind!r}")
        fault = Fault.model_validate({"kind": kind, "times": times, **provided_options})
        self._validate_fault(fault)
        with self._lock:
            self._queue.append(fault)

    def consume_fault(self, predicate: Callable[[Fault], bool]) -> Fault | None:
        """Return the oldest fault that satisfies `predicate`, and decrement its remaining `times`."""
        with self._lock:
            for index, fault in enumerate(self._queue):
                if predicate(fault):
                    if fault.times == 1:
                        del self._queue[index]
                    elif fault.times:
                        fault.times -= 1
                    return fault
        return None

    def list_pending(self) -> list[Fault]:
        with self._lock:
            return list(self._queue)

    def clear(self) -> None:
        with self._lock:
            self._queue.clear()
