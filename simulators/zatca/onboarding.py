"""Issues compliance and production credentials, runs compliance checks and authenticates requests."""

import base64
import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from simulators.clock import Clock
from simulators.faults import FaultQueue
from simulators.store import SimulatorStore
from simulators.wire import Request, RequestRejectedError, Response, build_json_response
from simulators.zatca import responses
from simulators.zatca.certificates import CertificateAuthority, IssuedCertificate, ValidatedCsr
from simulators.zatca.submission import InvoiceSubmission, check_content, get_subtype

OTP = "123345"
_STEPS_BY_TYPE_CODE = {"388": "compliant", "381": "credit-note-compliant", "383": "debit-note-compliant"}


@dataclass(frozen=True, slots=True)
class UnitAccount:
    certificate: IssuedCertificate
    production: bool
    request_id: int
    csr: str


class OnboardingService:
    def __init__(
        self, store: SimulatorStore, clock: Clock, ca: CertificateAuthority, faults: FaultQueue
    ) -> None:
        self._store = store
        self._clock = clock
        self._ca = ca
        self._faults = faults
        self._parse_certificate = lru_cache(maxsize=1024)(IssuedCertificate.from_text)

    def find_account(self, request: Request) -> UnitAccount | None:
        """Return the account that matches the Basic credentials of `request`, or None."""
        record = self._store.get(
            "zatca.account", _hash_authorization(request.headers.get("authorization", ""))
        )
        return UnitAccount(self._parse_certificate(record.pop("certificate")), **record) if record else None

    def authorize_account(self, account: UnitAccount | None, *, production: bool) -> UnitAccount:
        now = self._clock()
        if account is None or account.production != production or account.certificate.expires_at < now:
            raise RequestRejectedError(responses.build_status_response(401, now))
        return account

    def issue_compliance_credentials(self, request: Request) -> Response:
        csr, _ = _parse_csr_request(request)
        return build_json_response(200, self._create_account(csr, production=False))

    def check_compliance(self, request: Request) -> Response:
        certificate = self.authorize_account(self.find_account(request), production=False).certificate
        submission = InvoiceSubmission(request)
        invoice, diagnostics = submission.invoice, submission.check_envelope(certificate)
        if invoice is None:
            return responses.build_validation_response("reporting", diagnostics, clearanceStatus=None)
        flow, other_flow = ("reporting", "clearance") if invoice.is_simplified else ("clearance", "reporting")
        null_status: dict[str, Any] = {f"{other_flow}Status": None}
        passed_steps = self._get_passed_steps(certificate)
        kind = _STEPS_BY_TYPE_CODE.get(invoice.get_text("InvoiceTypeCode"))
        step = f"{get_subtype(invoice)}-{kind}"
        if step in passed_steps:
            duplicate_error = responses.build_error(
                "Submitted before", f"{step} is already completed", "Compliance-Check"
            )
            return responses.build_validation_response(flow, [duplicate_error], 406, **null_status)
        diagnostics += check_content(invoice, certificate, self._clock())
        if kind and not responses.has_errors(diagnostics):
            self._store.put("zatca.passed", certificate.serial, [*passed_steps, step])
        return responses.build_validation_response(flow, diagnostics, **null_status)

    def issue_production_credentials(self, request: Request) -> Response:
        account = self.authorize_account(self.find_account(request), production=False)
        if (request.json_object() or {}).get("compliance_request_id") != str(account.request_id):
            message = "compliance_request_id must be this certificate's requestID, as a string"
            raise responses.build_rejection("Incorrect-ComplianceRequestId", message)
        passed_steps = self._get_passed_steps(account.certificate)
        steps = (
            f"{subtype}-{kind}"
            for subtype in account.certificate.subtypes
            for kind in _STEPS_BY_TYPE_CODE.values()
        )
        if missing_steps := [step for step in steps if step not in passed_steps]:
            message = f"These compliance steps have not been passed: [{','.join(missing_steps)}]"
            raise responses.build_rejection("Missing-ComplianceSteps", message)
        return build_json_response(200, self._create_account(account.csr, production=True))

    def renew_credentials(self, request: Request) -> Response:
        account = self.authorize_account(self.find_account(request), production=True)
        csr, validated_csr = _parse_csr_request(request)
        if validated_csr.vat_number != account.certificate.vat_number:
            raise responses.build_rejection(
                "Invalid-CSR", "UID is not the VAT number of the certificate being renewed"
            )
        if fault := self._faults.consume_fault(lambda fault: fault.kind == "renewal_checks"):
            credentials = self._create_account(csr, production=False) | {
                "dispositionMessage": "NOT_COMPLIANT"
            }
            return build_json_response(428, {"value": credentials} if fault.wrapped else credentials)
        return build_json_response(200, self._create_account(csr, production=True))

    def _get_passed_steps(self, certificate: IssuedCertificate) -> list[str]:
        return self._store.get("zatca.passed", certificate.serial) or []

    def _create_account(self, csr: str, *, production: bool) -> dict[str, Any]:
        certificate = self._ca.issue_certificate(ValidatedCsr.from_csr(csr), self._clock())
        token, secret = _encode_base64(certificate.encode()), _encode_base64(self._store.generate_bytes())
        request_id = 10**12 + int.from_bytes(self._store.generate_bytes()[:5])
        self._store.put(
            "zatca.account",
            _hash_authorization("Basic " + _encode_base64(f"{token}:{secret}".encode())),
            {"certificate": certificate, "production": production, "request_id": request_id, "csr": csr},
        )
        return {
            "requestID": request_id,
            "dispositionMessage": "ISSUED",
            "binarySecurityToken": token,
            "secret": secret,
            "errors": None,
        }


def _parse_csr_request(request: Request) -> tuple[str, ValidatedCsr]:
    if not request.headers.get("otp"):
        raise responses.build_rejection("Missing-OTP", "OTP is a required field")
    if request.headers["otp"] != OTP:
        raise responses.build_rejection("Invalid-OTP", "The provided OTP is invalid")
    csr = (request.json_object() or {}).get("csr")
    if not csr or not isinstance(csr, str):
        raise responses.build_rejection("Missing-CSR", "csr is a required field")
    try:
        return csr, ValidatedCsr.from_csr(csr)
    except ValueError as error:
        raise responses.build_rejection("Invalid-CSR", str(error)) from error


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _hash_authorization(authorization: str) -> str:
    return hashlib.sha256(authorization.encode()).hexdigest()
