"""Encodes register commands. Money is in kopecks, quantities in millionths, integers little-endian."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class CommandCode(IntEnum):
    SHORT_STATUS = 0x10
    LONG_STATUS = 0x11
    PRINT_LINE = 0x17
    READ_MONEY_COUNTER = 0x1A
    WRITE_TABLE = 0x1E
    READ_TABLE = 0x1F
    OPEN_DRAWER = 0x28
    FEED_PAPER = 0x29
    X_REPORT = 0x40
    Z_REPORT = 0x41
    CASH_IN = 0x50
    CASH_OUT = 0x51
    ERROR_TEXT = 0x6B
    CANCEL_RECEIPT = 0x88
    SUBTOTAL = 0x89
    PRINT_COPY = 0x8C
    OPEN_RECEIPT = 0x8D
    CONTINUE_PRINTING = 0xB0
    OPEN_SHIFT = 0xE0
    DRIVE_STATUS = 0xFF01
    DRIVE_EXPIRY = 0xFF03
    CANCEL_DRIVE_DOCUMENT = 0xFF08
    REGISTRATION = 0xFF09
    FIND_DOCUMENT = 0xFF0A
    RECEIPT_TAG = 0xFF0C
    OFD_QUEUE = 0xFF39
    SHIFT = 0xFF40
    BEGIN_OPEN_SHIFT = 0xFF41
    BEGIN_Z_REPORT = 0xFF42
    CLOSE = 0xFF45
    ITEM = 0xFF46
    ITEM_TAG = 0xFF4D
    CLOSE_10_TAXES = 0xFF76
    CLOSE_12_TAXES = 0xFF78

    @property
    def wire_bytes(self) -> bytes:
        return self.to_bytes(2 if self > 0xFF else 1, "big")


TAX_FIELD_COUNTS = {CommandCode.CLOSE: 6, CommandCode.CLOSE_10_TAXES: 10, CommandCode.CLOSE_12_TAXES: 12}
PAYMENT_FIELD_COUNT = 16

# The longest tag, with its header, that fits in a frame.
MAX_TLV_BYTES = 249
PRINT_LINE_LENGTH = 40

_OMITTED_AMOUNT = b"\xff" * 5
_RECEIPT_TAPE = b"\x02"


class RegisterCommand(NamedTuple):
    code: CommandCode
    data: bytes = b""

    def encode_body(self, password: int) -> bytes:
        password_bytes = b"" if self.code is CommandCode.ERROR_TEXT else _encode_uint(password, 4)
        return self.code.wire_bytes + password_bytes + self.data


def build_open_receipt(*, is_refund: bool, is_correction: bool = False) -> RegisterCommand:
    return RegisterCommand(CommandCode.OPEN_RECEIPT, bytes([0x02 * is_refund | 0x80 * is_correction]))


def build_item(
    *,
    operation: int,
    quantity: int,
    price: int,
    total: int,
    vat_byte: int,
    method: int,
    payment_object: int,
    name: str,
    vat: int | None = None,
    department: int = 1,
) -> RegisterCommand:
    amounts = (
        _encode_uint(quantity, 6)
        + _encode_money(price, total)
        + (_OMITTED_AMOUNT if vat is None else _encode_money(vat))
    )
    codes = bytes([vat_byte, department, method, payment_object])
    return RegisterCommand(CommandCode.ITEM, bytes([operation]) + amounts + codes + name.encode("cp1251"))


def build_item_tag(tag: int, value: bytes | str) -> RegisterCommand:
    return RegisterCommand(CommandCode.ITEM_TAG, encode_tlv(tag, value))


def build_receipt_tag(tag: int, value: bytes | str) -> RegisterCommand:
    return RegisterCommand(CommandCode.RECEIPT_TAG, encode_tlv(tag, value))


def build_close(
    code: CommandCode, payments: Sequence[int], taxes: Sequence[int], tax_system: int, text: str = ""
) -> RegisterCommand:
    """Build a close command, truncating `taxes` to the number of tax fields that `code` has."""
    no_rounding = b"\x00"
    amounts = _encode_money(*payments) + no_rounding + _encode_money(*taxes[: TAX_FIELD_COUNTS[code]])
    return RegisterCommand(code, amounts + bytes([tax_system]) + text.encode("cp1251"))


def build_find_document(number: int) -> RegisterCommand:
    return RegisterCommand(CommandCode.FIND_DOCUMENT, _encode_uint(number, 4))


def build_read_table(table: int, row: int, field: int) -> RegisterCommand:
    return RegisterCommand(CommandCode.READ_TABLE, bytes([table]) + _encode_uint(row, 2) + bytes([field]))


def build_write_table(table: int, row: int, field: int, value: bytes) -> RegisterCommand:
    return RegisterCommand(CommandCode.WRITE_TABLE, build_read_table(table, row, field).data + value)


def build_read_money_counter(number: int) -> RegisterCommand:
    return RegisterCommand(CommandCode.READ_MONEY_COUNTER, _encode_uint(number, 2 if number > 0xFF else 1))


def build_cash_move(code: CommandCode, kopecks: int) -> RegisterCommand:
    return RegisterCommand(code, _encode_money(kopecks))


def build_print_line(text: str) -> RegisterCommand:
    return RegisterCommand(
        CommandCode.PRINT_LINE, _RECEIPT_TAPE + text.encode("cp1251").ljust(PRINT_LINE_LENGTH, b"\x00")
    )


def build_feed_paper(line_count: int) -> RegisterCommand:
    return RegisterCommand(CommandCode.FEED_PAPER, _RECEIPT_TAPE + bytes([line_count]))


def build_error_text(error_code: int) -> RegisterCommand:
    return RegisterCommand(CommandCode.ERROR_TEXT, bytes([error_code]))


def encode_tlv(tag: int, value: bytes | str) -> bytes:
    data = value.encode("cp866") if isinstance(value, str) else value
    return _encode_uint(tag, 2) + _encode_uint(len(data), 2) + data


def _encode_money(*kopecks: int) -> bytes:
    return b"".join(_encode_uint(amount, 5) for amount in kopecks)


def _encode_uint(value: int, size: int) -> bytes:
    return value.to_bytes(size, "little")
