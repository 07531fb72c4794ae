"""Enumerations of a receipt. `code` is the value in the tax service's format (FFD).

The string values are stored and included in digests, so they must never change.
"""

from enum import StrEnum
from typing import Self


class _CodedEnum(StrEnum):
    code: int

    def __new__(cls, name: str, code: int) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.code = code
        return member


# Tag 1212 of a line that has a marking code, by the value that the POS gave: 31 for excise goods, else 33.
MARKED_PAYMENT_OBJECTS = {1: 33, 32: 33, 33: 33, 2: 31, 30: 31, 31: 31}


class SaleType(_CodedEnum):
    """A sale or the refund of one (tag 1054), as a receipt or as a correction receipt."""

    SALE = "sale", 1
    REFUND = "refund", 2
    SALE_CORRECTION = "sale_correction", 1
    REFUND_CORRECTION = "refund_correction", 2

    @property
    def is_refund(self) -> bool:
        return self in (SaleType.REFUND, SaleType.REFUND_CORRECTION)

    @property
    def is_correction(self) -> bool:
        return self in (SaleType.SALE_CORRECTION, SaleType.REFUND_CORRECTION)

    def as_correction(self) -> SaleType:
        return SaleType.REFUND_CORRECTION if self.is_refund else SaleType.SALE_CORRECTION


class CorrectionType(_CodedEnum):
    """Whether the seller or the tax service initiated a correction (tag 1173)."""

    SELF = "self", 0
    INSTRUCTION = "instruction", 1


class AgentType(_CodedEnum):
    """The seller's role in a line that it sells for a supplier (tag 1222)."""

    BANK_PAYING_AGENT = "bank_paying_agent", 0x01
    BANK_PAYING_SUBAGENT = "bank_paying_subagent", 0x02
    PAYING_AGENT = "paying_agent", 0x04
    PAYING_SUBAGENT = "paying_subagent", 0x08
    ATTORNEY = "attorney", 0x10
    COMMISSION_AGENT = "commission_agent", 0x20
    OTHER = "other", 0x40


class MarkingStatus(_CodedEnum):
    """The planned status of a marked item (tag 2003). A part is a measured quantity or a pack's fraction."""

    PIECE_SOLD = "piece_sold", 1
    PART_SOLD = "part_sold", 2
    PIECE_RETURNED = "piece_returned", 3
    PART_RETURNED = "part_returned", 4


class Feature(StrEnum):
    """Content of a sale that a signer must either support or reject."""

    CORRECTION = "correction"
    MARKING = "marking"
    BUSINESS_BUYER = "business_buyer"
    PAPERLESS = "paperless"
    AGENT = "agent"


ALL_FEATURES = frozenset(Feature)


class TaxSystem(_CodedEnum):
    """The seller's tax system (tag 1055)."""

    GENERAL = "osn", 0x01
    SIMPLIFIED_INCOME = "usn_income", 0x02
    SIMPLIFIED_PROFIT = "usn_income_outcome", 0x04
    AGRICULTURAL = "esn", 0x10
    PATENT = "patent", 0x20


class PaymentMethod(_CodedEnum):
    """The payment and delivery stage of a line (tag 1214)."""

    FULL_PREPAYMENT = "full_prepayment", 1
    PREPAYMENT = "prepayment", 2
    ADVANCE = "advance", 3
    FULL_PAYMENT = "full_payment", 4
    PARTIAL_PAYMENT = "partial_payment", 5
    CREDIT = "credit", 6
    CREDIT_PAYMENT = "credit_payment", 7


class Measure(_CodedEnum):
    """The unit of a quantity (tag 2108)."""

    PIECE = "piece", 0
    GRAM = "g", 10
    KILOGRAM = "kg", 11
    TONNE = "t", 12
    CENTIMETRE = "cm", 20
    DECIMETRE = "dm", 21
    METRE = "m", 22
    SQUARE_CENTIMETRE = "cm2", 30
    SQUARE_DECIMETRE = "dm2", 31
    SQUARE_METRE = "m2", 32
    MILLILITRE = "ml", 40
    LITRE = "l", 41
    CUBIC_METRE = "m3", 42
    KILOWATT_HOUR = "kwh", 50
    GIGACALORIE = "gcal", 51
    DAY = "day", 70
    HOUR = "hour", 71
    MINUTE = "minute", 72
    SECOND = "second", 73
    KILOBYTE = "kb", 80
    MEGABYTE = "mb", 81
    GIGABYTE = "gb", 82
    TERABYTE = "tb", 83
    OTHER = "other", 255


class PaymentType(StrEnum):
    """The means of payment. `other` resolves to the shop's `other_payment` setting."""

    CASH = "cash"
    CARD = "card"
    PREPAYMENT = "prepayment"
    CREDIT = "credit"
    COUNTER_PROVISION = "counter_provision"
    OTHER = "other"


class Vat(StrEnum):
    """A VAT rate. `none` is outside VAT, which is not 0%. The fractions are for prepayments."""

    NONE = "none"
    RATE_0 = "0"
    RATE_5 = "5"
    RATE_7 = "7"
    RATE_10 = "10"
    RATE_20 = "20"
    RATE_22 = "22"
    RATE_5_105 = "5/105"
    RATE_7_107 = "7/107"
    RATE_10_110 = "10/110"
    RATE_20_120 = "20/120"
    RATE_22_122 = "22/122"

    @property
    def percent(self) -> int:
        return 0 if self is Vat.NONE else int(self.partition("/")[0])
