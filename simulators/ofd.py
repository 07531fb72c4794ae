"""First OFD's reconciliation API, which lists the documents that registers have delivered.

The base path is `/ofd`, and the API key is `sandbox-ofd-key`. It lists receipts without their items, and an
unknown register has an empty list. Its error bodies and its token's 24 hours are guesses.

A register delivers a receipt to `POST /control/ofd/documents`, with `inn`, `rn_kkt`, `fn_number`,
`fiscal_doc_number`, `fiscal_sign`, `shift_number`, `fiscal_datetime` in local time, `operation` (1 sale, 2
refund) and `total` in roubles. Other content under the same drive and number gets 422.

First OFD faults:
- `fns_status`: Every listed document has the `fnsFlcStatus` in `code`: `OK`, `WARNING`, `ERROR` or `WAITING`.
- `not_arrived`: The listing is empty.
"""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NaiveDatetime, field_validator

from simulators.authority import Authority, Record
from simulators.clock import Clock
from simulators.faults import TRANSPORT_KINDS, Fault
from simulators.store import SimulatorStore
from simulators.wire import (
    Outcome,
    Request,
    Response,
    build_gateway_page,
    build_json_response,
    format_validation_error,
)

API_KEY = "sandbox-ofd-key"
TOKEN_LIFETIME = timedelta(hours=24)

_MAX_PERIOD = timedelta(days=30)
_DOCUMENTS_PATH_PATTERN = re.compile(
    r"/api/rent/v2/organisations/([0-9]{10}|[0-9]{12})(?:\.[0-9]{9})?/documents"
)
_FNS_STATUSES = ("OK", "WARNING", "ERROR", "WAITING")
# Queries identify a document type by its key, and responses by its Russian title.
_TITLES_BY_TYPE = {
    "TICKET": "Кассовый чек",
    "RECEIPT_CORRECTION": "Кассовый чек коррекции",
    "OPEN_SHIFT": "Отчет об открытии смены",
    "CLOSE_SHIFT": "Отчет о закрытии смены",
}
_FAULT_KINDS = {kind: ("on", *options) for kind, options in TRANSPORT_KINDS.items()}

_Serial = Annotated[str, Field(pattern=r"^[0-9]{16}$")]
_Count = Annotated[int, Field(ge=0, lt=2**32)]
_LocalTime = Annotated[str, Field(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}$")]


class _Delivery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    inn: str = Field(pattern=r"^([0-9]{10}|[0-9]{12})$")
    rn_kkt: _Serial
    fn_number: _Serial
    fiscal_doc_number: _Count
    fiscal_sign: _Count
    shift_number: _Count
    fiscal_datetime: NaiveDatetime
    operation: Literal[1, 2, 3, 4]
    total: Decimal = Field(ge=0, le=10**12, decimal_places=2)
    receipt_number: _Count = 0
    type: Literal["TICKET", "RECEIPT_CORRECTION"] = "TICKET"


class _Query(BaseModel):
    register_number: _Serial = Field(alias="kkmRegId")
    drive: _Serial = Field(alias="fsFactoryNumber")
    shift: _Count | None = Field(None, alias="shiftNum")
    from_date: _LocalTime | None = Field(None, alias="fromDate")
    to_date: _LocalTime | None = Field(None, alias="toDate")
    types: str = Field(",".join(_TITLES_BY_TYPE), alias="transactionTypes")

    @field_validator("types")
    @classmethod
    def _validate_types(cls, types: str) -> str:
        if not _TITLES_BY_TYPE.keys() >= set(types.split(",")):
            raise ValueError(f"must be among {', '.join(_TITLES_BY_TYPE)}")
        return types


class OfdSimulator(Authority):
    def __init__(self, store: SimulatorStore, clock: Clock) -> None:
        super().__init__("ofd", store, clock, {**_FAULT_KINDS, "not_arrived": (), "fns_status": ("code",)})

    def receive(self, document: Mapping[str, object]) -> Record:
        """Store a signed receipt idempotently. Raise ValueError if `document` is invalid or conflicts."""
        delivery = _Delivery.model_validate(document)
        fiscal_document = delivery.model_dump() | {
            "fiscal_sign": str(delivery.fiscal_sign),
            "fiscal_datetime": delivery.fiscal_datetime.isoformat(timespec="seconds"),
            "total": f"{delivery.total:.2f}",
        }
        drive, number = delivery.fn_number, f"{delivery.fiscal_doc_number:010}"
        with self._store.transaction():
            booking: Record | None = self._store.get("ofd.document", f"{drive}/{number}")
            if booking is None:
                booking = fiscal_document | {"booked_at": self._clock().isoformat()}
                self._append_booking(booking)
                self._store.put("ofd.document", f"{drive}/{number}", booking)
                self._store.put("ofd.by_shift", f"{drive}/{delivery.shift_number}/{number}", booking)
                self._store.put(
                    "ofd.by_time", f"{drive}/{fiscal_document['fiscal_datetime']}/{number}", booking
                )
            elif mismatched_fields := [
                name for name in fiscal_document if fiscal_document[name] != booking[name]
            ]:
                raise ValueError(
                    f"{mismatched_fields[0]}: differs from the document that this drive gave that number"
                )
        return booking

    def handle(self, request: Request) -> Outcome:
        path_match = _DOCUMENTS_PATH_PATTERN.fullmatch(request.path) if request.method == "GET" else None
        if path_match is None and (request.method, request.path) != ("POST", "/api/auth"):
            return self._build_status_response(404)
        call = {"call": "documents" if path_match else "token", "query": dict(request.query)}
        fault = self._faults.consume_fault(lambda fault: (fault.on or "documents") == call["call"])
        if path_match:
            return self._process_call(
                call, fault, partial(self._list_documents, request, path_match[1], fault)
            )
        return self._process_call(call, fault, partial(self._issue_token, request))

    def _check_fault(self, fault: Fault) -> None:
        if fault.on not in (None, "documents", "token"):
            raise ValueError("on: must be documents or token")
        if fault.kind == "fns_status" and fault.code not in _FNS_STATUSES:
            raise ValueError(f"code: must be one of {', '.join(_FNS_STATUSES)}")

    def _build_status_response(self, status: int) -> Response:
        phrases = {
            400: "Bad request",
            401: "Unauthorized",
            404: "Not found",
            409: "Conflict",
            500: "Server error",
        }
        return (
            _build_error_response(status, phrases[status])
            if status in phrases
            else build_gateway_page(status)
        )

    def _issue_token(self, request: Request) -> Response:
        body = request.json_object() if request.is_json else None
        if body is None or "apiKey" not in body:
            return _build_error_response(400, "apiKey is required, in a JSON body")
        if body["apiKey"] != API_KEY:
            return self._build_status_response(401)
        token = f"Bearer {self._store.generate_bytes().hex()}"
        self._store.put("ofd.token", token, (self._clock() + TOKEN_LIFETIME).isoformat())
        return build_json_response(200, {"token": token})

    def _list_documents(self, request: Request, inn: str, fault: Fault | None) -> Response:
        expires_at = self._store.get("ofd.token", request.headers.get("authorization", ""))
        if expires_at is None or datetime.fromisoformat(expires_at) <= self._clock():
            return self._build_status_response(401)
        try:
            query = _Query.model_validate(dict(request.query))
            bookings = self._find_bookings(query)
        except ValueError as error:
            return _build_error_response(400, format_validation_error(error))
        if fault and fault.kind == "not_arrived":
            bookings = []
        status = str(fault.code) if fault and fault.kind == "fns_status" else "OK"
        types = query.types.split(",")
        documents = [
            _format_document(booking, status)
            for booking in reversed(bookings)
            if (booking["inn"], booking["rn_kkt"]) == (inn, query.register_number)
            and booking["type"] in types
        ]
        register = {"inn": inn, "kkmRegId": query.register_number, "fsFactoryNumber": query.drive}
        return build_json_response(200, {**register, "documents": documents})

    def _find_bookings(self, query: _Query) -> list[Record]:
        if query.shift is not None:
            index, range_start, range_end = "ofd.by_shift", str(query.shift), str(query.shift)
        elif query.from_date and query.to_date:
            index, range_start, range_end = "ofd.by_time", query.from_date, query.to_date
            if (
                not timedelta()
                <= datetime.fromisoformat(range_end) - datetime.fromisoformat(range_start)
                <= _MAX_PERIOD
            ):
                raise ValueError("toDate must follow fromDate by at most 30 days")
        else:
            raise ValueError("Give shiftNum, or fromDate and toDate")
        return self._store.query_range(index, f"{query.drive}/{range_start}/", f"{query.drive}/{range_end}/~")


def _format_document(booking: Record, fns_status: str) -> Record:
    inserted_at = datetime.fromisoformat(booking["booked_at"]).replace(tzinfo=None)
    return {
        "transactionDate": booking["fiscal_datetime"],
        "transactionType": _TITLES_BY_TYPE[booking["type"]],
        "insertedAt": inserted_at.isoformat(timespec="milliseconds") + "Z",
        "kkmRegId": booking["rn_kkt"],
        "fiscalDriveNumber": booking["fn_number"],
        "fiscalDocumentNumber": booking["fiscal_doc_number"],
        "fiscalSign": booking["fiscal_sign"],
        "shiftNum": booking["shift_number"],
        "ticket": {
            "requestNumber": booking["receipt_number"],
            "operationType": booking["operation"],
            "totalSum": Decimal(booking["total"]),
        },
        "fnsFlcStatus": fns_status,
    }


def _build_error_response(status: int, message: str) -> Response:
    return build_json_response(status, {"message": message})
