"""The /control routes, which list bookings and calls, inject faults and advance the clock.

They need no key. `NAME` is `zatca`, `atol` or `ofd`. Bad input gets a 404, 405 or 422 whose `detail` names
the cause.

Control routes:
- `GET /control/clock`: Return `now` and `offset_seconds`.
- `POST /control/clock`: Advance the clock of all three services by `{"advance_seconds": 86400}`.
- `GET /control/NAME/ledger`: Return `{"bookings": […]}`, oldest first. `?skip=N` omits the first N.
- `GET /control/NAME/calls`: Return `{"calls": […]}` in the same way. Each has `at`, `fault` and `status`,
  which is null if the connection was dropped.
- `GET /control/NAME/faults`: Return the queued faults as `{"faults": […]}`.
- `POST /control/NAME/faults`: Queue a fault. The body has its `kind` and its options.
- `DELETE /control/NAME/faults`: Clear the queued faults.
- `POST /control/ofd/documents`: Deliver a signed receipt to the OFD, as a register does.
- `GET /health`: Return `status`, and an `id` that lasts as long as the simulator's data.
"""

from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict

from simulators.authority import Authority, Record
from simulators.clock import Clock
from simulators.wire import Request, Response, build_json_response, format_validation_error

Routes = dict[str, dict[str, Callable[[Request], Record]]]


class _AdvanceRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    advance_seconds: float


def build_control_routes(clock: Clock, authorities: Iterable[Authority]) -> Routes:
    def get_time(_: Request) -> Record:
        return {"now": clock().isoformat(), "offset_seconds": clock.offset_seconds}

    def advance_clock(request: Request) -> Record:
        clock.advance(_AdvanceRequest.model_validate(parse_body(request)).advance_seconds)
        return get_time(request)

    routes: Routes = {"/control/clock": {"GET": get_time, "POST": advance_clock}}
    for authority in authorities:
        routes |= _build_authority_routes(authority)
    return routes


def dispatch_request(routes: Routes, request: Request) -> Response:
    methods = routes.get(request.path)
    if methods is None:
        return build_json_response(404, {"detail": f"no route {request.path}; there are {', '.join(routes)}"})
    if request.method not in methods:
        return build_json_response(405, {"detail": f"{request.path} takes {', '.join(methods)}"})
    try:
        return build_json_response(200, methods[request.method](request))
    except ValueError as error:
        return build_json_response(422, {"detail": format_validation_error(error)})


def parse_body(request: Request) -> dict[str, Any]:
    body = request.json_object()
    if body is None:
        raise ValueError("the body must be a JSON object")
    return body


def _build_authority_routes(authority: Authority) -> Routes:
    def list_faults(_: Request) -> Record:
        return {"faults": authority.faults()}

    def inject_fault(request: Request) -> Record:
        options = parse_body(request)
        authority.inject(options.pop("kind", None), **options)
        return list_faults(request)

    def clear_faults(request: Request) -> Record:
        authority.clear_faults()
        return list_faults(request)

    prefix = f"/control/{authority.name}"
    return {
        f"{prefix}/ledger": {"GET": lambda request: {"bookings": authority.ledger(_parse_skip(request))}},
        f"{prefix}/calls": {"GET": lambda request: {"calls": authority.calls(_parse_skip(request))}},
        f"{prefix}/faults": {"GET": list_faults, "POST": inject_fault, "DELETE": clear_faults},
    }


def _parse_skip(request: Request) -> int:
    if unknown_names := request.query.keys() - {"skip"}:
        raise ValueError(f"{min(unknown_names)}: unknown parameter; the only one is skip")
    skip = request.query.get("skip", "0")
    if not skip.isdecimal() or len(skip) > 18:
        raise ValueError("skip: must be a whole number, 0 or more")
    return int(skip)
