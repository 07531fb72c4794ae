"""ATOL Online's routes: tokens, registration and reports, with one register for each group.

The base path is `/atol`. The login is `sandbox`, the password is `sandbox-password`, and any group code
works. Each group has one register, on Moscow time, which signs a receipt on acceptance and delivers it to the
simulated OFD. A repeated `external_id` gets error 33, and a new one for the same sale is booked again. The
faults `slow`, `queue_timeout`, `agent_fail` and `driver_fail` wait for the next new receipt, so they combine
with `lose_answer`.

Sums must be exact and are refused at once, whereas ATOL allows rounding the total. It has no callbacks and no
rate limit, and does not check sectoral and cashless details.

ATOL Online faults:
- `agent_fail`: The report fails with the type `agent` and `code`, by default 2003.
- `driver_fail`: The report fails with the type `driver` and `code`, by default 2.
- `error`: The call is not handled, and gets the system error `code`, such as 11, 14, 50 or 56.
- `queue_timeout`: The report fails with the type `timeout`.
- `slow`: The report gives error 34 for `polls` polls.
"""

import zlib
from collections.abc import Container
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

import msgspec
from pydantic import ValidationError
from stdnum.ru import inn

from simulators.atol.marking import MarkingSystem
from simulators.atol.schema import Registration, Settlement, parse_registration
from simulators.authority import Authority, Record
from simulators.clock import Clock
from simulators.faults import TRANSPORT_KINDS, Fault
from simulators.ofd import OfdSimulator
from simulators.store import SimulatorStore
from simulators.wire import (
    Outcome,
    Request,
    RequestRejectedError,
    Response,
    build_gateway_page,
    build_json_response,
    format_validation_error,
)

LOGIN = "sandbox"
PASSWORD = "sandbox-password"
TOKEN_LIFETIME = timedelta(hours=24)
REPORT_LIFETIME = timedelta(days=32)

_MOSCOW = timezone(timedelta(hours=3))
_TIME_FORMAT = "%d.%m.%Y %H:%M:%S"
_OPERATIONS = {"sell": 1, "sell_refund": 2, "buy": 3, "buy_refund": 4}
_DECODER = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal)
# Error code -> (HTTP status, document status, message).
_ERRORS = {
    1: (400, None, "Сервер не смог обработать входной чек"),
    10: (401, None, "Не распознан токен запроса"),
    11: (401, None, "Переданный токен не активен"),
    12: (401, None, "Неверный логин или пароль"),
    13: (400, None, "Ошибка валидации входящего запроса"),
    14: (403, None, "Пользователь заблокирован"),
    20: (401, None, "Код группы, указанный в запросе, не соответствует токену"),
    21: (401, None, "Код группы не поддерживает данную версию протокола"),
    30: (400, "fail", "Передан некорректный UUID"),
    31: (400, None, "Операция не поддерживается"),
    32: (400, "fail", "Ошибка валидации входного чека"),
    33: (400, "wait", "В системе существует чек с таким external_id и group_code"),
    34: (200, "wait", "Состояние чека не найдено. Попробуйте позднее"),
    40: (400, None, "Некорректный запрос"),
    41: (415, None, "Некорректный Content-Type"),
    42: (400, "fail", "Нет касс с ТС ПИоТ"),
    50: (500, None, "Ошибка сервера. Обратитесь к администратору"),
    56: (400, "fail", "Нет касс в группе или все кассы неактивны"),
}
_ERROR_CODES_BY_STATUS = {400: 40, 401: 11, 403: 14, 415: 41, 500: 50}
_FAILURES = {
    "queue_timeout": {"type": "timeout", "code": 1, "text": "Превышено время ожидания чека в очереди"},
    "agent_fail": {
        "type": "agent",
        "code": 2003,
        "text": "ИНН, указанный в чеке, не соответствует ИНН компании",
    },
    "driver_fail": {"type": "driver", "code": 2, "text": "Нет связи"},
}
_CALL_FAULT_KINDS = {
    kind: ("on", *options) for kind, options in {**TRANSPORT_KINDS, "error": ("code",)}.items()
}
_RECEIPT_FAULT_KINDS = {
    "slow": ("polls",),
    "queue_timeout": (),
    "agent_fail": ("code",),
    "driver_fail": ("code", "booked"),
}
_FAULT_KINDS = {
    kind: ("external_id", *options) for kind, options in {**_CALL_FAULT_KINDS, **_RECEIPT_FAULT_KINDS}.items()
}


class AtolSimulator(Authority):
    def __init__(self, store: SimulatorStore, clock: Clock, ofd: OfdSimulator) -> None:
        super().__init__("atol", store, clock, _FAULT_KINDS)
        self._ofd = ofd
        self._marking_system = MarkingSystem(store)

    def handle(self, request: Request) -> Outcome:
        call: Record = {"call": "token", "external_id": None, "uuid": None, "booked": False}
        match request.method, request.path.split("/")[1:]:
            case "POST" | "GET", ["getToken"]:
                handler = partial(self._issue_token, request)
            case "POST", [group, operation]:
                call |= {"call": "register", "external_id": (request.json_object() or {}).get("external_id")}
                handler = partial(self._register_receipt, request, group, operation, call)
            case "GET", [group, "report", uuid]:
                receipt = self._store.get("atol.receipt", f"{group}/{uuid}")
                call |= {"call": "report", "uuid": uuid, "external_id": receipt and receipt["external_id"]}
                handler = partial(self._get_report, request, receipt)
            case _:
                return build_gateway_page(404)
        fault = self._faults.consume_fault(
            lambda fault: (
                _matches_call(fault, call, _CALL_FAULT_KINDS) and (fault.on or "register") == call["call"]
            )
        )
        if fault and fault.kind == "error":
            handler = partial(self._build_error_response, int(fault.code or 50))
        return self._process_call(call, fault, handler)

    def _check_fault(self, fault: Fault) -> None:
        if fault.on not in (None, "register", "report", "token"):
            raise ValueError("on: must be register, report or token")
        if isinstance(fault.code, str):
            raise ValueError("code: must be a number")
        if fault.kind == "error" and fault.code not in _ERRORS:
            raise ValueError(f"code: must be one of {', '.join(map(str, _ERRORS))}")

    def _build_status_response(self, status: int) -> Response:
        return (
            self._build_error_response(_ERROR_CODES_BY_STATUS[status])
            if status in _ERROR_CODES_BY_STATUS
            else build_gateway_page(status)
        )

    def _issue_token(self, request: Request) -> Response:
        credentials = self._parse_body(request) if request.method == "POST" else request.query
        if "login" not in credentials or "pass" not in credentials:
            return self._build_error_response(13, "login, pass")
        if (credentials["login"], credentials["pass"]) != (LOGIN, PASSWORD):
            return self._build_error_response(12)
        # A repeated request returns the same token and does not extend its lifetime.
        token = self._store.get("atol", "token")
        if token is None or self._is_expired(self._store.get("atol.token", token), TOKEN_LIFETIME):
            token = self._store.generate_bytes().hex()
            self._store.put("atol", "token", token)
            self._store.put("atol.token", token, self._clock().isoformat())
        return self._build_response(200, token=token, error=None)

    def _authenticate_request(self, request: Request) -> None:
        issued_at = self._store.get("atol.token", request.headers.get("token", ""))
        if issued_at is None or self._is_expired(issued_at, TOKEN_LIFETIME):
            raise RequestRejectedError(self._build_error_response(11 if issued_at else 10))

    def _register_receipt(self, request: Request, group: str, operation: str, call: Record) -> Response:
        self._authenticate_request(request)
        if operation.removesuffix("_correction") not in _OPERATIONS:
            return self._build_error_response(31, operation)
        try:
            registration, settlement = parse_registration(self._parse_body(request), operation)
        except ValidationError as error:
            return self._build_error_response(32, format_validation_error(error))
        key = f"{group}/{call['external_id']}"
        if existing_uuid := self._store.get("atol.external_id", key):
            call["uuid"] = existing_uuid
            return self._build_error_response(33, uuid=existing_uuid)

        call["uuid"] = uuid = self._generate_uuid()
        identity = {"external_id": call["external_id"], "uuid": uuid, "group_code": group}
        receipt = identity | self._process_receipt(identity, operation, registration, settlement, call)
        self._store.put("atol.external_id", key, uuid)
        self._store.put("atol.receipt", f"{group}/{uuid}", receipt | {"at": self._clock().isoformat()})
        return self._build_response(200, uuid=uuid, status="wait", error=None)

    def _process_receipt(
        self,
        identity: Record,
        operation: str,
        registration: Registration,
        settlement: Settlement,
        call: Record,
    ) -> Record:
        """Sign or fail the receipt immediately: the real service signs it even if it is never polled."""
        slow_fault = self._faults.consume_fault(lambda fault: _matches_call(fault, call, ("slow",)))
        fault = self._faults.consume_fault(lambda fault: _matches_call(fault, call, _FAILURES))
        failure = fiscal_document = None
        if fault:
            failure = _FAILURES[fault.kind] | ({} if fault.code is None else {"code": fault.code})
        elif not inn.is_valid(settlement.company.inn):
            failure = _FAILURES["agent_fail"]
        else:
            failure = self._marking_system.find_failure(registration, settlement)
        marks_result = []
        if failure is None or (fault and fault.booked):
            fiscal_document = self._sign_receipt(identity["group_code"], operation, settlement)
            self._append_booking(
                identity | fiscal_document | {"operation": operation, "booked_at": self._clock().isoformat()}
            )
            marks_result = self._marking_system.record_statuses(settlement)
            call["booked"] = True
        return {
            "polls_left": slow_fault.polls if slow_fault else 0,
            "failure": failure,
            "signed": fiscal_document,
            "marks_result": marks_result,
        }

    def _sign_receipt(self, group: str, operation: str, settlement: Settlement) -> Record:
        now = self._clock().astimezone(_MOSCOW).replace(second=0, microsecond=0, tzinfo=None)
        day, shift, shift_receipt_count, document_number = self._store.get("atol.register", group) or (
            None,
            0,
            0,
            0,
        )
        if day != now.toordinal():
            # Closing a shift and opening the next each consume a document number.
            shift, shift_receipt_count, document_number = shift + 1, 0, document_number + 2
        self._store.put(
            "atol.register", group, (now.toordinal(), shift, shift_receipt_count + 1, document_number + 1)
        )
        serial = f"{zlib.crc32(group.encode()):010}"
        fiscal_document = {
            "inn": settlement.company.inn,
            "rn_kkt": f"000001{serial}",
            "fn_number": f"999907{serial}",
            "fiscal_doc_number": document_number + 1,
            "fiscal_sign": str(int.from_bytes(self._store.generate_bytes()[:4])),
            "shift_number": shift,
            "receipt_number": shift_receipt_count + 1,
            "fiscal_datetime": now.isoformat(),
            "total": f"{settlement.total:.2f}",
        }
        kind = "RECEIPT_CORRECTION" if operation.endswith("_correction") else "TICKET"
        self._ofd.receive(
            fiscal_document | {"type": kind, "operation": _OPERATIONS[operation.removesuffix("_correction")]}
        )
        return fiscal_document

    def _get_report(self, request: Request, receipt: Record | None) -> Response:
        self._authenticate_request(request)
        if receipt is None or self._is_expired(receipt["at"], REPORT_LIFETIME):
            return self._build_error_response(30)
        if receipt["polls_left"]:
            receipt["polls_left"] -= 1
            self._store.put("atol.receipt", f"{receipt['group_code']}/{receipt['uuid']}", receipt)
            return self._build_error_response(34, callback_url="")
        failure = receipt["failure"]
        return self._build_response(
            200,
            **{name: receipt[name] for name in ("uuid", "external_id", "group_code")},
            status="fail" if failure else "done",
            error=failure and failure | {"error_id": self._generate_uuid()},
            payload=None if failure else _build_payload(receipt["signed"], receipt.get("marks_result")),
            daemon_code="simulator",
            device_code="KKT000001",
            callback_url="",
        )

    def _parse_body(self, request: Request) -> dict[str, Any]:
        if not request.is_json:
            raise RequestRejectedError(self._build_error_response(41))
        try:
            return _DECODER.decode(request.body)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise RequestRejectedError(self._build_error_response(40)) from error

    def _is_expired(self, created_at: str, lifetime: timedelta) -> bool:
        return self._clock() - datetime.fromisoformat(created_at) >= lifetime

    def _generate_uuid(self) -> str:
        return str(UUID(bytes=self._store.generate_bytes()[:16], version=4))

    def _build_error_response(self, code: int, detail: str = "", **extra_fields: object) -> Response:
        http_status, status, text = _ERRORS[code]
        error = {"code": code, "text": f"{text}: {detail}" if detail else text, "type": "system"}
        if status:
            extra_fields["status"] = status
        return self._build_response(
            http_status, error=error | {"error_id": self._generate_uuid()}, **extra_fields
        )

    def _build_response(self, http_status: int, /, **content: object) -> Response:
        return build_json_response(
            http_status, content | {"timestamp": f"{self._clock().astimezone(_MOSCOW):{_TIME_FORMAT}}"}
        )


def _matches_call(fault: Fault, call: Record, kinds: Container[str]) -> bool:
    return fault.kind in kinds and fault.external_id in (None, call["external_id"])


def _build_payload(fiscal_document: Record, marks_result: list[Record] | None) -> Record:
    return {
        "fn_number": fiscal_document["fn_number"],
        "ecr_registration_number": fiscal_document["rn_kkt"],
        "fiscal_document_number": fiscal_document["fiscal_doc_number"],
        "fiscal_document_attribute": int(fiscal_document["fiscal_sign"]),
        "fiscal_receipt_number": fiscal_document["receipt_number"],
        "shift_number": fiscal_document["shift_number"],
        "receipt_datetime": f"{datetime.fromisoformat(fiscal_document['fiscal_datetime']):{_TIME_FORMAT}}",
        "total": Decimal(fiscal_document["total"]),
        "fns_site": "www.nalog.gov.ru",
        "ofd_inn": "7709364346",
    } | ({"marks_result": marks_result} if marks_result else {})
