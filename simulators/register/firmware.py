"""The simulator's command handlers. Each maps a request body to a response body."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from simulators.register import receipts
from simulators.register.machine import Machine
from simulators.register.memory import DriveDocumentType
from simulators.register.receipts import (
    BAD_LENGTH,
    BAD_VALUE,
    WRONG_MODE,
    FirmwareError,
    OpenReceipt,
    decode_uint,
)

_ADMIN_PASSWORD = 30
_PASSWORDLESS_COMMANDS = (0xFC, 0x6B)
_ADMIN_COMMANDS = (0x40, 0x41, 0x1E, 0x1F)
# Their responses begin with the number of the operator that the password belongs to.
_OPERATOR_PREFIXED_COMMANDS = bytes.fromhex("10 11 17 1A 28 29 40 41 50 51 88 89 8C 8D B0 E0")
_EXTENDED_CLOSE_COMMANDS = (0xFF76, 0xFF78)
_SKIP_PRINTING_FIELD = (17, 1, 7)
# The first of each payment type's four money counters, which are in the order of `_RECEIPT_OPERATIONS`.
_PAYMENT_COUNTERS = {
    "cash": 193,
    "cashless": 197,
    "prepayment": 4180,
    "credit": 4184,
    "counter_provision": 4188,
}
_RECEIPT_OPERATIONS = (1, 3, 2, 4)


def parse_command_code(body: bytes) -> int:
    return int.from_bytes(body[: 2 if body.startswith(b"\xff") else 1], "big")


def encode_response(code: int, error: int, data: bytes = b"") -> bytes:
    return code.to_bytes(2 if code > 0xFF else 1, "big") + bytes([error]) + data


def execute_request(machine: Machine, body: bytes) -> bytes:
    code = parse_command_code(body)
    try:
        return encode_response(code, 0, _dispatch_command(machine, code, body[2 if code > 0xFF else 1 :]))
    except FirmwareError as error:
        return encode_response(code, error.code)


def _dispatch_command(machine: Machine, code: int, data: bytes) -> bytes:
    if code not in _COMMANDS or (
        code in _EXTENDED_CLOSE_COMMANDS and machine.model.new_vat_rates != "accepted"
    ):
        raise FirmwareError(0x37)
    handler, length = _COMMANDS[code]
    operator = b""
    if code not in _PASSWORDLESS_COMMANDS:
        if len(data) < 4:
            raise FirmwareError(BAD_LENGTH)
        password, data = decode_uint(data[:4]), data[4:]
        if not 1 <= password <= _ADMIN_PASSWORD or (code in _ADMIN_COMMANDS and password != _ADMIN_PASSWORD):
            raise FirmwareError(0x4F)
        operator = bytes([password]) if code <= 0xFF and code in _OPERATOR_PREFIXED_COMMANDS else b""
    if length is not None and len(data) != length:
        raise FirmwareError(BAD_LENGTH)
    return operator + handler(machine, data)


def _get_device_type(machine: Machine, _: bytes) -> bytes:
    return bytes([0, 0, 1, 14, 0xFC, 0]) + "СИМУЛЯТОР".encode("cp1251")


def _get_error_text(machine: Machine, data: bytes) -> bytes:
    return f"Ошибка {data[0]}".encode("cp1251")


def _encode_flags_and_mode(machine: Machine) -> bytes:
    flags = 0x0210 if machine.submode in (1, 2) else 0x0292
    return _encode_uint(flags, 2) + bytes([machine.mode, machine.submode])


def _get_short_status(machine: Machine, _: bytes) -> bytes:
    high, low = divmod(len(machine.receipt.lines) if machine.receipt else 0, 256)
    # Real registers put unrelated bytes between the count's low and high bytes.
    return _encode_flags_and_mode(machine) + bytes([low, 0x9F, 0x2C, 0x00, 0xFF, high, 0, 0, 0])


def _get_long_status(machine: Machine, _: bytes) -> bytes:
    now, model, build_date = machine.read_clock(), machine.model, bytes([17, 12, 25])
    last_closed_shift = machine.last_document.shift - bool(machine.memory.shift_opening)
    return b"".join(
        [
            b"T3"
            + _encode_uint(1, 2)
            + build_date
            + b"\x01"
            + _encode_uint(machine.last_document.number % 10_000, 2),
            _encode_flags_and_mode(machine) + b"\x02" + b"WA" + _encode_uint(0, 2) + build_date,
            bytes([now.day, now.month, now.year % 100, now.hour, now.minute, now.second, 0]),
            _encode_uint(int(model.serial) % 10**8, 4)
            + _encode_uint(last_closed_shift, 2)
            + bytes(4)
            + _encode_uint(int(model.inn), 6),
        ]
    )


def _read_table(machine: Machine, data: bytes) -> bytes:
    model = machine.model
    rates = list(receipts.BASE_RATES.values())
    fields = {
        _SKIP_PRINTING_FIELD: bytes([machine.skip_printing]),
        (18, 1, 1): _encode_padded_text(model.serial, 20),
        (18, 1, 10): _encode_padded_text(model.ofd_name, 64),
    }
    if model.new_vat_rates == "accepted":
        rates += receipts.EXTENDED_RATES.values()
        fields[17, 1, 71] = b"\x01" if model.replaces_vat_20 else b"\x02"
    fields |= {
        (6, row, 1): _encode_uint(receipts.parse_percent(rate) * 100, 2) for row, rate in enumerate(rates, 1)
    }
    if (key := (data[0], decode_uint(data[1:3]), data[3])) not in fields:
        raise FirmwareError(BAD_VALUE)
    return fields[key]


def _write_table(machine: Machine, data: bytes) -> bytes:
    if (data[0], decode_uint(data[1:3]), data[3]) != _SKIP_PRINTING_FIELD or data[4] > 2:
        raise FirmwareError(BAD_VALUE)
    machine.skip_printing = data[4]
    return b""


def _read_money_counter(machine: Machine, data: bytes) -> bytes:
    totals = machine.memory.shift_totals
    counters = {241: machine.cash_in_drawer, 242: totals["cash_in"], 243: totals["cash_out"]} | {
        first_number + offset: totals[operation, payment_type]
        for payment_type, first_number in _PAYMENT_COUNTERS.items()
        for offset, operation in enumerate(_RECEIPT_OPERATIONS)
    }
    if len(data) > 2 or decode_uint(data) not in counters:
        raise FirmwareError(BAD_VALUE)
    return _encode_uint(counters[decode_uint(data)], 6)


def _get_drive_status(machine: Machine, _: bytes) -> bytes:
    days_left = (machine.expiry_date - machine.read_clock().date()).days
    warnings = (days_left <= 3) | (days_left <= 30) << 1 | machine.has_unsent_older_than(days=2) << 3
    receipt_open, shift_open = bool(machine.receipt), bool(machine.memory.shift_opening)
    open_document = 4 * receipt_open if machine.report_tags is None else 8 if shift_open else 2
    return (
        bytes([3, open_document, receipt_open, shift_open, warnings])
        + _encode_drive_time(machine.last_document.signed_at)
        + machine.model.drive_serial.encode()
        + _encode_uint(machine.last_document.number, 4)
    )


def _get_drive_expiry(machine: Machine, _: bytes) -> bytes:
    return bytes([machine.expiry_date.year % 100, machine.expiry_date.month, machine.expiry_date.day, 11, 1])


def _get_registration(machine: Machine, _: bytes) -> bytes:
    registration = machine.memory.documents[0]
    numbers = f"{registration.inn:12}{registration.registration_number:20}".encode()
    modes = bytes([machine.model.tax_systems, 0])
    return (
        _encode_drive_time(registration.signed_at)
        + numbers
        + modes
        + _encode_uint(registration.number, 4)
        + _encode_uint(registration.sign, 4)
    )


def _find_document(machine: Machine, data: bytes) -> bytes:
    memory = machine.memory
    index = decode_uint(data) - memory.documents[0].number
    if not 0 <= index < len(memory.documents):
        raise FirmwareError(0x08)
    document = memory.documents[index]
    is_correction = document.kind is DriveDocumentType.CORRECTION
    type_code = machine.model.correction_type_code if is_correction else document.kind
    head = bytes([type_code, index < memory.acknowledged_count]) + _encode_drive_time(document.signed_at)
    tail = (
        bytes([document.operation]) + _encode_uint(document.total + machine.model.reported_total_offset, 5)
        if document.operation
        else _encode_uint(document.shift, 2)
    )
    return head + _encode_uint(document.number, 4) + _encode_uint(document.sign, 4) + tail


def _get_unsent_count(machine: Machine, _: bytes) -> bytes:
    return _encode_uint(min(0xFFFF, len(machine.memory.documents) - machine.memory.acknowledged_count), 2)


def _get_ofd_queue(machine: Machine, data: bytes) -> bytes:
    oldest = machine.oldest_unsent
    oldest_fields = (
        _encode_uint(oldest.number, 4) + _encode_drive_time(oldest.signed_at) if oldest else bytes(9)
    )
    return (
        bytes([machine.ofd_online | bool(oldest) << 1, 0]) + _get_unsent_count(machine, data) + oldest_fields
    )


def _get_shift_counters(machine: Machine, _: bytes) -> bytes:
    last_document = machine.last_document
    return (
        bytes([bool(machine.memory.shift_opening)])
        + _encode_uint(last_document.shift, 2)
        + _encode_uint(last_document.receipt_number, 2)
    )


def _require_mode(machine: Machine, *modes: int) -> None:
    machine.require_printer()
    if machine.mode not in modes:
        raise FirmwareError(WRONG_MODE)


def _begin_report(modes: tuple[int, ...], machine: Machine, _: bytes) -> bytes:
    _require_mode(machine, *modes)
    if machine.report_tags is not None:
        raise FirmwareError(0x02)
    machine.report_tags = {}
    return b""


def _open_shift(machine: Machine, _: bytes) -> bytes:
    _require_mode(machine, 4)
    machine.open_shift(machine.report_tags or {})
    return b""


def _print_z_report(machine: Machine, _: bytes) -> bytes:
    _require_mode(machine, 2, 3)
    machine.close_shift(machine.report_tags or {})
    return b""


def _move_cash(sign: int, machine: Machine, data: bytes) -> bytes:
    _require_mode(machine, 2, 3)
    machine.move_cash(sign * decode_uint(data))
    return _encode_uint(len(machine.memory.cash_movements), 2)


def _print_copy(machine: Machine, _: bytes) -> bytes:
    _require_mode(machine, 2, 3)
    if not machine.last_document.operation:
        raise FirmwareError(WRONG_MODE)
    machine.copied_numbers.append(machine.last_document.number)
    machine.start_printing()
    return b""


def _print_line(machine: Machine, data: bytes) -> bytes:
    machine.require_printer()
    machine.printed_lines.append(data[1:].rstrip(b"\x00").decode("cp1251", "replace"))
    return b""


def _feed_paper(machine: Machine, _: bytes) -> bytes:
    machine.require_printer()
    return b""


def _open_drawer(machine: Machine, _: bytes) -> bytes:
    machine.drawer_open_count += 1
    return b""


def _print_x_report(machine: Machine, _: bytes) -> bytes:
    _require_mode(machine, 2, 3, 4)
    machine.x_report_count += 1
    machine.start_printing()
    return b""


def _continue_printing(machine: Machine, _: bytes) -> bytes:
    machine.continue_printing()
    return b""


def _start_receipt(machine: Machine, operation: int | None) -> OpenReceipt:
    _require_mode(machine, 2, 3)
    if machine.is_shift_expired:
        raise FirmwareError(0x4E)
    if operation not in (1, 2, 3, 4):
        raise FirmwareError(BAD_VALUE)
    machine.receipt = OpenReceipt(operation)
    return machine.receipt


def _open_receipt(machine: Machine, data: bytes) -> bytes:
    is_correction, index = divmod(data[0], 0x80)
    if is_correction and machine.model.ffd != "1.2":
        raise FirmwareError(BAD_VALUE)
    operation = dict(enumerate(_RECEIPT_OPERATIONS)).get(index)
    _start_receipt(machine, operation).is_correction = bool(is_correction)
    return b""


def _require_open_receipt(machine: Machine) -> OpenReceipt:
    machine.require_printer()
    if not machine.receipt:
        raise FirmwareError(WRONG_MODE)
    return machine.receipt


def _add_item(machine: Machine, data: bytes) -> bytes:
    machine.require_printer()
    model, rates = machine.model, dict(receipts.BASE_RATES)
    if model.new_vat_rates == "accepted":
        rates |= receipts.EXTENDED_RATES
    elif model.new_vat_rates == "signed_as_no_vat":
        rates |= dict.fromkeys(receipts.EXTENDED_RATES, "none")
    if model.replaces_vat_20 and machine.read_clock().year >= 2026:
        rates |= {0x01: "22", 0x10: "22/122"}
    line = receipts.parse_line(data, rates)
    # An item implicitly opens a receipt, so a host that missed a power cut signs a partial sale.
    receipt = machine.receipt or _start_receipt(machine, data[0])
    if data[0] != receipt.operation:
        raise FirmwareError(0x5E)
    receipt.add_line(line)
    return b""


def _add_item_tag(machine: Machine, data: bytes) -> bytes:
    _require_open_receipt(machine).add_line_tags(data, machine.model.ffd, machine.model.refused_units)
    return b""


def _add_receipt_tag(machine: Machine, data: bytes) -> bytes:
    if machine.report_tags is not None:
        machine.report_tags |= receipts.decode_tags(data, (1021, 1203))
    else:
        _require_open_receipt(machine).add_tags(data, machine.model.ffd)
    return b""


def _get_subtotal(machine: Machine, _: bytes) -> bytes:
    return _encode_uint(_require_open_receipt(machine).total, 5)


def _cancel_receipt(machine: Machine, _: bytes) -> bytes:
    _require_open_receipt(machine)
    machine.receipt = None
    machine.cancelled_receipt_count += 1
    machine.start_printing()
    return b""


def _cancel_drive_document(machine: Machine, _: bytes) -> bytes:
    if not machine.receipt and machine.report_tags is None:
        raise FirmwareError(0x02)
    machine.receipt = machine.report_tags = None
    return b""


def _close_receipt(tax_field_count: int, machine: Machine, data: bytes) -> bytes:
    tax_system_offset = 81 + 5 * tax_field_count
    if not tax_system_offset < len(data) <= tax_system_offset + 65:
        raise FirmwareError(BAD_LENGTH)
    receipt, tax_system = _require_open_receipt(machine), data[tax_system_offset]
    payments, change = receipt.parse_payments(data)
    document = machine.sign_receipt(receipt, payments, tax_system)
    machine.receipt = None
    return _encode_uint(change, 5) + _encode_uint(document.number, 4) + _encode_uint(document.sign, 4)


def _encode_uint(value: int, size: int) -> bytes:
    # Counters wrap, as they do in a register.
    return (value % (1 << 8 * size)).to_bytes(size, "little")


def _encode_drive_time(timestamp: datetime) -> bytes:
    return bytes([timestamp.year % 100, timestamp.month, timestamp.day, timestamp.hour, timestamp.minute])


def _encode_padded_text(text: str, size: int) -> bytes:
    return text.encode("cp1251").ljust(size, b"\x00")


# Command code: (handler, data length after the password, or None if variable).
_COMMANDS: dict[int, tuple[Callable[[Machine, bytes], bytes], int | None]] = {
    0x10: (_get_short_status, 0),
    0x11: (_get_long_status, 0),
    0x17: (_print_line, None),
    0x1A: (_read_money_counter, None),
    0x1E: (_write_table, 5),
    0x1F: (_read_table, 4),
    0x28: (_open_drawer, 1),
    0x29: (_feed_paper, 2),
    0x40: (_print_x_report, 0),
    0x41: (_print_z_report, 0),
    0x50: (partial(_move_cash, 1), 5),
    0x51: (partial(_move_cash, -1), 5),
    0x6B: (_get_error_text, 1),
    0x88: (_cancel_receipt, 0),
    0x89: (_get_subtotal, 0),
    0x8C: (_print_copy, 0),
    0x8D: (_open_receipt, 1),
    0xB0: (_continue_printing, 0),
    0xE0: (_open_shift, 0),
    0xFC: (_get_device_type, 0),
    0xFF01: (_get_drive_status, 0),
    0xFF03: (_get_drive_expiry, 0),
    0xFF08: (_cancel_drive_document, 0),
    0xFF09: (_get_registration, 0),
    0xFF0A: (_find_document, 4),
    0xFF0C: (_add_receipt_tag, None),
    0xFF39: (_get_ofd_queue, 0),
    0xFF3F: (_get_unsent_count, 0),
    0xFF40: (_get_shift_counters, 0),
    0xFF41: (partial(_begin_report, (4,)), 0),
    0xFF42: (partial(_begin_report, (2, 3)), 0),
    0xFF45: (partial(_close_receipt, 6), None),
    0xFF46: (_add_item, None),
    0xFF4D: (_add_item_tag, None),
    0xFF76: (partial(_close_receipt, 10), None),
    0xFF78: (partial(_close_receipt, 12), None),
}
