"""The simulator's open receipt, and the validation of its lines, tags and payments."""

from collections.abc import Container
from dataclasses import dataclass, field
from datetime import UTC, datetime

from simulators.register.memory import ReceiptLine

BASE_RATES = {0x01: "20", 0x02: "10", 0x04: "0", 0x08: "none", 0x10: "20/120", 0x20: "10/110"}
EXTENDED_RATES = {0x81: "5", 0x82: "7", 0x84: "5/105", 0x88: "7/107", 0xCB: "22", 0xCC: "22/122"}
BAD_VALUE, BAD_LENGTH, WRONG_MODE, NO_CASH = 0x33, 0x7E, 0x73, 0x46

_OMITTED_AMOUNT = 2**40 - 1
_MAX_KOPECKS = 9_999_999_999
_MAX_RECEIPT_BYTES = 30 * 1024
_UNIT_CODES = {0, 10, 11, 12, 20, 21, 22, 30, 31, 32, 40, 41, 42, 50, 51, 70, 71, 72, 73, 80, 81, 82, 83, 255}
_MAX_TEXT_LENGTHS = {1008: 64, 1021: 64, 1171: 19, 1179: 32, 1192: 16, 1225: 256, 1227: 256}
_INN_TAGS, _BYTE_TAGS, _DATE_TAG = (1203, 1226, 1228), (1173, 1222, 2108), 1178
_NESTED_TAGS = {1174: (1178, 1179), 1224: (1171, 1225), 1256: (1227, 1228)}
_LINE_TAGS = (1222, 1224, 1226, 2108)
_RECEIPT_TAGS = {
    "1.05": (1008, 1021, 1192, 1203, 1227, 1228),
    "1.2": (1008, 1021, 1173, 1174, 1192, 1203, 1256),
}


class FirmwareError(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


def decode_uint(data: bytes) -> int:
    return int.from_bytes(data, "little")


def parse_percent(rate: str) -> int:
    return 0 if rate == "none" else int(rate.split("/")[0])


def parse_tlv(data: bytes) -> list[tuple[int, bytes]]:
    tags = []
    while data:
        end = 4 + decode_uint(data[2:4])
        if len(data) < end:
            raise FirmwareError(BAD_VALUE)
        tags.append((decode_uint(data[:2]), data[4:end]))
        data = data[end:]
    if not tags:
        raise FirmwareError(BAD_LENGTH)
    return tags


def decode_tags(data: bytes, allowed_tags: Container[int]) -> dict[int, str]:
    """Return the values in `data` as text. A nested tag is replaced by its parts."""
    values: dict[int, str] = {}
    for tag, value in parse_tlv(data):
        if tag not in allowed_tags:
            raise FirmwareError(BAD_VALUE)
        if tag in _NESTED_TAGS:
            values |= decode_tags(value, _NESTED_TAGS[tag])
        elif tag in _BYTE_TAGS and len(value) == 1:
            values[tag] = str(value[0])
        elif tag == _DATE_TAG and len(value) == 4 and not decode_uint(value) % 86_400:
            values[tag] = datetime.fromtimestamp(decode_uint(value), UTC).date().isoformat()
        elif (tag in _INN_TAGS and len(value) == 12) or len(value) <= _MAX_TEXT_LENGTHS.get(tag, -1):
            values[tag] = _validate_text(value.decode("cp866")).rstrip()
        else:
            raise FirmwareError(BAD_VALUE)
    return values


def calculate_vat(total: int, rate: str) -> int:
    percent = parse_percent(rate)
    return (2 * total * percent + 100 + percent) // (2 * (100 + percent))


def parse_line(data: bytes, rates: dict[int, str]) -> ReceiptLine:
    if not 26 < len(data) <= 26 + 128:
        raise FirmwareError(BAD_LENGTH)
    quantity, price, total = decode_uint(data[1:7]), decode_uint(data[7:12]), decode_uint(data[12:17])
    rate_byte, department, method, payment_object = data[22:26]
    if total == _OMITTED_AMOUNT:
        total = (price * quantity + 500_000) // 1_000_000
    if max(price, total) > _MAX_KOPECKS:
        raise FirmwareError(0x61)
    name = data[26:].rstrip(b"\x00").decode("cp1251", "replace")
    if (
        not quantity
        or abs(total * 1_000_000 - price * quantity) > 1_000_000
        or rate_byte not in rates
        or department > 16
        or not 1 <= method <= 7
        or not (1 <= payment_object <= 27 or 30 <= payment_object <= 33)
    ):
        raise FirmwareError(BAD_VALUE)
    rate = rates[rate_byte]
    vat = calculate_vat(total, rate)
    # The drive stores names in CP866, regardless of what was printed.
    stored_name = _validate_text(name).encode("cp866", "replace").decode("cp866")
    return ReceiptLine(
        stored_name, price, quantity, total, rate, vat, method, payment_object, 0, not name.startswith("//")
    )


@dataclass
class OpenReceipt:
    operation: int
    is_correction: bool = False
    lines: list[ReceiptLine] = field(default_factory=list)
    tags: dict[int, str] = field(default_factory=dict)
    size_bytes: int = 1024

    @property
    def total(self) -> int:
        return sum(line.total for line in self.lines)

    def add_line(self, line: ReceiptLine) -> None:
        size = self.size_bytes + 64 + len(line.name)
        if size > _MAX_RECEIPT_BYTES:
            raise FirmwareError(0x10)
        self.size_bytes = size
        self.lines.append(line)

    def add_tags(self, data: bytes, ffd: str) -> None:
        self.tags |= decode_tags(data, _RECEIPT_TAGS[ffd])

    def add_line_tags(self, data: bytes, ffd: str, refused_units: Container[int]) -> None:
        if not self.lines:
            raise FirmwareError(WRONG_MODE)
        if all(tag not in _LINE_TAGS for tag, _ in parse_tlv(data)):
            return  # A real register accepts many tags that the driver never sends.
        line, tags = self.lines[-1], decode_tags(data, _LINE_TAGS)
        if unit := tags.pop(2108, None):
            if ffd != "1.2" or int(unit) not in _UNIT_CODES or int(unit) in refused_units:
                raise FirmwareError(BAD_VALUE)
            line.measure = int(unit)
        line.tags |= tags

    def parse_payments(self, data: bytes) -> tuple[dict[str, int], int]:
        """Return the payments net of change, and the change."""
        cash, *cashless = (decode_uint(data[start : start + 5]) for start in range(0, 80, 5))
        total = self.total
        if data[80]:
            raise FirmwareError(0x40)
        if not total:
            raise FirmwareError(0x8E)
        if sum(cashless) > total:
            raise FirmwareError(0x4D)
        if (change := cash + sum(cashless) - total) < 0:
            raise FirmwareError(0x45)
        payment_types = ("cash", "cashless", "prepayment", "credit", "counter_provision")
        amounts = (cash - change, sum(cashless[:12]), *cashless[12:])
        return {
            payment_type: amount
            for payment_type, amount in zip(payment_types, amounts, strict=True)
            if amount
        }, change


def _validate_text(text: str) -> str:
    if not text.strip() or min(text) < " ":
        raise FirmwareError(BAD_VALUE)
    return text
