"""Interprets ZATCA's HTTP response to a submitted document.

A proxy can send any status code, so the status counts only together with a body that ZATCA generated.

Invoice errors:
- `ZATCA`: ZATCA gave a message without a code.

Invoice warnings:
- `NO_CLEARED_XML`: ZATCA cleared the invoice but did not return it, so it has no XML or QR code here. Ask
  ZATCA for its copy.
"""

import logging
import re
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from adapters.transport import HttpResponse
from domain.diagnostics import Diagnostic
from domain.workflow.events import AuthorityResponse
from domain.workflow.results import AttemptFailure, FailureKind, FinalResult, RouteResult
from domain.zatca.duplicate_response import is_duplicate_body
from domain.zatca.metadata import ResultMetadata
from domain.zatca.verification import extract_qr

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2000
MAX_RETRY_AFTER_SECONDS = 3600
# ZATCA's size limit is not published. Common gateways accept at least this much by default.
MIN_OVERSIZE_BYTES = 100_000

_FAILURES_BY_STATUS = {
    401: (FailureKind.ACCOUNT, "ZATCA refused the unit's credentials. Check or renew its certificate."),
    403: (FailureKind.ACCOUNT, "ZATCA's gateway forbade the request. Check the unit, and the network."),
    406: (FailureKind.ACCOUNT, "ZATCA refused the API version. Upgrade fiscalflow."),
    413: (FailureKind.PERMANENT, "ZATCA refused the document as too large."),
    428: (FailureKind.ACCOUNT, "ZATCA requires the unit to pass its compliance checks again."),
    429: (FailureKind.OUTAGE, "ZATCA is throttling requests."),
}
_DUPLICATE = re.compile(
    r"(already|previously|earlier) (been )?(cleared|reported|submitted)|duplicate invoice", re.I
)
_VERSION_ERROR = "This Version is not supported"
_TOO_LARGE = re.compile(rb"(entity|payload|content) too large", re.I)
_CONTENT_RULE = re.compile("BR-|XSD")
# The only rule that a resend can violate although the first send satisfied it.
_REPORTED_LATE = "BR-KSA-98"

_NO_CLEARED_XML = Diagnostic(
    "NO_CLEARED_XML", "ZATCA cleared the invoice but did not return it. Ask ZATCA for its copy."
)
_POSSIBLE_DUPLICATE = Diagnostic(
    "IN_DOUBT", "ZATCA refused the document as one that it may have booked already."
)
_RESEND_REJECTED = Diagnostic(
    "IN_DOUBT",
    "ZATCA refused a resend for a cause that may be new, and may have booked an earlier send. "
    "Find out whether it did, then record the decision.",
)


def read_body(http_response: HttpResponse) -> Any:
    """Return the decoded JSON body, or else its truncated text: gateways also send plain text and HTML."""
    try:
        return msgspec.json.decode(http_response.body)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return http_response.body[:MAX_TEXT_BYTES].decode(errors="replace")


def extract_diagnostics(body: Any, key: str) -> tuple[Diagnostic, ...]:
    results = body.get("validationResults") if isinstance(body, dict) else None
    messages = results.get(key) if isinstance(results, dict) else None
    return tuple(
        Diagnostic(str(message.get("code") or "ZATCA"), str(message.get("message") or ""))
        if isinstance(message, dict)
        else Diagnostic("ZATCA", str(message))
        for message in (messages if isinstance(messages, list) else [messages])
        if message
    )


def is_zatca_error(status: int, body: Any) -> bool:
    """Return whether `body` is an error that ZATCA's API sends before it validates the document."""
    match body:
        case {"timestamp": _, "status": int(body_status), "error": str()}:
            return body_status == status
        case str():
            return status == 406 and body.startswith(_VERSION_ERROR)
    return False


def is_clearance_disabled(http_response: HttpResponse) -> bool:
    """Return whether this is ZATCA's 303. Only "clearance" is matched, as ZATCA misspells "deactivated"."""
    match http_response.status == 303 and read_body(http_response):
        case {"message": str(message)}:
            return "clearance" in message.lower()
    return False


def interpret_response(
    http_response: HttpResponse, *, clearance: bool, request_bytes: int = 0
) -> FinalResult | AttemptFailure:
    status, body = http_response.status, read_body(http_response)
    fields = body if isinstance(body, dict) else {}
    cleared_invoice = fields.pop("clearedInvoice", None)
    # An authentication error may contain the credentials.
    response = AuthorityResponse(status, "" if status in (401, 403) else body)
    errors, warnings = (
        extract_diagnostics(body, "errorMessages"),
        extract_diagnostics(body, "warningMessages"),
    )

    booked_status, status_field, duplicate_status = (
        ("CLEARED", "clearanceStatus", 208) if clearance else ("REPORTED", "reportingStatus", 409)
    )
    is_duplicate = status == duplicate_status and is_duplicate_body(status, body)
    if is_duplicate or (status in (200, 202) and fields.get(status_field) == booked_status):
        legal_copy, qr = _decode_cleared_invoice(cleared_invoice) if clearance else (None, None)
        metadata = msgspec.to_builtins(ResultMetadata(booked_status, qr if legal_copy else msgspec.UNSET))
        if clearance and not legal_copy:
            log.error(_NO_CLEARED_XML.message)
            warnings += (_NO_CLEARED_XML,)
        return FinalResult("accepted", (), warnings, metadata, legal_copy, response)

    if status == 400 and errors:
        # A rejected outcome would allow a new revision, which could be booked a second time.
        if any(_DUPLICATE.search(error.message) for error in errors):
            return FinalResult("in_doubt", (_POSSIBLE_DUPLICATE, *errors), warnings, response=response)
        return FinalResult("rejected", errors, warnings, response=response)

    if status in _FAILURES_BY_STATUS:
        failure_kind, message = _FAILURES_BY_STATUS[status]
        # ZATCA's own nginx may send the 413. The request size then corroborates its HTML page.
        is_oversize = (
            status == 413 and request_bytes >= MIN_OVERSIZE_BYTES and _TOO_LARGE.search(http_response.body)
        )
        # ZATCA's gateway may send a 401 with no body, and whoever sends one has not forwarded the request.
        is_empty_401 = status == 401 and not http_response.body
        may_have_arrived = not (is_oversize or is_empty_401 or is_zatca_error(status, body))
        if may_have_arrived:
            failure_kind = FailureKind.OUTAGE if failure_kind is FailureKind.PERMANENT else failure_kind
            message = f"The response has no ZATCA body, so a proxy may have sent it. If not: {message}"
        return AttemptFailure(
            failure_kind,
            f"HTTP {status}: {message}",
            may_have_arrived,
            response,
            _parse_retry_after(http_response),
        )
    if status >= 500:
        return AttemptFailure(
            FailureKind.OUTAGE,
            f"HTTP {status}: ZATCA is unavailable.",
            True,
            response,
            _parse_retry_after(http_response),
        )
    # A proxy's page or a wrong URL is not caused by this document, so it must not count as an attempt.
    failure_kind = FailureKind.RETRYABLE if status == 400 else FailureKind.OUTAGE
    return AttemptFailure(
        failure_kind, f"HTTP {status}: ZATCA's response has no final result.", True, response
    )


def classify_resend_result(result: RouteResult, local_warnings: tuple[Diagnostic, ...]) -> RouteResult:
    """Reclassify a rejection as in doubt, given that an earlier send may have arrived.

    Only an error in the document's content proves that the earlier send was rejected too. A certificate can
    expire between two sends, a duplicate error can be reworded, and one of `local_warnings` can become
    an error.
    """
    if not isinstance(result, FinalResult) or result.outcome != "rejected":
        return result
    warning_codes = {_REPORTED_LATE, *(warning.code for warning in local_warnings)}
    if any(_CONTENT_RULE.match(error.code) and error.code not in warning_codes for error in result.errors):
        return result
    return replace(result, outcome="in_doubt", errors=(_RESEND_REJECTED, *result.errors))


def _decode_cleared_invoice(encoded: object) -> tuple[str | None, str | None]:
    """Return the cleared XML and its QR text, or (None, None) if `encoded` cannot be decoded.

    ZATCA's signature is not verified, because its published examples fail its published algorithm.
    """
    if not isinstance(encoded, str):
        return None, None
    try:
        xml = msgspec.convert(encoded.replace("\r", "").replace("\n", ""), bytes)
        return xml.decode(), extract_qr(xml)
    except msgspec.ValidationError, UnicodeDecodeError:
        return None, None


def _parse_retry_after(http_response: HttpResponse) -> timedelta:
    match = re.fullmatch(r"[0-9]{1,9}", http_response.headers.get("Retry-After", ""))
    return timedelta(seconds=min(int(match[0]), MAX_RETRY_AFTER_SECONDS) if match else 0)
