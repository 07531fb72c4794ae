"""Builds ZATCA's response bodies."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import Any

from simulators.wire import (
    RequestRejectedError,
    Response,
    build_gateway_page,
    build_json_response,
    build_text_response,
)


@dataclass(frozen=True, slots=True)
class ValidationMessage:
    type: str
    code: str | None
    message: str
    category: str


def build_error(code: str | None, message: str, category: str = "") -> ValidationMessage:
    return ValidationMessage("ERROR", code, message, category or _get_rule_category(code))


def build_warning(code: str, message: str, category: str = "") -> ValidationMessage:
    return ValidationMessage("WARNING", code, message, category or _get_rule_category(code))


def _get_rule_category(code: str | None) -> str:
    return "KSA" if code and code.startswith("BR-KSA") else "EN_16931"


_SCHEMA_PASSED = ValidationMessage(
    "INFO",
    "XSD_ZATCA_VALID",
    "Complied with UBL 2.1 standards in line with ZATCA specifications",
    "XSD validation",
)


def has_errors(diagnostics: Sequence[ValidationMessage]) -> bool:
    return any(diagnostic.type == "ERROR" for diagnostic in diagnostics)


def build_validation_response(
    flow: str, diagnostics: Sequence[ValidationMessage], status: int | None = None, **extra_fields: Any
) -> Response:
    """Return the validation response for one document. `status` defaults from `diagnostics`."""
    is_rejected = has_errors(diagnostics)
    is_schema_valid = all(diagnostic.code != "XSD_ZATCA_INVALID" for diagnostic in diagnostics)
    results = {
        "infoMessages": _format_messages([_SCHEMA_PASSED] if is_schema_valid else [], "INFO"),
        "warningMessages": _format_messages(diagnostics, "WARNING"),
        "errorMessages": _format_messages(diagnostics, "ERROR"),
        "status": "ERROR" if is_rejected else "WARNING" if diagnostics else "PASS",
    }
    outcome: dict[str, str | None]
    if flow == "clearance":
        outcome = {"clearanceStatus": "NOT_CLEARED" if is_rejected else "CLEARED", "clearedInvoice": None}
    else:
        outcome = {"reportingStatus": "NOT_REPORTED" if is_rejected else "REPORTED"}
    default_status = 400 if is_rejected else 202 if diagnostics else 200
    return build_json_response(
        status or default_status, {"validationResults": results, **outcome, **extra_fields}
    )


def _format_messages(diagnostics: Sequence[ValidationMessage], severity: str) -> list[dict[str, str | None]]:
    status = "PASS" if severity == "INFO" else severity
    return [
        {
            "type": severity,
            "code": diagnostic.code,
            "category": diagnostic.category,
            "message": diagnostic.message,
            "status": status,
        }
        for diagnostic in diagnostics
        if diagnostic.type == severity
    ]


def build_duplicate_response(*, terse: bool) -> Response:
    message = "Invoice was already Reported successfully earlier."
    if terse:
        return build_json_response(
            409, {"message": message, "reportingStatus": "REPORTED_SUCCESSFULLY_EARLIER"}
        )
    return build_validation_response("reporting", [build_error(None, message, "Duplicate-Invoice")], 409)


def build_rejection(code: str, message: str) -> RequestRejectedError:
    return RequestRejectedError(build_json_response(400, {"errors": [{"code": code, "message": message}]}))


def build_status_response(status: int, now: datetime) -> Response:
    match status:
        case 303:
            return build_json_response(
                303, {"message": "Clearance is deactivated. Please use the reporting API."}
            )
        case 400:
            return build_text_response(400, "Invalid Request")
        case 401 | 403 | 404 | 405 | 413 | 415 | 429:
            milliseconds = int(now.timestamp() * 1000)
            body = {"timestamp": milliseconds, "status": status, "error": HTTPStatus(status).phrase}
            return build_json_response(status, body | {"message": ""})
        case 406:
            return build_text_response(406, "This Version is not supported or not provided in the header.")
        case 500:
            message = "Something went wrong and caused an Internal Server Error."
            return build_json_response(500, {"category": "HTTP-Errors", "code": "500", "message": message})
    return build_gateway_page(status)
