"""Maps the error codes of ATOL's driver to causes and operator messages."""

from edge_agent.register.errors import NO_PAPER_MESSAGE, Cause, RegisterError

MARKING_UNCHECKED, MARKING_TIMEOUT = 420, 421
NO_LINK_MESSAGE = "ATOL Web Requests cannot reach the register. Check its power and cable"

_MAX_DESCRIPTION_LENGTH = 300
_ERROR_GROUPS: dict[tuple[int, ...], tuple[Cause, str]] = {
    (1, 2, 3, 4, 241): (Cause.LINK, NO_LINK_MESSAGE),
    (115, 116, 159, 166, 177): (
        Cause.STATE,
        "The fiscal drive did not respond to the register. Check that it is seated",
    ),
    (44, 45): (Cause.PAPER, NO_PAPER_MESSAGE),
    (46, 114): (Cause.HARDWARE, "The printer has failed or is overheated"),
    (68,): (Cause.SHIFT, "The shift is over 24 hours old and must be closed"),
    (73, 83, 423, 502, 503): (Cause.STATE, "The register is in the wrong state for this command"),
    (80,): (Cause.CASH, "The register's drawer balance shows too little cash. Record a cash deposit"),
    # A power cut erases the results of the codes' checks, so they are checked again.
    (MARKING_UNCHECKED,): (Cause.STATE, "The register has not checked a marking code"),
    (409,): (Cause.CONTENT, "The register refuses the marking code"),
    (501,): (Cause.CONTENT, "The register refuses a value"),
}
_ERRORS_BY_CODE = {code: meaning for codes, meaning in _ERROR_GROUPS.items() for code in codes}


def build_register_error(code: int, description: str) -> RegisterError:
    cause, message = _ERRORS_BY_CODE.get(code, (Cause.UNKNOWN, "The register reports an error"))
    text = "".join(filter(str.isprintable, description[:_MAX_DESCRIPTION_LENGTH])).strip()
    return RegisterError(cause, f"{message} (error {code})." + (text and f" Firmware text: {text}"), code)
