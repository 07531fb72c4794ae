"""ZATCA's routes, and the booking of cleared and reported invoices.

The base path is `/zatca`, and the OTP is `123345`. It has the routes for onboarding, renewal, clearance and
reporting, and checks the hash, the signature, the QR code and the main rules. A duplicate is the same hash
within 24 hours of its acceptance, and gets 208 from clearance or 409 from reporting. After that, the same
bytes are booked again. A booking has `invoice_number`, `uuid`, `icv`, `pih`, `hash`, `total` and `tax`, among
others. Faults affect only clearance and reporting, except `renewal_checks`.

It does not enforce the order of ICV and PIH, and checks only a part of the UBL schema. A faulty signature is
always an error, where users report that ZATCA sometimes only warns. Most messages and several signature and
QR codes are its own. Old credentials stay valid after a renewal.

ZATCA faults:
- `clearance_off`: Clearance gives 303, and reporting accepts standard invoices.
- `reject`: 400 with the error `code`.
- `renewal_checks`: The next renewal gets 428, with compliance credentials.
- `terse_duplicate`: The next 409 has the short body, with `REPORTED_SUCCESSFULLY_EARLIER`.
- `warn`: 202 with the warning `code`. The invoice is booked.
"""

import base64
from datetime import datetime, timedelta

from simulators.authority import Authority, Record
from simulators.clock import Clock
from simulators.faults import TRANSPORT_KINDS, Fault
from simulators.store import SimulatorStore
from simulators.wire import Outcome, Request, RequestRejectedError, Response
from simulators.zatca import responses
from simulators.zatca.certificates import CertificateAuthority, IssuedCertificate
from simulators.zatca.invoice import ParsedInvoice
from simulators.zatca.onboarding import OnboardingService
from simulators.zatca.responses import ValidationMessage, build_error, build_warning
from simulators.zatca.stamp import stamp_invoice
from simulators.zatca.submission import InvoiceSubmission, check_content

DUPLICATE_WINDOW = timedelta(hours=24)

_FLOWS_BY_PATH = {"/invoices/clearance/single": "clearance", "/invoices/reporting/single": "reporting"}
_CLEARANCE_STATUS = {"clearance": ("1",), "reporting": ("0", "1")}
_CALL_FAULT_KINDS = {**TRANSPORT_KINDS, "reject": ("code",), "warn": ("code",)}
_DOCUMENT_FAULT_KINDS = {**_CALL_FAULT_KINDS, "clearance_off": (), "terse_duplicate": ()}
_FAULT_KINDS = {kind: ("invoice_number", *options) for kind, options in _DOCUMENT_FAULT_KINDS.items()}


class ZatcaSimulator(Authority):
    def __init__(self, store: SimulatorStore, clock: Clock) -> None:
        super().__init__("zatca", store, clock, {**_FAULT_KINDS, "renewal_checks": ("wrapped",)})
        self.ca = CertificateAuthority(store, clock())
        self._onboarding = OnboardingService(store, clock, self.ca, self._faults)
        self._onboarding_routes = {
            ("POST", "/compliance"): self._onboarding.issue_compliance_credentials,
            ("POST", "/compliance/invoices"): self._onboarding.check_compliance,
            ("POST", "/production/csids"): self._onboarding.issue_production_credentials,
            ("PATCH", "/production/csids"): self._onboarding.renew_credentials,
        }
        # Hashes of invoices that received a 303. Clearance stays off for them after the fault is consumed.
        self._redirected_hashes: set[str] = set()

    def handle(self, request: Request) -> Outcome:
        if request.method == "POST" and request.path in _FLOWS_BY_PATH:
            return self._handle_submission(request, _FLOWS_BY_PATH[request.path])
        if route := self._onboarding_routes.get((request.method, request.path)):
            self._check_headers(request)
            return route(request)
        is_known_path = request.path in _FLOWS_BY_PATH or ("POST", request.path) in self._onboarding_routes
        return self._build_status_response(405 if is_known_path else 404)

    def clear_faults(self) -> None:
        super().clear_faults()
        self._redirected_hashes.clear()

    def _check_fault(self, fault: Fault) -> None:
        if isinstance(fault.code, int):
            raise ValueError("code: must be text, such as BR-KSA-44")

    def _build_status_response(self, status: int) -> Response:
        return responses.build_status_response(status, self._clock())

    def _check_headers(self, request: Request) -> None:
        if request.headers.get("accept-version") != "V2":
            raise RequestRejectedError(self._build_status_response(406))
        if not request.is_json:
            raise RequestRejectedError(self._build_status_response(415))

    def _handle_submission(self, request: Request, flow: str) -> Outcome:
        submission, account = InvoiceSubmission(request), self._onboarding.find_account(request)
        serial = account.certificate.serial if account else None
        call: Record = submission.get_identity() | {"flow": flow, "certificate": serial, "booked": False}
        kinds = (*_CALL_FAULT_KINDS, "clearance_off") if flow == "clearance" else tuple(_CALL_FAULT_KINDS)
        fault = self._faults.consume_fault(lambda fault: _matches_call(fault, call, *kinds))

        def build_response() -> Response:
            self._check_headers(request)
            certificate = self._onboarding.authorize_account(account, production=True).certificate
            if request.headers.get("clearance-status") not in _CLEARANCE_STATUS[flow]:
                message = f"The header Clearance-Status must be {' or '.join(_CLEARANCE_STATUS[flow])}"
                raise responses.build_rejection("Invalid-Clearance-Status", message)
            if fault and fault.kind == "clearance_off":
                self._redirected_hashes.add(call["hash"])
                return self._build_status_response(303)
            return self._validate_and_book(submission, certificate, call, _build_injected_diagnostics(fault))

        return self._process_call(call, fault, build_response)

    def _validate_and_book(
        self,
        submission: InvoiceSubmission,
        certificate: IssuedCertificate,
        call: Record,
        injected_diagnostics: list[ValidationMessage],
    ) -> Response:
        invoice, flow, now = submission.invoice, call["flow"], self._clock()
        diagnostics = injected_diagnostics + submission.check_envelope(certificate)
        if invoice is None:
            return responses.build_validation_response(flow, diagnostics)
        if invoice.is_simplified and flow == "clearance":
            diagnostics.append(_build_flow_error("A simplified document must be reported, not cleared"))
        if not responses.has_errors(diagnostics) and (
            duplicate_response := self._check_duplicate(invoice, call, now)
        ):
            return duplicate_response
        if not invoice.is_simplified and flow == "reporting" and not self._is_clearance_off(call):
            diagnostics.append(_build_flow_error("A standard document must be cleared, not reported"))
        diagnostics += check_content(invoice, certificate, now)
        if responses.has_errors(diagnostics):
            return responses.build_validation_response(flow, diagnostics)

        self._append_booking(
            {key: call[key] for key in call if key != "booked"} | {"booked_at": now.isoformat()}
        )
        self._store.put("zatca.accepted", invoice.hash, now.isoformat())
        self._redirected_hashes.discard(invoice.hash)
        call["booked"] = True
        if flow == "reporting":
            return responses.build_validation_response(flow, diagnostics)
        return responses.build_validation_response(
            flow, diagnostics, clearedInvoice=self._build_cleared_invoice(invoice, now)
        )

    def _check_duplicate(self, invoice: ParsedInvoice, call: Record, now: datetime) -> Response | None:
        stored_timestamp = self._store.get("zatca.accepted", invoice.hash)
        if (
            stored_timestamp is None
            or now - (accepted_at := datetime.fromisoformat(stored_timestamp)) >= DUPLICATE_WINDOW
        ):
            return None
        if call["flow"] == "reporting":
            terse_fault = self._faults.consume_fault(
                lambda fault: _matches_call(fault, call, "terse_duplicate")
            )
            return responses.build_duplicate_response(terse=terse_fault is not None)
        return responses.build_validation_response(
            "clearance", [], 208, clearedInvoice=self._build_cleared_invoice(invoice, accepted_at)
        )

    def _build_cleared_invoice(self, invoice: ParsedInvoice, signed_at: datetime) -> str:
        return base64.b64encode(stamp_invoice(invoice, self.ca, signed_at)).decode()

    def _is_clearance_off(self, call: Record) -> bool:
        is_queued = any(_matches_call(fault, call, "clearance_off") for fault in self._faults.list_pending())
        return is_queued or call["hash"] in self._redirected_hashes


def _matches_call(fault: Fault, call: Record, *kinds: str) -> bool:
    return fault.kind in kinds and fault.invoice_number in (None, call["invoice_number"])


def _build_injected_diagnostics(fault: Fault | None) -> list[ValidationMessage]:
    match fault:
        case Fault(kind="reject", code=code):
            return [build_error(str(code or "BR-KSA-44"), "The simulator was told to reject this invoice")]
        case Fault(kind="warn", code=code):
            return [
                build_warning(str(code or "BR-KSA-08"), "The simulator was told to warn about this invoice")
            ]
    return []


def _build_flow_error(message: str) -> ValidationMessage:
    return build_error("XML-INVOICE-ERROR", message, "XML-INVOICE-ERROR")
