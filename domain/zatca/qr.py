"""Encodes and decodes an invoice's QR text: base64 of fields, each a tag byte, a BER length and a value."""

import base64
from collections.abc import Mapping
from decimal import Decimal
from enum import IntEnum

from domain.zatca.amounts import Totals
from domain.zatca.fields import format_riyadh_time
from domain.zatca.parties import Seller
from domain.zatca.request import InvoiceRequest

MAX_SHORT_LENGTH = 127
"""A longer value's length is 0x80 plus a byte count, then that many bytes, as ZATCA's SDK writes it."""


class QrTag(IntEnum):
    SELLER = 1
    VAT_NUMBER = 2
    TIME = 3
    TOTAL = 4
    VAT = 5
    HASH = 6
    SIGNATURE = 7
    PUBLIC_KEY = 8
    CERTIFICATE_SIGNATURE = 9


def build_phase1_qr(request: InvoiceRequest, seller: Seller, totals: Totals) -> str:
    return encode(build_sale_fields(request, seller, totals))


def build_sale_fields(request: InvoiceRequest, seller: Seller, totals: Totals) -> dict[int, bytes]:
    return {
        QrTag.SELLER: seller.name.encode(),
        QrTag.VAT_NUMBER: seller.vat_number.encode(),
        QrTag.TIME: format_riyadh_time(request.invoice_date).encode(),
        # ZATCA compares this with the payable amount, not the total before prepayments and rounding.
        QrTag.TOTAL: str(totals.payable).encode(),
        QrTag.VAT: str(get_qr_vat(request, totals)).encode(),
    }


def get_qr_vat(request: InvoiceRequest, totals: Totals) -> Decimal:
    """Return the VAT amount for the QR code.

    It is in SAR on a standard invoice, as in ZATCA's sample, and in the invoice currency on a simplified one.
    """
    return totals.tax if request.is_simplified else totals.tax_in_sar


def encode(fields: Mapping[int, bytes]) -> str:
    raw = bytearray()
    for tag, value in fields.items():
        length = len(value)
        if length <= MAX_SHORT_LENGTH:
            raw += bytes((tag, length)) + value
        else:
            byte_count = (length.bit_length() + 7) // 8
            raw += bytes((tag, 0x80 + byte_count)) + length.to_bytes(byte_count) + value
    return base64.b64encode(raw).decode()


def decode(text: str) -> dict[int, bytes]:
    """Return the values by tag. Raises ValueError if a field is truncated or a tag is repeated."""
    raw = base64.b64decode(text, validate=True)
    fields: dict[int, bytes] = {}
    start = 0
    while start < len(raw):
        tag, length, start = raw[start], int.from_bytes(raw[start + 1 : start + 2]), start + 2
        if length > MAX_SHORT_LENGTH:
            length_end = start + length - 0x80
            length, start = int.from_bytes(raw[start:length_end]), length_end
        if (end := start + length) > len(raw):
            raise ValueError(f"QR field {tag} is truncated.")
        if tag in fields:
            raise ValueError(f"QR field {tag} occurs twice.")
        fields[tag], start = raw[start:end], end
    return fields
