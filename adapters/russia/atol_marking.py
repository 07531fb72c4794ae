"""Reads the results of marking checks from ATOL Online's reports, and names the line of each.

Receipt errors:
- `MARKING_REFUSED`: A marking code was refused, and nothing is signed. `field` names the line. If ATOL does
  not say which of several codes it refused, there is only ATOL's own error.

Receipt warnings:
- `MARKING_CHECK_FAILED`: The receipt is signed, but this line's code failed its check, and shows `[M-]`.
"""

from collections.abc import Iterator
from typing import Any

from domain.diagnostics import Diagnostic
from domain.russia import ResolvedSale
from domain.russia.marking import GROUP_SEPARATOR

CHECK_TIMEOUT_CODE = 421
# Malformed code, unchecked code and check timeout. A register checks the codes before it signs.
_DRIVER_MARKING_CODES = (409, 420, CHECK_TIMEOUT_CODE)
# The values of tag 2106 that are printed as [M-]: the code's signature or the item's status is wrong.
_NEGATIVE_RESULTS = (1, 5, 7, 17)


def is_marking_error(error: dict[str, Any]) -> bool:
    """Return whether `error` of a failed report proves that a marking check prevented the signature."""
    is_driver_error = error.get("type") == "driver" and error.get("code") in _DRIVER_MARKING_CODES
    return is_driver_error or bool(error.get("permissive_mode_result"))


def list_marking_errors(error: dict[str, Any], sale: ResolvedSale) -> list[Diagnostic]:
    """Return a diagnostic for each line that `error` refuses."""
    codes_by_index = {index: item.marking.code for index, item in enumerate(sale.items) if item.marking}
    reasons_by_index = {
        index: _format_reason(check)
        for result in _iter_objects(error.get("permissive_mode_result"))
        for check in _iter_objects(result.get("codes"))
        if check.get("can_be_sold") is False
        for index, code in codes_by_index.items()
        if _strip_signature(code) == _strip_signature(str(check.get("cis")))
    }
    # A register's error does not identify the code, so it names a line only if there is one candidate.
    if not reasons_by_index and len(set(codes_by_index.values())) == 1:
        reasons_by_index = {min(codes_by_index): str(error.get("text"))}
    return _build_diagnostics("MARKING_REFUSED", "was refused", reasons_by_index, sale)


def list_marking_warnings(payload: dict[str, Any], sale: ResolvedSale) -> list[Diagnostic]:
    """Return a diagnostic for each line that was signed although its code failed the drive's check."""
    reasons_by_index = {
        mark["position"]: f"tag 2106 is {mark['result']}, and the receipt is signed with [M-]."
        for mark in _iter_objects(payload.get("marks_result"))
        if mark.get("result") in _NEGATIVE_RESULTS
        and type(mark.get("position")) is int
        and 0 <= mark["position"] < len(sale.items)
    }
    return _build_diagnostics("MARKING_CHECK_FAILED", "failed its check", reasons_by_index, sale)


def _build_diagnostics(
    code: str, outcome: str, reasons_by_index: dict[int, str], sale: ResolvedSale
) -> list[Diagnostic]:
    diagnostics = (
        Diagnostic(
            code,
            f"The code of {sale.items[index].printed_name} {outcome}: {reason}",
            f"items.{sale.get_request_index(index)}.marking.code",
        )
        for index, reason in sorted(reasons_by_index.items())
    )
    return list(dict.fromkeys(diagnostics))


def _format_reason(check: dict[str, Any]) -> str:
    reason = check.get("reason") or "no reason was given."
    return "; ".join(map(str, reason)) if isinstance(reason, list) else str(reason)


def _strip_signature(code: str) -> str:
    return code.partition(GROUP_SEPARATOR)[0]


def _iter_objects(value: object) -> Iterator[dict[str, Any]]:
    return (element for element in (value if isinstance(value, list) else ()) if isinstance(element, dict))
