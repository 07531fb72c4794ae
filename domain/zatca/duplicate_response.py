"""Recognises ZATCA's response to a document that it has already booked."""

_DUPLICATE_MESSAGE = "invoice hash previously submitted"

_STATUS_FIELDS = {208: ("clearanceStatus", "CLEARED"), 409: ("reportingStatus", "REPORTED")}
DUPLICATE_STATUSES = frozenset(_STATUS_FIELDS)


def is_duplicate_body(http_status: int, body: object) -> bool:
    """Return whether ZATCA, and not a proxy, sent `body`. `http_status` is one of DUPLICATE_STATUSES.

    In a 409, `validationResults` has the status ERROR and `reportingStatus` is NOT_REPORTED even then.
    """
    status_field, booked_status = _STATUS_FIELDS[http_status]
    return isinstance(body, dict) and (
        isinstance(body.get("validationResults"), dict)
        or body.get(status_field) in (booked_status, f"{booked_status}_SUCCESSFULLY_EARLIER")
        or str(body.get("message")).lower().startswith(_DUPLICATE_MESSAGE)
    )
