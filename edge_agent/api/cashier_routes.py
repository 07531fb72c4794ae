"""The HTTP routes for shifts, reports, cash moves and copies."""

from decimal import Decimal
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import to_builtins
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from domain.parsing import parse_request
from domain.russia import fields
from domain.russia.text import MAX_CASHIER_NAME_LENGTH, make_printable
from edge_agent.api import views
from edge_agent.api.requests import (
    IDEMPOTENCY_KEY_PARAMETER,
    RECEIPT_ID_PARAMETER,
    get_agent,
    get_key,
    load_receipt,
)
from edge_agent.cashier import CashierService
from edge_agent.intake import validate_key
from edge_agent.register import CashDirection, Cashier, CashMove, PrintState, ShiftTotals
from edge_agent.storage.cash_queue import CashState
from web.common.bodies import build_body_schema, build_json_response, is_async_preferred, read_body_text

MAX_BODY_BYTES = 16 * 1024

_CASH_RESPONSES: dict[str, tuple[int, str]] = {
    CashState.RECORDED: (200, "Recorded."),
    CashState.BUFFERED: (202, "Saved, and will be recorded once. Do not enter it again."),
    CashState.REFUSED: (409, "Not recorded."),
    CashState.UNKNOWN: (409, "It is unknown whether it was recorded. Check the drawer's total first."),
}
_PAPER_MESSAGES = {
    PrintState.PENDING: "The report is not printed in full. The register will finish it when it has paper.",
    PrintState.UNKNOWN: "Check that the register printed the report.",
}

router = APIRouter(prefix="/v1/kkt")


class ShiftRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    cashier: Annotated[fields.Name | None, fields.BlankAsNone] = Field(
        None, description="The cashier's name, for this document only. Sales do not inherit it."
    )
    cashier_inn: Annotated[fields.PersonalInn | None, fields.BlankAsNone] = Field(
        None, description="The cashier's 12-digit INN. It requires `cashier`."
    )

    @field_validator("cashier_inn")
    @classmethod
    def _require_cashier_name(cls, number: str | None, info: ValidationInfo) -> str | None:
        if number and not info.data.get("cashier", True):
            raise fields.build_validation_error("missing", "Give the cashier's name with the INN.")
        return number

    def build_cashier(self) -> Cashier | None:
        name = self.cashier
        return Cashier(make_printable(name, MAX_CASHIER_NAME_LENGTH), self.cashier_inn) if name else None


class CashRequest(ShiftRequest):
    amount: fields.Money = Field(description="In roubles, above zero.")

    @field_validator("amount")
    @classmethod
    def _require_positive_amount(cls, amount: Decimal) -> Decimal:
        if not amount:
            raise fields.build_validation_error("greater_than", "An amount must be above zero.")
        return amount


_SHIFT_SCHEMA = {"requestBody": build_body_schema(ShiftRequest)["requestBody"] | {"required": False}}
_CASH_SCHEMA = build_body_schema(CashRequest) | {"parameters": [IDEMPOTENCY_KEY_PARAMETER]}


@router.post("/open_shift", name="open_shift", openapi_extra=_SHIFT_SCHEMA)
async def open_shift(request: Request) -> Response:
    """Open a shift, and return its `OpenedShift` as `shift`. A sale or a cash move also opens one.

    If `was_open` is true, the shift keeps its first cashier.
    """
    shift, was_open = await _create_service(request).open_shift(await _read_cashier(request))
    message = "The shift was open already." if was_open else "The shift is open."
    body = {"status": "open", "shift": shift, "was_open": was_open}
    return build_json_response(body | _describe_report(request, message, shift.paper))


@router.get("/shift", name="shift")
async def get_shift(request: Request) -> Response:
    """Return the `ShiftTotals`, after waiting up to `wait_seconds` for earlier sales and cash moves.

    Like every shift route, it gives 503 if the register cannot comply, and 409 if the shop has none.
    """
    return build_json_response(_format_totals(await _create_service(request).read_totals()))


@router.post("/x_report", name="x_report")
async def print_x_report(request: Request) -> Response:
    """Print the totals without closing the shift, and return them as `totals`. Nothing is signed."""
    totals = await _create_service(request).print_x_report()
    return build_json_response({"status": "printed", "totals": totals and _format_totals(totals)})


@router.post("/z_report", name="z_report", openapi_extra=_SHIFT_SCHEMA)
async def print_z_report(request: Request) -> Response:
    """Close the shift. A repeated request returns the same report.

    The response has the `ClosedShift` as `shift`, the `totals` (null if the firmware refuses the query), and
    the count of `unsigned` sales. It is 503 while the result of a cash move is being established.
    """
    shift, totals = await _create_service(request).close_shift(await _read_cashier(request))
    body = {
        "status": "closed",
        "shift": shift,
        "totals": totals and _format_totals(replace(totals, is_open=False)),
        "unsigned": views.build_buffer_status(get_agent(request)).unsigned,
    }
    return build_json_response(
        body | _describe_report(request, "The shift is closed.", shift.paper if shift else None)
    )


@router.post("/cash_in", name="cash_in", openapi_extra=_CASH_SCHEMA)
async def deposit_cash(request: Request) -> Response:
    """Record a deposit, once and in order with the sales.

    After a timeout or a 5xx, send the same key and body again. The response's `status` is one of:

    - `recorded` (200): `cash_in_drawer` is the total just after this move.
    - `buffered` (202): The register is silent or busy. It will be recorded: repeat the request to see when.
    - `refused` (409): It is not recorded. Use a new key to try again.
    - `unknown` (409): It may be recorded. Compare the totals of `GET /v1/kkt/shift` with the POS's.
    """
    return await _move_cash(request, "cash_in")


@router.post("/cash_out", name="cash_out", openapi_extra=_CASH_SCHEMA)
async def withdraw_cash(request: Request) -> Response:
    """Record a withdrawal, with the statuses of `cash_in`. It is refused if the drawer has too little."""
    return await _move_cash(request, "cash_out")


@router.post(
    "/receipt/{receipt_id}/reprint", name="reprint", openapi_extra={"parameters": [RECEIPT_ID_PARAMETER]}
)
async def print_copy(request: Request) -> Response:
    """Print a copy, and return the receipt. It is 409 if this register has not signed it, or it is pruned."""
    await _create_service(request).print_copy(load_receipt(request))
    return build_json_response(views.build_sale_response(get_agent(request), load_receipt(request)))


@router.post("/open_drawer", name="open_drawer")
async def open_drawer(request: Request) -> Response:
    """Open the cash drawer."""
    await _create_service(request).open_drawer()
    return build_json_response({"status": "opened"})


def _create_service(request: Request) -> CashierService:
    return CashierService(get_agent(request))


async def _read_cashier(request: Request) -> Cashier | None:
    text = await read_body_text(request, MAX_BODY_BYTES)
    return parse_request(ShiftRequest, text).build_cashier() if text.strip() else None


def _format_totals(totals: ShiftTotals) -> object:
    """Return `totals` with each amount as a string. The response encoder would write numbers."""
    return to_builtins(totals)


def _describe_report(request: Request, message: str, paper: PrintState | None) -> dict[str, Any]:
    advice = _PAPER_MESSAGES.get(paper, "") if paper else ""
    return {"paper": paper, "message": get_agent(request).translate_message(f"{message} {advice}".rstrip())}


async def _move_cash(request: Request, direction: CashDirection) -> Response:
    service, key = _create_service(request), get_key(request)
    body = parse_request(CashRequest, await read_body_text(request, MAX_BODY_BYTES))
    validate_key(key)
    move = CashMove(direction, body.amount, body.build_cashier())
    buffered = await service.move_cash(key, move, wait=not is_async_preferred(request))
    status, summary = _CASH_RESPONSES[buffered.state]
    reason = buffered.reason
    if buffered.state == CashState.BUFFERED:
        reason = reason or service.error_message
    message = get_agent(request).translate_message(f"{summary} {reason or ''}".rstrip())
    response_body = {"status": buffered.state, "cash_in_drawer": buffered.cash_in_drawer, "message": message}
    return build_json_response(response_body | ({"detail": message} if status == 409 else {}), status)
