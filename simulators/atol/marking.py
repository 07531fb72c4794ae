"""The marking system behind ATOL Online. It knows every well-formed code, and remembers which are sold."""

import re
from collections.abc import Iterator

from simulators.atol.schema import Registration, Settlement
from simulators.authority import Record
from simulators.store import SimulatorStore

_CODE_PATTERN = re.compile(r"01[0-9]{14}21[!-~]+(\x1d[ -~]+)*\x1d9[23][!-~]+|[0-9]{14}[!-~]{15}")
_PIECE_SOLD, _PIECE_RETURNED = 1, 3
_RETURN_STATUSES = (3, 4)
# Values of tag 2106.
_CHECK_PASSED, _STATUS_WRONG = 15, 7


class MarkingSystem:
    def __init__(self, store: SimulatorStore) -> None:
        self._store = store

    def find_failure(self, registration: Registration, settlement: Settlement) -> Record | None:
        """Return the report's error if a code prevents the signature."""
        codes = [code for _, code in _iter_codes(settlement)]
        if not all(map(_CODE_PATTERN.fullmatch, codes)):
            return {"type": "driver", "code": 409, "text": "Некорректный код маркировки"}
        if not (registration.use_tspiot and registration.permissive_mode and any(map(self._is_sold, codes))):
            return None
        checks = [
            {"cis": code, "found": True, "valid": True, "sold": is_sold, "can_be_sold": not is_sold}
            | {"reason": ["Товар уже продан"] if is_sold else []}
            for code, is_sold in zip(codes, map(self._is_sold, codes), strict=True)
        ]
        # The protocol defines permissive_mode_result. The error's type, code and text are invented.
        return {
            "type": "unknown",
            "code": 0,
            "text": "Проверка по разрешительному режиму не пройдена",
            "permissive_mode_result": [{"code": 0, "description": "ok", "codes": checks}],
        }

    def record_statuses(self, settlement: Settlement) -> list[Record]:
        """Record the items of a signed receipt as sold or returned, and return its marks_result."""
        results: list[Record] = []
        for index, code in _iter_codes(settlement):
            status = settlement.items[index].planned_status
            is_wrong = status not in _RETURN_STATUSES and self._is_sold(code)
            result = _STATUS_WRONG if is_wrong else _CHECK_PASSED
            results.append({"position": index, "mark_code": code, "result": result})
            if status in (_PIECE_SOLD, _PIECE_RETURNED):
                self._store.put("atol.sold_code", code.encode().hex(), status == _PIECE_SOLD)
        return results

    def _is_sold(self, code: str) -> bool:
        return bool(self._store.get("atol.sold_code", code.encode().hex()))


def _iter_codes(settlement: Settlement) -> Iterator[tuple[int, str]]:
    for index, item in enumerate(settlement.items):
        if item.mark_code and (code := item.mark_code.decode_checked_code()):
            yield index, code
