"""Parses register responses. Each parser takes the bytes after the error byte, and may raise ValueError.

Trailing bytes are accepted, because newer firmware appends fields.
"""

import struct
from datetime import date, datetime, time
from enum import IntEnum
from typing import Any, NamedTuple

from edge_agent.register.archive import ArchivedDocument, DocumentType
from edge_agent.register.shtrih.commands import CommandCode

# The drive's protocol gives a correction the type 31, and the maker's Java driver gives it 14h.
_ALTERNATIVE_CORRECTION_TYPE = 0x14
_RECEIPT_RECORD_BYTES = 21


class Mode(IntEnum):
    SHIFT_OPEN = 2
    SHIFT_EXPIRED = 3
    SHIFT_CLOSED = 4
    CONFIRM_DATE = 6
    DOCUMENT_OPEN = 8


class Submode(IntEnum):
    IDLE = 0
    NO_PAPER = 1
    PRINT_INTERRUPTED = 2
    PAPER_RELOADED = 3
    PRINTING_REPORT = 4
    PRINTING = 5


class RegisterState(NamedTuple):
    mode: int
    submode: Submode
    line_count: int


class DriveStatus(NamedTuple):
    is_fiscal: bool
    is_document_open: bool
    is_shift_open: bool
    warning_flags: int
    serial: str
    last_document: int


class CloseResult(NamedTuple):
    change: int
    number: int
    sign: int


class ShiftCounters(NamedTuple):
    shift: int
    last_receipt: int


class OfdQueue(NamedTuple):
    length: int
    oldest: datetime | None


class DriveRegistration(NamedTuple):
    inn: str
    number: str
    tax_systems: int


def split_response(code: CommandCode, body: bytes) -> tuple[int, bytes]:
    """Return the error byte and the data of a response to command `code`."""
    echoed_code, error_code = _unpack_fields(f"{len(code.wire_bytes)}sB", body)
    if echoed_code != code.wire_bytes:
        raise ValueError(f"it echoes command {echoed_code.hex().upper()}h")
    return error_code, body[len(echoed_code) + 1 :]


def parse_state(data: bytes) -> RegisterState:
    mode, submode, low, high = _unpack_fields("3xBBB4xB", data)
    return RegisterState(mode & 0x0F, Submode(submode), high << 8 | low)


def parse_clock(data: bytes) -> datetime:
    day, month, year, hour, minute, second = _unpack_fields("23x6B", data)
    return datetime.combine(date(2000 + year, month, day), time(hour, minute, second))


def parse_drive_status(data: bytes) -> DriveStatus:
    phase, document, shift, warnings, serial, last_document = _unpack_fields("BBxBB5x16sI", data)
    return DriveStatus(phase == 3, bool(document), bool(shift), warnings, decode_text(serial), last_document)


def parse_drive_expiry(data: bytes) -> date:
    year, month, day = _unpack_fields("3B", data)
    return date(2000 + year, month, day)


def parse_registration(data: bytes) -> DriveRegistration:
    inn, number, tax_systems = _unpack_fields("5x12s20sB", data)
    return DriveRegistration(decode_text(inn), decode_text(number), tax_systems)


def parse_document(data: bytes) -> ArchivedDocument:
    document_type, acknowledged, signed_at, number, sign = _unpack_fields("BB5sII", data)
    if document_type == _ALTERNATIVE_CORRECTION_TYPE:
        document_type = DocumentType.CORRECTION
    archived = ArchivedDocument(
        document_type, bool(acknowledged), _decode_drive_time(signed_at), number, sign
    )
    has_total = archived.is_correction and len(data) >= _RECEIPT_RECORD_BYTES
    if not has_total and document_type not in (DocumentType.RECEIPT, DocumentType.STRICT_FORM):
        return archived
    operation, total = _unpack_fields("15xB5s", data)
    return archived._replace(operation=operation, total=decode_uint(total))


def parse_close_result(data: bytes) -> CloseResult:
    change, number, sign = _unpack_fields("5sII", data)
    return CloseResult(decode_uint(change), number, sign)


def parse_subtotal(data: bytes) -> int:
    return decode_uint(_unpack_fields("x5s", data)[0])


def parse_money_counter(data: bytes) -> int:
    return decode_uint(_unpack_fields("x6s", data)[0])


def parse_shift_counters(data: bytes) -> ShiftCounters:
    return ShiftCounters(*_unpack_fields("xHH", data))


def parse_ofd_queue(data: bytes) -> OfdQueue:
    length, oldest = _unpack_fields("2xH4x5s", data)
    return OfdQueue(length, _decode_drive_time(oldest) if length and any(oldest) else None)


def decode_uint(data: bytes) -> int:
    return int.from_bytes(data, "little")


def decode_text(data: bytes) -> str:
    decoded = data.partition(b"\x00")[0].decode("cp1251", "replace")
    return "".join(filter(str.isprintable, decoded)).strip()


def _decode_drive_time(data: bytes) -> datetime:
    year, month, day, hour, minute = data
    return datetime.combine(date(2000 + year, month, day), time(hour, minute))


def _unpack_fields(layout: str, data: bytes) -> tuple[Any, ...]:
    try:
        return struct.unpack_from("<" + layout, data)
    except struct.error:
        raise ValueError(f"{len(data)} bytes are too few") from None
